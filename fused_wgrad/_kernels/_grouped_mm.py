"""Each group of rows times its own matrix: the forward of experts, and their input's gradient."""

import torch
from torch import Tensor

from .. import _torch_internals as internals
from .._build import _extension
from . import _checks, _grouped, _portable, _reference, _rows


def suits_torch(rows: Tensor, matrices: Tensor, offs: Tensor, bias: Tensor | None) -> bool:
    """Whether torch has a kernel for these that reads the offsets on the GPU."""
    return (
        offs.is_cuda
        and bias is None
        and _portable.cuda_generation(rows.device) in (9, 10)
        and _extension.default_backend() != "portable"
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
    """The kernels trust their offsets, and torch's takes int32. The host's have been checked."""
    count = rows.shape[0]
    if not offs.is_cuda:
        return offs
    return _reference.clamped(offs, count).to(torch.int32 if count < 2**31 else torch.int64)


def checked_safe_offsets(offs: Tensor, rows: Tensor) -> Tensor:
    return safe_offsets(_checks.checked_offsets("offs", offs, len(rows), rows.device), rows)


def multiply(rows: Tensor, matrices: Tensor, offs: Tensor, bias: Tensor | None = None) -> Tensor:
    """For plain tensors of one dtype, and `safe_offsets`. Rows past the last offset give zeros."""
    # A dispatch mode, such as selective checkpointing's, would not see a Triton kernel either.
    is_watched = internals.dispatch_mode_count() and rows.is_cuda
    if _extension.is_traced(rows) or (is_watched and not suits_torch(rows, matrices, offs, bias)):
        return torch.ops.fused_wgrad.grouped_mm(rows, matrices, offs, bias)
    return launch(rows, matrices, offs, bias)


def launch(rows: Tensor, matrices: Tensor, offs: Tensor, bias: Tensor | None) -> Tensor:
    """`multiply`, on real tensors."""
    if suits_torch(rows, matrices, offs, bias):
        result = internals.grouped_mm(_reference.packed(rows), matrices, offs)
        if internals.dispatch_mode_count():
            return result.masked_fill((group_of_each_row(offs, rows) == len(offs))[:, None], 0)
        return _rows.zero_rows_past(result, offs)  # which torch leaves unwritten
    if _portable.takes(_extension.default_backend(), rows, matrices):
        return _portable.multiply(rows, matrices, offs, bias)
    return multiply_each(rows, matrices, offs, bias)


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
