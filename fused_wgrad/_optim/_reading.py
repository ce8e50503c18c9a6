"""Which parameters have a gradient to step on, where some are in `main_grad`."""

import math
from collections.abc import Sequence

from torch import Tensor

from .._grads import _gradients
from .._grads._data_parallel import Averager
from .._kernels import _norm
from ._tensors import is_captured


def gradients_of(
    parameters: Sequence[Tensor], averager: Averager | None = None
) -> list[Tensor | None]:
    """Each parameter's whole gradient, or None if it got none.

    A `main_grad` that its owner set, and clears, always counts as a gradient.
    """
    found = [_gradients.whole_gradient(parameter) for parameter in parameters]
    attached = [
        index
        for index, parameter in enumerate(parameters)
        if hasattr(parameter, "main_grad") and _is_attached(parameter)
    ]
    if attached:
        received = _which_received([parameters[index] for index in attached], averager)
        for index, has_one in zip(attached, received, strict=True):
            if not has_one:
                found[index] = None
    return found


def _is_attached(parameter: Tensor) -> bool:
    watch = _gradients.find_watch(parameter)
    return watch is not None and watch.folds and _gradients.main_grad_of(parameter) is not None


def _which_received(parameters: list[Tensor], averager: Averager | None) -> list[bool]:
    """Autograd's writes are known. For the rest we look, which waits for the device."""
    watches = list(map(_gradients.watch, parameters))
    if is_captured(parameters[0]):
        for parameter, watch in zip(parameters, watches, strict=True):
            if parameter.requires_grad and not (watch.written or watch.replayed):
                raise RuntimeError(
                    f"a parameter of shape {tuple(parameter.shape)} got no gradient, and a "
                    "captured step cannot decide whether to skip it. Freeze it."
                )
        return [p.requires_grad or w.written for p, w in zip(parameters, watches, strict=True)]
    received = [watch.written for watch in watches]
    if averager is not None:
        received = averager.on_any_rank(received, parameters[0].device)
    if unsure := [index for index, known in enumerate(received) if not known]:
        buffers = [parameters[index].main_grad for index in unsure]  # type: ignore[attr-defined]
        largest = _norm.norm_of_each(buffers, math.inf, None)
        for index, magnitude in zip(unsure, largest.tolist(), strict=True):
            received[index] = magnitude != 0
    return received
