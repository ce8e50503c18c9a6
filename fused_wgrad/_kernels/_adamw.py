"""One step of AdamW, which unscales and clips each gradient as it reads it."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw as torch_adamw

from .._build import _extension
from . import _codec, _masters


class Row(NamedTuple):
    """One parameter's tensors. The first five have its shape, and `gradient` is only read."""

    weight: Tensor
    gradient: Tensor
    average: Tensor
    average_square: Tensor
    rest: Tensor  # a bf16 weight's remainder, an fp16 one's master, and any other weight itself
    step: Tensor
    scales: Tensor | None = None  # with these, the moments and a remainder have 8 bits
    first_block: int = 0


# Many rows, as the binding takes them: a list for each field. The last two are for 8 bits alone.
Batch = Sequence[list[Any]]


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
    return _extension.load().adamw_takes(batch, batch[0][0].device)


def adamw(batch: Batch, settings: Settings, scaling: Scaling) -> None:
    """Call it with gradients off. The rows may differ in device, dtype and layout."""
    if not batch[0] or _run_kernel(batch, settings, scaling):
        return
    by_kind = defaultdict(list)
    for row in itertools.starmap(Row, zip(*batch, strict=True)):
        by_kind[row.weight.device, _extension.serves(row.weight)].append(row)
    for (device, is_served), rows in by_kind.items():
        if is_served:
            rows = _run_kernel_by_layout(rows, len(batch), settings, scaling)
        if rows:
            _run_reference(rows, settings, scaling.to(device))


def _run_kernel_by_layout(
    rows: Sequence[Row], fields: int, settings: Settings, scaling: Scaling
) -> list[Row]:
    """Returns the rows that are left to the reference.

    A weight or gradient that does not lie as its moments do is copied, for its own launch alone.
    """

    def run(rows: list[Row]) -> bool:
        return _run_kernel(list(map(list, zip(*rows, strict=True)))[:fields], settings, scaling)

    in_place, left = [], []
    for row in rows:
        weight = _like(row.weight, row.average, row.weight.dtype)
        dtype = row.gradient.dtype if _extension.takes(row.gradient) else torch.float32
        gradient = _like(row.gradient, row.average, dtype)
        rest = weight if row.rest is row.weight else row.rest
        if weight is row.weight and gradient is row.gradient:
            in_place.append(row)
        elif not run([row._replace(weight=weight, gradient=gradient, rest=rest)]):
            left.append(row)
        elif weight is not row.weight:
            row.weight.copy_(weight)
    return left if not in_place or run(in_place) else left + in_place


def _run_kernel(batch: Batch, settings: Settings, scaling: Scaling) -> bool:
    """False, with nothing written, unless the kernel can take all the tensors as they lie."""
    if not _extension.serves(batch[0][0]):
        return False
    device, lr = batch[0][0].device, settings.lr
    on_device = lr.to(device, torch.float32) if isinstance(lr, Tensor) and not lr.is_cpu else None
    return _extension.load().adamw(
        batch,
        device,
        float(lr) if on_device is None else 0.0,
        on_device,
        *settings[1:],
        *scaling.to(device),
    )


def _run_reference(rows: Sequence[Row], settings: Settings, scaling: Scaling) -> None:
    """The rows are on one device."""
    factor, is_skipped, lr = scaling.factor(), scaling.is_skipped(), settings.lr
    if isinstance(lr, Tensor):
        lr = float(lr) if lr.is_cpu else lr.to(rows[0].weight.device, torch.float32).reshape(())
    for row in rows:
        step = _step_32_bit if row.scales is None else _step_8_bit
        step(row, settings._replace(lr=lr), factor, is_skipped)
        # Torch's kernels leave the version alone, by which autograd notices a changed weight.
        torch.autograd.graph.increment_version(row.weight)


def _step_32_bit(
    row: Row, settings: Settings, factor: Tensor | None, is_skipped: Tensor | None
) -> None:
    """Torch's own AdamW, on a whole master."""
    weight, gradient, average, average_square, rest, step, *_ = row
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
        **settings._asdict(),
    )
    if master is not weight:
        weight.copy_(master)
    if rest is not weight:
        rest.copy_(master if rest.is_floating_point() else _masters.remainder_of(master))


def _step_8_bit(
    row: Row, settings: Settings, factor: Tensor | None, is_skipped: Tensor | None
) -> None:
    assert row.scales is not None
    lr, beta1, beta2, eps, weight_decay = settings
    weights, gradients, step = row.weight.contiguous(), row.gradient.contiguous(), row.step + 1
    step_size, root_correction = (
        lr / (1 - beta1 ** step.double()),
        (1 - beta2 ** step.double()).sqrt(),
    )
    negligible = (eps * 2**-10 * root_correction) ** 2
    codes = _codec.Codes(row.average, row.average_square, row.scales)
    for slab in _codec.slabs(codes, row.first_block):
        master = weight = slab.read(weights)
        if row.rest is not row.weight:
            master = _masters.join(weight, slab.read(row.rest), breaks_ties=False)
        gradient = slab.read(gradients).float() * (1 if factor is None else factor)
        average, square = slab.decode()
        average.lerp_(gradient, 1 - beta1)
        square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        direction = average / (square.clamp(min=2.0**-126).sqrt() / root_correction + eps)
        master = master * (1 - lr * weight_decay) - step_size * direction
        slab.encode(average, square, step, negligible, is_skipped)
        is_split = weight.dtype is torch.bfloat16
        weight, rest = slab.split(master, step) if is_split else (master.to(weight.dtype), master)
        slab.write(weights, weight, is_skipped)
        if row.rest is not row.weight:
            slab.write(row.rest, rest, is_skipped)
    if weights is not row.weight:
        row.weight.copy_(weights)
    row.step.add_(1 if is_skipped is None else ~is_skipped)


def _like(tensor: Tensor, average: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor`, or a copy with this dtype and the layout of the moments."""
    if tensor.dtype is dtype and tensor.stride() == average.stride():
        return tensor
    return torch.empty_like(average, dtype=dtype).copy_(tensor)
