"""Where a gradient goes, and its norm."""

from ._clip import clip_grad_norm_
from ._gradients import attach_main_grads
from ._tracking import TrackedNorm, track_norm

__all__ = ["TrackedNorm", "attach_main_grads", "clip_grad_norm_", "track_norm"]
