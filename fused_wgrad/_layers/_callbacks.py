"""What the autograd extension, csrc/autograd, asks of Python during backward."""

# ruff: noqa: F401
from torch import Tensor

from .._grads._routes import listeners as observers
from .._grads._streams import order_streams
from .._kernels._wgrad import accumulate as wgrad
from .._torch_internals import delayed_error
from ._embedding import embedding_gradients
from ._grouped_linear import grouped_backward
from ._linear import linear_gradients
from ._slot import commit_main_grad, open_main_grad


def refuse_double_backward(gradient: Tensor) -> Tensor:
    """As torch does for a compiled graph's own results. A bare one would count as a constant."""
    refuse = delayed_error("torch.compile does not support double backward", 1)
    return refuse(gradient.detach().requires_grad_())
