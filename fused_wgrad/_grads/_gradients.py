"""A parameter's gradient, which may be in `main_grad`, in `.grad`, or partly in each."""

import math
import weakref
from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor

from .._build import _extension
from .._kernels import _checks
from .._torch_internals import asked_once_by_dynamo, post_accumulate_hooks
from . import _ledger, _threads, _wide

# Each main_grad starts on a 256-byte boundary, as a tensor of its own would.
_ALIGNMENT = 64


class Averager(Protocol):
    """Averages gradients over data-parallel ranks."""

    is_current: bool

    def average(self) -> object: ...


class Watch:
    """What is known of a parameter with a `main_grad`, kept as a hook on it.

    An attribute would be pickled with the parameter, and then claim a hook that is gone.
    """

    def __init__(self) -> None:
        self.folds = False
        self.written = False  # by autograd, since it was last cleared
        self.replayed = False  # a CUDA graph writes to it, unseen
        self.averager: Averager | None = None
        self._left_in_grad: weakref.ref[Tensor] | None = None

    def __call__(self, parameter: Tensor) -> None:
        """Runs after autograd has updated `.grad`."""
        if parameter.grad is None or main_grad_of(parameter) is None:
            return
        if self.folds and not torch.is_grad_enabled():  # enabled under create_graph
            fold(parameter)
        else:
            self._left_in_grad = weakref.ref(parameter.grad)

    def note_write(self, main_grad: Tensor) -> None:
        if is_captured(main_grad):
            if is_stale(main_grad):
                raise RuntimeError(
                    "a backward pass cannot be captured after zero_grad(lazy=True), since every "
                    "replay would overwrite main_grad. Call zero_grad() before capturing."
                )
            self.replayed = True
        self.written = True
        _set_stale(main_grad, False)
        if self.averager is not None:
            self.averager.is_current = False

    def has_noted(self, main_grad: Tensor) -> bool:
        """Whether `note_write` would change nothing."""
        return (
            self.written
            and not is_stale(main_grad)
            and (self.averager is None or not self.averager.is_current)
            and (self.replayed or not is_captured(main_grad))
        )

    def grad_is_partial(self, parameter: Tensor) -> bool:
        """False if the user has put the gradient into `.grad`, for an optimizer to read."""
        if parameter.grad is None:
            return True
        from_autograd = self._left_in_grad is not None and self._left_in_grad() is parameter.grad
        return from_autograd and not _grad_is_main_grad(parameter)


def is_captured(tensor: Tensor) -> bool:
    """Whether work on this tensor is being recorded in a CUDA graph, to be repeated unseen."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def main_grad_of(parameter: Tensor) -> Tensor | None:
    return getattr(parameter, "main_grad", None)


def _is_attached(main_grad: Tensor | None) -> bool:
    """Whether `attach_main_grads` made it. This mark survives pickling, and the hook does not."""
    return hasattr(main_grad, "_fused_wgrad_attached")


def is_folded_by_owner(parameter: Tensor) -> bool:
    """Whether it has a `main_grad` set by hand, and a hook that may move `.grad` there.

    Such a hook need not expect None from a kind of layer that 0.1.0 did not fuse.
    """
    return type(parameter) is torch.nn.Parameter and _is_folded_by_owner(parameter)


@asked_once_by_dynamo
def _is_folded_by_owner(parameter: Tensor) -> bool:
    main_grad = main_grad_of(parameter)
    if main_grad is None or _is_attached(main_grad):
        return False
    hooks = post_accumulate_hooks(parameter) or {}
    return not all(isinstance(hook, Watch) for hook in hooks.values())


def is_stale(main_grad: Tensor | None) -> bool:
    """Whether it was cleared lazily: it counts as zero, whatever it holds. This is pickled too."""
    return getattr(main_grad, "_fused_wgrad_stale", False)


def _set_stale(main_grad: Tensor, stale: bool) -> None:
    if stale is not is_stale(main_grad):
        main_grad._fused_wgrad_stale = stale  # type: ignore[attr-defined]


def find_watch(parameter: Tensor) -> Watch | None:
    if torch.compiler.is_dynamo_compiling():  # it sees no hooks on any tensor
        return torch.compiler.disable(_find_watch)(parameter)
    return _find_watch(parameter)


def _find_watch(parameter: Tensor) -> Watch | None:
    for hook in (post_accumulate_hooks(parameter) or {}).values():
        if type(hook) is Watch:
            return hook
    return None


def watch(parameter: Tensor) -> Watch:
    found = find_watch(parameter)
    if found is None:
        found = Watch()
        found.folds = _is_attached(main_grad_of(parameter))
        parameter.register_post_accumulate_grad_hook(found)
    return found


def clear(parameters: Iterable[Tensor], set_to_none: bool = True, lazy: bool = False) -> None:
    """Zeroes each `main_grad` that we attached, or with `lazy` has the next write replace it."""
    to_zero = []
    for parameter in parameters:
        main_grad, found = main_grad_of(parameter), find_watch(parameter)
        if found is None and parameter.requires_grad and _is_attached(main_grad):
            found = watch(parameter)
        if main_grad is None or found is None or not found.folds:
            continue
        _ledger.before_write(parameter)
        found.written = found.written and not set_to_none
        _set_stale(main_grad, lazy and not found.replayed and not is_captured(main_grad))
        if found.averager is not None:
            found.averager.is_current = False
        if not is_stale(main_grad):
            to_zero.append(main_grad)
    if to_zero:
        torch._foreach_zero_(to_zero)


def _grad_is_main_grad(parameter: Tensor) -> bool:
    grad, main_grad = parameter.grad, main_grad_of(parameter)
    if grad is None or main_grad is None or grad.is_sparse or _extension.is_traced(grad):
        return grad is main_grad
    return grad.data_ptr() == main_grad.data_ptr()


def fold(parameter: Tensor) -> None:
    """Moves `.grad`, which exists, into `main_grad`, which does too."""
    main_grad, grad = main_grad_of(parameter), parameter.grad
    assert main_grad is not None and grad is not None
    if main_grad.device != grad.device:
        raise RuntimeError(
            f"a parameter of shape {tuple(parameter.shape)} is on {grad.device}, but its main_grad "
            f"is on {main_grad.device}. Move the model first, and attach main_grads after."
        )
    with _threads.lock, torch.no_grad():
        _ledger.before_write(parameter, main_grad)
        found = find_watch(parameter)
        stale = is_stale(main_grad)
        if found is not None:
            found.note_write(main_grad)
        _set_stale(main_grad, False)
        if _grad_is_main_grad(parameter):
            return
        if not stale:
            main_grad.add_(grad)
        elif grad.is_sparse:
            main_grad.zero_().add_(grad)
        else:
            main_grad.copy_(grad)
        _ledger.after_write(main_grad)
    parameter.grad = None


def settle(parameter: Tensor) -> Watch | None:
    """Makes `main_grad`, which exists, hold all of this rank's gradient and nothing else."""
    if parameter.grad is not None:
        fold(parameter)
    main_grad = parameter.main_grad  # type: ignore[attr-defined]
    if is_stale(main_grad):
        _ledger.before_write(parameter, main_grad)
        _ledger.after_write(main_grad.zero_())
        _set_stale(main_grad, False)
    return find_watch(parameter)


def whole_gradient(parameter: Tensor) -> Tensor | None:
    """The one tensor that holds all of the gradient, after folding and averaging if need be."""
    main_grad = getattr(parameter, "main_grad", None)
    if main_grad is None:
        return parameter.grad
    found = settle(parameter)
    if found is not None and found.averager is not None and not found.averager.is_current:
        found.averager.average()
    return main_grad


def padded_size(tensor: Tensor) -> int:
    """Its share of a flat buffer."""
    return math.ceil(tensor.numel() / _ALIGNMENT) * _ALIGNMENT


def unique(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """In order, with a tied parameter once."""
    return list({id(parameter): parameter for parameter in _checks.as_list(parameters)}.values())


def attach_main_grads(parameters: Iterable[Tensor]) -> Tensor:
    """Gives each trainable parameter an fp32 `main_grad`, a view of the flat buffer returned.

    From then on all of a parameter's gradient is accumulated there, and `.grad` stays None. A
    gradient that it has already is carried over. The padding between views is zero, so the buffer
    can be zeroed, reduced or measured as one tensor.
    """
    given = unique(parameters)
    _checks.check_floating("parameters", [p for p in given if getattr(p, "requires_grad", True)])
    trainable = [parameter for parameter in given if parameter.requires_grad]
    for parameter in trainable:
        _check_attachable(parameter, trainable[0].device)
    sizes = list(map(padded_size, trainable))
    device = (trainable or given)[0].device if given else None
    flat = torch.zeros(sum(sizes), dtype=torch.float32, device=device)

    start = 0
    for parameter, size in zip(trainable, sizes, strict=True):
        # Fused optimizers need a gradient laid out like its parameter: channels-last, say.
        strides = torch.empty_like(parameter, device="meta").stride()
        view = flat.as_strided(parameter.shape, strides, start)
        start += size
        found = watch(parameter)
        old = None if is_stale(main_grad_of(parameter)) else main_grad_of(parameter)
        for existing in (old, None if _grad_is_main_grad(parameter) else parameter.grad):
            if existing is not None:
                view.add_(existing.detach().to(view.device))
        found.written = found.written or parameter.grad is not None
        found.folds = True
        parameter.grad = None
        _wide.allow_any_dtype(parameter)
        vars(view)["_fused_wgrad_attached"] = True
        parameter.main_grad = view  # type: ignore[attr-defined]
    return flat


def _check_attachable(parameter: Tensor, device: torch.device) -> None:
    described = f"a parameter of shape {tuple(parameter.shape)}"
    if type(parameter) not in _extension.PLAIN_TYPES or parameter.is_complex():
        raise TypeError(
            f"{described} is a {type(parameter).__name__} of {parameter.dtype}: a main_grad needs "
            "an ordinary real tensor. fused_wgrad.AdamW and MasterWeights need none, and take "
            "DTensors."
        )
    if not parameter.is_leaf:
        raise ValueError(f"{described} is computed from other tensors: a main_grad needs a leaf")
    if parameter.device != device:
        raise ValueError(
            f"{described} is on {parameter.device} and another on {device}: one buffer serves one "
            "device, so attach each device's parameters separately"
        )
