"""One step of AdamW, which unscales and clips each gradient as it reads it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw as torch_adamw

from .._build import _extension
from . import _masters


class Row(NamedTuple):
    """One parameter's tensors. All but `step` have its shape, and `gradient` is only read."""

    weight: Tensor
    gradient: Tensor
    average: Tensor
    average_square: Tensor
    rest: Tensor  # a bf16 weight's remainder, an fp16 one's master, and any other weight itself
    step: Tensor


Batch = Sequence[list[Tensor]]  # many rows, as the binding takes them: a list for each field


class Settings(NamedTuple):
    lr: float | Tensor
    beta1: float
    beta2: float
    eps: float
    weight_decay: float


class Scaling(NamedTuple):
    """What the gradients are multiplied by. The other two need `norm`."""

    norm: Tensor | None = None  # of the unscaled gradients. If not finite, the step is skipped
    max_norm: float = math.inf
    inv_scale: Tensor | None = None

    def to(self, device: torch.device) -> "Scaling":
        norm, inv_scale = (t if t is None else t.to(device) for t in (self.norm, self.inv_scale))
        return Scaling(norm, self.max_norm, inv_scale)

    def factor(self) -> Tensor | None:
        if self.max_norm == math.inf:
            return self.inv_scale
        assert self.norm is not None
        clip = (self.max_norm / (self.norm + 1e-6)).clamp(max=1.0)
        return clip if self.inv_scale is None else clip * self.inv_scale

    def is_skipped(self) -> Tensor | None:
        # Two launches, where `~isfinite` takes five.
        return None if self.norm is None else (self.norm * 0).isnan()


def kernel_takes(batch: Batch) -> bool:
    """Whether the kernel can step every tensor as it lies. Any entry but a weight may be None."""
    if not batch[0] or not _extension.serves(batch[0][0]):
        return False
    return _extension.load().adamw_takes(*batch, batch[0][0].device)


def adamw(batch: Batch, settings: Settings, scaling: Scaling) -> None:
    """Call it with gradients off. The rows may differ in device, dtype and layout."""
    if not batch[0] or _run_kernel(batch, settings, scaling):
        return
    by_kind = defaultdict(list)
    for row in map(Row._make, zip(*batch, strict=True)):
        by_kind[row.weight.device, _extension.serves(row.weight)].append(row)
    for (device, is_served), rows in by_kind.items():
        if not (is_served and _run_kernel_on_copies(rows, settings, scaling)):
            _run_reference(rows, settings, scaling.to(device))


def _run_kernel_on_copies(rows: Sequence[Row], settings: Settings, scaling: Scaling) -> bool:
    """Copies the weights and gradients that do not lie as their moments do."""
    copies = []
    for row in rows:
        weight = _like(row.weight, row.average, row.weight.dtype)
        dtype = row.gradient.dtype if _extension.takes(row.gradient) else torch.float32
        gradient = _like(row.gradient, row.average, dtype)
        rest = weight if row.rest is row.weight else row.rest
        copies.append(row._replace(weight=weight, gradient=gradient, rest=rest))
    if not _run_kernel(list(map(list, zip(*copies, strict=True))), settings, scaling):
        return False
    for row, copy in zip(rows, copies, strict=True):
        if copy.weight is not row.weight:
            row.weight.copy_(copy.weight)
    return True


def _run_kernel(batch: Batch, settings: Settings, scaling: Scaling) -> bool:
    """False, with nothing written, unless the kernel can take all the tensors as they lie."""
    if not _extension.serves(batch[0][0]):
        return False
    device, lr = batch[0][0].device, settings.lr
    on_device = lr.to(device, torch.float32) if isinstance(lr, Tensor) and not lr.is_cpu else None
    return _extension.load().adamw(
        *batch,
        device,
        float(lr) if on_device is None else 0.0,
        on_device,
        *settings[1:],
        *scaling.to(device),
    )


def _run_reference(rows: Sequence[Row], settings: Settings, scaling: Scaling) -> None:
    """Torch's own AdamW, on one whole master at a time. The rows are on one device."""
    factor, is_skipped, lr = scaling.factor(), scaling.is_skipped(), settings.lr
    if isinstance(lr, Tensor):
        lr = float(lr) if lr.is_cpu else lr.to(rows[0].weight.device, torch.float32).reshape(())
    for weight, gradient, average, average_square, rest, step in rows:
        master = weight if rest is weight else _masters.join(weight, rest)
        master, gradient = (_like(tensor, average, average.dtype) for tensor in (master, gradient))
        torch_adamw(
            [master],
            [gradient if factor is None else gradient * factor],
            [average],
            [average_square],
            [],
            [step],
            fused=True,
            found_inf=None if is_skipped is None else is_skipped.float(),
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


def _like(tensor: Tensor, average: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor`, or a copy with this dtype and the layout of the moments."""
    if tensor.dtype is dtype and tensor.stride() == average.stride():
        return tensor
    return torch.empty_like(average, dtype=dtype).copy_(tensor)
