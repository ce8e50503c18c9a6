"""The tensor that a wrapped optimizer steps in a parameter's place."""

from typing import Any

import torch
from torch import Tensor

from .._kernels._masters import Copy
from ._tensors import laid_out_like, local


class Master:
    """`value` is an fp32 copy of a 16-bit parameter, and shares any other one's memory."""

    def __init__(self, parameter: Tensor, value: Tensor) -> None:
        self.parameter, self.value = parameter, value
        is_copy = value.dtype is not parameter.dtype
        self.copy = Copy(local(parameter), local(value)) if is_copy else None
        self._place = _place_of(parameter)

    def has_moved(self) -> bool:
        """Whether the parameter has been given other memory, or another layout or dtype."""
        return self._place != _place_of(self.parameter)


def _place_of(parameter: Tensor) -> object:
    weight = local(parameter)
    return weight.data_ptr(), weight.dtype, weight.shape, weight.stride()


def fit_state(state: dict[str, Any], parameter: Tensor) -> None:
    """Makes a parameter's state follow it, and widens what was made in its 16 bits."""
    wide = torch.promote_types(parameter.dtype, torch.float32)
    for name, value in state.items():
        if not isinstance(value, Tensor) or name == "step":
            continue
        dtype = wide if value.dtype is parameter.dtype else value.dtype
        if value.shape == parameter.shape and value.dim() > 0:
            state[name] = laid_out_like(value, parameter, dtype)
        else:
            state[name] = value.to(local(parameter).device if value.dim() else value.device, dtype)
