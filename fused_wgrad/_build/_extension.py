"""Loads the GPU extension, and says which tensors it is for."""

import importlib.util
import os
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from .._torch_internals import is_fake
from . import _compile
from ._host import BuildError
from ._toolchain import first_use_architectures, visible_architectures

BACKENDS = ("auto", "blaslt", "sm90", "portable", "reference")
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
PLAIN_TYPES = (Tensor, torch.nn.Parameter)

_module: ModuleType | None = None
_failure: str | None = None
_lock = threading.Lock()
_settings: list[Callable[[ModuleType], None]] = []


def default_backend() -> str:
    name = os.environ.get("FUSED_WGRAD_BACKEND") or "auto"
    if name not in BACKENDS or name == "sm90":  # which does not suit every layer
        raise ValueError(
            f"FUSED_WGRAD_BACKEND is {name!r}: expected auto, portable, blaslt or reference"
        )
    return name


def takes(tensor: Tensor) -> bool:
    """Whether the kernels can read this tensor's memory. Others take the PyTorch reference."""
    return tensor.is_cuda and tensor.dtype in KERNEL_DTYPES and type(tensor) in PLAIN_TYPES


def serves(tensor: Tensor) -> bool:
    """Whether the kernels can read this tensor, and the user has not opted out of them."""
    return takes(tensor) and default_backend() != "reference"


def is_traced(tensor: Tensor) -> bool:
    """Whether torch.compile or torch.export is recording this call, and needs to see an operator.

    `torch.compiler.is_compiling()` is no guide: it is also true for real calls, on any thread,
    while something compiles.
    """
    return torch.compiler.is_dynamo_compiling() or (
        type(tensor) not in PLAIN_TYPES and is_fake(tensor)
    )


def import_binary(path: Path, name: str = "_C") -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"fused_wgrad.{name}", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def if_loaded() -> ModuleType | None:
    return _module


def when_loaded(setting: Callable[[ModuleType], None]) -> None:
    """Applies `setting` to the extension before its next use, without compiling it."""
    with _lock:
        if _module is None:
            _settings.append(setting)
        else:
            setting(_module)


def load() -> ModuleType:
    """The extension, compiled first if need be."""
    global _module, _failure
    if _module is not None:
        return _module
    with _lock:
        if _module is None and _failure is None:
            try:
                built = _compile.find_binary(visible_architectures())
                module = import_binary(built or _compile.build(first_use_architectures()))
                for setting in _settings:
                    setting(module)
                _module = module
            except (BuildError, ImportError) as error:
                _failure = str(error)
        if _module is None:
            raise RuntimeError(
                f"fused_wgrad has no usable GPU extension: {_failure}\n"
                "`python -m fused_wgrad info` shows what was found. To run on plain PyTorch "
                "instead, set FUSED_WGRAD_BACKEND=reference."
            )
        return _module
