"""The factor that keeps fp16 gradients from underflowing. It stays on the device."""

import weakref
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from .. import _torch_internals
from ._tensors import is_captured

# As in torch.amp.GradScaler.
_INITIAL, _GROWTH, _BACKOFF, _STEPS_TO_GROW = 2.0**16, 2.0, 0.5, 2000

_FP32 = torch.finfo(torch.float32)
_static_scales: weakref.WeakSet["LossScale"] = weakref.WeakSet()


class LossScale:
    """Also knows whether it was applied: unscaling what was never scaled would train on nothing.

    Attributes:
        was_applied: to a loss, at its present value.
        is_trusted: it may be applied unseen, by a CUDA graph, another rank or the user's own code.
    """

    def __init__(self, loss_scale: float | str) -> None:
        self.is_dynamic = loss_scale == "dynamic"
        if not (self.is_dynamic or _is_scale(loss_scale)):
            raise ValueError(
                f"loss_scale is {loss_scale!r}: expected a positive number, 'dynamic' or None"
            )
        self._initial = _INITIAL if self.is_dynamic else float(loss_scale)
        self.value = torch.full((), self._initial, dtype=torch.float32, device="cpu")
        self._good_steps = torch.zeros((), dtype=torch.int32, device="cpu")
        self.was_applied = self.is_trusted = False
        if not self.is_dynamic:
            _static_scales.add(self)

    def move_to(self, device: torch.device) -> None:
        if device != self.value.device and device.type != "meta":
            self.value, self._good_steps = self.value.to(device), self._good_steps.to(device)

    def apply(self, loss: Tensor) -> Tensor:
        wide = loss.to(torch.promote_types(loss.dtype, torch.float32))
        self.was_applied = True
        if torch.compiler.is_dynamo_compiling() or is_captured(loss):
            self.is_trusted = True
        elif not self.is_dynamic:
            for other in _static_scales:  # equal constants may share a loss
                other.was_applied |= other._initial == self._initial
        return wide * self.value.to(loss.device)

    def update(self, overflowed: Tensor) -> None:
        if self.is_dynamic:
            flag = overflowed.to(self.value.device, torch.float32)
            _torch_internals.update_loss_scale(
                self.value, self._good_steps, flag, _GROWTH, _BACKOFF, _STEPS_TO_GROW
            )
            self.was_applied = False

    def state_dict(self) -> dict[str, Any] | None:
        """A static scale is an argument, not state."""
        if not self.is_dynamic:
            return None
        return {"scale": float(self.value), "good_steps": int(self._good_steps)}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        if self.is_dynamic and state is not None:
            self.value.fill_(_number(state["scale"]))
            # The scale grows when the count reaches its limit, and never once it is past.
            self._good_steps.fill_(min(_number(state["good_steps"]), _STEPS_TO_GROW - 1))


def _number(value: object) -> Any:
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


def _is_scale(value: object) -> bool:
    """Its reciprocal must be finite in fp32 too."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return is_number and _FP32.tiny <= float(value) <= _FP32.max  # type: ignore[arg-type]


def check_state(state: object) -> None:
    if state is None:
        return
    if isinstance(state, Mapping) and _is_scale(_number(state.get("scale"))):
        good_steps = _number(state.get("good_steps"))
        if isinstance(good_steps, Integral) and int(good_steps) >= 0:
            return
    raise ValueError(
        f"the state_dict's loss_scale is {state!r}: expected None, or a positive and finite "
        "'scale' with a count of 'good_steps'"
    )
