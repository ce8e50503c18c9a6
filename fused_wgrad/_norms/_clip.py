"""Gradient clipping."""

import math
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from .._grads import _epilogue_sums, _gradients
from .._kernels import _checks, _norm
from .._torch_internals import local_shards
from . import _sharding


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    inv_scale: Tensor | float | None = None,
    shard_group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, for gradients in `main_grad` or in `.grad`.

    Returns the norm before clipping, as a 0-d fp32 tensor. A tied parameter counts once.
    DTensors and tensor-parallel layers are measured whole, so all their ranks must make this call.

    Args:
        error_if_nonfinite: raise on a NaN or infinite norm. This alone waits for the GPU.
        foreach: ignored; all tensors are always handled together.
        inv_scale: measure and clip `gradient * inv_scale`. The gradients stay scaled.
        shard_group: its ranks hold different parts of the model, and all must make this call.
    """
    max_norm, order = _checks.check_max_norm(max_norm), float(norm_type)
    _checks.check_inv_scale(inv_scale)
    given = _checks.as_unique_list(parameters)
    _sharding.check_shard_group(given, shard_group)
    _sharding.refuse_deepspeed()
    found = list(map(_gradients.gradient_or_zeros, given))
    gradients = [gradient for gradient in found if gradient is not None]

    if not gradients:
        device = _sharding.device_for(shard_group) or (given[0].device if given else None)
        nothing = math.inf if order < 0 and shard_group is not None else 0.0
        total = torch.full((), nothing, dtype=torch.float32, device=device)
    elif _sharding.any_sharded(given, gradients) or _sharding.has_copies(given, shard_group):
        owners = [p for p, gradient in zip(given, found, strict=True) if gradient is not None]
        each = _sharding.whole_norms(owners, gradients, order, inv_scale)
        total = _sharding.norm_of_first_copies(owners, each, order, shard_group)
        gradients = local_shards(gradients)
    else:
        total = _norm.list_norms(gradients, order, inv_scale=inv_scale).total
    if shard_group is not None:
        total = _norm.across_ranks(total, order, shard_group)

    if error_if_nonfinite:
        _refuse_non_finite(total, order)
    _epilogue_sums.forget_all()
    _norm.clip_(gradients, total, max_norm)
    return total


def _refuse_non_finite(total: Tensor, order: float) -> None:
    if total.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("error_if_nonfinite=True reads the norm, which graph capture forbids")
    if not total.isfinite():
        raise RuntimeError(
            f"the gradients' total norm of order {order} is non-finite ({float(total)}), so they "
            "cannot be clipped. With error_if_nonfinite=False they are scaled by it anyway."
        )
