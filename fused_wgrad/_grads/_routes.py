"""The record, for `report`, of which way each gradient went.

Backward runs on other threads, so listeners are kept for the process and not for the thread.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

# Told of every contribution: the parameter, and why it was not added in place, or None.
Listener = Callable[[Tensor, str | None], None]

listeners: dict[Listener, dict[str, None]] = {}  # each with the remarks made to it, in order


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


def remark(text: str) -> None:
    """A line for each open report to print, once, under its table."""
    for remarks in tuple(listeners.values()):
        remarks[text] = None


def accumulator_of(parameter: Tensor) -> Node:
    """The node at which autograd's route ends."""
    with torch.inference_mode(False):  # which also turns autograd on again inside an operator
        return get_gradient_edge(parameter).node
