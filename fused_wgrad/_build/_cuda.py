"""NVIDIA's compiler, libraries and architectures."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from .._torch_internals import built_architectures
from ._host import BuildError, host_compiler, loaded_library

HOPPER = "9.0"
OLDEST_NVCC = "12.5"  # the first with cudaGetDriverEntryPointByVersion
# The first nvcc that knows each architecture which that one does not.
_FIRST_NVCC = {
    **dict.fromkeys(["10.0", "10.1", "12.0"], "12.8"),
    **dict.fromkeys(["10.3", "12.1"], "12.9"),
    **dict.fromkeys(["8.8", "11.0"], "13.0"),
}
NVCC_WHEELS = "cuda-toolkit[nvcc,cccl,crt,nvvm]"  # the extra [nvcc]


@dataclass(frozen=True)
class Cuda:
    compiler: Path

    def command(self, source: Path, architectures: Sequence[str]) -> list[str]:
        """The compiler and its vendor's flags for one file."""
        command = [
            str(self.compiler),
            "-ccbin",
            host_compiler(),
            "-Xcompiler=-fPIC,-fvisibility=hidden",
        ]
        # A toolkit may lack cuBLAS. Torch's wheels have its headers, next to their libraries.
        headers = dict.fromkeys(library.parents[1] / "include" for library in self.libraries())
        command += [f"-Xcompiler=-idirafter,{folder}" for folder in headers if folder.is_dir()]
        if self.has_sm90(architectures):
            command.append("-DFUSED_WGRAD_SM90")
        if source.suffix != ".cu":
            return command
        command += ["--expt-relaxed-constexpr", "-lineinfo"]
        if source.parent.name == "sm90":
            return [*command, "-gencode=arch=compute_90a,code=sm_90a"]
        for architecture in architectures:
            number = architecture.removesuffix("+PTX").replace(".", "")
            command.append(f"-gencode=arch=compute_{number},code=sm_{number}")
            if architecture.endswith("+PTX"):
                command.append(f"-gencode=arch=compute_{number},code=compute_{number}")
        return command

    def libraries(self) -> list[Path]:
        return [loaded_library("cublasLt"), loaded_library("cudart")]

    def has_sm90(self, architectures: Sequence[str]) -> bool:
        return any(name.removesuffix("+PTX") == HOPPER for name in architectures)


def _nvcc_candidates() -> Iterator[Path]:
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if os.environ.get(variable):
            yield Path(os.environ[variable], "bin", "nvcc")
    if on_path := shutil.which("nvcc"):
        yield Path(on_path)
    for folder in sys.path:
        yield from sorted(Path(folder).glob("nvidia/cu*/bin/nvcc"))
    yield Path("/usr/local/cuda/bin/nvcc")


def _release_of(nvcc: Path) -> str | None:
    try:
        banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    except OSError:
        return None
    found = re.search(r"release (\d+\.\d+)", banner)
    return found[1] if found else None


def _version(name: str) -> tuple[int, ...]:
    return tuple(map(int, name.removesuffix("+PTX").split(".")))


def find(wanted: str, architectures: Sequence[str]) -> Cuda:
    major = _version(wanted)[0]
    firsts = (_FIRST_NVCC.get(name.removesuffix("+PTX"), OLDEST_NVCC) for name in architectures)
    least = max(OLDEST_NVCC, f"{major}.0", *firsts, key=_version)
    if _version(least)[0] > major:
        raise BuildError(
            f"the architectures {', '.join(architectures)} need CUDA {least}, and torch is built "
            f"for {wanted}. Install a newer build of torch."
        )
    releases = {nvcc: release for nvcc in _nvcc_candidates() if (release := _release_of(nvcc))}
    usable = [
        nvcc for nvcc in releases if _version(least) <= _version(releases[nvcc]) < (major + 1,)
    ]
    if usable:
        return Cuda(min(usable, key=lambda nvcc: releases[nvcc] != wanted))
    seen = ", ".join(f"{nvcc} ({release})" for nvcc, release in releases.items()) or "none"
    remedy = f"install a CUDA {max(wanted, least, key=_version)} toolkit and set CUDA_HOME"
    if major >= 13:  # earlier wheels have no nvcc
        install = f'pip install "{NVCC_WHEELS}=={wanted}.*"'
        remedy = f"run `{install}` (the extra [nvcc]), or {remedy}"
    raise BuildError(
        f"torch needs an nvcc for CUDA {major}, release {least} or later (found: {seen}). "
        f"To get one, {remedy}."
    )


def visible_architectures() -> list[str]:
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return sorted({f"{major}.{minor}" for major, minor in capabilities})


def _parse_architecture(name: str) -> str:
    found = re.fullmatch(r"(\d+\.\d)[af]?(\+PTX)?", name)
    if found is None:
        raise BuildError(
            f"TORCH_CUDA_ARCH_LIST has {name!r}: expected entries such as 9.0 or 8.0+PTX"
        )
    return found[1] + (found[2] or "")


def listed_architectures() -> list[str]:
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    return [] if listed == ["native"] else sorted({_parse_architecture(name) for name in listed})


def torch_architectures() -> list[str]:
    numbers = re.findall(r"sm_(\d+)(\d)", built_architectures() or "")
    return sorted({f"{major}.{minor}" for major, minor in numbers})


def runs_on(built: Sequence[str], device: str) -> bool:
    if device == HOPPER:
        return _version(HOPPER) in map(_version, built)
    return any(
        _version(name) <= _version(device)
        and (name.endswith("+PTX") or _version(name)[0] == _version(device)[0])
        for name in built
    )
