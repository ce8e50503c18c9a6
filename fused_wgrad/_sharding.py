"""Norms of gradients that are spread over ranks."""

import sys
from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from . import _norm, _reference
from ._reference import InvScale

Groups = tuple["dist.ProcessGroup", ...]


def _is_dtensor(tensor: Tensor) -> bool:
    # Importing DTensor is slow, and nothing can be one until somebody has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def any_sharded(parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> bool:
    return dist.is_available() and dist.is_initialized() and any(map(_is_dtensor, gradients))


def local(gradient: Tensor) -> Tensor:
    """This rank's part, to be scaled in place."""
    return gradient._local_tensor if _is_dtensor(gradient) else gradient  # type: ignore[attr-defined]


def _shard_and_groups(parameter: Tensor, gradient: Tensor) -> tuple[Tensor, Groups]:
    """This rank's part of a gradient, and the groups over which the other parts lie."""
    if not _is_dtensor(gradient):
        return gradient, ()
    from torch.distributed.tensor import DTensor, Replicate

    assert isinstance(gradient, DTensor)
    mesh = gradient.device_mesh
    placements = [Replicate() if place.is_partial() else place for place in gradient.placements]
    groups = (
        mesh.get_group(dim) for dim, place in enumerate(placements) if not place.is_replicate()
    )
    return local(gradient.redistribute(mesh, placements)).detach(), tuple(groups)


def whole_norms(
    parameters: Sequence[Tensor], gradients: Sequence[Tensor], order: float, inv_scale: InvScale
) -> Tensor:
    """The norm of each gradient: its shards are summed, and its replicas count once."""
    shards = []
    indices_by_groups: dict[Groups, list[int]] = defaultdict(list)
    for index, pair in enumerate(zip(parameters, gradients, strict=True)):
        shard, groups = _shard_and_groups(*pair)
        shards.append(shard)
        indices_by_groups[groups].append(index)
    results = []
    for groups, indices in indices_by_groups.items():
        each = _norm.norm_of_each([shards[index] for index in indices], order, inv_scale)
        if order < 0:  # an empty shard must not be the smallest
            each = torch.stack(
                [
                    n if shards[i].numel() else n + torch.inf
                    for i, n in zip(indices, each, strict=True)
                ]
            )
        for group in groups:
            each = _norm.across_ranks(each, order, group)
        results.append(each)
    return _reference.in_order(list(indices_by_groups.values()), results, shards[0].device)


def device_for(group: "dist.ProcessGroup | None") -> torch.device | None:
    """Where a rank with no tensors of its own puts its share of a collective."""
    if group is not None and "nccl" in dist.get_backend(group):
        return torch.device("cuda", torch.cuda.current_device())
    return None
