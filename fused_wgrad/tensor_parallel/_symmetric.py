"""The same transfers as copies between the ranks' buffers in torch's symmetric memory.

A rank writes only its own buffer, and reads the others'. Each transfer is: a barrier (nobody still
reads the last one's data), a copy into the buffer, a barrier (all have written), and the reads.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._kernels._chunked import copy_beside_gemm
from .._torch_internals import load_symmetric_memory

Handle = Any  # torch's _SymmetricMemory

# A barrier is a spinning kernel. After this long, NCCL's own default, it traps instead of hanging.
TIMEOUT_MS = 600_000
_SMALLEST_BUFFER = 2**21
_ALL_HAVE_READ, _ALL_HAVE_WRITTEN = range(2)  # barrier channels


def _unavailable(reason: str) -> RuntimeError:
    return RuntimeError(
        f'transport="symmetric_memory" is unavailable: {reason}. It needs one GPU for each rank, '
        'all with peer access to each other. transport="process_group" works everywhere.'
    )


def check_available() -> None:
    if not torch.cuda.is_available():
        raise _unavailable("torch sees no GPU")


def register(size: int, device: torch.device, group: "dist.ProcessGroup") -> tuple[Tensor, Handle]:
    """Allocates `size` bytes on every rank, and maps them into all the others."""
    if device.type != "cuda":
        raise _unavailable(f"the input is on {device}")
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "symmetric memory cannot be registered during graph capture: run the largest input "
            "forward and backward once before capturing"
        )
    try:
        symmetric_memory = load_symmetric_memory()
        memory = symmetric_memory.empty(size, dtype=torch.uint8, device=device)
        # Torch clears the barriers' flags on another stream, and peers may signal at once.
        torch.cuda.synchronize(device)
        handle = symmetric_memory.rendezvous(memory, group)
        torch.cuda.synchronize(device)
    except torch.OutOfMemoryError:
        raise
    except (ImportError, AttributeError, RuntimeError) as error:
        raise _unavailable(f"torch could not set it up ({error})") from error
    return memory, handle


class _Buffers:
    """One buffer of bytes on each rank, as this rank sees them."""

    def __init__(self, size: int, device: torch.device, group: "dist.ProcessGroup") -> None:
        self.size, self.device = size, device
        with torch.inference_mode(False):  # training may write to them later
            self._memory, self._handle = register(size, device, group)
            self.of_rank = [
                self._handle.get_buffer(rank, (size,), torch.uint8) for rank in range(group.size())
            ]

    def barrier(self, channel: int) -> None:
        self._handle.barrier(channel, TIMEOUT_MS)


# A group's layers all use its last entry. Outgrown ones stay, since a slower peer or a captured
# graph may still use them; sizes at least double, so together they are smaller than the last.
_registered: "weakref.WeakKeyDictionary[dist.ProcessGroup, list[_Buffers]]" = (
    weakref.WeakKeyDictionary()
)


class SymmetricTransport:
    sms_needed = 2  # for torch's barriers

    def __init__(self, group: "dist.ProcessGroup") -> None:
        check_available()
        self._group = group
        self.rank, self.size = group.rank(), group.size()

    def _buffers_for(self, tensor: Tensor) -> _Buffers:
        known = _registered.setdefault(self._group, [])
        if not known or known[-1].size < tensor.nbytes or known[-1].device != tensor.device:
            size = max(_SMALLEST_BUFFER, 1 << (tensor.nbytes - 1).bit_length())
            known.append(_Buffers(size, tensor.device, self._group))
        return known[-1]

    def _publish(
        self, tensor: Tensor, copy: Callable[[Tensor, Tensor], object] = Tensor.copy_
    ) -> list[Tensor]:
        """Every rank's `tensor`, readable until the next call."""
        buffers = self._buffers_for(tensor)
        views = [b[: tensor.nbytes].view(tensor.dtype).view(tensor.shape) for b in buffers.of_rank]
        buffers.barrier(_ALL_HAVE_READ)
        copy(views[self.rank], tensor)
        buffers.barrier(_ALL_HAVE_WRITTEN)
        return views

    def _ring(self) -> list[int]:
        """All ranks, from this one on, so that no two read the same peer at once."""
        return [(self.rank + step) % self.size for step in range(self.size)]

    def _sum(self, total: Tensor, terms: Sequence[Tensor]) -> None:
        # Copy engines do the reading; a kernel that added remote memory would hold SMs meanwhile.
        local = total.new_empty((self.size, *total.shape))
        for rank in self._ring():
            local[rank].copy_(terms[rank])
        torch.sum(local, 0, out=total)

    def all_gather(self, whole: Tensor, shard: Tensor) -> None:
        shards, places = self._publish(shard), whole.chunk(self.size)
        for rank in self._ring():
            places[rank].copy_(shards[rank])

    def gather_in_turn(self, blocks: Sequence[Tensor], shard: Tensor) -> Iterator[int]:
        shards = self._publish(shard, copy_beside_gemm)
        for peer in self._ring()[:0:-1]:
            blocks[peer].copy_(shards[peer])
            yield peer

    def reduce_scatter(self, shard: Tensor, whole: Tensor) -> None:
        self._sum(shard, [theirs.chunk(self.size)[self.rank] for theirs in self._publish(whole)])

    def all_reduce(self, tensor: Tensor) -> None:
        flat = tensor.view(-1)
        places = flat.tensor_split(self.size)
        terms = [theirs.tensor_split(self.size)[self.rank] for theirs in self._publish(flat)]
        # Ranks publish equal sizes, and the first part is the longest.
        mine = torch.empty_like(places[0])
        self._sum(mine[: len(places[self.rank])], terms)
        sums = self._publish(mine)
        for rank in self._ring():
            places[rank].copy_(sums[rank][: len(places[rank])])

    def shift(self, received: Tensor, sent: Tensor) -> None:
        received.copy_(self._publish(sent)[(self.rank - 1) % self.size])

    def exchange(self, received: Tensor, sent: Tensor, distance: int) -> None:
        received.copy_(self._publish(sent, copy_beside_gemm)[(self.rank - distance) % self.size])
