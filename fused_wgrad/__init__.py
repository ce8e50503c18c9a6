"""A Linear backward that accumulates weight gradients in fp32, in place, and measures them."""

from . import (
    _convert,
    _grads,
    _layers,
    _old_names,  # noqa: F401
    _optim,
    compat,
    tensor_parallel,
)
from ._convert import *  # noqa: F403
from ._grads import *  # noqa: F403
from ._kernels import _ops  # noqa: F401  (registers the operators)
from ._kernels._grouped import grouped_wgrad_accumulate
from ._kernels._norm import Norms, l2_norm, segment_l2_norm
from ._kernels._wgrad import wgrad_accumulate
from ._layers import *  # noqa: F403
from ._optim import *  # noqa: F403

__version__ = "0.1.0"

__all__ = [
    "Norms",
    "compat",
    "grouped_wgrad_accumulate",
    "l2_norm",
    "segment_l2_norm",
    "tensor_parallel",
    "wgrad_accumulate",
]
__all__ += [*_convert.__all__, *_grads.__all__, *_layers.__all__, *_optim.__all__]
