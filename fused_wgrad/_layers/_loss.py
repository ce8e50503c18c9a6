"""Cross-entropy with no fp32 copy of the logits: of given logits, or of a head, as one layer.

That layer keeps its logits, and backward turns them into their gradient in place. Logits that were
too large to keep, or that an earlier backward has used up, are computed again, a chunk at a time.
"""

import math
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .. import _torch_internals as internals
from .._kernels import _checks, _cross_entropy, _reference
from .._kernels._cross_entropy import Formula
from ._autocast import autocast_operands, compute_dtype
from ._calls import is_plain, is_plain_call
from ._destination import Destination, parameter_gradients
from ._linear import linear

SMALL_BYTES = 2**27  # on a GPU, a second tensor of this size costs less than _FusedLoss's Python
KEPT_BYTES = 4 * 2**30  # the largest logits that are kept for backward
CHUNK_BYTES = 2**30
_CPU_CHUNK_BYTES = 2**23  # a CPU's GEMM widens what it multiplies
_TOKEN_GRAIN = 128


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(input, linear_weight, linear_bias).float(), target)`.

    It makes no fp32 copy of the logits, and past 4 GiB of them it works in chunks. Backward adds
    the parameters' gradients where `linear` does. It follows autocast.

    Args:
        input: `(..., in_features)`.
        linear_weight: `(classes, in_features)`.
        target: `(...)`, each token's class. This is also the result's shape without a reduction.
        softcap: the loss is that of `softcap * tanh(logits / softcap)`.
    """
    _check_tensors(input, linear_weight, target, linear_bias)
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction is {reduction!r}: expected 'mean', 'sum' or 'none'")
    if not isinstance(ignore_index, int):
        raise TypeError(f"ignore_index is {ignore_index!r}: expected an int")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing is {label_smoothing}: expected a number from 0 to 1")
    if softcap is not None and not (isinstance(softcap, Real) and 0 < softcap < math.inf):
        raise ValueError(f"softcap is {softcap!r}: expected a positive number, or None")
    formula = Formula(ignore_index, float(label_smoothing), cap=float(softcap or 0))
    return head_loss(input, linear_weight, linear_bias, target.long(), reduction, formula)


def _check_tensors(input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None) -> None:
    _checks.check_tensor("linear_weight", weight)
    if weight.dim() != 2 or weight.numel() == 0:
        raise ValueError(
            f"linear_weight has shape {tuple(weight.shape)}: expected (classes, in_features), "
            "each 1 or more"
        )
    _checks.check_tensor("target", target, weight.device)
    if target.dtype not in (torch.int64, torch.int32, torch.uint8):
        raise TypeError(f"target has dtype {target.dtype}: expected class indices, in int64")
    shapes = [
        ("input", input, (*target.shape, weight.shape[1])),
        ("linear_weight", weight, weight.shape),
    ]
    if bias is not None:
        shapes.append(("linear_bias", bias, weight.shape[:1]))
    for name, tensor, shape in shapes:
        _checks.check_tensor(name, tensor, weight.device)
        if tensor.shape != shape:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}: expected {tuple(shape)}, since target "
                f"has shape {tuple(target.shape)} and linear_weight {tuple(weight.shape)}"
            )
        if not tensor.is_floating_point():
            raise TypeError(f"{name} has dtype {tensor.dtype}: expected a floating one")
        if compute_dtype(tensor) != compute_dtype(weight):
            raise TypeError(
                f"{name} has dtype {tensor.dtype}: expected linear_weight's, {weight.dtype}"
            )


def head_loss(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    reduction: str,
    formula: Formula,
) -> Tensor:
    """`linear_cross_entropy`, for arguments that are known to be right."""
    rows, classes = _reference.as_rows(input), target.reshape(-1).contiguous()
    width = _cross_entropy.padded(weight.shape[0])
    row_bytes = width * compute_dtype(weight).itemsize
    if not (is_plain_call(rows, weight, bias) and is_plain(classes)):
        losses = _unfused_losses(rows, weight, bias, classes, formula, width)
    elif rows.is_cuda and width == len(weight) and 0 < len(rows) * row_bytes <= SMALL_BYTES:
        loss = logits_loss(linear(rows, weight, bias), classes, reduction, formula)
        return loss.view(target.shape) if reduction == "none" else loss
    else:
        rows, operand = autocast_operands(rows, weight)
        keeps = torch.is_grad_enabled() and internals.saved_tensor_hooks() is None
        losses = _FusedLoss.apply(rows, operand, weight, classes, bias, formula, keeps)
        losses = internals.for_split_backward(losses)
    if reduction == "none":
        return losses.view(target.shape)
    total = losses.sum()
    return total if reduction == "sum" else total / (classes != formula.ignore_index).sum()


def logits_loss(logits: Tensor, target: Tensor, reduction: str, formula: Formula) -> Tensor:
    """For a plain call on `(tokens, classes)` logits, which it leaves as they are."""
    loss = _apply_logits_loss(logits, target, formula, reduction == "mean")
    return loss.sum() if reduction == "sum" else loss


class _LogitsLoss(torch.autograd.Function):
    """Gives each token's loss, or their mean, for which autograd would launch several kernels."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, formula: Formula, mean: bool) -> Tensor:
        loss = logits.new_empty(target.shape, dtype=_cross_entropy.loss_dtype(logits.dtype))
        normalizers, count, ctx.formula = loss.new_empty(*target.shape, 2), None, formula
        _cross_entropy.write_losses(logits, target, normalizers, loss, formula)
        if mean:
            loss, count = _cross_entropy.mean_loss(loss, target, formula.ignore_index)
        ctx.save_for_backward(logits, target, normalizers, count)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        logits, target, normalizers, count = ctx.saved_tensors
        if torch.compiler.is_dynamo_compiling() or torch.is_grad_enabled() or not is_plain(grad):
            out = _cross_entropy.gradient(logits, target, grad, ctx.formula, count)
        else:
            out = logits.new_empty(logits.shape)
            _cross_entropy.write_gradient(
                logits, target, normalizers, grad, ctx.formula, out, count
            )
        return out, None, None, None


# Function.apply first looks for torch.func's wrappers, which is_plain_call has ruled out.
_apply_logits_loss = super(torch.autograd.Function, _LogitsLoss).apply  # type: ignore[misc]


def _tokens_in_chunk(row_bytes: int, chunk_bytes: int) -> int:
    return max(chunk_bytes // row_bytes // _TOKEN_GRAIN, 1) * _TOKEN_GRAIN


def _unfused_losses(
    input: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, formula: Formula, width: int
) -> Tensor:
    """For the compiler, which fuses these operations itself, and for torch.func and subclasses."""

    def losses(input: Tensor, target: Tensor) -> Tensor:
        return _cross_entropy.token_losses(linear(input, weight, bias), target, formula)

    row_bytes = width * compute_dtype(weight).itemsize
    if not torch.compiler.is_dynamo_compiling() or input.shape[0] * row_bytes <= KEPT_BYTES:
        return losses(input, target)
    step = _tokens_in_chunk(row_bytes, CHUNK_BYTES)
    chunks = zip(input.split(step), target.split(step), strict=True)
    return torch.cat([checkpoint(losses, *chunk, use_reentrant=False) for chunk in chunks])


class _Logits:
    """Room for all of a call's logits if they are `kept`, and otherwise for a chunk of them."""

    def __init__(self, input: Tensor, weight: Tensor, keep: bool) -> None:
        tokens, width = len(input), _cross_entropy.padded(len(weight))
        row_bytes = width * input.dtype.itemsize
        self.kept = keep and tokens * row_bytes <= KEPT_BYTES
        if input.is_cpu:
            step = _tokens_in_chunk(row_bytes, min(_CPU_CHUNK_BYTES, CHUNK_BYTES))
        else:
            step = max(tokens, 1) if self.kept else _tokens_in_chunk(row_bytes, CHUNK_BYTES)
        self.chunks = [slice(first, first + step) for first in range(0, max(tokens, 1), step)]
        self._room = input.new_empty(tokens if self.kept else min(tokens, step), width)
        self._classes = len(weight)

    def compute(self, chunk: slice, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        room = self._room[chunk] if self.kept else self._room
        return _cross_entropy.write_logits(input[chunk], weight, bias, room)

    def __getitem__(self, chunk: slice) -> Tensor:
        return self._room[chunk, : self._classes]


class _FusedLoss(torch.autograd.Function):
    """Gives each token's loss. Reductions are left to autograd."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        operand: Tensor,
        weight: Tensor,
        target: Tensor,
        bias: Tensor | None,
        formula: Formula,
        keeps: bool,
    ) -> Tensor:
        offset = None if bias is None else bias.detach().to(input.dtype)
        logits = _Logits(input, operand, keeps and any(ctx.needs_input_grad))
        losses = input.new_empty(len(input), dtype=_cross_entropy.loss_dtype(input.dtype))
        normalizers = losses.new_empty(len(input), 2)
        for chunk in logits.chunks if len(input) else ():
            values = logits.compute(chunk, input, operand, offset)
            _cross_entropy.write_losses(
                values, target[chunk], normalizers[chunk], losses[chunk], formula
            )
        ctx.save_for_backward(input, operand, offset, target, normalizers)
        ctx.layer = weight, bias, formula
        if logits.kept:
            ctx.logits = logits  # not saved as the others are, since backward overwrites them
        ctx.set_materialize_grads(False)
        return losses

    @staticmethod
    def backward(ctx: Any, grad_losses: Tensor | None) -> tuple[Tensor | None, ...]:
        kept = vars(ctx).pop("logits", None)
        if grad_losses is None:
            return None, None, None, None, None, None, None
        input, operand, offset, target, normalizers = ctx.saved_tensors
        weight, bias, formula = ctx.layer
        trained = [p if ctx.needs_input_grad[i] else None for i, p in ((2, weight), (4, bias))]
        if torch.is_grad_enabled() or not is_plain(grad_losses) or len(input) == 0:
            # Double backward must reach the parameters.
            operand, offset = weight.to(input.dtype), None if bias is None else bias.to(input.dtype)
            gradient = _cross_entropy.gradient(
                F.linear(input, operand, offset).to(input.dtype), target, grad_losses, formula
            )
            grad_weight, grad_bias = parameter_gradients(trained[0], trained[1], input, gradient)
            return gradient @ operand, None, grad_weight, None, grad_bias, None, None

        logits = kept or _Logits(input, operand, keep=False)
        grad_input = input.new_empty(input.shape) if ctx.needs_input_grad[0] else None
        in_parts = len(logits.chunks) > 1
        with (
            Destination(trained[0], input, in_fp32=in_parts) as to_weight,
            Destination(trained[1], input, in_fp32=in_parts) as to_bias,
        ):
            for chunk in logits.chunks:
                values = logits[chunk] if kept else logits.compute(chunk, input, operand, offset)
                _cross_entropy.write_gradient(
                    values, target[chunk], normalizers[chunk], grad_losses[chunk], formula, values
                )
                if grad_input is not None:
                    _cross_entropy.write_grad_input(values, operand, grad_input[chunk])
                to_weight.add_product(input[chunk], values, to_bias)
        return grad_input, None, to_weight.result, None, to_bias.result, None, None
