"""The record, for `report`, of which way each gradient went.

Backward runs on other threads, so listeners are kept for the process and not for the thread.
"""

from collections.abc import Callable

from torch import Tensor

# Each is told of every contribution: the parameter, and why it was not added in place, or None.
listeners: list[Callable[[Tensor, str | None], None]] = []
remarks: list[dict[str, None]] = []


def note(parameter: Tensor, obstacle: str | None) -> None:
    for listener in tuple(listeners):
        listener(parameter, obstacle)


def remark(text: str) -> None:
    """A line for each open report to print, once, under its table."""
    for lines in tuple(remarks):
        lines[text] = None
