"""A linear layer under `torch.compile`: fused, or else at least not rounded on its way to fp32."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._build import _extension
from .._kernels import _reference, _wgrad
from .._torch_internals import in_compiled_autograd
from . import _compiled
from ._autocast import autocast_dtype
from ._compiled import FusedDestination, backward_operator, find_accumulator, hand_to_autograd
from ._destination import Node, parameter_gradients


def would_round(weight: Tensor) -> bool:
    """Whether stock's backward would make a 16-bit gradient for an fp32 destination."""
    if weight.dtype is torch.float32:
        return autocast_dtype(weight) is not None
    return _compiled.goes_round_the_graph(weight)


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, fuse: bool
) -> Tensor:
    dtype = autocast_dtype(weight)
    operand = weight.detach().t() if transposed else weight.detach()
    if dtype is not None and weight.dtype is not torch.float64:
        input, operand = input.to(dtype), operand.to(dtype)
    return _CompiledLinear.apply(input, operand, weight, bias, transposed, fuse)


class _CompiledLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        operand: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        transposed: bool,
        fuse: bool,
    ) -> Tensor:
        ctx.save_for_backward(input, operand, weight, bias)
        ctx.transposed, ctx.fuse = transposed, fuse
        # The copy, which the compiler drops, is not a view and so may be changed in place.
        return F.linear(input, operand, bias).clone()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, operand, weight, bias = ctx.saved_tensors
        bias = bias if ctx.needs_input_grad[3] else None
        layer = input, grad_output, weight, bias, ctx.transposed
        grad_weight = grad_bias = None
        if ctx.fuse:
            torch.ops.fused_wgrad.linear_backward(*layer)
        elif weight.dtype is torch.float32:
            grad_weight, grad_bias = _in_fp32(*layer)
        else:
            torch.ops.fused_wgrad.linear_round_the_graph(*layer)
            grad_weight, grad_bias = torch.ops.fused_wgrad.linear_through_the_graph(*layer)
        grad_bias = None if bias is None else grad_bias
        return grad_output.matmul(operand), None, grad_weight, grad_bias, None, None


def _in_fp32(
    input: Tensor, grad_output: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool
) -> tuple[Tensor, Tensor | None]:
    gradient = weight.new_empty(weight.shape, dtype=torch.float32)
    factors = (grad_output, input) if transposed else (input, grad_output)
    _wgrad.wgrad_accumulate(*factors, gradient, overwrite=True)
    return gradient, None if bias is None else _reference.column_sums(grad_output)


@backward_operator("fused_wgrad::linear_backward")
def _linear_backward(
    input: Tensor, grad_output: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool
) -> None:
    if _added_in_cpp(input, grad_output, weight, bias, transposed):
        return
    with (
        FusedDestination(weight, grad_output) as to_weight,
        nullcontext() if bias is None else FusedDestination(bias, grad_output) as to_bias,
    ):
        to_weight.add_product(input, grad_output, to_bias, transposed=transposed)


def _like_outputs(
    input: Tensor, grad_output: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool
) -> tuple[Tensor, Tensor]:
    return _compiled.like_parameters(weight, bias)


def _accumulators(weight: Tensor, bias: Tensor | None) -> tuple[Node, Node] | None:
    to_weight, to_bias = find_accumulator(weight), None if bias is None else find_accumulator(bias)
    is_lost = to_weight is None or (bias is not None and to_bias is None)
    return None if is_lost else (to_weight, to_bias)


def _added_in_cpp(
    input: Tensor, grad_output: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool
) -> bool:
    """False, with nothing written, for any but the routine case on a GPU."""
    module = _extension.if_loaded()
    if module is None or in_compiled_autograd() or (nodes := _accumulators(weight, bias)) is None:
        return False
    to_weight, to_bias = nodes
    parameters = to_weight.variable, to_bias and to_bias.variable
    return module.add_linear_gradients_if_routine(input, grad_output, *parameters, transposed)


@backward_operator("fused_wgrad::linear_round_the_graph")
def _round_the_graph(
    input: Tensor, grad_output: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool
) -> None:
    """A compiled graph would return a 16-bit parameter's gradient in 16 bits."""
    if _added_in_cpp(input, grad_output, weight, bias, transposed):
        return
    if (nodes := _accumulators(weight, bias)) is None:
        return
    to_weight, to_bias = nodes
    parameters = to_weight.variable, to_bias and to_bias.variable
    left = parameter_gradients(input, grad_output, *parameters, to_weight, to_bias, 0, transposed)
    for node, gradient in zip(nodes, left, strict=True):
        if gradient is not None:
            hand_to_autograd(node, gradient)


@_compiled.output_operator("fused_wgrad::linear_through_the_graph", _like_outputs)
def _through_the_graph(
    input: Tensor, grad_output: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool
) -> tuple[Tensor, Tensor]:
    """Zeros, or the rounded gradients where the parameters cannot be found."""
    outputs = _compiled.like_parameters(weight, bias)
    if _accumulators(weight, bias) is not None:
        return outputs[0].zero_(), outputs[1].zero_()
    wide = _in_fp32(input, grad_output, weight, bias, transposed)
    for output, gradient in zip(outputs, wide, strict=True):
        if gradient is not None:
            output.copy_(gradient)
    return outputs
