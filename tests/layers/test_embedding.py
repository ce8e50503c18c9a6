"""A converted nn.Embedding against fp64."""

import copy
import pickle

import pytest
import torch
from torch import nn

import fused_wgrad as fw
from fused_wgrad._layers import _callbacks

from helpers import BF16, FP16, FP32, FP64, assert_matches, no_host_sync, product, randn


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 4


def frequent_ids(*shape, device):
    return (50 ** torch.rand(shape, device=device)).long() - 1


def row_sums(ids, grad_output):
    rows = grad_output.double().reshape(ids.numel(), -1)
    return rows.new_zeros(50, rows.shape[1]).index_add(0, ids.flatten(), rows)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("mode", ["grad", "main_grad", "hook", "compiled"])
def test_frequent_tokens_are_summed_in_fp32(device, dtype, mode):
    layer = Scaled(50, 24, padding_idx=-49, device=device, dtype=dtype)
    grad_dtype = None if mode == "main_grad" else FP32
    fw.convert(layer, grad_dtype=grad_dtype)
    if mode == "main_grad":
        fw.attach_main_grads(layer.parameters())
    if mode == "hook":
        layer.weight.register_hook(lambda gradient: gradient)
    torch.compiler.reset()
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if "compiled" in mode else layer
    ids, grad_outputs = frequent_ids(2, 3, 700, device=device), randn(2, 3, 700, 24, device=device)
    grad_outputs = grad_outputs.to(dtype)
    for batch, grad_output in zip(ids, grad_outputs, strict=True):
        output = run(batch)
        assert torch.equal(output, 4 * layer.weight[batch])
        output.backward(grad_output)
    expected = 4 * row_sums(ids, grad_outputs)
    expected[1] = 0
    assert_matches(getattr(layer.weight, "main_grad", layer.weight.grad), expected, dtype)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_a_hook_masks_rows_under_compile(device, dtype):
    layer = nn.Embedding(50, 8, device=device, dtype=dtype)
    fw.convert(layer, grad_dtype=FP32)
    mask = torch.arange(50, device=device)[:, None] > 3
    layer.weight.register_hook(lambda gradient: gradient * mask)
    torch.compiler.reset()
    layer.compile(fullgraph=True, backend="aot_eager")
    ids, grad_output = frequent_ids(300, device=device), randn(300, 8, dtype=dtype, device=device)
    layer(ids).backward(grad_output)
    assert_matches(layer.weight.grad, row_sums(ids, grad_output) * mask, dtype)


def test_autograd_grad_and_a_second_backward(device):
    layer = fw.convert(nn.Embedding(50, 8, padding_idx=0, device=device))
    ids, grad_output = frequent_ids(20, 3, device=device).T, randn(20, 3, 8, device=device)
    output, grad_output = layer(ids), grad_output.transpose(0, 1)
    expected = row_sums(ids, grad_output)
    expected[0] = 0
    (asked,) = torch.autograd.grad(output, layer.weight, grad_output, retain_graph=True)
    assert layer.weight.grad is None
    assert_matches(asked, expected, FP32)
    for _ in range(2):
        output.backward(grad_output, retain_graph=True)
    assert_matches(layer.weight.grad, 2 * expected, FP32)


@pytest.mark.gpu
def test_the_usual_backward_needs_no_destination(monkeypatch):
    monkeypatch.delattr(_callbacks, "embedding_gradients")
    layer = fw.convert(nn.Embedding(50, 8, device="cuda", dtype=BF16), grad_dtype=FP32)
    ids, grad_output = frequent_ids(90, device="cuda"), randn(90, 8, dtype=BF16, device="cuda")
    for _ in range(2):
        output = layer(ids)
        output.backward(grad_output)
    assert "FusedEmbedding>" in output.grad_fn.name()
    assert_matches(layer.weight.grad, 2 * row_sums(ids, grad_output))


def test_a_16_bit_gradient_is_rounded_once(device):
    layer = fw.convert(nn.Embedding(50, 8, device=device, dtype=BF16))
    ids, grad_output = frequent_ids(4000, device=device), randn(4000, 8, dtype=BF16, device=device)
    layer(ids.int()).backward(grad_output)
    assert_matches(layer.weight.grad, row_sums(ids, grad_output))


def test_a_tied_head_and_the_rows_share_one_gradient(device):
    embedding, head = nn.Embedding(50, 16), nn.Linear(16, 50, bias=False)
    head.weight = embedding.weight
    model = fw.convert(nn.Sequential(embedding, head).to(device, BF16), grad_dtype=FP32)
    ids, grad_output = frequent_ids(300, device=device), randn(300, 50, dtype=BF16, device=device)
    hidden = embedding(ids)
    hidden.retain_grad()
    with fw.track_norm(model.parameters()) as norm:
        head(hidden).backward(grad_output)
    expected = product(hidden.detach(), grad_output) + row_sums(ids, hidden.grad)
    assert_matches(head.weight.grad, expected)
    assert float(norm.total) == pytest.approx(float(expected.norm()), rel=1e-5)


@pytest.mark.parametrize(
    "option", [{"max_norm": 1.0}, {"scale_grad_by_freq": True}, {"sparse": True}], ids=str
)
@pytest.mark.parametrize("set_later", [False, True])
def test_options_that_are_not_fused_stay_right(device, option, set_later):
    stock = nn.Embedding(50, 8, device=device, **({} if set_later else option))
    fused, ids = fw.convert(copy.deepcopy(stock)), frequent_ids(40, device=device)
    for layer in (stock, fused):
        vars(layer).update(option)
        layer(ids).square().sum().backward()
    torch.testing.assert_close(fused.weight, stock.weight)
    torch.testing.assert_close(fused.weight.grad, stock.weight.grad)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 1, 3)], ids=str)
def test_ids_of_any_shape_and_a_result_changed_in_place(device, shape):
    stock = nn.Embedding(50, 8, device=device)
    fused, ids = fw.convert(copy.deepcopy(stock)), frequent_ids(*shape, device=device)
    for layer in (stock, fused):
        layer(ids).mul_(3).sum().backward()
    torch.testing.assert_close(fused.weight.grad, stock.weight.grad)


def test_first_and_second_derivatives(device):
    layer = fw.convert(nn.Embedding(4, 3, device=device, dtype=FP64))
    ids = torch.tensor([3, 0, 3], device=device)

    def run(weight):
        return torch.func.functional_call(layer, {"weight": weight}, ids).square()

    assert torch.autograd.gradcheck(run, layer.weight, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(run, layer.weight)
    assert layer.weight.grad is None


@pytest.mark.parametrize("stock", [nn.Embedding, Scaled])
def test_it_is_pickled_under_public_names_and_unconverted(stock):
    saved = pickle.dumps(fw.convert(stock(5, 4)))
    layer = pickle.loads(saved)
    assert b"_layers" not in saved and isinstance(layer, stock) and type(layer) is not stock
    assert type(fw.unconvert(layer)) is stock


@pytest.mark.gpu
def test_the_same_bits_on_every_run_without_a_host_sync():
    layer = fw.convert(nn.Embedding(50, 256, device="cuda", dtype=BF16), grad_dtype=FP32)
    ids, grad_output = (
        frequent_ids(9000, device="cuda"),
        randn(9000, 256, dtype=BF16, device="cuda"),
    )
    gradients = []
    with no_host_sync():
        for _ in range(5):
            layer.zero_grad()
            layer(ids).backward(grad_output)
            gradients.append(layer.weight.grad)
    assert all(torch.equal(gradient, gradients[0]) for gradient in gradients)
