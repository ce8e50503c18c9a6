"""Switches a model's layers to the fused backward."""

import functools
import sys
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._layers._linear import Linear, affine

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def convert(
    module: ModuleT,
    *,
    fuse_compiled: bool = False,
    reuse_casts: bool = False,
    verbose: bool = False,
) -> ModuleT:
    """Gives each `nn.Linear` and Hugging Face `Conv1D` in `module` the fused backward, in place.

    Returns `module`. Parameters, hooks and the state_dict stay as they are. A layer with a
    `forward` of its own is left alone. Converting again replaces the options.

    Args:
        fuse_compiled: keep the fusion under `torch.compile`. This needs `main_grad` and a plain
            `backward()`, and raises without them.
        reuse_casts: under autocast, keep each weight's 16-bit cast until the weight changes,
            instead of casting it in every micro-batch. This holds two more bytes a weight.
        verbose: print what became of each linear layer, and why.
    """
    kinds: tuple[type[nn.Module], ...] = (nn.Linear, *_conv1d())
    never_called = {id(m.out_proj) for m in module.modules() if type(m) is nn.MultiheadAttention}
    for name, layer in module.named_modules():
        if not isinstance(layer, kinds):
            continue
        obstacle = _obstacle(layer)
        if id(layer) in never_called:
            obstacle = "MultiheadAttention uses its weight without calling it"
        if obstacle is None:
            _switch(layer)
            vars(layer).update(_fuse_compiled=fuse_compiled, _reuse_casts=reuse_casts)
        if verbose:
            outcome = "converted" if obstacle is None else f"not converted: {obstacle}"
            if obstacle is None and not any(p.requires_grad for p in layer.parameters()):
                outcome += " (frozen, so it has no gradient to fuse)"
            print(f"{name or type(layer).__name__}: {outcome}")
    return module


def _conv1d() -> tuple[type[nn.Module], ...]:
    # No model can hold one until transformers has been imported.
    utilities = sys.modules.get("transformers.pytorch_utils")
    return () if utilities is None else (utilities.Conv1D,)


def _obstacle(layer: nn.Module) -> str | None:
    known: tuple[type[nn.Module], ...] = (nn.Linear, Linear, _TransposedLinear, *_conv1d())
    if "forward" in vars(layer):
        return "its forward has been replaced"
    if not any(type(layer).forward is kind.forward for kind in known):
        return f"{type(layer).__name__} has a forward of its own"
    if parametrize.is_parametrized(layer):
        return "it is parametrized, so autograd must see its gradients"
    return None


def _switch(layer: nn.Module) -> None:
    if isinstance(layer, nn.LazyLinear):
        layer.cls_to_become = Linear
    elif not isinstance(layer, Linear | _TransposedLinear):
        original: type = type(layer)
        layer.__class__ = _fused_class(original)


class _TransposedLinear(nn.Module):
    """The forward of a `Conv1D`, whose weight is `(in_features, out_features)`."""

    weight: Tensor
    bias: Tensor
    _fuse_compiled = False
    _reuse_casts = False

    def forward(self, x: Tensor) -> Tensor:
        return affine(x, self.weight, self.bias, True, self._fuse_compiled, self._reuse_casts)


@functools.cache
def _fused_class(original: type) -> type[nn.Module]:
    if original is nn.Linear:
        return Linear

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        # Pickle finds classes by name, and this one has no name of its own.
        return _new_fused, (original,), self.__getstate__()

    bases = (original, Linear) if issubclass(original, nn.Linear) else (_TransposedLinear, original)
    return type(original.__name__, bases, {"__reduce_ex__": __reduce_ex__})


def _new_fused(original: type) -> nn.Module:
    return object.__new__(_fused_class(original))
