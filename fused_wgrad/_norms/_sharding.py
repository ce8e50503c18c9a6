"""Norms of gradients that are spread over ranks."""

import functools
import math
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from .._engines import _ddp
from .._engines._internals import is_of_fsdp1
from .._kernels import _norm, _reference
from .._kernels._reference import InvScale
from .._torch_internals import local_shard

Groups = tuple["dist.ProcessGroup", ...]


class SplitLayer(Protocol):
    def _shards(self) -> Iterator[tuple[Tensor, "dist.ProcessGroup"]]:
        """Each parameter that is one rank's part of a larger one, and the group with the rest."""


# The live tensor-parallel layers. They are asked each time, since a mark on a parameter would be
# lost to deepcopy, to_empty, load_state_dict(assign=True) and plain assignment.
split_layers: weakref.WeakSet[SplitLayer] = weakref.WeakSet()


def tensor_parallel_groups() -> dict[int, "dist.ProcessGroup"]:
    """By the id of each parameter that is split over several ranks."""
    return {
        id(parameter): group
        for layer in list(split_layers)
        for parameter, group in layer._shards()
        if group.size() > 1
    }


def check_shard_group(
    parameters: Sequence[Tensor], shard_group: "dist.ProcessGroup | None"
) -> None:
    """Refuses shards that the norm would sum a second time."""
    if shard_group is None or not split_layers:
        return
    split = tensor_parallel_groups()
    ranks = set(dist.get_process_group_ranks(shard_group))
    for group in {split[id(parameter)] for parameter in parameters if id(parameter) in split}:
        shared = ranks.intersection(dist.get_process_group_ranks(group))
        if len(shared) > 1:
            raise ValueError(
                f"shard_group has ranks {sorted(shared)} in common with a tensor-parallel layer's "
                "group, over which the norm is summed already. Leave shard_group out, or pass only "
                "the ranks that hold other layers, such as the pipeline's group."
            )


def refuse_fsdp1(parameters: Sequence[Tensor]) -> None:
    """Its shards are plain tensors, which would be clipped as if each were the whole model."""
    if dist.is_available() and dist.is_initialized() and any(map(is_of_fsdp1, parameters)):
        raise TypeError(
            "these parameters belong to FullyShardedDataParallel (FSDP1), which fused_wgrad's "
            "optimizers do not support. Use torch.distributed.fsdp.fully_shard."
        )


def is_dtensor(tensor: Tensor) -> bool:
    # Importing DTensor is slow, and nothing can be one until somebody has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def any_sharded(parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> bool:
    if not (dist.is_available() and dist.is_initialized()):
        return False
    split = tensor_parallel_groups()
    return any(map(is_dtensor, gradients)) or any(id(p) in split for p in parameters)


def _layout(mesh: Any, placements: Any) -> tuple[Any, Groups]:
    """A DTensor's placements once its pending sums are done, and the groups that then split it."""
    from torch.distributed.tensor import Replicate

    summed = tuple(Replicate() if place.is_partial() else place for place in placements)
    return summed, tuple(mesh.get_group(d) for d, p in enumerate(summed) if not p.is_replicate())


def whole_norms(
    parameters: Sequence[Tensor], gradients: Sequence[Any], order: float, inv_scale: InvScale
) -> Tensor:
    """The norm of each gradient: its shards are summed, and its replicas count once."""
    shards, split, layout = [], tensor_parallel_groups(), functools.cache(_layout)
    indices_by_groups: dict[Groups, list[int]] = defaultdict(list)
    for index, (parameter, gradient) in enumerate(zip(parameters, gradients, strict=True)):
        groups: Groups = (split[id(parameter)],) if id(parameter) in split else ()
        if is_dtensor(gradient):
            mesh, placements = gradient.device_mesh, gradient.placements
            summed, of_mesh = layout(mesh, placements)
            if summed != placements:  # even an idle redistribute is slow on the host
                gradient = gradient.redistribute(mesh, summed)
            gradient, groups = local_shard(gradient).detach(), of_mesh + groups
        shards.append(gradient)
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


def has_copies(parameters: Sequence[Tensor], shard_group: "dist.ProcessGroup | None") -> bool:
    """Whether another rank of `shard_group` counts one of these already."""
    return shard_group is not None and any(_copies(parameters, shard_group))


def norm_of_first_copies(
    parameters: Sequence[Tensor],
    norms: Tensor,
    order: float,
    shard_group: "dist.ProcessGroup | None",
) -> Tensor:
    """This rank's share of the total, from the norm of each parameter's whole gradient."""
    if shard_group is not None and any(copies := _copies(parameters, shard_group)):
        # An index tensor would have to be sent to the device, which waits for it.
        kept = [norm for norm, is_copy in zip(norms.unbind(), copies, strict=True) if not is_copy]
        if not kept:
            return norms.new_full((), math.inf if order < 0 else 0.0)
        norms = torch.stack(kept)
    return _reference.combine(norms, order)


def _copies(parameters: Sequence[Tensor], shard_group: "dist.ProcessGroup") -> list[bool]:
    """The ranks of a DTensor's mesh all know its whole norm, and DDP's all have one gradient.

    So of those in `shard_group`, only the first counts it. `shared` is Megatron's mark on the
    second copy of a tied weight.
    """
    _ddp.watch()
    rank = dist.get_rank()
    earlier = {other for other in dist.get_process_group_ranks(shard_group) if other < rank}

    @functools.cache
    def reaches_earlier(holder: Any) -> bool:
        if isinstance(holder, dist.ProcessGroup):
            return not earlier.isdisjoint(dist.get_process_group_ranks(holder))
        return not earlier.isdisjoint(holder.mesh.flatten().tolist())

    def is_copy(parameter: Any) -> bool:
        if getattr(parameter, "shared", False) is True:
            return True
        if is_dtensor(parameter) and reaches_earlier(parameter.device_mesh):
            return True
        wrapper = _ddp.wrapper_of(parameter)
        return wrapper is not None and reaches_earlier(wrapper.process_group)

    return list(map(is_copy, parameters))


def device_for(group: "dist.ProcessGroup | None") -> torch.device | None:
    """Where a rank with no tensors of its own puts its share of a collective."""
    # After a bare init_process_group(), get_backend says "undefined".
    if group is not None and "nccl" in dist.get_backend_config(group):
        return torch.device("cuda", torch.cuda.current_device())
    return None
