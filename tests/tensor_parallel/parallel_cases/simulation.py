"""CPU stand-ins: two streams whose races are detected, and symmetric memory in shared files."""

import contextlib
import itertools
import time
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fused_wgrad.tensor_parallel import _streams, _symmetric


class Timeline(TorchDispatchMode):
    """Finds memory that both streams use, one of them writing, with no wait between.

    That is every result that some delay could change. `order` has a T for each operator on the
    communication stream, a G for each GEMM, and a | where the compute stream waits.
    """

    def __init__(self):
        super().__init__()
        self.races, self.order = [], ""
        self._communication = _streams.communication_stream(torch.device("cpu"))
        self._unawaited = {False: [], True: []}  # by whether the stream communicates

    @contextlib.contextmanager
    def recording(self):
        def wait_stream(waiting, awaited):
            self._unawaited[awaited is self._communication].clear()
            self.order += "|" if awaited is self._communication else ""

        with mock.patch.object(torch.cpu.Stream, "wait_stream", wait_stream), self:
            yield self

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if func.is_view or "empty" in name or name == "barrier":
            return result
        communicates = torch.cpu.current_stream() is self._communication
        self.order += "T" if communicates else "G" if name.rstrip("_") in ("mm", "addmm") else ""
        written = args[0] if func.namespace == "c10d" and name != "send" else result
        for writes, tensors in ((False, (args, kwargs)), (True, written)):
            for tensor in tree_leaves(tensors):
                if isinstance(tensor, torch.Tensor) and tensor.numel():
                    self._access(name, tensor, writes, communicates)
        return result

    def _access(self, name, tensor, writes, communicates):
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        start = tensor.data_ptr()
        end = start + (last + 1) * tensor.element_size()
        for other, other_start, other_end, other_writes, _ in self._unawaited[not communicates]:
            if (writes or other_writes) and start < other_end and other_start < end:
                self.races.append((other, name))
        # The storage is kept so that its address is not used again.
        self._unawaited[communicates].append((name, start, end, writes, tensor.untyped_storage()))


class SharedFiles:
    """The part of torch's symmetric-memory handle that the transport uses."""

    lag = 0.0  # seconds that this rank loses after each barrier
    skipped_channel = None

    def __init__(self, prefix, size, group):
        self._group = group
        paths = [f"{prefix}-{rank}" for rank in dist.get_process_group_ranks(group)]
        self._buffers = [torch.from_file(path, True, size, dtype=torch.uint8) for path in paths]

    def get_buffer(self, rank, sizes, dtype):
        return self._buffers[rank].view(dtype).view(sizes)

    def barrier(self, channel, timeout_ms):
        if channel != self.skipped_channel:
            dist.barrier(self._group)
        time.sleep(self.lag)


_serial = itertools.count()


@contextlib.contextmanager
def simulate_symmetric_memory(folder):
    def register(size, device, group):
        return None, SharedFiles(f"{folder}/memory-{next(_serial)}", size, group)

    # Buffers start small, so that they grow.
    with (
        mock.patch.multiple(_symmetric, register=register, _SMALLEST_BUFFER=64),
        mock.patch.object(_symmetric, "check_available"),
    ):
        yield
