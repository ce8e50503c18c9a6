"""What the autograd extension, csrc/autograd, asks of Python."""

# ruff: noqa: F401
from types import FunctionType

from torch import Tensor

from .._grads._routes import listeners as observers
from .._grads._streams import order_streams
from .._kernels._fp8 import dtype_on as fp8_dtype_on
from .._kernels._fp8 import multiply as multiply_fp8
from .._kernels._fp8 import quantize_into
from .._kernels._wgrad import accumulate as wgrad
from .._torch_internals import delayed_error, hide_from_dynamo
from ._embedding import embedding_gradients
from ._fp8 import fp8_backward, fp8_gradients
from ._fp8 import tell_watchers as tell_fp8_watchers
from ._grouped_linear import grouped_backward
from ._linear import linear_gradients
from ._slot import commit_main_grad, open_main_grad


def refuse_double_backward(gradient: Tensor) -> Tensor:
    """As torch does for a compiled graph's own results. A bare one would count as a constant."""
    refuse = delayed_error("torch.compile does not support double backward", 1)
    return refuse(gradient.detach().requires_grad_())


# Where a compiled function calls `backward()`, Dynamo would compile each of these by itself.
for _callback in list(globals().values()):
    if isinstance(_callback, FunctionType):
        hide_from_dynamo(_callback)
