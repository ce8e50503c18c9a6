"""A head's logits, their cross-entropy and its gradient, with no wider copy of the logits.

The layer has checked the arguments. Nothing here waits for the device.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _torch_internals as internals
from .._build import _extension

# GEMMs are fast on a multiple of this many classes. cuBLAS can also silently leave out the classes
# past one when it sums over them: csrc/core/blaslt/whole_grains.h.
_CLASS_GRAIN = 64
# The logits that the reference widens at a time: few enough for a CPU's cache, or to fill a GPU.
_CPU_BLOCK, _GPU_BLOCK = 2**18, 2**24


class Formula(NamedTuple):
    """The softmax sees `cap * tanh(scale * logits / cap)`, or `scale * logits` if `cap` is zero."""

    ignore_index: int = -100
    label_smoothing: float = 0.0
    scale: float = 1.0
    cap: float = 0.0


def loss_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def padded(classes: int) -> int:
    return -(-classes // _CLASS_GRAIN) * _CLASS_GRAIN


def _class_ranges(classes: int) -> list[slice]:
    """The classes past the last whole grain, if there are any, and then the others."""
    whole = classes - classes % _CLASS_GRAIN
    return [slice(start, end) for start, end in ((whole, classes), (0, whole)) if start < end]


def write_logits(input: Tensor, weight: Tensor, bias: Tensor | None, room: Tensor) -> Tensor:
    """`F.linear`, as a corner of `room`, which is `padded(classes)` wide."""
    logits = room[: len(input), : len(weight)]
    for part in _class_ranges(len(weight)):
        if bias is None:
            torch.mm(input, weight[part].t(), out=logits[:, part])
        else:
            torch.addmm(bias[part], input, weight[part].t(), out=logits[:, part])
    return logits


def write_grad_input(grad_logits: Tensor, weight: Tensor, grad_input: Tensor) -> None:
    """The small product goes first, so that the large one is not rounded twice."""
    for beta, part in enumerate(_class_ranges(len(weight))):
        torch.addmm(grad_input, grad_logits[:, part], weight[part], beta=beta, out=grad_input)


def write_losses(
    logits: Tensor, target: Tensor, normalizers: Tensor, losses: Tensor, formula: Formula
) -> None:
    """Fills `losses`, and the `(tokens, 2)` `normalizers` that `write_gradient` needs."""
    if _extension.serves(logits):
        _extension.load().cross_entropy(logits, target, normalizers, losses, formula)
        return
    for block in _blocks(logits):
        losses[block] = token_losses(logits[block], target[block], formula)


def mean_loss(losses: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The mean over the tokens that are not ignored, and their count."""
    if _extension.serves(losses):
        return _extension.load().mean_loss(losses, target, ignore_index)
    count = (target != ignore_index).sum()
    return losses.sum() / count, count


def write_gradient(
    logits: Tensor,
    target: Tensor,
    normalizers: Tensor,
    grad: Tensor,
    formula: Formula,
    out: Tensor,
    count: Tensor | None = None,
) -> None:
    """Writes `gradient` to `out`, which may be the logits."""
    if _extension.serves(logits) and not internals.is_zero_tensor(grad):
        kernel = _extension.load().cross_entropy_backward
        kernel(logits, target, normalizers, grad, formula, out, count)
        return
    grad = grad.expand_as(target)
    for block in _blocks(logits):
        out[block] = gradient(logits[block], target[block], grad[block], formula, count)


def _blocks(logits: Tensor) -> Iterator[slice]:
    step = max((_CPU_BLOCK if logits.is_cpu else _GPU_BLOCK) // logits.shape[1], 1)
    return (slice(first, first + step) for first in range(0, len(logits), step))


def _activated(logits: Tensor, formula: Formula) -> Tensor:
    values = logits.to(loss_dtype(logits.dtype))
    if formula.cap:
        return formula.cap * torch.tanh(values * (formula.scale / formula.cap))
    return values if formula.scale == 1 else values * formula.scale


def token_losses(logits: Tensor, target: Tensor, formula: Formula) -> Tensor:
    """From operations that autograd and the compiler know."""
    return F.cross_entropy(
        _activated(logits, formula),
        target,
        reduction="none",
        ignore_index=formula.ignore_index,
        label_smoothing=formula.label_smoothing,
    )


def gradient(
    logits: Tensor, target: Tensor, grad: Tensor, formula: Formula, count: Tensor | None = None
) -> Tensor:
    """The logits', from operations that autograd knows. The tokens' losses have `grad / count`."""
    values, smoothing = _activated(logits, formula), formula.label_smoothing
    ignored = (target == formula.ignore_index)[:, None]
    classes = target[:, None].masked_fill(ignored, 0)
    result = values.softmax(1).scatter_add(
        1, classes, values.new_full(classes.shape, smoothing - 1)
    )
    if smoothing:
        result = result - smoothing / logits.shape[1]
    slope = formula.scale * (1 - (values / formula.cap).square() if formula.cap else 1)
    # Not a product with zero: with every token ignored, a mean's gradient is infinite.
    factor = torch.where(ignored, 0, (grad if count is None else grad / count).reshape(-1, 1))
    return (result * (slope * factor)).to(logits.dtype).masked_fill(ignored, 0)
