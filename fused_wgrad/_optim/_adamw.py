"""AdamW that clips and updates in one pass, at fp32 precision whatever the weights' dtype."""

import copy
import operator
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from .. import _torch_internals
from .._grads import _gradients, _wide
from .._kernels import _adamw
from .._torch_internals import local_shards
from . import _checkpoint, _dcp, _tensors
from ._base import Base, Closure, evaluate
from ._tensors import MASTER, MASTER_NAMES, REMAINDER, local

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_MOMENTS = ("exp_avg", "exp_avg_sq")
# How each 16-bit dtype's master is stored.
_MASTERS = {torch.bfloat16: (REMAINDER, torch.int16), torch.float16: (MASTER, torch.float32)}
_UNSUPPORTED = ("amsgrad", "maximize", "differentiable")


class AdamW(Base):
    """`torch.optim.AdamW` with fp32 gradients, moments and master weights.

    It gives its 16-bit parameters an fp32 `.grad`. A step reads the gradients and changes none of
    them, and never waits for the GPU.

    Args:
        max_norm: clip the gradients to this L2 norm. `math.inf` only measures it.
        loss_scale: a number or `"dynamic"`. Call `scale(loss).backward()`.
        shard_group: its ranks hold different parts of the model, as pipeline stages do. They clip
            by the whole model's norm, and skip together. DTensors need none.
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
        fused: bool | None = None,
        foreach: bool | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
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

    def _check_groups(self, groups: list[dict[str, Any]], parameters: list[Tensor]) -> None:
        for group in groups:
            _check_settings(group)
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        super()._check_groups(groups, trainable)
        for parameter in trainable:
            _check_dtype(parameter)
        _tensors.check_apart(trainable)

    @_torch_internals.never_compiled
    @torch.no_grad()
    def step(self, closure: Closure | None = None) -> Any:
        loss = evaluate(closure)
        _dcp.write_back()
        parameters = self._all_parameters()
        _wide.widen(parameters)
        batches = self._batches()
        scaling = self._measure(parameters, any(weights for weights, *_ in batches))
        for batch, group in zip(batches, self.param_groups, strict=True):
            _adamw.adamw(batch, _settings_of(group), scaling)
        if self._scale is not None:
            self._scale.update(scaling)
        return loss

    def _batches(self) -> list[_adamw.Batch]:
        """One for each group. Python checks tensors only where the kernel's binding refuses them.

        Nothing is kept from step to step, so there is nothing to go stale.
        """
        work = [_with_gradients(group["params"]) for group in self.param_groups]
        batches = [self._batch(*pair) for pair in work]
        unfit = [index for index, batch in enumerate(batches) if not _adamw.kernel_takes(batch)]
        new = [p for i in unfit for p in work[i][0] if "exp_avg" not in self.state.get(p, ())]
        if new:  # a layer may have been frozen when we looked
            old = [p for p in self._all_parameters() if "exp_avg" in self.state.get(p, ())]
            _tensors.check_apart(old + new)
        for index in unfit:
            for parameter, gradient in zip(*work[index], strict=True):
                _check_gradient(gradient, parameter)
                if not _fits(state := self.state[parameter], local(parameter)):
                    _fit(state, parameter)
            batches[index] = self._batch(*work[index])
        return batches

    def _batch(self, parameters: list[Tensor], gradients: list[Tensor]) -> _adamw.Batch:
        """It has None for what is missing."""
        states = [self.state.get(parameter, {}) for parameter in parameters]
        rests = [
            state[MASTER] if MASTER in state else state.get(REMAINDER, parameter)
            for state, parameter in zip(states, parameters, strict=True)
        ]
        averages, squares, steps = ([s.get(name) for s in states] for name in (*_MOMENTS, "step"))
        lists = parameters, gradients, averages, squares, rests
        return [*map(local_shards, lists), steps]

    def _kind(self) -> type:
        return torch.optim.AdamW

    def _create_state(self) -> None:
        for parameter in self._all_parameters():
            if parameter.requires_grad:  # a weight that was cast must not change before its step
                fit = _fit if parameter.dtype in _MASTERS else _fit_moments
                fit(self.state[parameter], parameter)

    def _plain_state_dict(self) -> dict[str, Any]:
        with _torch_internals.without_hooks(self, "state_dict_pre", "state_dict_post"):
            return Optimizer.state_dict(self)

    def _load(self, saved: _checkpoint.Saved, own: set[int]) -> None:
        """Torch's own loading would round the moments to the parameters' dtype."""
        groups, parameters = saved.plain["param_groups"], self._all_parameters()
        for group in groups:
            _check_settings(group)
        self.state.clear()
        for position, given in saved.states.items():
            _fit_moments(state := dict(given), parameters[position])
            self.state[parameters[position]] = {
                name: _tensors.owned(value, given[name], own) for name, value in state.items()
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


def _check_dtype(parameter: Tensor) -> None:
    if parameter.dtype not in _DTYPES:
        raise TypeError(
            f"a parameter of shape {tuple(parameter.shape)} has dtype {parameter.dtype}: expected "
            "float32, bfloat16, float16 or float64"
        )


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


def _fits(state: dict[str, Any], weight: Tensor) -> bool:
    """Whether `_fit` would change nothing. Others may have moved, cast or replaced any tensor."""
    wide = torch.float64 if weight.dtype is torch.float64 else torch.float32
    dtypes = dict.fromkeys(_MOMENTS, wide)
    dtypes.update([_MASTERS[weight.dtype]] if weight.dtype in _MASTERS else [])
    if state.keys() != {"step", *dtypes} or not torch.is_tensor(step := state["step"]):
        return False
    layout = weight.device, weight.shape, weight.stride()
    return (step.device, step.dtype) == (weight.device, torch.float32) and all(
        (here := local(state[name])).dtype is dtype
        and (here.device, here.shape, here.stride()) == layout
        for name, dtype in dtypes.items()
    )


def _fit(state: dict[str, Any], parameter: Tensor) -> None:
    """Gives `state` all its entries, each with the dtype, device and layout that a step needs."""
    _fit_moments(state, parameter)
    if parameter.dtype not in _MASTERS:
        _tensors.merge_master(parameter, state)
        return
    name, dtype = _MASTERS[parameter.dtype]
    if [stored for stored in MASTER_NAMES if stored in state] == [name]:
        master = state[name]
    else:
        _tensors.refuse_capture(parameter)
        if name == REMAINDER and MASTER not in state:
            master = torch.zeros_like(parameter, dtype=dtype)
        else:
            master = _tensors.converted_master(parameter, state, name)
    _tensors.store_master(state, _tensors.laid_out_like(master, parameter, dtype))


def _fit_moments(state: dict[str, Any], parameter: Tensor) -> None:
    _check_dtype(parameter)
    _tensors.check_shapes(state, (*_MOMENTS, *MASTER_NAMES), parameter)
    dtype, device = torch.promote_types(parameter.dtype, torch.float32), local(parameter).device
    if "exp_avg" not in state:
        _tensors.refuse_capture(parameter)
        zeros = {name: torch.zeros_like(parameter, dtype=dtype) for name in _MOMENTS}
        state.update({"step": 0} | zeros)
    if not torch.is_tensor(step := state["step"]):
        step = torch.full((), step, dtype=torch.float32, device=device)
    state["step"] = step.to(device, torch.float32)
    for name in _MOMENTS:
        state[name] = _tensors.laid_out_like(state[name], parameter, dtype)
