"""Lets FP8 layers that are called in a row on one tensor, as q, k and v are, quantize it once.

Only the latest input is remembered, until it is freed or a backward pass begins.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .. import _torch_internals as internals
from .._build import _extension
from .._kernels._fp8 import Quantized


class _Latest(NamedTuple):
    input: weakref.ref[Tensor]
    state: tuple[Any, ...]
    users: set[int]
    quantized: Quantized


_latest: _Latest | None = None


def shared(
    input: Tensor, weight: Tensor, with_transposed: bool, quantize: Callable[[], Quantized]
) -> Quantized:
    """What `quantize` returns, or returned for the layer before."""
    global _latest
    if input.is_inference() or not (input.is_cpu or _extension.serves(input)):
        return quantize()
    # Another stream has not waited for the copy, and another captured graph would not make it.
    queue = None if input.is_cpu else _extension.load().current_queue(input)
    state = internals.version_of(input), input.data_ptr(), queue, with_transposed
    latest = _latest
    # A layer that comes again has begun a new pass, and a reused buffer may have been refilled
    # behind its version counter.
    if not (
        latest
        and latest.input() is input
        and latest.state == state
        and id(weight) not in latest.users
    ):
        _latest = latest = None  # frees its memory first
        _latest = latest = _Latest(weakref.ref(input, forget), state, set(), quantize())
    latest.users.add(id(weight))
    return latest.quantized


def forget(_: object = None) -> None:
    global _latest
    _latest = None
