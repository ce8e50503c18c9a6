"""Quantizing against torch's own cast, bit for bit, and the products against fp64."""

import random
from types import SimpleNamespace

import pytest
import torch

import fused_wgrad as fw
from fused_wgrad._kernels import _fp8

from helpers import (
    BF16,
    FP16,
    FP32,
    LAYOUTS,
    assert_guards_intact,
    laid_out,
    randn,
    relative_error,
)

FORMATS = [torch.float8_e4m3fn, torch.float8_e4m3fnuz]


def assert_quantized(matrix, results):
    copy, transposed, scale = (each.cpu() for each in results)
    values, limit = matrix.cpu().float(), torch.finfo(copy.dtype).max
    factor = (limit / values.abs().max().double()).float()
    expected = (values * factor).to(copy.dtype).view(torch.uint8)
    assert scale.tolist() == [1 / factor, values.abs().max()]
    for found, wanted in ((copy, expected), (transposed, expected.T)):
        padding = -wanted.shape[1] % 128
        assert found.view(torch.uint8).equal(torch.nn.functional.pad(wanted, (0, padding)))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("shape", [(1, 8), (7, 16), (128, 128), (129, 136), (1001, 528)], ids=str)
def test_both_layouts_hold_torchs_bits_and_a_padding_of_zeros(device, dtype, shape):
    matrix = (randn(*shape, device=device) * randn(*shape, device=device).mul(2).exp()).to(dtype)
    assert_quantized(matrix, _fp8.quantize(matrix, None, True, True))
    largest = matrix.abs().max()
    copy, nothing, _ = _fp8.quantize(matrix, largest, True, False)
    _, transposed, scale = _fp8.quantize(matrix, largest, False, True)
    assert_quantized(matrix, (copy, transposed, scale))
    assert nothing.numel() == 0


@pytest.mark.sanitize
@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_every_value_rounds_as_in_torch(device, monkeypatch, format, dtype):
    """With gfx942's format, any GPU runs the conversion that AMD's use."""
    monkeypatch.setattr(_fp8, "dtype_on", lambda _: format)
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(256, 256)
    for largest in (torch.finfo(format).max, 3.0):  # the first scales by one, and so has ties
        matrix = values.where(values.abs() <= largest, 0).to(device)
        assert_quantized(matrix, _fp8.quantize(matrix, None, True, True))


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_the_largest_magnitude_is_found_wherever_it_is(device, dtype):
    matrix = torch.ones(40 if device == "cpu" else 9001, 2056, dtype=dtype, device=device)
    places = [*range(8), *random.Random(0).sample(range(matrix.numel()), 20), -1]
    for size, place in enumerate(places, 2):
        matrix.view(-1)[place] = size * (-1) ** size
        assert _fp8.quantize(matrix, None, True, False)[2][1] == size


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_source_may_have_any_layout(device, layout):
    matrix = laid_out(randn(50, 48, dtype=BF16, device=device), layout)
    assert_quantized(matrix, _fp8.quantize(matrix, None, True, True))


@pytest.mark.huge
def test_a_source_may_have_more_elements_than_32_bits_count():
    matrix = torch.zeros(2**20 + 1, 4096, dtype=BF16, device="cuda")
    matrix[-1, -1] = -2
    copy, transposed, scale = _fp8.quantize(matrix, None, True, True)
    assert (copy[-1, -1].item(), transposed[-1, 2**20].item(), scale[1].item()) == (-448, -448, 2)


def factors(rows, columns, depth, device):
    """Two quantized matrices with their scales, and their product in fp64."""
    pairs = [
        _fp8.quantize(randn(size, depth, device=device) * 3, None, True, False)[::2]
        for size in (rows, columns)
    ]
    left, right = (values.double() * scale[0].double() for values, scale in pairs)
    return (*pairs[0], *pairs[1]), left @ right.T


def tolerance(dtype, device):
    """Hopper's tensor cores keep about 14 bits of a sum of FP8 products."""
    return {FP32: 1e-6, FP16: 2**-12, BF16: 2**-9}[dtype] + (0 if device == "cpu" else 2**-12)


@pytest.mark.sanitize
@pytest.mark.fp8_gemm
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("rows", [1, 77, 512])
@pytest.mark.parametrize("with_bias", [False, True])
def test_a_product_is_that_of_the_rounded_operands(device, dtype, rows, with_bias):
    operands, expected = factors(rows, 272, 400, device)
    bias = (randn(273, device=device) * 100).to(dtype)[1:] if with_bias else None
    output = _fp8.product(operands, dtype, bias)
    assert output.dtype is dtype
    assert relative_error(output, expected + (bias if with_bias else 0)) < tolerance(dtype, device)


@pytest.mark.sanitize
@pytest.mark.fp8_gemm
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_gradient_is_updated_in_place_in_any_layout(device, dtype, layout, overwrite):
    operands, expected = factors(144, 272, 1000, device)
    before = (randn(144, 272, device=device) * 300).to(dtype)
    gradient = laid_out(before * torch.nan if overwrite else before, layout)
    _fp8.accumulate(operands, gradient, overwrite)
    assert relative_error(gradient, expected + (0 if overwrite else before)) < tolerance(
        dtype, device
    )
    assert_guards_intact(gradient)


def test_adding_keeps_all_the_bits_of_fp32(device):
    ones = _fp8.quantize(torch.ones(128, 8, device=device), None, True, False)[::2]
    gradient = 2**20 + torch.arange(128 * 128.0, device=device).view(128, 128) / 8
    expected = gradient + 8
    _fp8.accumulate(ones + ones, gradient, False)
    assert gradient.equal(expected)


def test_no_token_is_lost_at_ragged_counts(device):
    """With operands of ones, a gradient counts the tokens. Narrow ones get split-K kernels."""
    draw, on_gpu = random.Random(0), device != "cpu"
    widths = [16, 48, 272, 768, 1536, 2064, 4096] if on_gpu else [16, 48]
    ones = torch.ones(20000 * max(widths), dtype=BF16, device=device)
    miscounts = []
    for _ in range(1000 if on_gpu else 30):
        tokens, shape = draw.randrange(1, draw.choice([300, 20000])), draw.choices(widths, k=2)
        left, right = (
            _fp8.quantize(ones[: tokens * n].view(tokens, n), None, False, True)[1:] for n in shape
        )
        gradient = torch.ones(shape, device=device)
        _fp8.accumulate(left + right, gradient, False)
        miscounts.append((gradient - 1 - tokens).abs().max())
    assert torch.stack(miscounts).max() < 0.05


@pytest.mark.parametrize(
    ("hip", "gpu", "expected"),
    [
        (None, {"major": 8, "minor": 6}, None),
        (None, {"major": 8, "minor": 9}, FORMATS[0]),
        (None, {"major": 12, "minor": 0}, FORMATS[0]),
        ("7.0", {"gcnArchName": "gfx90a:sramecc+:xnack-"}, None),
        ("7.0", {"gcnArchName": "gfx1100"}, None),
        ("7.0", {"gcnArchName": "gfx942:sramecc+:xnack-"}, FORMATS[1]),
        ("7.0", {"gcnArchName": "gfx950"}, FORMATS[0]),
    ],
)
def test_each_gpu_gets_its_format(monkeypatch, hip, gpu, expected):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(**gpu))
    assert _fp8.find_dtype.__wrapped__(torch.device("cuda", 0)) is expected


def test_a_gpu_without_fp8_is_refused_before_anything_is_converted(device, monkeypatch):
    converted = fw.convert(torch.nn.Linear(1536, 1536), fp8=True)
    monkeypatch.setattr(_fp8, "find_dtype", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A100")
    layer = torch.nn.Linear(8, 8, device=device)
    with pytest.raises(RuntimeError, match="needs FP8 tensor cores, and A100 has none"):
        fw.convert(layer, fp8=True)
    assert type(layer) is torch.nn.Linear
    with pytest.raises(RuntimeError, match="A100 has none"):  # moved there after `convert`
        converted.to(device)(torch.ones(1536, device=device))
