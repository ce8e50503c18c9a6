"""Under torch.compile, layers fuse wherever eager ones do."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fused_wgrad as fw
from fused_wgrad._layers import _linear
from fused_wgrad._layers._destination import Destination

from helpers import BF16, FP32, assert_matches, assert_norm, exact_norm, product, randn


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def compiled(model, backend="aot_eager"):
    return torch.compile(model, fullgraph=True, backend=backend)


@pytest.mark.parametrize(
    ("backend", "dtype"), [("aot_eager", BF16), ("aot_eager", FP32), ("inductor", BF16)], ids=str
)
def test_a_compiled_layer_never_rounds_to_16_bits(device, backend, dtype):
    layer = fw.convert(nn.Linear(64, 32, device=device, dtype=dtype))
    fw.attach_main_grads(layer.parameters())
    layer(torch.full((64,), torch.nan, dtype=dtype, device=device)).sum().backward()
    layer.zero_grad()
    inputs, grad_outputs = (randn(3, 50, n, dtype=BF16, device=device) for n in (64, 32))
    run = compiled(layer, backend)
    with torch.autocast(device, BF16, enabled=dtype is FP32):
        outputs = [run(input.to(dtype)) for input in inputs]
    with fw.track_norm(layer.parameters(), reread=False) as norm:
        for output, grad_output in zip(outputs, grad_outputs, strict=True):
            output.backward(grad_output)
    assert_matches(layer.weight.main_grad, product(inputs, grad_outputs))
    assert_matches(layer.bias.main_grad, grad_outputs.double().sum((0, 1)))
    assert_norm(norm.total, exact_norm(p.main_grad for p in layer.parameters()))


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize("checkpointed", ["no", "inside", "outside"])
def test_a_compiled_model_has_stocks_gradients(device, checkpointed, attached):
    layers = nn.Linear(8, 8), nn.ReLU(inplace=True), nn.LayerNorm(8), nn.Linear(8, 8, bias=False)
    stock = nn.Sequential(*layers, layers[0]).to(device)
    fused = fw.convert(copy.deepcopy(stock))
    if attached:
        fw.attach_main_grads(fused.parameters())
    inner = compiled(fused)
    run = {
        "no": inner,
        "inside": compiled(lambda input: checkpoint(fused, input, use_reentrant=False)),
        "outside": lambda input: checkpoint(inner, input, use_reentrant=False),
    }[checkpointed]
    input, results = randn(2, 5, 8, device=device), []
    for model in (stock, run):
        leaf = input.clone().requires_grad_()
        for _ in range(2):
            model(leaf).square().sum().backward()
        results.append(leaf.grad)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    for ours, theirs in zip(fused.parameters(), stock.parameters(), strict=True):
        gradient = ours.main_grad if attached else ours.grad
        torch.testing.assert_close(gradient, theirs.grad, rtol=1e-4, atol=1e-4)


class Affine(nn.Module):
    def __init__(self, transposed):
        super().__init__()
        self.weight = nn.Parameter(randn(*((40, 24) if transposed else (24, 40)), dtype=BF16))
        self.bias = nn.Parameter(randn(24, dtype=BF16))
        self.options = transposed, True

    def forward(self, input):
        return _linear.affine(input, self.weight, self.bias, *self.options)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_plain_compiled_backward_needs_no_destination(
    device, monkeypatch, transposed, checkpointed
):
    monkeypatch.delattr(Destination, "__enter__")
    layer = fw.convert(Affine(transposed).to(device), grad_dtype=FP32)
    run = compiled(layer)
    inputs, grad_outputs = (randn(3, 2, 50, n, dtype=BF16, device=device) for n in (40, 24))
    for input, grad_output in zip(inputs, grad_outputs, strict=True):
        output = checkpoint(run, input, use_reentrant=False) if checkpointed else run(input)
        output.backward(grad_output)
    sums = product(inputs, grad_outputs)
    assert layer.weight.grad.dtype is layer.bias.grad.dtype is FP32
    assert_matches(layer.weight.grad, sums.T if transposed else sums)
    assert_matches(layer.bias.grad, grad_outputs.double().sum((0, 1, 2)))


def stock_and_converted(make, device):
    stock = make().to(device)
    return stock, fw.convert(copy.deepcopy(stock))


def assert_same_gradients(stock, fused):
    ours, theirs = ([p.grad for p in model.parameters()] for model in (fused, stock))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def clamped_in_the_graph(layer, input):
    with torch.no_grad():
        layer.weight.clamp_(-0.1, 0.1)
    return layer(input)


@torch.compiler.nested_compile_region
def region(layer, rows):
    return layer(rows).tanh()


def in_a_nested_region(layer, input):
    return region(layer, region(layer, input))


USES = {  # and whether they fuse
    "equal calls": (lambda layer, x: layer(x) + layer(x), True),
    "a constant output gradient": (lambda layer, x: layer(x).round() + x, True),
    "another use": (lambda layer, x: layer(x) @ layer.weight, False),
    "a weight changed in the graph": (clamped_in_the_graph, False),
    "cond": (lambda layer, x: torch.cond(x.sum() > -99, layer, torch.sin, (x,)), False),
    "a nested region": (in_a_nested_region, False),
}


@pytest.mark.parametrize("backend", ["aot_eager", "aot_eager_decomp_partition"])
@pytest.mark.parametrize("use", USES)
def test_the_compiler_loses_no_contribution(device, use, backend):
    (run, fuses), input = USES[use], randn(5, 8, device=device).requires_grad_()
    stock, fused = stock_and_converted(lambda: nn.Linear(8, 8), device)
    with fw.report(fused) as report:
        compiled(run, backend)(fused, input).square().sum().backward()
    compiled(run, "aot_eager")(stock, input).square().sum().backward()
    assert_same_gradients(stock, fused)
    assert report.fused_share == 1 or not fuses


def test_a_backend_that_runs_the_graph_eagerly_fuses_too(device):
    stock, fused = stock_and_converted(lambda: nn.Linear(8, 8), device)
    with fw.report(fused) as report:
        for run in (stock, compiled(fused, "eager")):
            run(torch.ones(5, 8, device=device)).square().sum().backward()
    assert_same_gradients(stock, fused)
    assert report.fused_share == 1


def test_two_parameters_in_one_memory_each_get_their_own(device):
    stock, fused = stock_and_converted(
        lambda: nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), device
    )
    input = randn(5, 8, device=device)
    for model, run in ((stock, stock), (fused, compiled(fused))):
        model[1].weight.data = model[0].weight.data
        run(input).square().sum().backward()
    assert_same_gradients(stock, fused)


def test_layers_share_one_graph_and_keep_their_own_gradients(device):
    def blocks():
        return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(12)))

    stock, fused = stock_and_converted(blocks, device)
    runs, input = [compiled(block) for block in fused], randn(5, 8, device=device).requires_grad_()
    with torch._dynamo.config.patch(error_on_recompile=True):
        for layers in (stock, runs):
            sum(layer(input).square().sum() for layer in layers).backward()
    assert_same_gradients(stock, fused)


def test_only_what_a_pass_asks_for_is_written(device):
    layer, input = fw.Linear(8, 4, device=device), randn(5, 8, device=device).requires_grad_()
    run = compiled(layer)
    torch.autograd.grad(run(input).sum(), input)
    (asked,) = torch.autograd.grad(run(input).sum(), layer.weight)
    torch.testing.assert_close(asked, input.sum(0).expand(4, 8))
    run(input).sum().backward(inputs=[layer.bias])
    assert layer.weight.grad is None and layer.bias.grad.eq(5).all()


def test_a_gradient_handed_over_by_a_pass_that_raised_is_dropped(device):
    model = nn.Sequential(*(fw.Linear(4, 4, bias=False, device=device) for _ in range(2)))
    model[1].weight.register_hook(lambda gradient: gradient)
    model[0].weight.main_grad = torch.zeros(3, device=device)
    input = randn(5, 4, device=device)
    loss = compiled(model)(input).sum()
    with torch._functorch.config.patch(donated_buffer=False):
        with pytest.raises(ValueError, match="main_grad has shape"):
            loss.backward(retain_graph=True)
        del model[0].weight.main_grad
        loss.backward()
    torch.testing.assert_close(model[1].weight.grad, model[0](input).sum(0).expand(4, 4))


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("returned", [False, True])
def test_a_second_derivative_raises_as_with_stock(device, returned):
    layer = fw.Linear(8, 4, bias=False, device=device)
    with torch._functorch.config.patch(donated_buffer=False):
        loss = compiled(layer)(randn(5, 8, device=device)).square().sum()
        if returned:
            (slope,) = torch.autograd.grad(loss, layer.weight, create_graph=True)
        else:
            loss.backward(create_graph=True)
            slope = layer.weight.grad.clone()
    with pytest.raises(RuntimeError, match="double backward"):
        (slope.square().sum() + layer.weight.sum()).backward()


@pytest.mark.parametrize("inputs", [(0, 0, 0), (0, 1, 1), (0, 1, 2)], ids=str)
def test_attention_fuses_in_one_graph(device, inputs):
    stock, fused = stock_and_converted(lambda: nn.MultiheadAttention(16, 2), device)
    tensors = [randn(5, 2, 16, device=device) for _ in range(3)]
    with fw.report(fused) as report:
        for run in (stock, compiled(fused)):
            run(*(tensors[index] for index in inputs))[0].square().sum().backward()
    assert_same_gradients(stock, fused)
    assert report.fused_share == 1


def test_fuse_compiled_false_shows_the_compiler_stocks_layer():
    layer, graphs = fw.convert(nn.Linear(4, 4), fuse_compiled=False), []
    compiled(layer, lambda graph, _: graphs.append(graph.code) or graph)(torch.ones(4))
    assert "linear" in graphs[0] and "fused_wgrad" not in graphs[0]


CACHED = """
import torch, fused_wgrad as fw
layer = fw.convert(torch.nn.Linear(8, 8, bias=False).bfloat16(), grad_dtype=torch.float32)
ones = torch.ones(300, 8).bfloat16()
torch.compile(layer)(ones.clone().requires_grad_()).backward(ones)
assert layer.weight.grad.eq(300).all()
counters = torch._dynamo.utils.counters
print(counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"])
"""


def test_a_second_process_compiles_nothing(tmp_path):
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    hits = [subprocess.check_output([sys.executable, "-c", CACHED], env=environment) for _ in "12"]
    assert [line.split() for line in hits] == [[b"0", b"0"], [b"1", b"2"]]


def test_a_transform_inside_the_graph_gets_stocks_layer(device):
    stock, fused = stock_and_converted(lambda: nn.Linear(8, 8), device)
    input = randn(5, 8, device=device)

    def slopes(layer):
        return torch.func.vmap(torch.func.grad(lambda row: layer(row).square().sum()))(input)

    for layer, run in ((stock, slopes), (fused, compiled(slopes))):
        run(layer).square().sum().backward()
    assert_same_gradients(stock, fused)
