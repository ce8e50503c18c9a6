"""Optimizers that keep fp32 master weights."""

from ._mixed_precision import MixedPrecisionOptimizer

__all__ = ["MixedPrecisionOptimizer"]
