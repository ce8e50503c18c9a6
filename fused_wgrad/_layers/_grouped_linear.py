"""A layer of experts, whose backward accumulates all their gradients in one GEMM."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._build import _extension
from .._grads._destination import Destination, Formula, Kernel, is_plain
from .._kernels import _checks, _grouped, _grouped_mm, _rows
from .._torch_internals import for_split_backward
from . import _compiled
from ._autocast import autocast_operands, compute_dtype, kept_cast
from ._calls import is_compiled_call, is_plain_call

# How a compiled backward hands over the parameters' gradients: see `_compiled.deliver`.
Way = Literal["fused", "round the graph", "through the graph"]


class GroupedLinear(nn.Module):
    """`num_groups` linear maps. `weight` is `(num_groups, out_features, in_features)`.

    Call it as `layer(input, offs)`, as you would `grouped_linear`.
    """

    bias: nn.Parameter | None
    _adds_bias = False  # code written for 0.1.0, which had none, may set `bias` and add it itself

    # Set by `convert`.
    _fuse_compiled = False
    _reuse_casts = False

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        bias: bool = False,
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
        biases = nn.Parameter(self.weight.new_empty(num_groups, out_features)) if bias else None
        self.register_parameter("bias", biases)
        self._adds_bias = bool(bias)
        self.reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "bias"):  # pickled by 0.1.0
            self.register_parameter("bias", None)

    def _own_bias(self) -> Tensor | None:
        return self.bias if self._adds_bias else None

    def reset_parameters(self) -> None:
        """Each group as `nn.Linear` would be."""
        bound = self.in_features**-0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if (bias := self._own_bias()) is not None:
            nn.init.uniform_(bias, -bound, bound)

    def extra_repr(self) -> str:
        names = ("num_groups", "in_features", "out_features")
        sizes = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return sizes if self._own_bias() is None else f"{sizes}, bias=True"

    def forward(self, input: Tensor, offs: Tensor) -> Tensor:
        run = grouped_affine
        if torch.compiler.is_dynamo_compiling() and not self._fuse_compiled:
            run = torch.compiler.disable(run)  # it stays fused, outside the graph
        options = self._fuse_compiled, self._reuse_casts
        return run(input, self.weight, offs, self._own_bias(), False, *options)


def grouped_linear(
    input: Tensor,
    weight: Tensor,
    offs: Tensor | Sequence[int],
    bias: Tensor | None = None,
    *,
    transposed: bool = False,
) -> Tensor:
    """`linear` for each group of consecutive rows, with a weight of its own. It follows autocast.

    Args:
        input: `(tokens, in_features)`, sorted by group.
        weight: `(groups, out_features, in_features)`, or `(groups, in_features, out_features)` if
            it is `transposed`.
        offs: each group's end row. Rows past the last give zeros. Offsets on the host are checked,
            and those on the GPU are clamped.
        bias: `(groups, out_features)`.
    """
    return grouped_affine(input, weight, offs, bias, transposed, False, False)


def grouped_affine(
    input: Tensor,
    weight: Tensor,
    offs: Tensor | Sequence[int],
    bias: Tensor | None,
    transposed: bool,
    fuse_compiled: bool,
    reuse_casts: bool,
) -> Tensor:
    """`grouped_linear`, with `convert`'s options."""
    offs = _checked(input, weight, offs, bias, transposed)
    if _extension.is_traced(input):
        input, operand = input.to(compute_dtype(input)), weight.detach().to(compute_dtype(weight))
        way = _compiled_way(input, weight, bias, fuse_compiled)
        return _CompiledGroupedLinear.apply(input, operand, weight, offs, bias, transposed, way)
    if not is_plain_call(input, weight, bias):
        return _grouped_mm.multiply_each(input, weight if transposed else weight.mT, offs, bias)
    input, operand = autocast_operands(input, weight, kept_cast(weight) if reuse_casts else None)
    output = _FusedGroupedLinear.apply(input, operand, weight, offs, bias, transposed)
    return for_split_backward(output)


def _compiled_way(input: Tensor, weight: Tensor, bias: Tensor | None, fuse: bool) -> Way:
    if not (weight.requires_grad and is_compiled_call(input, weight, bias)):
        return "through the graph"
    if fuse and not (
        _compiled.has_hooks(weight) or (bias is not None and _compiled.has_hooks(bias))
    ):
        return "fused"
    return "round the graph" if _compiled.would_round(weight) else "through the graph"


def _checked(
    input: Tensor,
    weight: Tensor,
    offs: Tensor | Sequence[int],
    bias: Tensor | None,
    transposed: bool,
) -> Tensor:
    """Checks all arguments, and returns `offs` as a tensor."""
    _checks.check_tensor("weight", weight)
    if weight.dim() != 3 or len(weight) == 0:
        raise ValueError(f"weight has shape {tuple(weight.shape)}: expected one or more matrices")
    groups, out_features, in_features = weight.shape
    if transposed:
        out_features, in_features = in_features, out_features
    _checks.check_tensor("input", input, weight.device)
    if input.dim() != 2 or input.shape[1] != in_features:
        raise ValueError(f"input has shape {tuple(input.shape)}: expected (tokens, {in_features})")
    if compute_dtype(input) != compute_dtype(weight):
        raise RuntimeError(f"input has dtype {input.dtype}: expected weight's, {weight.dtype}")
    if bias is not None:
        _checks.check_tensor("bias", bias, weight.device)
        if bias.shape != (groups, out_features):
            raise ValueError(
                f"bias has shape {tuple(bias.shape)}: expected {(groups, out_features)}"
            )
        if compute_dtype(bias) != compute_dtype(weight):
            raise TypeError(f"bias has dtype {bias.dtype}: expected weight's, {weight.dtype}")
    offs = _checks.checked_offsets("offs", offs, input.shape[0], input.device)
    if len(offs) != groups:
        raise ValueError(f"offs has {len(offs)} elements: expected one for each of {groups} groups")
    return offs


def _factors(input: Tensor, grad_output: Tensor, transposed: bool) -> tuple[Tensor, Tensor]:
    """In the order in which their grouped product has the weight's shape."""
    if is_plain(grad_output):
        input, grad_output = _grouped_mm.packed(input), _grouped_mm.packed(grad_output)
    return (grad_output, input) if transposed else (input, grad_output)


def _needs_fp32_buffer(grad_output: Tensor, offs: Tensor) -> bool:
    """The Hopper kernel writes only fp32, and going through that saves a wait for the offsets."""
    return (
        offs.is_cuda
        and grad_output.dtype is torch.bfloat16
        and torch.version.cuda is not None
        and torch.cuda.get_device_capability(offs.device)[0] == 9
    )


def _weight_gradient(factors: tuple[Tensor, Tensor], offs: Tensor) -> tuple[Kernel, Formula]:
    def kernel(buffer: Tensor, overwrite: bool, sq_norm: Tensor | None) -> bool:
        sums = None if sq_norm is None else sq_norm.new_empty(len(offs))
        has_sums = _grouped.accumulate(*factors, buffer, offs, overwrite, sums)
        if has_sums and sums is not None:
            torch.sum(sums, 0, out=sq_norm)
        return has_sums

    return kernel, lambda dtype: _grouped_mm.products(*factors, offs, dtype)


def _bias_gradient(grad_output: Tensor, offs: Tensor) -> tuple[Kernel, Formula]:
    groups = partial(_grouped_mm.group_of_each_row, offs, grad_output)
    return (
        lambda buffer, overwrite, _: _rows.add_rows(grad_output, groups(), buffer, overwrite),
        lambda dtype: _rows.row_sums(grad_output.to(dtype), groups(), len(offs)),
    )


class _FusedGroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        operand: Tensor,
        weight: Tensor,
        offs: Tensor,
        bias: Tensor | None,
        transposed: bool,
    ) -> Tensor:
        needs_input, _, needs_weight, *_ = ctx.needs_input_grad
        ctx.save_for_backward(
            input if needs_weight else None, operand if needs_input else None, offs
        )
        ctx.layer = weight, bias, transposed
        ctx.set_materialize_grads(False)
        bias = None if bias is None else bias.to(operand.dtype)
        return _grouped_mm.multiply(
            input, operand if transposed else operand.mT, offs, bias
        ).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_output is None:
            return None, None, None, None, None, None
        (input, operand, offs), (weight, bias, transposed) = ctx.saved_tensors, ctx.layer
        grad_input = grad_weight = grad_bias = None
        if is_plain(grad_output):
            grad_output = _grouped_mm.packed(grad_output)
        if operand is not None:
            multiply = _grouped_mm.multiply
            if torch.is_grad_enabled() or not is_plain(grad_output):
                # Double backward must reach the weight.
                multiply, operand = _grouped_mm.multiply_each, weight.to(operand.dtype)
            grad_input = multiply(grad_output, operand.mT if transposed else operand, offs)
        edges = ctx.next_functions  # one for each argument that is a tensor
        if input is not None:
            in_fp32 = _needs_fp32_buffer(grad_output, offs)
            with Destination(weight, edges[2][0], grad_output, in_parts=in_fp32) as to:
                to.add_with(*_weight_gradient(_factors(input, grad_output, transposed), offs))
            grad_weight = to.result
        if bias is not None:
            with Destination(bias, edges[4][0], grad_output) as to:
                to.add_with(*_bias_gradient(grad_output, offs))
            grad_bias = to.result
        return grad_input, None, grad_weight, None, grad_bias, None


class _CompiledGroupedLinear(torch.autograd.Function):
    """What torch.compile traces."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        operand: Tensor,
        weight: Tensor,
        offs: Tensor,
        bias: Tensor | None,
        transposed: bool,
        way: Way,
    ) -> Tensor:
        ctx.save_for_backward(input, operand, weight, offs, bias)
        ctx.transposed, ctx.way = transposed, way
        bias = None if bias is None else bias.to(operand.dtype)
        return torch.ops.fused_wgrad.grouped_mm(input, operand, offs, bias, not transposed)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, operand, weight, offs, bias = ctx.saved_tensors
        operators, transposed = torch.ops.fused_wgrad, ctx.transposed
        grad_input = operators.grouped_mm(grad_output, operand, offs, None, transposed)
        grad_weight = grad_bias = None
        bias = bias if ctx.needs_input_grad[4] else None
        if ctx.way != "through the graph":
            fuse = ctx.way == "fused"
            outputs = operators.grouped_linear_backward(
                input, grad_output, offs, weight, bias, transposed, fuse
            )
            if not fuse:
                grad_weight, grad_bias = outputs[0], None if bias is None else outputs[1]
        else:
            if ctx.needs_input_grad[2]:
                grad_weight = operators.grouped_products(input, grad_output, offs, transposed)
            if bias is not None:
                groups = _grouped_mm.group_of_each_row(offs, grad_output)
                grad_bias = _rows.row_sums(grad_output.to(_sum_dtype(input)), groups, len(offs))
        return grad_input, None, grad_weight, None, grad_bias, None, None


def _sum_dtype(input: Tensor) -> torch.dtype:
    return torch.promote_types(input.dtype, torch.float32)


@torch.library.custom_op("fused_wgrad::grouped_mm", mutates_args=())
def _multiply(
    rows: Tensor, matrices: Tensor, offs: Tensor, bias: Tensor | None, transpose: bool
) -> Tensor:
    offs = _checks.checked_offsets("offs", offs, len(rows), rows.device)
    return _grouped_mm.multiply(rows, matrices.mT if transpose else matrices, offs, bias)


@_multiply.register_fake
def _(rows: Tensor, matrices: Tensor, offs: Tensor, bias: Tensor | None, transpose: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], matrices.shape[1 if transpose else 2])


def _empty_products(input: Tensor, grad_output: Tensor, offs: Tensor, transposed: bool) -> Tensor:
    sizes = grad_output.shape[1], input.shape[1]
    return input.new_empty(
        offs.shape[0], *sizes[:: -1 if transposed else 1], dtype=_sum_dtype(input)
    )


@torch.library.custom_op("fused_wgrad::grouped_products", mutates_args=())
def _products(input: Tensor, grad_output: Tensor, offs: Tensor, transposed: bool) -> Tensor:
    result = _empty_products(input, grad_output, offs, transposed)
    _grouped.accumulate(*_factors(input, grad_output, transposed), result, offs, overwrite=True)
    return result


_products.register_fake(_empty_products)


def _like_outputs(
    input: Tensor,
    grad_output: Tensor,
    offs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transposed: bool,
    fuse: bool,
) -> tuple[Tensor, ...]:
    return tuple(_compiled.graph_output(each, grad_output, fuse) for each in (weight, bias))


@_compiled.backward_operator("fused_wgrad::grouped_linear_backward", _like_outputs)
def _backward(
    input: Tensor,
    grad_output: Tensor,
    offs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transposed: bool,
    fuse: bool,
) -> tuple[Tensor, Tensor]:
    of_weight = _weight_gradient(_factors(input, grad_output, transposed), offs)
    in_fp32 = _needs_fp32_buffer(grad_output, offs)
    return (
        _compiled.deliver(weight, grad_output, *of_weight, fuse, in_parts=in_fp32),
        _compiled.deliver(bias, grad_output, *_bias_gradient(grad_output, offs), fuse),
    )
