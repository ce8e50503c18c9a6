"""wgrad_accumulate against fp64."""

import random

import pytest
import torch

import fused_wgrad as fw

from helpers import (
    BF16,
    ENGINES,
    FP16,
    FP32,
    FP64,
    LAYOUTS,
    SM90,
    TOLERANCES,
    assert_guards_intact,
    assert_matches,
    assert_norm,
    laid_out,
    operands,
    product,
    randn,
    relative_error,
    run_and_check,
)

any_engine = pytest.mark.parametrize("engine", ENGINES)
with_sm90 = pytest.mark.parametrize("engine", [*ENGINES, SM90])


@any_engine
@pytest.mark.parametrize("dtypes", TOLERANCES, ids=str)
@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (7, 1, 5), (1, 9, 3), (5, 3, 1), (300, 264, 136), (129, 67, 33)], ids=str
)
def test_matches_fp64(engine, dtypes, overwrite, shape):
    device, backend = engine
    run_and_check(*operands(*shape, device, *dtypes), backend, overwrite)


@any_engine
@pytest.mark.parametrize("seed", range(40))
def test_any_shape_strides_and_offset(engine, seed):
    device, backend = engine
    draw = random.Random(seed)
    # On the GPU, half the draws are large enough to be aligned through scratch.
    low, high = (700, 1300) if device == "cuda" and seed % 2 else (1, 90)
    shape = [draw.choice([1, 8]) * draw.randint(low, high) for _ in range(3)]
    shape = [size if size <= high else size // 64 * 8 for size in shape]
    tensors = operands(*shape, device, *draw.choice(list(TOLERANCES)))
    tensors = [laid_out(t, draw.choice(LAYOUTS), draw.choice([1, 2, 3, 8])) for t in tensors]
    run_and_check(*tensors, backend, overwrite=draw.random() < 0.3)
    for tensor in tensors:
        assert_guards_intact(tensor)


@any_engine
@pytest.mark.sanitize
@pytest.mark.parametrize("grad_dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("shape", [(40, 24, 16), (800, 811, 803)], ids=str)
def test_writes_nothing_around_a_main_grad_at_an_odd_offset(engine, grad_dtype, shape):
    device, backend = engine
    input, grad_output, main_grad = operands(*shape, device, BF16, grad_dtype)
    main_grad = laid_out(main_grad, "offset")
    run_and_check(input, grad_output, main_grad, backend)
    assert_guards_intact(main_grad)


@with_sm90
@pytest.mark.parametrize("leading", [(), (0,), (3, 0), (4, 5), (2, 3, 4)], ids=str)
@pytest.mark.parametrize("overwrite", [False, True])
def test_any_leading_dimensions(engine, leading, overwrite):
    device, backend = engine
    input, grad_output = (randn(*leading, n, dtype=BF16, device=device) for n in (16, 24))
    run_and_check(input, grad_output, randn(24, 16, device=device), backend, overwrite)


@any_engine
def test_permuted_and_expanded_operands(engine):
    device, backend = engine
    input = randn(5, 7, 16, dtype=BF16, device=device).transpose(0, 1)
    for grad_output in (randn(dtype=BF16, device=device), randn(24, dtype=BF16, device=device)):
        run_and_check(input, grad_output.expand(7, 5, 24), randn(24, 16, device=device), backend)


@any_engine
@pytest.mark.parametrize("shape", [(4, 0, 8), (4, 8, 0)], ids=str)
def test_no_features(engine, shape):
    device, backend = engine
    input, grad_output, main_grad = operands(*shape, device)
    bias_grad, sq_norm = torch.zeros(shape[1], device=device), torch.ones((), device=device)
    fw.wgrad_accumulate(
        input, grad_output, main_grad, bias_grad=bias_grad, sq_norm=sq_norm, backend=backend
    )
    assert sq_norm == 0
    assert_matches(bias_grad, grad_output.double().sum(0))


@with_sm90
def test_fp16_products_do_not_overflow(engine):
    device, backend = engine
    large = torch.full((64, 8), 60000.0, dtype=FP16, device=device)
    run_and_check(large, large, torch.zeros(8, 8, device=device), backend)


@with_sm90
def test_small_updates_survive_beside_a_large_gradient(engine):
    device, backend = engine
    ones = torch.ones(1, 8, dtype=BF16, device=device)
    main_grad = torch.full((8, 8), 2.0**20, device=device)
    for _ in range(10):
        fw.wgrad_accumulate(ones, ones, main_grad, backend=backend)
    assert (main_grad == 2**20 + 10).all()


@with_sm90
def test_strided_bias_grad_and_autocast_change_nothing(engine):
    device, backend = engine
    input, grad_output, main_grad = operands(50, 24, 16, device)
    bias_grad = torch.zeros(48, device=device)
    expected = main_grad + product(input, grad_output)
    with torch.autocast(device, BF16):
        fw.wgrad_accumulate(
            input, grad_output, main_grad, bias_grad=bias_grad[::2], backend=backend
        )
    assert_matches(main_grad, expected)
    assert_matches(bias_grad[::2], grad_output.double().sum(0))
    assert not bias_grad[1::2].any()


@with_sm90
@pytest.mark.parametrize("sm_margin", [1, 16, 10_000])
def test_sm_margin_keeps_the_result(engine, sm_margin):
    device, backend = engine
    run_and_check(*operands(520, 1032, 776, device), backend, sm_margin=sm_margin)


@with_sm90
def test_records_no_graph_and_bumps_the_version(engine):
    device, backend = engine
    input, grad_output, main_grad = operands(8, 8, 8, device)
    version = main_grad._version
    fw.wgrad_accumulate(input.requires_grad_(), grad_output, main_grad, backend=backend)
    assert main_grad._version > version
    assert not main_grad.requires_grad


@pytest.mark.parametrize("grad_dtype", [FP64, FP32], ids=str)
def test_fp64_inputs_take_the_reference(device, grad_dtype):
    input, grad_output, main_grad = operands(30, 7, 5, device, FP64, grad_dtype)
    expected = main_grad + product(input, grad_output)
    fw.wgrad_accumulate(input, grad_output, main_grad)
    torch.testing.assert_close(main_grad, expected.to(grad_dtype))


def test_reference_needs_no_data():
    input, grad_output, main_grad = operands(8, 4, 2, "meta")
    sq_norm = torch.empty(1, device="meta")
    assert fw.wgrad_accumulate(input, grad_output, main_grad, sq_norm=sq_norm) is None


@pytest.mark.parametrize("engine", [*ENGINES[2:], SM90])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(
    "shape",
    [
        (256, 4096, 7168),
        (4096, 4096, 4096),
        (8192, 3072, 768),
        (28672, 1024, 1024),
        (8192, 1280, 8192),
        (32752, 704, 1472),
        (4096, 64, 64),
    ],
    ids=str,
)
def test_error_is_at_most_twice_torchs(engine, dtype, shape):
    device, backend = engine
    input, grad_output, main_grad = operands(*shape, device, dtype)
    expected = main_grad + product(input, grad_output)
    torchs = torch.addmm(main_grad, grad_output.T, input, out_dtype=FP32)
    fw.wgrad_accumulate(input, grad_output, main_grad, backend=backend)
    assert relative_error(main_grad, expected) <= 2 * relative_error(torchs, expected)


@pytest.mark.huge
@pytest.mark.parametrize("engine", [*ENGINES[2:], SM90])
def test_main_grad_past_2_to_the_31_elements(engine):
    device, backend = engine
    rows, columns = 2**16 + 264, 2**15
    input, grad_output = (randn(40, n, dtype=BF16, device=device) for n in (columns, rows))
    main_grad, sq_norm = torch.ones(rows, columns, device=device), torch.zeros((), device=device)
    fw.wgrad_accumulate(input, grad_output, main_grad, sq_norm=sq_norm, backend=backend)
    squares = 0
    for part, columns in zip(main_grad.split(4096), grad_output.split(4096, 1), strict=True):
        assert_matches(part, 1 + product(input, columns))
        squares += part.double().square().sum()
    assert_norm(sq_norm, squares)
