"""A Linear backward that accumulates weight gradients in fp32, in place, and measures them."""

from . import _old_names, compat, tensor_parallel  # noqa: F401
from ._convert import configure_trainer, convert, report, unconvert
from ._grads import attach_main_grads
from ._kernels import _ops  # noqa: F401  (registers the operators)
from ._kernels._grouped import grouped_wgrad_accumulate
from ._kernels._norm import Norms, l2_norm, segment_l2_norm
from ._kernels._wgrad import wgrad_accumulate
from ._layers import GroupedLinear, Linear, grouped_linear, linear, linear_cross_entropy
from ._norms import TrackedNorm, clip_grad_norm_, track_norm
from ._optim import AdamW, MasterWeights

__version__ = "0.1.0"

__all__ = [
    "AdamW",
    "GroupedLinear",
    "Linear",
    "MasterWeights",
    "Norms",
    "TrackedNorm",
    "attach_main_grads",
    "clip_grad_norm_",
    "compat",
    "configure_trainer",
    "convert",
    "grouped_linear",
    "grouped_wgrad_accumulate",
    "l2_norm",
    "linear",
    "linear_cross_entropy",
    "report",
    "segment_l2_norm",
    "tensor_parallel",
    "track_norm",
    "unconvert",
    "wgrad_accumulate",
]
