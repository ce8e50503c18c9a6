"""An all-gather or a reduce-scatter, chunk by chunk, beside one launch of the GEMM."""

import torch
from torch import Tensor

from .._kernels._chunked import ChunkedGemm, chunked_gemm, copy_beside_gemm, sum_terms
from .._kernels._reference import packed
from ._streams import beside
from ._transport import Transport


def _gemm(
    rows: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    product: Tensor,
    transport: Transport,
    first: tuple[int, int],
    sm_margin: int,
) -> ChunkedGemm:
    sm_margin = sm_margin or transport.sms_needed
    gemm = chunked_gemm(rows, matrix, bias, product, transport.size, *first, sm_margin)
    if gemm is None:
        raise RuntimeError(
            f'overlap="single_gemm" cannot multiply {rows.dtype} by a shard of shape '
            f"{tuple(matrix.shape)} on {torch.cuda.get_device_name(rows.device)}: it needs a "
            "Hopper GPU, bf16 or fp16, and sizes that are multiples of 8. overlap=True and "
            "overlap=False run everywhere."
        )
    return gemm


def gather_matmul(
    shard: Tensor, matrix: Tensor, bias: Tensor | None, transport: Transport, sm_margin: int = 0
) -> tuple[Tensor, Tensor]:
    """The gathered rows, and their product. This rank's own rows are multiplied first."""
    rank, size, shard = transport.rank, transport.size, packed(shard)
    whole = shard.new_empty(size * len(shard), shard.shape[1])
    product = shard.new_empty(len(whole), matrix.shape[1])
    gemm = _gemm(whole, matrix, bias, product, transport, (rank, rank), sm_margin)

    def gather(whole: Tensor, shard: Tensor) -> None:
        blocks = whole.chunk(size)
        for peer in transport.gather_in_turn(blocks, shard):
            gemm.announce_arrival(peer)
        copy_beside_gemm(blocks[rank], shard)

    with beside(gather, whole, shard):
        gemm.multiply_arrived(shard)
    gemm.multiply_arrived(shard)
    return whole, product


def matmul_scatter(
    rows: Tensor, matrix: Tensor, transport: Transport, sm_margin: int = 0
) -> Tensor:
    """This rank's shard of the summed products. Its own term is computed last.

    A term is received where the one before it was sent from. With the first in a spare place, those
    to be summed end up side by side.
    """
    rank, size = transport.rank, transport.size
    terms = rows.new_empty(size + 1, len(rows) // size, matrix.shape[1])
    first = (rank - 1) % size, (size - 2) % size
    gemm = _gemm(
        packed(rows), matrix, None, terms[:size].flatten(0, 1), transport, first, sm_margin
    )

    def scatter(terms: Tensor) -> None:
        *places, received = terms.unbind()
        for step in range(1, size):
            place = size - 1 - step
            gemm.wait_for(place)
            transport.exchange(received, places[place], -step)
            received = places[place]

    with beside(scatter, terms, fed_by=gemm.multiply_all):
        total = torch.empty_like(terms[0])
    sum_terms(total, terms[1:])
    return total
