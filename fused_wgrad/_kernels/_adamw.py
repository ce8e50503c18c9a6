"""One step of AdamW, which unscales and clips each gradient as it reads it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._build import _extension
from . import _masters, _reference


class Row(NamedTuple):
    """One parameter's tensors. All but `step` have its shape, and `gradient` is only read."""

    weight: Tensor
    gradient: Tensor
    average: Tensor
    average_square: Tensor
    rest: Tensor  # a bf16 weight's remainder, an fp16 one's master, and any other weight itself
    step: Tensor


class Settings(NamedTuple):
    lr: float | Tensor
    beta1: float
    beta2: float
    eps: float
    weight_decay: float


class Scaling(NamedTuple):
    """What the gradients are multiplied by. The other two need `norm`."""

    norm: Tensor | None = None  # of the unscaled gradients
    max_norm: float = math.inf
    inv_scale: Tensor | None = None  # with it, a norm that is not finite skips the step

    def to(self, device: torch.device) -> "Scaling":
        norm, inv_scale = (t if t is None else t.to(device) for t in (self.norm, self.inv_scale))
        return Scaling(norm, self.max_norm, inv_scale)

    def factor(self) -> Tensor | None:
        if self.max_norm == math.inf:
            return self.inv_scale
        assert self.norm is not None
        clip = (self.max_norm / (self.norm + 1e-6)).clamp(max=1.0)
        return clip if self.inv_scale is None else clip * self.inv_scale

    def overflowed(self) -> Tensor | None:
        return None if self.inv_scale is None or self.norm is None else ~self.norm.isfinite()


def adamw(rows: Sequence[Row], settings: Settings, scaling: Scaling) -> None:
    """Call it with gradients off. The rows may differ in device, dtype and layout."""
    if not rows or _run_kernel(rows, settings, scaling):
        return
    by_kind = defaultdict(list)
    for row in rows:
        by_kind[row.weight.device, _suits_kernel(row.weight)].append(row)
    for (device, suits_kernel), alike in by_kind.items():
        here = scaling.to(device)
        if not (suits_kernel and _run_kernel(list(map(_laid_out_alike, alike)), settings, here)):
            _run_reference(alike, settings, here)


def _suits_kernel(weight: Tensor) -> bool:
    return _extension.serves(weight) and _reference.in_memory_order(weight).is_contiguous()


def _laid_out_alike(row: Row) -> Row:
    weight, gradient = row.weight, row.gradient
    if _extension.takes(gradient) and gradient.stride() == weight.stride():
        return row
    return row._replace(gradient=torch.empty_like(row.average).copy_(gradient))


def _run_kernel(rows: Sequence[Row], settings: Settings, scaling: Scaling) -> bool:
    """False, with nothing written, unless the kernel can take all the tensors as they lie."""
    if not _extension.serves(rows[0].weight):
        return False
    device, lr = rows[0].weight.device, settings.lr
    on_device = lr.to(device, torch.float32) if isinstance(lr, Tensor) and not lr.is_cpu else None
    return _extension.load().adamw(
        *map(list, zip(*rows, strict=True)),
        device,
        float(lr) if on_device is None else 0.0,
        on_device,
        *settings[1:],
        *scaling.to(device),
    )


def _run_reference(rows: Sequence[Row], settings: Settings, scaling: Scaling) -> None:
    """For rows on one device. Only on the CPU does it read a value."""
    factor, overflowed = scaling.factor(), scaling.overflowed()
    if overflowed is not None and overflowed.is_cpu:
        if overflowed:
            return
        overflowed = None
    for row in rows:
        if overflowed is None:
            _update(row, settings, factor)
            continue
        written = {name: t for name, t in row._asdict().items() if name != "gradient"}
        tried = {id(tensor): tensor.clone() for tensor in written.values()}
        _update(row._replace(**{n: tried[id(t)] for n, t in written.items()}), settings, factor)
        for tensor in written.values():
            tensor.copy_(torch.where(overflowed, tensor, tried[id(tensor)]))


def _update(row: Row, settings: Settings, factor: Tensor | None) -> None:
    weight, gradient, average, average_square, rest, step = row
    lr, beta1, beta2, eps, weight_decay = settings
    if isinstance(lr, Tensor):
        lr = lr.reshape(()).to(weight.device, torch.float64)
    gradient = gradient.to(average.dtype)
    if factor is not None:
        gradient = gradient * factor
    count = step.add_(1).double()
    average.lerp_(gradient, 1 - beta1)
    average_square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    divisor = average_square.sqrt().div_((1 - beta2**count).sqrt()).add_(eps)
    master = weight if rest is weight else _masters.join(weight, rest)
    master.mul_(1 - lr * weight_decay).addcdiv_(average * (-lr / (1 - beta1**count)), divisor)
    if rest is not weight:
        weight.copy_(master)
        rest.copy_(master if rest.is_floating_point() else _masters.remainder_of(master))
