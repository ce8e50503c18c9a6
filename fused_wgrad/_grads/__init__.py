"""Where a parameter keeps its gradient, and in which dtype."""

from ._attached import attach_main_grads

__all__ = ["attach_main_grads"]
