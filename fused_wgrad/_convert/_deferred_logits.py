"""Logits that are not computed until it is clear what a model does with them.

They follow scaling, `tanh`, widening and flattening. If `F.cross_entropy` comes next, the head
computes that loss itself. Any other use computes the logits, repeats those steps on them and goes
on as stock would. So the loss is the model's own, though we know nothing of the model.
"""

import contextlib
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _torch_internals as internals
from .._kernels._cross_entropy import Formula, loss_dtype
from .._layers._autocast import autocast_dtype, compute_dtype
from .._layers._calls import is_plain
from .._layers._linear import linear
from .._layers._loss import head_loss


class _Form(NamedTuple):
    """The values are `outer * tanh(inner * logits)`, or `inner * logits` if `outer` is zero."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    inner: float = 1.0
    outer: float = 0.0


def call_module(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """With its hooks, even while its calls are deferred."""
    return getattr(type(module), internals.MODULE_CALL)(module, *args, **kwargs)


@contextlib.contextmanager
def shadowed(module: nn.Module, method: str, replacement: Callable[..., Any]) -> Iterator[None]:
    vars(module)[method] = replacement
    try:
        yield
    finally:
        vars(module).pop(method, None)


class HeadCall:
    """A deferred call of a head, with the operands that it had. `logits` stands for its result."""

    def __init__(self, head: Any, input: Tensor) -> None:
        weight = head.weight
        # Autograd lets a model change the input of a frozen head in place.
        input = input.to(compute_dtype(input), copy=not weight.requires_grad)
        self._head, self._operands, self.device = head, (input, weight, head.bias), input.device
        self._versions = list(map(internals.version_of, self._operands))
        self._autocast, self._hooks = autocast_dtype(input), internals.saved_tensor_hooks()
        self._is_sharded = bool(internals.call_hooks(head))
        self._gave_loss, self._computed_for = False, ""  # the use that needed the logits
        self.steps: list[tuple[DeferredLogits, Callable[[], Tensor]]] = []  # none once closed
        form = _Form((*input.shape[:-1], weight.shape[0]), input.dtype)
        self.logits = self.defer(form, lambda: self._run(linear))

    def can_defer(self) -> bool:
        """Not within a checkpoint, whose backward would repeat the operation on real logits."""
        is_recorded = torch.is_grad_enabled() and internals.saved_tensor_hooks() == self._hooks
        return is_recorded and bool(self.steps)

    def defer(self, form: _Form, step: Callable[[], Tensor]) -> "DeferredLogits":
        empty = torch.empty(form.shape, dtype=form.dtype, device="meta", requires_grad=True)
        deferred = empty.as_subclass(DeferredLogits)
        vars(deferred).update(call=self, form=form, computed=None)
        self.steps.append((deferred, step))
        return deferred

    def compute(self, use: str) -> None:
        """Takes every step so far, in order, since the use may change one's result in place."""
        with torch.enable_grad(), self._as_at_the_call():
            for deferred, step in self.steps:
                deferred.computed, self._computed_for = step(), use
        self.close()

    def loss(self, target: Tensor, reduction: str, formula: Formula) -> Tensor:
        self._gave_loss, losses = True, []

        # FSDP gathers the weight again when backward reaches the head's result, which it may also
        # round. So it gets a zero, which backward must pass to reach the loss.
        def forward(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            losses.append(head_loss(input, weight, bias, target, reduction, formula))
            return losses[0].reshape(-1)[:0].sum() if self._is_sharded else losses[0]

        with self._as_at_the_call():
            result = self._run(forward)
        return losses[0] + result.to(losses[0].dtype) if self._is_sharded else result

    def finish(self) -> str:
        """When the model returns. Says what became of the call."""
        if not self._gave_loss:
            self.compute("the model's output")
            return f"kept its own loss: its logits go to {self._computed_for}"
        use = self._computed_for
        return f"fused its loss, but also made logits for {use}" if use else "fused its loss"

    def close(self) -> None:
        """Breaks the cycles, which would keep the head's input until garbage is collected."""
        vars(self).update(steps=[], logits=None, _operands=None)

    def _run(self, forward: Callable[[Tensor, Tensor, Tensor | None], Tensor]) -> Tensor:
        head, (input, weight, bias) = self._head, self._operands
        if list(map(internals.version_of, self._operands)) != self._versions:
            raise RuntimeError(
                "With fuse_loss=True, the head's input and parameters must not be changed in place "
                "before its logits are used. Convert without fuse_loss."
            )
        if not self._is_sharded:
            return forward(input, weight, bias)

        def on_gathered(input: Tensor) -> Tensor:
            return forward(input, *(weight, bias) if is_plain(weight) else (head.weight, head.bias))

        with shadowed(head, "forward", on_gathered):
            return call_module(head, input)

    @contextlib.contextmanager
    def _as_at_the_call(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.steps and autocast_dtype(self._operands[0]) != (dtype := self._autocast):
                stack.enter_context(torch.autocast(self.device.type, dtype, dtype is not None))
            if internals.saved_tensor_hooks() != self._hooks:
                hooks = self._hooks or (Tensor.detach, Tensor.detach)
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
            yield


class DeferredLogits(Tensor):
    """Has a shape and a dtype, but no memory."""

    call: HeadCall
    form: _Form
    computed: Tensor | None

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.call.device

    def loss(self, target: Tensor, reduction: str, ignored: int, smoothing: float = 0.0) -> Tensor:
        inner, outer = self.form.inner, self.form.outer
        formula = Formula(ignored, smoothing, inner * (outer or 1), outer)
        return self.call.loss(target, reduction, formula)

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
        if isinstance(self, cls) and self.call.steps and func in _DESCRIPTIONS:
            return super().__torch_function__(func, types, args, kwargs)
        if isinstance(self, cls) and self.call.can_defer():
            if func is F.cross_entropy and (loss := _cross_entropy(*args, **kwargs)) is not None:
                return loss
            if func in _STEPS and not kwargs and (form := _STEPS[func](self, *args[1:])):
                return self.call.defer(form, lambda: func(self.computed, *args[1:]))
        use = torch.overrides.resolve_name(func) or getattr(func, "__name__", repr(func))
        args, kwargs = map_logits(lambda logits: logits.value(use), (args, kwargs))
        return func(*args, **kwargs)


def map_logits(function: Callable[[DeferredLogits], Any], tree: Any) -> Any:
    """Replaces each stand-in among a call's arguments, or in a model's output."""
    if isinstance(tree, DeferredLogits):
        return function(tree)
    if type(tree) in (list, tuple):
        return type(tree)(map_logits(function, each) for each in tree)
    if type(tree) is dict:
        return {name: map_logits(function, each) for name, each in tree.items()}
    for name, each in list(tree.items()) if isinstance(tree, dict) else ():
        if isinstance(each, DeferredLogits):  # in place, since a ModelOutput is slow to make
            tree[name] = value = function(each)
            if value is None and isinstance(tree, OrderedDict):  # it has no key for a None
                OrderedDict.__delitem__(tree, name)
    return tree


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
    loss = logits.loss(target, reduction, ignore_index, label_smoothing)
    return loss.to(form.dtype if autocast_dtype(target) is None else loss_dtype(form.dtype))
