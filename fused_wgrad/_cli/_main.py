"""`python -m fused_wgrad COMMAND`."""

import argparse
import sys

import torch

from .._build import _compile, _extension
from .._build._host import BuildError
from .._build._toolchain import find_toolchain, target_architectures
from . import _info, _run, _self_test


def _show_info(_: argparse.Namespace) -> None:
    print(_info.report())


def _build_ahead(_: argparse.Namespace) -> None:
    try:
        binary = _compile.build_autograd()
        _extension.import_binary(binary, "_autograd")
        if torch.version.cuda or torch.version.hip:
            find_toolchain()
            binary = _compile.build(target_architectures())
            _extension.import_binary(binary)
    except (BuildError, ImportError) as error:
        sys.exit(f"fused_wgrad: {error}")
    print(binary)


def _check(_: argparse.Namespace) -> None:
    print(_info.report(), end="\n\n", flush=True)
    if not torch.cuda.is_available():
        sys.exit("fused_wgrad: torch sees no GPU, so there are no kernels to check")
    if _extension.default_backend() == "reference":
        sys.exit("fused_wgrad: FUSED_WGRAD_BACKEND=reference turns off the kernels to be checked")
    try:
        _extension.load()
    except RuntimeError as error:
        sys.exit(str(error))
    sys.exit(0 if _self_test.run("cuda") else 1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fused_wgrad")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    info = commands.add_parser("info", help="show versions, the GPU, and the back end in use")
    info.set_defaults(run=_show_info)
    build = commands.add_parser("build", help="compile now, not at the first call")
    build.set_defaults(run=_build_ahead)
    check = commands.add_parser("check", help="run every kernel on this GPU, against fp64")
    check.set_defaults(run=_check)
    _run.add_command(commands)
    arguments = parser.parse_args()
    arguments.run(arguments)
