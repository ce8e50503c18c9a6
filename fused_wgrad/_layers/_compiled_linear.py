"""A linear layer under `torch.compile`: fused, or else at least not rounded on its way to fp32."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._grads._destination import parameter_gradients
from .._kernels import _reference, _wgrad
from . import _compiled
from ._autocast import autocast_dtype
from ._compiled import backward_operator, destination, find_accumulator, hand_to_autograd


def would_round(weight: Tensor) -> bool:
    """Whether stock's backward would make a 16-bit gradient for an fp32 destination."""
    if weight.dtype is torch.float32:
        return autocast_dtype(weight) is not None
    return _compiled.would_round(weight)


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
            grad_weight, grad_bias = torch.ops.fused_wgrad.linear_gradients(*layer)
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
    with destination(weight, grad_output) as to_weight, destination(bias, grad_output) as to_bias:
        to_weight.add_product(input, grad_output, to_bias, transposed=transposed)


def _like_parameters(
    input: Tensor, grad_output: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool
) -> tuple[Tensor, Tensor]:
    for_bias = weight.new_empty(0) if bias is None else bias.new_empty(bias.shape)
    return weight.new_empty(weight.shape), for_bias


@backward_operator("fused_wgrad::linear_gradients", _like_parameters)
@torch.no_grad()
def _linear_gradients(
    input: Tensor, grad_output: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool
) -> tuple[Tensor, Tensor]:
    """A compiled graph returns a 16-bit parameter's gradient in 16 bits, whatever its `grad_dtype`.

    So this returns zeros, and sends the gradients round the graph. It rounds them only where the
    parameters cannot be found.
    """
    outputs = _like_parameters(input, grad_output, weight, bias, transposed)
    nodes = [find_accumulator(saved) for saved in (weight, bias) if saved is not None]
    if None in nodes:
        wide = _in_fp32(input, grad_output, weight, bias, transposed)
        for output, gradient in zip(outputs, wide, strict=True):
            if gradient is not None:
                output.copy_(gradient)
        return outputs
    to_weight, to_bias = nodes[0], None if bias is None else nodes[1]
    parameters = to_weight.variable, to_bias and to_bias.variable
    left = parameter_gradients(input, grad_output, *parameters, to_weight, to_bias, 0, transposed)
    for node, gradient in zip((to_weight, to_bias), left, strict=True):
        if gradient is not None:
            hand_to_autograd(node, gradient)
    return outputs[0].zero_(), outputs[1].zero_()
