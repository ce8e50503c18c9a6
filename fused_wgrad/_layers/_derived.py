"""`F.linear` by a matrix that a layer has made from its weight: a transpose, a reshape or a cast.

Autograd's own graph says how the matrix was made. So a mask, a scale or a Function with another
backward is never taken for one of these.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .. import _torch_internals as internals
from .._build._extension import PLAIN_TYPES
from .._kernels import _checks, _reference, _wgrad
from .._norms._sharding import is_dtensor
from . import _compiled, _fp8, _linear
from ._autocast import compute_dtype
from ._calls import is_plain, is_plain_call, is_traceable_call, not_a_view
from ._destination import Destination
from ._save_first import SaveFirst, saved_tensors, saves_first


def derived_linear(
    input: Tensor, matrix: Tensor, bias: Tensor | None, weight: Tensor, fp8: bool
) -> Tensor:
    """`F.linear(input, matrix, bias)`, which fuses `weight`'s gradient if `matrix` is from it."""
    are_plain = type(matrix) in PLAIN_TYPES and (bias is None or type(bias) in PLAIN_TYPES)
    if torch.compiler.is_dynamo_compiling():
        fits = are_plain and is_traceable_call(input, weight)
        if fits or _linear.can_fuse_compiled(input, weight, bias, False):
            return _compiled_linear(input, matrix, bias, weight, fp8)
    elif (transposed := _view_is_transposed(matrix, weight)) is not None:
        return _linear.affine(input, weight, bias, transposed, True, fp8=fp8)
    elif are_plain and is_plain(matrix) and is_plain_call(input, weight, bias):
        return internals.for_split_backward(_by_copy(input, matrix, bias, weight))
    return F.linear(input, matrix, bias)


def _in_graph(
    input: Tensor, matrix: Tensor, bias: Tensor | None, weight: Tensor, fp8: bool
) -> Tensor:
    """An operator, since only AOTAutograd's trace has autograd's graph, and not Dynamo's."""
    transposed = _view_is_transposed(matrix, weight)
    if transposed is None:
        return _by_copy(input, matrix, bias, weight)
    if fp8 and not is_dtensor(weight) and _fp8.fits(input, weight, bias, transposed):
        return _fp8.linear(input, weight, bias, transposed, compute_dtype(weight))
    if _is_trained(weight) and _fits(matrix, bias, weight):
        return _linear.fused(input, weight, bias, transposed, None)
    return F.linear(input, matrix, bias)


_compiled_linear = _compiled.forward_operator("derived_linear", _in_graph)
internals.hide_from_dynamo(derived_linear)


def _is_trained(weight: Tensor) -> bool:
    return torch.is_grad_enabled() and weight.requires_grad


def is_transposed(matrix: Tensor, weight: Tensor) -> bool | None:
    """Whether `matrix`'s gradient is transposed on its way to `weight`. None if more is done."""
    if not _is_trained(weight):
        return None
    goal = get_gradient_edge(weight)
    node: Any = matrix.grad_fn
    output, transposed, is_reshaped = matrix.output_nr, False, False
    while node is not None and node is not goal.node:
        swaps = None if is_reshaped else internals.swaps_two_dimensions(node)
        if swaps is not None:
            transposed ^= swaps
        elif node.name() in internals.RESHAPE_NODES:
            is_reshaped = True
        elif node.name() != internals.CAST_NODE:
            return None
        node, output = node.next_functions[0]
    return transposed if node is goal.node and output == goal.output_nr else None


def _view_is_transposed(matrix: Tensor, weight: Tensor) -> bool | None:
    """None unless `matrix` is all of a 2-d `weight`, in its memory."""
    if internals.base_of(matrix) is not weight or weight.dim() != 2:
        return None
    if matrix.dtype is not weight.dtype:
        return None
    if is_plain(matrix) and matrix.data_ptr() != weight.data_ptr():  # `.data` has been set
        return None
    for transposed, step in ((False, 1), (True, -1)):
        is_all = (matrix.shape[::step], matrix.stride()[::step]) == (weight.shape, weight.stride())
        if is_all and (not _is_trained(weight) or is_transposed(matrix, weight) is transposed):
            return transposed
    return None


def _fits(matrix: Tensor, bias: Tensor | None, weight: Tensor) -> bool:
    return (
        {matrix.dtype, weight.dtype} <= set(_linear.FUSED_DTYPES)
        and matrix.device == weight.device
        and matrix.numel() > 0
        and (bias is None or bias.shape == matrix.shape[:1])
    )


def _by_copy(input: Tensor, matrix: Tensor, bias: Tensor | None, weight: Tensor) -> Tensor:
    transposed = is_transposed(matrix, weight)
    if transposed is None or is_dtensor(weight) or not _fits(matrix, bias, weight):
        return F.linear(input, matrix, bias)
    input = input.to(compute_dtype(input))
    matrix = matrix.to(compute_dtype(matrix))
    saver = None
    if saves_first(weight):
        saver = SaveFirst.apply(weight, input, matrix if input.requires_grad else None)
    return _DerivedLinear.apply(input, matrix, bias, weight, transposed, saver)


class _DerivedLinear(torch.autograd.Function):
    """The gradient goes straight to `weight`, and none to `matrix`."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        matrix: Tensor,
        bias: Tensor | None,
        weight: Tensor,
        transposed: bool,
        saver: Tensor | None,
    ) -> Tensor:
        if saver is None:
            ctx.save_for_backward(input, matrix if ctx.needs_input_grad[0] else None)
        ctx.layer = weight, transposed, saver is not None
        ctx.set_materialize_grads(False)
        return not_a_view(F.linear(input, matrix, bias))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_output is None:
            return (None,) * 6
        weight, transposed, has_saver = ctx.layer
        input, matrix = saved_tensors(ctx, has_saver)
        grad_input = None if matrix is None else grad_output.matmul(matrix)
        grad_bias = _reference.column_sums(grad_output) if ctx.needs_input_grad[2] else None
        factors = (grad_output, input) if transposed else (input, grad_output)
        grad_weight, _ = _gradients(weight, None, *map(_reference.as_rows, factors))
        return grad_input, None, grad_bias, grad_weight, None, None


@_compiled.backward_operator("derived_linear_backward")
def _gradients(
    weight: Tensor, bias: Tensor | None, input: Tensor, grad_output: Tensor
) -> _compiled.Gradients:
    def formula(dtype: torch.dtype) -> Tensor:
        return _reference.product(input, grad_output, dtype).reshape(weight.shape)

    def kernel(buffer: Tensor, overwrite: bool, sq_norm: Tensor | None) -> bool:
        _checks.check_gradient("main_grad", buffer, tuple(weight.shape), input)
        shape = grad_output.shape[1], input.shape[1]
        if buffer.shape == shape or buffer.is_contiguous():
            matrix = buffer.view(shape)
            return _wgrad.accumulate(input, grad_output, matrix, None, sq_norm, overwrite)
        (buffer.copy_ if overwrite else buffer.add_)(formula(buffer.dtype))
        return False

    with Destination(weight, grad_output) as to:
        to.add_with(kernel, formula)
    return to.result, None
