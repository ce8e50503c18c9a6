"""Logits that are not computed until it is clear what a model does with them.

They follow scaling, `tanh`, widening and flattening. If `F.cross_entropy` comes next, the head
computes that loss itself. Any other use computes the logits, repeats those steps on them and goes
on as stock would. So the loss is the model's own, though we know nothing of the model.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _torch_internals as internals
from .._kernels._cross_entropy import Formula, loss_dtype
from .._layers._autocast import autocast_dtype, compute_dtype

# Takes the flattened target, the reduction and the formula.
FusedLoss = Callable[[Tensor, str, Formula], Tensor]


class _Form(NamedTuple):
    """The values are `outer * tanh(inner * logits)`, or `inner * logits` if `outer` is zero."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    inner: float = 1.0
    outer: float = 0.0


class HeadCall:
    """One call of a head, put off. `logits` stands for its result."""

    def __init__(
        self, input: Tensor, classes: int, run: Callable[[], Tensor], loss: FusedLoss
    ) -> None:
        self.device, self._run, self._loss = input.device, run, loss
        self._autocast = autocast_dtype(input)
        self.is_open, self.gave_loss = True, False
        self.computed_for: str | None = None  # the use that needed the logits themselves
        self._steps: list[tuple[DeferredLogits, Callable[[], Tensor]]] = []
        self.logits = self.defer(_Form((*input.shape[:-1], classes), compute_dtype(input)), run)

    def defer(self, form: _Form, step: Callable[[], Tensor]) -> "DeferredLogits":
        empty = torch.empty(form.shape, dtype=form.dtype, device="meta", requires_grad=True)
        deferred = empty.as_subclass(DeferredLogits)
        vars(deferred).update(call=self, form=form, computed=None)
        self._steps.append((deferred, step))
        return deferred

    def compute(self, use: str) -> None:
        """Takes every step so far, in order, since the use may change one's result in place."""
        if not self.is_open:
            return
        self.computed_for = use
        with torch.enable_grad(), self._as_at_the_call():
            for deferred, step in self._steps:
                deferred.computed = step()
        self.close()

    def loss(self, target: Tensor, reduction: str, formula: Formula) -> Tensor:
        self.gave_loss = True
        with self._as_at_the_call():
            return self._loss(target, reduction, formula)

    def close(self) -> None:
        """Breaks the cycles, which would keep the head's input until garbage is collected."""
        self.is_open = False
        self._steps.clear()
        vars(self).update(logits=None, _run=None, _loss=None)

    def _as_at_the_call(self) -> contextlib.AbstractContextManager[object]:
        return torch.autocast(self.device.type, self._autocast, self._autocast is not None)


class DeferredLogits(Tensor):
    """Has a shape and a dtype, but no memory."""

    call: HeadCall
    form: _Form
    computed: Tensor | None

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.call.device

    def value(self, use: str) -> Tensor:
        if internals.in_function_forward():  # autograd has taken the stand-in for the input
            raise RuntimeError(
                "fuse_loss=True cannot follow this model's logits into an autograd Function of its "
                "own, such as another library's loss. Convert without fuse_loss."
            )
        self.call.compute(use)
        if self.computed is None:
            raise RuntimeError(
                "With fuse_loss=True, a model that trains with labels has no logits after its "
                f"forward, but {use} asks for them. Convert without fuse_loss."
            )
        return self.computed

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        self = args[0] if args else None
        if isinstance(self, cls) and self.call.is_open:
            if func in _DESCRIPTIONS:
                return super().__torch_function__(func, types, args, kwargs)
            if func is F.cross_entropy and torch.is_grad_enabled():
                loss = _cross_entropy(*args, **kwargs)
                if loss is not None:
                    return loss
            elif func in _STEPS and not kwargs and torch.is_grad_enabled():
                form = _STEPS[func](self, *args[1:])
                if form is not None:
                    return self.call.defer(form, lambda: func(self.computed, *args[1:]))
        use = torch.overrides.resolve_name(func) or getattr(func, "__name__", repr(func))
        return func(*_values(args, use), **_values(kwargs, use))


def _values(arguments: Any, use: str) -> Any:
    if isinstance(arguments, DeferredLogits):
        return arguments.value(use)
    if type(arguments) in (list, tuple):
        return type(arguments)(_values(each, use) for each in arguments)
    if type(arguments) is dict:
        return {name: _values(each, use) for name, each in arguments.items()}
    return arguments


# Each step returns the form of its result, or None where that needs the logits themselves.


def _times(logits: DeferredLogits, factor: object) -> _Form | None:
    if not isinstance(factor, int | float) or factor == 0 or not math.isfinite(factor):
        return None
    form = logits.form
    if form.outer:
        return form._replace(outer=form.outer * factor)
    return form._replace(inner=form.inner * factor)


def _divided(logits: DeferredLogits, divisor: object) -> _Form | None:
    return _times(logits, 1 / divisor) if isinstance(divisor, int | float) and divisor else None


def _squashed(logits: DeferredLogits) -> _Form | None:
    return None if logits.form.outer else logits.form._replace(outer=1.0)


def _moved(logits: DeferredLogits, *places: object) -> _Form | None:
    place = places[0] if len(places) == 1 else None
    if place is torch.float32:
        return logits.form._replace(dtype=torch.float32)
    is_there = isinstance(place, torch.device) and place == logits.device
    return logits.form if is_there or place is logits.form.dtype else None


def _flattened(logits: DeferredLogits, *sizes: object) -> _Form | None:
    shape = logits.form.shape
    flat = math.prod(shape[:-1]), shape[-1]
    return (
        logits.form._replace(shape=flat) if sizes in ((-1, flat[1]), (flat[0], -1), flat) else None
    )


_STEPS: dict[object, Callable[..., _Form | None]] = {
    torch.mul: _times,
    Tensor.mul: _times,
    Tensor.__mul__: _times,
    Tensor.__rmul__: _times,
    torch.div: _divided,
    Tensor.div: _divided,
    Tensor.__truediv__: _divided,
    torch.tanh: _squashed,
    Tensor.tanh: _squashed,
    Tensor.view: _flattened,
    Tensor.reshape: _flattened,
    Tensor.to: _moved,
    Tensor.float: lambda logits: _moved(logits, torch.float32),
    Tensor.contiguous: lambda logits: logits.form,
}
_DESCRIPTIONS = {
    Tensor.size,
    Tensor.dim,
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim")),
}


def _cross_entropy(
    logits: DeferredLogits,
    target: Tensor,
    *,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    **others: object,
) -> Tensor | None:
    form = logits.form
    if (
        any(value is not None for value in others.values())
        or len(form.shape) != 2
        or reduction not in ("mean", "sum", "none")
        or not 0 <= label_smoothing <= 1
        or isinstance(target, DeferredLogits)
        or target.device != logits.device
        or (target.dtype, target.shape) != (torch.int64, form.shape[:1])
    ):
        return None
    formula = Formula(ignore_index, label_smoothing, form.inner * (form.outer or 1), form.outer)
    loss = logits.call.loss(target, reduction, formula)
    return loss.to(form.dtype if autocast_dtype(target) is None else loss_dtype(form.dtype))
