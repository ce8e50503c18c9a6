"""Compiles csrc/. setup.py, the `build` command and the first fused call all come here.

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
from collections.abc import Callable, Sequence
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
# Torch has loaded these by the time it loads ours, so no search path is stored.
_TORCH_LIBRARIES = [f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]


def sources(with_sm90: bool) -> list[Path]:
    """Of the GPU extension."""
    found = sorted(path for path in CSRC.rglob("*") if path.suffix in (".cpp", ".cu"))
    left_out = ("autograd",) if with_sm90 else ("autograd", "sm90")
    return [path for path in found if path.parent.name not in left_out]


def includes_torch(source: Path) -> bool:
    return source.parent.name in ("torch", "autograd")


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


def fingerprint(folder: Path | None = None) -> str:
    versions = (torch.__version__, torch.version.git_version, torch.version.cuda, torch.version.hip)
    digest = hashlib.sha256(
        repr((versions, sysconfig.get_config_var("SOABI"), _user_flags())).encode()
    )
    code = (
        path for path in (folder or CSRC).rglob("*") if path.suffix in (".cpp", ".cu", ".h", ".cuh")
    )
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
    """Returns the GPU extension for `architectures` in `folder`, compiling it if nobody has."""
    binary = (folder or cache_folder()) / f"{fingerprint()}_{'_'.join(architectures)}.so"
    if not binary.exists():
        toolchain, what = find_toolchain(architectures), f"for {', '.join(architectures)} and"
        _build_once(binary, what, lambda work: compile_in(work, toolchain, architectures))
    return binary


def find_autograd_binary() -> Path | None:
    paths = (folder / _autograd_name() for folder in (PREBUILT, cache_folder()))
    return next(filter(Path.exists, paths), None)


def _autograd_name() -> str:
    return f"autograd-{fingerprint(CSRC / 'autograd')}.so"


def build_autograd() -> Path:
    """Returns the autograd extension in the cache, compiling it if nobody has."""
    binary, source = cache_folder() / _autograd_name(), CSRC / "autograd" / "module.cpp"
    if not binary.exists():
        command = [
            host_compiler(),
            *flags(source),
            "-O2",
            "-shared",
            "-fPIC",
            "-fvisibility=hidden",
        ]
        command += [str(source), *_TORCH_LIBRARIES, "-o", "_C.so"]
        _build_once(binary, "its autograd extension for", lambda work: _run(command, work))
    return binary


def _build_once(binary: Path, what: str, compile: Callable[[Path], Path]) -> None:
    folder, prefix = binary.parent, f"{binary.stem}.building."
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # The system drops this lock when its holder dies, so a killed build blocks nobody.
        with FileLock(binary.with_suffix(".lock")):
            if binary.exists():
                return
            notice = (
                f"compiling {what} torch {torch.__version__}, once; this takes a minute or more"
            )
            print(f"fused_wgrad: {notice} ({folder})", file=sys.stderr, flush=True)
            for abandoned in folder.glob(f"{prefix}*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            with tempfile.TemporaryDirectory(prefix=prefix, dir=folder) as work:
                compile(Path(work)).replace(binary)
    except OSError as error:
        raise BuildError(f"cannot build in {folder} ({error}). Set FUSED_WGRAD_CACHE.") from error


def compile_in(work: Path, toolchain: Toolchain, architectures: Sequence[str]) -> Path:
    (work / "build.ninja").write_text(_ninja_file(toolchain, architectures))
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    return _run([_ninja(), "-j", jobs], work)


def _run(command: Sequence[str], work: Path) -> Path:
    result = subprocess.run(command, cwd=work, capture_output=True, text=True)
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
    libraries = [*_TORCH_LIBRARIES, *map(str, toolchain.libraries())]
    add_step("_C.so", objects, [host_compiler(), "-shared", *objects, *libraries])
    return "\n".join(lines) + "\n"
