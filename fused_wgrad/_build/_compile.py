"""Compiles csrc/ with ninja. setup.py, the `build` command and the first GPU call all come here.

A binary is named for what it was made from and for its architectures, so one made for other sources
or another torch is never found.
"""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from filelock import FileLock

from ._host import BuildError, host_compiler
from ._toolchain import Toolchain, find_toolchain, runs_on

PACKAGE = Path(__file__).resolve().parents[1]
PREBUILT = PACKAGE / "_prebuilt"
# An installed package carries its sources; a checkout has them beside it.
CSRC = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"
TORCH = Path(torch.__file__).parent


def sources(with_sm90: bool) -> list[Path]:
    found = sorted(path for path in CSRC.rglob("*") if path.suffix in (".cpp", ".cu"))
    return [path for path in found if with_sm90 or path.parent.name != "sm90"]


def includes_torch(source: Path) -> bool:
    return source.parent.name == "torch"


def flags(source: Path) -> list[str]:
    """What every vendor's compiler is told about one file."""
    common = ["-O3", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    common += _user_flags()
    if not includes_torch(source):
        return ["-std=c++17", *common]
    python = Path(sysconfig.get_path("include"))
    if not (python / "Python.h").exists():
        raise BuildError(f"{python} has no Python.h. Install Python's headers (python3-dev).")
    # Torch's own copy of pybind11 is among its headers, and is the one that its casters need.
    return ["-std=c++20", *common, "-isystem", str(TORCH / "include"), "-isystem", str(python)]


def _user_flags() -> list[str]:
    return shlex.split(os.environ.get("FUSED_WGRAD_BUILD_FLAGS", ""))


def fingerprint() -> str:
    versions = (torch.__version__, torch.version.git_version, torch.version.cuda, torch.version.hip)
    digest = hashlib.sha256(
        repr((versions, sysconfig.get_config_var("SOABI"), _user_flags())).encode()
    )
    code = (path for path in CSRC.rglob("*") if path.suffix in (".cpp", ".cu", ".h", ".cuh"))
    recipe = (Path(__file__).with_name(name) for name in ("_compile.py", "_cuda.py", "_rocm.py"))
    for path in [*sorted(code), *recipe]:
        digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()[:16]


def cache_folder() -> Path:
    if chosen := os.environ.get("FUSED_WGRAD_CACHE"):
        return Path(chosen).resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fused_wgrad"


def find_binary(architectures: Sequence[str]) -> Path | None:
    """A binary for these sources and this torch that runs on all of `architectures`."""
    pattern = f"{fingerprint()}_*.so"
    for path in [*sorted(PREBUILT.glob(pattern)), *sorted(cache_folder().glob(pattern))]:
        built = path.stem.split("_")[1:]
        if all(runs_on(built, architecture) for architecture in architectures):
            return path
    return None


def build(architectures: Sequence[str], folder: Path | None = None) -> Path:
    """Returns the binary for `architectures` in `folder`, compiling it if nobody has."""
    folder = folder or cache_folder()
    binary = folder / f"{fingerprint()}_{'_'.join(architectures)}.so"
    if binary.exists():
        return binary
    toolchain = find_toolchain()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # The system drops this lock when its holder dies, so a killed build blocks nobody.
        with FileLock(binary.with_suffix(".lock")):
            if not binary.exists():
                _compile_and_publish(toolchain, architectures, binary)
    except OSError as error:
        raise BuildError(f"cannot build in {folder} ({error}). Set FUSED_WGRAD_CACHE.") from error
    return binary


def _compile_and_publish(toolchain: Toolchain, architectures: Sequence[str], binary: Path) -> None:
    print(
        f"fused_wgrad: compiling for {', '.join(architectures)} and torch {torch.__version__}, "
        f"once; this takes some minutes ({binary.parent})",
        file=sys.stderr,
        flush=True,
    )
    prefix = f"{binary.stem}.building."
    for abandoned in binary.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=binary.parent) as work:
        compile_in(Path(work), toolchain, architectures).replace(binary)


def compile_in(work: Path, toolchain: Toolchain, architectures: Sequence[str]) -> Path:
    (work / "build.ninja").write_text(_ninja_file(toolchain, architectures))
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    result = subprocess.run([_ninja(), "-j", jobs], cwd=work, capture_output=True, text=True)
    if result.returncode != 0:
        raise BuildError(f"the compiler failed:\n{result.stdout}{result.stderr}")
    return work / "_C.so"


def _ninja() -> str:
    # pip puts it beside the interpreter, which is not on PATH unless the environment is active.
    found = shutil.which("ninja") or shutil.which("ninja", path=sysconfig.get_path("scripts"))
    if found is None:
        raise BuildError("ninja is missing. Run `pip install ninja`.")
    return found


def _ninja_file(toolchain: Toolchain, architectures: Sequence[str]) -> str:
    lines = ["rule run", "  command = $line", "  description = $out"]

    def add_step(output: str, needs: Sequence[str], command: Sequence[str]) -> None:
        line = shlex.join([*command, "-o", output]).replace("$", "$$")
        lines.extend([f"build {output}: run {' '.join(needs)}", f"  line = {line}"])

    objects = []
    for source in sources(toolchain.has_sm90(architectures)):
        objects.append("_".join(source.relative_to(CSRC).parts) + ".o")
        command = toolchain.command(source, architectures)
        add_step(objects[-1], [], [*command, *flags(source), "-c", str(source)])
    # Torch has loaded all these libraries by the time it loads ours, so no search path is stored.
    torch_libraries = [f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    libraries = [*torch_libraries, *map(str, toolchain.libraries())]
    add_step("_C.so", objects, [host_compiler(), "-shared", *objects, *libraries])
    return "\n".join(lines) + "\n"
