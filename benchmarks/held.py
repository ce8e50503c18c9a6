"""Keeps some SMs busy, as NCCL does through much of a data-parallel backward."""

import ctypes
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

from scripts.build_library import build_library


@cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("hold_sms.cu")
        return ctypes.CDLL(str(build_library(source, Path(folder))))


@contextmanager
def sms_held(count: int) -> Iterator[None]:
    """Holds them until the current stream has done the block's work.

    The block must not wait for the whole device, as loading a kernel or allocating memory may.
    """
    if count == 0:
        yield
        return
    # Filling them also loads the kernel that is to release the SMs.
    started, released = (torch.full((1,), 0, dtype=torch.int32, device="cuda") for _ in range(2))
    beside = torch.cuda.Stream(priority=-1)
    torch.cuda.synchronize()
    addresses = started.data_ptr(), released.data_ptr(), beside.cuda_stream
    if error := _library().hold_sms(count, *map(ctypes.c_void_p, addresses)):
        raise RuntimeError(f"cannot hold {count} SMs: the launch failed with error {error}")
    try:
        while started.item() < count:
            pass
        yield
        torch.cuda.current_stream().synchronize()
        if beside.query():
            raise RuntimeError("the SMs were let go before the work had ended")
    finally:
        released.fill_(1)
        torch.cuda.synchronize()
