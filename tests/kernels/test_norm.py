"""l2_norm and segment_l2_norm against fp64."""

import math
import random
from itertools import accumulate, pairwise

import pytest
import torch

import fused_wgrad as fw

from helpers import (
    BF16,
    FP16,
    FP32,
    FP64,
    LAYOUTS,
    assert_norm,
    exact_norm,
    kernels_launched,
    laid_out,
    randn,
)

DTYPES = [FP32, FP16, BF16]
# Around the vector, the warp and the chunk.
SIZES = [0, 1, 3, 7, 8, 9, 255, 256, 1025, 4095, 4096, 4097, 8191, 8192, 8193, 70001]


def check(tensors, inv_scale=None):
    factor = 1 if inv_scale is None else float(inv_scale)
    norms = fw.l2_norm(tensors, per_tensor=True, inv_scale=inv_scale)
    assert norms.total.shape == ()
    assert norms.total.device == norms.per_tensor.device == tensors[0].device
    assert_norm(norms.total, factor * exact_norm(tensors))
    assert_norm(norms.per_tensor, [factor * exact_norm([tensor]) for tensor in tensors])
    alone = fw.l2_norm(tensors, inv_scale=inv_scale)
    assert alone.per_tensor is None
    assert alone.total == norms.total


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_size_at_every_offset(device, dtype):
    buffer = randn(max(SIZES) + 8, dtype=dtype, device=device)
    check([buffer[offset : offset + size] for size in SIZES for offset in range(8)])


@pytest.mark.parametrize("seed", range(12))
def test_random_lists(device, seed):
    draw = random.Random(seed)
    layouts = LAYOUTS if seed % 2 else ("contiguous", "transposed", "offset")
    tensors = []
    for _ in range(draw.randint(1, 40)):
        values = randn(
            draw.randint(0, 300), draw.randint(0, 300), dtype=draw.choice(DTYPES), device=device
        )
        tensors.append(laid_out(values, draw.choice(layouts), draw.randint(1, 7)))
    check(tensors, draw.choice([None, 0.25, torch.tensor(2.0), torch.tensor([0.5], device=device)]))


@pytest.mark.parametrize("count", [100, 500, pytest.param(2500, marks=pytest.mark.sanitize), 5000])
def test_long_lists(device, count):
    values = randn(count, 33, device=device)
    norms = fw.l2_norm(values.unbind(), per_tensor=True)
    assert_norm(norms.per_tensor, values.double().norm(dim=1))
    assert_norm(norms.total, exact_norm([values]))


def test_unusual_tensors_in_one_list(device):
    matrix = randn(90, 70, device=device)
    check(
        [
            matrix[0, 0],
            matrix.to(FP64),
            matrix[:1].expand(90, 70),
            matrix.cpu(),
            torch.nn.Parameter(matrix),
        ]
    )
    assert_norm(fw.l2_norm([matrix.to_sparse()]).total, exact_norm([matrix]))
    assert not fw.l2_norm([torch.nn.Parameter(matrix)]).total.requires_grad


def test_empty_list(device):
    found_inf = torch.zeros(1, device=device)
    total, per_tensor = fw.l2_norm([], per_tensor=True, found_inf=found_inf)
    assert (total.item(), total.device.type, per_tensor.shape, found_inf.item()) == (
        0,
        device,
        (0,),
        0,
    )


@pytest.mark.parametrize("value", [0.1, 1.9921875, 2.0**-40, math.inf, math.nan])
def test_many_equal_bf16_values_do_not_drift(device, value):
    tensor = torch.full((2**20 + 5,), value, dtype=BF16, device=device)
    with torch.autocast(device, BF16):
        total = fw.l2_norm([torch.nn.Parameter(tensor)]).total
    torch.testing.assert_close(
        total.double(), tensor[0].double() * len(tensor) ** 0.5, rtol=1e-6, atol=0, equal_nan=True
    )


def test_fp16_near_its_largest_value(device):
    check([torch.full((size,), 65504.0, dtype=FP16, device=device) for size in (5, 100_000)])


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_inv_scale_comes_before_the_square(device, dtype):
    tensors = [(randn(size, device=device) * 2.0**80).to(dtype) for size in (5, 50_000)]
    before = [tensor.clone() for tensor in tensors]
    check(tensors, inv_scale=2.0**-80)
    torch.testing.assert_close(tensors, before, rtol=0, atol=0)
    found_inf = torch.zeros(1, device=device)
    assert fw.l2_norm(tensors, found_inf=found_inf).total == math.inf
    assert found_inf == 1


def test_a_total_past_fp32_is_inf(device):
    found_inf = torch.zeros(1, device=device)
    norms = fw.l2_norm(
        [torch.full((1,), 1.5e19, device=device)] * 2, per_tensor=True, found_inf=found_inf
    )
    assert (norms.total.item(), found_inf.item()) == (math.inf, 1)
    assert norms.per_tensor.isfinite().all()


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("flag_dtype", [torch.int32, FP32], ids=str)
@pytest.mark.parametrize("place", [(0, 0), (1, 5000), (-1, -1)], ids=str)
def test_one_non_finite_value_sets_found_inf_for_good(device, bad, flag_dtype, place):
    tensors = [randn(20_003, dtype=dtype, device=device) for dtype in DTYPES]
    found_inf = torch.zeros(1, dtype=flag_dtype, device=device)
    fw.l2_norm(tensors, found_inf=found_inf)
    assert found_inf == 0
    tensors[place[0]][place[1]] = bad
    assert not fw.l2_norm(tensors, found_inf=found_inf).total.isfinite()
    fw.l2_norm([torch.ones(1, device=device)], found_inf=found_inf)
    assert found_inf == 1


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_many_equal_elements_do_not_drift(device, dtype):
    count = 10**9 if device == "cuda" else 5 * 10**7
    values = torch.full((count,), 0.3, dtype=dtype, device=device)
    assert_norm(fw.l2_norm([values]).total, float(values[0]) * math.sqrt(count), rtol=5e-6)


@pytest.mark.huge
def test_past_2_to_the_32_elements():
    values = torch.zeros(2**32 + 5, dtype=BF16, device="cuda")[1:]
    values[0], values[2**31 + 1], values[-1] = 3, 4, 12
    assert fw.l2_norm([values]).total == 13
    offsets = torch.tensor([0, 2**31 + 2, len(values)])
    for where in ("cpu", "cuda"):
        assert fw.segment_l2_norm(values, offsets.to(where)).per_tensor.tolist() == [5, 12]
    parameter = torch.empty((), dtype=BF16, device="cuda").expand(len(values))
    parameter.main_grad = values
    fw.clip_grad_norm_([parameter], 6.5)
    assert [values[i].item() for i in (0, 2**31 + 1, -1)] == [1.5, 2, 6]


@pytest.mark.gpu
def test_hundreds_of_mixed_tensors_take_two_launches():
    tensors = [randn(1000, dtype=DTYPES[i % 3], device="cuda") for i in range(240)]
    assert len(kernels_launched(lambda: fw.l2_norm(tensors, per_tensor=True))) == 2


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("tensors\\[1\\] has dtype torch.int64", lambda t: {"tensors": [t, t.long()]}),
        ("tensors\\[1\\] is a NoneType", lambda t: {"tensors": [t, None]}),
        ("inv_scale has shape \\(4,\\)", lambda t: {"inv_scale": t}),
        ("inv_scale is '2'", lambda t: {"inv_scale": "2"}),
        ("found_inf has shape \\(4,\\)", lambda t: {"found_inf": t}),
        ("found_inf has dtype torch.bool", lambda t: {"found_inf": t[:1].bool()}),
        ("found_inf is on meta", lambda t: {"found_inf": t[:1].to("meta")}),
    ],
)
def test_wrong_argument_raises(device, message, arguments):
    tensor = torch.ones(4, device=device)
    with pytest.raises((TypeError, ValueError), match=message):
        fw.l2_norm(**{"tensors": [tensor]} | arguments(tensor))


def test_reference_needs_no_data():
    tensors = [torch.empty(size, dtype=BF16, device="meta") for size in (0, 5, 10_000)]
    found_inf = torch.zeros(1, device="meta")
    assert fw.l2_norm(tensors, per_tensor=True, found_inf=found_inf).per_tensor.shape == (3,)


def check_segments(flat, bounds, offsets, inv_scale=1.0):
    running = torch.cat([flat.new_zeros(1, dtype=FP64), flat.double().square().cumsum(0)]).cpu()
    expected = [(running[end] - running[start]).sqrt() for start, end in pairwise(bounds)]
    norms = fw.segment_l2_norm(flat, offsets, inv_scale=inv_scale)
    expected = torch.tensor(expected, dtype=FP64) * inv_scale
    torch.testing.assert_close(norms.per_tensor.double().cpu(), expected, rtol=1e-6, atol=1e-5)
    assert_norm(norms.total, inv_scale * exact_norm([flat[bounds[0] : bounds[-1]]]))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("form", ["list", "int32", "int64"])
def test_segments_of_any_size_and_alignment(device, dtype, form):
    bounds = list(accumulate([5, 8187, 0, 8192, *SIZES, 0, 0]))
    flat = randn(bounds[-1] + 10, dtype=dtype, device=device)[3:]
    flat[:5] = flat[-7:] = 1000  # outside all segments
    offsets = (
        bounds
        if form == "list"
        else torch.tensor(bounds, dtype=getattr(torch, form), device=device)
    )
    check_segments(flat, bounds, offsets, inv_scale=0.5)


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("count", [0, 1, 9000])
def test_any_number_of_segments(device, on_host, count):
    bounds = [0, *accumulate(random.Random(0).choices(range(40), k=count))]
    flat = randn(2 * bounds[-1], device=device)[::2]
    check_segments(flat, bounds, torch.tensor(bounds, device="cpu" if on_host else device))


def test_a_non_finite_segment_spoils_no_other(device):
    flat, found_inf = torch.ones(12, device=device), torch.zeros(1, device=device)
    flat[11] = math.nan
    assert fw.segment_l2_norm(flat, [0, 4, 8], found_inf=found_inf).total.isfinite()
    assert found_inf == 0
    each = fw.segment_l2_norm(flat, [0, 4, 12], found_inf=found_inf).per_tensor
    assert each[0] == 2
    assert each[1].isnan()
    assert found_inf == 1


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 5, 3], "offsets\\[2\\] is 3"),
        ([-1, 5], "offsets\\[0\\] is -1"),
        ([0, 11], "offsets\\[1\\] is 11"),
        ([], "offsets is empty"),
        ([0.0, 2.0], "offsets has dtype"),
        ([[0, 2]], "offsets has shape"),
    ],
)
def test_bad_host_offsets_raise(device, offsets, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fw.segment_l2_norm(torch.ones(10, device=device), offsets)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_bad_device_offsets_are_clamped(backend, monkeypatch):
    monkeypatch.setenv("FUSED_WGRAD_BACKEND", backend)
    offsets = torch.tensor([-9, 30_000, 10, 40_000, 2**40, 7], device="cuda")
    bounds = [0, 30_000, 30_000, 40_000, 50_000, 50_000]
    check_segments(randn(50_000, device="cuda"), bounds, offsets)
