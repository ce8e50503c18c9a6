"""The gradients of a linear layer whose weight is a DTensor, made from this rank's shards.

Import this only once there is a DTensor: importing that is slow.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._grads import _gradients, _streams, _threads
from . import _destination
from ._destination import Destination, Node, gradient_dtype, is_plain


def is_fusable(input: Any, weight: Any, bias: Any) -> bool:
    """Whether all are DTensors of plain shards, on one mesh."""
    return all(
        type(tensor) is DTensor and tensor.device_mesh == weight.device_mesh
        for tensor in (weight, input, *(() if bias is None else (bias,)))
    ) and is_plain(_local(weight.detach()))


def parameter_gradients(
    input: Any,
    grad_output: Any,
    weight: Any,
    bias: Any,
    weight_accumulator: Node,
    bias_accumulator: Node = None,
    sm_margin: int = 0,
    transposed: bool = False,
) -> tuple[Tensor | None, Tensor | None]:
    """As for plain tensors. Column- and row-parallel layers need no communication here."""
    if torch.is_grad_enabled():  # double backward must see DTensor's own operations
        nodes = weight_accumulator, bias_accumulator
        return _destination.parameter_gradients(
            input, grad_output, weight, bias, *nodes, sm_margin, transposed
        )
    each = zip(input.placements, grad_output.placements, weight.placements, strict=True)
    plans = [_plan(*placements, input.dim() - 1, transposed) for placements in each]
    of_input, of_output, of_weight, of_bias = zip(*plans, strict=True)
    input, grad_output = _local(input, of_input), _local(grad_output, of_output)
    sizes = grad_output.shape[-1], input.shape[-1]
    shape = sizes[::-1] if transposed else sizes
    with (
        _ShardDestination(weight, weight_accumulator, grad_output, of_weight, shape) as to_weight,
        _ShardDestination(bias, bias_accumulator, grad_output, of_bias, sizes[:1]) as to_bias,
    ):
        to_weight.add_product(
            input, grad_output, to_bias, transposed=transposed, sm_margin=sm_margin
        )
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
        accumulator: Node,
        operand: Tensor,
        placements: tuple[Placement, ...],
        shape: tuple[int, ...],
    ) -> None:
        super().__init__(parameter, accumulator, operand)
        self._placements, self._shape = placements, shape

    def __enter__(self) -> Destination:
        super().__enter__()
        if self.wanted and self.obstacle is not None and is_plain(self._operand):
            self._buffer = self._new_shard(torch.promote_types(self._operand.dtype, torch.float32))
        return self

    def _open_in_place(self) -> str | None:
        parameter, dtype = self._parameter, gradient_dtype(self._parameter)
        if _gradients.main_grad_of(parameter) is not None:
            return "it is a DTensor with a main_grad"
        if _threads.may_race_with_autograd(parameter):
            return "backward ran on a thread other than the main one"
        if (grad := parameter.grad) is not None:
            if grad.requires_grad or grad.placements != self._placements:
                return "its .grad is placed otherwise, or part of a graph"
            dtype = grad.dtype
        if dtype not in (torch.float32, self._operand.dtype):
            return f"its gradient is {dtype}, and the layer's {self._operand.dtype}"
        if parameter.is_cuda:
            _streams.before_write(parameter, self._accumulator)
        self._buffer = self._new_shard(dtype) if grad is None else _local(grad)
        self._overwrite = grad is None
        return None

    def _commit(self) -> None:
        if self._parameter.grad is None:
            self._parameter.grad = self._whole(self._buffer)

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
