"""The factor that keeps fp16 gradients from underflowing. It stays on the device."""

import weakref
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _torch_internals
from .._grads._gradients import is_captured
from .._kernels._adamw import Scaling
from .._norms import _sharding
from ._tensors import local

# As in torch.amp.GradScaler.
_INITIAL, _GROWTH, _BACKOFF, _STEPS_TO_GROW = 2.0**16, 2.0, 0.5, 2000
# Bad batches would otherwise halve it until every gradient underflows.
_LEAST = 1.0

_FP32 = torch.finfo(torch.float32)
_static_scales: weakref.WeakSet["LossScale"] = weakref.WeakSet()


class LossScale:
    """Also knows whether it was applied: unscaling what was never scaled would train on nothing.

    Attributes:
        was_applied: to a loss, since the last step.
        was_read: since it was last applied. The user may be multiplying by it.
        is_trusted: it may be applied unseen, by a CUDA graph or by compiled code.
        norm_at_unscale: what `unscale_` measured, if that has run for this step.
    """

    was_applied = was_read = is_trusted = False
    norm_at_unscale: Tensor | None = None
    _was_ever_applied = _ranks_have_scaled = False

    def __init__(self, loss_scale: float | str) -> None:
        self.is_dynamic = loss_scale == "dynamic"
        if not (self.is_dynamic or _is_scale(loss_scale)):
            raise ValueError(
                f"loss_scale is {loss_scale!r}: expected a positive number, 'dynamic' or None"
            )
        self._initial = _INITIAL if self.is_dynamic else float(loss_scale)
        self.value = torch.full((), self._initial, dtype=torch.float32, device="cpu")
        self._good_steps = torch.zeros((), dtype=torch.int32, device="cpu")
        self.__setstate__({})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not self.is_dynamic:
            _static_scales.add(self)

    def move_to(self, parameters: list[Tensor]) -> None:
        device = local(parameters[0] if parameters else self.value).device
        if device != self.value.device and device.type != "meta":
            self.value, self._good_steps = self.value.to(device), self._good_steps.to(device)

    def apply(self, loss: Tensor) -> Tensor:
        wide = loss.to(torch.promote_types(loss.dtype, torch.float32))
        self.was_applied, self._was_ever_applied, self.was_read = True, True, False
        if loss.requires_grad:  # the gradients that were unscaled have been thrown away
            self.norm_at_unscale = None
        if torch.compiler.is_dynamo_compiling() or is_captured(loss):
            self.is_trusted = True
        elif not self.is_dynamic:
            for other in _static_scales:  # equal constants may share a loss
                other.was_applied |= other._initial == self._initial
        return wide * self.value.to(loss.device)

    def is_missing(self, has_gradients: bool, group: "dist.ProcessGroup | None") -> bool:
        """Whether there are gradients, and no loss was scaled for them."""
        is_known = self.was_applied or self.was_read or self.is_trusted
        if group is not None:
            # Only a pipeline's last stage sees the loss. The ranks ask once, as it is a wait, and
            # from then on that stage alone checks.
            if is_captured(self.value) or (self._ranks_have_scaled and not self._was_ever_applied):
                return False
            if not self._ranks_have_scaled:
                device = _sharding.device_for(group) or self.value.device
                flags = torch.tensor([is_known, has_gradients], dtype=torch.int32, device=device)
                dist.all_reduce(flags, group=group)
                is_known, has_gradients = flags.bool().tolist()
                self._ranks_have_scaled = is_known
        return has_gradients and not is_known

    def update(self, scaling: Scaling) -> None:
        """At the end of a step."""
        if self.is_dynamic and (overflowed := scaling.is_skipped()) is not None:
            flag = overflowed.to(self.value.device, torch.float32)
            _torch_internals.update_loss_scale(
                self.value, self._good_steps, flag, _GROWTH, _BACKOFF, _STEPS_TO_GROW
            )
            self.value.clamp_(min=_LEAST)
        self.was_applied, self.norm_at_unscale = False, None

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
