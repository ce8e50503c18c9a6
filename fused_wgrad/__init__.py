"""A Linear backward that accumulates weight gradients in fp32, in place, and measures them."""

from . import (
    _old_names,  # noqa: F401
    compat,
    tensor_parallel,
)
from ._convert._switch import convert
from ._grads._clip import clip_grad_norm_
from ._grads._gradients import attach_main_grads
from ._grads._tracking import track_norm
from ._kernels import _ops  # noqa: F401  (registers the operators)
from ._kernels._grouped import grouped_wgrad_accumulate
from ._kernels._norm import Norms, l2_norm, segment_l2_norm
from ._kernels._wgrad import wgrad_accumulate
from ._layers._grouped_linear import GroupedLinear
from ._layers._linear import Linear, linear
from ._optim._mixed_precision import MixedPrecisionOptimizer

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
