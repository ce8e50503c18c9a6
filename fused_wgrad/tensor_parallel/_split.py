"""Between a rank's plain shard, which the algorithms take, and the DTensor that holds it.

Importing DTensor is slow, so each function does that itself.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._norms._sharding import device_for, is_dtensor
from .._torch_internals import local_shard


@functools.cache
def mesh_of(group: "dist.ProcessGroup", device_type: str) -> Any:
    """FSDP2 joins only slices of one grid of all the ranks, so this is one if it can be."""
    from torch.distributed.tensor import DeviceMesh

    if device_type == "meta":
        return mesh_of(group, (device_for(group) or torch.device("cpu")).type)
    ranks, world = dist.get_process_group_ranks(group), dist.get_world_size()
    step = ranks[1] - ranks[0] if len(ranks) > 1 else 1
    if step > 0 and world % (len(ranks) * step) == 0:
        grid = torch.arange(world, device="cpu").view(-1, len(ranks), step)
        if ranks in grid.mT.flatten(0, 1).tolist():
            names = "outer", "tp", "inner"  # only the slice's own group is ever used
            return DeviceMesh.from_group([group] * 3, device_type, grid, mesh_dim_names=names)["tp"]
    return DeviceMesh.from_group(group, device_type, mesh_dim_names=("tp",))


@dataclass(frozen=True)
class Split:
    """Equal parts along `dim`, in the order of the mesh's ranks. With None, equal copies."""

    mesh: Any
    dim: int | None

    def whole(self, shard: Tensor) -> Tensor:
        """Shares the memory of `shard`, and sends nothing."""
        from torch.distributed.tensor import DTensor

        shape = list(shard.shape)
        if self.dim is not None:
            shape[self.dim] *= self.mesh.size()
        stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return DTensor.from_local(
            shard, self.mesh, placements(self.dim), shape=torch.Size(shape), stride=stride
        )


def shard_of(tensor: Any, dim: int | None) -> Tensor:
    """Differentiably. `functional_call` may have put a plain shard in a parameter's place."""
    if is_dtensor(tensor):
        return tensor.redistribute(placements=placements(dim)).to_local()
    inner: Any = torch.func.debug_unwrap(tensor)
    return _Shard.apply(tensor, Split(inner.device_mesh, dim)) if is_dtensor(inner) else tensor


def placements(dim: int | None) -> list[Any]:
    from torch.distributed.tensor import Replicate, Shard

    return [Replicate() if dim is None else Shard(dim)]


class _Shard(torch.autograd.Function):
    """`to_local`, which torch.func cannot differentiate."""

    @staticmethod
    def forward(whole: Tensor, split: Split) -> Tensor:
        return local_shard(whole).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.split = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Whole.apply(gradient, ctx.split), None


class _Whole(_Shard):
    """And `from_local`."""

    @staticmethod
    def forward(shard: Tensor, split: Split) -> Tensor:
        return split.whole(shard.detach().contiguous())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return shard_of(gradient, ctx.split.dim), None
