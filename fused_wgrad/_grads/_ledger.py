"""The sums of squares that GEMM epilogues have taken inside `track_norm` blocks, while they hold.

A sum is void once its gradient's version has moved by any write but ours. Some writes leave the
version alone: `_foreach_zero_` on a GPU, collectives, anything through `.data`. So a few of the
gradient's elements are kept as witnesses, and the device reads it again if they have changed.

Backward runs on other threads, so open ledgers are kept for the process and not for the thread.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .._build import _extension
from .._kernels import _norm
from .._torch_internals import base_of, version_of

_WITNESSES = 64

_open: list["Ledger"] = []


class Ledger:
    def __init__(self, parameters: Iterable[Tensor], device: torch.device) -> None:
        self._index = {id(parameter): index for index, parameter in enumerate(parameters)}
        self._sums = torch.empty(len(self._index), dtype=torch.float32, device=device)
        self._taken: dict[int, tuple[Tensor, Tensor]] = {}  # the gradient summed; its witnesses
        self._versions: dict[int, int] = {}  # after our last write, by `_owner`

    def slot(self, parameter: Tensor) -> Tensor:
        return self._sums[self._index[id(parameter)]]

    def record(self, parameter: Tensor, gradient: Tensor) -> None:
        """`slot` holds the sum of `gradient` as it is now."""
        self._taken[id(parameter)] = gradient, _witnesses(gradient).clone()
        self._versions[_owner(gradient)] = version_of(gradient)

    def index_of_sum(self, parameter: Tensor, gradient: Tensor) -> int | None:
        """The place of this gradient's sum, unless the host can tell that there is none."""
        self._void_if_moved(gradient)
        summed, _ = self._taken.get(id(parameter), (None, None))
        return self._index[id(parameter)] if summed is gradient else None

    def norms(self, parameters: list[Tensor]) -> tuple[Tensor, ...]:
        """Of the gradients of some that have an `index_of_sum`."""
        gradients, then = zip(*(self._taken[id(p)] for p in parameters), strict=True)
        before, now = torch.stack(then), torch.stack(list(map(_witnesses, gradients)))
        # Zeros bear no witness to zeroing or scaling.
        doubted = (before != now).any(1) | ~before.any(1)
        sums = torch.stack(list(map(self.slot, parameters)))
        return torch.where(doubted, _reread(list(gradients), doubted), sums).sqrt().unbind()

    def _void_if_moved(self, buffer: Tensor) -> None:
        owner, version = _owner(buffer), version_of(buffer)
        if self._versions.get(owner, version) != version:
            del self._versions[owner]
            self._taken = {k: v for k, v in self._taken.items() if _owner(v[0]) != owner}


def _owner(gradient: Tensor) -> int:
    """The views of a flat buffer share its version."""
    base = base_of(gradient)
    return id(gradient if base is None else base)


def _witnesses(gradient: Tensor) -> Tensor:
    step = (gradient.numel() - 1) // (_WITNESSES - 1)
    return gradient.as_strided((_WITNESSES,), (step,))


def _reread(gradients: list[Tensor], wanted: Tensor) -> Tensor:
    """The sum of squares of each that is wanted. The host does not wait to learn which."""
    if _extension.serves(gradients[0]):
        return _extension.load().reread(gradients, wanted).sum(1)
    pairs = zip(gradients, wanted.tolist(), strict=True)
    return torch.stack([_norm.sum_of_squares(g if w else g[:0], "reference") for g, w in pairs])


@contextmanager
def opened(ledger: Ledger) -> Iterator[None]:
    _open.append(ledger)
    try:
        yield
    finally:
        _open.remove(ledger)


def any_open() -> bool:
    return bool(_open)


def before_write(parameter: Tensor, buffer: Tensor | None = None) -> Ledger | None:
    """Voids the sums of a gradient about to change. Returns a ledger that wants a new one."""
    wanting = None
    for ledger in tuple(_open):
        ledger._taken.pop(id(parameter), None)
        if buffer is not None:
            ledger._void_if_moved(buffer)
            if id(parameter) in ledger._index and _can_be_summed(buffer):
                wanting = ledger
    return wanting


def _can_be_summed(buffer: Tensor) -> bool:
    return buffer.dtype is torch.float32 and buffer.is_contiguous() and buffer.numel() > 0


def after_write(buffer: Tensor) -> None:
    """Spares the other views of its flat buffer. Only for one that `before_write` was given."""
    for ledger in tuple(_open):
        ledger._versions[_owner(buffer)] = version_of(buffer)


def void_all() -> None:
    for ledger in tuple(_open):
        ledger._taken.clear()
