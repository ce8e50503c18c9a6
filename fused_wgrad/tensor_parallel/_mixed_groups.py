"""Lets torch's optimizers step a group that has both split layers and plain parameters."""

import functools
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._norms._sharding import is_dtensor
from .._optim._base import Base


@functools.cache
def watch() -> None:
    register_optimizer_step_pre_hook(_avoid_foreach)


def _avoid_foreach(optimizer: Optimizer, *_: Any) -> None:
    """On a GPU they default to foreach kernels, which refuse a mixture of tensors and DTensors."""
    if torch.compiler.is_dynamo_compiling() or isinstance(optimizer, Base):
        return
    for group in optimizer.param_groups:
        is_default = group.get("foreach", False) is None and not group.get("fused")
        if is_default and len(set(map(is_dtensor, group["params"]))) > 1:
            group["foreach"] = False
