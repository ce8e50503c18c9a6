"""Subclasses of `nn.Linear` whose own forward only spells out the product, as Falcon's does."""

import functools
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._layers._linear import affine
from ._kind import LayerKind

# With no other name, a forward can depend on nothing but its input and the two parameters.
_PRODUCT_NAMES = {"weight", "bias", "T", "mT", "t", "transpose", "torch", "matmul", "add"}
_LINEAR_NAMES = {"weight", "bias", "torch", "nn", "functional", "F", "linear"}


class SpeltOutLinear(nn.Module):
    __constants__ = ("in_features", "out_features", "_adds_bias_after")
    weight: Tensor
    bias: Tensor | None

    # Set by `convert`.
    _fuses_compiled = True
    _fp8 = False
    _adds_bias_after = True

    def forward(self, input: Tensor) -> Tensor:
        bias = self.bias
        inner = None if self._adds_bias_after else bias
        if torch.jit.is_scripting():
            output = F.linear(input, self.weight, inner)
        else:  # TorchScript does not compile this branch
            fp8 = self._fp8 and self.training
            output = affine(input, self.weight, inner, False, self._fuses_compiled, fp8=fp8)
        if bias is not None and self._adds_bias_after:  # which rounds twice, as it did
            output = output + bias
        return output


@functools.cache
def spells_out_product(forward: Any) -> bool:
    if not isinstance(forward, FunctionType) or forward is nn.Linear.forward:
        return False
    code = forward.__code__
    names = set(code.co_names)
    if code.co_argcount != 2 or code.co_freevars or forward.__kwdefaults__:
        return False
    if not (names <= _PRODUCT_NAMES or names <= _LINEAR_NAMES):
        return False
    input, weight, bias = (_samples(*shape) for shape in ((2, 3, 5), (4, 5), (4,)))
    try:
        return all(
            torch.equal(
                forward(SimpleNamespace(weight=weight, bias=each), input),
                F.linear(input, weight, each),
            )
            for each in (bias, None)
        )
    except (RuntimeError, TypeError, IndexError):
        return False


def _samples(*shape: int) -> Tensor:
    """Whole numbers, whose products are exact in any order."""
    generator = torch.Generator().manual_seed(len(shape))
    return torch.randint(-999, 999, shape, generator=generator, device="cpu").double()


class ProductKind(LayerKind):
    fused = SpeltOutLinear

    def stock(self) -> type[nn.Module]:
        return nn.Linear

    def matches(self, module: nn.Module) -> bool:
        return isinstance(module, nn.Linear) and self.can_take_over(type(module).forward)

    def can_take_over(self, forward: Any) -> bool:
        return forward is SpeltOutLinear.forward or spells_out_product(forward)

    def class_members(self, original: type) -> dict[str, Any]:
        forward = original.forward  # type: ignore[attr-defined]
        return {"_adds_bias_after": "linear" not in forward.__code__.co_names}
