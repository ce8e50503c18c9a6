"""AdamW that clips and updates in one pass, at fp32 precision whatever the weights' dtype."""

import copy
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from .. import _torch_internals
from .._grads import _gradients, _wide
from .._kernels import _adamw
from .._torch_internals import local_shards
from . import _adamw_state, _checkpoint, _dcp, _moments, _tensors
from ._base import Base, Closure, evaluate
from ._checkpoint import STATE_BITS
from ._tensors import is_16_bit

_UNSUPPORTED = ("amsgrad", "maximize", "differentiable")


class _Work(NamedTuple):
    """Those of a group's parameters that have a gradient, and state of one form."""

    group: dict[str, Any]
    is_8_bit: bool
    parameters: list[Tensor]
    gradients: list[Tensor]


class AdamW(Base):
    """`torch.optim.AdamW` with fp32 gradients, moments and master weights.

    It gives its 16-bit parameters an fp32 `.grad`. A step reads the gradients and changes none of
    them, and never waits for the GPU.

    Args:
        max_norm: clip the gradients to this L2 norm. `math.inf` only measures it.
        loss_scale: a number or `"dynamic"`. Call `scale(loss).backward()`.
        shard_group: its ranks hold different parts of the model, as pipeline stages do. They clip
            by the whole model's norm, and skip together. DTensors need none.
        state_bits: 32 or 8, also for each group. With 8, each moment has a byte and a bf16 weight's
            master has 24 bits, all rounded stochastically. Small tensors keep 32.
        fused, foreach: torch's hints, which change nothing.

    Attributes:
        grad_norm: the last step's norm, unscaled but not clipped. It is measured only with
            `max_norm` or `loss_scale`, and is None otherwise. If it is not finite, the step was
            skipped.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        max_norm: float | None = None,
        loss_scale: float | str | None = None,
        shard_group: "dist.ProcessGroup | None" = None,
        state_bits: int = 32,
        fused: bool | None = None,
        foreach: bool | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults[STATE_BITS] = state_bits
        _check_settings(defaults)
        self._configure(max_norm, loss_scale, shard_group)
        self._is_built = False  # until then, add_param_group leaves the checks to us
        super().__init__(params, defaults)
        self._is_built = True
        self._check_groups(self.param_groups, self._all_parameters())
        self.state = _dcp.State(self._create_state, {})
        self._register(self.param_groups)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self._is_built:
            self._accept_last_group()

    def _register(self, groups: list[dict[str, Any]]) -> None:
        _fill_in_bits(groups)
        super()._register(groups)

    def _check_groups(self, groups: list[dict[str, Any]], parameters: list[Tensor]) -> None:
        for group in groups:
            _check_settings(group)
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        super()._check_groups(groups, trainable)
        for parameter in trainable:
            _adamw_state.check_dtype(parameter)
        _tensors.check_apart(trainable)

    @_torch_internals.never_compiled
    @torch.no_grad()
    def step(self, closure: Closure | None = None) -> Any:
        loss = evaluate(closure)
        _dcp.write_back()
        parameters = self._all_parameters()
        _wide.widen(parameters)
        work = [part for group in self.param_groups for part in _work_of(group)]
        batches = self._batches(work)
        scaling = self._measure(parameters, any(part.parameters for part in work))
        for batch, (group, *_) in zip(batches, work, strict=True):
            _adamw.adamw(batch, _settings_of(group), scaling)
        if self._scale is not None:
            self._scale.update(scaling)
        return loss

    def _batches(self, work: list[_Work]) -> list[_adamw.Batch]:
        """Python checks tensors only where the kernel's binding refuses them.

        Nothing is kept from step to step, so there is nothing to go stale.
        """
        batches = list(map(self._batch, work))
        unfit = [index for index, batch in enumerate(batches) if not _adamw.kernel_takes(batch)]
        new = [p for i in unfit for p in work[i].parameters if not self._has_moments(p)]
        if new:  # a layer may have been frozen when we looked
            _tensors.check_apart([*filter(self._has_moments, self._all_parameters()), *new])
        for index in unfit:
            _, is_8_bit, parameters, gradients = work[index]
            for parameter, gradient in zip(parameters, gradients, strict=True):
                _check_gradient(gradient, parameter)
                if not _adamw_state.fits(state := self.state[parameter], parameter, is_8_bit):
                    _adamw_state.fit(state, parameter, is_8_bit)
            batches[index] = self._batch(work[index])
        return batches

    def _has_moments(self, parameter: Tensor) -> bool:
        return _moments.exist(self.state.get(parameter, {}))

    def _batch(self, work: _Work) -> _adamw.Batch:
        """It has None for what is missing."""
        states = [self.state.get(parameter, {}) for parameter in work.parameters]
        rests = [
            parameter if (master := _tensors.stored_master(state)) is None else master
            for state, parameter in zip(states, work.parameters, strict=True)
        ]
        names = "step", *(_moments.CODED if work.is_8_bit else _moments.WIDE)
        steps, averages, squares, *scales = ([s.get(name) for s in states] for name in names)
        batch = [*map(local_shards, (work.parameters, work.gradients, averages, squares, rests))]
        if work.is_8_bit:
            return [*batch, steps, local_shards(*scales), list(map(_moments.first_block, *scales))]
        return [*batch, steps]

    def _with_8_bits(self) -> set[Tensor]:
        groups = [group for group in self.param_groups if _state_bits(group) == 8]
        return {p for group in groups for p in group["params"] if _moments.suits_8_bits(p)}

    def _kind(self) -> type:
        return torch.optim.AdamW

    def _create_state(self) -> None:
        narrow = self._with_8_bits()
        for parameter in self._all_parameters():
            if parameter.requires_grad:  # a weight that was cast must not change before its step
                fit = _adamw_state.fit if is_16_bit(parameter) else _adamw_state.fit_moments
                fit(self.state[parameter], parameter, parameter in narrow)
        # Until the save or the load: a flattened checkpoint must have every key of a group.
        _drop_default_bits(self.param_groups)

    def _plain_state_dict(self) -> dict[str, Any]:
        _fill_in_bits(self.param_groups)
        with _torch_internals.without_hooks(self, "state_dict_pre", "state_dict_post"):
            plain = Optimizer.state_dict(self)
        _drop_default_bits(plain["param_groups"])
        return plain

    def _load(self, saved: _checkpoint.Saved, own: set[int]) -> None:
        """Torch's own loading would round the moments to the parameters' dtype."""
        groups, parameters = saved.plain["param_groups"], self._all_parameters()
        for group in groups:
            _check_settings(group)
        narrow = self._with_8_bits()
        self.state.clear()
        for position, given in saved.states.items():
            parameter = parameters[position]
            _adamw_state.fit_moments(state := dict(given), parameter, parameter in narrow)
            self.state[parameter] = {
                name: _tensors.owned(value, given.get(name), own) for name, value in state.items()
            }
        rates = [id(group["lr"]) for group in self.param_groups]
        for group, loaded in zip(self.param_groups, groups, strict=True):
            rate = group["lr"]
            names = [name for name in loaded if name not in ("params", *_checkpoint.TORCHS_OPTIONS)]
            group.update(copy.deepcopy({name: loaded[name] for name in names}))
            if isinstance(rate, Tensor):  # it stays the same one, which a graph may have captured
                kept = rate if rates.count(id(rate)) == 1 else rate.clone()
                group["lr"] = kept.fill_(float(group["lr"]))

    def __getstate__(self) -> dict[str, Any]:
        _dcp.write_back()
        return super().__getstate__() | self._settings() | {"_is_built": True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.state = _dcp.State(self._create_state, self.state)
        self._register(self.param_groups)


def _check_settings(group: Mapping[str, Any]) -> None:
    if isinstance(group["lr"], Tensor) and group["lr"].numel() != 1:
        raise ValueError(f"lr has shape {tuple(group['lr'].shape)}: expected one element")
    for name in ("lr", "eps", "weight_decay"):
        if not 0 <= float(group[name]) < torch.inf:
            raise ValueError(f"{name} is {group[name]}: expected zero or more")
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"betas is {group['betas']}: expected two numbers from 0 to below 1")
    _state_bits(group)
    unsupported = [name for name in _UNSUPPORTED if group.get(name)]
    if group["weight_decay"] and not group.get("decoupled_weight_decay", True):
        unsupported.append("Adam's coupled weight_decay")
    if unsupported:
        raise ValueError(
            f"a group has {unsupported[0]}, which fused_wgrad.AdamW does not do. Use MasterWeights "
            "round torch's optimizer."
        )


def _settings_of(group: dict[str, Any]) -> _adamw.Settings:
    beta1, beta2 = group["betas"]
    numbers = map(float, (beta1, beta2, group["eps"], group["weight_decay"]))
    return _adamw.Settings(group["lr"], *numbers)


def _state_bits(group: Mapping[str, Any]) -> int:
    if (bits := group.get(STATE_BITS, 32)) not in (8, 32):
        raise ValueError(f"state_bits is {bits!r}: expected 8 or 32")
    return bits


def _fill_in_bits(groups: list[dict[str, Any]]) -> None:
    for group in groups:
        group.setdefault(STATE_BITS, 32)


def _drop_default_bits(groups: list[dict[str, Any]]) -> None:
    """Earlier formats' groups lack the key."""
    for group in groups:
        if group.get(STATE_BITS) == 32:
            del group[STATE_BITS]


def _work_of(group: dict[str, Any]) -> list[_Work]:
    by_form = {False: group["params"]}
    if _state_bits(group) == 8:
        by_form = {False: [], True: []}
        for parameter in group["params"]:
            by_form[_moments.suits_8_bits(parameter)].append(parameter)
    return [_Work(group, form, *_with_gradients(some)) for form, some in by_form.items()]


def _with_gradients(parameters: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Those that have a gradient, and their gradients."""
    found = list(map(_gradients.whole_gradient, parameters))
    gradients = [gradient for gradient in found if gradient is not None]
    if len(gradients) < len(found):
        parameters = [p for p, g in zip(parameters, found, strict=True) if g is not None]
    if any(map(operator.is_not, local_shards(parameters), parameters)):
        gradients = list(map(_tensors.placed_like, gradients, parameters))
    return parameters, gradients


def _check_gradient(gradient: Tensor, parameter: Tensor) -> None:
    if gradient.is_sparse:
        raise RuntimeError(
            f"a parameter of shape {tuple(parameter.shape)} has a sparse gradient, which AdamW "
            "cannot take. Use MasterWeights round torch.optim.SparseAdam for it."
        )
    if gradient.shape != parameter.shape:
        raise ValueError(
            f"main_grad has shape {tuple(gradient.shape)}: expected its parameter's, "
            f"{tuple(parameter.shape)}"
        )
