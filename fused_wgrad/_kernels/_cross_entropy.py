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
    """Fills `losses`, and the `(tokens, 2)` `normalizers` that `to_gradient_` needs."""
    if _extension.serves(logits):
        _extension.load().cross_entropy(logits, target, normalizers, losses, formula)
        return
    for block in _blocks(logits):
        losses[block] = token_losses(logits[block], target[block], formula)


def to_gradient_(
    logits: Tensor, target: Tensor, normalizers: Tensor, grad_losses: Tensor, formula: Formula
) -> None:
    """Replaces the logits with their gradient."""
    if _extension.serves(logits) and not internals.is_zero_tensor(grad_losses):
        grad_losses = grad_losses.resolve_neg()
        _extension.load().cross_entropy_backward(logits, target, normalizers, grad_losses, formula)
        return
    for block in _blocks(logits):
        logits[block] = gradient(logits[block], target[block], grad_losses[block], formula)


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


def gradient(logits: Tensor, target: Tensor, grad_losses: Tensor, formula: Formula) -> Tensor:
    """The gradient of the logits, from operations that autograd knows."""
    values, classes = _activated(logits, formula), logits.shape[1]
    is_target = torch.arange(classes, device=logits.device) == target[:, None]
    smoothing = formula.label_smoothing
    wanted = is_target.to(values.dtype) * (1 - smoothing) + smoothing / classes
    slope = formula.scale * (1 - (values / formula.cap).square() if formula.cap else 1)
    # Not a product: with every token ignored, a mean's grad_losses is infinite.
    ignored = (target == formula.ignore_index)[:, None]
    factor = grad_losses[:, None].masked_fill(ignored, 0)
    result = (values.softmax(1) - wanted) * (slope * factor)
    return result.masked_fill(ignored, 0).to(logits.dtype)
