"""The Hopper kernel in each of its tilings."""

import random
from functools import partial

import pytest
import torch

import fused_wgrad as fw
from benchmarks.held import sms_held
from fused_wgrad._build import _extension

from helpers import (
    BF16,
    FP16,
    FP32,
    assert_guards_intact,
    assert_matches,
    kernels_launched,
    laid_out,
    operands,
    product,
    run_and_check,
)

pytestmark = pytest.mark.hopper


ALL = 1 << 30
# Narrow tiles in a row, passes, tiles in the tail, and its pieces.
TILINGS = {
    "whole tiles": (0, 1, 0, 1),
    "a cut tail": (2, 1, 5, 3),
    "passes": (ALL, 5, 0, 1),
    "passes and a tail": (0, 2, ALL, 2),
}


@pytest.fixture(params=TILINGS)
def tiled(request):
    """`wgrad_accumulate`, in one tiling."""

    def run(*tensors, bias_grad=None, sq_norm=None, overwrite=False, sm_margin=0, backend="sm90"):
        tiling = TILINGS[request.param]
        _extension.load().wgrad_in_tiling(
            *tensors, bias_grad, sq_norm, overwrite, sm_margin, tiling
        )

    return run


def margin_leaving(sms):
    return torch.cuda.get_device_properties(0).multi_processor_count - sms


@pytest.mark.sanitize
@pytest.mark.parametrize("overwrite", [False, True])
def test_ragged_tiles_one_after_another(tiled, overwrite):
    tensors = [laid_out(t, "row_strided", 8) for t in operands(333, 520, 584, "cuda")]
    run_and_check(*tensors, "sm90", overwrite, tiled, sm_margin=margin_leaving(4))
    assert_guards_intact(tensors[2])


@pytest.mark.sanitize
@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_a_16_bit_gradient_is_rounded_once(tiled, dtype, overwrite):
    tensors = operands(333, 264, 328, "cuda", dtype, dtype)
    input, grad_output, main_grad = (laid_out(t, "row_strided", 8) for t in tensors)
    expected = product(input, grad_output) + (0 if overwrite else main_grad)
    tiled(input, grad_output, main_grad, overwrite=overwrite, sm_margin=margin_leaving(4))
    assert_matches(main_grad, expected, dtype)
    assert_guards_intact(main_grad)


@pytest.mark.parametrize("which", ["input", "grad_output"])
def test_an_infinite_operand_gives_an_infinite_sum_of_squares(tiled, which):
    input, grad_output, main_grad = operands(200, 264, 200, "cuda")
    (input if which == "input" else grad_output)[7, 199] = torch.inf
    sq_norm = main_grad.new_empty(2)
    tiled(input, grad_output, main_grad.clone(), sq_norm=sq_norm[0])
    fw.grouped_wgrad_accumulate(input, grad_output, main_grad[None], [200], sq_norm=sq_norm[1:])
    assert sq_norm.isposinf().all()


def test_streams_and_graphs_do_not_share_a_counter(tiled):
    ones = torch.ones(1024, 2048, dtype=BF16, device="cuda")
    main_grads = torch.zeros(4, 2048, 2048, device="cuda")
    graphs = [torch.cuda.CUDAGraph() for _ in range(2)]
    for graph, main_grad in zip(graphs, main_grads, strict=False):
        with torch.cuda.graph(graph):
            tiled(ones, ones, main_grad, sm_margin=100)
    runs = [graph.replay for graph in graphs]
    runs += [partial(tiled, ones, ones, main_grad, sm_margin=100) for main_grad in main_grads[2:]]
    streams = [torch.cuda.Stream() for _ in runs]
    torch.cuda.synchronize()
    for _ in range(50):
        for stream, run in zip(streams, runs, strict=True):
            with torch.cuda.stream(stream):
                run()
    torch.cuda.synchronize()
    assert main_grads.eq(50 * 1024).all()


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
def test_random_problems(tiled, seed):
    draw = random.Random(seed)
    tokens = draw.choice([1, 31, 64, draw.randint(1, 3000)])
    out_features, in_features = draw.randint(1, 2500), 4 * draw.randint(1, 700)
    tensors = operands(tokens, out_features, in_features, "cuda", draw.choice([BF16, FP16]))
    input, grad_output, main_grad = (laid_out(t, "row_strided", -t.shape[1] % 8) for t in tensors)
    sm_margin = draw.choice([0, 0, margin_leaving(2), margin_leaving(14)])
    expected = main_grad + product(input, grad_output)
    tiled(input, grad_output, main_grad, sm_margin=sm_margin)
    assert_matches(main_grad, expected)
    run_and_check(input, grad_output, main_grad, "sm90", seed % 3 == 0, tiled, sm_margin=sm_margin)
    assert_guards_intact(main_grad)


def test_rows_and_columns_outside_the_operands_are_not_read(tiled):
    input, grad_output, main_grad = operands(120, 64, 64, "cuda")
    for operand in (input, grad_output):
        operand[101:] = operand[:, 40:] = operand[:3] = torch.nan
    run_and_check(
        input[3:101, :40], grad_output[3:101, :40], main_grad[:40, :40], "sm90", run=tiled
    )


@pytest.mark.parametrize("beside", ["nothing", "other GEMMs", "SMs held"])
@pytest.mark.parametrize(
    "shape", [(520, 4104, 2056), (8200, 1032, 776), (4100, 4096, 2048)], ids=str
)
@pytest.mark.parametrize("grouped", [False, True])
def test_a_thousand_repeats_give_the_same_bits(shape, beside, grouped):
    input, grad_output, old = operands(*shape, "cuda")
    noise, other_stream = torch.randn(2048, 2048, device="cuda").to(BF16), torch.cuda.Stream()
    ends = torch.tensor([100, shape[0]], device="cuda")

    def results():
        if grouped:
            main_grad, sq_norm = torch.stack([old, old]), old.new_empty(2)
            fw.grouped_wgrad_accumulate(input, grad_output, main_grad, ends, sq_norm=sq_norm)
            return main_grad, sq_norm
        main_grad, bias_grad, sq_norm = old.clone(), old[:, 0].clone(), old.new_empty(1)
        fw.wgrad_accumulate(
            input, grad_output, main_grad, bias_grad=bias_grad, sq_norm=sq_norm, backend="sm90"
        )
        return main_grad, bias_grad, sq_norm

    first, differs = results(), torch.tensor(False, device="cuda")

    def repeat(times):
        for _ in range(times):
            if beside == "other GEMMs":
                with torch.cuda.stream(other_stream):
                    (noise @ noise).relu_()
            for result, expected in zip(results(), first, strict=True):
                differs.logical_or_((result != expected).any())

    torch.cuda.synchronize()
    repeat(2)  # loads the kernels, which could not be done beside held SMs
    with sms_held(17 if beside == "SMs held" else 0):
        repeat(1000)
    torch.cuda.synchronize()
    assert not differs


def test_back_to_back_calls_see_each_others_results(tiled):
    """Each kernel may start before the previous one has ended."""
    ones = torch.ones(512, 1024, dtype=BF16, device="cuda")
    main_grad, sq_norms = torch.zeros(1024, 1024, device="cuda"), torch.zeros(50, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in range(50):
            sq_norm = sq_norms[call] if call % 2 else None
            tiled(ones, ones, main_grad, sq_norm=sq_norm)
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


@pytest.mark.parametrize(
    ("tokens", "is_ours"), [(200, True), (512, True), (576, False), (600, True), (2000, False)]
)
def test_auto_takes_it_for_a_small_layer_with_few_or_ragged_tokens(tokens, is_ours):
    layer = operands(tokens, 256, 256, "cuda")
    names = kernels_launched(lambda: fw.wgrad_accumulate(*layer))
    assert {"sm90::" in name for name in names} == {is_ours}


def test_one_race_serves_nearby_token_counts_and_every_extra():
    races = []
    for tokens in (16000, 8256, 16384):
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
