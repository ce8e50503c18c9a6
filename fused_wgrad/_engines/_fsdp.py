"""Keeps gradients in fp32 under FSDP2, where layers and optimizers see different parameters."""

from typing import Any

from .._grads import _wide
from . import _internals as internals


@_wide.on_widening
def _watch() -> None:
    """From now on, each sharded module that exists looks before a pass whether to use fp32."""
    for state in internals.fsdp_states():
        internals.before_fsdp_forward(state, _choose_dtypes)


def _choose_dtypes(state: Any) -> None:
    for group in internals.fsdp_groups(state):
        wants_fp32 = any(
            _wide.is_kept_wide(module) or _wide.is_widened(shard)
            for module, shard, _ in internals.fsdp_parameters(group)
        )
        if wants_fp32 == internals.is_fsdp_group_followed(group):
            continue
        if wants_fp32:
            internals.follow_fsdp_group(group, _use_fp32)
            _use_fp32(group)
        else:
            internals.leave_fsdp_group(group)


def _use_fp32(group: Any) -> None:
    """For all of the group, since FSDP2 wants one dtype there."""
    for _, shard, whole in internals.fsdp_parameters(group):
        _wide.widen_one(shard)
        if whole is not None:
            _wide.widen_one(whole)
    internals.reduce_in_grad_dtype(group)
