"""Everything runs on the current stream, without waiting for it, and can be captured."""

import itertools

import pytest
import torch

import fused_wgrad as fw
from fused_wgrad._build import _extension

from helpers import (
    ENGINES,
    SM90,
    assert_matches,
    assert_norm,
    exact_norm,
    no_host_sync,
    operands,
    product,
    randn,
)

pytestmark = pytest.mark.gpu
gpu_engine = pytest.mark.parametrize("engine", [*ENGINES[1:], SM90])
_unseen_tokens = itertools.count(1001)


def stall():
    """Holds the current stream up for tens of milliseconds."""
    torch.cuda._sleep(100_000_000)


def all_calls(input, grad_output, main_grad, backend):
    parameter, sq_norm = torch.empty_like(main_grad), main_grad.new_empty(())
    parameter.main_grad = main_grad
    fw.wgrad_accumulate(input, grad_output, main_grad, sq_norm=sq_norm, backend=backend)
    total = fw.l2_norm([main_grad], inv_scale=torch.ones_like(sq_norm)).total
    segments = fw.segment_l2_norm(main_grad.view(-1), [0, 5, main_grad.numel()]).total
    return torch.stack([sq_norm.sqrt(), total, segments, fw.clip_grad_norm_(parameter, 1.0)])


def check_all_calls(norms, main_grad, expected):
    assert_norm(norms, [exact_norm([expected])] * 4, rtol=1e-5)
    assert_matches(main_grad, expected / expected.norm())


@gpu_engine
def test_side_stream_without_host_sync(engine):
    device, backend = engine
    input, grad_output, main_grad = operands(1000, 1024, 1024, device)
    all_calls(input, grad_output, main_grad, backend)  # may tune
    late_input = torch.zeros_like(input)
    expected = main_grad + product(input, grad_output)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), no_host_sync():
        torch.cuda._sleep(1_000_000_000)
        late_input.copy_(input)
        norms = all_calls(late_input, grad_output, main_grad, backend)
        assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    check_all_calls(norms, main_grad, expected)


@gpu_engine
@pytest.mark.parametrize("features", [(1024, 1032), (1027, 1033)], ids=["aligned", "odd"])
def test_a_shapes_first_call_can_be_captured_and_replayed(engine, features):
    device, backend = engine
    if backend == "sm90":
        features = [size // 8 * 8 for size in features]
    _extension.load()
    input, grad_output, main_grad = operands(next(_unseen_tokens), *features, device)
    input.float().T @ input.float()  # torch's own BLAS handle, which the reference uses
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        norms = all_calls(input, grad_output, main_grad, backend)
    for _ in range(2):
        expected = main_grad + product(input.normal_(), grad_output)
        graph.replay()
        check_all_calls(norms, main_grad, expected)


def test_error_if_nonfinite_raises_under_capture():
    parameter = torch.ones(4, device="cuda")
    parameter.grad = torch.ones_like(parameter)
    _extension.load()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="capture"):
        fw.clip_grad_norm_(parameter, 1.0, error_if_nonfinite=True)


@gpu_engine
def test_repeats_give_the_same_bits(engine):
    device, backend = engine
    input, grad_output, old = operands(9000, 256, 512, device)
    results = []
    for _ in range(20):
        main_grad = old.clone()
        results.append((all_calls(input, grad_output, main_grad, backend), main_grad))
    torch.testing.assert_close(results, [results[0]] * 20, rtol=0, atol=0)


@pytest.mark.parametrize("kept_in", ["main_grad", "grad"])
def test_backward_waits_for_a_layer_that_ran_on_another_stream(kept_in):
    layer = fw.Linear(256, 256, bias=False, device="cuda")
    if kept_in == "main_grad":
        fw.attach_main_grads(layer.parameters())
    input, grad_output = randn(2, 64, 256, device="cuda")
    earlier = layer(input)  # ties the weight's accumulator to the default stream
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        output = layer(input)
    output.grad_fn.register_prehook(lambda _: stall())
    torch.autograd.backward([earlier, output], [grad_output, grad_output])
    assert_matches(getattr(layer.weight, kept_in).clone(), 2 * product(input, grad_output))
    with torch.cuda.stream(side):
        side.wait_stream(torch.cuda.default_stream())
        output = layer(input)
    output.grad_fn.register_prehook(lambda _: stall())
    output.backward(grad_output)
    assert_matches(getattr(layer.weight, kept_in).clone(), 3 * product(input, grad_output))


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
def test_capture_after_a_warm_up_on_another_stream_whose_graph_is_alive():
    layer = fw.Linear(256, 256, bias=False, device="cuda")
    input, grad_output = randn(2, 64, 256, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        warm_up = layer(input)
        warm_up.backward(grad_output)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layer(input).backward(grad_output)
    for _ in range(2):
        graph.replay()
    assert_matches(layer.weight.grad, 3 * product(input, grad_output))


def test_a_layer_on_another_stream_waits_for_the_write_before_it():
    layer = fw.Linear(256, 256, bias=False, device="cuda")
    input, grad_output = randn(2, 64, 256, device="cuda")
    pinning = layer(input)  # ties the weight's accumulator to the default stream
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        second = layer(input)
    first = layer(input)  # its backward runs first, and overwrites
    first.grad_fn.register_prehook(lambda _: stall())
    torch.autograd.backward([first, second], [grad_output, grad_output])
    assert_matches(layer.weight.grad.clone(), 2 * product(input, grad_output))
    del pinning
