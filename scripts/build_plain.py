"""Builds examples/plain.cpp against the core, with the build's own sources and flags.

python -m scripts.build_plain OUTPUT
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fused_wgrad._build import _compile
from fused_wgrad._build._host import host_compiler
from fused_wgrad._build._toolchain import Toolchain, find_toolchain, target_architectures

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "plain.cpp"


def compile_each(commands: Sequence[Sequence[str]], work: Path) -> list[Path]:
    """Runs commands that lack only their output, and returns the objects."""

    def run(index: int) -> Path:
        output = work / f"{index}.o"
        subprocess.run([*commands[index], "-o", output], check=True)
        return output

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(run, range(len(commands))))


def command(toolchain: Toolchain, architectures: Sequence[str], source: Path) -> list[str]:
    return [*toolchain.command(source, architectures), *_compile.flags(source), "-c", str(source)]


def link(objects: Sequence[Path], libraries: Sequence[Path], output: Path, *flags: str) -> None:
    folders = [f"-Wl,-rpath,{library.parent}" for library in libraries]
    subprocess.run(
        [host_compiler(), *objects, *libraries, *folders, *flags, "-o", output], check=True
    )


def main(output: Path) -> None:
    architectures = target_architectures()
    toolchain = find_toolchain(architectures)
    sources = _compile.sources(toolchain.has_sm90(architectures))
    core = [source for source in sources if not _compile.includes_torch(source)]
    commands = [
        [*command(toolchain, architectures, s), f"-I{_compile.CSRC}"] for s in [*core, EXAMPLE]
    ]
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as work:
        link(compile_each(commands, Path(work)), toolchain.libraries(), output)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
