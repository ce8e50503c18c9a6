"""Where a gradient goes, and its norm."""

from . import _fsdp as _fsdp  # it listens for fp32 gradients
from ._clip import clip_grad_norm_
from ._gradients import attach_main_grads
from ._tracking import TrackedNorm, track_norm

__all__ = ["TrackedNorm", "attach_main_grads", "clip_grad_norm_", "track_norm"]
