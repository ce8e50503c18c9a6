"""Tensors that go with a parameter: its gradient, its master and the rest of its state."""

from collections.abc import Container, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._build._extension import PLAIN_TYPES
from .._grads._gradients import is_captured
from .._kernels import _checks, _masters
from .._torch_internals import local_shard as local
from .._torch_internals import local_shards

# A parameter's state has its master under one of these names: whole, or as a bf16 remainder of 16
# or 8 bits. A load or a cast may leave one that the optimizer does not use, until the next step.
MASTER, REMAINDER, BYTE = MASTER_NAMES = "master", "master_remainder", "master_remainder_8bit"
MASTER_DTYPES = {MASTER: torch.float32, REMAINDER: torch.int16, BYTE: torch.int8}


def is_dtensor(tensor: Tensor) -> bool:
    return local(tensor) is not tensor


def is_16_bit(parameter: Tensor) -> bool:
    """Whether training it takes a master."""
    return parameter.element_size() < 4 and parameter.is_floating_point()


def is_trained(parameter: Tensor) -> bool:
    """One that was frozen after backward still has its gradient to step on."""
    return parameter.requires_grad or parameter.grad is not None or hasattr(parameter, "main_grad")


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


def sharing_storage(added: list[Tensor], earlier: list[Tensor]) -> list[Tensor]:
    """Those of `earlier` that may overlap one of `added`. This is far quicker than the check."""
    storages = [t.untyped_storage() for t in local_shards(added) if type(t) in PLAIN_TYPES]
    low = min((storage.data_ptr() for storage in storages), default=0)
    high = max((storage.data_ptr() + storage.nbytes() for storage in storages), default=0)
    pairs = zip(earlier, local_shards(earlier), strict=True)
    return [p for p, t in pairs if type(t) in PLAIN_TYPES and low <= t.data_ptr() < high]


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


def addresses(state: Mapping[Any, Any]) -> set[int]:
    """Of the tensors in an optimizer's `state`."""
    entries = [entry for entry in state.values() if isinstance(entry, dict)]
    values = local_shards([value for entry in entries for value in entry.values()])
    return {v.data_ptr() for v in values if type(v) in PLAIN_TYPES and v.layout is torch.strided}


def owned(value: Any, given: Any, own: Container[int]) -> Any:
    """`value`, cloned if it is the `given` tensor, which another optimizer may still be stepping.

    `own` has the addresses of our own tensors, which a distributed checkpoint loads in place.
    """
    if value is not given or type(here := local(value)) not in PLAIN_TYPES:
        return value
    is_own = here.layout is torch.strided and here.data_ptr() in own
    return value if is_own else value.detach().clone()


def stored_master(state: Mapping[str, Any]) -> Tensor | None:
    return state[MASTER] if MASTER in state else state.get(REMAINDER, state.get(BYTE))


def name_of(master: Tensor) -> str:
    return (
        MASTER if master.is_floating_point() else BYTE if master.dtype is torch.int8 else REMAINDER
    )


def store_master(state: dict[str, Any], master: Tensor | None) -> None:
    """In place of the one that `state` has. An integer one is a remainder."""
    name = None
    if master is not None:
        state[name := name_of(master)] = master
    for other in {*MASTER_NAMES} - {name}:
        state.pop(other, None)


@torch.no_grad()
def whole_master(parameter: Tensor, state: Mapping[str, Any]) -> Tensor:
    """A new tensor of fp32 or wider, from a parameter and what its state has of its master."""
    whole = copied_like(parameter, parameter, torch.promote_types(parameter.dtype, torch.float32))
    if (stored := stored_master(state)) is not None:
        weight = local(parameter)
        local(whole).copy_(_masters.join(weight, local(stored).to(weight.device)))
    return whole


@torch.no_grad()
def converted_master(parameter: Tensor, state: Mapping[str, Any], name: str) -> Tensor:
    """A new tensor, of the kind that is stored under `name`."""
    if name == MASTER:
        return whole_master(parameter, state).float()
    converted, stored = torch.zeros_like(parameter, dtype=MASTER_DTYPES[name]), stored_master(state)
    if stored is not None and not stored.is_floating_point():  # the weight may be yet to load
        remainder = local(placed_like(stored, parameter)).short()
        if name_of(stored) == BYTE:
            remainder = (remainder * 256).clamp_(min=-_masters.LARGEST_REMAINDER)
    elif stored is not None or parameter.dtype is not torch.bfloat16:
        remainder = _masters.remainder_of(local(whole_master(parameter, state)).float())
    else:
        return converted
    local(converted).copy_(_masters.byte_of(remainder) if name == BYTE else remainder)
    return converted


def narrow_master(parameter: Tensor, state: dict[str, Any]) -> None:
    """To 24 bits. A whole master whose weight is yet to load waits for it in the host's memory."""
    stored = stored_master(state)
    if stored is None or parameter.dtype is not torch.bfloat16 or BYTE in state:
        return
    if MASTER not in state or torch.equal(local(stored).bfloat16(), local(parameter)):
        store_master(state, converted_master(parameter, state, BYTE))
    else:
        store_master(state, stored.cpu())


@torch.no_grad()
def merge_master(parameter: Tensor, state: dict[str, Any]) -> None:
    """For a weight that had 16 bits, and now has room for its master."""
    if stored_master(state) is not None:
        refuse_capture(parameter)
        local(parameter).copy_(local(whole_master(parameter, state)))
        store_master(state, None)
