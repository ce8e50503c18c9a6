"""A linear layer whose three GEMMs take FP8 operands.

An FP8 GEMM reads both operands along the summed dimension, so each tensor is needed in two layouts.
The input's second one is saved. The weight's is made in backward, so no copy of a weight is held.

csrc/autograd/fp8_linear.h takes plain eager calls and runs the operators. The Function here is for
tracing, for modes, and for a machine that cannot build that.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .. import _torch_internals as internals
from .._build import _autograd, _extension
from .._kernels import _checks, _fp8, _reference
from . import _compiled
from ._autocast import compute_dtype
from ._calls import is_plain, is_plain_call, is_traceable_call, not_a_view
from ._destination import Destination, if_trained
from ._save_first import SaveFirst, saved_tensors, saves_first

Body = TypeVar("Body", bound=Callable[..., Any])

# For each token, FP8 saves time in proportion to in x out, and quantizing costs in proportion to
# in + out. On an H100 the two are level where their ratio is about this.
LEAST_WIDTH = 768

watchers: set[Callable[[Tensor], None]] = set()  # open reports, told of each weight that runs
_library = torch.library.Library("fused_wgrad", "FRAGMENT")


def shape_obstacle(rows: int, columns: int) -> str | None:
    """Why a weight of this shape stays out of FP8, in the words that `report` prints."""
    if rows * columns <= 0 or rows * columns < LEAST_WIDTH * (rows + columns):
        return "it is too small to gain"
    return "its sizes are not multiples of 16" if rows % 16 or columns % 16 else None


def try_linear(
    input: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool
) -> Tensor | None:
    """None for a call that is to run in the layer's own dtype, or to raise stock's error."""
    is_compiled = torch.compiler.is_dynamo_compiling()
    if not is_compiled and (module := _autograd.module or _autograd.load()):
        output = module.try_fp8_linear(input, weight, bias, transposed, shape_obstacle)
        if output is not None:
            return output
    if not (is_traceable_call if is_compiled else is_plain_call)(input, weight, bias):
        return None
    if not fits(input, weight, bias, transposed):
        return None
    dtype = compute_dtype(weight)
    if is_compiled:
        return _compiled_linear(input, weight, bias, transposed, dtype)
    return internals.for_split_backward(linear(input, weight, bias, transposed, dtype))


def fits(input: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> bool:
    dtype = compute_dtype(weight)
    tensors = (input, weight) if bias is None else (input, weight, bias)
    return (
        weight.dim() == 2
        and shape_obstacle(*weight.shape) is None
        and dtype in _extension.KERNEL_DTYPES
        and (weight.is_cuda or weight.is_cpu)
        and all(each.device == weight.device and compute_dtype(each) is dtype for each in tensors)
        and input.dim() > 0
        and input.shape[-1] == weight.shape[int(not transposed)]
        and (_extension.is_traced(input) or input.numel() > 0)  # a graph may not know its tokens
        and (bias is None or bias.shape == (weight.shape[int(transposed)],))
    )


def _is_direct(tensor: Tensor) -> bool:
    """Whether a kernel may read it, with no tracer or dispatch mode that must see an operator."""
    return (
        is_plain(tensor)
        and not internals.dispatch_mode_count()
        and not internals.is_zero_tensor(tensor)
    )


def _operator(fake: Callable[..., Any]) -> Callable[[Body], Body]:
    """Makes an operator of a function. Direct calls go round it, which spares the host."""

    def decorate(body: Body) -> Body:
        name = f"fp8{body.__name__}"
        schema = torch.library.infer_schema(body, mutates_args=(), op_name=name)
        _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(name, body, "CompositeExplicitAutograd")
        operator = getattr(torch.ops.fused_wgrad, name).default
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(operator, fake, lib=_library)
        internals.hide_from_dynamo(body)

        @functools.wraps(body)
        def call(*arguments: Any) -> Any:
            return (body if _is_direct(arguments[0]) else operator)(*arguments)

        return cast(Body, call)

    return decorate


@_operator(lambda matrix, _, *layouts: _fp8.empty_quantized(matrix, *layouts))
def _quantize(
    matrix: Tensor, largest: Tensor | None, copy: bool, transposed: bool
) -> tuple[Tensor, Tensor, Tensor]:
    return _fp8.quantize(matrix, largest, copy, transposed)


def _quantize_rows(tensor: Tensor, copy: bool, transposed: bool) -> _fp8.Quantized:
    rows, largest = _reference.as_rows(tensor), None
    if _extension.is_traced(rows):
        from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

        if statically_known_true(rows.shape[0] > 0):
            # The compiler fuses this into the kernel that writes the tensor, which spares a pass.
            largest = rows.abs().amax(1).amax()
    return _quantize(rows, largest, copy, transposed)


def _empty_product(rows: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    return rows.new_empty((rows.shape[0], width), dtype=dtype)


@_operator(
    lambda rows, scale, weight, _, transposed, dtype: (
        _empty_product(rows, weight.shape[transposed], dtype),
        torch.empty_like(scale),
    )
)
def _output(
    input: Tensor,
    scale: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transposed: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Also returns the weight's scale."""
    tell_watchers(weight)
    *layouts, weight_scale = _fp8.quantize(weight, None, not transposed, transposed)
    output = _fp8.product((input, scale, layouts[transposed], weight_scale), dtype, bias, fast=True)
    return output, weight_scale


# One operator, or the compiler would move the weight's cast into forward, and save the copy.
@_operator(
    lambda rows, _, weight, __, transposed, dtype: _empty_product(
        rows, weight.shape[not transposed], dtype
    )
)
def _grad_input(
    grad_output: Tensor,
    scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    transposed: bool,
    dtype: torch.dtype,
) -> Tensor:
    *layouts, weight_scale = _fp8.quantize(weight, weight_scale[1], transposed, not transposed)
    operands = grad_output, scale, layouts[not transposed], weight_scale
    return _fp8.product(operands, dtype, fast=True)


@_operator(lambda left, _, right, __: _empty_product(left, right.shape[0], torch.float32))
def _grad_weight(left: Tensor, left_scale: Tensor, right: Tensor, right_scale: Tensor) -> Tensor:
    return _fp8.product((left, left_scale, right, right_scale), torch.float32)


def tell_watchers(weight: Tensor) -> None:
    for watcher in tuple(watchers):
        watcher(weight)


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, dtype: torch.dtype
) -> Tensor:
    tensors = (weight, bias, input) if torch.is_grad_enabled() else ()
    trained = [each for each in tensors if each is not None and each.requires_grad]
    needs_transposed = bool(trained) and weight.requires_grad
    # In a graph, the compiler merges the calls of layers that share an input.
    rows, columns, scale = _quantize_rows(input.detach(), True, needs_transposed)
    saved = (
        columns if needs_transposed else None,
        scale,
        weight.detach() if input.requires_grad else None,
    )
    saver = SaveFirst.apply(trained[0], *saved) if trained and saves_first(weight) else None
    return _apply_fp8(input, weight, bias, saver, (rows, scale, saved, transposed, dtype))


_compiled_linear = _compiled.forward_operator("fp8_linear", linear)
internals.hide_from_dynamo(try_linear)


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        saver: Tensor | None,
        prepared: tuple[Tensor, Tensor, tuple[Tensor | None, ...], bool, torch.dtype],
    ) -> Tensor:
        rows, scale, saved, transposed, dtype = prepared
        if saver is None:
            ctx.save_for_backward(*saved)
        offset = None if bias is None else bias.detach()
        output, ctx.weight_scale = _output(rows, scale, weight.detach(), offset, transposed, dtype)
        ctx.layer = if_trained(weight), if_trained(bias), transposed, input.shape, input.dtype
        ctx.has_saver = saver is not None
        ctx.set_materialize_grads(False)
        return not_a_view(output.view(*input.shape[:-1], output.shape[1]))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_output is None:
            return None, None, None, None, None
        saved = saved_tensors(ctx, ctx.has_saver)
        return *fp8_backward(grad_output, saved, ctx.weight_scale, *ctx.layer), None, None


# Function.apply first looks for torch.func's wrappers, which try_linear has ruled out.
_apply_fp8 = super(torch.autograd.Function, _Fp8Linear).apply  # type: ignore[misc]


def fp8_backward(
    grad_output: Tensor,
    saved: Sequence[Any],
    weight_scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    transposed: bool,
    input_shape: Sequence[int],
    input_dtype: torch.dtype,
) -> tuple[Tensor | None, ...]:
    """What backward is to return for the input, the weight and the bias."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "an FP8 layer keeps only a rounded copy of its input, so create_graph=True cannot "
            "pass through it. Convert without fp8=True, or put the layer in eval mode."
        )
    input, input_scale, operand = saved
    rows, columns, scale = _quantize_rows(grad_output, operand is not None, weight is not None)
    grad_input = None
    if operand is not None:
        grad_input = _grad_input(rows, scale, operand, weight_scale, transposed, input_dtype)
        grad_input = grad_input.view(input_shape)
    del rows
    if weight is None and bias is None:
        return grad_input, None, None
    sums = None if bias is None else _reference.column_sums(grad_output)
    factors, like = (input, input_scale, columns, scale), grad_output.new_empty(0)
    return grad_input, *fp8_gradients(weight, bias, *factors, sums, like, transposed)


@_compiled.backward_operator("fp8_linear_backward", in_cpp=True)
def fp8_gradients(
    weight: Tensor | None,
    bias: Tensor | None,
    input: Tensor | None,
    input_scale: Tensor,
    grad_output: Tensor,
    scale: Tensor,
    sums: Tensor | None,
    like: Tensor,
    transposed: bool,
) -> _compiled.Gradients:
    """From the transposed FP8 copies, and `grad_output`'s column sums for the bias.

    `like` shows the slots the dtype and the class of the output's real gradient.
    """
    factors: Any = grad_output, scale, input, input_scale
    if transposed:
        factors = input, input_scale, grad_output, scale

    def kernel(buffer: Tensor, overwrite: bool, _: Tensor | None) -> None:
        assert weight is not None
        tell_watchers(weight)  # a replayed CUDA graph runs no forward in Python
        _checks.check_gradient("main_grad", buffer, tuple(weight.shape), like)
        _fp8.accumulate(factors, buffer, overwrite)

    with Destination(weight, like) as to_weight, Destination(bias, like) as to_bias:
        to_weight.add_with(kernel, lambda _: _grad_weight(*factors))
        if sums is not None:
            to_bias.add(sums)
    return to_weight.result, to_bias.result
