"""Opens a parameter's slot, which decides where its gradient goes: csrc/autograd/slot.h."""

from typing import Any

import torch
from torch import Tensor

from .. import _torch_internals as internals
from .._build import _autograd
from .._engines import _megatron
from .._grads import _attached, _routes, _streams
from ._calls import is_plain


def open_slot(parameter: Tensor | None, operand: Tensor) -> Any:
    module = _autograd.module or _autograd.load()
    return (_SlotWithoutExtension if module is None else module.Slot)(parameter, operand)


def open_main_grad(parameter: Tensor) -> tuple[Tensor, bool] | None:
    """The `main_grad` to write and whether to overwrite it, or None to write `.grad`."""
    main_grad = _megatron.main_grad_of(parameter)
    if main_grad is None:
        return None
    if not _attached.is_attached(main_grad):
        return main_grad, _megatron.begin_write(parameter)
    if parameter.grad is not None:
        return None
    _attached.begin_write(parameter)
    return main_grad, _attached.must_overwrite(main_grad)


def commit_main_grad(parameter: Any) -> Tensor | None:
    """Returns what backward is to return for the parameter."""
    if not _attached.is_attached(parameter.main_grad):
        return _megatron.end_write(parameter)
    _attached.expose(parameter, parameter.main_grad)
    return None


class _SlotWithoutExtension:
    """Leaves every gradient to autograd, but for a `main_grad` set by hand, which that lacks."""

    obstacle = "the autograd extension is not built"
    buffer, overwrite = None, False

    def __init__(self, parameter: Tensor | None, operand: Tensor) -> None:
        self._parameter, self.wanted = parameter, parameter is not None
        if parameter is None or not (is_plain(operand) and _is_only_accumulated(parameter)):
            return
        main_grad = _megatron.main_grad_of(parameter)
        if main_grad is not None and not _attached.is_attached(main_grad):
            self.obstacle, self.buffer = "", main_grad
            self.overwrite = _megatron.begin_write(parameter)
            if parameter.is_cuda:
                _streams.order_streams(parameter, None)

    def commit(self) -> Tensor | None:
        return commit_main_grad(self._parameter)

    def close(self) -> None:
        self.buffer = None


def _is_only_accumulated(parameter: Tensor) -> bool:
    if not (parameter.is_leaf and parameter.requires_grad) or torch.is_grad_enabled():
        return False
    try:
        runs = internals.will_engine_execute(_routes.accumulator_of(parameter))
    except RuntimeError:  # torch.autograd.grad has asked for it
        return False
    return runs and not internals.tensor_hooks(parameter)
