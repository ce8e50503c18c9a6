"""`F.linear`, with a backward that accumulates the parameters' gradients where they are kept."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import _destination, _extension, _ledger, _reference, _wgrad
from ._destination import InPlace, Node, Route, is_plain

_FUSED_DTYPES = (*_extension.KERNEL_DTYPES, torch.float64)


class Linear(nn.Linear):
    """An `nn.Linear` that calls `fused_wgrad.linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. Backward adds to `weight.main_grad` if there is one, and else to `weight.grad`.

    Where writing in place could be wrong, the gradient goes through autograd as usual.
    """
    if not can_fuse(input, weight, bias) or weight.dim() != 2:
        return F.linear(input, weight, bias)
    return _FusedLinear.apply(*autocast_operands(input, weight), weight, bias)


def can_fuse(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        not torch.compiler.is_dynamo_compiling()
        and torch.is_grad_enabled()
        and is_plain(input)
        and is_plain(weight)
        and weight.requires_grad
        and weight.is_leaf
        and weight.dtype in _FUSED_DTYPES
        and weight.numel() > 0
        and not input.is_nested
        and (bias is None or (is_plain(bias) and bias.shape == weight.shape[:1]))
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
        and not torch._C._is_tracing()
    )


def autocast_operands(input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The two as autocast would cast them. No gradient flows through the weight's cast."""
    device = weight.device.type
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return input, weight.detach()
    dtype = torch.get_autocast_dtype(device)
    if input.dtype in _extension.KERNEL_DTYPES:
        input = input.to(dtype)
    if weight.dtype is dtype or weight.dtype is torch.float64:
        return input, weight.detach()
    # This einsum is the identity, but autocast casts for it through its cache. So a weight that is
    # used twice is cast and kept once, as in stock PyTorch.
    return input, torch.einsum("...->...", weight).detach().to(dtype)


class _FusedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, operand: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(input, operand if ctx.needs_input_grad[0] else None)
        # Checkpointing and offloading hand back saved tensors without their attributes.
        ctx.weight, ctx.bias = weight, bias
        ctx.set_materialize_grads(False)
        # The result may be a view, and a Function's views cannot be changed in place.
        return F.linear(input, operand, None if bias is None else bias.detach()).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_output is None:
            return None, None, None, None
        input, operand = ctx.saved_tensors
        rows = _reference.as_rows(grad_output)
        grad_input = None
        if ctx.needs_input_grad[0]:
            if torch.is_grad_enabled():  # double backward must reach the weight
                operand = ctx.weight.to(operand.dtype)
            grad_input = rows.mm(operand).view(input.shape)
        accumulators = [node for node, _ in ctx.next_functions[2:]]
        gradients = parameter_gradients(input, rows, ctx.weight, ctx.bias, *accumulators)
        return grad_input, None, *gradients


def parameter_gradients(
    input: Tensor,
    grad_output: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    weight_accumulator: Node,
    bias_accumulator: Node = None,
    sm_margin: int = 0,
) -> tuple[Tensor | None, Tensor | None]:
    """Accumulates a layer's gradients, and returns what backward is to return for the two."""
    input, grad_output = _reference.as_rows(input), _reference.as_rows(grad_output)
    for_weight = _destination.choose(weight, weight_accumulator, grad_output)
    for_bias: InPlace | Route = Route.UNWANTED
    if bias is not None:
        for_bias = _destination.choose(bias, bias_accumulator, grad_output)

    grad_weight = grad_bias = fused_bias = None
    if isinstance(for_weight, InPlace):
        if isinstance(for_bias, InPlace) and for_bias.overwrite == for_weight.overwrite:
            fused_bias = for_bias.buffer
        ledger = _ledger.before_write(weight)
        slot = ledger.slot(weight) if ledger else None
        has_sum = _wgrad.accumulate(
            input,
            grad_output,
            for_weight.buffer,
            fused_bias,
            slot,
            for_weight.overwrite,
            "auto",
            sm_margin,
        )
        if ledger and has_sum:
            ledger.record(weight, for_weight.buffer)
        grad_weight = for_weight.commit()
    elif for_weight is Route.ORDINARY:
        grad_weight = _ordinary_weight_gradient(input, grad_output, weight)

    if isinstance(for_bias, InPlace):
        if fused_bias is None:
            _reference.bias_grad(grad_output, for_bias.buffer, for_bias.overwrite)
        grad_bias = for_bias.commit()
    elif for_bias is Route.ORDINARY:
        grad_bias = grad_output.sum(0, dtype=torch.promote_types(grad_output.dtype, torch.float32))
    return grad_weight, grad_bias


def _ordinary_weight_gradient(input: Tensor, grad_output: Tensor, weight: Tensor) -> Tensor:
    if weight.dtype is not torch.float32 or input.dtype is torch.float32:
        return grad_output.t().mm(input)
    # Under autocast, an fp32 weight's gradient must not pass through 16 bits.
    if torch.is_grad_enabled() or not is_plain(grad_output):
        with torch.autocast(weight.device.type, enabled=False):
            return grad_output.t().float().mm(input.float())
    gradient = torch.empty_like(weight)
    _wgrad.accumulate(input, grad_output, gradient, overwrite=True)
    return gradient
