"""Where a parameter's gradient goes. A layer says what to add, and all the rest is decided here."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch_internals as internals
from .._build import _extension
from .._engines import _megatron
from .._grads import _gradients, _ledger, _routes, _streams, _threads
from .._grads._ledger import Ledger
from .._kernels import _checks, _norm, _reference, _wgrad

Node = Any  # an autograd node

# Takes the buffer, whether to overwrite it, and an fp32 element for the buffer's new sum of squares
# or None. Returns whether it set that element, which it need not.
Kernel = Callable[[Tensor, bool, Tensor | None], bool | None]
# The same contribution as a new tensor of a given dtype, from operations that autograd knows.
Formula = Callable[[torch.dtype], Tensor]

_UNWANTED = "this backward pass does not need it"
_ASKED_FOR = "torch.autograd.grad asked for it"
_CREATES_GRAPH = "the backward pass had create_graph=True"
_NOT_FOR_MAIN_GRAD = (_ASKED_FOR, _CREATES_GRAPH)


class Destination:
    """One parameter's gradient, during one call of a layer's backward.

        with Destination(weight, accumulator, grad_output) as to:
            to.add_product(input, grad_output)
        return to.result

    Add to it any number of times. Where that cannot be done in place, `result` is the sum for
    autograd, in the dtype of the parameter's gradient. Where it is not `wanted`, nothing is added.

    Args:
        parameter: None stands for a bias that the layer does not have.
        accumulator: the parameter's node in `ctx.next_functions`, which may be None.
        operand: one that the kernel will read. The buffer is in fp32 or in its dtype.
        in_parts: there will be several additions, and a 16-bit gradient is to be rounded only once.
    """

    obstacle: str | None = None  # to writing in place
    result: Tensor | None = None
    _buffer: Tensor | None = None  # without one, the formulas are summed into `result`
    _overwrite = False
    _written = False
    _main_grad: Tensor | None = None
    _watch: _gradients.Watch | None = None
    _ledger: Ledger | None = None  # one that wants the buffer's sum of squares
    _has_sum = False
    _narrow: tuple[Tensor, bool] | None = None  # the buffer, and `_overwrite`, behind fp32 scratch

    def __init__(
        self,
        parameter: Tensor | None,
        accumulator: Node,
        operand: Tensor,
        *,
        in_parts: bool = False,
    ) -> None:
        self._parameter: Any = parameter
        self._accumulator = None if parameter is None else accumulator
        self._operand, self._in_parts = operand, in_parts

    @property
    def wanted(self) -> bool:
        return self.obstacle is not _UNWANTED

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
        slot = self._ledger.slot(self._parameter) if self._ledger and not partial else None
        has_sum = kernel(self._buffer, self._overwrite, slot)
        if slot is not None and not has_sum and slot.is_cpu:  # the books are kept there too
            slot.copy_(_norm.sum_of_squares(self._buffer, "reference"))
            has_sum = True
        self._overwrite, self._written = False, True
        self._has_sum = slot is not None and bool(has_sum)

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
        if input.dim() != grad_output.dim():
            input, grad_output = _reference.as_rows(input), _reference.as_rows(grad_output)

        def kernel(buffer: Tensor, overwrite: bool, sq_norm: Tensor | None) -> bool:
            nonlocal bias
            has_sum = _wgrad.accumulate(
                input,
                grad_output,
                buffer,
                None if bias is None else bias._buffer,
                sq_norm,
                overwrite,
                sm_margin=sm_margin,
                transposed=transposed,
                overwrite_bias=bias is not None and bias._overwrite,
            )
            if bias is not None and bias._buffer is not None:
                bias._overwrite, bias._written, bias = False, True, None
            return has_sum

        factors = (grad_output, input) if transposed else (input, grad_output)
        self.add_with(kernel, lambda dtype: _reference.product(*factors, dtype))
        if bias is not None and bias.wanted:
            bias.add(_reference.column_sums(grad_output))

    def __enter__(self) -> "Destination":
        parameter, operand = self._parameter, self._operand
        self.obstacle = _obstacle(parameter, self._accumulator, operand)
        if self.obstacle is None:
            _threads.lock.acquire()
            try:
                self.obstacle = self._open_in_place()
            except BaseException:
                _threads.lock.release()
                raise
            if self.obstacle is not None:
                _threads.lock.release()
        if self.obstacle is not None and self.wanted:
            self._buffer, self._overwrite = None, True
            if not torch.is_grad_enabled() and is_plain(operand) and is_plain(parameter):
                dtype = gradient_dtype(parameter)
                if self._in_parts or not _takes(dtype, operand):
                    dtype = torch.promote_types(operand.dtype, torch.float32)
                self._buffer = torch.empty_like(parameter, dtype=dtype)
        return self

    def _open_in_place(self) -> str | None:
        parameter = self._parameter
        buffer = self._main_grad = _megatron.main_grad_of(parameter)
        if buffer is not None:
            if not _takes(buffer.dtype, self._operand):
                return f"its main_grad is {buffer.dtype}, and the layer's {self._operand.dtype}"
            self._overwrite = _megatron.overwrites(parameter)
            if not _megatron.manages(parameter):
                self._watch = _gradients.watch(parameter)
                self._overwrite = self._overwrite or _gradients.is_stale(buffer)
        elif _threads.may_race_with_autograd(parameter):
            return "backward ran on a thread other than the main one"
        else:
            buffer, dtype = parameter.grad, gradient_dtype(parameter)
            if buffer is not None and not _is_writable(buffer):
                return "its .grad is sparse, expanded or part of a graph"
            if buffer is not None and buffer.dtype is not dtype and parameter.grad_dtype:
                buffer = parameter.grad = buffer.to(dtype)  # Module.to has cast it
            dtype = dtype if buffer is None else buffer.dtype
            if not _takes(dtype, self._operand):
                return f"its gradient is {dtype}, and the layer's {self._operand.dtype}"
            if buffer is None:
                buffer, self._overwrite = torch.empty_like(parameter, dtype=dtype), True
        if parameter.is_cuda:
            _streams.before_write(parameter, self._accumulator)
        self._ledger = _ledger.before_write(parameter, buffer)
        if self._in_parts and buffer.element_size() < 4:
            self._narrow = buffer, self._overwrite
            buffer, self._overwrite = torch.empty_like(buffer, dtype=torch.float32), True
        self._buffer = buffer
        return None

    def __exit__(self, *_: object) -> None:
        if self.obstacle is None:
            try:
                if self._written:
                    self._commit()
            finally:
                _threads.lock.release()
        elif self._written and self._buffer is not None:
            self.result = self._buffer
        if self.obstacle in _NOT_FOR_MAIN_GRAD and self.result is not None:
            self.result = self.result.to(gradient_dtype(self._parameter, or_main_grad=False))
        if self._written and _routes.listeners:
            _routes.note(self._parameter, self.obstacle)
        self._buffer = None  # autograd copies a gradient that anybody else holds

    def _commit(self) -> None:
        parameter, buffer = self._parameter, self._buffer
        assert buffer is not None
        if self._narrow is not None:
            narrow, overwrite = self._narrow
            buffer = narrow.copy_(buffer) if overwrite else narrow.add_(buffer)
        if self._main_grad is None:
            parameter.grad = buffer
        elif self._watch is None:
            self.result = _megatron.placeholder_gradient(parameter)
        else:
            self._watch.note_write(buffer)
        if _looks_for_nan() and buffer.isnan().any():
            raise RuntimeError(
                f"the gradient of a parameter of shape {tuple(parameter.shape)} has nan values"
            )
        _ledger.after_write(buffer)
        if self._ledger is not None and self._has_sum:
            self._ledger.record(parameter, buffer)


def parameter_gradients(
    input: Tensor,
    grad_output: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    weight_accumulator: Node,
    bias_accumulator: Node = None,
    sm_margin: int = 0,
    transposed: bool = False,
) -> tuple[Tensor | None, Tensor | None]:
    """A linear layer's weight and bias. Returns what backward is to return for the two."""
    with (
        Destination(weight, weight_accumulator, grad_output) as to_weight,
        Destination(bias, bias_accumulator, grad_output) as to_bias,
    ):
        to_weight.add_product(
            input, grad_output, to_bias, transposed=transposed, sm_margin=sm_margin
        )
    return to_weight.result, to_bias.result


def _obstacle(parameter: Tensor, accumulator: Node, operand: Tensor) -> str | None:
    """Why the gradient must go through autograd, whatever buffer the parameter has."""
    if accumulator is None:
        return _UNWANTED
    if not parameter.is_leaf:
        return "it is computed from other tensors"
    if internals.in_compiled_autograd():
        return "compiled autograd ran the backward pass"
    try:
        if not internals.will_engine_execute(accumulator):
            return _UNWANTED
    except RuntimeError:
        return _ASKED_FOR
    if not parameter.requires_grad:  # frozen since the forward pass
        return _UNWANTED
    if torch.is_grad_enabled():
        return _CREATES_GRAPH
    if internals.tensor_hooks(parameter):
        return "it has a tensor hook"
    if not is_plain(operand):
        return "the output's gradient is batched, sparse or a tensor subclass"
    return None


def routine(parameter: Tensor) -> Tensor | torch.dtype | None:
    """The rule by which the Function in C++ may do without a `Destination`.

    Where one would only add, with nobody to tell, this is its buffer, or the dtype of the `.grad`
    that it would make. Otherwise it is None.
    """
    if _ledger.any_open() or _routes.listeners or _megatron.has_a_say(parameter):
        return None
    if _looks_for_nan() or internals.dispatch_mode_count() or not internals.has_device_threads():
        return None
    main_grad = _gradients.main_grad_of(parameter)
    if main_grad is None:
        grad, dtype = parameter.grad, gradient_dtype(parameter)
        if grad is None:
            return dtype
        is_plain_grad = type(grad) is Tensor and not grad.requires_grad
        return grad if is_plain_grad and grad.dtype is dtype else None
    watch = _gradients.find_watch(parameter)
    is_noted = watch is not None and watch.has_noted(main_grad)
    return main_grad if is_noted and is_plain(main_grad) else None


def gradient_dtype(parameter: Tensor, or_main_grad: bool = True) -> torch.dtype:
    """The dtype in which autograd is to have this tensor's gradient."""
    if not parameter.is_leaf:
        return parameter.dtype
    if (dtype := parameter.grad_dtype) is not None:
        return dtype
    main_grad = _gradients.main_grad_of(parameter) if or_main_grad else None
    return parameter.dtype if main_grad is None else main_grad.dtype


def is_plain(tensor: Tensor) -> bool:
    """False for subclasses, and for the wrappers that vmap and its kin put around tensors."""
    return (
        type(tensor) in _extension.PLAIN_TYPES
        and tensor.layout is torch.strided
        and internals.has_storage(tensor)
    )


def _takes(dtype: torch.dtype, operand: Tensor) -> bool:
    """Whether kernels can add what they make of `operand` to a buffer of this dtype."""
    return dtype is torch.float32 or dtype is operand.dtype


def _is_writable(grad: Tensor) -> bool:
    return not grad.requires_grad and is_plain(grad) and 0 not in grad.stride()


def _looks_for_nan() -> bool:
    """Anomaly mode checks only the gradients that autograd is given."""
    return torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()
