"""`python -m fused_wgrad COMMAND`."""

import argparse
import sys

from . import _build, _extension, _info, _run
from ._toolchain import BuildError, find_toolchain, target_architectures


def _show_info(_: argparse.Namespace) -> None:
    print(_info.report())


def _build_ahead(_: argparse.Namespace) -> None:
    try:
        find_toolchain()
        binary = _build.build(target_architectures())
        _extension.import_binary(binary)
    except (BuildError, ImportError) as error:
        sys.exit(f"fused_wgrad: {error}")
    print(binary)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fused_wgrad")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    info = commands.add_parser("info", help="show versions, the GPU, and the back end in use")
    info.set_defaults(run=_show_info)
    build = commands.add_parser(
        "build", help="compile the extension now, not at the first GPU call"
    )
    build.set_defaults(run=_build_ahead)
    _run.add_command(commands)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
