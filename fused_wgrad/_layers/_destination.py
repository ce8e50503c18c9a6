"""Adds a layer's contribution to a gradient, wherever the parameter's slot says."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch_internals as internals
from .._grads import _epilogue_sums, _routes
from .._kernels import _checks, _norm, _reference, _wgrad
from ._calls import is_plain
from ._slot import open_slot

# Takes the buffer, whether to overwrite it, and an fp32 element for the buffer's new sum of squares
# or None. Returns whether it set that element, which it need not.
Kernel = Callable[[Tensor, bool, Tensor | None], bool | None]
# The same contribution as a new tensor of a given dtype, from operations that autograd knows.
Formula = Callable[[torch.dtype], Tensor]


def if_trained(parameter: Tensor | None) -> Tensor | None:
    """For a Function's forward to keep on `ctx`: saved tensors may come back as copies."""
    return parameter if parameter is not None and parameter.requires_grad else None


class Destination:
    """One parameter's gradient, during one call of a layer's backward.

        with Destination(ctx.weight, grad_output) as to:
            to.add_product(input, grad_output)
        return to.result

    Add to it any number of times. Where that cannot be done in place, `result` is the sum for
    autograd, not rounded below the gradient's dtype. Where it is not `wanted`, nothing is added.

    Args:
        parameter: None for one that is absent, or was frozen in forward.
        operand: one that the kernel will read. The buffer is in fp32 or in its dtype.
        in_fp32: sum in fp32, and round a 16-bit gradient only once, at the end.
    """

    result: Tensor | None = None
    _buffer: Tensor | None = None  # without one, the formulas are summed into `result`
    _overwrite, _written, _has_sum = True, False, False
    _sums: _epilogue_sums.EpilogueSums | None = None  # one that wants the buffer's sum of squares

    def __init__(self, parameter: Tensor | None, operand: Tensor, *, in_fp32: bool = False) -> None:
        self._parameter: Any = parameter
        self._operand, self._in_fp32 = operand, in_fp32

    def add_with(self, kernel: Kernel, formula: Formula, *, partial: bool = False) -> None:
        """Calls one of the two. A `partial` kernel skips some elements, so it never overwrites."""
        if not self.wanted:
            return
        if self._buffer is None or internals.dispatch_mode_count():  # which cannot see a kernel
            self.add(formula(torch.promote_types(self._operand.dtype, torch.float32)))
            return
        if partial and self._overwrite:
            self._buffer.zero_()
            self._overwrite = False
        sq_norm = self._sums.element_for(self._parameter) if self._sums and not partial else None
        has_sum = kernel(self._buffer, self._overwrite, sq_norm)
        if sq_norm is not None and not has_sum and sq_norm.is_cpu:  # so that CI runs this path too
            sq_norm.copy_(_norm.sum_of_squares(self._buffer, "reference"))
            has_sum = True
        self._overwrite, self._written = False, True
        self._has_sum = sq_norm is not None and bool(has_sum)

    def add(self, gradient: Tensor) -> None:
        """Adds a tensor of the parameter's shape."""
        if not self.wanted:
            return
        if self._buffer is None:
            self.result = gradient if self.result is None else self.result + gradient
        else:
            name = "bias_grad" if gradient.dim() == 1 else "main_grad"
            _checks.check_gradient(name, self._buffer, tuple(gradient.shape), self._operand)
            (self._buffer.copy_ if self._overwrite else self._buffer.add_)(gradient)
        self._overwrite, self._written, self._has_sum = False, True, False

    def add_product(
        self,
        input: Tensor,
        grad_output: Tensor,
        bias: "Destination | None" = None,
        *,
        transposed: bool = False,
        sm_margin: int = 0,
    ) -> None:
        """Adds `grad_output.T @ input`, or its transpose; and `grad_output`'s sums to `bias`."""
        input, grad_output = _reference.as_rows(input), _reference.as_rows(grad_output)
        factors = (grad_output, input) if transposed else (input, grad_output)

        def kernel(buffer: Tensor, overwrite: bool, sq_norm: Tensor | None) -> bool:
            nonlocal bias
            sums = None  # the GEMM can take them on the way, if it treats both buffers alike
            if (
                bias
                and bias._buffer is not None
                and bias._overwrite == overwrite
                and not transposed
            ):
                sums = bias._buffer
            has_sum = _wgrad.accumulate(
                *factors, buffer, sums, sq_norm, overwrite, "auto", sm_margin
            )
            if bias and sums is not None:
                bias._overwrite, bias._written, bias = False, True, None
            return has_sum

        self.add_with(kernel, lambda dtype: _reference.product(*factors, dtype))
        if bias is not None and bias.wanted:
            bias.add(_reference.column_sums(grad_output))

    def __enter__(self) -> "Destination":
        self._slot = open_slot(self._parameter, self._operand)
        self.wanted, self.obstacle = self._slot.wanted, self._slot.obstacle or None
        try:
            if self.wanted and self.obstacle is None:
                self._open_in_place()
            if self.wanted and self.obstacle is not None:
                self._buffer, self._overwrite = self._buffer_for_autograd(), True
        except BaseException:
            self._slot.close()
            raise
        return self

    def _open_in_place(self) -> None:
        self._buffer, self._overwrite = self._slot.buffer, self._slot.overwrite
        assert self._buffer is not None
        if self._in_fp32 and self._buffer.element_size() < 4:
            self._buffer, self._overwrite = (
                torch.empty_like(self._buffer, dtype=torch.float32),
                True,
            )
        else:
            self._sums = _epilogue_sums.wanting(self._parameter, self._buffer)

    def _buffer_for_autograd(self) -> Tensor | None:
        parameter, operand = self._parameter, self._operand
        if torch.is_grad_enabled() or not (is_plain(operand) and is_plain(parameter)):
            return None
        dtype = parameter.grad_dtype if parameter.is_leaf else parameter.dtype
        if self._in_fp32 or dtype not in (torch.float32, operand.dtype):
            dtype = torch.promote_types(operand.dtype, torch.float32)
        return torch.empty_like(parameter, dtype=dtype)

    def __exit__(self, *_: object) -> None:
        buffer, self._buffer = self._buffer, None  # autograd copies a gradient that is still held
        try:
            if not self._written:
                return
            _routes.note(self._parameter, self.obstacle)
            if buffer is not None and self.obstacle is None:
                self._commit(buffer)
            elif buffer is not None:
                self.result = buffer
        finally:
            self._slot.close()

    def _commit(self, buffer: Tensor) -> None:
        if (target := self._slot.buffer) is not buffer:
            (target.copy_ if self._slot.overwrite else target.add_)(buffer)
        self.result = self._slot.commit()
        # Anomaly mode checks only the gradients that autograd is given.
        if (
            torch.is_anomaly_enabled()
            and torch.is_anomaly_check_nan_enabled()
            and target.isnan().any()
        ):
            shape = tuple(self._parameter.shape)
            raise RuntimeError(f"the gradient of a parameter of shape {shape} has nan values")
        if self._sums is not None and self._has_sum:
            self._sums.record(self._parameter, buffer)


def parameter_gradients(
    weight: Tensor | None,
    bias: Tensor | None,
    input: Tensor,
    grad_output: Tensor,
    transposed: bool = False,
    sm_margin: int = 0,
) -> tuple[Tensor | None, Tensor | None]:
    """A linear layer's weight and bias. Returns what backward is to return for the two."""
    with Destination(weight, grad_output) as to_weight, Destination(bias, grad_output) as to_bias:
        to_weight.add_product(
            input, grad_output, to_bias, transposed=transposed, sm_margin=sm_margin
        )
    return to_weight.result, to_bias.result
