"""The layers from differentiable collectives and `F.linear`, for where fusing would be wrong."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _algorithms
from ._plan import Plan
from ._streams import exposed


def spread(tensor: Tensor, plan: Plan) -> Tensor:
    """All the tokens, for this rank's part of a product."""
    return _Collective.apply(tensor, plan, False, plan.sequence_parallel)


def collect(partial: Tensor, plan: Plan) -> Tensor:
    """The sum of the ranks' parts of a product."""
    return _Collective.apply(partial, plan, True, plan.sequence_parallel)


def sum_over_tokens(rows: Tensor, plan: Plan) -> Tensor:
    """A replicated bias's gradient, from this rank's rows of `grad_output`."""
    sums = rows.sum(0, dtype=torch.promote_types(rows.dtype, torch.float32))
    return _Collective.apply(sums, plan, True, False) if plan.sequence_parallel else sums


def column(input: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan) -> Tensor:
    return F.linear(spread(input, plan), weight, bias)


def row(input: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan) -> Tensor:
    output = collect(F.linear(input, weight), plan)
    if bias is None:
        return output
    if plan.sequence_parallel:  # each rank sees only its own tokens' share of the gradient
        bias = _Collective.apply(bias, plan, False, False)
    return (output + bias).to(output.dtype)


class _Collective(torch.autograd.Function):
    """Reduce-scatter and all-gather, or all-reduce and identity: each is the other's gradient."""

    @staticmethod
    def forward(tensor: Tensor, plan: Plan, sums: bool, sharded: bool) -> Tensor:
        if sharded:
            return (_algorithms.scattered if sums else _algorithms.gathered)(tensor, plan.transport)
        if not sums or plan.transport.size == 1:
            return tensor.view_as(tensor)
        total = tensor.clone(memory_format=torch.contiguous_format)
        exposed(plan.transport.all_reduce, total)
        return total

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.plan, ctx.sums, ctx.sharded = inputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Collective.apply(gradient, ctx.plan, not ctx.sums, ctx.sharded), None, None, None
