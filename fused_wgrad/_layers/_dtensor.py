"""The gradients of a linear layer whose weight is a DTensor, made from this rank's shards.

Import this only once there is a DTensor: importing that is slow.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._build._extension import PLAIN_TYPES
from .._engines._megatron import manages
from .._grads import _epilogue_sums
from .._torch_internals import local_shard
from . import _compiled, _destination
from ._calls import is_plain
from ._destination import Destination

# A gradient's placements, which an operator takes by their index.
_PLACEMENTS: list[Placement] = [Replicate(), Partial(), Shard(0), Shard(1)]


def is_fusable(input: Any, weight: Any, bias: Any) -> bool:
    """Whether all are DTensors of plain shards, on one mesh."""
    tensors = [tensor for tensor in (weight, input, bias) if tensor is not None]
    on_mesh = all(type(t) is DTensor and t.device_mesh == weight.device_mesh for t in tensors)
    return on_mesh and type(local_shard(weight)) in PLAIN_TYPES


def linear_gradients(
    weight: Any, bias: Any, input: Any, grad_output: Any, transposed: bool
) -> tuple[Tensor | None, Tensor | None]:
    """As for plain tensors. Column- and row-parallel layers need no communication here."""
    if torch.is_grad_enabled():  # double backward must see DTensor's own operations
        return _destination.parameter_gradients(weight, bias, input, grad_output, transposed)
    each = zip(input.placements, grad_output.placements, weight.placements, strict=True)
    plans = [_plan(*placements, input.dim() - 1, transposed) for placements in each]
    of_input, of_output, of_weight, of_bias = zip(*plans, strict=True)
    operands = _local(input, of_input), _local(grad_output, of_output)
    indices = (list(map(_PLACEMENTS.index, each)) for each in (of_weight, of_bias))
    return _shard_gradients(weight, bias, *operands, transposed, *indices)


def split_gradients(
    weight: Any, bias: Any, input: Tensor, grad_output: Tensor, sm_margin: int = 0
) -> tuple[Tensor | None, Tensor | None]:
    """From plain operands, whose products are this rank's shards of the gradients."""
    with destination(weight, grad_output) as to_weight, destination(bias, grad_output) as to_bias:
        to_weight.add_product(input, grad_output, to_bias, sm_margin=sm_margin)
    return to_weight.result, to_bias.result


def destination(parameter: Any, operand: Tensor) -> Destination:
    """For this rank's shard of a gradient that is placed as its parameter is."""
    if parameter is None:
        return Destination(None, operand)
    shape = local_shard(parameter).shape
    return _ShardDestination(parameter, operand, parameter.placements, shape)


@_compiled.backward_operator("shard_linear_backward")
def _shard_gradients(
    weight: Tensor,
    bias: Tensor | None,
    input: Tensor,
    grad_output: Tensor,
    transposed: bool,
    of_weight: list[int],
    of_bias: list[int],
) -> _compiled.Gradients:
    sizes = grad_output.shape[-1], input.shape[-1]
    shape = sizes[::-1] if transposed else sizes
    placements = [tuple(_PLACEMENTS[index] for index in each) for each in (of_weight, of_bias)]
    with (
        _ShardDestination(weight, grad_output, placements[0], shape) as to_weight,
        _ShardDestination(bias, grad_output, placements[1], sizes[:1]) as to_bias,
    ):
        to_weight.add_product(input, grad_output, to_bias, transposed=transposed)
    return to_weight.result, to_bias.result


def _plan(
    input: Placement, output: Placement, weight: Placement, last: int, transposed: bool
) -> tuple[Placement, Placement, Placement, Placement]:
    """Along one mesh dimension: where the two operands must lie, and the two gradients then do."""
    whole, features = Replicate(), Shard(last)
    if _is(weight, Shard(int(transposed))):
        return whole, features, weight, Shard(0)
    if _is(weight, Shard(int(not transposed))):
        return features, whole, weight, whole
    splits_tokens = type(input) is Shard and input.dim < last and _is(output, input)
    if splits_tokens or (_is(input, whole) and _is(output, Partial())):
        return input, output, Partial(), Partial()
    return whole, whole, whole, whole


def _is(placement: Placement, other: Placement) -> bool:
    """A strided shard may equal a plain one, and a masked sum a plain sum."""
    return type(placement) is type(other) and placement == other


def _local(tensor: Any, placements: tuple[Placement, ...] | None = None) -> Tensor:
    if placements is not None and tensor.placements != placements:
        tensor = tensor.redistribute(placements=placements)
    shard = tensor.to_local()
    return shard.wait() if hasattr(shard, "wait") else shard  # a collective may still be filling it


class _ShardDestination(Destination):
    """Takes this rank's part, of `shape`, of a gradient that lies as `placements` say."""

    def __init__(
        self,
        parameter: Tensor | None,
        operand: Tensor,
        placements: tuple[Placement, ...],
        shape: Sequence[int],
    ) -> None:
        super().__init__(parameter, operand)
        self._placements, self._shape = placements, shape

    def _open_in_place(self) -> None:
        parameter, main_grad = self._parameter, self._slot.buffer
        grad = parameter.grad if main_grad is None else main_grad
        dtype = (parameter.grad_dtype or parameter.dtype) if grad is None else grad.dtype
        if main_grad is not None and (type(main_grad) is not DTensor or manages(parameter)):
            self.obstacle = "it is a DTensor, and its main_grad is plain or Megatron's"
        elif grad is not None and (grad.requires_grad or grad.placements != self._placements):
            self.obstacle = "its .grad is placed otherwise, or part of a graph"
        elif dtype not in (torch.float32, self._operand.dtype):
            self.obstacle = f"its gradient is {dtype}, and the layer's {self._operand.dtype}"
        else:
            self._buffer = self._new_shard(dtype) if grad is None else _local(grad)
            self._overwrite = grad is None or self._slot.overwrite
            if self._placements == parameter.placements:
                self._sums = _epilogue_sums.wanting(parameter, self._buffer)

    def _buffer_for_autograd(self) -> Tensor | None:
        if torch.is_grad_enabled() or not is_plain(self._operand):
            return None
        return self._new_shard(torch.promote_types(self._operand.dtype, torch.float32))

    def _commit(self, buffer: Tensor) -> None:
        if (whole := self._slot.buffer) is not None:
            self._slot.commit()
        elif (whole := self._parameter.grad) is None:
            whole = self._parameter.grad = self._whole(buffer)
        if self._sums is not None and self._has_sum:
            self._sums.record(self._parameter, whole)

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        if self.result is not None:
            self.result = self._whole(self.result)

    def _new_shard(self, dtype: torch.dtype) -> Tensor:
        return self._operand.new_empty(self._shape, dtype=dtype)

    def _whole(self, shard: Any) -> Tensor:
        like = self._parameter
        stride = torch.empty(like.shape, device="meta").stride()
        return DTensor.from_local(
            shard, like.device_mesh, self._placements, shape=like.shape, stride=stride
        )
