"""A layer of experts under `torch.compile`."""

from typing import Any, Literal

import torch
from torch import Tensor

from .._kernels import _checks, _grouped, _grouped_mm, _rows
from . import _compiled
from ._autocast import compute_dtype
from ._calls import is_compiled_call
from ._grouped_gradients import bias_gradient, needs_fp32_buffer, ordered_factors, weight_gradient

# How a compiled backward hands over the parameters' gradients: see `_compiled.deliver`.
Way = Literal["fused", "round the graph", "through the graph"]


def grouped_linear(
    input: Tensor, weight: Tensor, offs: Tensor, bias: Tensor | None, transposed: bool, fuse: bool
) -> Tensor:
    input, operand = input.to(compute_dtype(input)), weight.detach().to(compute_dtype(weight))
    way = _way(input, weight, bias, fuse)
    return _CompiledGroupedLinear.apply(input, operand, weight, offs, bias, transposed, way)


def _way(input: Tensor, weight: Tensor, bias: Tensor | None, fuse: bool) -> Way:
    if not (weight.requires_grad and is_compiled_call(input, weight, bias)):
        return "through the graph"
    if fuse and not (
        _compiled.has_hooks(weight) or (bias is not None and _compiled.has_hooks(bias))
    ):
        return "fused"
    return "round the graph" if _compiled.goes_round_the_graph(weight) else "through the graph"


class _CompiledGroupedLinear(torch.autograd.Function):
    """What torch.compile traces."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        operand: Tensor,
        weight: Tensor,
        offs: Tensor,
        bias: Tensor | None,
        transposed: bool,
        way: Way,
    ) -> Tensor:
        ctx.save_for_backward(input, operand, weight, offs, bias)
        ctx.transposed, ctx.way = transposed, way
        bias = None if bias is None else bias.to(operand.dtype)
        return torch.ops.fused_wgrad.grouped_mm(input, operand, offs, bias, not transposed)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, operand, weight, offs, bias = ctx.saved_tensors
        operators, transposed = torch.ops.fused_wgrad, ctx.transposed
        grad_input = operators.grouped_mm(grad_output, operand, offs, None, transposed)
        grad_weight = grad_bias = None
        bias = bias if ctx.needs_input_grad[4] else None
        if ctx.way != "through the graph":
            layer = input, grad_output, offs, weight, bias, transposed
            operators.grouped_linear_backward(*layer, ctx.way == "fused")
            if ctx.way == "round the graph":
                outputs = operators.grouped_linear_through_the_graph(*layer)
                grad_weight, grad_bias = outputs[0], None if bias is None else outputs[1]
        else:
            if ctx.needs_input_grad[2]:
                grad_weight = operators.grouped_products(input, grad_output, offs, transposed)
            if bias is not None:
                groups = _grouped_mm.group_of_each_row(offs, grad_output)
                grad_bias = _rows.row_sums(grad_output.to(_sum_dtype(input)), groups, len(offs))
        return grad_input, None, grad_weight, None, grad_bias, None, None


def _sum_dtype(input: Tensor) -> torch.dtype:
    return torch.promote_types(input.dtype, torch.float32)


@torch.library.custom_op("fused_wgrad::grouped_mm", mutates_args=())
def _multiply(
    rows: Tensor, matrices: Tensor, offs: Tensor, bias: Tensor | None, transpose: bool
) -> Tensor:
    offs = _checks.checked_offsets("offs", offs, len(rows), rows.device)
    offs = _grouped_mm.safe_offsets(offs, rows)
    return _grouped_mm.multiply(rows, matrices.mT if transpose else matrices, offs, bias)


@_multiply.register_fake
def _(rows: Tensor, matrices: Tensor, offs: Tensor, bias: Tensor | None, transpose: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], matrices.shape[1 if transpose else 2])


def _empty_products(input: Tensor, grad_output: Tensor, offs: Tensor, transposed: bool) -> Tensor:
    sizes = grad_output.shape[1], input.shape[1]
    return input.new_empty(
        offs.shape[0], *sizes[:: -1 if transposed else 1], dtype=_sum_dtype(input)
    )


@torch.library.custom_op("fused_wgrad::grouped_products", mutates_args=())
def _products(input: Tensor, grad_output: Tensor, offs: Tensor, transposed: bool) -> Tensor:
    result = _empty_products(input, grad_output, offs, transposed)
    _grouped.accumulate(
        *ordered_factors(input, grad_output, transposed), result, offs, overwrite=True
    )
    return result


_products.register_fake(_empty_products)


@_compiled.backward_operator("fused_wgrad::grouped_linear_backward")
def _backward(
    input: Tensor,
    grad_output: Tensor,
    offs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transposed: bool,
    fuse: bool,
) -> None:
    of_weight = weight_gradient(ordered_factors(input, grad_output, transposed), offs)
    in_fp32 = needs_fp32_buffer(grad_output, offs)
    _compiled.deliver(weight, grad_output, *of_weight, fuse, in_parts=in_fp32)
    if bias is not None:
        _compiled.deliver(bias, grad_output, *bias_gradient(grad_output, offs), fuse)


def _like_outputs(
    input: Tensor, grad_output: Tensor, offs: Tensor, weight: Tensor, bias: Tensor | None, _: bool
) -> tuple[Tensor, Tensor]:
    return _compiled.like_parameters(weight, bias)


@_compiled.output_operator("fused_wgrad::grouped_linear_through_the_graph", _like_outputs)
def _through_the_graph(
    input: Tensor,
    grad_output: Tensor,
    offs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transposed: bool,
) -> tuple[Tensor, Tensor]:
    _, formula = weight_gradient(ordered_factors(input, grad_output, transposed), offs)
    for_weight = _compiled.graph_output(weight, formula)
    if bias is None:
        return for_weight, weight.new_empty(0)
    return for_weight, _compiled.graph_output(bias, bias_gradient(grad_output, offs)[1])
