"""A layer of experts, whose backward accumulates all their gradients in one GEMM."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._build import _autograd, _extension
from .._kernels import _checks, _grouped, _grouped_mm, _reference, _rows
from .._norms._sharding import is_dtensor
from .._torch_internals import for_split_backward
from . import _compiled
from ._autocast import autocast_operands, compute_dtype
from ._calls import is_compiled_call, is_plain, is_plain_call, not_a_view
from ._destination import Destination, if_trained


class GroupedLinear(nn.Module):
    """`num_groups` linear maps. `weight` is `(num_groups, out_features, in_features)`.

    Call it as `layer(input, offs)`, as you would `grouped_linear`.
    """

    bias: nn.Parameter | None

    # Set by `convert`.
    _fuses_compiled = True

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
        self.reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "bias"):  # in a pickle from before it had one
            self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        """Each group as `nn.Linear` would be."""
        bound = self.in_features**-0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def extra_repr(self) -> str:
        names = ("num_groups", "in_features", "out_features")
        sizes = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return sizes if self.bias is None else f"{sizes}, bias=True"

    def forward(self, input: Tensor, offs: Tensor) -> Tensor:
        return _checked_call(input, self.weight, offs, self.bias, False, self._fuses_compiled)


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
    return _checked_call(input, weight, offs, bias, transposed, True)


def _checked_call(
    input: Tensor,
    weight: Tensor,
    offs: Tensor | Sequence[int],
    bias: Tensor | None,
    transposed: bool,
    fuse_compiled: bool,
) -> Tensor:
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
    if not _extension.is_traced(input):  # or else the operators do it
        offs = _grouped_mm.safe_offsets(offs, input)
    return grouped_affine(input, weight, offs, bias, transposed, fuse_compiled)


def grouped_affine(
    input: Tensor,
    weight: Tensor,
    offs: Tensor,
    bias: Tensor | None,
    transposed: bool,
    fuse_compiled: bool,
    whole: Tensor | None = None,
) -> Tensor:
    """`grouped_linear`, for arguments that are known to be right, and `safe_offsets`.

    `whole` is the DTensor parameter whose local shard `weight` is, and takes the gradient.
    """
    if torch.compiler.is_dynamo_compiling():
        fuses = fuse_compiled and is_compiled_call(input, weight, bias)
        return _compiled_grouped_linear(input, weight, offs, bias, transposed, fuses)
    if is_plain_call(input, weight, bias):
        module = _autograd.module if compute_dtype(weight) is weight.dtype else None
        if module and _grouped_mm.suits_torch(input, weight, offs, bias):
            output = module.try_grouped_linear(input, weight, offs, transposed)
            if output is not None:
                return output
    elif not _extension.is_traced(input):
        return _grouped_mm.multiply_each(input, weight if transposed else weight.mT, offs, bias)
    operands = autocast_operands(input, weight)
    weight = weight if whole is None else whole
    return for_split_backward(_apply_fused(*operands, weight, offs, bias, transposed, False))


def _fused_in_graph(
    input: Tensor, weight: Tensor, offs: Tensor, bias: Tensor | None, transposed: bool, fuses: bool
) -> Tensor:
    """`fuses` says whether the compiled backward may add in place."""
    if not _extension.is_traced(input):  # backend="eager"
        offs = _grouped_mm.checked_safe_offsets(offs, input)
    return _apply_fused(*autocast_operands(input, weight), weight, offs, bias, transposed, fuses)


_compiled_grouped_linear = _compiled.forward_operator("grouped_linear", _fused_in_graph)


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
        fuses: bool,
    ) -> Tensor:
        needs_input, _, needs_weight, *_ = ctx.needs_input_grad
        ctx.save_for_backward(
            input if needs_weight else None, operand if needs_input else None, offs
        )
        ctx.layer = weight, if_trained(bias), transposed, fuses
        ctx.set_materialize_grads(False)
        bias = None if bias is None else bias.to(operand.dtype)
        matrices = operand if transposed else operand.mT
        return not_a_view(_grouped_mm.multiply(input, matrices, offs, bias))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_output is None:
            return (None,) * 7
        grad_input, grad_weight, grad_bias = grouped_backward(
            ctx.saved_tensors, ctx.layer, grad_output
        )
        return grad_input, None, grad_weight, None, grad_bias, None, None


# Function.apply first looks for torch.func's wrappers, which is_plain_call has ruled out.
_apply_fused = super(torch.autograd.Function, _FusedGroupedLinear).apply  # type: ignore[misc]


def grouped_backward(saved: Any, layer: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    (input, operand, offs), (weight, bias, transposed, fuses) = saved, layer
    grad_input, is_dense = None, is_plain(grad_output)
    if is_dense:
        grad_output = _reference.packed(grad_output)
    if operand is not None:
        multiply = _grouped_mm.multiply
        if torch.is_grad_enabled() or not (is_dense or _extension.is_traced(grad_output)):
            # Double backward must reach the weight.
            local = weight.to_local() if is_dtensor(weight) else weight
            multiply, operand = _grouped_mm.multiply_each, local.to(operand.dtype)
        grad_input = multiply(grad_output, operand.mT if transposed else operand, offs)
    grad_weight = grad_bias = None
    if input is not None or bias is not None:
        add = _fused_gradients if fuses else _gradients
        weight = None if input is None else weight
        grad_weight, grad_bias = add(weight, bias, input, grad_output, offs, transposed)
    return grad_input, grad_weight, grad_bias


def _gradients(
    weight: Tensor | None,
    bias: Tensor | None,
    input: Tensor | None,
    grad_output: Tensor,
    offs: Tensor,
    transposed: bool,
) -> _compiled.Gradients:
    grad_weight = grad_bias = None
    if input is not None:
        factors = (grad_output, input) if transposed else (input, grad_output)

        def kernel(buffer: Tensor, overwrite: bool, sq_norm: Tensor | None) -> bool:
            sums = None if sq_norm is None else sq_norm.new_empty(len(offs))
            has_sums = _grouped.accumulate(*factors, buffer, offs, overwrite, sums)
            if has_sums and sums is not None:
                torch.sum(sums, 0, out=sq_norm)
            return has_sums

        destination: Any = Destination
        if weight is not None and is_dtensor(weight):
            from ._dtensor import destination  # slow to import
        with destination(weight, grad_output) as to:
            to.add_with(kernel, lambda dtype: _grouped_mm.products(*factors, offs, dtype))
        grad_weight = to.result
    if bias is not None:
        groups = _grouped_mm.group_of_each_row(offs, grad_output)
        with Destination(bias, grad_output) as to:
            to.add_with(
                lambda buffer, overwrite, _: _rows.add_rows(grad_output, groups, buffer, overwrite),
                lambda dtype: _rows.row_sums(grad_output.to(dtype), groups, len(offs)),
            )
        grad_bias = to.result
    return grad_weight, grad_bias


_fused_gradients = _compiled.backward_operator("grouped_linear_backward")(_gradients)
