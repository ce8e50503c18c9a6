"""How a 16-bit weight is known to fp32 precision: by a remainder, or by a whole copy.

The weight is the truth. Whoever wrote it, its master rounds to it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._build import _extension

# One short of half way to the next bf16 number, so that no remainder makes a tie.
LARGEST_REMAINDER = 0x7FFF


def _has_neighbours(wide: Tensor) -> Tensor:
    """Counting from zero or from infinity would reach the bits of a NaN."""
    return (wide != 0) & wide.isfinite()


def remainder_of(master: Tensor) -> Tensor:
    """How many fp32 numbers an fp32 `master` lies past the nearest bf16 one, away from zero."""
    wide = master.bfloat16().float()
    distance = master.view(torch.int32) - wide.view(torch.int32)
    distance.clamp_(-LARGEST_REMAINDER, LARGEST_REMAINDER)
    return distance.mul_(_has_neighbours(wide)).short()


def join(weight: Tensor, rest: Tensor) -> Tensor:
    """A new fp32 master, from a weight and either its remainder or a copy that may be outdated."""
    if rest.is_floating_point():
        return torch.where(rest.to(weight.dtype) == weight, rest, weight)
    wide = weight.float()
    wide.view(torch.int32).add_(rest * _has_neighbours(wide))
    return wide


@dataclass(slots=True)
class Copy:
    """A 16-bit weight and its fp32 master. Each `refresh` must be followed by a `publish`."""

    weight: Tensor
    master: Tensor
    # The weight as it was last published: the kernel's fingerprints, or the reference's clone.
    published: Tensor | None = None


def refresh(copies: Sequence[Copy]) -> None:
    """Where someone has changed a weight, and its master no longer rounds to it, that one wins."""
    for copy in _run_kernel(copies, publishes=False):
        weight, master, published = copy.weight, copy.master, copy.published
        if published is None or published.dtype is not weight.dtype:
            master.copy_(join(weight, master))
        elif not (weight.is_cpu and torch.equal(weight, published)):
            master.copy_(torch.where(weight == published, master, join(weight, master)))


def publish(copies: Sequence[Copy]) -> None:
    """Rounds the masters into their weights."""
    for copy in _run_kernel(copies, publishes=True):
        copy.weight.copy_(copy.master)
        if copy.published is None or copy.published.dtype is not copy.weight.dtype:
            copy.published = torch.empty_like(copy.weight)
        copy.published.copy_(copy.weight)


def _run_kernel(copies: Sequence[Copy], publishes: bool) -> Sequence[Copy]:
    """Returns those that are left to the reference."""
    if not copies or _run_on_all(copies, publishes):
        return []
    return [copy for copy in copies if not _run_on_all([copy], publishes)]


def _run_on_all(copies: Sequence[Copy], publishes: bool) -> bool:
    if not _extension.serves(copies[0].weight):
        return False
    module = _extension.load()
    for copy in copies:
        if copy.published is None:
            count = copy.weight.numel() // module.elements_per_fingerprint + 1
            copy.published = torch.zeros(count, dtype=torch.int64, device=copy.weight.device)
    return module.sync_masters(
        [copy.master for copy in copies],
        [copy.weight for copy in copies],
        [copy.published for copy in copies],
        copies[0].weight.device,
        publishes,
    )
