"""What the three optimizers share: the norm, the loss scale and the checkpoint."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from .. import _torch_internals
from .._grads import _gradients, _wide
from .._kernels import _checks
from .._kernels._adamw import Scaling
from .._norms import _clip, _sharding
from . import _checkpoint
from ._loss_scale import LossScale
from ._tensors import is_captured, local, whole_value

Closure = Callable[[], Any]

# Each is shown an optimizer whenever its groups change, for what must not wait for a first step.
observers: list[Callable[[Optimizer], None]] = []


class Base(Optimizer):
    reads_main_grad = True
    _ranks_have_scaled = False

    def _configure(
        self,
        max_norm: float | None,
        loss_scale: float | str | None,
        shard_group: "dist.ProcessGroup | None",
    ) -> None:
        if shard_group is not None and not isinstance(shard_group, dist.ProcessGroup):
            raise TypeError(f"shard_group is {shard_group!r}: expected a process group")
        self.max_norm = max_norm
        self._scale = None if loss_scale is None else LossScale(loss_scale)
        self._shard_group = shard_group
        self.grad_norm: Tensor | None = None

    def _groups(self) -> list[list[Tensor]]:
        """The model's parameters. Frameworks swap them in `param_groups`, so nothing keeps them."""
        return [group["params"] for group in self.param_groups]

    def _all_parameters(self) -> list[Tensor]:
        return [parameter for group in self._groups() for parameter in group]

    def _take_on(self) -> None:
        """After the groups have changed."""
        parameters = self._all_parameters()
        _sharding.refuse_fsdp1(parameters)
        _wide.widen(parameters)
        for observer in observers:
            observer(self)
        if self._scale is not None:
            if parameters:
                self._scale.move_to(local(parameters[0]).device)
            if self._scale.is_dynamic:  # a flattened checkpoint restores only keys that are there
                for group in self.param_groups:
                    group[_checkpoint.LOSS_SCALE] = "dynamic"

    @property
    def max_norm(self) -> float | None:
        """The L2 norm that each step clips the gradients to, or None."""
        return self._max_norm

    @max_norm.setter
    def max_norm(self, max_norm: float | None) -> None:
        self._max_norm = None if max_norm is None else _checks.check_max_norm(max_norm)

    @property
    def loss_scale(self) -> Tensor | None:
        """The present scale, 0-d and on the device, or None without one."""
        if self._scale is None:
            return None
        self._scale.is_trusted = True  # whoever reads it may multiply by it
        return self._scale.value

    def scale(self, loss: Tensor) -> Tensor:
        """`loss` times the loss scale, to call `backward` on."""
        return loss if self._scale is None else self._scale.apply(loss)

    def master(self, parameter: Tensor) -> Tensor:
        """A copy of `parameter` in fp32, with the bits that its own dtype has no room for."""
        if not self.state.get(parameter) and parameter not in set(self._all_parameters()):
            raise ValueError("parameter is not in this optimizer's param_groups")
        return whole_value(parameter, self.state.get(parameter, {}))

    def _measure(self, parameters: list[Tensor], has_gradients: bool) -> Scaling:
        """Sets `grad_norm`, and says what the gradients must be multiplied by. Changes none."""
        inv_scale = None
        if self._scale is not None:
            if parameters:
                self._scale.move_to(local(parameters[0]).device)
            self._check_scale_was_applied(self._scale, has_gradients)
            inv_scale = self._scale.value.reciprocal()
        elif self._max_norm is None:
            self.grad_norm = None
            return Scaling()
        if self._shard_group is None:
            _sharding.refuse_fsdp1(parameters)  # the model may have been wrapped since
        self.grad_norm = _clip.clip_grad_norm_(
            parameters, math.inf, inv_scale=inv_scale, shard_group=self._shard_group
        )
        max_norm = math.inf if self._max_norm is None else self._max_norm
        return Scaling(self.grad_norm, max_norm, inv_scale)

    def _check_scale_was_applied(self, scale: LossScale, has_gradients: bool) -> None:
        is_known = scale.was_applied or scale.is_trusted
        if (group := self._shard_group) is not None:
            if self._ranks_have_scaled or is_captured(scale.value):
                return
            # Only a pipeline's last stage sees the loss. The ranks ask once, as it is a wait.
            device = _sharding.device_for(group) or scale.value.device
            flags = torch.tensor([is_known, has_gradients], dtype=torch.int32, device=device)
            dist.all_reduce(flags, group=group)
            is_known, has_gradients = flags.bool().tolist()
            self._ranks_have_scaled = is_known
        if has_gradients and not is_known:
            raise RuntimeError(
                f"this {type(self).__name__} has a loss_scale, but no loss was scaled by it for "
                "this step. Call optimizer.scale(loss).backward(), or leave loss_scale out if a "
                "trainer scales the loss itself. Two optimizers cannot share a loss under dynamic "
                "scales: use one optimizer with two groups, or equal static scales. Pipeline "
                "stages need shard_group."
            )

    def _update_scale(self, scaling: Scaling) -> None:
        if self._scale is not None and self._scale.is_dynamic:
            overflowed = scaling.overflowed()
            assert overflowed is not None
            self._scale.update(overflowed)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As torch's. It also zeroes each `main_grad` that `attach_main_grads` made."""
        parameters = self._all_parameters()
        if set_to_none:
            for parameter in parameters:
                parameter.grad = None
        else:
            super().zero_grad(set_to_none=False)
        _gradients.clear(parameters)

    def state_dict(self) -> dict[str, Any]:
        """As torch's, with the masters, the loss scale and a `format_version`."""
        for hook in _torch_internals.optimizer_hooks(self, "state_dict_pre").values():
            hook(self)
        scale = None if self._scale is None else self._scale.state_dict()
        state_dict = _checkpoint.written(self._plain_state_dict(), scale)
        for hook in _torch_internals.optimizer_hooks(self, "state_dict_post").values():
            state_dict = _or_else(hook(self, state_dict), state_dict)
        return state_dict

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes our own state, a torch optimizer's, or a `MixedPrecisionOptimizer`'s.

        It leaves the model's weights alone: load those too, before or after.
        """
        for hook in _torch_internals.optimizer_hooks(self, "load_state_dict_pre").values():
            state_dict = dict(state_dict)
            state_dict = _or_else(hook(self, state_dict), state_dict)
        self._load_checked(state_dict)
        self._take_on()
        for hook in _torch_internals.optimizer_hooks(self, "load_state_dict_post").values():
            hook(self)

    def _load_checked(self, state_dict: Mapping[str, Any]) -> None:
        saved = _checkpoint.read(state_dict, self._groups(), self._kind())
        self._load(saved)
        if self._scale is not None:
            self._scale.load_state_dict(saved.loss_scale)

    def _kind(self) -> type:
        """The torch optimizer whose state this one has."""
        raise NotImplementedError

    def _plain_state_dict(self) -> dict[str, Any]:
        raise NotImplementedError

    def _load(self, saved: _checkpoint.Saved) -> None:
        raise NotImplementedError

    def _create_state(self) -> None:
        """For every trainable parameter, without changing a weight."""
        raise NotImplementedError

    def _settings(self) -> dict[str, Any]:
        """What a copy or a pickle keeps of `_configure`."""
        names = ("_max_norm", "_scale", "_shard_group", "grad_norm")
        return {name: vars(self)[name] for name in names}


class State(defaultdict[Any, Any]):
    """An optimizer's `state`, which fills itself in for torch.distributed.checkpoint.

    That needs state to load into. Finding none, it would assign 16-bit gradients, which an fp32
    `grad_dtype` refuses, and take a step on a loss that was never scaled.
    """

    def __init__(self, optimizer: Base, entries: Mapping[Any, Any]) -> None:
        super().__init__(dict, entries)
        self._optimizer = weakref.ref(optimizer)

    def __bool__(self) -> bool:
        if _torch_internals.is_checkpoint_asking_for_state() and (optimizer := self._optimizer()):
            with torch.no_grad():
                optimizer._create_state()
            return True
        return len(self) > 0

    def copy(self) -> Any:
        return defaultdict(dict, self)

    __copy__ = copy

    def __reduce__(self) -> Any:
        return self.copy().__reduce__()


def _or_else(result: Any, default: Any) -> Any:
    return default if result is None else result


def evaluate(closure: Closure | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()
