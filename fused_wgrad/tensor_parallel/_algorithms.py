"""GEMMs with the communication before or after them, arranged so that each hides the other.

Tensors are matrices with one row for each token. Rank r's shard is the r-th block of rows.
"""

import itertools
from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar

import torch
from torch import Tensor

from ._streams import beside, exposed
from ._transport import Transport

T = TypeVar("T")


def matmul(
    rows: Tensor, matrix: Tensor, bias: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """Always with `out`, which autocast leaves alone: buffers and products must share a dtype."""
    if out is None:
        out = rows.new_empty(len(rows), matrix.shape[1])
    if bias is None:
        return torch.mm(rows, matrix, out=out)
    return torch.addmm(bias, rows, matrix, out=out)


def _blocks(whole: Tensor, count: int) -> Tensor:
    return whole.unflatten(0, (count, len(whole) // count))


def _empty_whole(shard: Tensor, transport: Transport) -> Tensor:
    return shard.new_empty(len(shard) * transport.size, *shard.shape[1:])


def _empty_shard(whole: Tensor, transport: Transport) -> Tensor:
    return whole.new_empty(len(whole) // transport.size, *whole.shape[1:])


def gathered(shard: Tensor, transport: Transport) -> Tensor:
    whole = _empty_whole(shard, transport)
    exposed(transport.all_gather, whole, shard.contiguous())
    return whole


def scattered(whole: Tensor, transport: Transport) -> Tensor:
    shard = _empty_shard(whole, transport)
    exposed(transport.reduce_scatter, shard, whole.contiguous())
    return shard


def bulk_gather(shard: Tensor, transport: Transport, work: Callable[[], T]) -> tuple[Tensor, T]:
    """Gathers `shard` under some `work` that does not need it."""
    whole = _empty_whole(shard, transport)
    with beside(transport.all_gather, whole, shard.contiguous()):
        return whole, work()


def bulk_reduce(
    partial: Tensor, transport: Transport, scatter: bool, work: Callable[[], T]
) -> tuple[Tensor, T]:
    """Sums `partial` over the ranks, in place unless scattered, under some other `work`."""
    if not scatter:
        with beside(transport.all_reduce, partial):
            return partial, work()
    shard = _empty_shard(partial, transport)
    with beside(transport.reduce_scatter, shard, partial):
        return shard, work()


def ring_gather_matmul(
    shard: Tensor, matrix: Tensor, bias: Tensor | None, transport: Transport
) -> tuple[Tensor, Tensor]:
    """The gathered rows, and their product. Each block is passed on while it is multiplied."""
    rank, size = transport.rank, transport.size
    whole = _empty_whole(shard, transport)
    product = whole.new_empty(len(whole), matrix.shape[1])
    blocks, products = _blocks(whole, size), _blocks(product, size)
    blocks[rank].copy_(shard)
    for step in range(size):
        held, arriving = (rank - step) % size, (rank - step - 1) % size
        last = step == size - 1
        with nullcontext() if last else beside(transport.shift, blocks[arriving], blocks[held]):
            matmul(blocks[held], matrix, bias, products[held])
    return whole, product


def ring_matmul_scatter(rows: Tensor, matrix: Tensor, transport: Transport) -> Tensor:
    """This rank's shard of the summed products.

    Each shard's running sum goes round the ring and ends at its owner. A rank computes its own term
    while that sum is on its way.
    """
    rank, size = transport.rank, transport.size
    blocks = _blocks(rows, size)
    running = matmul(blocks[(rank - 1) % size], matrix)
    for step in range(1, size):
        received = torch.empty_like(running)
        with beside(transport.shift, received, running):
            term = matmul(blocks[(rank - step - 1) % size], matrix)
        running = term.add_(received)
    return running


def pipelined_matmul_reduce(
    rows: Tensor, matrix: Tensor, transport: Transport, scatter: bool, chunks: int
) -> Tensor:
    """The summed products, or this rank's shard of them. A chunk is reduced under the next GEMM."""
    # To be scattered, a chunk takes the same rows from every rank's block.
    blocks = _blocks(rows, transport.size if scatter else 1)
    length = blocks.shape[1]
    result = rows.new_empty(length, matrix.shape[1])
    chunks = max(1, min(chunks, length))
    bounds = [length * index // chunks for index in range(chunks + 1)]

    reduce = transport.reduce_scatter if scatter else transport.all_reduce
    waiting: tuple[Tensor, ...] = ()
    for start, end in itertools.pairwise(bounds):
        chunk, place = blocks[:, start:end].flatten(0, 1), result[start:end]
        with beside(reduce, *waiting) if waiting else nullcontext():
            partial = matmul(chunk, matrix, out=None if scatter else place)
        waiting = (place, partial) if scatter else (place,)
    exposed(reduce, *waiting)
    return result
