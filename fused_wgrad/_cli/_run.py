"""`python -m fused_wgrad run SCRIPT ...`: an unchanged script, with the stand-ins for apex."""

import argparse
import runpy
import sys
from pathlib import Path

from .. import compat

_USAGE = "python -m fused_wgrad run SCRIPT [ARGUMENT ...]"


def add_command(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "run", usage=_USAGE, help="run a script, with our kernels in place of apex's"
    )
    # One remainder: a positional for the script would swallow a `--` that follows it.
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="SCRIPT", help="a script and its arguments"
    )
    parser.set_defaults(run=_run_script)


def _run_script(arguments: argparse.Namespace) -> None:
    if not arguments.command:
        sys.exit(f"usage: {_USAGE}")
    script = Path(arguments.command[0])
    if not script.is_file():
        sys.exit(f"fused_wgrad: the script is {str(script)!r}: expected a Python file")
    sys.argv = list(arguments.command)
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = str(script.resolve().parent)  # `-m` put the working directory there
    compat.install()
    runpy.run_path(sys.argv[0], run_name="__main__")
