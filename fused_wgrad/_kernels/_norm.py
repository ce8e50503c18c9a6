"""Norms and scaling of lists of tensors, and norms of a flat buffer's segments."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._build import _extension
from . import _checks, _reference
from ._reference import InvScale

_L2, _SUM_OF_SQUARES, _MAX_ABS = range(3)  # the core's NormKind
_KIND_OF_ORDER = {2.0: _L2, math.inf: _MAX_ABS}


class Norms(NamedTuple):
    """`total` is 0-d, and `per_tensor` is `(N,)` or None. Both are fp32, on the tensors' device."""

    total: Tensor
    per_tensor: Tensor | None


def l2_norm(
    tensors: Iterable[Tensor],
    *,
    per_tensor: bool = False,
    inv_scale: Tensor | float | None = None,
    found_inf: Tensor | None = None,
) -> Norms:
    """The L2 norm of all of `tensors` together. They may differ in dtype and device.

    Args:
        per_tensor: also return the norm of each.
        inv_scale: take the norm of `x * inv_scale`, without changing `x`.
        found_inf: one int32 or fp32 element; set to 1 if the norm is not finite, and never cleared.
    """
    listed = _checks.as_list(tensors)
    _checks.check_floating("tensors", listed[:1])
    _checks.check_inv_scale(inv_scale)
    _checks.check_found_inf(found_inf, listed[0].device if listed else None)
    return list_norms(listed, 2.0, per_tensor, inv_scale, found_inf)


def list_norms(
    tensors: list[Tensor],
    order: float,
    per_tensor: bool = False,
    inv_scale: InvScale = None,
    found_inf: Tensor | None = None,
) -> Norms:
    """As `l2_norm`, for any order. The results are on the first tensor's device."""
    if not tensors:
        like = found_inf if found_inf is not None else inv_scale
        each = torch.zeros(
            0, dtype=torch.float32, device=like.device if isinstance(like, Tensor) else None
        )
    elif _extension.is_traced(tensors[0]):
        factors = _factors(inv_scale, tensors[0].device)
        each = torch.ops.fused_wgrad.norms([t.detach() for t in tensors], order, *factors)
    else:
        if order in _KIND_OF_ORDER and _extension.serves(tensors[0]):
            found = _run_kernel(tensors, _KIND_OF_ORDER[order], per_tensor, inv_scale, found_inf)
            if found is not None:
                return Norms(*found)
        _checks.check_floating("tensors", tensors)
        each = _norms_by_kind(tensors, order, inv_scale)
    total = _reference.combine(each, order)
    _reference.flag_non_finite(total, found_inf)
    return Norms(total, each if per_tensor else None)


def norm_of_each(tensors: list[Tensor], order: float, inv_scale: InvScale) -> Tensor:
    each = list_norms(tensors, order, True, inv_scale).per_tensor
    assert each is not None
    return each


def _factors(inv_scale: InvScale, device: torch.device) -> tuple[float, Tensor | None]:
    """`inv_scale` as the kernels take it: a number, and an fp32 tensor on the device."""
    if not isinstance(inv_scale, Tensor):
        return 1.0 if inv_scale is None else float(inv_scale), None
    if inv_scale.is_cpu and not _extension.is_traced(inv_scale):
        return float(inv_scale), None
    return 1.0, inv_scale.detach().to(device, torch.float32)


def _run_kernel(
    tensors: list[Tensor],
    kind: int,
    per_tensor: bool = False,
    inv_scale: InvScale = None,
    found_inf: Tensor | None = None,
) -> tuple[Tensor, Tensor | None] | None:
    """None unless the kernel can read all of `tensors` as they lie."""
    device = tensors[0].device
    return _extension.load().norm(
        tensors, device, kind, bool(per_tensor), *_factors(inv_scale, device), found_inf
    )


def _indices_by_kind(tensors: Sequence[Tensor]) -> Iterable[list[int]]:
    groups: dict[object, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        groups[tensor.device, tensor.dtype, tensor.layout, type(tensor)].append(index)
    return groups.values()


def _is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill a range of memory, in any order."""
    return (
        not (tensor.is_sparse or tensor.is_neg())
        and _reference.in_memory_order(tensor).is_contiguous()
    )


def _dense(tensor: Tensor) -> Tensor:
    if tensor.is_sparse:
        return tensor.coalesce().values()
    return tensor if _is_dense(tensor) else tensor.resolve_neg().contiguous()


@torch.no_grad()
def _norms_by_kind(tensors: list[Tensor], order: float, inv_scale: InvScale) -> Tensor:
    groups = list(_indices_by_kind(tensors))
    results = []
    for indices in groups:
        alike = [tensors[index] for index in indices]
        found = None
        if order in _KIND_OF_ORDER and _extension.serves(alike[0]):
            found = _run_kernel([_dense(t) for t in alike], _KIND_OF_ORDER[order], True, inv_scale)
        each = found[1] if found else None
        results.append(each if each is not None else _reference.norms(alike, order, inv_scale))
    return _reference.in_order(groups, results, tensors[0].device)


def sum_of_squares(tensor: Tensor, backend: str) -> Tensor:
    if backend != "reference" and _extension.serves(tensor):
        found = _run_kernel([_dense(tensor)], _SUM_OF_SQUARES)
        if found is not None:
            return found[0]
    return _reference.norms([tensor], 2, None)[0].square()


def clip_(tensors: list[Tensor], total: Tensor, max_norm: float) -> None:
    """Scales `tensors`, whose norm is `total`, so that it is at most `max_norm`."""
    if not tensors or max_norm == math.inf:  # inf / inf would make an overflowed norm's factor NaN
        return
    if _extension.is_traced(total):
        torch.ops.fused_wgrad.clip_(tensors, total, max_norm)
        return
    if _extension.serves(total) and _extension.load().clip(tensors, total, max_norm):
        return
    with torch.no_grad():
        for indices in _indices_by_kind(tensors):
            alike = [tensors[index] for index in indices]
            if _extension.serves(alike[0]):
                dense = [tensor for tensor in alike if _is_dense(tensor)]
                if _extension.load().clip(dense, total.to(alike[0].device), max_norm):
                    alike = [tensor for tensor in alike if not _is_dense(tensor)]
            if alike:
                _reference.clip(alike, total, max_norm)


def segment_l2_norm(
    flat: Tensor,
    offsets: Tensor | Sequence[int],
    *,
    inv_scale: Tensor | float | None = None,
    found_inf: Tensor | None = None,
    shard_group: "dist.ProcessGroup | None" = None,
) -> Norms:
    """The L2 norm of each segment `flat[offsets[i]:offsets[i + 1]]`, and of all of them together.

    Args:
        flat: a one-dimensional buffer.
        offsets: N + 1 boundaries. On the host they are checked; on the device they are clamped.
        inv_scale, found_inf: as in `l2_norm`.
        shard_group: each of its ranks passes its own shard, and the boundaries of the same N
            segments within it (empty where it holds none). All get the whole segments' norms.
    """
    _checks.check_tensor("flat", flat)
    if flat.dim() != 1:
        raise ValueError(f"flat has shape {tuple(flat.shape)}: expected one dimension")
    if not flat.is_floating_point():
        raise TypeError(f"flat has dtype {flat.dtype}: expected a floating one")
    offsets = _checks.checked_offsets("offsets", offsets, len(flat), flat.device)
    if len(offsets) == 0:
        raise ValueError("offsets is empty: expected N + 1 boundaries for N segments")
    _checks.check_inv_scale(inv_scale)
    _checks.check_found_inf(found_inf, flat.device)

    flat = flat.detach()
    factors = _factors(inv_scale, flat.device)
    if _extension.is_traced(flat):
        each = torch.ops.fused_wgrad.segment_norms(flat, offsets, *factors)
    elif _extension.serves(flat):
        total, each = _extension.load().segment_norm(
            _dense(flat), offsets.long(), _L2, *factors, found_inf
        )
        if shard_group is None:
            return Norms(total, each)
    else:
        with torch.no_grad():
            each = _reference.segment_norms(flat, offsets, inv_scale)
    if shard_group is not None:
        each = across_ranks(each, 2.0, shard_group)
    total = _reference.combine(each, 2.0)
    _reference.flag_non_finite(total, found_inf)
    return Norms(total, each)


def across_ranks(norms: Tensor, order: float, group: "dist.ProcessGroup") -> Tensor:
    """The norms of whole tensors, from the norms of each rank's shards, in one all-reduce."""
    if math.isinf(order):
        # Backends differ in whether a maximum keeps NaN, so it travels as a flag.
        sign = math.copysign(1, order)
        pair = torch.stack([torch.where(norms.isnan(), 0, sign * norms), norms.isnan().float()])
        dist.all_reduce(pair, dist.ReduceOp.MAX, group)
        return torch.where(pair[1] > 0, math.nan, sign * pair[0])
    powers = norms.pow(order) if order != 0 else norms.clone()
    dist.all_reduce(powers, group=group)
    return powers.pow(1 / order) if order != 0 else powers
