"""A Linear backward that accumulates weight gradients in fp32, in place, and measures them."""

from . import (
    _ops,  # noqa: F401  (registers the operators)
    compat,
    tensor_parallel,
)
from ._clip import clip_grad_norm_
from ._convert import convert
from ._gradients import attach_main_grads
from ._grouped import grouped_wgrad_accumulate
from ._grouped_linear import GroupedLinear
from ._linear import Linear, linear
from ._norm import Norms, l2_norm, segment_l2_norm
from ._optim import MixedPrecisionOptimizer
from ._tracking import track_norm
from ._wgrad import wgrad_accumulate

__version__ = "0.1.0"

__all__ = [
    "GroupedLinear",
    "Linear",
    "MixedPrecisionOptimizer",
    "Norms",
    "attach_main_grads",
    "clip_grad_norm_",
    "compat",
    "convert",
    "grouped_wgrad_accumulate",
    "l2_norm",
    "linear",
    "segment_l2_norm",
    "tensor_parallel",
    "track_norm",
    "wgrad_accumulate",
]
