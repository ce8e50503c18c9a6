"""The layers' autograd Functions: which algorithm runs where, around the fused accumulation."""

from typing import Any

import torch
from torch import Tensor

from .._kernels._reference import as_rows
from .._layers._destination import if_trained
from .._torch_internals import local_shard, saved_tensor_hooks
from . import _algorithms, _ordinary, _replicas, _single_gemm
from ._algorithms import matmul
from ._plan import SINGLE_GEMM, Plan
from ._split import Split

Gradients = tuple[Tensor | None, ...]


def _save(
    ctx: Any, input: Tensor, operand: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan
) -> None:
    kept = operand if ctx.needs_input_grad[0] else None
    # A write to a DTensor leaves its shard's version alone, so autograd would miss it. Under
    # saved-tensor hooks it checks no version.
    is_checked = kept is not None and kept.dtype is weight.dtype and saved_tensor_hooks() is None
    ctx.save_for_backward(input, kept, weight if is_checked else None)
    # Checkpointing and offloading hand back saved tensors without their attributes.
    ctx.weight, ctx.bias, ctx.plan = weight, if_trained(bias), plan


def _accumulate(
    ctx: Any, input: Tensor, grad_output: Tensor, bias: Tensor | None, sm_margin: int = 0
) -> Gradients:
    weight = ctx.weight if ctx.needs_input_grad[2] else None
    with _replicas.tuned(local_shard(ctx.weight)):
        return _gradients(weight, bias, input, grad_output, sm_margin)


def _gradients(*arguments: Any) -> Gradients:
    from .._layers._dtensor import split_gradients  # slow to import

    return split_gradients(*arguments)


def _shaped(rows: Tensor, input: Tensor, times: int = 1, over: int = 1) -> Tensor:
    """`rows` with the leading dimensions of `input`, its sequence made longer or shorter."""
    leading = list(input.shape[:-1])
    if leading:
        leading[0] = leading[0] * times // over
    return rows.view(*leading, rows.shape[1]).detach()  # a Function's views cannot be changed


def _gather_matmul(
    rows: Tensor, matrix: Tensor, bias: Tensor | None, plan: Plan
) -> tuple[Tensor, Tensor]:
    """All the tokens' rows, and their product."""
    if plan.overlap == SINGLE_GEMM and rows.numel() and matrix.numel():
        return _single_gemm.gather_matmul(rows, matrix, bias, plan.transport, plan.sm_margin)
    if plan.sequence_parallel:
        if plan.overlap:
            return _algorithms.ring_gather_matmul(rows, matrix, bias, plan.transport)
        rows = _algorithms.gathered(rows, plan.transport)
    return rows, matmul(rows, matrix, bias)


def _matmul_reduce(rows: Tensor, matrix: Tensor, plan: Plan) -> Tensor:
    transport, scatter = plan.transport, plan.sequence_parallel
    if plan.overlap == SINGLE_GEMM and rows.numel() and matrix.numel():
        return _single_gemm.matmul_scatter(rows, matrix, transport, plan.sm_margin)
    if plan.overlap and scatter and plan.chunks is None:
        return _algorithms.ring_matmul_scatter(rows, matrix, transport)
    chunks = (plan.chunks or transport.size) if plan.overlap else 1
    return _algorithms.pipelined_matmul_reduce(rows, matrix, transport, scatter, chunks)


class Column(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, operand: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan
    ) -> Tensor:
        _save(ctx, input, operand, weight, bias, plan)  # the shard alone: backward gathers again
        addend = None if bias is None else local_shard(bias).to(operand.dtype)
        _, output = _gather_matmul(as_rows(input), operand.t(), addend, plan)
        return _shaped(output, input, times=plan.transport.size if plan.sequence_parallel else 1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        input, operand, _ = ctx.saved_tensors
        plan, transport = ctx.plan, ctx.plan.transport
        tokens, rows = as_rows(input), as_rows(grad_output)

        if torch.is_grad_enabled() or not (plan.overlap and ctx.needs_input_grad[0]):
            grad_input = None
            if ctx.needs_input_grad[0]:
                partial = rows.mm(_differentiable(ctx, operand))
                grad_input = _ordinary.collect(partial, plan).view(input.shape)
            gradients = _accumulate(ctx, _ordinary.spread(tokens, plan), rows, ctx.bias)
            return grad_input, None, *gradients, None

        if plan.sequence_parallel:
            tokens, partial = _algorithms.bulk_gather(
                tokens, transport, lambda: matmul(rows, operand)
            )
        else:
            partial = matmul(rows, operand)
        grad_input, gradients = _algorithms.bulk_reduce(
            partial,
            transport,
            plan.sequence_parallel,
            lambda: _accumulate(ctx, tokens, rows, ctx.bias, plan.sm_margin),
        )
        return grad_input.view(input.shape), None, *gradients, None


class Row(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, operand: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan
    ) -> Tensor:
        _save(ctx, input, operand, weight, bias, plan)
        output = _matmul_reduce(as_rows(input), operand.t(), plan)
        if bias is not None:
            output.add_(local_shard(bias))
        return _shaped(output, input, over=plan.transport.size if plan.sequence_parallel else 1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        input, operand, _ = ctx.saved_tensors
        plan, rows, grad_input = ctx.plan, as_rows(grad_output), None

        if torch.is_grad_enabled():
            whole = _ordinary.spread(rows, plan)
            if ctx.needs_input_grad[0]:
                grad_input = whole.mm(_differentiable(ctx, operand)).view(input.shape)
            grad_weight, _ = _accumulate(ctx, input, whole, None)
            # Taken from `whole`, a second derivative would count the replicated bias on every rank.
            grad_bias = None
            if ctx.needs_input_grad[3]:
                sums = _ordinary.sum_over_tokens(rows, plan)
                grad_bias = Split(ctx.bias.device_mesh, None).whole(sums)
            return grad_input, None, grad_weight, grad_bias, None

        if ctx.needs_input_grad[0]:
            whole, product = _gather_matmul(rows, operand, None, plan)
            grad_input = product.view(input.shape)
        else:
            whole = _ordinary.spread(rows, plan)
        grad_weight, _ = _accumulate(ctx, input, whole, None)
        # Every rank now has every token's row, so the bias's gradient is whole with no reduction.
        # The GEMM would sum it in the order of the kernel that this rank chose.
        _, grad_bias = _gradients(None, ctx.bias, input, whole)
        return grad_input, None, grad_weight, grad_bias, None


def _differentiable(ctx: Any, operand: Tensor) -> Tensor:
    """The weight for the input's gradient. Double backward must reach the parameter through it."""
    return ctx.weight.to_local().to(operand.dtype) if torch.is_grad_enabled() else operand
