"""Keeps gradients right under FSDP2, where layers and optimizers see different parameters."""

from typing import Any

from .._grads import _wide
from . import _internals as internals


def _set_up_before_next_pass() -> None:
    for state in internals.fsdp_states():
        internals.before_next_fsdp_forward(state, _set_up)


_wide.on_change.append(_set_up_before_next_pass)


def _set_up(state: Any) -> None:
    for group in internals.fsdp_groups(state):
        modules, shards, _ = zip(*internals.fsdp_parameters(group), strict=True)
        trackers = filter(None, map(_wide.tracker_of, modules))
        if any(tracker.widens_all for tracker in trackers) or any(map(_wide.is_widened, shards)):
            internals.hook_fsdp_dtypes(group, _use_fp32)
            _use_fp32(group)
        else:
            internals.unhook_fsdp_dtypes(group)
        if any(map(_wide.tracker_of, modules)):
            internals.run_shard_hooks_once(group)


def _use_fp32(group: Any) -> None:
    """For all of the group, since FSDP2 wants one dtype there."""
    for module, shard, unsharded in internals.fsdp_parameters(group):
        _wide.widen_one(shard)
        if unsharded is not None:
            _wide.widen_one(unsharded)
        _wide.track_one(module)  # converted or not, since any move makes new shards
    internals.reduce_in_grad_dtype(group)
