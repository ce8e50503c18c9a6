"""An optimizer for 16-bit weights: fp32 master weights, stepped on `main_grad`."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from .._grads import _clip, _gradients, _writes
from .._grads._data_parallel import Averager
from .._kernels import _checks, _norm
from . import _masters
from ._loss_scale import LossScale
from ._masters import Master

FORMAT_VERSION = 1  # of the state_dict. Every earlier version must keep loading.

_STATE_DICT_HOOKS = [
    f"_optimizer_{event}_{when}_hooks"
    for event in ("state_dict", "load_state_dict")
    for when in ("pre", "post")
]


def _shared(name: str) -> Any:
    """The inner optimizer's attribute, which loading a state_dict replaces."""
    return property(
        lambda self: getattr(self._inner, name),
        lambda self, value: setattr(self._inner, name, value),
    )


class MixedPrecisionOptimizer(Optimizer):
    """Runs `optimizer` on fp32 copies of its parameters, with gradients accumulated in fp32.

    It attaches a `main_grad` to each parameter, and takes `optimizer` over: from here on, step and
    zero this one. A parameter that got no gradient is not stepped.

    Args:
        max_norm: clip the gradients to this L2 norm before each step.
        loss_scale: a number or `"dynamic"`. Call `scale(loss).backward()`; a step whose gradients
            overflowed is skipped.
        data_parallel_group: average the gradients over its ranks, which must start from the same
            weights. This takes the place of DistributedDataParallel.

    Attributes:
        grad_norm: the last step's norm, averaged and unscaled but not clipped. It is measured only
            with `max_norm` (which may be infinite) or `loss_scale`, and is None otherwise.
    """

    param_groups = _shared("param_groups")
    state = _shared("state")
    defaults = _shared("defaults")

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        max_norm: float | None = None,
        loss_scale: float | str | None = None,
        data_parallel_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"optimizer is a {type(optimizer).__name__}: expected a torch optimizer"
            )
        if isinstance(optimizer, MixedPrecisionOptimizer) or hasattr(optimizer, "_step_guard"):
            raise ValueError("optimizer is already in a MixedPrecisionOptimizer")
        self._reevaluates = isinstance(optimizer, torch.optim.LBFGS)
        if self._reevaluates and (loss_scale is not None or data_parallel_group is not None):
            raise ValueError("LBFGS works with neither loss_scale nor data_parallel_group")
        given = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if len(_gradients.unique(given)) < len(given):
            raise ValueError("optimizer lists a parameter twice: expected each once")
        self._max_norm = None if max_norm is None else _checks.check_max_norm(max_norm)
        self._scale = None
        if loss_scale is not None:
            self._scale = LossScale(loss_scale, given[0].device if given else torch.device("cpu"))
        self._averager = None
        if data_parallel_group is not None and data_parallel_group.size() > 1:
            self._averager = Averager(data_parallel_group)
        self.grad_norm: Tensor | None = None
        self._inner = optimizer
        self._masters: list[Master] = []
        self._trained: dict[int, Master] = {}  # those given a main_grad, by their index
        self._adopt(optimizer.param_groups)

        super().__setstate__({})  # all of Optimizer.__init__ but the groups and the state
        vars(self).update({name: getattr(optimizer, name) for name in _STATE_DICT_HOOKS})
        self._step_guard = guard = _StepGuard()
        optimizer.register_step_pre_hook(guard)
        vars(optimizer).update(
            _step_guard=guard, zero_grad=functools.partial(_zero_grad, self._masters)
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._inner.add_param_group(dict(param_group))
        try:
            taken = {id(master.parameter) for master in self._masters}
            if any(id(parameter) in taken for parameter in self.param_groups[-1]["params"]):
                raise ValueError("some parameters appear in more than one parameter group")
            self._adopt(self.param_groups[-1:])
        except Exception:
            self.param_groups.pop()
            raise

    def _adopt(self, groups: list[dict[str, Any]]) -> None:
        _attach([p for group in groups for p in group["params"] if p.requires_grad])
        for group in groups:
            for index, parameter in enumerate(group["params"]):
                self._masters.append(Master(parameter))
                group["params"][index] = self._masters[-1].value
                if parameter in self.state:
                    self.state[self._masters[-1].value] = self.state.pop(parameter)
        self._enlist()

    def _enlist(self) -> None:
        """Takes on the trainable parameters that are new, or newly unfrozen."""
        new = {
            index: master
            for index, master in enumerate(self._masters)
            if index not in self._trained and master.parameter.requires_grad
        }
        _attach([master.parameter for master in new.values()])
        for master in new.values():
            master.widen()
            state = self.state.get(master.value, {})
            for name, value in state.items():
                if torch.is_tensor(value) and value.dtype is master.parameter.dtype:
                    state[name] = value.to(master.value.dtype)
            _gradients.watch(master.parameter).averager = None  # an earlier optimizer's
            if self._averager is not None:
                self._averager.add(master.parameter)
        self._trained.update(new)

    @property
    def loss_scale(self) -> Tensor | None:
        """The present scale, 0-d and on the device, or None without one."""
        return None if self._scale is None else self._scale.value

    def scale(self, loss: Tensor) -> Tensor:
        """`loss` times the loss scale, to call `backward` on."""
        if self._scale is None:
            return loss
        wide = loss.to(torch.promote_types(loss.dtype, torch.float32))
        return wide * self._scale.value.to(loss.device)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        for master in self._masters:
            master.check()
        self._enlist()
        trained = list(self._trained.values())
        for master in trained:
            master.refresh()
        try:
            if self._reevaluates and closure is not None:
                loss = self._step_inner(functools.partial(self._reevaluate, closure, trained))
            else:
                with torch.enable_grad():
                    loss = None if closure is None else closure()
                self._hand_over_gradients(trained)
                self._step_unless_overflowed()
        finally:
            for master in trained:
                master.value.grad = None
        _masters.publish(trained)
        return loss

    @torch.no_grad()
    def _reevaluate(self, closure: Callable[[], Any], trained: list[Master]) -> Any:
        _masters.publish(trained)
        with torch.enable_grad():
            loss = closure()
        self._hand_over_gradients(trained)
        return loss

    def _hand_over_gradients(self, trained: list[Master]) -> None:
        """Averages, unscales and clips them, and makes them the masters' `.grad`."""
        if not trained:
            return
        parameters = [master.parameter for master in trained]
        if self._averager is not None:
            self._averager.average()  # even if a norm had it done: not every write is seen
        gradients: list[Any] = list(map(_gradients.whole_gradient, parameters))
        received = self._which_received(parameters, gradients)
        if self._scale is not None:
            self._scale.unscale(gradients)
        if self._max_norm is not None or self._scale is not None:
            max_norm = math.inf if self._max_norm is None else self._max_norm
            self.grad_norm = _clip.clip_grad_norm_(parameters, max_norm)
        for master, gradient, has_one in zip(trained, gradients, received, strict=True):
            master.value.grad = gradient.to(master.value.dtype) if has_one else None
        if self._averager is not None:
            self._averager.is_current = False

    def _which_received(self, parameters: list[Tensor], gradients: list[Tensor]) -> list[bool]:
        """Autograd's writes are known. For the rest we look, which waits for the device."""
        watches = list(map(_gradients.watch, parameters))
        if _writes.is_captured(parameters[0]):
            for parameter, watch in zip(parameters, watches, strict=True):
                if parameter.requires_grad and not (watch.written or watch.replayed):
                    raise RuntimeError(
                        f"a parameter of shape {tuple(parameter.shape)} got no gradient, and a "
                        "captured step cannot decide whether to skip it. Freeze it."
                    )
            return [parameter.requires_grad for parameter in parameters]
        received = [watch.written for watch in watches]
        if self._averager is not None:
            received = self._averager.on_any_rank(received, parameters[0].device)
        if unsure := [index for index, known in enumerate(received) if not known]:
            largest = _norm.norm_of_each([gradients[index] for index in unsure], math.inf, None)
            for index, magnitude in zip(unsure, largest.tolist(), strict=True):
                received[index] = magnitude != 0
        return received

    def _step_unless_overflowed(self) -> None:
        if self._scale is None or self.grad_norm is None:
            self._step_inner()
            return
        overflowed = self.grad_norm.isfinite().logical_not().float()
        self._scale.update(overflowed)
        is_adam = type(self._inner) in (torch.optim.Adam, torch.optim.AdamW)
        if is_adam and all(group["fused"] for group in self.param_groups):
            # Its kernel skips on this flag, so the host need not wait for it.
            vars(self._inner)["found_inf"] = overflowed
            self._step_inner()
        elif _writes.is_captured(overflowed):
            raise RuntimeError("a captured step with a loss_scale needs Adam or AdamW, fused=True")
        elif not overflowed:
            self._step_inner()

    def _step_inner(self, *closure: Callable[[], Any]) -> Any:
        self._step_guard.is_open = True
        try:
            return self._inner.step(*closure)
        finally:
            self._step_guard.is_open = False

    def zero_grad(self, set_to_none: bool = True, *, lazy: bool = False) -> None:
        """Zeroes every `main_grad`; the buffers stay.

        Args:
            set_to_none: if False, parameters that had a gradient are stepped on the zeros.
            lazy: skip the zeroing, and have the next backward pass overwrite instead. Until then
                each `main_grad` holds old values, so your own code must not read or write it.
        """
        _zero_grad(self._masters, set_to_none, lazy)

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's, with `format_version`, `master_weights` and `loss_scale` added."""
        return {
            **self._inner.state_dict(),
            "format_version": FORMAT_VERSION,
            "master_weights": {i: m.current() for i, m in enumerate(self._masters) if m.is_copy},
            "loss_scale": None if self._scale is None else self._scale.state_dict(),
        }

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Leaves the model's weights alone: load those too, before or after."""
        inner_state = dict(state_dict)
        version = inner_state.pop("format_version", None)
        if version != FORMAT_VERSION:
            raise ValueError(
                f"the state_dict has format_version {version!r}: expected {FORMAT_VERSION}. One "
                "from a newer fused_wgrad needs that release; one from a plain torch optimizer is "
                "loaded into that optimizer, before it is wrapped."
            )
        saved, scale = inner_state.pop("master_weights"), inner_state.pop("loss_scale")
        sizes = [
            [len(group["params"]) for group in groups]
            for groups in (inner_state["param_groups"], self.param_groups)
        ]
        if sizes[0] != sizes[1]:
            raise ValueError(f"the state_dict has groups of sizes {sizes[0]}: expected {sizes[1]}")
        for index, value in saved.items():
            if value.shape != self._masters[index].value.shape:
                raise ValueError(
                    f"master_weights[{index}] has shape {tuple(value.shape)}: expected "
                    f"{tuple(self._masters[index].value.shape)}"
                )
        for index, value in saved.items():
            if self._masters[index].parameter.element_size() < 4:
                self._masters[index].load(value)
        self._inner.load_state_dict(inner_state)
        if self._scale is not None:
            self._scale.load_state_dict(scale)

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "a MixedPrecisionOptimizer cannot be copied or pickled, since a copy would not be tied "
            "to any model. Save its state_dict()."
        )


class _StepGuard:
    """Stepping the inner optimizer directly would find no gradients, and silently do nothing."""

    is_open = False

    def __call__(self, optimizer: Optimizer, *_: object) -> None:
        if not self.is_open:
            raise RuntimeError(
                f"this {type(optimizer).__name__} is wrapped: step the MixedPrecisionOptimizer"
            )


def _attach(parameters: list[Tensor]) -> None:
    """Keeps what `attach_main_grads` gave already, since the caller may hold that buffer."""
    by_device = defaultdict(list)
    for parameter in parameters:
        watch, main_grad = _gradients.find_watch(parameter), _gradients.main_grad_of(parameter)
        if not (watch and watch.folds and main_grad is not None) or (
            (main_grad.device, main_grad.stride()) != (parameter.device, parameter.stride())
        ):
            by_device[parameter.device].append(parameter)
    for alike in by_device.values():
        _gradients.attach_main_grads(alike)


def _zero_grad(masters: list[Master], set_to_none: bool = True, lazy: bool = False) -> None:
    parameters = [master.parameter for master in masters]
    for parameter in parameters:
        parameter.grad = None
    _gradients.clear(parameters, set_to_none, lazy)
