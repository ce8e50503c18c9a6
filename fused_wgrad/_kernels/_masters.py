"""How a 16-bit weight is known to fp32 precision: by a remainder, or by a whole copy.

The weight is the truth. Whoever wrote it, its master rounds to it.
"""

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


def byte_of(remainder: Tensor) -> Tensor:
    """The nearest remainder of a 24-bit master, which counts in steps of 256."""
    return ((remainder >> 7) + 1 >> 1).clamp_(max=127).to(torch.int8)


def join(weight: Tensor, rest: Tensor, breaks_ties: bool = True) -> Tensor:
    """A new master, from a weight and either its remainder or a copy that may be outdated."""
    if rest.dtype is torch.int8:
        rest = (rest.short() * 256).clamp_(min=-LARGEST_REMAINDER - (not breaks_ties))
    if not rest.is_floating_point():
        wide = weight.bfloat16().float()
        wide.view(torch.int32).add_(rest * _has_neighbours(wide))
        if weight.dtype is torch.bfloat16:
            return wide
        rest = wide
    holds = rest.to(weight.dtype) == weight
    if weight.element_size() > 2:  # it has been cast from either 16-bit dtype
        holds = (rest.bfloat16() == weight) | (rest.half() == weight)
    return torch.where(holds, rest, weight)


@torch.no_grad()
def refresh(masters: list[Tensor], weights: list[Tensor]) -> None:
    """Where someone has changed a weight, and its master no longer rounds to it, that one wins."""
    for master, weight in _run_kernel(masters, weights, publishes=False):
        if not (weight.is_cpu and torch.equal(master.to(weight.dtype), weight)):
            master.copy_(join(weight, master))


@torch.no_grad()
def publish(masters: list[Tensor], weights: list[Tensor]) -> None:
    """Rounds the masters into their weights."""
    for master, weight in _run_kernel(masters, weights, publishes=True):
        weight.copy_(master)


def _run_kernel(
    masters: list[Tensor], weights: list[Tensor], publishes: bool
) -> list[tuple[Tensor, Tensor]]:
    """Returns the pairs that are left to the reference."""

    def run(masters: list[Tensor], weights: list[Tensor]) -> bool:
        return _extension.serves(weights[0]) and _extension.load().sync_masters(
            masters, weights, weights[0].device, publishes
        )

    if not weights or run(masters, weights):
        return []
    return [(m, w) for m, w in zip(masters, weights, strict=True) if not run([m], [w])]
