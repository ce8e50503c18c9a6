"""Notices writes to a tensor's memory, including those that leave `_version` alone.

Fused optimizers, collectives and writes through `.data` do not bump the version, but all of them
ask the storage for a writable pointer, and that ends its copy-on-write state. With no clone alive,
ending that state copies nothing. CUDA's foreach kernels do not ask, but bump the version. So two
writes are not seen: a foreach kernel's through `.data`, and a CUDA graph's replay.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from .._torch_internals import is_copy_on_write, lazy_clone, version_of


def stamp(tensor: Tensor) -> object:
    """Equal to an earlier stamp only if nothing can have changed the tensor since."""
    storage: Any = tensor.untyped_storage()
    # Tensors may share a storage, so the epoch is kept there.
    if not is_copy_on_write(tensor) or not hasattr(storage, "_fused_wgrad_epoch"):
        if not storage.resizable() or (tensor.is_cpu and storage.is_shared()):
            return object()  # NumPy, a mapped file or another process has the memory too
        try:
            lazy_clone(tensor.detach())
        except RuntimeError:  # not every allocator supports it
            return object()
        storage._fused_wgrad_epoch = object()
        storage.resize_ = functools.partial(_resize, weakref.ref(storage))
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return storage._fused_wgrad_epoch, version_of(tensor), layout


def _resize(reference: weakref.ref[Any], size: int) -> Any:
    """FSDP and offloaders resize a weight's storage, and torch fails on a copy-on-write one."""
    storage = reference()
    assert storage is not None
    stop_watching(storage)
    return storage.resize_(size)


def stop_watching(storage: Any) -> None:
    """Undoes what `stamp` did to a storage."""
    if vars(storage).pop("_fused_wgrad_epoch", None) is not None:
        del storage.resize_
        # Asking for the pointer ends copy-on-write.
        torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).data_ptr()


def is_captured(tensor: Tensor) -> bool:
    """Whether work on this tensor is being recorded in a CUDA graph, to be repeated unseen."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
