"""What a layer of experts adds to its parameters' gradients, whether it is compiled or not."""

from functools import partial

import torch
from torch import Tensor

from .._kernels import _grouped, _grouped_mm, _reference, _rows
from ._destination import Formula, Kernel, is_plain


def ordered_factors(input: Tensor, grad_output: Tensor, transposed: bool) -> tuple[Tensor, Tensor]:
    """In the order in which their grouped product has the weight's shape."""
    if is_plain(grad_output):  # a copy costs less than reading the offsets on the host
        input, grad_output = _reference.packed(input), _reference.packed(grad_output)
    return (grad_output, input) if transposed else (input, grad_output)


def needs_fp32_buffer(grad_output: Tensor, offs: Tensor) -> bool:
    """The Hopper kernel writes only fp32, and going through that saves a wait for the offsets."""
    return (
        offs.is_cuda
        and grad_output.dtype is torch.bfloat16
        and _grouped_mm.cuda_generation(offs.device) == 9
    )


def weight_gradient(factors: tuple[Tensor, Tensor], offs: Tensor) -> tuple[Kernel, Formula]:
    def kernel(buffer: Tensor, overwrite: bool, sq_norm: Tensor | None) -> bool:
        sums = None if sq_norm is None else sq_norm.new_empty(len(offs))
        has_sums = _grouped.accumulate(*factors, buffer, offs, overwrite, sums)
        if has_sums and sums is not None:
            torch.sum(sums, 0, out=sq_norm)
        return has_sums

    return kernel, lambda dtype: _grouped_mm.products(*factors, offs, dtype)


def bias_gradient(grad_output: Tensor, offs: Tensor) -> tuple[Kernel, Formula]:
    groups = partial(_grouped_mm.group_of_each_row, offs, grad_output)
    return (
        lambda buffer, overwrite, _: _rows.add_rows(grad_output, groups(), buffer, overwrite),
        lambda dtype: _rows.row_sums(grad_output.to(dtype), groups(), len(offs)),
    )
