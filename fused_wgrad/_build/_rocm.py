"""AMD's compiler, libraries and architectures."""

import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from .._torch_internals import built_architectures
from ._host import BuildError, host_compiler, loaded_library

_COMPILERS = ("llvm/bin/clang++", "lib/llvm/bin/clang++", "bin/amdclang++")
_WHEEL_BITCODE = "lib/llvm/amdgcn/bitcode"  # where pip's ROCm keeps its device libraries
_HEADERS = ("hip/hip_version.h", "hipblaslt/hipblaslt.h")
# Without HIPBLAS_V2, ROCm 6 declares older type names.
_DEFINES = ("-DFUSED_WGRAD_ROCM", "-D__HIP_PLATFORM_AMD__=1", "-DUSE_ROCM=1", "-DHIPBLAS_V2")


@dataclass(frozen=True)
class Rocm:
    compiler: Path
    root: Path

    def command(self, source: Path, architectures: Sequence[str]) -> list[str]:
        """The compiler and its vendor's flags for one file."""
        common = ["-fPIC", "-fvisibility=hidden", *_DEFINES]
        if self.root != Path("/usr"):  # naming the default folder breaks libstdc++'s #include_next
            common += ["-isystem", str(self.root / "include")]
        if source.suffix == ".cpp":
            # Clang mangles some of torch's templates differently from the g++ that built torch.
            return [host_compiler(), *common]
        targets = [f"--offload-arch={name}" for name in architectures]
        if (bitcode := self.root / _WHEEL_BITCODE).is_dir():
            targets.append(f"--rocm-device-lib-path={bitcode}")
        return [str(self.compiler), "-x", "hip", f"--rocm-path={self.root}", *targets, *common]

    def libraries(self) -> list[Path]:
        # Torch's wheel has its own copies, and a second HIP runtime would not know its streams.
        return [loaded_library("hipblaslt"), loaded_library("amdhip64")]

    def has_sm90(self, architectures: Sequence[str]) -> bool:
        return False


def _roots() -> Iterator[Path]:
    for variable in ("ROCM_HOME", "ROCM_PATH"):
        if os.environ.get(variable):
            yield Path(os.environ[variable])
    # Torch's own ROCm, where that came from pip. Its _rocm_sdk_core has no hipBLASLt headers.
    for folder in sys.path:
        yield from sorted(Path(folder).glob("_rocm_sdk_devel*"))
    if hipcc := shutil.which("hipcc"):
        yield Path(hipcc).resolve().parents[1]
    yield Path("/opt/rocm")
    yield from sorted(Path("/opt").glob("rocm-*"))


def _compiler_in(root: Path) -> Path | None:
    return next((root / name for name in _COMPILERS if (root / name).exists()), None)


def _fault(root: Path, major: str) -> str | None:
    """Why the headers in `root` will not do, if they will not."""
    for header in _HEADERS:
        if not (root / "include" / header).exists():
            return f"no include/{header}"
    found = re.search(r"HIP_VERSION_MAJOR\s+(\d+)", (root / "include" / _HEADERS[0]).read_text())
    version = found[1] if found else "of unknown version"
    return None if version == major else f"HIP {version}"


def find(wanted: str) -> Rocm:
    major = wanted.split(".")[0]
    faults = {}
    for root in filter(Path.is_dir, _roots()):
        compiler, fault = _compiler_in(root), _fault(root, major)
        if compiler and not fault:
            return Rocm(compiler, root)
        faults[root] = fault or "no clang++"
    seen = ", ".join(f"{root} ({fault})" for root, fault in faults.items()) or "none"
    remedy = "Install AMD's packages rocm-hip-runtime-dev and hipblaslt-dev, and set ROCM_PATH."
    if importlib.util.find_spec("rocm_sdk") is not None:
        # pip leaves the compiler and the headers in an archive.
        remedy = (
            "Install `rocm[devel]` from the index that torch came from, and run `rocm-sdk init`."
        )
    raise BuildError(
        f"torch needs ROCm {major} with its compiler and hipBLASLt's headers (found: {seen}). "
        f"{remedy}"
    )


def _parse_architecture(name: str) -> str:
    # Code built without features such as :xnack- runs whichever way they are set.
    found = re.fullmatch(r"(gfx[0-9a-f]+)(:\w+[+-])*", name)
    if found is None:
        raise BuildError(f"PYTORCH_ROCM_ARCH has {name!r}: expected entries such as gfx942")
    return found[1]


def visible_architectures() -> list[str]:
    devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return sorted({device.gcnArchName.split(":")[0] for device in devices})


def listed_architectures() -> list[str]:
    listed = re.findall(r"[^;,\s]+", os.environ.get("PYTORCH_ROCM_ARCH", ""))
    return [] if listed == ["native"] else sorted({_parse_architecture(name) for name in listed})


def torch_architectures() -> list[str]:
    return sorted(set(re.findall(r"gfx[0-9a-f]{3,}", built_architectures() or "")))


def runs_on(built: Sequence[str], device: str) -> bool:
    return device in built
