"""Averages the shards' gradients over a DistributedDataParallel's ranks.

DDP's buckets cannot hold DTensors. So it is told to ignore them, and they are reduced when the
backward pass ends.
"""

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .._engines import _internals
from .._norms import _sharding
from .._torch_internals import after_backward, hide_from_dynamo, local_shard, never_compiled


@functools.cache
def watch() -> None:
    hide_from_dynamo(_on_registration)  # it fails on a half-built module
    register_module_module_registration_hook(_on_registration)


def _on_registration(ddp: nn.Module, name: str, module: nn.Module | None) -> None:
    """DDP's constructor has chosen its parameters by now, and has not yet touched them."""
    if name != "module" or not isinstance(ddp, DistributedDataParallel) or module is None:
        return
    parameters = _internals.ddp_parameters(ddp)
    if _sharding.split_parameters().isdisjoint(parameters):
        return
    shards: list[Any] = list(filter(_sharding.is_dtensor, parameters))
    ranks = set(dist.get_process_group_ranks(ddp.process_group))
    for mesh in {shard.device_mesh for shard in shards}:
        if len(shared := ranks.intersection(mesh.mesh.flatten().tolist())) > 1:
            raise ValueError(
                f"ranks {sorted(shared)} hold different shards of a tensor-parallel layer, which "
                "DistributedDataParallel would average. Give it the group across the layers' group."
            )
    _internals.ignore_in_ddp(ddp, module, shards)
    for shard in shards:
        dist.broadcast(local_shard(shard).detach(), group=ddp.process_group, group_src=0)
    reduction = _Reduction(ddp, [shard for shard in shards if shard.requires_grad])
    ddp.register_forward_pre_hook(reduction.before_forward)
    for parameter in (p for p in parameters if p.requires_grad):
        weakref.finalize(ddp, parameter.register_post_accumulate_grad_hook(reduction).remove)


class _Reduction:
    """The post-accumulate hook of each of one wrapper's parameters."""

    def __init__(self, ddp: DistributedDataParallel, shards: list[Tensor]) -> None:
        self._shards, self._is_due = shards, False
        self._group, self._finds_unused = ddp.process_group, False

    @never_compiled
    def before_forward(self, ddp: Any, _: object) -> None:
        if _internals.is_joining(ddp):
            raise RuntimeError("join() cannot serve tensor-parallel layers: even out the inputs")
        self._finds_unused = ddp.find_unused_parameters  # not yet set when this was made
        self._is_due |= torch.is_grad_enabled() and ddp.require_backward_grad_sync

    @never_compiled
    def __call__(self, _: Tensor) -> None:
        if self._is_due:
            self._is_due = False
            after_backward(self._reduce)

    @torch.no_grad()
    def _reduce(self) -> None:
        used = [shard.grad is not None for shard in self._shards]
        if self._finds_unused and used:
            counts = torch.tensor(used, dtype=torch.int32, device=self._shards[0].device)
            dist.all_reduce(counts, group=self._group)
            used = counts.tolist()
        transfers = []
        for shard in (shard for shard, is_used in zip(self._shards, used, strict=True) if is_used):
            gradient: Any = shard.grad
            if gradient is None:
                shard.grad = torch.zeros_like(shard, dtype=shard.grad_dtype)
            elif gradient.placements != shard.placements:  # type: ignore[attr-defined]
                shard.grad = gradient.redistribute(placements=shard.placements)  # type: ignore[attr-defined]
            local = local_shard(shard.grad).div_(self._group.size())
            transfers.append(dist.all_reduce(local, group=self._group, async_op=True))
        for transfer in transfers:
            transfer.wait()
