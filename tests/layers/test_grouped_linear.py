"""grouped_linear, with a bias and transposed weights, against fp64."""

import pickle
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import fused_wgrad as fw
from fused_wgrad._build import _autograd
from fused_wgrad._layers import _callbacks

from helpers import (
    BF16,
    FP16,
    FP32,
    FP64,
    assert_matches,
    no_host_sync,
    on_both_gpu_backends,
    product,
    randn,
    relative_error,
)

ENDS = [13, 13, 143, 144]  # of 150 rows


@pytest.fixture
def device(experts_device):
    return experts_device


def problem(device, dtype, transposed):
    input, grad_output = (randn(150, n, dtype=BF16, device=device) for n in (72, 40))
    weight = nn.Parameter(
        randn(4, *((72, 40) if transposed else (40, 72)), device=device).to(dtype)
    )
    bias = nn.Parameter(randn(4, 40, dtype=dtype, device=device))
    weight.grad_dtype = bias.grad_dtype = FP32
    return input.requires_grad_(), weight, torch.tensor(ENDS, device=device), bias, grad_output


def check(run, input, weight, bias, grad_output, transposed):
    for _ in range(2):
        input.grad = None
        output = run()
        output.backward(grad_output)
    matrices = (weight.mT if transposed else weight).detach().double()
    for group, (start, end) in enumerate(pairwise([0, *ENDS])):
        rows, grads = input.detach()[start:end].double(), grad_output[start:end].double()
        gradient = weight.grad[group].T if transposed else weight.grad[group]
        if start == end:
            assert not gradient.any() and not bias.grad[group].any()
            continue
        expected = rows @ matrices[group].T + bias[group].detach()
        assert relative_error(output.detach()[start:end], expected) < 2**-7
        assert relative_error(input.grad[start:end], grads @ matrices[group]) < 2**-7
        pairs = (gradient, 2 * product(rows, grads)), (bias.grad[group], 2 * grads.sum(0))
        for found, exact in pairs:
            assert_matches(found, exact)
    assert not output[ENDS[-1] :].any() and not input.grad[ENDS[-1] :].any()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "mode", ["bf16", "autocast", "hook", "compiled", "compiled hook", "compiled autocast"]
)
def test_bias_and_transposed_weights(device, transposed, mode):
    dtype = FP32 if "autocast" in mode else BF16
    input, weight, offs, bias, grad_output = problem(device, dtype, transposed)
    for parameter in (weight, bias) if "hook" in mode else ():
        parameter.register_hook(lambda gradient: gradient)

    def run():
        with torch.autocast(device, BF16, enabled="autocast" in mode):
            return fw.grouped_linear(input, weight, offs, bias, transposed=transposed)

    if "compiled" in mode:
        torch.compiler.reset()
        run = torch.compile(run, fullgraph=True, backend="aot_eager")
    check(run, input, weight, bias, grad_output, transposed)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=["bf16", "autocast"])
def test_compiling_keeps_one_graph_and_fp32_sums(device, dtype):
    input, weight, offs, bias, grad_output = problem(device, dtype, False)
    layer = fw.convert(fw.GroupedLinear(4, 72, 40, bias=True))
    layer.weight, layer.bias = weight, bias
    torch.compiler.reset()
    layer.compile(fullgraph=True, backend="aot_eager")
    run = torch.autocast(device, BF16, enabled=dtype is FP32)(lambda: layer(input, offs))
    check(run, input, weight, bias, grad_output, False)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize(
    ("counts", "in_features", "out_features"),
    [([128, 0, 0, 256, 1, 127, 129, 600], 80, 144), ([1, 0, 2] * 90, 7, 13)],
    ids=["edges of tiles", "many odd groups"],
)
def test_every_row_meets_its_own_expert(device, dtype, counts, in_features, out_features):
    """Small whole numbers make every sum exact. NaN fills the rows that no group has."""

    def whole(*shape):
        return torch.randint(-1, 2, shape, device=device).to(dtype)

    experts = torch.repeat_interleave(torch.tensor(counts, device=device))
    input = whole(len(experts) + 130, in_features)
    input[len(experts) :] = torch.nan
    weight, bias = whole(len(counts), out_features, in_features), whole(len(counts), out_features)
    output = fw.grouped_linear(input, weight, torch.tensor(counts, device=device).cumsum(0), bias)
    expected = (weight[experts].float() * input[: len(experts), None]).sum(2) + bias[experts]
    assert output[: len(experts)].float().equal(expected)
    assert not output[len(experts) :].any()


def test_selective_checkpointing_sees_the_product(device):
    input, weight, offs, bias, grad_output = problem(device, BF16, False)

    def policy(context, operator, *_, **__):
        is_product = "mm" in operator.name()
        return CheckpointPolicy.MUST_SAVE if is_product else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy)
    layer = partial(fw.grouped_linear, input, weight, offs, bias)
    run = partial(checkpoint, layer, use_reentrant=False, context_fn=contexts)
    check(run, input, weight, bias, grad_output, False)


@on_both_gpu_backends
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_a_captured_pass_follows_new_routing(device, dtype):
    input = randn(150, 7, dtype=dtype, device=device).requires_grad_()
    layer = fw.convert(fw.GroupedLinear(4, 7, 13, device, dtype, bias=True), grad_dtype=FP32)
    offs, graph = torch.tensor([1, 2, 3, 4], device=device), torch.cuda.CUDAGraph()

    def run():
        input.grad = layer.weight.grad = layer.bias.grad = None
        output = layer(input, offs)
        output.square().sum().backward()
        return output.detach(), input.grad, layer.weight.grad, layer.bias.grad

    with no_host_sync():
        run()
    with torch.cuda.graph(graph):
        captured = run()
    offs.copy_(torch.tensor(ENDS))
    graph.replay()
    torch.testing.assert_close(captured, run(), rtol=0, atol=0)


@on_both_gpu_backends
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    ("given", "meant"),
    [([-7, 60, 13, 144], [0, 60, 60, 144]), ([13, 40, 2**32 + 50, 60], [13, 40, 150, 150])],
    ids=["falling", "past the end"],
)
def test_offsets_on_the_gpu_are_clamped(device, given, meant, compiles):
    input, weight, _, bias, grad_output = problem("cuda", BF16, False)
    torch.compiler.reset()
    run = torch.compile(
        fw.grouped_linear, fullgraph=True, backend="aot_eager", disable=not compiles
    )
    results = []
    for ends in (given, meant):
        input.grad = weight.grad = bias.grad = None
        output = run(input, weight, torch.tensor(ends, device="cuda"), bias)
        output.backward(grad_output)
        results.append((output, input.grad, weight.grad, bias.grad))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("transposed", [False, True])
def test_first_and_second_derivatives(device, transposed):
    shapes = (6, 3), (3, 3, 2) if transposed else (3, 2, 3), (3, 2)
    leaves = [randn(*shape, dtype=FP64, device=device).requires_grad_() for shape in shapes]

    def run(input, weight, bias):
        return fw.grouped_linear(input, weight, [2, 2, 5], bias, transposed=transposed)

    assert torch.autograd.gradcheck(run, leaves, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(run, leaves)


def test_only_the_bias_trains_and_there_are_no_tokens(device):
    layer = fw.GroupedLinear(2, 8, 8, device, BF16, bias=True)
    layer(torch.ones(0, 8, dtype=BF16, device=device), torch.tensor([0, 0])).sum().backward()
    assert not layer.weight.grad.any() and not layer.bias.grad.any()
    layer.weight.requires_grad_(False)
    layer(torch.ones(5, 8, dtype=BF16, device=device), torch.tensor([1, 4])).sum().backward()
    assert layer.bias.grad[:, 0].tolist() == [1, 3]


def test_a_layer_without_a_bias_keeps_its_state_dict_and_old_pickles():
    layer = fw.GroupedLinear(2, 4, 4)
    assert list(layer.state_dict()) == ["weight"]
    del layer.bias  # as 0.1.0 had it
    assert pickle.loads(pickle.dumps(layer))(torch.ones(3, 4), torch.tensor([1, 3])).shape == (3, 4)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("weight has shape", {"weight": torch.ones(3, 4)}),
        ("input has shape", {"transposed": True}),
        ("bias has shape", {"bias": torch.ones(3)}),
        ("bias has dtype", {"bias": torch.ones(2, 3).half()}),
        ("input has dtype", {"input": torch.ones(5, 4).half()}),
        ("offs has 1 elements", {"offs": [5]}),
        ("offs\\[1\\] is 6", {"offs": [2, 6]}),
    ],
)
def test_a_wrong_argument_raises(message, change):
    arguments = {"input": torch.ones(5, 4), "weight": torch.ones(2, 3, 4), "offs": [2, 5]}
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        fw.grouped_linear(**arguments | change)


@on_both_gpu_backends
@pytest.mark.parametrize("grad_dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_no_host_sync(device, grad_dtype, transposed):
    input, weight, offs, bias, grad_output = problem("cuda", BF16, transposed)
    weight.grad_dtype = bias.grad_dtype = grad_dtype
    with no_host_sync():
        fw.grouped_linear(input, weight, offs, bias, transposed=transposed).backward(grad_output)
    gradient = weight.grad[2].T if transposed else weight.grad[2]
    assert_matches(gradient, product(input.detach()[13:143], grad_output[13:143]))


@pytest.mark.hopper
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("how", ["plain", "hooked", "strided", "checkpointed", "bf16 gradient"])
def test_the_function_in_cpp_gives_the_bits_of_the_one_in_python(monkeypatch, transposed, how):
    input, weight, offs, _, grad_output = problem("cuda", BF16, transposed)
    if how == "hooked":
        weight.register_hook(torch.neg)
    if how == "strided":
        grad_output = grad_output.T.contiguous().T
    if how == "bf16 gradient":
        weight.grad_dtype = BF16
    if how in ("plain", "checkpointed"):
        monkeypatch.delattr(_callbacks, "grouped_backward")

    def results(is_in_cpp):
        input.grad = weight.grad = None
        for _ in range(2):
            run = partial(fw.grouped_linear, input, weight, offs, transposed=transposed)
            output = checkpoint(run, use_reentrant=False) if how == "checkpointed" else run()
            assert ("CppNode" in output.grad_fn.name()) == is_in_cpp
            output.backward(grad_output)
        return output, input.grad, weight.grad

    in_cpp = results(True)
    monkeypatch.setattr(_autograd.module, "try_grouped_linear", lambda *_: None)
    torch.testing.assert_close(in_cpp, results(False), rtol=0, atol=0)
