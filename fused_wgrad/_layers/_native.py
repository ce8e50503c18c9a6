"""What the autograd Functions in csrc/torch ask of Python during backward."""

import torch
from torch import Tensor

from .._kernels import _reference
from .._torch_internals import running_node
from ._destination import Destination, parameter_gradients
from ._destination import routine as routine
from ._embedding import rows_gradient


def gradients_of_running_node(
    input: Tensor, grad_output: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Every case that is not routine."""
    edges = running_node().next_functions
    accumulators = edges[1][0], None if bias is None else edges[2][0]
    return parameter_gradients(input, grad_output, weight, bias, *accumulators, 0, transposed)


def wide_product(input: Tensor, grad_output: Tensor) -> Tensor:
    return _reference.product(input, grad_output, torch.promote_types(input.dtype, torch.float32))


def gradient_of_rows(
    ids: Tensor, grad_output: Tensor, weight: Tensor, skipped_place: int, has_graph: bool
) -> Tensor | None:
    """An embedding's, in every case that is not routine. Compiled autograd runs without a graph."""
    padding_idx = None if skipped_place < 0 else skipped_place
    kernel, formula = rows_gradient(ids, grad_output, len(weight), padding_idx)
    if not has_graph:
        return formula(torch.float32)
    with Destination(weight, running_node().next_functions[1][0], grad_output) as to:
        to.add_with(kernel, formula, partial=True)
    return to.result
