"""Keeps the parameters that every rank holds the same to the bit.

Nothing reduces their gradients: each rank computes them from the same numbers. Kernels add in
different orders, and timing can choose another kernel on another rank, so it may not choose theirs.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from .._build import _extension


@functools.cache
def stop_tuning() -> None:
    """For the rest of the process: any layer but ours may be a replica."""
    _extension.when_loaded(lambda module: module.tune_only_on_request())


@contextmanager
def tuned(shard: Tensor) -> Iterator[None]:
    """Lets this thread tune the GEMM of a gradient that no other rank of the group computes."""
    if not _extension.serves(shard):
        yield
        return
    module = _extension.load()
    module.request_tuning(True)
    try:
        yield
    finally:
        module.request_tuning(False)
