"""apex's calls, with its signatures and results, on our kernels.

`chunk_size` is apex's launch geometry. Our kernels choose their own, so it is ignored.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._kernels import _checks, _norm, _scale, _wgrad

TensorLists = Sequence[Sequence[Tensor]]
NormPair = tuple[Tensor, Tensor]


def wgrad_gemm_accum_fp32(input: Tensor, d_output: Tensor, d_weight: Tensor) -> None:
    """Adds `d_output.T @ input` to an fp32 `d_weight`."""
    _accumulate(input, d_output, d_weight, (torch.float32,))


def wgrad_gemm_accum_fp16(input: Tensor, d_output: Tensor, d_weight: Tensor) -> None:
    """Adds `d_output.T @ input` to an fp16 or bf16 `d_weight`."""
    _accumulate(input, d_output, d_weight, (torch.float16, torch.bfloat16))


def _accumulate(
    input: Tensor, d_output: Tensor, d_weight: Tensor, dtypes: tuple[torch.dtype, ...]
) -> None:
    _checks.check_tensor("d_weight", d_weight)
    if d_weight.dtype not in dtypes:
        expected = " or ".join(map(str, dtypes))
        raise TypeError(f"d_weight has dtype {d_weight.dtype}: expected {expected}")
    _wgrad.wgrad_accumulate(input, d_output, d_weight)


def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, per_tensor: bool | None = None
) -> NormPair:
    """The norm of `[tensors]`, as `(1,)`, and of each, as `(N,)`, or `(0,)` if not asked for."""
    (tensors,) = _unpack(tensor_lists, 1)
    return _norms(tensors, per_tensor, None, noop_flag)


def multi_tensor_unscale_l2norm(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: TensorLists,
    inv_scale: Tensor,
    per_tensor: bool | None = None,
) -> NormPair:
    """The norms of `x * inv_scale`. The tensors are not changed."""
    (tensors,) = _unpack(tensor_lists, 1)
    return _norms(tensors, per_tensor, inv_scale, noop_flag)


def multi_tensor_l2norm_mp(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, per_tensor: bool | None = None
) -> NormPair:
    """As `multi_tensor_l2norm`, but gives zeros if the flag is set already."""
    _checks.check_tensor("noop_flag", noop_flag)
    skipped = noop_flag.bool()  # kept on the device: branching on it would wait for the GPU
    total, each = multi_tensor_l2norm(chunk_size, noop_flag, tensor_lists, per_tensor)
    skipped = skipped.reshape(())
    return total.masked_fill(skipped, 0), each.masked_fill(skipped, 0)


def multi_tensor_l2norm_scale(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: TensorLists,
    scale: Tensor | float,
    per_tensor: bool | None = None,
) -> NormPair:
    """As `multi_tensor_scale`, and returns the norms of the sources before scaling."""
    sources, destinations = _unpack(tensor_lists, 2)
    factor = _as_number(scale)
    _scale.check(sources, destinations, factor, noop_flag)
    norms = _norms(sources, per_tensor, None, noop_flag)
    _scale.scale(sources, destinations, factor)
    return norms


def multi_tensor_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, scale: Tensor | float
) -> None:
    """For `[sources, destinations]`, sets each destination to its source times `scale`."""
    sources, destinations = _unpack(tensor_lists, 2)
    _scale.scale(sources, destinations, _as_number(scale), noop_flag)


def _unpack(tensor_lists: TensorLists, count: int) -> list[list[Tensor]]:
    if any(isinstance(tensors, Tensor) for tensors in tensor_lists):
        raise TypeError(f"tensor_lists holds a tensor: expected {count} list(s) of tensors")
    if len(tensor_lists) != count:
        raise ValueError(f"tensor_lists holds {len(tensor_lists)} list(s): expected {count}")
    return [list(tensors) for tensors in tensor_lists]


def _as_number(scale: Tensor | float) -> float:
    if not isinstance(scale, Tensor):
        return scale
    if scale.numel() != 1:
        raise ValueError(f"scale has shape {tuple(scale.shape)}: expected one element")
    return float(scale)  # waits for the device, as apex's binding does


def _norms(
    tensors: list[Tensor], per_tensor: bool | None, inv_scale: Tensor | None, noop_flag: Tensor
) -> NormPair:
    total, each = _norm.l2_norm(
        tensors, per_tensor=bool(per_tensor), inv_scale=inv_scale, found_inf=noop_flag
    )
    return total.reshape(1), total.new_empty(0) if each is None else each


class MultiTensorApply:
    """Calls a multi-tensor operation with a fixed `chunk_size`."""

    available = True

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def __call__(
        self, op: Callable[..., Any], noop_flag: Tensor, tensor_lists: TensorLists, *args: Any
    ) -> Any:
        return op(self.chunk_size, noop_flag, tensor_lists, *args)


multi_tensor_applier = MultiTensorApply(65536)
