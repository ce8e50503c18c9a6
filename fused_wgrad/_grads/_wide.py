"""Gives 16-bit parameters an fp32 `.grad` through torch's own `grad_dtype`, and keeps it so."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch_internals as internals

_HALF = (torch.bfloat16, torch.float16)
_GRAD_DTYPES = dict.fromkeys((*_HALF, torch.float32), torch.float32)

# A parameter whose `grad_dtype` we have set has this attribute. Its value is compared by identity,
# since a pickle keeps the attribute and loses `grad_dtype`.
_MARK = "_fused_wgrad_grad_dtype"
_REQUESTED = ["float32"]

_REGISTER_HOOK = "register_load_state_dict_post_hook"
_OVERRIDES = {  # a module's methods, and the tracker's that stand in for them
    internals.MODULE_APPLY: "__call__",
    internals.MODULE_LOAD: "load",
    internals.MODULE_REPLICATE: "replicate",
    "register_parameter": "register_parameter",
    "__getstate__": "module_state",
}

on_request: list[Callable[[], None]] = []  # whenever fp32 gradients are asked for
on_change: list[Callable[[], None]] = []  # when parameters may be new, or have a new `grad_dtype`
_trackers: weakref.WeakSet["ParameterTracker"] = weakref.WeakSet()


def widen(parameters: Iterable[Tensor]) -> None:
    """Asks for fp32 gradients, now or once a parameter is 16-bit. Calling it again is cheap.

    A gradient that one has already is carried over. In a converted model the request passes to
    whatever takes the parameter's place, but not to a copy of the model.
    """
    if sum(map(widen_one, parameters)):
        _notify([tracker.note_requests for tracker in _trackers] + on_change)
    _notify(on_request)


def _notify(listeners: list[Callable[[], None]]) -> None:
    for listener in listeners:
        listener()


def widen_one(parameter: Tensor) -> bool:
    """Tells nobody. Returns whether anything had to change."""
    dtype, mark = parameter.dtype, vars(parameter).get(_MARK)
    wanted = _GRAD_DTYPES.get(dtype, dtype)
    if mark is _REQUESTED:
        grad = parameter.grad  # which a cast of an unconverted module rounds
        if parameter.grad_dtype is wanted and (grad is None or grad.dtype is wanted):
            return False
    elif not (parameter.is_leaf and dtype.is_floating_point):
        return False
    elif mark is None and dtype not in _HALF and parameter.grad_dtype is not dtype:
        return False  # the user's own choice
    _set_grad_dtype(parameter, wanted)
    vars(parameter)[_MARK] = _REQUESTED
    internals.fake_without_grad(_is_requested)
    return True


def is_widened(parameter: Tensor) -> bool:
    return parameter.dtype in _HALF and parameter.grad_dtype is torch.float32


def _is_requested(tensor: Tensor | None) -> bool:
    return getattr(tensor, _MARK, None) is _REQUESTED


def _set_grad_dtype(parameter: Tensor, dtype: torch.dtype) -> None:
    grad, parameter.grad = parameter.grad, None
    parameter.grad_dtype = dtype
    parameter.grad = None if grad is None else grad.to(dtype)


def track(root: nn.Module, widens_all: bool) -> None:
    """Makes requests for fp32 gradients last. `widens_all` makes one for every parameter."""
    for tracker in filter(None, map(track_one, root.modules())):
        tracker.widens_all |= widens_all
    if widens_all:
        widen(root.parameters())
    _notify(on_change)


def track_one(module: nn.Module) -> "ParameterTracker | None":
    """Not a scripted or traced module, which has a `__reduce__` that could not copy the tracker."""
    parameters = internals.own_parameters(module)
    if type(module).__reduce__ is not object.__reduce__ or not parameters:
        return None
    return tracker_of(module) or ParameterTracker(module, parameters, widens_all=False)


def tracker_of(module: nn.Module) -> "ParameterTracker | None":
    tracker = getattr(vars(module).get(_REGISTER_HOOK), "__self__", None)
    return tracker if isinstance(tracker, ParameterTracker) and tracker.module() is module else None


def release(root: nn.Module) -> None:
    """Withdraws the requests, except for parameters with a `main_grad`.

    Torch cannot unset a `grad_dtype`, so the overrides stay, to make it follow later casts.
    """
    for tracker in filter(None, map(track_one, root.modules())):
        tracker.widens_all, tracker.requested, tracker.released = False, set(), tracker.requested
        del vars(tracker.module())[_REGISTER_HOOK]
    for parameter in root.parameters():
        if not hasattr(parameter, "main_grad") and vars(parameter).pop(_MARK, None) is _REQUESTED:
            _set_grad_dtype(parameter, parameter.dtype)
    _notify(on_change)


class ParameterTracker:
    """Sets `grad_dtype` again whenever one module's parameters are cast, moved or replaced.

    Torch has no hooks for that, so this overrides methods on the instance: at first only one, with
    which it is copied and pickled, and after a request the rest. Nothing runs in forward.
    """

    def __init__(self, module: nn.Module, parameters: Any, widens_all: bool = True) -> None:
        self.module: Any = weakref.ref(module)  # a cycle would keep a deleted model's memory
        self._parameters, self.widens_all = parameters, widens_all
        self.requested: set[str] = set()  # names, since sharding leaves nothing of a parameter
        self.released: set[str] = set()
        vars(module)[_REGISTER_HOOK] = self.register_load_state_dict_post_hook
        _trackers.add(self)
        self._refresh()

    def __reduce__(self) -> tuple[Any, ...]:
        module = nn.Module() if self.module() is None else self.module()
        return ParameterTracker, (module, self._parameters, self.widens_all)

    def note_requests(self) -> None:
        names = {name for name, parameter in self._parameters.items() if _is_requested(parameter)}
        if names - self.requested and (module := self.module()) is not None:
            self.requested |= names
            vars(module).update({name: getattr(self, own) for name, own in _OVERRIDES.items()})

    def _refresh(self) -> None:
        for name, parameter in self._parameters.items():
            if parameter is not None and (self.widens_all or name in self.requested):
                widen_one(parameter)
        self.note_requests()
        _notify(on_request + on_change if self.requested else on_change)

    def _call_original(self, name: str, *args: Any, refreshes: bool = True, **kwargs: Any) -> Any:
        if (module := self.module()) is None:
            raise RuntimeError("this is a shallow copy of a module that is gone: convert it again")
        try:
            return getattr(type(module), name)(module, *args, **kwargs)
        finally:
            if refreshes:
                self._refresh()

    def register_load_state_dict_post_hook(self, hook: Any) -> Any:
        """The one call by which `fully_shard` shows that it has taken a parameter."""
        return self._call_original(_REGISTER_HOOK, hook)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Assignment comes here. FSDP2's 16-bit cast of an fp32 shard is not what was asked for."""
        dtypes = {getattr(p, "dtype", None) for p in (param, self._parameters.get(name))}
        refreshes = self.widens_all or len(dtypes) == 1
        self._call_original("register_parameter", name, param, refreshes=refreshes)

    def load(self, *args: Any, **kwargs: Any) -> None:
        self._call_original(internals.MODULE_LOAD, *args, **kwargs)

    def module_state(self) -> Any:
        """Without the overrides, which in a shallow copy would act on the original."""
        return _without_overrides(self._call_original("__getstate__", refreshes=False))

    def replicate(self) -> nn.Module:
        replica = self._call_original(internals.MODULE_REPLICATE, refreshes=False)
        replica.__dict__ = _without_overrides(vars(replica))
        return replica

    def __call__(self, change: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> nn.Module:
        """Every cast and move. Torch would round each gradient to its parameter's dtype."""
        saved: dict[str, tuple[bool, Tensor | None]] = {}

        def change_without_grad(tensor: Tensor) -> Tensor:
            for name, parameter in self._parameters.items():
                if parameter is tensor and (_is_requested(tensor) or name in self.released):
                    saved[name], tensor.grad = (_is_requested(tensor), tensor.grad), None
            return change(tensor)

        try:
            return self._call_original(internals.MODULE_APPLY, change_without_grad, *args, **kwargs)
        finally:
            for name, (was_requested, grad) in saved.items():
                parameter = self._parameters[name]
                if not was_requested:
                    _set_grad_dtype(parameter, parameter.dtype)
                if grad is not None and not grad.is_meta:
                    parameter.grad = grad.to(parameter.device, parameter.grad_dtype)


def _without_overrides(state: Any) -> Any:
    return {k: state[k] for k in state if k not in _OVERRIDES} if isinstance(state, dict) else state
