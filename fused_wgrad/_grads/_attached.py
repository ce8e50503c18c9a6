"""`attach_main_grads`: gradients that lie in one flat buffer, and are in `.grad` all the same.

`.grad` is None, or is the `main_grad` itself. `zero_grad` sets it to None unseen, and leaves the
values behind. So a `main_grad` is marked stale from when it becomes `.grad` until it is zeroed.
The next write replaces a stale one, and the end of that backward pass zeroes the rest.
"""

import math
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .. import _torch_internals as internals
from .._build import _extension
from .._kernels import _checks
from . import _epilogue_sums, _wide

# Marks on a main_grad, which are pickled with it.
_ATTACHED, _STALE = "_fused_wgrad_attached", "_fused_wgrad_stale"
# Each main_grad starts on a 256-byte boundary, as a tensor of its own would.
_ALIGNMENT = 64

# The meshes of our tensor-parallel layers. FSDP2 swaps the parameters on any other.
split_meshes: set[object] = set()

_lock = threading.RLock()  # one thread's pass may end while another's writes


def is_attached(main_grad: Tensor | None) -> bool:
    return hasattr(main_grad, _ATTACHED)


def is_stale(main_grad: Tensor | None) -> bool:
    return getattr(main_grad, _STALE, False)


class _FlatBuffer:
    """The post-accumulate hook of each parameter that has a view of one buffer."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._parameters = [weakref.ref(parameter) for parameter in parameters]
        self._last_pass: int | None = None
        self.being_written: set[int] = set()

    def __call__(self, parameter: Tensor) -> None:
        with _lock:
            self.being_written.discard(id(parameter))
            move_grad_in(parameter)
        if self._last_pass != (this_pass := internals.running_pass()):
            self._last_pass = this_pass
            internals.after_backward(self._finish_pass)

    def _finish_pass(self) -> None:
        with _lock:
            alive = (reference() for reference in self._parameters)
            idle = [p for p in alive if p is not None and id(p) not in self.being_written]
            for parameter in idle:
                move_grad_in(parameter)  # DDP may have put a view of its bucket there
            zero(p for p in idle if is_stale(main_grad := _of(p)) and p.grad is not main_grad)


internals.hide_from_dynamo(_FlatBuffer.__call__)


def _of(parameter: Tensor) -> Tensor | None:
    main_grad = getattr(parameter, "main_grad", None)
    return main_grad if is_attached(main_grad) else None


def begin_write(parameter: Tensor) -> None:
    """Before a layer writes to the `main_grad` of a parameter whose `.grad` is None."""
    if (hook := internals.find_hook(parameter, _FlatBuffer)) is None:  # pickling has dropped it
        parameter.register_post_accumulate_grad_hook(hook := _FlatBuffer([parameter]))
    with _lock:
        hook.being_written.add(id(parameter))


def expose(parameter: Tensor, main_grad: Tensor) -> None:
    """Makes `main_grad`, which holds the whole gradient, the parameter's `.grad`."""
    if parameter.grad_dtype is not main_grad.dtype:
        parameter.grad = None
        parameter.grad_dtype = main_grad.dtype
    parameter.grad = main_grad
    vars(main_grad)[_STALE] = True


def move_grad_in(parameter: Tensor) -> None:
    """A gradient that is part of a graph, under `create_graph=True`, stays where it is."""
    grad, main_grad = parameter.grad, _of(parameter)
    if grad is None or grad is main_grad or main_grad is None or grad.requires_grad:
        return
    if main_grad.device != grad.device:
        raise RuntimeError(
            f"a parameter of shape {tuple(parameter.shape)} is on {grad.device}, but its main_grad "
            f"is on {main_grad.device}. Move the model first, and attach main_grads after."
        )
    if grad.is_sparse:
        (main_grad.zero_() if is_stale(main_grad) else main_grad).add_(grad)
    elif not share_memory(grad, main_grad):
        (main_grad.copy_ if must_overwrite(main_grad) else main_grad.add_)(grad)
    expose(parameter, main_grad)


def share_memory(one: Tensor, other: Tensor) -> bool:
    return internals.local_shard(one).data_ptr() == internals.local_shard(other).data_ptr()


def must_overwrite(main_grad: Tensor) -> bool:
    """For a step's first write. Replays of a captured one start afresh, as they do in `.grad`."""
    return is_stale(main_grad) or (main_grad.is_cuda and torch.cuda.is_current_stream_capturing())


def zero(parameters: Iterable[Tensor]) -> None:
    """Zeroes the `main_grad` of each that has one attached."""
    found = [(p, main_grad) for p in parameters if (main_grad := _of(p)) is not None]
    for parameter, main_grad in found:
        vars(main_grad)[_STALE] = parameter.grad is main_grad
    if found:
        torch._foreach_zero_(internals.local_shards([main_grad for _, main_grad in found]))


def attach_main_grads(parameters: Iterable[Tensor]) -> Tensor:
    """Gives each trainable parameter an fp32 `main_grad`, a view of the flat buffer returned.

    From then on its gradient is accumulated there, and `.grad` is None or is that `main_grad`. A
    gradient that it has already is carried over. After a backward pass, the buffer holds the
    gradients and otherwise zeros, so it can be reduced or measured as one tensor.
    """
    given = _checks.as_unique_list(parameters)
    _checks.check_floating("parameters", [p for p in given if getattr(p, "requires_grad", True)])
    trainable = [parameter for parameter in given if parameter.requires_grad]
    for parameter in trainable:
        _check_attachable(parameter, trainable[0].device)
    _wide.widen(trainable)
    _epilogue_sums.forget_all()
    shards = internals.local_shards(trainable)
    sizes = [math.ceil(shard.numel() / _ALIGNMENT) * _ALIGNMENT for shard in shards]
    device = (trainable or given)[0].device if given else None
    flat = torch.zeros(sum(sizes), dtype=torch.float32, device=device)

    hook, start = _FlatBuffer(trainable), 0
    for parameter, shard, size in zip(trainable, shards, sizes, strict=True):
        # Fused optimizers need a gradient laid out like its parameter: channels-last, say.
        strides = torch.empty_like(shard, device="meta").stride()
        view = flat.as_strided(shard.shape, strides, start)
        if shard is not parameter:
            view = _placed_like(view, parameter)
        start += size
        old, grad = getattr(parameter, "main_grad", None), parameter.grad
        for part in (None if is_stale(old) or old is grad else old, grad):
            if part is not None:
                view.add_(part.detach().to(view.device))
        vars(view)[_ATTACHED] = True
        parameter.main_grad = view  # type: ignore[attr-defined]
        if grad is not None:
            expose(parameter, view)
        hooks = internals.post_accumulate_hooks(parameter) or {}
        for key in [key for key, old_hook in hooks.items() if isinstance(old_hook, _FlatBuffer)]:
            del hooks[key]
        parameter.register_post_accumulate_grad_hook(hook)
    return flat


def _placed_like(shard: Tensor, like: Any) -> Tensor:
    from torch.distributed.tensor import DTensor

    mesh, placements = like.device_mesh, like.placements
    return DTensor.from_local(shard, mesh, placements, shape=like.shape, stride=like.stride())


def _check_attachable(parameter: Tensor, device: torch.device) -> None:
    described = f"a parameter of shape {tuple(parameter.shape)}"
    is_split = getattr(parameter, "device_mesh", None) in split_meshes
    if not (is_split or type(parameter) in _extension.PLAIN_TYPES) or parameter.is_complex():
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
