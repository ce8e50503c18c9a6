"""FP8 copies of a matrix, and their products. csrc/core/fp8.h describes the layout.

CPU tensors and empty ones take plain PyTorch, which gives the same FP8 bits.
"""

import functools

import torch
from torch import Tensor

from .._build import _extension
from ._reference import packed

GRAIN = 128  # the core's kFp8Grain
_LEAST_MAXIMUM = 2.0**-116  # the core's kLeastMaximum

# A copy, its transpose, and their scale. A layout that was not asked for has no rows.
Quantized = tuple[Tensor, Tensor, Tensor]
# `left` and its scale, then `right` and its scale.
Operands = tuple[Tensor, Tensor, Tensor, Tensor]


@functools.cache
def find_dtype(device: torch.device) -> torch.dtype | None:
    """The FP8 format that this device multiplies."""
    if device.type != "cuda":
        return torch.float8_e4m3fn
    gpu = torch.cuda.get_device_properties(device)
    if not torch.version.hip:
        return torch.float8_e4m3fn if (gpu.major, gpu.minor) >= (8, 9) else None
    if gpu.gcnArchName.startswith("gfx942"):
        return torch.float8_e4m3fnuz
    return torch.float8_e4m3fn if gpu.gcnArchName.startswith(("gfx95", "gfx12")) else None


def dtype_on(device: torch.device) -> torch.dtype:
    if (dtype := find_dtype(device)) is None:
        raise RuntimeError(
            f"fp8=True needs FP8 tensor cores, and {torch.cuda.get_device_name(device)} has none. "
            "NVIDIA's GPUs have them from sm_89 on, and so do AMD's gfx942, gfx950 and gfx12. "
            "Convert without fp8=True."
        )
    return dtype


def empty_quantized(matrix: Tensor, copy: bool, transposed: bool) -> Quantized:
    rows, columns = matrix.shape
    dtype = dtype_on(matrix.device)
    return (
        matrix.new_empty((rows if copy else 0, _padded(columns)), dtype=dtype),
        matrix.new_empty((columns if transposed else 0, _padded(rows)), dtype=dtype),
        matrix.new_empty(2, dtype=torch.float32),
    )


def _padded(size: int) -> int:
    return (size + GRAIN - 1) // GRAIN * GRAIN


def quantize(matrix: Tensor, largest: Tensor | None, copy: bool, transposed: bool) -> Quantized:
    """`matrix` has a multiple of 8 columns. Given its `largest` magnitude, this reads it once."""
    results = empty_quantized(matrix, copy, transposed)
    quantize_into(matrix, largest, *results)
    return results


def quantize_into(matrix: Tensor, largest: Tensor | None, *results: Tensor) -> None:
    if _extension.serves(matrix) and matrix.numel() > 0:
        _extension.load().quantize(packed(matrix), largest, *results)
    else:
        _quantize_reference(matrix, largest, *results)


def _quantize_reference(
    matrix: Tensor, largest: Tensor | None, copy: Tensor, transposed: Tensor, scale: Tensor
) -> None:
    if largest is None:
        largest = matrix.abs().amax() if len(matrix) else matrix.new_ones(())
    largest = largest.float().clamp(_LEAST_MAXIMUM)
    limit = torch.finfo(copy.dtype).max
    factor = torch.full_like(largest, limit) / largest  # `limit / largest` would round twice
    torch.stack([factor.reciprocal(), largest], out=scale)
    values = (matrix.float() * factor).clamp_(-limit, limit).to(copy.dtype)
    for result, source in ((copy, values), (transposed, values.t())):
        if len(result):
            result.zero_()[:, : source.shape[1]] = source


def product(
    operands: Operands, dtype: torch.dtype, bias: Tensor | None = None, fast: bool = False
) -> Tensor:
    """`left @ right.T + bias`. `right` has a multiple of 16 rows. `fast` is fast accumulation."""
    left, _, right, _ = operands
    output = left.new_empty((len(left), len(right)), dtype=dtype)
    # The library's bias has 16 bits.
    inner = None if bias is None or dtype is torch.float32 else packed(bias.to(dtype))
    multiply(operands, output, inner, True, fast)
    return output if bias is None or inner is not None else output.add_(bias)


def accumulate(operands: Operands, gradient: Tensor, overwrite: bool) -> None:
    """Adds `left @ right.T` to `gradient`, in place."""
    if gradient.is_contiguous() and gradient.data_ptr() % 16 == 0:
        multiply(operands, gradient, None, overwrite, False)
    else:
        (gradient.copy_ if overwrite else gradient.add_)(product(operands, torch.float32))


def multiply(
    operands: Operands, output: Tensor, bias: Tensor | None, overwrite: bool, fast: bool
) -> None:
    left, left_scale, right, right_scale = operands
    if _extension.serves(output) and left.numel() > 0:
        if not _extension.load().multiply_fp8(
            *map(packed, operands), output, bias, overwrite, fast
        ):
            raise RuntimeError(
                f"the GEMM library has no FP8 algorithm for {tuple(left.shape)} by "
                f"{tuple(right.shape)} into {output.dtype}. Convert without fp8=True."
            )
        return
    with torch.autocast(output.device.type, enabled=False):
        result = left.float().mm(right.float().t()).mul_(left_scale[0] * right_scale[0])
    (output.copy_ if overwrite else output.add_)(result if bias is None else result.add_(bias))
