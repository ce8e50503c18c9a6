"""Refuses an optimizer that reads `.grad`, where layers wrote a `main_grad` set by hand."""

import functools
import weakref

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from .._grads._attached import is_attached
from .._torch_internals import find_hook


class _LastGrad:
    """A hook that tells autograd's part of a gradient from a `.grad` that the owner assigns."""

    grad: weakref.ref[Tensor] | None = None

    def __call__(self, parameter: Tensor) -> None:
        self.grad = None if parameter.grad is None else weakref.ref(parameter.grad)


def watch(parameter: Tensor) -> None:
    if find_hook(parameter, _LastGrad) is None:
        parameter.register_post_accumulate_grad_hook(_LastGrad())
        _watch_optimizers()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse)


def _is_hidden(parameter: Tensor) -> bool:
    main_grad, grad = getattr(parameter, "main_grad", None), parameter.grad
    if main_grad is None or grad is main_grad or is_attached(main_grad):
        return False
    if not parameter.requires_grad or (hook := find_hook(parameter, _LastGrad)) is None:
        return False
    return grad is None or (hook.grad is not None and hook.grad() is grad)


def _refuse(optimizer: Optimizer, *_: object) -> None:
    if getattr(optimizer, "reads_main_grad", False):
        return
    for group in optimizer.param_groups:
        for parameter in filter(_is_hidden, group["params"]):
            raise RuntimeError(
                f"{type(optimizer).__name__} reads .grad, but the gradient of a parameter of shape "
                f"{tuple(parameter.shape)} is in main_grad, so it would not be trained. Wrap it in "
                "fused_wgrad.MasterWeights, or set `reads_main_grad = True` on it if it does."
            )
