"""Every kernel in plain PyTorch, for any device. Nothing here waits for the device."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, pairwise

import torch
from torch import Tensor
from torch.linalg import vector_norm

InvScale = Tensor | float | None

# Torch's CPU norm adds in one long chain, which drifts on large tensors. Short rows do not.
_ROW = 512
_SMALL = 16 * _ROW
_BF16_ROW = 4 * _ROW  # a bf16's square has 16 bits, so fp32 adds more of them before it rounds
# A widened copy of this many elements stays in the CPU's cache.
_BLOCK = 512 * _ROW
_TOKEN_GRAIN = 64
_PLAIN = (Tensor, torch.nn.Parameter)


def as_rows(tensor: Tensor) -> Tensor:
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _wide_dtype(tensor: Tensor) -> torch.dtype:
    return tensor.dtype if tensor.element_size() >= 4 else torch.float32


def packed(matrix: Tensor) -> Tensor:
    """`matrix`, or a copy of it, with contiguous rows from a 16-byte boundary."""
    matrix = matrix.resolve_neg().contiguous()
    return matrix.clone() if matrix.data_ptr() % 16 else matrix


def _in_whole_grains(input: Tensor, grad_output: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The factors of one or two products, whose sum is `grad_output.T @ input`.

    cuBLAS can silently leave out the tokens past a multiple of 64: csrc/core/blaslt/whole_grains.h.
    """
    left, right = as_rows(grad_output).t(), as_rows(input)
    whole = len(right) - len(right) % _TOKEN_GRAIN
    if right.is_cpu or whole in (0, len(right)):
        return [(left, right)]
    return [(left[:, :whole], right[:whole]), (left[:, whole:], right[whole:])]


def product(input: Tensor, grad_output: Tensor, dtype: torch.dtype) -> Tensor:
    """`grad_output.T @ input` in `dtype`, rounded once, from operations that autograd knows."""
    wide = torch.promote_types(dtype, _wide_dtype(input))
    with torch.autocast(input.device.type, enabled=False):
        parts = [a.mm(b) for a, b in _in_whole_grains(input.to(wide), grad_output.to(wide))]
    return sum(parts[1:], parts[0]).to(dtype)


def wgrad(input: Tensor, grad_output: Tensor, main_grad: Tensor, overwrite: bool) -> None:
    if input.numel() == 0:
        if overwrite:
            main_grad.zero_()
        return
    # On a GPU, a 16-bit addmm rounds more than once.
    dtype = input.dtype if input.is_cpu and main_grad.dtype == input.dtype else _wide_dtype(input)
    result, beta = main_grad.to(dtype), 0 if overwrite else 1
    for left, right in _in_whole_grains(input.to(dtype), grad_output.to(dtype)):
        result.addmm_(left, right, beta=beta)
        beta = 1
    if result is not main_grad:
        main_grad.copy_(result)


def column_sums(grad_output: Tensor) -> Tensor:
    return as_rows(grad_output).sum(0, dtype=_wide_dtype(grad_output))


def bias_grad(grad_output: Tensor, target: Tensor, overwrite: bool) -> None:
    (target.copy_ if overwrite else target.add_)(column_sums(grad_output))


def _widened(tensor: Tensor, inv_scale: InvScale) -> Tensor:
    wide = tensor.to(_wide_dtype(tensor))
    if isinstance(inv_scale, Tensor):
        return wide * inv_scale.reshape(()).to(wide.device)
    return wide if inv_scale is None else wide * inv_scale


def in_memory_order(tensor: Tensor) -> Tensor:
    """Contiguous, if the elements fill a range of memory."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def _sums_of_squares(rows: Tensor) -> Tensor:
    """In fp32, with no widened copy of the bf16 rows, which would take longer than the sum.

    Torch has one CPU kernel that can: the gradient of batch norm's weight is the sum of `dy * x`.
    """
    ones, channels = rows.new_ones(len(rows), dtype=torch.float32), rows.contiguous()[None]
    mean, wanted = torch.zeros_like(ones), [False, True, False]
    return torch.ops.aten.native_batch_norm_backward(
        channels, channels, ones, None, None, mean, ones, True, 0.0, wanted
    )[1]


def _row_norms(tensor: Tensor, order: float, inv_scale: InvScale) -> Tensor:
    """A short vector that has the same norm as a large tensor."""
    tensor = in_memory_order(tensor)
    is_cpu_bf16 = tensor.is_cpu and tensor.dtype is torch.bfloat16 and type(tensor) in _PLAIN
    in_one_pass = is_cpu_bf16 and order == 2 and inv_scale is None
    row = _BF16_ROW if in_one_pass else _ROW
    rest = tensor.numel() % row
    if rest:
        whole, tail = tensor.reshape(-1).split([tensor.numel() - rest, rest])
        return torch.cat([_row_norms(whole, order, inv_scale), _widened(tail, inv_scale).abs()])
    rows = tensor.reshape(-1, row)
    if in_one_pass:
        return _sums_of_squares(rows).sqrt()
    if inv_scale is None and rows.element_size() >= 4:
        return vector_norm(rows, order, 1)
    if rows.numel() <= _BLOCK or not rows.is_cpu:
        return vector_norm(_widened(rows, inv_scale), order, 1)
    return torch.cat([_row_norms(part, order, inv_scale) for part in rows.split(_BLOCK // _ROW)])


def combine(values: Tensor, order: float) -> Tensor:
    """The norm along the last dimension."""
    if values.shape[-1] == 0:
        return values.real.new_zeros(values.shape[:-1])
    if order == 2 and not values.is_complex():
        return values.square().sum(-1).sqrt()  # sum adds pairwise
    return vector_norm(values, order, -1)


def _norms_of_one_shape(tensors: list[Tensor], order: float, inv_scale: InvScale) -> Tensor:
    size = tensors[0].numel()
    if size > _SMALL and order != 0:
        return combine(torch.stack([_row_norms(t, order, inv_scale) for t in tensors]), order)
    # A call for each small tensor would cost more than copying them side by side.
    count = max(_BLOCK // max(size, 1), 1)
    stacks = (torch.stack(tensors[i : i + count]) for i in range(0, len(tensors), count))
    rows = (_widened(stack.reshape(len(stack), size), inv_scale) for stack in stacks)
    return torch.cat([combine(block, order) for block in rows])


def norms(tensors: Sequence[Tensor], order: float, inv_scale: InvScale) -> Tensor:
    """The fp32 norm of each of these tensors, which share a device, a dtype and a layout."""
    if tensors[0].is_sparse:
        tensors = [tensor.coalesce().values() for tensor in tensors]
    by_shape = defaultdict(list)
    for index, tensor in enumerate(tensors):
        by_shape[tensor.shape].append(index)
    groups = list(by_shape.values())
    results = [
        _norms_of_one_shape([tensors[i] for i in group], order, inv_scale) for group in groups
    ]
    return in_order(groups, results, tensors[0].device).float()


def in_order(
    groups: Sequence[list[int]], results: Sequence[Tensor], device: torch.device
) -> Tensor:
    """One vector, from a vector of results for each group of indices."""
    if len(results) == 1:
        return results[0].to(device)
    joined = torch.cat([result.to(device) for result in results])
    indices = list(chain.from_iterable(groups))
    places = sorted(range(len(indices)), key=indices.__getitem__)
    if joined.is_cpu:
        return joined[places]
    parts = joined.unbind()  # sending the places to the device would wait for it
    return torch.stack([parts[place] for place in places])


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
