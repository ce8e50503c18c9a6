"""The factor that keeps fp16 gradients from underflowing. It stays on the device."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

# As in torch.amp.GradScaler.
_INITIAL, _GROWTH, _BACKOFF, _STEPS_TO_GROW = 2.0**16, 2.0, 0.5, 2000


class LossScale:
    def __init__(self, loss_scale: float | str, device: torch.device) -> None:
        self._dynamic = loss_scale == "dynamic"
        is_number = isinstance(loss_scale, Real) and not isinstance(loss_scale, bool)
        if not (self._dynamic or (is_number and 0 < float(loss_scale) < math.inf)):
            raise ValueError(
                f"loss_scale is {loss_scale!r}: expected a positive number, 'dynamic' or None"
            )
        initial = _INITIAL if self._dynamic else float(loss_scale)
        self.value = torch.full((), initial, dtype=torch.float32, device=device)
        self._good_steps = torch.zeros((), dtype=torch.int32, device=device)

    def unscale(self, gradients: list[Tensor]) -> None:
        for device in {gradient.device for gradient in gradients}:
            here = [gradient for gradient in gradients if gradient.device == device]
            torch._foreach_mul_(here, self.value.reciprocal().to(device))

    def update(self, overflowed: Tensor) -> None:
        if self._dynamic:
            overflowed = overflowed.to(self.value.device)
            torch._amp_update_scale_(
                self.value, self._good_steps, overflowed, _GROWTH, _BACKOFF, _STEPS_TO_GROW
            )

    def state_dict(self) -> dict[str, Any] | None:
        """A static scale is an argument, not state."""
        if not self._dynamic:
            return None
        return {"scale": float(self.value), "good_steps": int(self._good_steps)}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if self._dynamic and state is not None:
            self.value.fill_(state["scale"])
            self._good_steps.fill_(state["good_steps"])
