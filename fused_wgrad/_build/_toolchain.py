"""Chooses the vendor, and so the compiler and the architectures, that the running torch calls for.

setup.py loads this file and _compile.py, with what they import, without the rest of the package.
"""

from collections.abc import Sequence
from types import ModuleType

import torch

from . import _cuda, _rocm
from ._host import BuildError

Toolchain = _cuda.Cuda | _rocm.Rocm


def _vendor() -> ModuleType:
    return _rocm if torch.version.hip else _cuda


def find_toolchain(architectures: Sequence[str] = ()) -> Toolchain:
    """One that knows `architectures`, or else the visible GPUs."""
    version = torch.version.hip or torch.version.cuda
    if version is None:
        raise BuildError(
            f"torch {torch.__version__} is not a CUDA or ROCm build. Install one that is."
        )
    if torch.version.hip:
        return _rocm.find(version)
    return _cuda.find(version, architectures or visible_architectures())


def visible_architectures() -> list[str]:
    return _vendor().visible_architectures()


def target_architectures() -> list[str]:
    """What a build ahead of time is for: the user's list, else these GPUs, else all of torch's."""
    vendor = _vendor()
    return vendor.listed_architectures() or visible_architectures() or vendor.torch_architectures()


def first_use_architectures() -> list[str]:
    """What the first GPU call builds for: these GPUs, and any in PYTORCH_ROCM_ARCH.

    NVIDIA's containers set TORCH_CUDA_ARCH_LIST to every architecture, so it is not heeded here.
    """
    listed = _rocm.listed_architectures() if torch.version.hip else []
    return sorted({*visible_architectures(), *listed})


def runs_on(built: Sequence[str], device: str) -> bool:
    """Whether a binary for the `built` architectures has all our kernels for this device."""
    return _vendor().runs_on(built, device)
