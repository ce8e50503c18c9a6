"""Switches a model's layers to the fused backward."""

import functools
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from ._linear import Linear

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def convert(module: ModuleT) -> ModuleT:
    """Makes every `nn.Linear` in `module` a `fused_wgrad.Linear`, in place, and returns `module`.

    Parameters, hooks and the state_dict stay as they are. A layer with a `forward` of its own is
    left alone.
    """
    for layer in module.modules():
        if type(layer).forward is not nn.Linear.forward or "forward" in vars(layer):
            continue
        if isinstance(layer, nn.LazyLinear):
            layer.cls_to_become = Linear
        elif not parametrize.is_parametrized(layer):  # its weight is not a leaf
            original: type = type(layer)
            layer.__class__ = _fused_class(original)
    return module


@functools.cache
def _fused_class(original: type) -> type[nn.Module]:
    if original is nn.Linear:
        return Linear

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        # Pickle finds classes by name, and this one has no name of its own.
        return _new_fused, (original,), self.__getstate__()

    return type(original.__name__, (original, Linear), {"__reduce_ex__": __reduce_ex__})


def _new_fused(original: type) -> nn.Module:
    return object.__new__(_fused_class(original))
