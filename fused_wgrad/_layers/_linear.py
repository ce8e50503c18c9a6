"""`F.linear`, with a backward that accumulates the parameters' gradients where they are kept."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .. import _torch_internals as internals
from .._build import _autograd, _extension
from .._kernels import _reference, _wgrad
from .._norms._sharding import is_dtensor
from . import _compiled, _fp8
from ._autocast import autocast_operands
from ._calls import (
    is_compiled_call,
    is_compiled_pass,
    is_eager,
    is_plain_call,
    not_a_view,
)
from ._destination import Destination, if_trained, parameter_gradients
from ._save_first import SaveFirst, saved_tensors, saves_first

FUSED_DTYPES = (*_extension.KERNEL_DTYPES, torch.float64)


class Linear(nn.Linear):
    """An `nn.Linear` that calls `fused_wgrad.linear`."""

    # Set by `convert`.
    _fuses_compiled = True
    _fp8 = False

    def forward(self, input: Tensor) -> Tensor:
        # A wrapper may still hold this forward after `unconvert`, which removes the options.
        if torch.jit.is_scripting() or not hasattr(self, "_fuses_compiled"):
            return F.linear(input, self.weight, self.bias)
        else:  # TorchScript does not compile this branch
            fp8 = self._fp8 and self.training
            return affine(input, self.weight, self.bias, False, self._fuses_compiled, fp8=fp8)


class TransposedLinear(nn.Module):
    """The forward of a `Conv1D`, whose weight is `(in_features, out_features)`."""

    weight: Tensor
    bias: Tensor
    _fuses_compiled = True
    _fp8 = False

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting() or not hasattr(self, "_fuses_compiled"):
            return F.linear(x, self.weight.t(), self.bias)
        else:
            fp8 = self._fp8 and self.training
            return affine(x, self.weight, self.bias, True, self._fuses_compiled, fp8=fp8)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, with a backward that adds to the parameters' gradients in place.

    Where that could be wrong, the gradient goes through autograd as usual.
    """
    return affine(input, weight, bias, False, True)


def affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transposed: bool,
    fuse_compiled: bool,
    rows: list[int] | None = None,
    fp8: bool = False,
) -> Tensor:
    """`linear`, with `convert`'s options. A `transposed` weight is `(in, out)`.

    `rows` are the start and the end of the output features to use, as attention's projections do.
    """
    if fp8 and (output := _fp8.try_linear(input, weight, bias, transposed)) is not None:
        return output
    if is_dynamo_compiling():
        if fuse_compiled and can_fuse_compiled(input, weight, bias, transposed):
            return _compiled_linear(input, weight, bias, transposed, rows)
    elif (
        (module := _autograd.module)
        and not rows
        and (output := module.try_linear(input, weight, bias, transposed)) is not None
    ):
        return output
    elif isinstance(weight, Tensor) and (  # not while torch.fx traces
        can_fuse(input, weight, bias, transposed)
        or (is_eager() and torch.is_grad_enabled() and _can_fuse_shards(input, weight, bias))
    ):
        if _autograd.module is None and _autograd.load() is not None:
            return affine(input, weight, bias, transposed, fuse_compiled, rows)
        return internals.for_split_backward(fused(input, weight, bias, transposed, rows))
    if rows:
        weight, bias = _part(weight, rows), None if bias is None else _part(bias, rows)
    return F.linear(input, weight.t() if transposed else weight, bias)


# Dynamo traces it as part of its caller. Where it gives up on that, all of the call is eager.
internals.hide_from_dynamo(affine)


def _part(tensor: Tensor, rows: list[int] | None) -> Tensor:
    return tensor[rows[0] : rows[1]] if rows else tensor


def fused(
    input: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, rows: list[int] | None
) -> Tensor:
    input, operand = autocast_operands(input, weight)
    operand = operand.t() if transposed else _part(operand, rows)
    saver = None
    if saves_first(weight):
        saver = SaveFirst.apply(weight, input, operand if input.requires_grad else None)
    return _apply_fused(input, operand, weight, bias, saver, (transposed, rows))


_compiled_linear = _compiled.forward_operator("linear", fused)


def can_fuse(input: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool = False) -> bool:
    return (
        torch.is_grad_enabled()
        and is_plain_call(input, weight, bias)
        and _has_fusable_parameters(weight, bias, transposed)
    )


def _has_fusable_parameters(weight: Tensor, bias: Tensor | None, transposed: bool) -> bool:
    return (
        weight.requires_grad
        and weight.is_leaf
        and weight.dtype in FUSED_DTYPES
        and weight.dim() == 2
        and weight.numel() > 0
        and (bias is None or bias.shape == (weight.shape[int(transposed)],))
    )


def can_fuse_compiled(input: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> bool:
    if is_compiled_call(input, weight, bias):
        return _has_fusable_parameters(weight, bias, transposed)
    are_parameters = all(isinstance(p, nn.Parameter) for p in (weight, bias) if p is not None)
    return are_parameters and is_compiled_pass() and _can_fuse_shards(input, weight, bias)


def _can_fuse_shards(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if not is_dtensor(weight):
        return False
    from . import _dtensor

    return _dtensor.is_fusable(input, weight, bias) and _has_fusable_parameters(weight, None, False)


class _FusedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        operand: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        saver: Tensor | None,
        layout: tuple[bool, list[int] | None],
    ) -> Tensor:
        if saver is None:
            ctx.save_for_backward(input, operand if ctx.needs_input_grad[0] else None)
        ctx.layer = weight, if_trained(bias), *layout, saver is not None
        ctx.set_materialize_grads(False)
        return not_a_view(
            F.linear(input, operand, None if bias is None else _part(bias.detach(), layout[1]))
        )

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_output is None:
            return None, None, None, None, None, None
        weight, bias, transposed, rows, has_saver = ctx.layer
        input, operand = saved_tensors(ctx, has_saver)
        grad_input, shape = None, input.shape
        if not is_dtensor(weight):  # once, for both products
            input, grad_output = _reference.as_rows(input), _reference.as_rows(grad_output)
        if operand is not None:
            if torch.is_grad_enabled():  # double backward must reach the weight
                operand = (weight.t() if transposed else _part(weight, rows)).to(operand.dtype)
            grad_input = grad_output.matmul(operand).view(shape)
        if rows:
            gradients = _rows_gradients(weight, bias, input, grad_output, *rows)
        elif is_dtensor(weight):
            from . import _dtensor

            gradients = _dtensor.linear_gradients(weight, bias, input, grad_output, transposed)
        else:
            gradients = linear_gradients(weight, bias, input, grad_output, transposed)
        return grad_input, None, *gradients, None, None


# Function.apply first looks for torch.func's wrappers, which can_fuse has ruled out.
_apply_fused = super(torch.autograd.Function, _FusedLinear).apply  # type: ignore[misc]


@_compiled.backward_operator("linear_backward", in_cpp=True)
def linear_gradients(
    weight: Tensor | None, bias: Tensor | None, input: Tensor, grad_output: Tensor, transposed: bool
) -> _compiled.Gradients:
    return parameter_gradients(weight, bias, input, grad_output, transposed)


@_compiled.backward_operator("linear_rows_backward")
def _rows_gradients(
    weight: Tensor, bias: Tensor | None, input: Tensor, grad_output: Tensor, start: int, end: int
) -> _compiled.Gradients:
    margins = start, len(weight) - end
    with Destination(weight, grad_output) as to_weight, Destination(bias, grad_output) as to_bias:
        to_weight.add_with(
            lambda buffer, *_: _wgrad.accumulate(input, grad_output, buffer[start:end]),
            lambda dtype: F.pad(_reference.product(input, grad_output, dtype), (0, 0, *margins)),
            partial=True,
        )
        if to_bias.wanted:
            to_bias.add(F.pad(_reference.column_sums(grad_output), margins))
    return to_weight.result, to_bias.result
