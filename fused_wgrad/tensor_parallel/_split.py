"""How one rank's part of a tensor lies in the whole, in DTensor's terms."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:  # importing DTensor is slow
    from torch.distributed.tensor import DTensor


@dataclass(frozen=True)
class Split:
    """Equal parts along `dim`, in the order of the group's ranks.

    A part is itself a DTensor where FSDP2 has sharded it again, over other ranks.
    """

    group: "dist.ProcessGroup"
    dim: int

    def whole_shape(self, part: Tensor) -> torch.Size:
        sizes = list(part.shape)
        sizes[self.dim] *= self.group.size()
        return torch.Size(sizes)

    def whole(self, part: Tensor) -> "DTensor":
        """Shares the memory of `part`, and sends nothing."""
        from torch.distributed.tensor import DeviceMesh, DTensor, Shard

        # An optimizer's copy of a remainder takes a load in place only while that tensor lives.
        local = part.detach() if part.requires_grad else part
        placements: list[Any] = [Shard(self.dim)]
        if isinstance(local, DTensor):
            mesh = self._around(local.device_mesh)
            placements += local.placements
            local = local.to_local()
        else:
            mesh = DeviceMesh.from_group(self.group, "cpu" if part.is_meta else part.device.type)
        return _from_local(local, mesh, placements, self.whole_shape(part))

    def part(self, value: Tensor, like: Tensor) -> Tensor:
        """This rank's part of `value`, laid out as `like`. Any but a whole tensor is left alone."""
        if value.dim() != like.dim() or value.shape != self.whole_shape(like):
            return value
        from torch.distributed.tensor import DTensor, distribute_tensor

        if isinstance(value, DTensor):
            if _layout(value) == _layout(self.whole(like)):
                if not isinstance(like, DTensor):
                    return value.to_local()
                return _from_local(value.to_local(), like.device_mesh, like.placements, like.shape)
            value = value.full_tensor()
        part = value.tensor_split(self.group.size(), self.dim)[self.group.rank()]
        part = part.clone(memory_format=torch.contiguous_format)  # `assign=True` would keep it
        if isinstance(like, DTensor):
            return distribute_tensor(part, like.device_mesh, like.placements, src_data_rank=None)
        return part

    def _around(self, inner: Any) -> Any:
        """The grid of ranks whose first dimension is the group, and whose others are `inner`."""
        shifts = [rank - dist.get_rank() for rank in dist.get_process_group_ranks(self.group)]
        return type(inner).from_group(
            [self.group, *inner.get_all_groups()],
            inner.device_type,
            torch.stack([inner.mesh + shift for shift in shifts]),
            mesh_dim_names=tuple(f"dim_{index}" for index in range(inner.ndim + 1)),
        )


def _from_local(local: Tensor, mesh: Any, placements: Any, shape: torch.Size) -> "DTensor":
    from torch.distributed.tensor import DTensor

    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)


def _layout(tensor: "DTensor") -> tuple[Any, ...]:
    return tensor.device_mesh.mesh.tolist(), tensor.placements
