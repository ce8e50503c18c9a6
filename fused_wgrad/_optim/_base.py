"""What the optimizers share: the groups, the norm, the loss scale and the checkpoint."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _torch_internals
from .._grads import _gradients, _wide
from .._kernels._adamw import Scaling
from .._norms import _clip, _sharding
from . import _checkpoint, _dcp, _model_state, _tensors
from ._loss_scale import LossScale
from ._tensors import local

Closure = Callable[[], Any]

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"

# Each is shown an optimizer whenever its groups change, for what must not wait for a first step.
observers: list[Callable[[Optimizer], None]] = []


class Base(Optimizer):
    reads_main_grad = True
    grad_norm: Tensor | None = None
    _is_zero_shard = False

    def _configure(
        self,
        max_norm: float | None,
        loss_scale: float | str | None,
        shard_group: "dist.ProcessGroup | None",
    ) -> None:
        if shard_group is not None and not isinstance(shard_group, dist.ProcessGroup):
            raise TypeError(f"shard_group is {shard_group!r}: expected a process group")
        self._is_zero_shard = _torch_internals.is_called_from(_ZERO) and dist.get_world_size() > 1
        self._scale = None if loss_scale is None else LossScale(loss_scale)
        self._shard_group = shard_group
        self.max_norm = max_norm

    def _all_parameters(self) -> list[Tensor]:
        """Frameworks swap them in `param_groups`, so nothing keeps this list."""
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _accept_last_group(self) -> None:
        """Removes it if it is refused."""
        *earlier, added = (group["params"] for group in self.param_groups)
        try:
            near = _tensors.sharing_storage(added, [p for group in earlier for p in group])
            self._check_groups(self.param_groups[-1:], near + added)
        except Exception:
            self.param_groups.pop()
            raise
        self._register(self.param_groups[-1:])

    def _check_groups(self, groups: list[dict[str, Any]], parameters: list[Tensor]) -> None:
        """`parameters` has theirs, and any others that those may overlap."""
        if len(set(parameters)) < len(parameters):
            raise ValueError("params lists a parameter twice: expected each once")
        _sharding.refuse_fsdp1(parameters)
        _sharding.check_shard_group([p for p in parameters if p.requires_grad], self._shard_group)

    def _register(self, groups: list[dict[str, Any]]) -> None:
        """For groups that are new, or newly loaded."""
        parameters = [parameter for group in groups for parameter in group["params"]]
        _wide.widen(parameters)
        for observer in observers:
            observer(self)
        if self._scale is not None:
            self._scale.move_to(self.param_groups[0]["params"] or parameters)
            if self._scale.is_dynamic:  # a flattened checkpoint restores only keys that are there
                for group in groups:
                    group[_checkpoint.LOSS_SCALE] = "dynamic"

    @property
    def max_norm(self) -> float | None:
        """The L2 norm that each step clips the gradients to, or None."""
        return self._max_norm

    @max_norm.setter
    def max_norm(self, max_norm: float | None) -> None:
        if max_norm is not None and not float(max_norm) > 0:
            raise ValueError(f"max_norm is {max_norm}: expected more than 0, or None not to clip")
        if self._is_zero_shard and (max_norm is not None or self._scale is not None):
            raise ValueError(
                "max_norm and loss_scale do not work inside ZeroRedundancyOptimizer, where each "
                "rank sees only its own shard's gradients. Clip with fused_wgrad.clip_grad_norm_ "
                "before the step, and scale the loss with torch.amp.GradScaler."
            )
        self._max_norm = None if max_norm is None else float(max_norm)

    @property
    def loss_scale(self) -> Tensor | None:
        """The present scale, 0-d and on the device, or None without one."""
        if self._scale is None:
            return None
        self._scale.was_read = True
        return self._scale.value

    def scale(self, loss: Tensor) -> Tensor:
        """`loss` times the loss scale, to call `backward` on."""
        return loss if self._scale is None else self._scale.apply(loss)

    @torch.no_grad()
    def unscale_(self) -> None:
        """Divides the gradients by the loss scale, so that other code can clip them.

        Call it once, after a step's last backward pass. Without a loss scale it does nothing.
        """
        if self._scale is None:
            return
        if self._scale.norm_at_unscale is not None:
            raise RuntimeError("unscale_() was called already for this step")
        parameters = self._all_parameters()
        gradients = [local(g) for g in map(_gradients.whole_gradient, parameters) if g is not None]
        scaling = self._measure(parameters, bool(gradients))
        multiply(gradients, scaling.inv_scale)
        self._scale.norm_at_unscale = scaling.norm

    def _measure(self, parameters: list[Tensor], has_gradients: bool) -> Scaling:
        """Sets `grad_norm`, and says what the gradients must be multiplied by. Changes none."""
        scale, group, inv_scale, is_missing = self._scale, self._shard_group, None, False
        if scale is not None:
            scale.move_to(parameters)
            if is_missing := scale.is_missing(has_gradients, group):
                inv_scale = scale.value * math.nan  # ranks that cannot tell will skip the step
            elif scale.norm_at_unscale is None:
                inv_scale = scale.value.reciprocal()
        elif self._max_norm is None:
            self.grad_norm = None
            return Scaling()
        if group is None:
            _sharding.refuse_fsdp1(parameters)  # the model may have been wrapped since
        norm = _clip.clip_grad_norm_(parameters, math.inf, inv_scale=inv_scale, shard_group=group)
        if is_missing:
            raise RuntimeError(
                f"this {type(self).__name__} has a loss_scale, but no loss was scaled by it for "
                "this step. Call optimizer.scale(loss).backward(), or leave loss_scale out if a "
                "trainer scales the loss itself. Two optimizers cannot share a loss under dynamic "
                "scales: use one optimizer with two groups, or equal static scales. Pipeline "
                "stages need shard_group."
            )
        if scale is not None and (earlier := scale.norm_at_unscale) is not None:
            norm = norm.where(earlier.isfinite(), earlier)  # clipping by value hides an overflow
        self.grad_norm = norm
        return Scaling(norm, math.inf if self._max_norm is None else self._max_norm, inv_scale)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As torch's. It also clears each `main_grad` that `attach_main_grads` made."""
        parameters = self._all_parameters()
        if set_to_none:
            for parameter in parameters:
                parameter.grad = None
        else:
            super().zero_grad(set_to_none=False)
        if self._scale is not None:
            self._scale.norm_at_unscale = None
        _gradients.clear(parameters)

    def master(self, parameter: Tensor) -> Tensor:
        """A copy of `parameter` in fp32, with the bits that its own dtype has no room for."""
        if not self.state.get(parameter) and parameter not in set(self._all_parameters()):
            raise ValueError("parameter is not in this optimizer's param_groups")
        _dcp.write_back()
        return _tensors.whole_master(parameter, self.state.get(parameter, {}))

    def master_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """The model's state_dict, with each parameter of this optimizer as its fp32 master."""
        _dcp.write_back()
        return _model_state.with_masters(model, self._all_parameters(), self.state)

    def load_master_state_dict(self, model: nn.Module, state_dict: Mapping[str, Any]) -> None:
        """Loads `state_dict` into the model, and keeps as masters the bits that its weights drop.

        The moments are left alone: load the optimizer's own state before or after.
        """
        self._load_masters(_model_state.load(model, self._all_parameters(), state_dict), set())

    def _load_masters(self, masters: Iterable[tuple[Tensor, Tensor | None]], own: set[int]) -> None:
        """One at a time, so that 8-bit state never has them all in fp32."""
        narrow = self._with_8_bits()
        for parameter, master in masters:
            if master is not None:
                dtype = _tensors.MASTER_DTYPES[_tensors.name_of(master)]
                fitted = _tensors.laid_out_like(master, parameter, dtype)
                master = _tensors.owned(fitted, master, own)
            self._set_master(parameter, master)
            if parameter in narrow:
                _tensors.narrow_master(parameter, self.state.get(parameter, {}))

    def _with_8_bits(self) -> set[Tensor]:
        """The parameters whose state is to have 8 bits."""
        return set()

    def _set_master(self, parameter: Tensor, master: Tensor | None) -> None:
        _tensors.store_master(self.state[parameter], master)
        if not self.state[parameter]:
            del self.state[parameter]

    def state_dict(self) -> dict[str, Any]:
        """As torch's, with the masters, the loss scale and a `format_version`."""
        for hook in _torch_internals.optimizer_hooks(self, "state_dict_pre").values():
            hook(self)
        _dcp.write_back()
        scale = None if self._scale is None else self._scale.state_dict()
        state_dict = _checkpoint.written(self._plain_state_dict(), scale)
        _dcp.prepare(state_dict, self._all_parameters(), self._set_master, self.state)
        for hook in _torch_internals.optimizer_hooks(self, "state_dict_post").values():
            state_dict = _or_else(hook(self, state_dict), state_dict)
        return state_dict

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the state of either of our optimizers, or of torch's, which leaves the masters.

        It leaves the model's weights alone: load those too, before or after.
        """
        for hook in _torch_internals.optimizer_hooks(self, "load_state_dict_pre").values():
            state_dict = dict(state_dict)
            state_dict = _or_else(hook(self, state_dict), state_dict)
        _dcp.write_back()
        groups, parameters = [g["params"] for g in self.param_groups], self._all_parameters()
        saved = _checkpoint.read(state_dict, groups, self._kind())
        masters = list(map(saved.masters.get, range(len(parameters))))
        if saved.is_torchs:
            masters = [_tensors.stored_master(self.state.get(p, {})) for p in parameters]
        self._load(saved, own := _tensors.addresses(self.state))
        self._load_masters(zip(parameters, masters, strict=True), own)
        if self._scale is not None:
            self._scale.load_state_dict(saved.loss_scale)
        self._register(self.param_groups)
        for hook in _torch_internals.optimizer_hooks(self, "load_state_dict_post").values():
            hook(self)

    def _kind(self) -> type:
        """The torch optimizer whose state this one has."""
        raise NotImplementedError

    def _plain_state_dict(self) -> dict[str, Any]:
        raise NotImplementedError

    def _load(self, saved: _checkpoint.Saved, own: set[int]) -> None:
        """All but the masters. `own` is for `_tensors.owned`."""
        raise NotImplementedError

    def _settings(self) -> dict[str, Any]:
        """What a copy or a pickle keeps of `_configure`."""
        names = ("_max_norm", "_scale", "_shard_group", "grad_norm")
        return {name: getattr(self, name) for name in names}


def _or_else(result: Any, default: Any) -> Any:
    return default if result is None else result


def evaluate(closure: Closure | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def multiply(gradients: list[Tensor], factor: Tensor | None) -> None:
    if factor is None:
        return
    by_device = defaultdict(list)
    for gradient in gradients:
        by_device[gradient.device].append(gradient)
    for device, here in by_device.items():
        torch._foreach_mul_(here, factor.to(device))
