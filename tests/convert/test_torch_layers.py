"""Attention's projections, and torch's own layers together."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fused_wgrad as fw

from helpers import BF16, FP64, randn, relative_error


class Product(nn.Linear):
    def forward(self, input):
        output = torch.matmul(input, self.weight.t())
        return output if self.bias is None else output + self.bias


class Functional(nn.Linear):
    def forward(self, input):
        return F.linear(input, self.weight, self.bias)


def test_torchs_transformer(device):
    stock = nn.Transformer(64, 2, 1, 1, 128, batch_first=True, device=device, dtype=FP64)
    fused = fw.convert(copy.deepcopy(stock))
    source, target, grad_output = (randn(2, n, 64, dtype=FP64, device=device) for n in (5, 7, 7))
    mask = stock.generate_square_subsequent_mask(7, device, FP64)
    with fw.report(fused) as report:
        for model in (stock, fused) * 2:
            torch.manual_seed(1)
            model(source, target, tgt_mask=mask).backward(grad_output)
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (fused, stock)))
    assert report.fused_share > 0.98


@pytest.mark.parametrize(
    "options", [{}, {"bias": False, "add_bias_kv": True}, {"kdim": 8, "vdim": 8}], ids=str
)
@pytest.mark.parametrize("mode", ["default device", "autocast", "twice"])
def test_attention_to_other_keys_and_values(device, options, mode):
    stock = nn.MultiheadAttention(16, 2, device=device, **options)
    fused = fw.convert(copy.deepcopy(stock))
    query = randn(5, 2, 16, device=device).requires_grad_()
    key, value = randn(2, 6, 2, stock.kdim, device=device)
    place = torch.device(device) if mode == "default device" else contextlib.nullcontext()
    with fw.report(fused) as report, place:
        for layer in (stock, fused):
            with torch.autocast(device, BF16, enabled=mode == "autocast"):
                loss = sum(result.square().sum() for result in layer(query, key, value))
            if mode == "twice":
                loss = torch.autograd.grad(loss, query, create_graph=True)[0].square().sum()
            loss.backward()
    for parameter, twin in zip(fused.parameters(), stock.parameters(), strict=True):
        assert relative_error(parameter.grad, twin.grad) < (2**-7 if mode == "autocast" else 1e-5)
    if mode == "twice":  # the input's gradient is made from the weights too
        assert "another operation uses it" in str(report)
    else:
        assert report.fused_share > 0.9


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.attention = nn.Embedding(9, 8, 0), nn.MultiheadAttention(8, 2)
        self.head = nn.Sequential(Product(8, 8), Functional(8, 8), Product(8, 3, bias=False))

    def forward(self, ids):
        rows = self.embedding(ids)
        return self.head(self.attention(rows, rows, rows, need_weights=False)[0])


def test_a_main_grad_set_by_hand_gets_every_layers_gradient_once():
    def move(parameter):
        if parameter.grad is not None:
            parameter.main_grad += parameter.grad
        parameter.grad = None

    stock, ids = Tagger(), torch.randint(9, (5, 2))
    fused = fw.convert(copy.deepcopy(stock))
    for parameter in fused.parameters():
        parameter.main_grad = torch.zeros_like(parameter)
        parameter.register_post_accumulate_grad_hook(move)
    torch.compiler.reset()
    for model in (stock, stock, fused, torch.compile(fused, fullgraph=True, backend="aot_eager")):
        model(ids).square().sum().backward()
    expected = [parameter.grad for parameter in stock.parameters()]
    torch.testing.assert_close([parameter.main_grad for parameter in fused.parameters()], expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["fx", "script", "export", "strict export"])
def test_converted_layers_are_exported_as_stock(how):
    stock, ids = Tagger(), torch.randint(9, (5, 2))
    fused = fw.convert(copy.deepcopy(stock))
    if "export" in how:
        exported = torch.export.export(fused, (ids,), strict="strict" in how).module()
        assert "fused_wgrad" not in exported.code
    elif how == "fx":
        exported = torch.fx.symbolic_trace(fused)
    elif hasattr(torch.jit, "script"):
        exported = torch.jit.script(fused)
    else:
        pytest.skip("this torch has no TorchScript")
    torch.testing.assert_close(exported(ids), stock(ids))
