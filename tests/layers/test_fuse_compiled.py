"""`fuse_compiled=True`."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fused_wgrad as fw
from fused_wgrad._grads import _threads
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
def test_fuse_compiled_never_rounds_to_16_bits(device, backend, dtype):
    layer = fw.convert(nn.Linear(64, 32, device=device, dtype=dtype), fuse_compiled=True)
    optimizer = fw.MixedPrecisionOptimizer(torch.optim.SGD(layer.parameters()))
    layer.weight.main_grad.fill_(torch.nan)
    optimizer.zero_grad(lazy=True)
    inputs, grad_outputs = (randn(3, 50, n, dtype=BF16, device=device) for n in (64, 32))
    run = compiled(layer, backend)
    with torch.autocast(device, BF16, enabled=dtype is FP32):
        outputs = [run(input.to(dtype)) for input in inputs]
    with fw.track_norm(layer.parameters()) as norm:
        for output, grad_output in zip(outputs, grad_outputs, strict=True):
            output.backward(grad_output)
    assert_matches(layer.weight.main_grad, product(inputs, grad_outputs))
    assert_matches(layer.bias.main_grad, grad_outputs.double().sum((0, 1)))
    assert_norm(norm.total, exact_norm(p.main_grad for p in layer.parameters()))


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize("checkpointed", ["no", "inside", "outside"])
def test_fuse_compiled_has_stocks_gradients(device, checkpointed, attached):
    layers = nn.Linear(8, 8), nn.ReLU(inplace=True), nn.LayerNorm(8), nn.Linear(8, 8, bias=False)
    stock = nn.Sequential(*layers, layers[0]).to(device)
    fused = fw.convert(copy.deepcopy(stock), fuse_compiled=True)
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


def test_fuse_compiled_says_what_it_needs(device):
    layer = fw.convert(nn.Linear(8, 4, device=device), fuse_compiled=True)
    run, input = compiled(layer), randn(5, 8, device=device).requires_grad_()
    flat = fw.attach_main_grads(layer.parameters())
    torch.autograd.grad(run(input).sum(), input)
    with pytest.raises(RuntimeError, match=r"a plain backward\(\)"):
        torch.autograd.grad(run(input).sum(), layer.weight)
    assert not flat.any()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        offloaded = run(input).sum()
    with pytest.raises(RuntimeError, match="cannot be found"):
        offloaded.backward()
    layer.weight.register_hook(lambda gradient: gradient)
    with pytest.raises(RuntimeError, match="must go through autograd"):
        run(input).sum().backward()


def test_a_refusal_writes_nothing_and_blocks_no_other_thread(device):
    layer = fw.convert(nn.Linear(8, 4, device=device), fuse_compiled=True)
    layer.weight.main_grad = torch.zeros_like(layer.weight)
    loss = compiled(layer)(randn(5, 8, device=device)).sum()
    layer.weight.grad_added_to_main_grad = False
    with pytest.raises(RuntimeError, match="Megatron waits"):
        loss.backward()
    assert not layer.weight.main_grad.any()

    def is_free():
        return _threads.lock.acquire(blocking=False) and _threads.lock.release() is None

    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(is_free).result()


class Affine(nn.Module):
    def __init__(self, transposed, fuse):
        super().__init__()
        self.weight = nn.Parameter(randn(*((40, 24) if transposed else (24, 40)), dtype=BF16))
        self.bias = nn.Parameter(randn(24, dtype=BF16))
        self.options = transposed, fuse, False

    def forward(self, input):
        return _linear.affine(input, self.weight, self.bias, *self.options)


@pytest.mark.gpu
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("fuse", [False, True])
def test_the_usual_compiled_backward_needs_no_destination(
    monkeypatch, fuse, transposed, checkpointed
):
    monkeypatch.delattr(Destination, "__enter__")
    layer = fw.convert(Affine(transposed, fuse).cuda(), grad_dtype=FP32)
    run = compiled(layer)
    inputs, grad_outputs = (randn(3, 2, 50, n, dtype=BF16, device="cuda") for n in (40, 24))
    for input, grad_output in zip(inputs, grad_outputs, strict=True):
        output = checkpoint(run, input, use_reentrant=False) if checkpointed else run(input)
        output.backward(grad_output)
    sums = product(inputs, grad_outputs)
    assert layer.weight.grad.dtype is layer.bias.grad.dtype is FP32
    assert_matches(layer.weight.grad, sums.T if transposed else sums)
    assert_matches(layer.bias.grad, grad_outputs.double().sum((0, 1, 2)))
