"""Norms of gradients that are spread over ranks."""

import functools
import math
import sys
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._engines import _ddp
from .._engines._internals import is_of_fsdp1
from .._kernels import _norm, _reference
from .._kernels._reference import InvScale
from .._torch_internals import is_called_from, local_shard

Groups = tuple["dist.ProcessGroup", ...]


# The live tensor-parallel layers.
split_layers: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def split_parameters() -> set[Any]:
    return {p for layer in list(split_layers) for p in layer.parameters() if is_dtensor(p)}


def tensor_parallel_groups() -> dict[int, "dist.ProcessGroup"]:
    """By the id of each of their parameters that is split. FSDP2's dimensions come before ours."""
    return {
        id(parameter): parameter.device_mesh.get_group(parameter.device_mesh.ndim - 1)
        for parameter in split_parameters()
        if not parameter.placements[-1].is_replicate()
    }


def sharded_like(value: Any, like: Any) -> Any:
    """A stored tensor, whole or this rank's shard, as a DTensor. Any other value is left alone."""
    if not (isinstance(value, Tensor) and is_dtensor(like)):
        return value
    from torch.distributed.tensor import DTensor, distribute_tensor

    mesh, placements = like.device_mesh, like.placements
    if value.shape == like.shape:
        if isinstance(value, DTensor):
            if (value.device_mesh, value.placements) == (mesh, placements):
                return value
            value = value.full_tensor()
        return distribute_tensor(value.detach(), mesh, placements, src_data_rank=None)
    if (shard := local_shard(value)).shape != local_shard(like).shape:
        return value
    return DTensor.from_local(shard, mesh, placements, shape=like.shape, stride=like.stride())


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


def refuse_deepspeed() -> None:
    """These step an optimizer on each rank's flat partition, which bears no mark of that."""
    if torch.compiler.is_dynamo_compiling():
        return
    if any(map(is_called_from, ("deepspeed.runtime.zero", "deepspeed.runtime.bf16_optimizer"))):
        raise ValueError(
            "max_norm and loss_scale do not work inside DeepSpeed's ZeRO, where each rank sees "
            "only its own partition's gradients. Set gradient_clipping in DeepSpeed's config."
        )


def is_dtensor(tensor: Tensor) -> bool:
    # Importing DTensor is slow, and nothing can be one until somebody has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def any_sharded(parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> bool:
    if not (dist.is_available() and dist.is_initialized()):
        return False
    return any(map(is_dtensor, gradients)) or any(map(is_dtensor, parameters))


def _layout(mesh: Any, placements: Any) -> tuple[Any, Groups]:
    """A DTensor's placements once its pending sums are done, and the groups that then split it."""
    from torch.distributed.tensor import Replicate

    summed = tuple(Replicate() if place.is_partial() else place for place in placements)
    return summed, tuple(mesh.get_group(d) for d, p in enumerate(summed) if not p.is_replicate())


def whole_norms(
    parameters: Sequence[Any], gradients: Sequence[Any], order: float, inv_scale: InvScale
) -> Tensor:
    """The norm of each gradient: its shards are summed, and its replicas count once."""
    shards, layout = [], functools.cache(_layout)
    indices_by_groups: dict[Groups, list[int]] = defaultdict(list)
    for index, (parameter, gradient) in enumerate(zip(parameters, gradients, strict=True)):
        groups: Groups = ()
        if is_dtensor(gradient):
            mesh, placements = gradient.device_mesh, gradient.placements
            summed, groups = layout(mesh, placements)
            if summed != placements:  # even an idle redistribute is slow on the host
                gradient = gradient.redistribute(mesh, summed)
            gradient = local_shard(gradient).detach()
        elif is_dtensor(parameter):  # its shard's norm, from the GEMM
            _, groups = layout(parameter.device_mesh, parameter.placements)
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
