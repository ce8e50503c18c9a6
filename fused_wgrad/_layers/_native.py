"""What the autograd Function in csrc/torch/linear.cpp asks of Python during backward."""

import torch
from torch import Tensor

from .._grads._destination import parameter_gradients
from .._grads._destination import routine as routine
from .._kernels import _reference
from .._torch_internals import running_node


def gradients_of_running_node(
    input: Tensor, grad_output: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Every case that is not routine."""
    edges = running_node().next_functions
    accumulators = edges[1][0], None if bias is None else edges[2][0]
    return parameter_gradients(input, grad_output, weight, bias, *accumulators, 0, transposed)


def wide_product(input: Tensor, grad_output: Tensor) -> Tensor:
    return _reference.product(input, grad_output, torch.promote_types(input.dtype, torch.float32))
