"""One GEMM whose rows arrive, or whose product leaves, in chunks while it runs.

`product = rows @ matrix + bias`, in equal chunks of rows. They are taken from `first_chunk`
downwards and round, and their products go likewise to the places from `first_place`.
"""

import torch
from torch import Tensor

from .._build import _extension
from ._reference import packed


class ChunkedGemm:
    """Serves one product. Each method queues its work on the current stream.

    This is the reference, with a GEMM for each chunk. The extension's class has the same methods.
    """

    def __init__(
        self, work: list[tuple[Tensor, Tensor]], matrix: Tensor, bias: Tensor | None
    ) -> None:
        self._first, *self._others = work
        self._matrix, self._bias, self._has_begun = matrix, bias, False
        self._streams = torch.get_device_module(matrix.device)
        self._stream = self._streams.current_stream(matrix.device)

    def multiply_arrived(self, own: Tensor) -> None:
        """Multiplies `own` as the first chunk, and others as they are announced.

        It does not wait for long, so call it once more when all have arrived.
        """
        self._multiply(self._others if self._has_begun else [(own, self._first[1])])
        self._has_begun = True

    def announce_arrival(self, place: int) -> None:
        """Says that this place's chunk is in `rows`. The reference waits for the end anyway."""

    def multiply_all(self) -> None:
        self._multiply([self._first, *self._others])

    def wait_for(self, place: int) -> None:
        """Holds up another stream until `multiply_all` has filled this place."""
        self._streams.current_stream(self._matrix.device).wait_stream(self._stream)

    def _multiply(self, work: list[tuple[Tensor, Tensor]]) -> None:
        for rows, product in work:
            if self._bias is None:
                torch.mm(rows, self._matrix, out=product)
            else:
                torch.addmm(self._bias, rows, self._matrix, out=product)


def _takes_reference(tensor: Tensor) -> bool:
    return not tensor.is_cuda or _extension.default_backend() == "reference"


def chunked_gemm(
    rows: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    product: Tensor,
    chunks: int,
    first_chunk: int,
    first_place: int,
    sm_margin: int,
) -> ChunkedGemm | None:
    """None if this GPU cannot run it. `rows` and `product` are packed, and nothing is empty."""
    if _takes_reference(rows):
        sources, places = rows.chunk(chunks), product.chunk(chunks)
        work = [(sources[first_chunk - i], places[first_place - i]) for i in range(chunks)]
        return ChunkedGemm(work, matrix, bias)
    kernel = getattr(_extension.load(), "ChunkedGemm", None)
    if kernel is None or not _extension.takes(rows):
        return None
    matrix = packed(matrix.t()).t() if matrix.stride(0) == 1 else packed(matrix)
    state = torch.zeros(2 * chunks, dtype=torch.int32, device=rows.device)
    bias = None if bias is None else packed(bias)
    gemm = kernel(rows, matrix, bias, product, state, first_chunk, first_place, sm_margin)
    return gemm if gemm.is_supported() else None


def copy_beside_gemm(to: Tensor, source: Tensor) -> None:
    """Copies a chunk of a chunked GEMM within its GPU, and needs no SM to be free of that GEMM."""
    if _takes_reference(to):
        to.copy_(source)
    else:
        _extension.load().copy_beside_gemm(to, source)


def sum_terms(total: Tensor, terms: Tensor) -> None:
    """Sums a stack of a chunked GEMM's products, with one rounding."""
    if _takes_reference(total):
        torch.sum(terms, 0, out=total)
    else:
        _extension.load().sum_terms(total, terms)
