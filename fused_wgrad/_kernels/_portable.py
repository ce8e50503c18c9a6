"""Launches the experts' portable kernels: which tensors they take, and in which tiles."""

import functools
import importlib.util
import math
import os
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import _torch_internals as internals
from .._build import _extension

NEEDS = "fp32, fp16 or bf16 tensors, Triton, and an AMD GPU or an NVIDIA one from Ampere on"

_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def _has_triton() -> bool:
    """A torch for the CPU comes without it, and so does one built from source."""
    return importlib.util.find_spec("triton") is not None


@functools.cache
def _kernels() -> ModuleType:
    from . import _portable_kernels

    return _portable_kernels


@functools.cache
def cuda_generation(device: torch.device) -> int | None:
    """A GPU's major compute capability, such as 9 for Hopper. None under ROCm, and for the CPU."""
    is_nvidia = device.type == "cuda" and torch.version.cuda is not None
    return torch.cuda.get_device_capability(device)[0] if is_nvidia else None


def takes(backend: str, first: Tensor, *others: Tensor) -> bool:
    """Whether the kernels run these tensors. In Triton's interpreter, they run on the CPU."""
    if _INTERPRETED:
        has_device = first.is_cpu and backend == "portable"
    else:
        has_device = first.is_cuda and (cuda_generation(first.device) or 8) >= 8
    return (
        has_device
        and backend in ("auto", "portable")
        and first.dtype in _extension.KERNEL_DTYPES
        and all(type(tensor) in _extension.PLAIN_TYPES for tensor in (first, *others))
        and _has_triton()
    )


def _options(operand: Tensor, side: int, *, is_wgrad: bool) -> dict[str, Any]:
    """`side` is the shorter one of a group's matrix. No timing decides, so the bits never vary."""
    side, is_nvidia = 128 if side > 64 else 64, cuda_generation(operand.device) is not None
    precision, warps = "ieee", side // 16
    if operand.dtype is torch.float32:
        depth, stages = 16, 3 if is_nvidia else 2
        if is_nvidia and torch.backends.cuda.matmul.fp32_precision == "tf32":
            precision = "tf32"
    elif is_nvidia:  # the fastest on an H100, and within any other's 99 KB of shared memory
        depth, stages, warps = (32, 4, 4) if is_wgrad else (64, 3, 4)
    else:  # AMD's have 64 KB
        depth, stages = 64, 2
    tile = {"HEIGHT": side, "WIDTH": side, "DEPTH": depth}
    return {"PRECISION": precision, **tile, "num_warps": warps, "num_stages": stages}


def on_device(values: Tensor, device: torch.device) -> Tensor:
    """int64 values from the host travel as a kernel's parameters, which a captured graph keeps."""
    if values.device == device:
        return values
    return _extension.load().upload(values.tolist(), device)


def _in_memory(tensor: Tensor) -> Tensor:
    """Autograd passes some gradients with a lazy sign, or as zeros that have no memory."""
    return (
        tensor.new_zeros(tensor.shape) if internals.is_zero_tensor(tensor) else tensor.resolve_neg()
    )


def _with_contiguous_rows(matrix: Tensor) -> Tensor:
    matrix = _in_memory(matrix)
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def wgrad(
    input: Tensor,
    grad_output: Tensor,
    main_grad: Tensor | Sequence[Tensor],
    offs: Tensor,
    overwrite: bool,
    sq_norm: Tensor | None,
) -> None:
    """`grouped_wgrad_accumulate`, for checked matrices and a contiguous `sq_norm`."""
    gradients = [main_grad] if isinstance(main_grad, Tensor) else list(main_grad)
    torch.autograd.graph.increment_version(gradients)
    if gradients[0].stride(-2) == 1 and gradients[0].stride(-1) != 1:
        input, grad_output, gradients = grad_output, input, [each.mT for each in gradients]
    input, grad_output = _with_contiguous_rows(input), _with_contiguous_rows(grad_output)
    (tokens, width), height, groups = input.shape, grad_output.shape[1], offs.shape[0]
    options = _options(input, min(height, width), is_wgrad=True)
    tiles = -(-height // options["HEIGHT"]) * -(-width // options["WIDTH"])
    squares = None if sq_norm is None else sq_norm.new_empty(groups, tiles)
    ends = on_device(offs, input.device)
    sizes = tokens, height, width, input.stride(0), grad_output.stride(0)
    with torch.cuda.device(input.get_device()):
        for gradient, addresses, alignment in _by_layout(gradients) if tiles else ():
            strides = gradient.stride() if addresses is None else (0, *gradient.stride())
            pointers = input, grad_output, gradient, addresses, ends, squares
            _kernels().grouped_wgrad[(groups * tiles,)](
                *pointers, *sizes, *strides, int(bool(overwrite)), alignment, **options
            )
    if sq_norm is not None and squares is not None:
        torch.sum(squares, 1, out=sq_norm.detach().view(groups))


def _by_layout(gradients: list[Tensor]) -> list[tuple[Tensor, Tensor | None, int]]:
    """For each launch: one of its gradients, a table of their addresses, and their alignment."""
    if gradients[0].dim() == 3:
        return [(gradients[0], None, 1)]
    launches: list[tuple[Tensor, Tensor | None, int]] = []
    layouts = [(each.dtype, each.stride()) for each in gradients]
    for layout in dict.fromkeys(layouts):
        pairs = zip(gradients, layouts, strict=True)
        addresses = [each.data_ptr() if its == layout else 0 for each, its in pairs]
        one = gradients[layouts.index(layout)]
        table = on_device(torch.tensor(addresses, device="cpu"), one.device)
        launches.append((one, table, math.gcd(16, *addresses)))
    return launches


def multiply(rows: Tensor, matrices: Tensor, offs: Tensor, bias: Tensor | None) -> Tensor:
    """Each group of rows times its matrix. `offs` has been checked or clamped."""
    rows, matrices = _with_contiguous_rows(rows), _in_memory(matrices)
    bias = None if bias is None else _in_memory(bias).contiguous()
    tokens, (groups, depth, width) = rows.shape[0], matrices.shape
    output = rows.new_empty(tokens, width)
    if output.numel() == 0:
        return output
    options = _options(rows, min(depth, width), is_wgrad=False)
    tile_rows = tokens // options["HEIGHT"] + groups + 1
    sizes = tokens, groups, tile_rows, depth, width, rows.stride(0), *matrices.stride()
    with torch.cuda.device(rows.get_device()):
        _kernels().grouped_multiply[(tile_rows * -(-width // options["WIDTH"]),)](
            rows, matrices, bias, on_device(offs, rows.device), output, *sizes, **options
        )
    return output
