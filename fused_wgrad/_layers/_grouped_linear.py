"""A layer of experts, whose backward accumulates all their gradients in one GEMM."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._build import _extension
from .._kernels import _checks, _grouped_mm, _reference
from .._torch_internals import for_split_backward
from . import _compiled_grouped_linear
from ._autocast import autocast_operands, compute_dtype
from ._calls import is_plain_call
from ._destination import Destination, is_plain
from ._grouped_gradients import bias_gradient, needs_fp32_buffer, ordered_factors, weight_gradient


class GroupedLinear(nn.Module):
    """`num_groups` linear maps. `weight` is `(num_groups, out_features, in_features)`.

    Call it as `layer(input, offs)`, as you would `grouped_linear`.
    """

    bias: nn.Parameter | None
    _adds_bias = False  # code written for 0.1.0, which had none, may set `bias` and add it itself

    # Set by `convert`.
    _fuse_compiled = False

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
        options = (self._fuse_compiled,)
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
    return grouped_affine(input, weight, offs, bias, transposed, False)


def grouped_affine(
    input: Tensor,
    weight: Tensor,
    offs: Tensor | Sequence[int],
    bias: Tensor | None,
    transposed: bool,
    fuse_compiled: bool,
    offs_are_safe: bool = False,
) -> Tensor:
    """`grouped_linear`, with `convert`'s options.

    `offs_are_safe` if `safe_offsets` would not change them, which saves its launches.
    """
    offs = _checked(input, weight, offs, bias, transposed)
    if _extension.is_traced(input):
        return _compiled_grouped_linear.grouped_linear(
            input, weight, offs, bias, transposed, fuse_compiled
        )
    if not is_plain_call(input, weight, bias):
        return _grouped_mm.multiply_each(input, weight if transposed else weight.mT, offs, bias)
    input, operand = autocast_operands(input, weight)
    offs = offs if offs_are_safe else _grouped_mm.safe_offsets(offs, input)
    output = _FusedGroupedLinear.apply(input, operand, weight, offs, bias, transposed)
    return for_split_backward(output)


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
            grad_output = _reference.packed(grad_output)
        if operand is not None:
            multiply = _grouped_mm.multiply
            if torch.is_grad_enabled() or not is_plain(grad_output):
                # Double backward must reach the weight.
                multiply, operand = _grouped_mm.multiply_each, weight.to(operand.dtype)
            grad_input = multiply(grad_output, operand.mT if transposed else operand, offs)
        edges = ctx.next_functions  # one for each argument that is a tensor
        if input is not None:
            in_fp32 = needs_fp32_buffer(grad_output, offs)
            with Destination(weight, edges[2][0], grad_output, in_parts=in_fp32) as to:
                to.add_with(*weight_gradient(ordered_factors(input, grad_output, transposed), offs))
            grad_weight = to.result
        if bias is not None:
            with Destination(bias, edges[4][0], grad_output) as to:
                to.add_with(*bias_gradient(grad_output, offs))
            grad_bias = to.result
        return grad_input, None, grad_weight, None, grad_bias, None
