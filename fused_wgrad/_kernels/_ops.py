"""The kernels as torch operators, which is how `torch.compile` sees them.

Eager calls go straight to the extension: an operator written in Python costs more than a launch.
"""

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from . import _checks, _grouped, _grouped_mm, _norm, _wgrad


@custom_op("fused_wgrad::wgrad_accumulate", mutates_args=("main_grad", "bias_grad", "sq_norm"))
def _wgrad_accumulate(
    input: Tensor,
    grad_output: Tensor,
    main_grad: Tensor,
    bias_grad: Tensor | None,
    sq_norm: Tensor | None,
    overwrite: bool,
    backend: str,
    sm_margin: int,
) -> None:
    options: Any = {"overwrite": overwrite, "backend": backend, "sm_margin": sm_margin}
    outputs: Any = {"bias_grad": bias_grad, "sq_norm": sq_norm}
    _wgrad.wgrad_accumulate(input, grad_output, main_grad, **outputs, **options)


@_wgrad_accumulate.register_fake
def _(input: Tensor, grad_output: Tensor, main_grad: Tensor, *options: Any) -> None:
    shape = _checks.check_operands(input, grad_output, *options[-2:])
    _checks.check_gradient("main_grad", main_grad, shape, input)


@custom_op("fused_wgrad::grouped_wgrad_accumulate", mutates_args=("main_grads", "sq_norm"))
def _grouped_wgrad_accumulate(
    input: Tensor,
    grad_output: Tensor,
    main_grads: list[Tensor],
    stacked: bool,
    offs: Tensor,
    sq_norm: Tensor | None,
    overwrite: bool,
    backend: str,
    sm_margin: int,
) -> None:
    options: Any = {"overwrite": overwrite, "backend": backend, "sm_margin": sm_margin}
    main_grad = main_grads[0] if stacked else main_grads
    _grouped.grouped_wgrad_accumulate(
        input, grad_output, main_grad, offs, sq_norm=sq_norm, **options
    )


@custom_op("fused_wgrad::grouped_mm", mutates_args=())
def _multiply(rows: Tensor, matrices: Tensor, offs: Tensor, bias: Tensor | None) -> Tensor:
    offs = _grouped_mm.checked_safe_offsets(offs, rows)
    return _grouped_mm.launch(rows, matrices, offs, bias)


@_multiply.register_fake
def _(rows: Tensor, matrices: Tensor, offs: Tensor, bias: Tensor | None) -> Tensor:
    return rows.new_empty(rows.shape[0], matrices.shape[2])


def _empty_products(input: Tensor, grad_output: Tensor, offs: Tensor, dtype: torch.dtype) -> Tensor:
    return input.new_empty(offs.shape[0], grad_output.shape[1], input.shape[1], dtype=dtype)


@custom_op("fused_wgrad::grouped_products", mutates_args=())
def _products(input: Tensor, grad_output: Tensor, offs: Tensor, dtype: torch.dtype) -> Tensor:
    result = _empty_products(input, grad_output, offs, dtype)
    _grouped.accumulate(input, grad_output, result, offs, overwrite=True)
    return result


_products.register_fake(_empty_products)


def _joined(factor: float, factor_tensor: Tensor | None) -> Tensor | float | None:
    if factor_tensor is None:
        return None if factor == 1 else factor
    return factor_tensor if factor == 1 else factor_tensor * factor


@custom_op("fused_wgrad::norms", mutates_args=())
def _norms(
    tensors: list[Tensor], order: float, factor: float, factor_tensor: Tensor | None
) -> Tensor:
    return _norm.norm_of_each(tensors, order, _joined(factor, factor_tensor))


@_norms.register_fake
def _(tensors: list[Tensor], order: float, factor: float, factor_tensor: Tensor | None) -> Tensor:
    return tensors[0].new_empty(len(tensors), dtype=torch.float32)


@custom_op("fused_wgrad::segment_norms", mutates_args=())
def _segment_norms(
    flat: Tensor, offsets: Tensor, factor: float, factor_tensor: Tensor | None
) -> Tensor:
    each = _norm.segment_l2_norm(flat, offsets, inv_scale=_joined(factor, factor_tensor)).per_tensor
    assert each is not None
    return each


@_segment_norms.register_fake
def _(flat: Tensor, offsets: Tensor, factor: float, factor_tensor: Tensor | None) -> Tensor:
    return flat.new_empty(offsets.shape[0] - 1, dtype=torch.float32)


@custom_op("fused_wgrad::clip_", mutates_args=("tensors",))
def _clip(tensors: list[Tensor], total: Tensor, max_norm: float) -> None:
    _norm.clip_(tensors, total, max_norm)
