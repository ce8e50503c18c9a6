"""Tensors that go with a parameter: its gradient, its master and the rest of its state."""

from collections.abc import Container, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._build._extension import PLAIN_TYPES
from .._grads._gradients import is_captured
from .._kernels import _checks, _masters
from .._norms import _sharding

MASTER, REMAINDER = "master", "master_remainder"  # their names in a parameter's state


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, and any other tensor itself."""
    return tensor if type(tensor) in PLAIN_TYPES else _sharding.local(tensor)


def is_dtensor(tensor: Tensor) -> bool:
    return local(tensor) is not tensor


def is_narrow(parameter: Tensor) -> bool:
    """Whether training it takes a master."""
    return parameter.element_size() < 4 and parameter.is_floating_point()


def placed_like(tensor: Any, parameter: Any) -> Tensor:
    """A DTensor's gradient may be sharded otherwise, or still await its sum over the ranks."""
    if is_dtensor(parameter) and tensor.placements != parameter.placements:
        return tensor.redistribute(parameter.device_mesh, parameter.placements)
    return tensor


def laid_out_like(tensor: Tensor, parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor`, or a copy with the parameter's device and layout: kernels pair by memory order."""
    if tensor.layout is not torch.strided:
        return tensor.to(local(parameter).device, dtype)
    tensor = placed_like(tensor, parameter)
    here, like = local(tensor), local(parameter)
    if here.dtype is dtype and here.device == like.device:
        strides = here.stride()
        if strides == like.stride() or strides == torch.empty_like(like, device="meta").stride():
            return tensor
    return copied_like(tensor, parameter, dtype)


def copied_like(tensor: Tensor, parameter: Tensor, dtype: torch.dtype) -> Tensor:
    copy = torch.empty_like(parameter, dtype=dtype)
    local(copy).copy_(local(placed_like(tensor, parameter)).detach())
    return copy


def check_apart(parameters: Iterable[Tensor]) -> None:
    """Each has a master of its own, so of two that share memory, one's update would be lost."""
    named = [
        (f"a parameter of shape {tuple(parameter.shape)}", local(parameter))
        for parameter in parameters
        if not nn.parameter.is_lazy(parameter)
    ]
    try:
        _checks.check_writable(named, [])
    except ValueError as error:
        raise ValueError(
            f"{error}. Each trained parameter needs memory of its own: to tie two, use one "
            "Parameter in both places."
        ) from None


def refuse_capture(parameter: Tensor) -> None:
    if is_captured(parameter):
        raise RuntimeError(
            f"the state of a parameter of shape {tuple(parameter.shape)} would be made inside a "
            "CUDA graph, and every replay would reset it. Take one step before capturing."
        )


def check_shapes(state: Mapping[str, Any], names: Iterable[str], parameter: Tensor) -> None:
    for name in names:
        if name in state and state[name].shape != parameter.shape:
            raise RuntimeError(
                f"a parameter had shape {tuple(state[name].shape)} at its last step, and now has "
                f"{tuple(parameter.shape)}. Delete its entry in optimizer.state to start it afresh."
            )


def owned(state: dict[str, Any], given: Mapping[str, Any], live: Container[int]) -> dict[str, Any]:
    """Clones what `state` shares with `given`, which another optimizer may still be stepping.

    `live` has the ids of our own tensors, which a distributed checkpoint loads into in place.
    """
    for name, value in state.items():
        if value is given.get(name) and isinstance(value, Tensor) and id(value) not in live:
            state[name] = value.detach().clone()
    return state


@torch.no_grad()
def whole_value(parameter: Tensor, state: Mapping[str, Any]) -> Tensor:
    """A new tensor of fp32 or wider, from a parameter and what its state has of its master."""
    whole = copied_like(parameter, parameter, torch.promote_types(parameter.dtype, torch.float32))
    rest = state.get(MASTER, state.get(REMAINDER) if parameter.dtype is torch.bfloat16 else None)
    if rest is not None and is_narrow(parameter):
        weight = local(parameter)
        local(whole).copy_(_masters.join(weight, local(rest).to(weight.device)))
    return whole
