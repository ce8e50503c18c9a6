"""Saves a Function's tensors for it, before its GEMM rather than after.

Checkpointing stops recomputing at the last tensor saved, which spares a block's last GEMM.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _torch_internals as internals
from .._build import _extension


def saves_first(weight: Tensor) -> bool:
    return bool(internals.saved_tensor_hooks()) and not _extension.is_traced(weight)


class SaveFirst(torch.autograd.Function):
    """Give its result to the Function as the last tensor. `anchor` must require a gradient."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *saved: Tensor | None) -> Tensor:
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=anchor.device)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


def saved_tensors(ctx: Any, has_saver: bool) -> tuple[Any, ...]:
    return (ctx.next_functions[-1][0] if has_saver else ctx).saved_tensors
