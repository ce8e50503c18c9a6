"""The transfers that the algorithms are made of, over a process group."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor


class Transport(Protocol):
    """Each call is collective, takes contiguous tensors, and is ordered on the current stream.

    A `whole` is the ranks' shards, one after another along the first dimension.
    """

    rank: int
    size: int
    sms_needed: int  # which a single GEMM leaves free, unless the layer has an sm_margin

    def all_gather(self, whole: Tensor, shard: Tensor) -> None:
        """Fills `whole`."""

    def reduce_scatter(self, shard: Tensor, whole: Tensor) -> None:
        """Sets `shard` to this rank's part of the sum of every rank's `whole`."""

    def all_reduce(self, tensor: Tensor) -> None:
        """Sums in place. Every rank gets the same bits."""

    def shift(self, received: Tensor, sent: Tensor) -> None:
        """Sends to the next rank of the ring, and receives from the one before."""

    # These two run beside a single GEMM, on its chunks.

    def exchange(self, received: Tensor, sent: Tensor, distance: int) -> None:
        """Sends to the rank that far on in the ring, and receives from the one that far back."""

    def gather_in_turn(self, blocks: Sequence[Tensor], shard: Tensor) -> Iterator[int]:
        """Fills the other ranks' blocks, from the one before downwards, and yields each rank."""


class ProcessGroupTransport:
    sms_needed = 16  # for NCCL's kernels

    def __init__(self, group: "dist.ProcessGroup") -> None:
        self._group = group
        self.rank, self.size = group.rank(), group.size()
        backends = dist.get_backend_config(group).split(",")
        self._sends_from_host = "cuda:gloo" in backends

    def all_gather(self, whole: Tensor, shard: Tensor) -> None:
        # Newer versions of torch rename these two, and warn of the old names.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        gather(whole, shard, group=self._group)

    def gather_in_turn(self, blocks: Sequence[Tensor], shard: Tensor) -> Iterator[int]:
        for distance in range(1, self.size):
            peer = (self.rank - distance) % self.size
            self.exchange(blocks[peer], shard, distance)
            yield peer

    def reduce_scatter(self, shard: Tensor, whole: Tensor) -> None:
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        scatter(shard, whole, group=self._group)

    def all_reduce(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor, group=self._group)

    def shift(self, received: Tensor, sent: Tensor) -> None:
        self.exchange(received, sent, 1)

    def exchange(self, received: Tensor, sent: Tensor, distance: int) -> None:
        if sent.is_cuda and self._sends_from_host:
            staged = torch.empty_like(received, device="cpu")
            self.exchange(staged, sent.cpu(), distance)
            received.copy_(staged)
            return
        after, before = (self.rank + distance) % self.size, (self.rank - distance) % self.size
        # As one batch, or every rank's send would wait for a receive that is queued behind a send.
        pair = [
            dist.P2POp(dist.isend, sent, group=self._group, group_peer=after),
            dist.P2POp(dist.irecv, received, group=self._group, group_peer=before),
        ]
        for work in dist.batch_isend_irecv(pair):
            work.wait()
