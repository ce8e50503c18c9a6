"""A layer of experts, whose backward accumulates all their gradients in one GEMM."""

from typing import Any

import torch
from torch import Tensor, nn

from .._grads import _destination, _ledger
from .._grads._destination import InPlace, Route, is_plain
from .._kernels import _checks, _grouped, _reference
from ._autocast import autocast_operands


class GroupedLinear(nn.Module):
    """`num_groups` linear maps without bias. `weight` is `(num_groups, out_features, in_features)`.

    Call it as `layer(input, offs)`, with `(tokens, in_features)` sorted by group and each group's
    end row. Rows past the last offset give zeros. Gradients go where `Linear` puts them.
    """

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if min(num_groups, in_features, out_features) < 1:
            raise ValueError(
                f"the sizes are {(num_groups, in_features, out_features)}: expected 1 or more"
            )
        self.num_groups, self.in_features, self.out_features = num_groups, in_features, out_features
        self.weight = nn.Parameter(
            torch.empty(num_groups, out_features, in_features, device=device, dtype=dtype)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each group as `nn.Linear` would be."""
        bound = self.in_features**-0.5
        nn.init.uniform_(self.weight, -bound, bound)

    def extra_repr(self) -> str:
        names = ("num_groups", "in_features", "out_features")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def forward(self, input: Tensor, offs: Tensor) -> Tensor:
        if torch.compiler.is_dynamo_compiling():  # backward decides at run time, outside the graph
            return torch.compiler.disable(_grouped_linear)(input, self.weight, offs)
        return _grouped_linear(input, self.weight, offs)


def _grouped_linear(input: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    groups, _, in_features = weight.shape
    _checks.check_tensor("input", input, weight.device)
    if input.dim() != 2 or input.shape[1] != in_features:
        raise ValueError(f"input has shape {tuple(input.shape)}: expected (tokens, {in_features})")
    offs = _checks.checked_offsets("offs", offs, len(input), input.device)
    if len(offs) != groups:
        raise ValueError(f"offs has {len(offs)} elements: expected one for each of {groups} groups")
    transformed = (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )
    if transformed or not (is_plain(input) and is_plain(weight)):
        return _multiply_each(input, weight.mT, offs)
    return _FusedGroupedLinear.apply(*autocast_operands(input, weight), weight, offs)


def _multiply_each(rows: Tensor, matrices: Tensor, offs: Tensor) -> Tensor:
    """Each group's rows times its matrix, in operations that autograd and torch.func know."""
    ranges = _grouped.group_rows(offs, len(rows))
    parts = [rows[group] @ matrix for group, matrix in zip(ranges, matrices, strict=True)]
    rest = parts[0].new_zeros(len(rows) - ranges[-1].stop, matrices.shape[2])
    return torch.cat([*parts, rest])


def _has_grouped_mm(rows: Tensor, matrices: Tensor) -> bool:
    """Whether torch has a kernel for these that reads the offsets on the GPU."""
    return (
        rows.is_cuda
        and torch.version.cuda is not None
        and torch.cuda.get_device_capability(rows.device)[0] in (9, 10)
        and rows.dtype == matrices.dtype == torch.bfloat16
        and is_plain(rows)
        and len(rows) > 0
        and len(matrices) < 1024
        and all(size % 8 == 0 for size in matrices.shape[1:])
        and (matrices.is_contiguous() or matrices.mT.is_contiguous())
        and matrices.data_ptr() % 16 == 0
    )


def _packed(rows: Tensor) -> Tensor:
    """A copy, if need be, costs less than losing the kernels that read the offsets on the GPU."""
    if not is_plain(rows) or (rows.is_contiguous() and rows.data_ptr() % 16 == 0):
        return rows
    return rows.clone(memory_format=torch.contiguous_format)


def _multiply(rows: Tensor, matrices: Tensor, offs: Tensor) -> Tensor:
    if not _has_grouped_mm(rows, matrices) or offs.is_cpu:
        return _multiply_each(rows, matrices, offs)
    ends = _reference.clamped(offs, len(rows)).int()
    # Torch leaves the rows past the last offset unwritten.
    unwritten = torch.arange(len(rows), device=rows.device) >= ends[-1]
    return torch._grouped_mm(_packed(rows), matrices, ends).masked_fill_(unwritten[:, None], 0)


class _FusedGroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, operand: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
        needs_input, _, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(
            input if needs_weight else None, operand if needs_input else None, offs
        )
        ctx.weight = weight
        return _multiply(input, operand.mT, offs).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, operand, offs = ctx.saved_tensors
        grad_output = _packed(grad_output)
        weight, grad_input, grad_weight = ctx.weight, None, None
        if operand is not None and torch.is_grad_enabled():  # double backward must reach the weight
            grad_input = _multiply_each(grad_output, weight.to(operand.dtype), offs)
        elif operand is not None:
            grad_input = _multiply(grad_output, operand, offs)
        accumulator = ctx.next_functions[2][0]
        with _destination.exclusive(weight, accumulator):
            route = _destination.choose(weight, accumulator, grad_output)
            if isinstance(route, InPlace):
                grad_weight = _accumulate(_packed(input), grad_output, offs, route)
            elif route is Route.ORDINARY:
                grad_weight = _ordinary_gradient(_packed(input), grad_output, offs, weight)
        return grad_input, None, grad_weight, None


def _accumulate(input: Tensor, grad_output: Tensor, offs: Tensor, route: InPlace) -> Tensor | None:
    ledger = _ledger.before_write(route.parameter)
    sums = input.new_empty(len(offs), dtype=torch.float32) if ledger else None
    has_sums = _grouped.accumulate(input, grad_output, route.buffer, offs, route.overwrite, sums)
    if ledger and sums is not None and has_sums:
        torch.sum(sums, 0, out=ledger.slot(route.parameter))
        ledger.record(route.parameter, route.buffer)
    return route.commit()


def _ordinary_gradient(input: Tensor, grad_output: Tensor, offs: Tensor, weight: Tensor) -> Tensor:
    dtype = torch.promote_types(input.dtype, torch.float32)
    if not torch.is_grad_enabled() and is_plain(grad_output):
        gradient = weight.new_empty(weight.shape, dtype=dtype)
        _grouped.accumulate(input, grad_output, gradient, offs, overwrite=True)
        return gradient
    groups = _grouped.group_rows(offs, len(input))
    return torch.stack([_reference.product(input[g], grad_output[g], dtype) for g in groups])
