"""Gives 16-bit parameters an fp32 `.grad`, through torch's own `grad_dtype`."""

import contextlib
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch_internals as internals

_NARROW = (torch.bfloat16, torch.float16)
_MARK = "_fused_wgrad_wide"  # Dynamo can guard on an attribute, and cannot even read `grad_dtype`


_listeners: list[Callable[[], None]] = []


def on_widening(listener: Callable[[], None]) -> Callable[[], None]:
    """For DDP and FSDP2, which must be told to take fp32 gradients."""
    _listeners.append(listener)
    return listener


def widen(parameters: Iterable[Tensor]) -> None:
    """For the 16-bit ones, frozen or not. A gradient that one has already is carried over.

    It lasts until the parameter is replaced by another. Calling it again is cheap, and mends a
    `.grad` that `Module.to` has cast since.
    """
    for parameter in parameters:
        widen_one(parameter)
    for listener in _listeners:
        listener()


def widen_one(parameter: Tensor) -> None:
    """With no listener told."""
    if parameter.dtype in _NARROW and parameter.is_leaf:
        _set_grad_dtype(parameter, torch.float32)


def is_widened(parameter: Tensor) -> bool:
    return parameter.dtype in _NARROW and parameter.grad_dtype is torch.float32


def allow_any_dtype(parameter: Tensor) -> None:
    """So that autograd does not round an fp32 gradient on its way to a `main_grad`."""
    if parameter.grad_dtype in _NARROW:
        parameter.grad_dtype = None
        vars(parameter)[_MARK] = True


def may_be_wide(parameter: Tensor) -> bool:
    """Whether a 16-bit parameter takes fp32 gradients. For code that `torch.compile` traces."""
    return hasattr(parameter, _MARK) or _is_wide(parameter)


@internals.asked_once_by_dynamo
def _is_wide(parameter: Tensor) -> bool:
    return parameter.grad_dtype is not parameter.dtype


def keep_wide(root: nn.Module) -> None:
    """`widen`, for the parameters the modules have now, or get by a cast, a copy or a load."""
    for module in root.modules():
        if internals.own_parameters(module):
            if not is_kept_wide(module):
                module.register_load_state_dict_post_hook(_after_load)
            keeper = _Keeper(module, internals.own_parameters(module))
            vars(module)[internals.MODULE_APPLY] = keeper
            vars(module).update({name: getattr(keeper, name) for name in _OVERHEARD})


def is_kept_wide(module: nn.Module) -> bool:
    """Whether `grad_dtype=torch.float32` was asked for this module's own parameters."""
    return isinstance(vars(module).get(internals.MODULE_APPLY), _Keeper)


def release(root: nn.Module) -> None:
    """Undoes `keep_wide`."""
    for module in filter(is_kept_wide, root.modules()):
        for name in (internals.MODULE_APPLY, *_OVERHEARD):
            del vars(module)[name]
        hooks = internals.load_hooks(module)
        for key in [key for key, hook in hooks.items() if hook is _after_load]:
            del hooks[key]
        for parameter in module.parameters(recurse=False):
            if parameter.is_floating_point() and parameter.is_leaf:
                _reset_grad_dtype(parameter)


_OVERHEARD = ("register_parameter", "register_load_state_dict_post_hook")


class _Keeper:
    """Stands in for the one method through which a module is cast, moved or emptied.

    As an attribute, it is copied and pickled with the module, and widens the new parameters as it
    is rebuilt. A forward hook would cost time in every call, and `torch.compile` would not run it.
    """

    def __init__(self, module: nn.Module, parameters: dict[str, Tensor | None]) -> None:
        self._module = weakref.ref(module)  # a cycle would keep a deleted model's memory
        self._parameters = parameters
        widen(parameter for parameter in parameters.values() if parameter is not None)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Keeper, (self._owner(), self._parameters)

    def _owner(self) -> nn.Module:
        module = self._module()
        if module is None:
            raise RuntimeError(
                "this module is a shallow copy of one that is gone: call fused_wgrad.convert on "
                "it again, with grad_dtype=torch.float32"
            )
        return module

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Assignment comes here, and so does `parallelize_module`."""
        module = self._owner()
        type(module).register_parameter(module, name, param)
        widen(module.parameters(recurse=False))

    def register_load_state_dict_post_hook(self, hook: Any) -> Any:
        """The one call by which `fully_shard` shows that it has taken a parameter."""
        module = self._owner()
        widen(module.parameters(recurse=False))
        return type(module).register_load_state_dict_post_hook(module, hook)

    def __call__(self, change: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> nn.Module:
        module = self._owner()
        aside = {}  # torch would round them to the parameter's dtype
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.dtype in (*_NARROW, torch.float32) and parameter.grad is not None:
                aside[name], parameter.grad = parameter.grad, None
        try:
            return getattr(type(module), internals.MODULE_APPLY)(module, change, *args, **kwargs)
        finally:
            for name, parameter in module.named_parameters(recurse=False):
                dtype = torch.float32 if parameter.dtype in _NARROW else parameter.dtype
                if parameter.is_leaf:
                    _set_grad_dtype(parameter, dtype)
                if (grad := aside.get(name)) is not None and not grad.is_meta:
                    parameter.grad = grad.to(parameter.device, dtype)


def _after_load(module: nn.Module, _: object) -> None:
    widen(module.parameters(recurse=False))


def _set_grad_dtype(parameter: Tensor, dtype: torch.dtype) -> None:
    if dtype is parameter.dtype:
        vars(parameter).pop(_MARK, None)
    else:
        vars(parameter)[_MARK] = True
    grad = parameter.grad
    if parameter.grad_dtype is not dtype or (grad is not None and grad.dtype is not dtype):
        parameter.grad = None
        parameter.grad_dtype = dtype
        parameter.grad = None if grad is None else grad.to(dtype)


def _reset_grad_dtype(parameter: Tensor) -> None:
    """Only a new tensor's `grad_dtype` follows its dtype through casts: try to swap one in."""
    _set_grad_dtype(parameter, parameter.dtype)
    has_hooks = internals.tensor_hooks(parameter) or internals.post_accumulate_hooks(parameter)
    if type(parameter) is nn.Parameter and not has_hooks:
        fresh = nn.Parameter(parameter.data, parameter.requires_grad)
        fresh.grad = parameter.grad
        vars(fresh).update(vars(parameter))
        with contextlib.suppress(RuntimeError):  # something else holds it
            torch.utils.swap_tensors(parameter, fresh)
