"""Gives DistributedDataParallel fp32 buckets. Its own have the weights' dtype."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._grads import _wide
from .._torch_internals import never_compiled, running_pass
from . import _internals as internals

# For each wrapper, whether it is we who average them.
_with_fp32_buckets: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
_CONFLICT = (
    "with fp32 gradients of 16-bit weights, DistributedDataParallel cannot have both "
    "find_unused_parameters=True and {}. Drop one of them."
)


@never_compiled
def before_forward(ddp: Any) -> None:
    if not torch.is_grad_enabled():  # one rank may evaluate alone
        return
    if ddp not in _with_fp32_buckets:
        trained = [p for p in internals.ddp_parameters(ddp) if p.requires_grad]
        if not any(map(_wide.is_widened, trained)):
            return
        _give_fp32_gradients(trained)
        _with_fp32_buckets[ddp] = _make_fp32_buckets(ddp)
    if _with_fp32_buckets[ddp] and internals.divides_by_ranks_left(ddp):
        raise RuntimeError(_CONFLICT.format("divide_by_initial_world_size=False"))


def _give_fp32_gradients(parameters: list[Tensor]) -> None:
    """DDP takes one dtype for all its buckets."""
    for parameter in parameters:
        if parameter.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise TypeError(
                f"a parameter of shape {tuple(parameter.shape)} is {parameter.dtype}, but this "
                "DistributedDataParallel must reduce in float32 for its 16-bit parameters. Cast "
                "that one to float32, or give its module a DistributedDataParallel of its own."
            )
    _wide.widen(parameters)


def _make_fp32_buckets(ddp: Any) -> bool:
    if not ddp.find_unused_parameters or ddp.static_graph:
        internals.set_bucket_dtype(ddp, torch.float32)
        internals.rebuild_buckets(ddp)
        return False
    # DDP never rebuilds these, and goes on filling the 16-bit ones. So a hook fills the new.
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    own = internals.take_comm_hook(ddp)
    if not internals.set_bucket_dtype(ddp, torch.float32):
        raise RuntimeError(_CONFLICT.format("a sparse embedding"))
    internals.set_comm_hook(ddp, own or (allreduce_hook, ddp.process_group), _fill_and_reduce)
    return own is None


@never_compiled
@torch.no_grad()
def _fill_and_reduce(reduction: tuple[Callable[..., Any], Any], bucket: Any) -> Any:
    # Outside backward, this is a rank that has run out of data and sends zeros.
    if running_pass() != -1 and not bucket.buffer().is_sparse:
        for parameter, place in zip(bucket.parameters(), bucket.gradients(), strict=True):
            if parameter.grad is None:
                place.zero_()
            else:
                _with_strides_of(place, parameter).copy_(parameter.grad)
    hook, state = reduction
    return hook(state, bucket)


def _with_strides_of(place: Tensor, parameter: Tensor) -> Tensor:
    """With the parameter's strides if it is dense, as a channels-last one is."""
    if parameter.is_contiguous():
        return place
    is_dense = torch.empty_like(parameter, device="meta").stride() == parameter.stride()
    return place.as_strided(parameter.shape, parameter.stride()) if is_dense else place
