"""Compiles and links everything for ROCm, with no AMD GPU and any build of torch.

    PYTHONPATH=. python .ci/compile_rocm.py ROCM_FOLDER

The sources, flags and compiler are those that the build picks for a ROCm torch. It is done twice:
on the sources as they are, and as torch's hipify leaves them in a project that takes them in.
"""

import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from torch.utils.hipify.hipify_python import hipify

from fused_wgrad._build import _compile, _rocm
from scripts.build_plain import EXAMPLE, command, compile_each, link

ARCHITECTURES = ["gfx90a", "gfx942", "gfx1100"]
STRICT = ["-Wall", "-Wextra", "-Werror"]
# The libraries' own needs are not unpacked. Every symbol that our objects use must still be found.
LINK_FLAGS = ["-Wl,--no-undefined", "-Wl,--allow-shlib-undefined"]


def hipified(sources: list[Path], folder: Path) -> list[Path]:
    """Copies csrc/ to `folder`, and converts it as `CUDAExtension` does."""
    shutil.copytree(_compile.CSRC, folder)
    copies = [str(folder / source.relative_to(_compile.CSRC)) for source in sources]
    with contextlib.redirect_stdout(io.StringIO()):
        results = hipify(
            project_directory=str(folder),
            output_directory=str(folder),
            includes=[f"{folder}/*"],
            extra_files=copies,
            is_pytorch_extension=True,
            hipify_extra_files_only=True,
        )
    return [Path(results[copy].hipified_path or copy) for copy in copies]


def check(toolchain: _rocm.Rocm, sources: list[Path], work: Path, *, with_example: bool) -> None:
    work.mkdir()
    bindings = list(filter(_compile.includes_torch, sources))
    core = [source for source in sources if source not in bindings]
    # Optimizing the bindings would double the time.
    commands = [[*command(toolchain, ARCHITECTURES, source), "-O0"] for source in bindings]
    commands += [command(toolchain, ARCHITECTURES, source) for source in core]
    if with_example:
        commands.append([*command(toolchain, ARCHITECTURES, EXAMPLE), f"-I{_compile.CSRC}"])
    compiled = compile_each([[*each, *STRICT] for each in commands], work)
    bound, objects = compiled[: len(bindings)], compiled[len(bindings) :]

    libraries = [toolchain.root / "lib" / f"lib{name}.so" for name in ("hipblaslt", "amdhip64")]
    if with_example:
        link(objects, libraries, work / "plain", *LINK_FLAGS)
        objects.pop()
    link(objects, libraries, work / "core.so", "-shared", *LINK_FLAGS)
    link([*bound, *objects], libraries, work / "_C.so", "-shared")
    contents = (work / "core.so").read_bytes()
    if missing := [name for name in ARCHITECTURES if f"amdhsa--{name}".encode() not in contents]:
        sys.exit(f"the core has no code for {missing}")
    if b"hidden_hostcall_buffer" in contents:  # in a kernel's metadata
        sys.exit("a kernel needs hostcall, which fails without PCIe atomics: drop assert or printf")
    wanted = subprocess.check_output(["nm", "-uC", work / "_C.so"], text=True)
    if stray := re.findall(r"U (fused_wgrad::.*|cuda[A-Z].*|cublas.*)", wanted):
        sys.exit(f"the extension needs {stray}")


def main(root: Path) -> None:
    os.environ["ROCM_HOME"] = str(root)
    version = re.search(r"HIP_VERSION_MAJOR=(\d+)", (root / "share/hip/version").read_text())
    assert version is not None
    toolchain = _rocm.find(version[1])
    sources = _compile.sources(toolchain.has_sm90(ARCHITECTURES))
    with tempfile.TemporaryDirectory() as name:
        work = Path(name).resolve()
        check(toolchain, sources, work / "as_is", with_example=True)
        print(f"{len(sources)} files and the example build for {', '.join(ARCHITECTURES)}")
        check(toolchain, hipified(sources, work / "csrc"), work / "hipified", with_example=False)
        print("and the files do so after hipify")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
