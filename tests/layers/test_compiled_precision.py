"""Under torch.compile, a gradient is not rounded on its way to fp32."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fused_wgrad as fw

from helpers import BF16, FP32, assert_matches, operands, product, randn


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def compiled(model, backend="aot_eager"):
    return torch.compile(model, fullgraph=True, backend=backend)


@pytest.mark.parametrize(
    "how",
    ["grad_dtype", "by hand", "main_grad", "autocast", "hook", "grad", "checkpoint", "inductor"],
)
def test_a_compiled_layer_does_not_round_for_an_fp32_destination(device, how):
    layer = fw.Linear(16, 24, device=device, dtype=FP32 if how == "autocast" else BF16)
    if how == "by hand":
        layer.weight.grad_dtype = layer.bias.grad_dtype = FP32
    elif how == "main_grad":
        fw.attach_main_grads(layer.parameters())
    else:
        fw.convert(layer, grad_dtype=FP32)
    if how == "hook":
        layer.weight.register_hook(lambda gradient: 2 * gradient)

    def twice(inputs):
        if how == "checkpoint":
            return [checkpoint(layer, input, use_reentrant=False) for input in inputs]
        return [layer(input) for input in inputs]

    inputs, grad_outputs = (randn(2, 64, n, dtype=BF16, device=device) for n in (16, 24))
    with torch.autocast(device, BF16, enabled=how == "autocast"):
        outputs = compiled(twice, "inductor" if how == "inductor" else "aot_eager")(inputs)
    if how == "grad":
        weight, bias = torch.autograd.grad(outputs, layer.parameters(), grad_outputs.unbind())
    else:
        torch.autograd.backward(outputs, grad_outputs.unbind())
        weight, bias = (getattr(p, "main_grad", p.grad) for p in layer.parameters())
    assert weight.dtype is bias.dtype is FP32
    assert_matches(weight, product(inputs, grad_outputs) * (2 if how == "hook" else 1))
    assert_matches(bias, grad_outputs.double().sum((0, 1)))


@pytest.mark.parametrize("hooked", [False, True])
def test_a_compiled_embedding_and_its_tied_head_are_not_rounded(device, hooked):
    model = nn.Sequential(nn.Embedding(5, 16, padding_idx=-2), nn.Linear(16, 5, bias=False))
    model[1].weight = model[0].weight
    eager = fw.convert(model.to(device, BF16), grad_dtype=FP32)
    model = copy.deepcopy(eager)
    ids, grad_output = torch.randint(5, (64,), device=device), randn(64, 5, device=device)
    for layers, run in ((eager, eager), (model, compiled(model))):
        if hooked:
            layers[0].weight.register_hook(torch.neg)
        for _ in range(2):
            run(ids).backward(grad_output.bfloat16())
    assert_matches(model[0].weight.grad, eager[0].weight.grad.double())


def test_asking_for_fp32_gradients_recompiles(device):
    layer = fw.Linear(16, 16, device=device, dtype=BF16)
    run, (input, grad_output) = compiled(layer), randn(2, 64, 16, dtype=BF16, device=device)
    run(input)
    fw.convert(layer, grad_dtype=FP32)
    run(input).backward(grad_output)
    assert_matches(layer.weight.grad, product(input, grad_output))


@pytest.mark.parametrize("dynamic", [None, True])
def test_shapes_may_change_between_micro_batches(device, dynamic):
    layer = nn.Linear(16, 24, device=device, dtype=BF16)
    fw.convert(layer, grad_dtype=FP32)
    run = torch.compile(layer, backend="aot_eager", dynamic=dynamic, fullgraph=True)
    input, grad_output, _ = operands(100, 24, 16, device)
    for rows in (slice(50), slice(50, 80), slice(80, 100)):
        run(input[rows].clone()).backward(grad_output[rows])
    assert_matches(layer.weight.grad, product(input, grad_output))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_an_offloaded_compiled_layer_is_not_rounded(device, backend):
    layer = fw.convert(nn.Linear(16, 16, device=device, dtype=BF16), grad_dtype=FP32)
    input, grad_output = randn(2, 64, 16, dtype=BF16, device=device)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        output = compiled(layer, backend)(input.requires_grad_())
    output.backward(grad_output)
    assert_matches(layer.weight.grad, product(input.detach(), grad_output))
