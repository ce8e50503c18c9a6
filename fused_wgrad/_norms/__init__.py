"""The norm of a model's gradients, and clipping by it."""

from ._clip import clip_grad_norm_
from ._tracking import TrackedNorm, track_norm

__all__ = ["TrackedNorm", "clip_grad_norm_", "track_norm"]
