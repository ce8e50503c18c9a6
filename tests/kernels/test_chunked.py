"""The GEMM whose rows arrive, or whose product leaves, in chunks."""

import pytest
import torch

from fused_wgrad._kernels._chunked import chunked_gemm, copy_beside_gemm, sum_terms

from helpers import BF16, FP16, FP32, assert_matches, randn

CHUNKS = 4
PLACES = [pytest.param("cpu"), pytest.param("cuda", marks=pytest.mark.hopper)]
SHORT_DELAY, LONG_DELAY = 200_000, 20_000_000  # cycles, on either side of the kernel's patience


def problem(device, length, terms, columns, dtype=BF16, transposed=True, bias=True):
    rows = randn(CHUNKS * length, terms, dtype=dtype, device=device)
    matrix = randn(terms, columns, dtype=dtype, device=device)
    bias = randn(columns, dtype=dtype, device=device) if bias else None
    expected = rows.double() @ matrix.double() + (0 if bias is None else bias.double())
    return rows, matrix.T.contiguous().T if transposed else matrix, bias, expected


def nan_like(tensor, dtype=None):
    return torch.full_like(tensor, torch.nan, dtype=dtype)


@pytest.mark.sanitize
@pytest.mark.parametrize("device", PLACES)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(1, 8, 8), (300, 328, 456)], ids=str)
def test_products_go_to_their_places(device, dtype, transposed, shape):
    rows, matrix, bias, expected = problem(device, *shape, dtype, transposed, bias=transposed)
    product = nan_like(expected, dtype)
    chunked_gemm(rows, matrix, bias, product, CHUNKS, 1, 2, sm_margin=128).multiply_all()
    assert_matches(product, expected.roll(shape[0], 0), dtype)


@pytest.mark.sanitize
@pytest.mark.parametrize("device", PLACES)
def test_a_chunk_is_read_only_once_it_is_announced(device):
    rows, matrix, bias, expected = problem(device, 70, 72, 200)
    arriving, product = nan_like(rows), nan_like(expected, BF16)
    gemm = chunked_gemm(arriving, matrix, bias, product, CHUNKS, 2, 2, sm_margin=0)
    gemm.multiply_arrived(rows.chunk(CHUNKS)[2])
    assert [bool(place.isnan().all()) for place in product.chunk(CHUNKS)] == [1, 1, 0, 1]
    for chunk in (1, 0, 3):
        arriving.chunk(CHUNKS)[chunk].copy_(rows.chunk(CHUNKS)[chunk])
        gemm.announce_arrival(chunk)
    gemm.multiply_arrived(rows.chunk(CHUNKS)[2])
    assert_matches(product, expected)


def gather(rows, matrix, bias, late_chunk, delay, sm_margin):
    arriving, product = nan_like(rows), rows.new_full((len(rows), matrix.shape[1]), torch.nan)
    gemm = chunked_gemm(arriving, matrix, bias, product, CHUNKS, 0, 0, sm_margin)
    compute, transfers = torch.cuda.current_stream(), torch.cuda.Stream(priority=-1)
    torch.cuda._sleep(LONG_DELAY)  # until the host has queued it all
    transfers.wait_stream(compute)
    with torch.cuda.stream(transfers):
        for chunk in (3, 2, 1):
            torch.cuda._sleep(delay if chunk == late_chunk else 0)
            arriving.chunk(CHUNKS)[chunk].copy_(rows.chunk(CHUNKS)[chunk])
            gemm.announce_arrival(chunk)
    gemm.multiply_arrived(rows.chunk(CHUNKS)[0])
    compute.wait_stream(transfers)

    gemm.multiply_arrived(rows.chunk(CHUNKS)[0])
    return product


@pytest.mark.hopper
@pytest.mark.parametrize("late_chunk", [1, 2, 3])
@pytest.mark.parametrize("delay", [SHORT_DELAY, LONG_DELAY])
@pytest.mark.parametrize("sm_margin", [0, 8], ids=["no SM left", "8 SMs left"])
def test_a_late_chunk_changes_no_bit(late_chunk, delay, sm_margin):
    *operands, expected = problem("cuda", 1100, 520, 2056)
    on_time = gather(*operands, None, 0, 8)
    assert_matches(on_time, expected)
    assert torch.equal(gather(*operands, late_chunk, delay, sm_margin), on_time)


@pytest.mark.hopper
def test_a_captured_gather_follows_new_rows():
    rows, matrix, bias, _ = problem("cuda", 300, 264, 520)
    graph = torch.cuda.CUDAGraph()
    gather(rows, matrix, bias, None, 0, 8)
    with torch.cuda.graph(graph):
        product = gather(rows, matrix, bias, 2, SHORT_DELAY, 8)
    for _ in range(3):
        rows.normal_()
        graph.replay()
        assert_matches(product, rows.double() @ matrix.double() + bias.double())


@pytest.mark.hopper
def test_a_chunk_is_whole_when_its_wait_ends():
    rows, matrix, _, expected = problem("cuda", 2100, 1032, 2056, bias=False)
    transfers = torch.cuda.Stream(priority=-1)
    for _ in range(20):
        product, sent = nan_like(expected, BF16), nan_like(expected, BF16)
        gemm = chunked_gemm(rows, matrix, None, product, CHUNKS, 3, 3, sm_margin=16)
        transfers.wait_stream(torch.cuda.current_stream())
        torch.cuda._sleep(10 * SHORT_DELAY)
        gemm.multiply_all()
        with torch.cuda.stream(transfers):
            for place in (3, 2, 1, 0):
                gemm.wait_for(place)
                sent.chunk(CHUNKS)[place].copy_(product.chunk(CHUNKS)[place])
        torch.cuda.synchronize()
        assert_matches(sent, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("terms", "columns", "dtype"), [(8, 8, FP32), (12, 8, BF16), (8, 4, BF16)])
def test_what_the_kernel_cannot_take_is_declined(terms, columns, dtype):
    rows, matrix, bias, expected = problem("cuda", 4, terms, columns, dtype)
    assert chunked_gemm(rows, matrix, bias, expected.to(dtype), CHUNKS, 0, 0, 0) is None


@pytest.mark.sanitize
@pytest.mark.parametrize("device", PLACES)
@pytest.mark.parametrize("vectors", [1, 480, 900, 600_001])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_copies_and_sums_reach_the_last_element_and_no_further(device, vectors, dtype):
    terms = randn(5, 8 * vectors, dtype=dtype, device=device)
    results = nan_like(terms)
    copy_beside_gemm(results[1], terms[0])
    sum_terms(results[3], terms)
    assert torch.equal(results[1], terms[0])
    assert_matches(results[3], terms.double().sum(0), dtype)
    assert results[::2].isnan().all()
