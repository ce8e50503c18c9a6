"""Each group of rows times its own matrix: the forward of experts, and their input's gradient."""

import functools

import torch
from torch import Tensor

from .. import _torch_internals as internals
from .._build import _extension
from . import _checks, _grouped, _reference, _rows


@functools.cache
def cuda_generation(device: torch.device) -> int | None:
    """A GPU's major compute capability, such as 9 for Hopper. None under ROCm."""
    return None if torch.version.cuda is None else torch.cuda.get_device_capability(device)[0]


def stays_on_device(rows: Tensor, matrices: Tensor, offs: Tensor) -> bool:
    """Whether torch has a kernel for these that reads the offsets on the GPU."""
    return (
        offs.is_cuda
        and cuda_generation(rows.device) in (9, 10)
        and rows.dtype == matrices.dtype == torch.bfloat16
        and 0 < rows.shape[0] < 2**31
        and matrices.shape[0] < 1024
        and all(size % 8 == 0 for size in matrices.shape[1:])
        and (matrices.is_contiguous() or matrices.mT.is_contiguous())
        and matrices.data_ptr() % 16 == 0
    )


def group_of_each_row(offs: Tensor, rows: Tensor) -> Tensor:
    """Rows past the last offset get `len(offs)`."""
    ends = _reference.clamped(offs, rows.shape[0]).to(rows.device)
    return torch.searchsorted(ends, torch.arange(rows.shape[0], device=rows.device), right=True)


def safe_offsets(offs: Tensor, rows: Tensor) -> Tensor:
    """Torch's kernel trusts its offsets, and takes int32. Those on the host have been checked."""
    count = rows.shape[0]
    return _reference.clamped(offs, count).int() if offs.is_cuda and count < 2**31 else offs


def checked_safe_offsets(offs: Tensor, rows: Tensor) -> Tensor:
    return safe_offsets(_checks.checked_offsets("offs", offs, len(rows), rows.device), rows)


def multiply(rows: Tensor, matrices: Tensor, offs: Tensor, bias: Tensor | None = None) -> Tensor:
    """For plain tensors of one dtype, and `safe_offsets`. Rows past the last offset give zeros."""
    if _extension.is_traced(rows):
        return torch.ops.fused_wgrad.grouped_mm(rows, matrices, offs, bias)
    if not stays_on_device(rows, matrices, offs):
        return multiply_each(rows, matrices, offs, bias)
    result = internals.grouped_mm(_reference.packed(rows), matrices, offs)
    if bias is not None:
        result += bias.index_select(0, group_of_each_row(offs, rows).clamp_(max=len(bias) - 1))
    if _extension.serves(result) and not internals.dispatch_mode_count():
        return _rows.zero_rows_past(result, offs)  # which torch leaves unwritten
    return result.masked_fill((group_of_each_row(offs, rows) == len(offs))[:, None], 0)


def multiply_each(
    rows: Tensor, matrices: Tensor, offs: Tensor, bias: Tensor | None = None
) -> Tensor:
    """`multiply`, from operations that autograd and torch.func know."""
    ranges = _grouped.group_rows(offs, len(rows))
    *groups, rest = rows.split([*(r.stop - r.start for r in ranges), len(rows) - ranges[-1].stop])
    if bias is None:
        parts = [group @ matrix for group, matrix in zip(groups, matrices, strict=True)]
    else:
        parts = [torch.addmm(*each) for each in zip(bias, groups, matrices, strict=True)]
    return torch.cat([*parts, parts[0].new_zeros(len(rest), matrices.shape[2])])


def products(input: Tensor, grad_output: Tensor, offs: Tensor, dtype: torch.dtype) -> Tensor:
    """Each group's `grad_output.T @ input`, from operations that autograd knows."""
    if _extension.is_traced(input):
        return torch.ops.fused_wgrad.grouped_products(input, grad_output, offs, dtype)
    ranges = _grouped.group_rows(offs, len(input))
    return torch.stack([_reference.product(input[r], grad_output[r], dtype) for r in ranges])
