"""Finds DistributedDataParallel's wrappers, since their parameters bear no mark of them."""

import gc
import os
import weakref
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .._grads import _wide
from .._torch_internals import hide_from_dynamo
from . import _ddp_buckets
from . import _internals as internals

# The ids of each live wrapper's parameters, which the wrapper keeps alive. None until first needed.
_wrappers: weakref.WeakKeyDictionary[nn.Module, frozenset[int] | None] = weakref.WeakKeyDictionary()
_is_watching = False


def watch() -> None:
    """Searches once for the wrappers that there are. A global hook notices each new one."""
    global _is_watching
    if _is_watching:
        return
    _is_watching = True
    hide_from_dynamo(_on_registration)  # it fails on a half-built module
    register_module_module_registration_hook(_on_registration)
    if dist.is_available() and dist.is_initialized():
        for found in gc.get_objects():
            if issubclass(type(found), DistributedDataParallel) and "reducer" in vars(found):
                _notice(found)


def watch_if_distributed() -> None:
    """Launchers set these variables before there is a process group."""
    if _is_watching or not dist.is_available():
        return
    if dist.is_initialized() or "LOCAL_RANK" in os.environ or "RANK" in os.environ:
        watch()


_wide.on_request.append(watch_if_distributed)


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "module" and isinstance(parent, DistributedDataParallel):
        _notice(parent)


def _notice(wrapper: nn.Module) -> None:
    _wrappers.setdefault(wrapper, None)
    internals.before_ddp_forward(wrapper, _ddp_buckets.before_forward)


def wrapper_of(parameter: Tensor) -> Any:
    """The one that reduces this parameter's gradient, or None. Call `watch` first."""
    if not _wrappers:
        return None
    for wrapper, ids in list(_wrappers.items()):
        if ids is None:
            if "reducer" not in vars(wrapper):  # it is still being built
                continue
            ids = _wrappers[wrapper] = frozenset(map(id, internals.ddp_parameters(wrapper)))
        if id(parameter) in ids:
            return wrapper
    return None
