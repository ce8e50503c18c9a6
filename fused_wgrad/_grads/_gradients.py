"""Reading and clearing a gradient: `.grad`, and any `main_grad` that its owner set by hand."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .._torch_internals import never_compiled
from . import _attached, _epilogue_sums


def is_captured(tensor: Tensor) -> bool:
    """Whether work on this tensor is being recorded in a CUDA graph, to be repeated unseen."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def whole_gradient(parameter: Tensor) -> Tensor | None:
    """The one tensor that holds all of the gradient, or None if there is none."""
    gradient = gradient_or_zeros(parameter)
    if gradient is parameter.grad or not _attached.is_attached(gradient):
        return gradient
    assert gradient is not None
    # Only a look, which waits for the device, shows whether the user's own code has written it.
    if parameter.requires_grad and not is_captured(gradient) and gradient.any():
        _attached.expose(parameter, gradient)
    return parameter.grad


def gradient_or_zeros(parameter: Tensor) -> Tensor | None:
    """As `whole_gradient`, but it never waits, so it may return an untouched `main_grad`."""
    main_grad, grad = getattr(parameter, "main_grad", None), parameter.grad
    if main_grad is None or grad is main_grad:
        return grad
    if _attached.is_attached(main_grad):
        if grad is not None:  # assigned without a hook being run, as zero-bubble schedules do
            never_compiled(_attached.move_grad_in)(parameter)
            return parameter.grad
        return None if _attached.is_stale(main_grad) else main_grad
    if grad is not None and (grad.is_sparse or not _attached.share_memory(grad, main_grad)):
        _epilogue_sums.forget_all()
        main_grad.add_(grad.detach())  # what the layers that are not fused have left
        parameter.grad = None
    return main_grad


def clear(parameters: Iterable[Tensor]) -> None:
    """The rest of a `zero_grad`. A `main_grad` that was set by hand is its owner's to clear."""
    _epilogue_sums.forget_all()
    if found := [parameter for parameter in parameters if hasattr(parameter, "main_grad")]:
        never_compiled(_attached.zero)(found)
