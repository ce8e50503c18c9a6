"""The Hopper kernel in each of its tilings."""

import random

import pytest
import torch

import fused_wgrad as fw
from fused_wgrad._build import _extension

from helpers import (
    BF16,
    FP16,
    FP32,
    assert_guards_intact,
    assert_matches,
    forced_tiling,
    kernels_launched,
    laid_out,
    operands,
    product,
    run_and_check,
)

pytestmark = pytest.mark.hopper


@pytest.fixture(params=[(192, 1), (192, 2), (192, 3), (128, 1), (128, 5)], ids=str)
def tiling(request):
    with forced_tiling(request.param):
        yield


def margin_leaving(sms):
    return torch.cuda.get_device_properties(0).multi_processor_count - sms


@pytest.mark.sanitize
@pytest.mark.parametrize("overwrite", [False, True])
def test_ragged_tiles_one_after_another(tiling, overwrite):
    tensors = [laid_out(t, "row_strided", 8) for t in operands(333, 520, 584, "cuda")]
    run_and_check(*tensors, "sm90", overwrite, sm_margin=margin_leaving(4))
    assert_guards_intact(tensors[2])


@pytest.mark.sanitize
@pytest.mark.parametrize("in_features", [384, 256], ids=["wide", "narrow"])
def test_an_empty_group_is_measured_but_not_written(in_features):
    input, grad_output, _ = operands(200, 264, in_features, "cuda")
    main_grad = torch.randn(5, 264, in_features, device="cuda")
    main_grad[:, ::2] = -0.0  # adding zero would clear the sign
    before, sq_norm = main_grad.clone(), torch.empty(5, device="cuda")
    offs = torch.tensor([0, 130, 130, 200, 200], device="cuda")
    fw.grouped_wgrad_accumulate(
        input, grad_output, main_grad, offs, sq_norm=sq_norm, sm_margin=margin_leaving(2)
    )
    assert torch.equal(main_grad[::2].view(torch.int32), before[::2].view(torch.int32))
    assert_matches(main_grad[3], before[3] + product(input[130:], grad_output[130:]))
    expected = main_grad.double().square().sum((1, 2))
    torch.testing.assert_close(sq_norm.double(), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("seed", range(12))
def test_random_problems(tiling, seed):
    draw = random.Random(seed)
    tokens = draw.choice([1, 31, 64, draw.randint(1, 3000)])
    out_features, in_features = draw.randint(1, 2500), 4 * draw.randint(1, 700)
    tensors = operands(tokens, out_features, in_features, "cuda", draw.choice([BF16, FP16]))
    input, grad_output, main_grad = (laid_out(t, "row_strided", -t.shape[1] % 8) for t in tensors)
    sm_margin = draw.choice([0, 0, margin_leaving(2), margin_leaving(14)])
    expected = main_grad + product(input, grad_output)
    fw.wgrad_accumulate(input, grad_output, main_grad, backend="sm90", sm_margin=sm_margin)
    assert_matches(main_grad, expected)
    run_and_check(input, grad_output, main_grad, "sm90", seed % 3 == 0, sm_margin=sm_margin)
    assert_guards_intact(main_grad)


def test_rows_and_columns_outside_the_operands_are_not_read(tiling):
    input, grad_output, main_grad = operands(120, 64, 64, "cuda")
    for operand in (input, grad_output):
        operand[101:] = operand[:, 40:] = operand[:3] = torch.nan
    run_and_check(input[3:101, :40], grad_output[3:101, :40], main_grad[:40, :40], "sm90")


@pytest.mark.parametrize("busy", [False, True])
@pytest.mark.parametrize("shape", [(520, 4104, 2056), (8200, 1032, 776)], ids=str)
def test_a_thousand_repeats_give_the_same_bits(shape, busy):
    input, grad_output, old = operands(*shape, "cuda")
    noise, other_stream = torch.randn(2048, 2048, device="cuda").to(BF16), torch.cuda.Stream()
    torch.cuda.synchronize()

    def results():
        main_grad, bias_grad, sq_norm = old.clone(), old[:, 0].clone(), old.new_empty(1)
        fw.wgrad_accumulate(
            input, grad_output, main_grad, bias_grad=bias_grad, sq_norm=sq_norm, backend="sm90"
        )
        return torch.cat([main_grad.flatten(), bias_grad, sq_norm])

    first, differences = results(), 0
    for _ in range(1000):
        if busy:
            with torch.cuda.stream(other_stream):
                (noise @ noise).relu_()
        differences += (results() != first).sum()
    torch.cuda.synchronize()
    assert differences == 0


def test_back_to_back_calls_see_each_others_results(tiling):
    """Each kernel may start before the previous one has ended."""
    ones = torch.ones(512, 1024, dtype=BF16, device="cuda")
    main_grad, sq_norms = torch.zeros(1024, 1024, device="cuda"), torch.zeros(50, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in range(50):
            sq_norm = sq_norms[call] if call % 2 else None
            fw.wgrad_accumulate(ones, ones, main_grad, sq_norm=sq_norm, backend="sm90")
    graph.replay()
    assert (main_grad == 50 * 512).all()
    expected = (torch.arange(2, 51, 2, device="cuda") * 512.0 * 1024) ** 2
    torch.testing.assert_close(sq_norms[1::2], expected, rtol=1e-6, atol=0)


def test_auto_takes_it_for_a_large_layer_and_needs_no_other_pass():
    input, grad_output, main_grad = operands(1024, 4096, 4096, "cuda")
    extras = {
        "bias_grad": torch.zeros(4096, device="cuda"),
        "sq_norm": torch.zeros(1, device="cuda"),
    }
    torch.use_deterministic_algorithms(True)  # so that no timing decides it
    try:
        names = kernels_launched(
            lambda: fw.wgrad_accumulate(input, grad_output, main_grad, **extras)
        )
    finally:
        torch.use_deterministic_algorithms(False)
    assert names
    assert all("sm90::" in name for name in names)


def test_one_race_serves_nearby_token_counts_and_every_extra():
    races = []
    for tokens in (16000, 8200, 16384):
        for backend in ("auto", "sm90"):
            run_and_check(*operands(tokens, 520, 776, "cuda"), backend)
            races.append(_extension.load().tuning_count())
    assert len(set(races)) == 1


def test_a_large_gradient_is_raced_however_few_the_tokens():
    before = _extension.load().tuning_count()
    run_and_check(*operands(16, 2056, 2064, "cuda"), "auto")
    assert _extension.load().tuning_count() > before


def test_a_view_into_a_flat_buffer_is_raced_on_one_scratch_gradient():
    input, grad_output, _ = operands(128, 8192, 8200, "cuda")
    main_grad = torch.zeros(4 + 8192 * 8200, device="cuda")[4:].view(8192, 8200)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fw.wgrad_accumulate(input, grad_output, main_grad)
    assert 1 <= (torch.cuda.max_memory_allocated() - before) / main_grad.nbytes < 2
    assert_matches(main_grad, product(input, grad_output))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x, dy, g: (x.float(), dy.float(), g),
        lambda x, dy, g: (x, dy, g.to(BF16)),
        lambda x, dy, g: (laid_out(x, "transposed"), dy, g),
        lambda x, dy, g: (x, laid_out(dy, "row_strided"), g),
        lambda x, dy, g: (x, dy, laid_out(g, "offset")),
    ],
)
def test_refuses_what_tma_cannot_read(spoil):
    input, grad_output, main_grad = spoil(*operands(64, 64, 64, "cuda", BF16, FP32))
    before = main_grad.clone()
    with pytest.raises(RuntimeError, match="backend='sm90' cannot run"):
        fw.wgrad_accumulate(input, grad_output, main_grad, backend="sm90")
    assert torch.equal(main_grad, before)
