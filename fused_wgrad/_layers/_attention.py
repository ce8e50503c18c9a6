"""`nn.MultiheadAttention`, with fused projections.

Torch's attention has no place for another projection. So this runs torch's own code, from copies of
its functions in which the name `linear` means ours. Torch itself is not changed, and one that
arranges those functions otherwise gives the same results, unfused.
"""

from collections.abc import Callable, Iterable
from functools import partial, wraps
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _torch_internals as internals
from .._build._extension import PLAIN_TYPES
from .._grads._gradients import is_folded_by_owner
from .._kernels import _reference, _wgrad
from ._autocast import autocast_operands
from ._calls import is_eager_pass
from ._destination import Destination
from ._linear import affine, can_fuse


class MultiheadAttention(nn.MultiheadAttention):
    @wraps(nn.MultiheadAttention.forward, assigned=("__doc__",))
    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        forward = _fused_forward(self) if is_eager_pass() else nn.MultiheadAttention.forward
        return forward(self, *args, **kwargs)

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript gets the stock class, around the same parameters."""
        stock = object.__new__(getattr(self, "_stock_class", nn.MultiheadAttention))
        vars(stock).update(vars(self))
        return stock


def _fused_forward(layer: MultiheadAttention) -> Callable[..., Any]:
    names: dict[str, Any] = {"linear": partial(_project, layer)}
    for name in internals.ATTENTION_PROJECTIONS:
        names[name] = _rebound(getattr(F, name, None), linear=names["linear"])
    attend = _rebound(F.multi_head_attention_forward, has_torch_function=_has_subclass, **names)
    functional = SimpleNamespace(**{**vars(F), "multi_head_attention_forward": attend})
    return _rebound(nn.MultiheadAttention.forward, F=functional)


def _has_subclass(tensors: Iterable[Tensor | None]) -> bool:
    """Torch asks about modes too, and under a default device's would start again without us."""
    return any(each is not None and type(each) not in PLAIN_TYPES for each in tensors)


def _rebound(function: Any, **names: object) -> Callable[..., Any]:
    """A copy in which these global names have other values."""
    if not isinstance(function, FunctionType):
        return function
    scope = {**function.__globals__, **names}
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _project(
    layer: MultiheadAttention, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Unless query, key and value are one tensor, `weight` may be a third or two of the whole."""
    whole, whole_bias = layer.in_proj_weight, layer.in_proj_bias
    is_part = whole is not None and internals.base_of(weight) is whole
    if is_folded_by_owner(whole if is_part else weight):
        return F.linear(input, weight, bias)
    if not (is_part and can_fuse(input, whole, whole_bias)):
        return affine(input, weight, bias, False, False)
    first = (weight.storage_offset() - whole.storage_offset()) // whole.stride(0)
    rows = slice(int(first), int(first) + len(weight))
    input, operand = autocast_operands(input, whole)
    output = _FusedRows.apply(input, operand[rows], whole, whole_bias, rows)
    return internals.for_split_backward(output)


class _FusedRows(torch.autograd.Function):
    """`linear(input, weight[rows], bias[rows])`."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, operand: Tensor, weight: Tensor, bias: Tensor | None, rows: slice
    ) -> Tensor:
        ctx.save_for_backward(input, operand)
        ctx.layer = weight, bias, rows
        return F.linear(input, operand, None if bias is None else bias[rows]).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (input, operand), (weight, bias, rows) = ctx.saved_tensors, ctx.layer
        if torch.is_grad_enabled():  # double backward must reach the weight
            operand = weight[rows].to(operand.dtype)
        margins = rows.start, len(weight) - rows.stop
        edges = ctx.next_functions  # one for each argument that is a tensor
        with Destination(weight, edges[2][0], grad_output) as to_weight:
            to_weight.add_with(
                lambda buffer, *_: _wgrad.accumulate(input, grad_output, buffer[rows]),
                lambda dtype: F.pad(
                    _reference.product(input, grad_output, dtype), (0, 0, *margins)
                ),
                partial=True,
            )
        with Destination(bias, None if bias is None else edges[3][0], grad_output) as to_bias:
            if to_bias.wanted:
                to_bias.add(F.pad(_reference.column_sums(grad_output), margins))
        grad_input = grad_output @ operand if ctx.needs_input_grad[0] else None
        return grad_input, None, to_weight.result, to_bias.result, None
