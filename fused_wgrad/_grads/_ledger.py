"""The sums of squares that GEMM epilogues have taken inside `track_norm` blocks, while they hold.

Backward runs on other threads, so open ledgers are kept for the process and not for the thread.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_open: list["Ledger"] = []


class Ledger:
    def __init__(self, parameters: Iterable[Tensor], device: torch.device) -> None:
        self._index = {id(parameter): index for index, parameter in enumerate(parameters)}
        self.sums = torch.empty(len(self._index), dtype=torch.float32, device=device)
        self._taken: dict[int, tuple[Tensor, int]] = {}  # the gradient summed, and its version

    def index_of_sum(self, parameter: Tensor, gradient: Tensor) -> int | None:
        """Where in `sums` the sum of squares of `gradient`, as it is now, stands."""
        summed, version = self._taken.get(id(parameter), (None, 0))
        if summed is not gradient:
            return None
        if gradient is parameter.grad or gradient._base is None:
            unchanged = gradient._version == version
        else:
            # Views of a flat buffer share one version. Autograd reaches a main_grad through a fold
            # or, where .grad is made an alias of it, directly.
            unchanged = parameter.grad is None
        return self._index[id(parameter)] if unchanged else None

    def slot(self, parameter: Tensor) -> Tensor:
        return self.sums[self._index[id(parameter)]]

    def record(self, parameter: Tensor, gradient: Tensor) -> None:
        self._taken[id(parameter)] = gradient, gradient._version


@contextmanager
def opened(ledger: Ledger) -> Iterator[None]:
    _open.append(ledger)
    try:
        yield
    finally:
        _open.remove(ledger)


def any_open() -> bool:
    return bool(_open)


def before_write(parameter: Tensor) -> Ledger | None:
    """Voids the sums of a gradient about to change. Returns a ledger that wants a new one."""
    wanting = None
    for ledger in tuple(_open):
        ledger._taken.pop(id(parameter), None)
        if id(parameter) in ledger._index:
            wanting = ledger
    return wanting


def void_all() -> None:
    for ledger in tuple(_open):
        ledger._taken.clear()
