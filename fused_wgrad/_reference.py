"""Every kernel in plain PyTorch, for any device. Nothing here waits for the device."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

InvScale = Tensor | float | None

# Torch's CPU norm adds in one long chain, which drifts on large tensors. Short rows do not.
_ROW = 512
# A widened copy of this many elements stays in the CPU's cache.
_BLOCK = 512 * _ROW


def as_rows(tensor: Tensor) -> Tensor:
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _wide_dtype(tensor: Tensor) -> torch.dtype:
    return tensor.dtype if tensor.element_size() >= 4 else torch.float32


def wgrad(input: Tensor, grad_output: Tensor, main_grad: Tensor, overwrite: bool) -> None:
    left, right = as_rows(grad_output).t(), as_rows(input)
    beta = 0 if overwrite else 1
    if right.shape[0] == 0:
        if overwrite:
            main_grad.zero_()
    elif main_grad.dtype == right.dtype:
        main_grad.addmm_(left, right, beta=beta)
    elif right.dtype == torch.float64:
        main_grad.copy_(main_grad.double().addmm_(left, right, beta=beta))
    else:
        main_grad.addmm_(left.float(), right.float(), beta=beta)


def bias_grad(grad_output: Tensor, target: Tensor, overwrite: bool) -> None:
    sums = as_rows(grad_output).sum(0, dtype=_wide_dtype(grad_output))
    if overwrite:
        target.copy_(sums)
    else:
        target.add_(sums)


def _widened(tensor: Tensor, inv_scale: InvScale) -> Tensor:
    wide = tensor.to(_wide_dtype(tensor))
    if isinstance(inv_scale, Tensor):
        return wide * inv_scale.reshape(()).to(wide.device)
    return wide if inv_scale is None else wide * inv_scale


def _in_memory_order(tensor: Tensor) -> Tensor:
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return tensor.reshape(-1)


def _row_norms(flat: Tensor, order: float, inv_scale: InvScale) -> Iterator[Tensor]:
    whole = flat.numel() // _ROW * _ROW
    needs_copy = flat.element_size() < 4 or inv_scale is not None
    rows = (flat if whole == flat.numel() else flat[:whole]).view(-1, _ROW)
    for block in rows.split(_BLOCK // _ROW) if needs_copy and flat.is_cpu else [rows]:
        yield torch.linalg.vector_norm(_widened(block, inv_scale), order, dim=1)
    if whole < flat.numel():
        yield torch.linalg.vector_norm(_widened(flat[whole:], inv_scale), order).reshape(1)


def combine(norms: Tensor, order: float) -> Tensor:
    """The norm of tensors that have these norms."""
    if norms.numel() == 0:
        return norms.new_zeros(())
    if order == 2:
        return norms.square().sum().sqrt()  # sum adds pairwise
    return torch.linalg.vector_norm(norms, order)


def norm(tensor: Tensor, order: float, inv_scale: InvScale) -> Tensor:
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    if tensor.numel() == 0:
        return tensor.new_zeros((), dtype=torch.float32)
    if tensor.numel() <= _ROW or order == 0:
        return torch.linalg.vector_norm(_widened(tensor, inv_scale), order).float()
    rows = list(_row_norms(_in_memory_order(tensor), order, inv_scale))
    return combine(rows[0] if len(rows) == 1 else torch.cat(rows), order).float()


def norms(tensors: Sequence[Tensor], order: float, inv_scale: InvScale) -> Tensor:
    """The fp32 norm of each of these tensors, which share a device and a dtype."""
    results: dict[int, Tensor] = {}
    if inv_scale is None and tensors[0].dtype in (torch.float32, torch.float16, torch.bfloat16):
        small = [i for i, t in enumerate(tensors) if 0 < t.numel() <= _ROW and not t.is_sparse]
        if small:
            found = torch._foreach_norm([tensors[i] for i in small], order, dtype=torch.float32)
            results = dict(zip(small, found, strict=True))
    return torch.stack(
        [results[i] if i in results else norm(t, order, inv_scale) for i, t in enumerate(tensors)]
    )


def clamped(offsets: Tensor, limit: int) -> Tensor:
    """Each offset, moved to lie between the one before it (or zero) and `limit`."""
    return offsets.long().clamp(0, limit).cummax(0).values


def segment_norms(flat: Tensor, offsets: Tensor, inv_scale: InvScale) -> Tensor:
    if len(offsets) == 1:
        return flat.new_zeros(0, dtype=torch.float32)
    if offsets.is_cpu:
        return norms([flat[start:end] for start, end in pairwise(offsets.tolist())], 2, inv_scale)
    squares = _widened(flat, inv_scale).double().square()
    bounds = clamped(offsets, len(flat))
    return torch.segment_reduce(squares, "sum", offsets=bounds, unsafe=True).float().sqrt()


def flag_non_finite(value: Tensor, found_inf: Tensor | None) -> None:
    if found_inf is not None:
        found_inf.masked_fill_(~value.isfinite().all().to(found_inf.device), 1)


def clip(tensors: Sequence[Tensor], total: Tensor, max_norm: float) -> None:
    """For tensors that share a device and a dtype."""
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0).to(tensors[0].device)
    if type(factor) is Tensor and factor.is_cpu and factor == 1:
        return
    torch._foreach_mul_(list(tensors), factor)
