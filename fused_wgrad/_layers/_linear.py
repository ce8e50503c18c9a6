"""`F.linear`, with a backward that accumulates the parameters' gradients where they are kept."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _torch_internals as internals
from .._build import _extension
from .._kernels import _reference
from .._norms._sharding import is_dtensor
from . import _compiled_linear
from ._autocast import autocast_operands
from ._calls import is_compiled_call, is_eager_call, is_eager_pass
from ._destination import is_plain, parameter_gradients

_FUSED_DTYPES = (*_extension.KERNEL_DTYPES, torch.float64)


class Linear(nn.Linear):
    """An `nn.Linear` that calls `fused_wgrad.linear`."""

    # Set by `convert`.
    _fuse_compiled = False

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.linear(input, self.weight, self.bias)
        else:  # TorchScript does not compile this branch
            return affine(input, self.weight, self.bias, False, self._fuse_compiled)


class TransposedLinear(nn.Module):
    """The forward of a `Conv1D`, whose weight is `(in_features, out_features)`."""

    weight: Tensor
    bias: Tensor
    _fuse_compiled = False

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.linear(x, self.weight.t(), self.bias)
        else:
            return affine(x, self.weight, self.bias, True, self._fuse_compiled)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. Backward adds to `weight.main_grad` if there is one, and else to `weight.grad`.

    Where writing in place could be wrong, the gradient goes through autograd as usual.
    """
    return affine(input, weight, bias, False, False)


def affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transposed: bool,
    fuse_compiled: bool,
) -> Tensor:
    """`linear`, with `convert`'s options. A `transposed` weight is `(in, out)`."""
    if (output := _in_cpp(input, weight, bias, transposed, None)) is not None:
        return output
    if not isinstance(weight, Tensor):
        pass  # torch.fx is tracing
    elif not weight.requires_grad:
        pass
    elif (can_fuse(input, weight, bias, transposed) and weight.dim() == 2) or _can_fuse_shards(
        input, weight, bias
    ):
        return _fused_in_python(input, weight, bias, transposed, None)
    elif is_compiled_call(input, weight, bias) and (
        fuse_compiled or _compiled_linear.would_round(weight)
    ):
        return _compiled_linear.linear(input, weight, bias, transposed, fuse_compiled)
    return F.linear(input, weight.t() if transposed else weight, bias)


# Dynamo traces it as part of its caller. Where it gives up on that, all of the call is eager.
internals.hide_from_dynamo(affine)


def _in_cpp(
    input: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, cast: Tensor | None
) -> Tensor | None:
    """None for any but the usual call on a GPU."""
    if torch.compiler.is_dynamo_compiling() or (module := _extension.if_loaded()) is None:
        return None
    if not internals.allow_fusing():
        return None
    return module.linear_if_usual(input, weight, bias, cast, transposed)


def _fused_in_python(
    input: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, cast: Tensor | None
) -> Tensor:
    input, operand = autocast_operands(input, weight)
    if transposed:
        operand = operand.t()
    saver = _SaveFirst.apply(input, operand, weight) if internals.packs_saved_tensors() else None
    output = _apply_fused(input, operand, weight, bias, saver, transposed)
    return internals.for_split_backward(output)


def can_fuse(input: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool = False) -> bool:
    return (
        weight.requires_grad
        and is_eager_call(input, weight)
        and weight.is_leaf
        and weight.dtype in _FUSED_DTYPES
        and weight.numel() > 0
        and (
            bias is None
            or (
                is_plain(bias)
                and bias.shape == (weight.shape[1:] if transposed else weight.shape[:1])
            )
        )
    )


def _can_fuse_shards(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """`can_fuse`, for DTensors."""
    if not (is_eager_pass() and is_dtensor(weight)):
        return False
    from . import _dtensor

    return (
        _dtensor.is_fusable(input, weight, bias)
        and weight.is_leaf
        and weight.dim() == 2
        and weight.dtype in _FUSED_DTYPES
    )


class _SaveFirst(torch.autograd.Function):
    """Saves `_FusedLinear`'s tensors for it, before the GEMM rather than after.

    Checkpointing stops recomputing at the last tensor saved, which spares a block's last GEMM.
    """

    @staticmethod
    def forward(ctx: Any, input: Tensor, operand: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(input, operand if ctx.needs_input_grad[0] else None)
        ctx.set_materialize_grads(False)
        return input.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[None, None, None]:
        return None, None, None


class _FusedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        operand: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        saver: Tensor | None,
        transposed: bool,
    ) -> Tensor:
        if saver is None:
            ctx.save_for_backward(input, operand if ctx.needs_input_grad[0] else None)
        # Checkpointing and offloading hand back saved tensors without their attributes.
        ctx.layer = weight, bias, transposed, saver is not None
        ctx.set_materialize_grads(False)
        # The result may be a view, and a Function's views cannot be changed in place.
        return F.linear(input, operand, None if bias is None else bias.detach()).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_output is None:
            return None, None, None, None, None, None
        weight, bias, transposed, has_saver = ctx.layer
        edges = ctx.next_functions  # one for each argument that is a tensor
        input, operand = (edges[-1][0] if has_saver else ctx).saved_tensors
        grad_input = None
        if operand is not None:
            if torch.is_grad_enabled():  # double backward must reach the weight
                operand = (weight.t() if transposed else weight).to(operand.dtype)
            if not grad_output.is_contiguous():  # both products would copy it
                grad_output = _reference.as_rows(grad_output)
                grad_input = grad_output.mm(operand).view(input.shape)
                input = _reference.as_rows(input)
            else:
                grad_input = grad_output.matmul(operand)
        accumulators = edges[2][0], None if bias is None else edges[3][0]
        gradients = parameter_gradients
        if is_dtensor(weight):
            from ._dtensor import parameter_gradients as gradients
        grad_weight, grad_bias = gradients(
            input, grad_output, weight, bias, *accumulators, 0, transposed
        )
        return grad_input, None, grad_weight, grad_bias, None, None


# Function.apply first looks for torch.func's wrappers, which can_fuse has ruled out.
_apply_fused = super(torch.autograd.Function, _FusedLinear).apply  # type: ignore[misc]
