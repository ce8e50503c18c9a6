"""The two modules: their shards, and the checks that come before any collective."""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._layers._autocast import autocast_operands
from .._layers._calls import is_plain
from .._layers._linear import can_fuse, linear
from .._norms import _sharding
from .._torch_internals import never_compiled
from . import _checkpoint, _fused, _ordinary, _replicas
from ._plan import make_plan
from ._split import Split

LayerT = TypeVar("LayerT", bound="_ParallelLinear")

# Parametrizations and pruning keep a weight or a bias under other names.
_TENSOR_NAME = re.compile(r"(?:parametrizations\.)?(weight|bias)(?:\.original\d*|_orig|_mask)?")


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
        group: "dist.ProcessGroup",
        sequence_parallel: bool = False,
        overlap: bool | str = True,
        transport: str = "process_group",
        sm_margin: int = 0,
        chunks: int | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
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
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.register_parameter(
            "bias", nn.Parameter(self.weight.new_empty(shape[0])) if bias else None
        )
        self.reset_parameters()
        _sharding.split_layers.add(self)
        if group.size() > 1:
            _checkpoint.describe_shards(self)
            _replicas.stop_tuning()

    @classmethod
    def from_linear(
        cls: type[LayerT], linear: nn.Linear, *, group: "dist.ProcessGroup", **options: Any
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
                shard = shard.tensor_split(group.size(), cls._split_dims[name])[group.rank()]
            shard = shard.to(device=device, dtype=dtype, copy=True).contiguous()
            setattr(layer, name, nn.Parameter(shard, whole.requires_grad))
        return layer.train(linear.training)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws shards as `nn.Linear` would draw the whole. A replicated bias starts at zero."""
        bound = 1 / math.sqrt(self.in_features) if self.in_features else 0
        transport = self._plan.transport
        for name, parameter in self.named_parameters(recurse=False):
            if name not in self._split_dims:
                parameter.zero_()  # equal on all ranks, whatever their seeds
                continue
            # Every rank draws every shard, so that ranks with one seed get different values.
            discarded = torch.empty_like(parameter)
            for rank in range(transport.size):
                (parameter if rank == transport.rank else discarded).uniform_(-bound, bound)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _sharding.split_layers.add(self)  # a copy is made without __init__

    def _splits(self) -> Iterator[tuple[str, Tensor, Split]]:
        """Each tensor that is this rank's part of a larger one, with its name."""
        if self._plan.transport.size == 1:
            return
        for name, tensor in itertools.chain(self.named_parameters(), self.named_buffers()):
            found = _TENSOR_NAME.fullmatch(name)
            dim = self._split_dims.get(found[1]) if found else None
            if dim is not None and dim < tensor.dim():
                yield name, tensor, Split(self._plan.group, dim)

    def _shards(self) -> Iterator[tuple[Tensor, "dist.ProcessGroup"]]:
        return ((tensor, split.group) for _, tensor, split in self._splits())

    # Streams and in-place gradients are chosen at run time, so the layer is a graph break.
    @never_compiled
    def forward(self, input: Tensor) -> Tensor:
        weight, bias, plan = self.weight, self.bias, self._plan
        self._check(input, weight)
        if plan.transport.size == 1:
            return linear(input, weight, bias)
        inferring = not torch.is_grad_enabled() and is_plain(input) and is_plain(weight)
        if not (inferring or can_fuse(input, weight, bias)):
            return type(self)._unfused(input, weight, bias, plan)
        input, operand = autocast_operands(input, weight)
        if input.dtype != operand.dtype:
            raise TypeError(f"input has dtype {input.dtype}, but the weight has {operand.dtype}")
        return self._function.apply(input, operand, weight, bias, plan)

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
