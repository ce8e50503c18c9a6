"""Our Function under models of Megatron's two wrappers, which need no Megatron to run."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

import fused_wgrad as fw
from fused_wgrad._build import _autograd

from helpers import product, randn


class LikeDDP:
    """Keeps a main_grad, and a mark that is cleared only between steps."""

    def __init__(self, parameter):
        self.parameter = parameter
        self.total = parameter.main_grad = torch.zeros_like(parameter)
        self.seen = []
        parameter.grad_added_to_main_grad = False
        self.accumulator = get_gradient_edge(parameter).node
        self.accumulator.register_hook(self.after_accumulation)

    def after_accumulation(self, *_):
        parameter = self.parameter
        self.seen.append((parameter.grad.data_ptr(), bool(parameter.grad.any())))
        if getattr(parameter, "zero_out_wgrad", False) or not parameter.grad_added_to_main_grad:
            self.total += parameter.grad
        parameter.grad = None


class LikeFSDP:
    """Hands out a buffer on demand. If gradients are sharded, it is garbage for each microbatch."""

    def __init__(self, parameter, sharded=True):
        self.total = torch.zeros_like(parameter)
        self.bucket = torch.full_like(parameter, torch.nan) if sharded else self.total
        parameter.__fsdp_param__ = parameter.overwrite_main_grad = True
        parameter.grad_added_to_main_grad = False
        parameter.get_main_grad = lambda: self.bucket
        parameter._gbuf = SimpleNamespace(is_data_distributed=sharded)
        parameter.register_post_accumulate_grad_hook(self.after_accumulation)

    def after_accumulation(self, parameter):
        if not parameter.grad_added_to_main_grad:
            self.total += parameter.grad
        elif self.bucket is not self.total:
            self.total += self.bucket
            self.bucket.fill_(torch.nan)
        parameter.grad, parameter.grad_added_to_main_grad = None, False


WRAPPERS = {"ddp": LikeDDP, "fsdp": LikeFSDP, "fsdp_unsharded": lambda p: LikeFSDP(p, False)}


def tied(layer, x):
    return layer(nn.functional.embedding(x.argmax(1), layer.weight))


def recomputed(layer, x):
    return checkpoint(layer, x @ layer.weight, use_reentrant=True)


def gathered_between_uses(layer, x):
    hidden = x @ layer.weight
    if hasattr(layer.weight, "__fsdp_param__"):
        hidden.register_hook(lambda _: setattr(layer.weight, "grad_added_to_main_grad", False))
    return layer(hidden)


USES = {
    "once": lambda layer, x: layer(x),
    "twice": lambda layer, x: layer(layer(x).tanh()),
    "tied": tied,
    "recomputed": recomputed,
    "gathered_between_uses": gathered_between_uses,
}


@pytest.mark.parametrize("how", ["compiled", "without the extension"])
@pytest.mark.parametrize("use", ["once", "twice", "tied"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_every_way_of_running_keeps_the_protocol(device, monkeypatch, wrapper, use, how):
    stock = nn.Linear(8, 8, device=device)
    fused, run = fw.convert(copy.deepcopy(stock)), USES[use]
    wrapped = [WRAPPERS[wrapper](parameter) for parameter in fused.parameters()]
    if how == "compiled":
        torch.compiler.reset()
        run = torch.compile(run, backend="aot_eager", fullgraph=True)
    else:
        monkeypatch.setattr(_autograd, "module", None)
        monkeypatch.setattr(_autograd, "load", lambda: None)
    for x in randn(2, 5, 8, device=device):
        USES[use](stock, x).square().sum().backward()
        run(fused, x).square().sum().backward()
    for ours, theirs in zip(wrapped, stock.parameters(), strict=True):
        torch.testing.assert_close(ours.total, theirs.grad, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("zero_out_wgrad", [False, True])
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_wrapper_gets_the_whole_gradient(device, wrapper, use, zero_out_wgrad):
    stock = nn.Linear(8, 8, device=device)
    fused = fw.convert(copy.deepcopy(stock))
    fused.weight.zero_out_wgrad = zero_out_wgrad
    wrapped = [WRAPPERS[wrapper](parameter) for parameter in fused.parameters()]
    for x in randn(3, 5, 8, device=device):
        for layer in (stock, fused):
            USES[use](layer, x).square().sum().backward()
    for ours, theirs in zip(wrapped, stock.parameters(), strict=True):
        torch.testing.assert_close(ours.total, theirs.grad, rtol=1e-4, atol=1e-5)


def test_an_ordinary_gradient_after_a_fused_one_is_kept():
    layer, x = fw.Linear(8, 4, bias=False), randn(5, 8)
    wrapped = LikeDDP(layer.weight)
    layer(x).sum().backward()
    layer.weight.register_hook(lambda gradient: 2 * gradient)
    layer(x).sum().backward()
    torch.testing.assert_close(wrapped.total, 3 * x.sum(0).expand(4, 8))


class TheirProduct(torch.autograd.Function):
    """Adds a gradient of ones, as Megatron's layer would add its own."""

    @staticmethod
    def forward(ctx, weight, fuses):
        ctx.weight, ctx.gradient_accumulation_fusion = weight, fuses
        return weight.sum()

    @staticmethod
    def backward(ctx, _):
        weight = ctx.weight
        if not ctx.gradient_accumulation_fusion:
            return torch.ones_like(weight), None
        weight.main_grad += 1
        weight.grad_added_to_main_grad = True
        return torch.full_like(weight, 0 if weight.zero_out_wgrad else torch.nan), None


def test_a_weight_shared_with_their_fused_layer_never_gets_uninitialised_memory():
    def total(fuses, zero_out_wgrad):
        layer = fw.Linear(2, 2, bias=False)
        layer.weight.zero_out_wgrad, wrapped = zero_out_wgrad, LikeDDP(layer.weight)
        (layer(torch.ones(2)).sum() + TheirProduct.apply(layer.weight, fuses)).backward()
        return wrapped.total

    assert total(True, True).eq(2).all() and total(False, False).eq(2).all()
    with pytest.raises(RuntimeError, match="Set zero_out_wgrad"):
        total(True, False)


def test_layers_of_a_shape_share_one_buffer_of_zeros(device):
    model = nn.Sequential(*(fw.Linear(24, 24, bias=False, device=device) for _ in range(4)))
    wrapped = [LikeDDP(parameter) for parameter in model.parameters()]
    decoys = []
    for x in randn(3, 5, 24, device=device):
        model(x).sum().backward()
        decoys.append(torch.empty(24, 24, device=device))  # would take a freed buffer's address
    seen = [entry for wrapper in wrapped for entry in wrapper.seen]
    assert seen == [(seen[0][0], False)] * 12
    assert all(parameter.grad_added_to_main_grad is True for parameter in model.parameters())


def test_zeros_that_are_held_or_were_written_are_not_handed_out():
    first, second = layers = [fw.Linear(6, 7, bias=False) for _ in range(2)]
    for layer in layers:
        layer.weight.main_grad = torch.zeros(7, 6)
        layer.weight.grad_added_to_main_grad = False
        layer(randn(2, 6)).sum().backward()
    first.weight.grad.add_(1)
    assert not second.weight.grad.any()
    first.weight.grad = None
    first(randn(2, 6)).sum().backward()
    assert not first.weight.grad.any()


def test_overwrite_main_grad_replaces_once_in_each_pass(device):
    layer = fw.Linear(8, 4, bias=False, device=device)
    layer.weight.main_grad = torch.full_like(layer.weight, torch.nan)
    layer.weight.overwrite_main_grad = True
    for x in randn(2, 2, 5, 8, device=device):
        (layer(x[0]) + layer(x[1])).sum().backward()
        expected = product(x, x.new_ones(2, 5, 4)).float()
        torch.testing.assert_close(layer.weight.main_grad, expected)
        assert layer.weight.grad is None
