"""Loads the autograd extension, csrc/autograd, which needs a C++ compiler but no GPU toolkit."""

import functools
import warnings
from types import ModuleType

import torch

from .._torch_internals import allow_fusing, wrap_call
from . import _compile, _extension
from ._host import BuildError

module: ModuleType | None = None  # set by `load`; layers read it on every call


@functools.cache
def load() -> ModuleType | None:
    """The extension, compiled first if need be. Without it, gradients go through autograd."""
    global module
    binary = _compile.find_autograd_binary()
    if not allow_fusing() or (binary is None and _extension.default_backend() == "reference"):
        return None
    try:
        loaded = _extension.import_binary(binary or _compile.build_autograd(), "_autograd")
    except (BuildError, ImportError) as error:
        message = f"fused_wgrad: gradients are right, but not fused, because of this: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None
    _extension.when_loaded(lambda gpu: loaded.use_kernels(gpu.kernels))
    wrap_call(torch.ops.fused_wgrad.linear_backward.default, loaded.with_shortcut)
    module = loaded
    return module
