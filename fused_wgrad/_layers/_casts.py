"""Keeps the 16-bit casts of fp32 weights from one micro-batch to the next, for `reuse_casts`."""

import functools
import weakref

import torch
from torch import Tensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._grads import _writes

# By the weight's id: its stamp, its cast, and a reference that drops the entry when its storage
# dies. A reference to the weight itself would keep `swap_tensors` from taking it.
_kept: dict[int, tuple[object, Tensor, weakref.ref[torch.UntypedStorage]]] = {}
_step_was_captured = False


def reused(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight.detach().to(dtype)`, computed again only if the weight may have changed."""
    if _step_was_captured or _writes.is_captured(weight):
        return weight.detach().to(dtype)
    key = id(weight)
    entry = _kept.pop(key, None)
    if entry is None or entry[1].dtype is not dtype or entry[0] != _writes.stamp(weight):
        del entry  # so that the new cast can have its memory
        watch_steps()
        cast = weight.detach().to(dtype)
        storage = weakref.ref(weight.untyped_storage(), lambda _: _kept.pop(key, None))
        entry = _writes.stamp(weight), cast, storage
    _kept[key] = entry
    return entry[1]


def forget() -> None:
    """Drops every cast, and leaves the weights as ordinary tensors."""
    while _kept:
        storage = _kept.popitem()[1][2]()
        if storage is not None:
            _writes.stop_watching(storage)


@functools.cache
def watch_steps() -> None:
    """Call it early: a step may be captured before any cast is kept."""
    register_optimizer_step_pre_hook(_around_step)  # frees the memory for the step
    register_optimizer_step_post_hook(_around_step)  # a closure makes new casts inside it


def _around_step(*_: object) -> None:
    """A fused optimizer writes unseen, and may hold an alias of the weight."""
    global _step_was_captured
    if torch.compiler.is_dynamo_compiling():
        return
    forget()
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        _step_was_captured = True  # its replays will change weights unseen
