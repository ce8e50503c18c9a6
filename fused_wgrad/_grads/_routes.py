"""Tells `report` and `track_norm` which way each gradient went.

Backward runs on other threads, so listeners are kept for the process and not for the thread.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

Hook = TypeVar("Hook")

# Told of every contribution: the parameter, and why it was not added in place, or None.
Listener = Callable[[Tensor, str | None], None]

listeners: dict[Listener, dict[str, None]] = {}  # each with the remarks made to it, in order
stock_calls: dict[object, dict[int, str]] = {}  # for each open report, by the weight's id


@contextmanager
def listening(listener: Listener, remarks: dict[str, None]) -> Iterator[None]:
    listeners[listener] = remarks
    try:
        yield
    finally:
        del listeners[listener]


def note(parameter: Tensor, obstacle: str | None) -> None:
    for listener in tuple(listeners):
        listener(parameter, obstacle)


def note_stock_call(weight: Tensor, why: str) -> None:
    """A layer has made stock's operations, so autograd will bring its gradients."""
    for reasons in stock_calls.values():
        reasons[id(weight)] = why


def remark(text: str) -> None:
    """A line for each open report to print, once, under its table."""
    for remarks in tuple(listeners.values()):
        remarks[text] = None


def accumulator_of(parameter: Tensor) -> Node:
    """The node at which autograd's route ends."""
    with torch.inference_mode(False):  # which also turns autograd on again inside an operator
        return get_gradient_edge(parameter).node


@contextmanager
def watching_autograd(
    parameter: Tensor, callback: Callable[[Tensor, Tensor], None]
) -> Iterator[None]:
    """Shows `callback` the parameter and each gradient that autograd is about to add to it."""

    @passive
    def hook(gradients: tuple[Tensor | None]) -> None:
        if gradients[0] is not None:
            callback(parameter, gradients[0])

    node = accumulator_of(parameter)  # the parameter holds its node only weakly
    with node.register_prehook(hook):
        yield


def passive(hook: Hook) -> Hook:
    """Marks a pre-hook of ours, or its class, as no reason to hand the gradient to autograd."""
    hook.fused_wgrad_passive = True  # type: ignore[attr-defined]
    return hook
