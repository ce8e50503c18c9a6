"""`nn.MultiheadAttention`, with fused projections.

Torch's attention has no place for another projection. So this runs torch's own code, from copies of
its functions in which the name `linear` means ours. Torch itself is not changed, and one that
arranges those functions otherwise gives the same results, unfused.
"""

from collections.abc import Callable, Iterable
from functools import wraps
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _torch_internals as internals
from .._build._extension import PLAIN_TYPES
from ._calls import is_compiled_call, is_eager
from ._linear import affine, linear


class MultiheadAttention(nn.MultiheadAttention):
    # Set by `convert`.
    _fuses_compiled = True

    @wraps(nn.MultiheadAttention.forward, assigned=("__doc__",))
    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        forward: Callable[..., Any] = nn.MultiheadAttention.forward
        if not hasattr(self, "_fuses_compiled"):  # a wrapper has held this past `unconvert`
            return forward(self, *args, **kwargs)
        if is_eager() and torch.is_grad_enabled():
            forward = _fused_forward()  # anew, since others replace F's functions at any time
        elif self._fuses_compiled and is_compiled_call(self.out_proj.weight, self.out_proj.weight):
            forward = _traced_forward
        return forward(self, *args, **kwargs)

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript gets the stock class, around the same parameters."""
        stock = object.__new__(getattr(self, "_stock_class", nn.MultiheadAttention))
        vars(stock).update(self.__getstate__())
        return stock


def _fused_forward() -> Callable[..., Any]:
    separately = _rebound(getattr(F, internals.PROJECT_SEPARATELY, None), linear=linear)
    names = {internals.PROJECT_SEPARATELY: separately, internals.PROJECT_PACKED: _project_packed}
    attend = _rebound(
        F.multi_head_attention_forward, has_torch_function=_has_subclass, linear=linear, **names
    )
    return _rebound(nn.MultiheadAttention.forward, F=_Functional(attend))


class _Functional:
    """`torch.nn.functional`, with another attention."""

    def __init__(self, attend: Callable[..., Any]) -> None:
        self.multi_head_attention_forward = attend

    def __getattr__(self, name: str) -> Any:
        return getattr(F, name)


def _has_subclass(tensors: Iterable[Tensor | None]) -> bool:
    """Torch asks about modes too, and under a default device's would start again without us."""
    return any(each is not None and type(each) not in PLAIN_TYPES for each in tensors)


def _rebound(function: Any, **names: object) -> Callable[..., Any]:
    """A copy in which these global names have other values."""
    if not isinstance(function, FunctionType):
        return function
    scope = {**function.__globals__, **names}
    del scope["__name__"]  # or Dynamo would look the names up in that module
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _project_packed(
    query: Tensor, key: Tensor, value: Tensor, weight: Tensor, bias: Tensor | None = None
) -> list[Tensor]:
    """One GEMM for each distinct input, as in torch."""
    width = query.shape[-1]
    if query is key and key is value:
        parts = linear(query, weight, bias).chunk(3, -1)
    elif key is value:
        rest = _linear_rows(key, weight, bias, width, 3 * width).chunk(2, -1)
        parts = (_linear_rows(query, weight, bias, 0, width), *rest)
    else:
        parts = tuple(
            _linear_rows(input, weight, bias, index * width, (index + 1) * width)
            for index, input in enumerate((query, key, value))
        )
    return [part.contiguous() for part in parts]


def _linear_rows(input: Tensor, weight: Tensor, bias: Tensor | None, *rows: int) -> Tensor:
    return affine(input, weight, bias, False, True, list(rows))


_traced_forward = _fused_forward()
