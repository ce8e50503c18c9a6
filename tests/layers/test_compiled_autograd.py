"""Compiled autograd runs a backward pass without the nodes that lead to the parameters."""

import copy

import pytest
import torch
from torch import nn

import fused_wgrad as fw

from helpers import FP32, randn, relative_error


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = fw.GroupedLinear(2, 8, 8)
        self.register_buffer("offs", torch.tensor([3, 4]))

    def forward(self, rows):
        return self.experts(rows, self.offs)


def layer_and_input(kind, dtype, device):
    if kind == "embedding":
        return nn.Embedding(8, 8).to(device, dtype), torch.arange(4, device=device)
    layer = nn.Linear(8, 8) if kind == "linear" else Experts()
    return layer.to(device, dtype), randn(4, 8, dtype=dtype, device=device)


def compile_and_run_both_passes(model, input, backend):
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: model(input).square().sum().backward(), backend=backend)()


@pytest.mark.parametrize("kind", ["linear", "embedding", "experts"])
def test_it_raises_for_a_forward_that_was_compiled_without_it(device, kind):
    layer, input = layer_and_input(kind, FP32, device)
    loss = torch.compile(fw.convert(layer), backend="aot_eager")(input).square().sum()
    late = torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager"))
    with pytest.raises(RuntimeError, match="before the forward is compiled"), late:
        loss.backward()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("kind", ["linear", "embedding", "experts"])
def test_main_grad_gets_the_gradients_of_a_compiled_forward(device, kind, backend):
    stock, input = layer_and_input(kind, FP32, device)
    model = fw.convert(copy.deepcopy(stock))
    fw.attach_main_grads(model.parameters())
    stock(input).square().sum().backward()
    compile_and_run_both_passes(model, input, backend)
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert relative_error(ours.main_grad, theirs.grad.float()) < 1e-2


@pytest.mark.parametrize("attached", [False, True])
def test_compiled_autograd_gets_the_gradients_of_an_eager_forward(device, attached):
    stock = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(device)
    model, input = fw.convert(copy.deepcopy(stock)), randn(4, 8, device=device)
    if attached:
        fw.attach_main_grads(model.parameters())
    stock(input).square().sum().backward()
    loss = model(input).square().sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="eager")()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(ours.main_grad if attached else ours.grad, theirs.grad)


def test_compiled_autograd_keeps_a_gradient_differentiable(device):
    stock = nn.Linear(8, 8, device=device)
    layers, input = (stock, fw.convert(copy.deepcopy(stock))), randn(4, 8, device=device)
    for layer in layers:
        loss = layer(input).square().sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            (slope,) = torch.autograd.grad(loss, layer.weight, create_graph=True)
        (loss + slope.square().sum()).backward()
    torch.testing.assert_close(*(layer.weight.grad for layer in layers), rtol=1e-4, atol=1e-4)


def test_importing_the_package_leaves_compiled_autograd_working():
    layer = nn.Linear(8, 8)
    loss = layer(torch.ones(8)).sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="eager")()
    assert layer.weight.grad.eq(1).all()
