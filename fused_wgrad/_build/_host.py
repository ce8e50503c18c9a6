"""What a build needs of this machine, whoever made its GPU."""

import os
import re
import shutil
from pathlib import Path

import torch


class BuildError(RuntimeError):
    """The extension cannot be built. The message says how to mend that."""


def host_compiler() -> str:
    name = os.environ.get("CXX", "c++")
    if shutil.which(name) is None:
        raise BuildError(f"no C++ compiler: {name!r} is not on PATH. Install g++, or set CXX.")
    return name


def loaded_library(name: str) -> Path:
    """The copy of a shared library that torch has loaded, which is the one to link."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        path = Path(line.split(maxsplit=5)[-1])
        if re.match(rf"lib{name}(-\w+)?\.so", path.name):
            return path
    raise BuildError(f"torch {torch.__version__} has not loaded lib{name}.so")
