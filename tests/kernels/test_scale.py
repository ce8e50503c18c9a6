"""The multi-tensor scale, which rounds once and so is compared bit for bit."""

import itertools
import math

import pytest
import torch

from fused_wgrad._kernels._scale import scale

from helpers import (
    BF16,
    FP16,
    FP32,
    FP64,
    GUARD,
    LAYOUTS,
    assert_guards_intact,
    kernels_launched,
    laid_out,
    no_host_sync,
    randn,
)

DTYPES = (FP32, FP16, BF16)
SIZES = (0, 1, 3, 7, 8, 9, 255, 1025, 8191, 8192, 8193, 70001)
FACTOR = 0.3


def placed(values, offset):
    """A copy of a vector, `offset` elements past an aligned address, between guard elements."""
    buffer = values.new_full((len(values) + 128,), GUARD)
    return buffer[64 + offset :][: len(values)].copy_(values)


def scaled(source, dtype):
    return (source.float() * FACTOR).to(dtype)


def new_flag(device, dtype=torch.int32):
    return torch.zeros(1, dtype=dtype, device=device)


@pytest.mark.sanitize
@pytest.mark.parametrize(("read", "written"), list(itertools.product(DTYPES, DTYPES)), ids=str)
def test_every_dtype_pair_at_any_offset_writes_only_its_destination(device, read, written):
    cases = list(itertools.product(SIZES, [(0, 0), (1, 1), (3, 3), (7, 7), (0, 1), (5, 2)]))
    sources = [placed(randn(n, dtype=read, device=device), at) for n, (at, _) in cases]
    blank = torch.full((max(SIZES),), math.nan, dtype=written, device=device)
    destinations = [placed(blank[:n], at) for n, (_, at) in cases]
    originals = [source.clone() for source in sources]
    flag = new_flag(device)
    scale(sources, destinations, FACTOR, flag)
    assert flag == 0
    for source, destination, original in zip(sources, destinations, originals, strict=True):
        assert torch.equal(destination, scaled(original, written))
        assert torch.equal(source, original)
        assert_guards_intact(destination)


@pytest.mark.parametrize("alias", [lambda t: t, torch.detach], ids=["itself", "alias"])
def test_a_long_list_of_mixed_dtypes_is_scaled_in_place(device, alias):
    cases = [*itertools.product(DTYPES, SIZES, range(8)), *[(FP16, 5, 1)] * 1500]
    tensors = [placed(randn(n, dtype=dtype, device=device), at) for dtype, n, at in cases]
    expected = [placed(scaled(t, t.dtype), at) for t, (*_, at) in zip(tensors, cases, strict=True)]
    scale(tensors, [alias(tensor) for tensor in tensors], FACTOR)
    # The bases hold the guards as well.
    assert torch.equal(*(torch.cat([t._base for t in side]) for side in (tensors, expected)))


def test_elements_are_paired_by_index_in_any_layout(device):
    values = randn(37, 53, device=device)
    layouts = list(itertools.product(LAYOUTS, LAYOUTS))
    sources = [laid_out(values, layout) for layout, _ in layouts]
    destinations = [laid_out(torch.zeros_like(values, dtype=BF16), layout) for _, layout in layouts]
    flat, wide = values.new_zeros(37 * 53), torch.zeros_like(values, dtype=FP64)
    scale([*sources, values.T, values], [*destinations, flat, wide], FACTOR)
    for destination in destinations:
        assert torch.equal(destination, scaled(values, BF16))
        assert_guards_intact(destination)
    assert torch.equal(flat, scaled(values.T, FP32).flatten())
    assert torch.equal(wide, values.double() * FACTOR)


@pytest.mark.parametrize("flag_dtype", [torch.int32, FP32], ids=str)
@pytest.mark.parametrize("written", [FP16, FP32], ids=str)
def test_one_non_finite_source_element_sets_the_flag(device, written, flag_dtype):
    for bad, index in itertools.product([math.nan, math.inf, -math.inf], [0, 4000, 20002]):
        sources = [placed(randn(n, dtype=FP16, device=device), 1) for n in (100, 20003)]
        destinations = [placed(source.to(written), 1) for source in sources]
        sources[1][index] = bad
        flag = new_flag(device, flag_dtype)
        scale(sources, destinations, FACTOR, flag)
        assert flag == 1
        expected = scaled(sources[1], written)
        torch.testing.assert_close(destinations[1], expected, rtol=0, atol=0, equal_nan=True)


def test_the_flag_ignores_overflow_in_the_result_and_is_never_cleared(device):
    for before in (0, 1):
        tensor = torch.full((100,), 60000.0, dtype=FP16, device=device)
        flag = new_flag(device).fill_(before)
        scale([tensor], [tensor], 2.0, flag)
        scale([], [], 2.0, flag)
        assert flag == before and tensor.isinf().all()


def test_autograd_notices_the_write(device):
    weight = torch.nn.Parameter(randn(8, device=device))
    loss = weight.square().sum()
    scale([weight], [weight], FACTOR)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda x, y: ([x], [], 2.0), ValueError, "2 sources and 1 destinations"),
        (lambda x, y: ([x], [y[:4]], 2.0), ValueError, r"destinations\[1\] has 4 elements"),
        (lambda x, y: ([x.long()], [y], 2.0), TypeError, r"sources\[1\] has dtype torch.int64"),
        (lambda x, y: ([x], [None], 2.0), TypeError, r"destinations\[1\] is a NoneType"),
        (lambda x, y: ([x.to("meta")], [y], 2.0), ValueError, r"sources\[1\] is on meta"),
        (lambda x, y: ([x[1:]], [x[:-1]], 2.0), ValueError, r"overlaps sources\[1\]"),
        (lambda x, y: ([x, x], [x, x], 2.0), ValueError, r"overlaps destinations\[2\]"),
        (lambda x, y: ([x], [y[:1].expand(8)], 2.0), ValueError, "overlaps itself"),
        (lambda x, y: ([x], [y], "2"), TypeError, "factor is '2'"),
        (lambda x, y: ([x], [y], 2.0, y[:1].long()), TypeError, "found_inf has dtype"),
        (lambda x, y: ([x], [y], 2.0, y[:1]), ValueError, "overlaps found_inf"),
    ],
)
def test_bad_input_raises_before_anything_is_written(device, arguments, error, message):
    first, x, y = tensors = torch.ones(3, 8, device=device)
    sources, destinations, *rest = arguments(x, y)
    with pytest.raises(error, match=message):
        scale([first, *sources], [first, *destinations], *rest)
    assert (tensors == 1).all()


@pytest.mark.gpu
def test_a_list_takes_one_launch_and_no_host_sync():
    tensors = [randn(1000, dtype=dtype, device="cuda") for dtype in DTYPES * 5]
    flag = new_flag("cuda")
    with no_host_sync():
        scale(tensors, tensors, FACTOR, flag)
    (name,) = kernels_launched(lambda: scale(tensors, tensors, FACTOR, flag))
    assert "scale_chunks" in name
