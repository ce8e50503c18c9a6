"""The sums of squares that GEMM epilogues take inside `track_norm(reread=False)`.

Backward runs on other threads, so open blocks are kept for the process and not for the thread.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from .._torch_internals import base_of, version_of
from . import _routes

_open: list["EpilogueSums"] = []


class EpilogueSums:
    """A sum holds until a layer or autograd adds to its gradient again."""

    def __init__(self, parameters: Iterable[Tensor], device: torch.device) -> None:
        self._index = {id(parameter): index for index, parameter in enumerate(parameters)}
        self._sums = torch.empty(len(self._index), dtype=torch.float32, device=device)
        self._summed: dict[int, tuple[Tensor, int]] = {}  # the gradient, and its version
        self._hooks = ExitStack()

    def element_for(self, parameter: Tensor) -> Tensor:
        return self._sums[self._index[id(parameter)]]

    def record(self, parameter: Tensor, gradient: Tensor) -> None:
        """The parameter's element holds the sum of `gradient` as it is now."""
        self._summed[id(parameter)] = gradient, version_of(gradient)
        self._hooks.enter_context(_routes.watching_autograd(parameter, self.forget))

    def forget(self, parameter: Tensor, *_: object) -> None:
        self._summed.pop(id(parameter), None)

    def norm_of(self, parameter: Tensor, gradient: Tensor) -> Tensor | None:
        summed, version = self._summed.get(id(parameter), (None, None))
        # The views of a flat buffer share one version, which says nothing of any one of them.
        if summed is gradient and (version == version_of(gradient) or base_of(summed) is not None):
            return self.element_for(parameter).sqrt()
        return None


@contextmanager
def collecting(sums: EpilogueSums) -> Iterator[None]:
    _open.append(sums)
    try:
        with sums._hooks, _routes.listening(sums.forget, {}):
            yield
    finally:
        _open.remove(sums)


def wanting(parameter: Tensor, buffer: Tensor) -> EpilogueSums | None:
    """The innermost open block that can use this gradient's sum."""
    if _open and buffer.dtype is torch.float32 and buffer.is_contiguous() and buffer.numel():
        return next((sums for sums in _open[::-1] if id(parameter) in sums._index), None)
    return None


def forget_all() -> None:
    """Call it before changing gradients by any other way than a layer's backward."""
    for sums in tuple(_open):
        sums._summed.clear()
