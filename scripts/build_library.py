"""Compiles one file of the tests or the benchmarks into a shared library, for the visible GPUs."""

from pathlib import Path

from fused_wgrad._build import _compile
from fused_wgrad._build._toolchain import find_toolchain, target_architectures

from .build_plain import command, compile_each, link


def build_library(source: Path, folder: Path) -> Path:
    toolchain, output = find_toolchain(target_architectures()), folder / f"{source.stem}.so"
    line = [*command(toolchain, target_architectures(), source), f"-I{_compile.CSRC}"]
    libraries = toolchain.libraries()
    # Named again, so that they are loaded with it even if it calls them only through dlsym.
    needed = ["-Wl,--no-as-needed", *map(str, libraries)]
    link(compile_each([line], folder), libraries, output, "-shared", *needed)
    return output
