"""Makes one parameter's state what AdamW's step needs, whatever a load, move or cast left there."""

from typing import Any

import torch
from torch import Tensor

from .._kernels import _codec
from . import _moments, _tensors
from ._moments import CODED, WIDE
from ._tensors import BYTE, MASTER, MASTER_DTYPES, MASTER_NAMES, REMAINDER, local

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_dtype(parameter: Tensor) -> None:
    if parameter.dtype not in _DTYPES:
        raise TypeError(
            f"a parameter of shape {tuple(parameter.shape)} has dtype {parameter.dtype}: expected "
            "float32, bfloat16, float16 or float64"
        )


def _master_name(parameter: Tensor, is_8_bit: bool) -> str | None:
    if parameter.dtype is torch.bfloat16:
        return BYTE if is_8_bit else REMAINDER
    return MASTER if parameter.dtype is torch.float16 else None


def fits(state: dict[str, Any], parameter: Tensor, is_8_bit: bool) -> bool:
    """Whether `fit` would change nothing. Others may have moved, cast or replaced any tensor."""
    weight = local(parameter)
    dtypes = dict.fromkeys(WIDE, torch.float64 if weight.dtype is torch.float64 else torch.float32)
    if is_8_bit:
        dtypes = dict(zip(CODED, _codec.DTYPES, strict=True))
    if name := _master_name(parameter, is_8_bit):
        dtypes[name] = MASTER_DTYPES[name]
    if state.keys() != {"step", *dtypes} or not torch.is_tensor(step := state["step"]):
        return False
    return (step.device, step.dtype) == (weight.device, torch.float32) and all(
        ((here := local(state[name])).dtype, here.device) == (dtype, weight.device)
        and (here.shape == weight.shape or name == _moments.SCALES)
        and (here.is_contiguous() if is_8_bit else here.stride() == weight.stride())
        for name, dtype in dtypes.items()
    )


def fit(state: dict[str, Any], parameter: Tensor, is_8_bit: bool) -> None:
    """Gives `state` all its entries, each with the dtype, device and layout that a step needs."""
    fit_moments(state, parameter, is_8_bit)
    if (name := _master_name(parameter, is_8_bit)) is None:
        _tensors.merge_master(parameter, state)
        return
    if [stored for stored in MASTER_NAMES if stored in state] == [name]:
        master = state[name]
    else:
        _tensors.refuse_capture(parameter)
        master = _tensors.converted_master(parameter, state, name)
    if is_8_bit:
        master = _moments.placed(master.to(MASTER_DTYPES[name]), parameter)
    else:
        master = _tensors.laid_out_like(master, parameter, MASTER_DTYPES[name])
    _tensors.store_master(state, master)


def fit_moments(state: dict[str, Any], parameter: Tensor, is_8_bit: bool) -> None:
    check_dtype(parameter)
    _tensors.check_shapes(state, (*WIDE, *CODED[:2], *MASTER_NAMES), parameter)
    dtype, device = torch.promote_types(parameter.dtype, torch.float32), local(parameter).device
    if (CODED if is_8_bit else WIDE)[0] not in state:
        _tensors.refuse_capture(parameter)
    if not _moments.exist(state):
        if is_8_bit:
            zeros = _moments.zeros(parameter)
        else:
            zeros = {name: torch.zeros_like(parameter, dtype=dtype) for name in WIDE}
        state.update({"step": 0} | zeros)
    if not torch.is_tensor(step := state["step"]):
        step = torch.full((), step, dtype=torch.float32, device=device)
    state["step"] = step.to(device, torch.float32)
    if is_8_bit:
        _moments.to_8_bits(state, parameter)
        return
    _moments.to_32_bits(state, parameter)
    for name in WIDE:
        state[name] = _tensors.laid_out_like(state[name], parameter, dtype)
