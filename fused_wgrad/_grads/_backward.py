"""The gradients of a layer's weight and bias: accumulated in place, or returned to autograd."""

import torch
from torch import Tensor

from .._kernels import _checks, _reference, _wgrad
from . import _destination, _ledger
from ._destination import InPlace, Node, Route, is_plain


def parameter_gradients(
    input: Tensor,
    grad_output: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    weight_accumulator: Node,
    bias_accumulator: Node = None,
    sm_margin: int = 0,
    transposed: bool = False,
) -> tuple[Tensor | None, Tensor | None]:
    """Accumulates a layer's gradients, and returns what backward is to return for the two."""
    if input.dim() != grad_output.dim():
        input, grad_output = _reference.as_rows(input), _reference.as_rows(grad_output)
    for_weight = _destination.choose(weight, weight_accumulator, grad_output)
    for_bias: InPlace | Route = Route.UNWANTED
    if bias is not None:
        for_bias = _destination.choose(bias, bias_accumulator, grad_output)
    right, left = (grad_output, input) if transposed else (input, grad_output)

    grad_weight = grad_bias = fused_bias = None
    if isinstance(for_weight, InPlace):
        if isinstance(for_bias, InPlace) and not transposed:  # the GEMM sums its left operand
            fused_bias = for_bias.buffer if for_bias.overwrite == for_weight.overwrite else None
        ledger = _ledger.before_write(weight)
        slot = ledger.slot(weight) if ledger else None
        has_sum = _wgrad.accumulate(
            right,
            left,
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
        grad_weight = _ordinary_weight_gradient(right, left, weight)

    if isinstance(for_bias, InPlace):
        if fused_bias is None:
            _checks.check_gradient("bias_grad", for_bias.buffer, grad_output.shape[-1:], input)
            _reference.bias_grad(grad_output, for_bias.buffer, for_bias.overwrite)
        grad_bias = for_bias.commit()
    elif for_bias is Route.ORDINARY:
        dtype = torch.promote_types(grad_output.dtype, torch.float32)
        grad_bias = _reference.as_rows(grad_output).sum(0, dtype=dtype)
    return grad_weight, grad_bias


def _ordinary_weight_gradient(input: Tensor, grad_output: Tensor, weight: Tensor) -> Tensor:
    takes_product = weight.dtype in (torch.float32, input.dtype)
    if torch.is_grad_enabled() or not is_plain(grad_output) or not takes_product:
        return _reference.product(input, grad_output, weight.dtype)
    gradient = torch.empty_like(weight)
    _wgrad.accumulate(input, grad_output, gradient, overwrite=True)
    return gradient
