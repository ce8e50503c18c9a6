"""The two modules: their shards, and the checks that come before any collective."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from .._grads import _attached, _wide
from .._layers._autocast import autocast_operands
from .._layers._calls import is_plain_call
from .._norms import _sharding
from .._torch_internals import local_shard, never_compiled
from . import _checkpoint, _data_parallel, _fused, _mixed_groups, _ordinary, _replicas
from ._plan import make_plan
from ._split import Split, mesh_of, placements, shard_of

LayerT = TypeVar("LayerT", bound="_ParallelLinear")


class _ParallelLinear(nn.Module):
    _split_dims: ClassVar[dict[str, int]]  # of the parameters that are not replicated
    _function: ClassVar[type[torch.autograd.Function]]
    _unfused: ClassVar[Callable[..., Tensor]]

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        group: "dist.ProcessGroup | DeviceMesh",
        sequence_parallel: bool = False,
        overlap: bool | str = True,
        transport: str = "process_group",
        sm_margin: int = 0,
        chunks: int | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._given_mesh = None
        if isinstance(group, DeviceMesh):
            if group.ndim != 1:
                raise ValueError(f'group is {group}: expected one dimension, such as mesh["tp"]')
            self._given_mesh, group = group, group.get_group()
        self._plan = make_plan(group, transport, sequence_parallel, overlap, sm_margin, chunks)
        self.in_features, self.out_features = in_features, out_features
        shape, dim = [out_features, in_features], self._split_dims["weight"]
        if dim == 0 and chunks is not None:
            raise ValueError(f"chunks is {chunks!r}, but only a RowParallelLinear takes it")
        if shape[dim] % group.size():
            raise ValueError(
                f"{('out_features', 'in_features')[dim]} is {shape[dim]}: expected a multiple of "
                f"the group's {group.size()} ranks"
            )
        shape[dim] //= group.size()
        weight = torch.empty(shape, device=device, dtype=dtype)
        self.weight = nn.Parameter(self._split("weight", weight.device).whole(weight))
        whole_bias = self._split("bias", weight.device).whole(weight.new_empty(shape[0]))
        self.register_parameter("bias", nn.Parameter(whole_bias) if bias else None)
        self.reset_parameters()
        _sharding.split_layers.add(self)
        _wide.track_one(self)  # a cast swaps a DTensor's contents, `grad_dtype` and all
        _checkpoint.accept_plain_tensors(self)
        _data_parallel.watch()
        _mixed_groups.watch()
        if group.size() > 1:
            _replicas.stop_tuning()

    @classmethod
    def from_linear(
        cls: type[LayerT],
        linear: nn.Linear,
        *,
        group: "dist.ProcessGroup | DeviceMesh",
        **options: Any,
    ) -> LayerT:
        """A copy of this rank's shard of `linear`, which must be the same on every rank.

        `options` are the constructor's keywords. The device and dtype default to `linear`'s.
        """
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear is a {type(linear).__name__}: expected an nn.Linear")
        device, dtype = options.pop("device", None), options.pop("dtype", None)
        sizes = linear.in_features, linear.out_features, linear.bias is not None
        layer = cls(*sizes, group=group, device="meta", **options)
        for name, _ in list(layer.named_parameters()):
            whole = getattr(linear, name)
            shard = whole.detach()
            if name in cls._split_dims:
                transport = layer._plan.transport
                shard = shard.tensor_split(transport.size, cls._split_dims[name])[transport.rank]
            shard = shard.to(device=device, dtype=dtype, copy=True).contiguous()
            shard = layer._split(name, shard.device).whole(shard)
            setattr(layer, name, nn.Parameter(shard, whole.requires_grad))
        return layer.train(linear.training)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws shards as `nn.Linear` would draw the whole. A replicated bias starts at zero."""
        bound = 1 / math.sqrt(self.in_features) if self.in_features else 0
        transport = self._plan.transport
        for name, parameter in self.named_parameters(recurse=False):
            shard = local_shard(parameter)
            if name not in self._split_dims:
                shard.zero_()  # equal on all ranks, whatever their seeds
                continue
            # Every rank draws every shard, so that ranks with one seed get different values.
            discarded = torch.empty_like(shard)
            for rank in range(transport.size):
                (shard if rank == transport.rank else discarded).uniform_(-bound, bound)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _sharding.split_layers.add(self)  # a copy is made without __init__

    def _mesh(self, device: torch.device) -> DeviceMesh:
        mesh = self._given_mesh
        if mesh is None or device.type not in (mesh.device_type, "meta"):
            mesh = mesh_of(self._plan.group, device.type)
        _attached.split_meshes.add(mesh)
        return mesh

    def _split(self, name: str, device: torch.device) -> Split:
        return Split(self._mesh(device), self._split_dims.get(name))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Every cast and move. A DTensor's mesh does not follow it to another kind of device."""

        def with_mesh(tensor: Tensor) -> Tensor:
            moved: Any = fn(tensor)
            mesh: Any = getattr(moved, "device_mesh", None)
            if mesh is None or mesh.ndim > 1 or moved.device.type in (mesh.device_type, "meta"):
                return moved
            dim = getattr(moved.placements[0], "dim", None)
            return Split(self._mesh(moved.device), dim).whole(local_shard(moved))

        return super()._apply(with_mesh, recurse)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name in ("weight", "bias") and param is not None:
            self._check_split(name, param)
        super().register_parameter(name, param)

    def _check_split(self, name: str, parameter: Any) -> None:
        if not _sharding.is_dtensor(parameter):
            raise TypeError(
                f"{name} is a plain tensor, which torch would take for the whole: expected a "
                f"DTensor. Load it with load_state_dict, or copy it into {name}.to_local(). Give "
                "DistributedDataParallel a process_group, and no device_mesh."
            )
        (expected,) = placements(self._split_dims.get(name))
        if parameter.placements[-1] != expected:  # FSDP2's dimensions come before ours
            raise ValueError(
                f"{name} has placements {parameter.placements}, but a {type(self).__name__} "
                f"computes with {expected!r}: redistribute it first"
            )

    # Streams and in-place gradients are chosen at run time, so the layer is a graph break.
    @never_compiled
    def forward(self, input: Tensor) -> Tensor:
        weight, bias, plan, function = self.weight, self.bias, self._plan, self._function
        if plan.transport.size == 1:  # then a column layer's plain product is either layer's
            plan = dataclasses.replace(plan, sequence_parallel=False, overlap=False)
            function = _fused.Column
        if not (_can_fuse(input, weight) and (bias is None or _is_parameter(bias))):
            weight, bias = (
                self._differentiable("weight", weight),
                self._differentiable("bias", bias),
            )
            self._check(input, weight)
            return type(self)._unfused(input, weight, bias, plan)
        self._check(input, local_shard(weight))
        input, operand = autocast_operands(input, local_shard(weight).detach())
        if input.dtype != operand.dtype:
            raise TypeError(f"input has dtype {input.dtype}, but the weight has {operand.dtype}")
        return function.apply(input, operand, weight, bias, plan)

    def _differentiable(self, name: str, tensor: Any) -> Any:
        return None if tensor is None else shard_of(tensor, self._split_dims.get(name))

    def _check(self, input: Tensor, weight: Tensor) -> None:
        shape = tuple(input.shape)
        if shape[-1:] != weight.shape[1:]:
            raise ValueError(
                f"input has shape {shape}, but this rank's weight has shape {tuple(weight.shape)}: "
                f"expected {weight.shape[1]} features"
            )
        if self._plan.sequence_parallel and input.dim() < 2:
            raise ValueError(f"input has shape {shape}: expected (sequence, ..., features)")
        if input.device != weight.device:
            raise ValueError(f"input is on {input.device}, but the weight is on {weight.device}")

    def extra_repr(self) -> str:
        plan = self._plan
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, ranks={plan.transport.size}, "
            f"sequence_parallel={plan.sequence_parallel}, overlap={plan.overlap!r}"
        )


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and _sharding.is_dtensor(tensor)


def _can_fuse(input: Tensor, weight: Tensor) -> bool:
    if not (_is_parameter(weight) and is_plain_call(input, local_shard(weight))):
        return False
    is_trained = weight.requires_grad and weight.numel() > 0 and not weight.is_complex()
    return is_trained or not torch.is_grad_enabled()


class ColumnParallelLinear(_ParallelLinear):
    """A linear layer whose output features, and bias, are split over the ranks of `group`.

    It maps `(sequence, ..., in_features)` to `(sequence, ..., out_features / ranks)`.

    Args:
        sequence_parallel: the input is this rank's part of the sequence, as long on every rank.
            Otherwise it is all of it, and the same on every rank.
        overlap: hide the communication behind the GEMMs. `"single_gemm"` does so without cutting
            them up, on a Hopper GPU and under sequence parallelism.
        transport: `"process_group"`, or `"symmetric_memory"` for direct copies between GPUs.
        sm_margin: SMs that the weight-gradient GEMM, and a single GEMM, leave to transfers.
    """

    _split_dims: ClassVar = {"weight": 0, "bias": 0}
    _function = _fused.Column
    _unfused = _ordinary.column


class RowParallelLinear(_ParallelLinear):
    """A linear layer whose input features are split over the ranks of `group`.

    It maps `(sequence, ..., in_features / ranks)` to `(sequence, ..., out_features)`. Every rank
    holds the whole bias, and gets its whole gradient.

    Args:
        sequence_parallel: the output is this rank's part of the sequence.
        overlap, transport: as in `ColumnParallelLinear`.
        sm_margin: SMs that a single GEMM leaves to transfers.
        chunks: reduce the output in a pipeline of this many chunks. The default is a ring under
            sequence parallelism, and otherwise one chunk for each rank.
    """

    _split_dims: ClassVar = {"weight": 1}
    _function = _fused.Row
    _unfused = _ordinary.row

    def _check(self, input: Tensor, weight: Tensor) -> None:
        super()._check(input, weight)
        ranks = self._plan.transport.size
        if self._plan.sequence_parallel and len(input) % ranks:
            raise ValueError(
                f"input has shape {tuple(input.shape)}: under sequence parallelism, expected its "
                f"first dimension to be a multiple of the group's {ranks} ranks"
            )
