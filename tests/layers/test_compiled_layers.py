"""Every kind of layer in one compiled graph, against the same layers run eagerly."""

import copy

import pytest
import torch
from torch import nn

import fused_wgrad as fw

from helpers import BF16, FP32, assert_matches, product, randn, relative_error

TOKENS, WIDTH, CLASSES = 64, 16, 24


class EveryLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, WIDTH)
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.experts = fw.GroupedLinear(2, WIDTH, WIDTH, bias=True)
        self.head = nn.Parameter(torch.randn(CLASSES, WIDTH))
        self.register_buffer("offs", torch.tensor([24, TOKENS]))

    def forward(self, ids):
        rows = self.linear(self.embedding(ids))
        rows = fw.grouped_linear(rows, self.experts.weight, self.offs, self.experts.bias)
        rows = self.experts(rows, self.offs)
        return fw.linear_cross_entropy(rows, self.head, ids)


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def twins(device, fuse_compiled=True):
    model = EveryLayer().to(device, BF16)
    fw.convert(model, grad_dtype=FP32, fuse_compiled=fuse_compiled)
    return model, copy.deepcopy(model)


def assert_same_gradients(model, eager):
    """The compiler rounds activations otherwise. A lost micro-batch is an error of 0.3 or more."""
    for (name, parameter), twin in zip(model.named_parameters(), eager.parameters(), strict=True):
        assert parameter.grad.dtype is FP32
        assert relative_error(parameter.grad, twin.grad) < 2e-2, name


@pytest.mark.gpu
def test_the_compilers_cuda_graphs_lose_no_micro_batch():
    layer = nn.Linear(16, 16, device="cuda", dtype=BF16)
    fw.convert(layer, grad_dtype=FP32)
    run = torch.compile(layer, mode="reduce-overhead")
    for _ in range(3):
        inputs, grad_outputs = randn(2, 3, 64, 16, dtype=BF16, device="cuda")
        for input, grad_output in zip(inputs, grad_outputs, strict=True):
            torch.compiler.cudagraph_mark_step_begin()
            run(input).backward(grad_output)
        assert_matches(layer.weight.grad, product(inputs, grad_outputs))
        layer.zero_grad()


@pytest.mark.parametrize("fuse_compiled", [False, True])
def test_no_layer_loses_a_micro_batch(device, fuse_compiled):
    model, eager = twins(device, fuse_compiled)
    options = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager"}
    run = torch.compile(model, fullgraph=True, **options)
    for _ in range(3):
        for ids in torch.randint(CLASSES, (3, TOKENS), device=device):
            torch.compiler.cudagraph_mark_step_begin()
            run(ids.clone()).backward()
            eager(ids).backward()
        assert_same_gradients(model, eager)
        model.zero_grad()
        eager.zero_grad()


def test_offloaded_parameters_still_get_their_gradients(device):
    model, eager = twins(device)
    ids = torch.randint(CLASSES, (TOKENS,), device=device)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        loss = torch.compile(model, fullgraph=True, backend="aot_eager")(ids)
    loss.backward()
    eager(ids).backward()
    assert_same_gradients(model, eager)


@pytest.mark.gpu
@pytest.mark.parametrize("attached", [False, True])
def test_blocks_under_reduce_overhead_replay_over_micro_batches(attached):
    def block():
        return nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64))

    eager = fw.convert(nn.Sequential(block(), block(), block()).to("cuda", BF16), grad_dtype=FP32)
    model, counters = copy.deepcopy(eager), torch._dynamo.utils.counters
    if attached:
        fw.attach_main_grads(model.parameters())
    runs = nn.Sequential(*(torch.compile(each, mode="reduce-overhead") for each in model))
    counters.clear()
    for _ in range(4):
        for input, grad_output in randn(3, 2, 128, 64, dtype=BF16, device="cuda"):
            for run in (runs, eager):
                run(input.clone().requires_grad_()).backward(grad_output)
        assert_same_gradients(model, eager)
        model.zero_grad()
        eager.zero_grad()
    assert counters["inductor"]["cudagraph_skips"] == 0
