"""AdamW that clips and updates in one pass, at fp32 precision whatever the weights' dtype."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from .. import _torch_internals
from .._grads import _gradients, _wide
from .._kernels import _adamw, _masters
from .._norms import _sharding
from . import _checkpoint, _tensors
from ._base import Base, Closure, State, evaluate
from ._tensors import MASTER, REMAINDER, local

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_MOMENTS = ("exp_avg", "exp_avg_sq")
_REST_NAMES = {torch.bfloat16: REMAINDER, torch.float16: MASTER}
_UNSUPPORTED = ("amsgrad", "maximize", "differentiable")
_NOT_LOADED = ("params", "foreach", "fused", "capturable", "decoupled_weight_decay", *_UNSUPPORTED)


class AdamW(Base):
    """`torch.optim.AdamW` with fp32 gradients, moments and master weights.

    It gives its 16-bit parameters an fp32 `.grad`. A step reads the gradients and changes none of
    them, and never waits for the GPU.

    Args:
        max_norm: clip the gradients to this L2 norm. `math.inf` only measures it.
        loss_scale: a number or `"dynamic"`. Call `scale(loss).backward()`; a step whose gradients
            overflowed is skipped.
        shard_group: its ranks hold different parts of the model, as pipeline stages do. They clip
            by the whole model's norm, and skip together. DTensors need none.

    Attributes:
        grad_norm: the last step's norm, unscaled but not clipped. It is measured only with
            `max_norm` or `loss_scale`, and is None otherwise.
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
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        _check_settings(defaults)
        self._configure(max_norm, loss_scale, shard_group)
        self._is_built = False  # until then, add_param_group leaves the checks to us
        super().__init__(params, defaults)
        self._is_built = True
        self._check_parameters()
        self.state = State(self, {})
        self._take_on()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self._is_built:
            try:
                self._check_parameters()
            except Exception:
                self.param_groups.pop()
                raise
            self._take_on()

    def _check_parameters(self) -> None:
        for group in self.param_groups:
            _check_settings(group)
        trainable = [parameter for parameter in self._all_parameters() if parameter.requires_grad]
        for parameter in trainable:
            _check_dtype(parameter)
        if len(set(trainable)) < len(trainable):
            raise ValueError("params lists a parameter twice: expected each once")
        _tensors.check_apart(trainable)
        _sharding.check_shard_group(trainable, self._shard_group)

    @_torch_internals.never_compiled
    @torch.no_grad()
    def step(self, closure: Closure | None = None) -> Any:
        loss = evaluate(closure)
        parameters = self._all_parameters()
        _wide.widen(parameters)
        count = len(self.state)
        work = [(self._rows(group["params"]), _settings_of(group)) for group in self.param_groups]
        if len(self.state) != count:  # a layer may have been frozen when we looked
            self._check_stepped_apart(count)
        scaling = self._measure(parameters, any(rows for rows, _ in work))
        for rows, settings in work:
            _adamw.adamw(rows, settings, scaling)
        self._update_scale(scaling)
        return loss

    def _check_stepped_apart(self, known: int) -> None:
        """All but the first `known` in `state` are new. A failure forgets them, so it recurs."""
        try:
            _tensors.check_apart(p for p in self._all_parameters() if p in self.state)
        except ValueError:
            for parameter in list(self.state)[known:]:
                del self.state[parameter]
            raise

    def _rows(self, parameters: list[Tensor]) -> list[_adamw.Row]:
        """Of those that have a gradient."""
        rows = []
        for parameter, gradient in zip(
            parameters, map(_gradients.whole_gradient, parameters), strict=True
        ):
            if gradient is None:
                continue
            if gradient.is_sparse:
                raise RuntimeError(
                    f"a parameter of shape {tuple(parameter.shape)} has a sparse gradient, which "
                    "AdamW cannot take. Use MasterWeights round torch.optim.SparseAdam for it."
                )
            state, weight = self.state[parameter], local(parameter)
            rest_name = _REST_NAMES.get(weight.dtype)
            if not _fits(state, weight, rest_name):
                _fit(state, parameter)
            row = _adamw.Row(
                weight,
                gradient,
                state["exp_avg"],
                state["exp_avg_sq"],
                weight if rest_name is None else state[rest_name],
                state["step"],
            )
            if weight is not parameter:
                row = row._replace(gradient=_tensors.placed_like(gradient, parameter))
                row = _adamw.Row(*map(local, row))
            elif gradient.shape != weight.shape:
                raise ValueError(
                    f"main_grad has shape {tuple(gradient.shape)}: expected its parameter's, "
                    f"{tuple(weight.shape)}"
                )
            rows.append(row)
        return rows

    def _kind(self) -> type:
        return torch.optim.AdamW

    def _create_state(self) -> None:
        for parameter in self._all_parameters():
            if parameter.requires_grad:
                _fit(self.state[parameter], parameter)

    def _plain_state_dict(self) -> dict[str, Any]:
        with _torch_internals.without_hooks(self, "state_dict_pre", "state_dict_post"):
            return Optimizer.state_dict(self)

    def _load(self, saved: _checkpoint.Saved) -> None:
        """Torch's own loading would round the moments to the parameters' dtype."""
        groups = saved.plain["param_groups"]
        for group in groups:
            _check_settings(group)
        live = {id(value) for state in self.state.values() for value in state.values()}
        self.state.clear()
        for position, parameter in enumerate(self._all_parameters()):
            given = dict(saved.states.get(position, {}))
            if (master := saved.masters.get(position)) is not None:
                given[MASTER if master.is_floating_point() else REMAINDER] = master
            if given:
                _fit(state := dict(given), parameter)
                self.state[parameter] = _tensors.owned(state, given, live)
        rates = [id(group["lr"]) for group in self.param_groups]
        for group, loaded in zip(self.param_groups, groups, strict=True):
            rate = group["lr"]
            group.update(copy.deepcopy({k: v for k, v in loaded.items() if k not in _NOT_LOADED}))
            if isinstance(rate, Tensor):  # it stays the same one, which a graph may have captured
                own = rate if rates.count(id(rate)) == 1 else rate.clone()
                group["lr"] = own.fill_(float(group["lr"]))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | self._settings() | {"_is_built": True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.state = State(self, self.state)
        self._take_on()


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


def _fits(state: dict[str, Any], weight: Tensor, rest_name: str | None) -> bool:
    """A quick look at whether the weight has been moved, cast or laid out anew."""
    if "exp_avg" not in state or len(state) != (3 if rest_name is None else 4):
        return False
    average = local(state["exp_avg"])
    return (
        (rest_name is None or rest_name in state)
        and average.stride() == weight.stride()
        and average.shape == weight.shape
        and average.device == state["step"].device == weight.device
        and (average.dtype is torch.float64) == (weight.dtype is torch.float64)
    )


def _fit(state: dict[str, Any], parameter: Tensor) -> None:
    """Gives `state` all its entries, each with the dtype, device and layout that a step needs."""
    _check_dtype(parameter)
    if "exp_avg" not in state:
        _tensors.refuse_capture(parameter)
    _tensors.check_shapes(state, (*_MOMENTS, MASTER, REMAINDER), parameter)

    def fitted(tensor: Tensor | None, dtype: torch.dtype) -> Tensor:
        if tensor is None:
            return torch.zeros_like(parameter, dtype=dtype)
        return _tensors.laid_out_like(tensor, parameter, dtype)

    device = local(parameter).device
    if not torch.is_tensor(step := state.get("step", 0)):
        step = torch.full((), step, dtype=torch.float32, device=device)
    fit = {"step": step.to(device, torch.float32)}
    for name in _MOMENTS:
        fit[name] = fitted(state.get(name), torch.promote_types(parameter.dtype, torch.float32))
    master = state.get(MASTER)
    if parameter.dtype is torch.float16:
        fit[MASTER] = fitted(parameter if master is None else master, torch.float32)
    elif parameter.dtype is torch.bfloat16:
        fit[REMAINDER] = fitted(state.get(REMAINDER), torch.int16)
        if master is not None:
            remainder = _masters.remainder_of(local(fitted(master, torch.float32)))
            local(fit[REMAINDER]).copy_(remainder)
    state.pop(MASTER, None)
    state.pop(REMAINDER, None)
    state.update(fit)
