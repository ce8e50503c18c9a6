"""Runs a transfer on the communication stream, beside the work that hides it."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

Stream = Any  # of any device type; the CPU's do nothing


@functools.cache
def communication_stream(device: torch.device) -> Stream:
    """One for each device, so that transfers which share a buffer run in the order of issue."""
    if device.type == "cpu":
        return torch.cpu.Stream()
    # At high priority, a transfer that is ready takes SMs ahead of a GEMM's waiting tiles.
    return torch.get_device_module(device).Stream(device, priority=-1)


def _fork(compute: Stream, communication: Stream) -> None:
    communication.wait_stream(compute)


def _join(compute: Stream, communication: Stream) -> None:
    compute.wait_stream(communication)


@contextmanager
def beside(
    transfer: Callable[..., None], *tensors: Tensor, fed_by: Callable[[], None] | None = None
) -> Iterator[None]:
    """Issues `transfer(*tensors)` after all work so far. It runs beside the block, and ends in it.

    The tensors are held until the compute stream has waited, so the allocator cannot hand their
    memory out early, and they need no `record_stream`. `fed_by` queues work first, for which the
    transfer waits by its own means.
    """
    if tensors[0].numel() == 0:
        yield
        return
    device = tensors[0].device
    module = torch.get_device_module(device)
    compute, communication = module.current_stream(device), communication_stream(device)
    _fork(compute, communication)
    try:
        if fed_by is not None:
            fed_by()
        with module.stream(communication):
            transfer(*tensors)
        yield
    finally:
        _join(compute, communication)


def exposed(transfer: Callable[..., None], *tensors: Tensor) -> None:
    """A transfer with nothing to hide it."""
    with beside(transfer, *tensors):
        pass
