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
from .._kernels import _reference, _wgrad
from . import _compiled
from ._autocast import autocast_operands
from ._calls import is_compiled_call, is_eager_pass, not_a_view
from ._destination import Destination, if_trained
from ._linear import can_fuse, linear


class MultiheadAttention(nn.MultiheadAttention):
    # Set by `convert`.
    _fuses_compiled = True

    @wraps(nn.MultiheadAttention.forward, assigned=("__doc__",))
    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        forward: Callable[..., Any] = nn.MultiheadAttention.forward
        if is_eager_pass():
            forward = _fused_forward()  # anew, since others replace F's functions at any time
        elif self._fuses_compiled and is_compiled_call(self.out_proj.weight, self.out_proj.weight):
            forward = _traced_forward
        return forward(self, *args, **kwargs)

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript gets the stock class, around the same parameters."""
        stock = object.__new__(getattr(self, "_stock_class", nn.MultiheadAttention))
        vars(stock).update(vars(self))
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


def _linear_rows(
    input: Tensor, weight: Tensor, bias: Tensor | None, start: int, end: int
) -> Tensor:
    if weight.requires_grad and is_compiled_call(input, weight, bias):
        return _compiled_rows(input, weight, bias, start, end)
    if can_fuse(input, weight, bias):
        return internals.for_split_backward(_fused_rows(input, weight, bias, start, end))
    return F.linear(input, weight[start:end], None if bias is None else bias[start:end])


def _fused_rows(input: Tensor, weight: Tensor, bias: Tensor | None, start: int, end: int) -> Tensor:
    input, operand = autocast_operands(input, weight)
    return _FusedRows.apply(input, operand[start:end], weight, bias, start, end)


_compiled_rows = _compiled.forward_operator("linear_rows", _fused_rows)
_traced_forward = _fused_forward()


class _FusedRows(torch.autograd.Function):
    """`linear(input, weight[start:end], bias[start:end])`."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, operand: Tensor, weight: Tensor, bias: Any, start: int, end: int
    ) -> Tensor:
        ctx.save_for_backward(input, operand)
        ctx.layer = weight, if_trained(bias), start, end
        return not_a_view(F.linear(input, operand, None if bias is None else bias[start:end]))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (input, operand), (weight, bias, start, end) = ctx.saved_tensors, ctx.layer
        if torch.is_grad_enabled():  # double backward must reach the weight
            operand = weight[start:end].to(operand.dtype)
        grad_input = grad_output @ operand if ctx.needs_input_grad[0] else None
        gradients = _rows_gradients(weight, bias, input, grad_output, start, end)
        return grad_input, None, *gradients, None, None


@_compiled.backward_operator("linear_rows_backward")
def _rows_gradients(
    weight: Tensor, bias: Tensor | None, input: Tensor, grad_output: Tensor, start: int, end: int
) -> _compiled.Gradients:
    margins = start, len(weight) - end
    with Destination(weight, grad_output) as to_weight, Destination(bias, grad_output) as to_bias:
        to_weight.add_with(
            lambda buffer, *_: _wgrad.accumulate(input, grad_output, buffer[start:end]),
            lambda dtype: F.pad(_reference.product(input, grad_output, dtype), (0, 0, *margins)),
            partial=True,
        )
        if to_bias.wanted:
            to_bias.add(F.pad(_reference.column_sums(grad_output), margins))
    return to_weight.result, to_bias.result
