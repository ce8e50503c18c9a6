"""One step of AdamW, which unscales and clips each gradient as it reads it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw as torch_adamw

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
    if _extension.takes(row.gradient) and row.gradient.stride() == row.weight.stride():
        return row
    return row._replace(gradient=_like(row.gradient, row.average))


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
    """Torch's own AdamW, on one whole master at a time. The rows are on one device."""
    factor, overflowed, lr = scaling.factor(), scaling.overflowed(), settings.lr
    if isinstance(lr, Tensor):
        lr = float(lr) if lr.is_cpu else lr.to(rows[0].weight.device, torch.float32).reshape(())
    for weight, gradient, average, average_square, rest, step in rows:
        master = _like(weight if rest is weight else _masters.join(weight, rest), average)
        gradient = _like(gradient, average)
        torch_adamw(
            [master],
            [gradient if factor is None else gradient * factor],
            [average],
            [average_square],
            [],
            [step],
            fused=True,
            found_inf=None if overflowed is None else overflowed.float(),
            amsgrad=False,
            maximize=False,
            **settings._replace(lr=lr)._asdict(),
        )
        if master is not weight:
            weight.copy_(master)
        if rest is not weight:
            rest.copy_(master if rest.is_floating_point() else _masters.remainder_of(master))
        # Its kernels leave the version alone, by which autograd notices a changed weight.
        torch.autograd.graph.increment_version(weight)


def _like(tensor: Tensor, average: Tensor) -> Tensor:
    """`tensor`, or a copy with the dtype and the layout of the moments."""
    if tensor.dtype is average.dtype and tensor.stride() == average.stride():
        return tensor
    return torch.empty_like(average).copy_(tensor)
