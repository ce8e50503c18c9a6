"""Puts the masters in the parameters' places in an optimizer, for the length of one call."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _torch_internals as internals
from .._kernels import _masters
from ._tensors import MASTER, is_16_bit

Gradients = list[tuple[Tensor, Tensor | None]]  # each parameter with the gradient to step on

AT_REST = "_fused_wgrad_wrapped"  # a wrapped optimizer's attribute, which is False during a loan
STEP_HOOKS = ("step_pre", "step_post")


class Loan:
    """`close` undoes any part of `open`, and may be repeated, so an interrupt breaks nothing."""

    def __init__(self, outer: Optimizer, inner: Optimizer, masters: dict[Tensor, Tensor]) -> None:
        self._hooks = {event: internals.optimizer_hooks(outer, event) for event in STEP_HOOKS}
        self._inner, self._masters = inner, masters
        self._stored = [inner.state.get(parameter, {}).get(MASTER) for parameter in masters]
        self._handed: list[tuple[Tensor, Tensor, Tensor | None, Tensor | None]] = []
        self._is_open = self._publishes = False

    def run(self, call: Callable[[], Any], gradients: Gradients | None, syncs: bool = True) -> Any:
        """With `syncs`, masters take up edits of their weights, and are rounded into them after."""
        try:
            self.open(gradients, syncs)
            result = call()
            self.close()
        except BaseException:
            self.close()
            raise
        return result

    def open(self, gradients: Gradients | None, syncs: bool = True) -> None:
        self._is_open = True
        inner, masters, handed = self._inner, self._masters, []
        if syncs:
            _masters.refresh(*self._shards())
            self._publishes = True
        for parameter, gradient in gradients or ():
            holder = masters.get(parameter, parameter)
            handed.append((parameter, holder, parameter.grad, gradient))
            holder.grad = gradient
        self._handed = handed
        self._replace(masters)
        state = inner.state
        for parameter, master in masters.items():
            master.requires_grad = True
            entry = state.get(parameter, {})
            entry.pop(MASTER, None)
            if entry:  # an optimizer starts a parameter's state if it finds none
                state[master] = entry
            state.pop(parameter, None)
        # The hooks run round the outer step, where an edit of a weight counts.
        internals.set_optimizer_hooks(inner, {event: {} for event in STEP_HOOKS})
        vars(inner)[AT_REST] = False

    def close(self) -> None:
        if not self._is_open:
            return
        inner, masters = self._inner, self._masters
        self._replace({master: parameter for parameter, master in masters.items()})
        for parameter, holder, own, gradient in self._handed:
            if holder.grad is not gradient:  # the optimizer has cleared or replaced it
                parameter.grad = holder.grad
            elif holder is parameter:
                parameter.grad = own
        self._handed = []
        state = inner.state
        for (parameter, master), stored in zip(masters.items(), self._stored, strict=True):
            master.grad, master.requires_grad = None, False
            if (entry := state.get(master)) is not None:
                state[parameter] = entry
                del state[master]
            if stored is not None:
                state.setdefault(parameter, {})[MASTER] = stored
        if self._publishes:
            _masters.publish(*self._shards())
            self._publishes = False
        internals.set_optimizer_hooks(inner, self._hooks)
        vars(inner)[AT_REST] = True
        self._is_open = False

    def _shards(self) -> tuple[list[Tensor], list[Tensor]]:
        masters, weights = list(self._masters.values()), list(self._masters)
        return internals.local_shards(masters), internals.local_shards(weights)

    def _replace(self, replacements: dict[Tensor, Tensor]) -> None:
        """In place, since LBFGS keeps its group's list."""
        for group in self._inner.param_groups:
            group["params"][:] = [replacements.get(old, old) for old in group["params"]]


def is_wrapped(optimizer: Optimizer) -> bool:
    return AT_REST in vars(optimizer)


def refuse_direct_call(optimizer: Optimizer, *_: object) -> None:
    """Without the masters, a step or a load would round all that it writes to 16 bits."""
    if vars(optimizer).get(AT_REST):
        raise RuntimeError(
            f"this {type(optimizer).__name__} is wrapped: step and load the MasterWeights that "
            "holds it"
        )


def check_reachable(optimizer: Optimizer) -> None:
    """A loan reaches only `param_groups` and `state`, and whatever shares their lists and dicts."""
    lists = [group["params"] for group in optimizer.param_groups]
    lent = {id(parameter) for group in lists for parameter in group if is_16_bit(parameter)}
    seen = {id(shared) for shared in (optimizer, optimizer.state, *lists)}

    def holds_one(value: Any) -> bool:
        if id(value) in seen or torch.is_tensor(value):
            return id(value) in lent
        seen.add(id(value))
        parts: Iterable[Any] = value if isinstance(value, list | tuple | set) else ()
        if isinstance(value, dict | Optimizer):
            mapping = value if isinstance(value, dict) else vars(value)
            parts = (*mapping, *mapping.values())
        return any(map(holds_one, parts))

    if names := [name for name, value in vars(optimizer).items() if holds_one(value)]:
        raise TypeError(
            f"MasterWeights cannot wrap this {type(optimizer).__name__}: it keeps 16-bit "
            f"parameters in {names[0]!r}, and would step those and not their masters. It must find "
            "them through param_groups and state alone. If it holds another optimizer, wrap that."
        )
