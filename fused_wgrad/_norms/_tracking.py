"""The norm of the gradients that a backward pass leaves, taken on the way where that is faster."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor

from .._engines import _ddp, _megatron
from .._grads import _epilogue_sums, _gradients
from .._kernels import _checks, _norm, _reference
from .._torch_internals import local_shard
from . import _sharding


class TrackedNorm:
    """What `track_norm` yields. It is filled in when the block ends."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters = parameters
        self._norms: tuple[Tensor, Tensor] | None = None
        self._clipped = False

    def _results(self) -> tuple[Tensor, Tensor]:
        if self._norms is None:
            raise RuntimeError("the norm is known only after the track_norm block has ended")
        return self._norms

    @property
    def total(self) -> Tensor:
        """The L2 norm of all the gradients: 0-d, fp32, on their device."""
        return self._results()[0]

    @property
    def per_parameter(self) -> Tensor:
        """One norm for each parameter given, in order; zero for one with no gradient."""
        return self._results()[1]

    def clip_(self, max_norm: float) -> Tensor:
        """Clips the gradients by `total`, without measuring them again, and returns `total`."""
        total, max_norm = self.total, _checks.check_max_norm(max_norm)
        if self._clipped:
            raise RuntimeError("clip_ was called already, so the norm is no longer the gradients'")
        self._clipped = True
        found = map(_gradients.gradient_or_zeros, self._parameters)
        _epilogue_sums.forget_all()
        _norm.clip_([local_shard(g) for g in found if g is not None], total, max_norm)
        return total


@contextmanager
def track_norm(
    parameters: Iterable[Tensor],
    *,
    inv_scale: Tensor | float | None = None,
    found_inf: Tensor | None = None,
    shard_group: "dist.ProcessGroup | None" = None,
    reread: bool = True,
) -> Iterator[TrackedNorm]:
    """Measures the gradients of `parameters` as they stand when the block ends.

    Put the last backward pass of a step inside it. DTensors and tensor-parallel layers are measured
    whole, so all their ranks must run the block.

    Args:
        inv_scale, found_inf: as in `l2_norm`.
        shard_group: `total` is summed over its ranks. `per_parameter` stays this rank's.
        reread: False uses each sum of squares that a GEMM took as it wrote a gradient, and saves
            reading that again. It is your word that only backward changes gradients in the block.
    """
    given = _checks.as_list(parameters)
    _checks.check_floating("parameters", [p for p in given if getattr(p, "requires_grad", True)])
    _checks.check_inv_scale(inv_scale)
    _checks.check_found_inf(found_inf, given[0].device if given else None)
    distinct = _checks.as_unique_list(given)
    _sharding.check_shard_group(distinct, shard_group)
    device = given[0].device if given else _sharding.device_for(shard_group)

    sums = None
    # An epilogue squares the values as they are, which under a loss scale might overflow.
    if device is not None and device.type in ("cuda", "cpu") and not reread and inv_scale is None:
        split = _sharding.tensor_parallel_groups()
        trusted = [
            p
            for p in distinct
            if p.device == device and _stays_local(p, shard_group, split.get(id(p)))
        ]
        sums = _epilogue_sums.EpilogueSums(trusted, device)
    result = TrackedNorm(distinct)
    with _epilogue_sums.collecting(sums) if sums else nullcontext():
        yield result
        stand_ins = [_gradient_or_its_norm(parameter, sums) for parameter in distinct]

    if not distinct:
        each = torch.zeros(0, dtype=torch.float32, device=device)
        total = each.sum()
    elif _sharding.any_sharded(distinct, stand_ins):
        each = _sharding.whole_norms(distinct, stand_ins, 2.0, inv_scale)
        total = _reference.combine(each, 2.0)
    else:
        total, each = _norm.list_norms(stand_ins, 2.0, True, inv_scale)  # type: ignore[assignment]
    if shard_group is not None:
        if _sharding.has_copies(distinct, shard_group):
            total = _sharding.norm_of_first_copies(distinct, each, 2.0, shard_group)
        total = _norm.across_ranks(total, 2.0, shard_group)
    _reference.flag_non_finite(total, found_inf)
    if len(distinct) < len(given):
        norm_of = dict(zip(map(id, distinct), each.unbind(), strict=True))
        each = torch.stack([norm_of[id(parameter)] for parameter in given])
    result._norms = total, each


def _stays_local(parameter: Tensor, *groups: "dist.ProcessGroup | None") -> bool:
    """False if a data-parallel wrapper may reduce this gradient after our GEMM has summed it.

    Along each of `groups`, the ranks hold different parameters, or different parts of this one.
    """
    _ddp.watch_if_distributed()
    if _ddp.wrapper_of(parameter) is not None or _megatron.manages(parameter):
        return False
    if not (dist.is_available() and dist.is_initialized()):
        return True
    # Other wrappers cannot be seen, so rule them out only where no ranks are left over for them.
    return dist.get_world_size() == math.prod(g.size() for g in groups if g is not None)


def _gradient_or_its_norm(parameter: Tensor, sums: _epilogue_sums.EpilogueSums | None) -> Tensor:
    """A tensor whose norm is the gradient's: one element, if that is known."""
    if (gradient := _gradients.gradient_or_zeros(parameter)) is None:
        return torch.empty(0, dtype=torch.float32, device=parameter.device)
    norm = None if sums is None else sums.norm_of(parameter, gradient)
    return gradient if norm is None else norm
