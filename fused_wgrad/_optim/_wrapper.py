"""Steps another optimizer on fp32 masters."""

import contextlib
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _torch_internals
from .._kernels import _masters, _norm
from .._kernels._adamw import Scaling
from . import _checkpoint, _tensors
from ._base import Base, Closure, evaluate
from ._masters import Master, fit_state


def _shared(name: str) -> Any:
    """The inner optimizer's attribute, which loading a state_dict replaces."""
    return property(
        lambda self: getattr(self._inner, name),
        lambda self, value: setattr(self._inner, name, value),
    )


class Wrapper(Base):
    param_groups = _shared("param_groups")
    state = _shared("state")
    defaults = _shared("defaults")

    def _check_and_hold(self, optimizer: Optimizer, needs_one_gradient: str | None) -> None:
        """Changes nothing of `optimizer`. `needs_one_gradient` names an argument that does."""
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"optimizer is a {type(optimizer).__name__}: expected a torch optimizer"
            )
        if isinstance(optimizer, Base) or is_wrapped(optimizer):
            raise ValueError(
                "optimizer is already in a MasterWeights or a MixedPrecisionOptimizer, or keeps "
                "master weights itself"
            )
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self._reevaluates = isinstance(optimizer, torch.optim.LBFGS) or (
            closure is not None and closure.default is closure.empty
        )
        if isinstance(optimizer, torch.optim.LBFGS) and needs_one_gradient:
            raise ValueError(f"LBFGS does not work with {needs_one_gradient}")
        self._reevaluates &= not needs_one_gradient
        given = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if len(set(given)) < len(given):
            raise ValueError("optimizer lists a parameter twice: expected each once")
        check_apart(given)
        self._inner = optimizer

    def _take_over(self, shared_hooks: tuple[str, ...]) -> None:
        Optimizer.__setstate__(self, {})  # all of Optimizer.__init__ but the groups and the state
        _torch_internals.share_hooks(self._inner, self, *shared_hooks)
        self._inner.register_step_pre_hook(refuse_inner_step)
        vars(self._inner)["_fused_wgrad_wrapped"] = True

    def _masters(self) -> list[Master]:
        """Of each parameter that is trained, laid out as that now is."""
        raise NotImplementedError

    def _gradients(self, masters: list[Master]) -> list[Tensor | None]:
        raise NotImplementedError

    def _lend(self, masters: list[Master]) -> None:
        """Has the inner optimizer see the masters, where it does not always."""

    def _take_back(self, masters: list[Master]) -> None:
        """Undoes `_lend`."""

    def _enter(self, masters: list[Master]) -> None:
        _masters.refresh([master.copy for master in masters if master.copy])
        self._lend(masters)

    def _leave(self, masters: list[Master]) -> None:
        self._take_back(masters)
        _masters.publish([master.copy for master in masters if master.copy])

    @contextlib.contextmanager
    def _on_masters(self, masters: list[Master]) -> Iterator[None]:
        """Inside, the masters are the truth. Everywhere else the weights are."""
        with torch.no_grad():
            self._enter(masters)
        try:
            yield
        finally:
            with torch.no_grad():
                self._leave(masters)

    @_torch_internals.never_compiled
    @torch.no_grad()
    def step(self, closure: Closure | None = None) -> Any:
        reevaluates = self._reevaluates and closure is not None
        loss = None if reevaluates else evaluate(closure)
        masters = self._masters()
        try:
            if reevaluates and closure is not None:
                again = functools.partial(self._reevaluate, closure, masters)
                return self._step_inner(masters, again)
            gradients, scaling = self._hand_over_gradients(masters)
            try:
                self._step_unless_overflowed(masters, scaling)
            except BaseException:
                _unscale(gradients, scaling, undo=True)  # so that the step can be tried again
                raise
            self._update_scale(scaling)
            return loss
        finally:
            for master in masters:
                master.value.grad = None

    @torch.no_grad()
    def _reevaluate(self, closure: Closure, masters: list[Master]) -> Any:
        self._leave(masters)
        try:
            loss = evaluate(closure)
            self._hand_over_gradients(masters)
        finally:
            self._enter(masters)
        return loss

    def _hand_over_gradients(self, masters: list[Master]) -> tuple[list[Tensor], Scaling]:
        """Unscales and clips them in place, and makes them the masters' `.grad`."""
        handed = []
        for master, gradient in zip(masters, self._gradients(masters), strict=True):
            if gradient is not None:
                gradient = _tensors.laid_out_like(gradient, master.value, master.value.dtype)
                handed.append(_tensors.local(gradient))
            master.value.grad = gradient
        parameters = [master.parameter for master in masters]
        scaling = self._measure(parameters or self._all_parameters()[:1], bool(handed))
        _unscale(handed, scaling)
        return handed, scaling

    def _step_unless_overflowed(self, masters: list[Master], scaling: Scaling) -> None:
        overflowed = scaling.overflowed()
        if overflowed is None:
            self._step_inner(masters)
            return
        is_adam = type(self._inner) in (torch.optim.Adam, torch.optim.AdamW)
        if is_adam and all(group["fused"] for group in self.param_groups):
            # Its kernel skips on this flag, so the host need not wait for it.
            vars(self._inner)["found_inf"] = overflowed.float()
            try:
                self._step_inner(masters)
            finally:
                del vars(self._inner)["found_inf"]
        elif _tensors.is_captured(overflowed):
            raise RuntimeError("a captured step with a loss_scale needs Adam or AdamW, fused=True")
        elif not overflowed:
            self._step_inner(masters)

    def _step_inner(self, masters: list[Master], *arguments: Any, **keywords: Any) -> Any:
        """Its hooks run outside, where an edit of a weight counts."""
        hookless = _torch_internals.without_hooks(self._inner, "step_pre", "step_post")
        with self._on_masters(masters), hookless:
            return self._inner.step(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        """The inner optimizer's own attributes. Its methods run on the masters."""
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        found = getattr(self._inner, name)
        return self._forwarded(found) if inspect.ismethod(found) else found

    def _forwarded(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def on_masters(*arguments: Any, **keywords: Any) -> Any:
            with torch.no_grad():
                masters = self._masters()
            with self._on_masters(masters):
                return method(*arguments, **keywords)

        return on_masters

    def _kind(self) -> type:
        return type(self._inner)

    def _load_inner(self, saved: _checkpoint.Saved) -> None:
        """With masters in the groups, since torch casts the state to their dtype."""
        state, groups = self.state, self.param_groups
        entries = [entry for entry in state.values() if isinstance(entry, dict)]
        live = {id(value) for entry in entries for value in entry.values()}
        try:
            self._inner.load_state_dict(saved.plain)
        except BaseException:
            self.state, self.param_groups = state, groups
            raise
        values = [value for group in self.param_groups for value in group["params"]]
        for position, given in saved.states.items():
            if loaded := self.state.get(values[position]):
                fit_state(loaded, values[position])
                _tensors.owned(loaded, given, live)


def check_apart(parameters: list[Tensor]) -> None:
    """Others are stepped in their own memory, which they may share."""
    _tensors.check_apart(p for p in parameters if _tensors.is_narrow(p) and is_trained(p))


def is_trained(parameter: Tensor) -> bool:
    """One that was frozen after backward still has its gradient to step on."""
    return parameter.requires_grad or parameter.grad is not None


def is_wrapped(optimizer: Optimizer) -> bool:
    return "_fused_wgrad_wrapped" in vars(optimizer)


def refuse_inner_step(optimizer: Optimizer, *_: object) -> None:
    """Stepped directly, it would find no gradients, or round every update to 16 bits."""
    if not isinstance(optimizer, Wrapper):
        raise RuntimeError(
            f"this {type(optimizer).__name__} is wrapped: step the MasterWeights or "
            "MixedPrecisionOptimizer that holds it"
        )


def _unscale(gradients: list[Tensor], scaling: Scaling, undo: bool = False) -> None:
    if scaling.norm is None:
        return
    if scaling.inv_scale is None and not undo:  # this moves no data unless it has to clip
        _norm.clip_(gradients, scaling.norm, scaling.max_norm)
        return
    if (factor := scaling.factor()) is None:
        return
    if undo:
        factor = torch.where(factor > 0, factor.reciprocal(), 1)
    by_device = defaultdict(list)
    for gradient in gradients:
        by_device[gradient.device].append(gradient)
    for device, here in by_device.items():
        torch._foreach_mul_(here, factor.to(device))
