"""Hugging Face's experts on grouped_linear."""

import copy

import pytest
import torch
from small_models import batch, small_model, train_both
from torch import nn

import fused_wgrad as fw

from helpers import BF16, FP32, no_host_sync, on_both_gpu_backends, randn, relative_error

transformers = pytest.importorskip("transformers")


@pytest.fixture
def device(experts_device):
    return experts_device


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_experts(device, reentrant):
    stock = small_model("gpt_oss", device, output_router_logits=False)
    fused = fw.convert(copy.deepcopy(stock), fuse_loss=True)
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    train_both(stock, fused, batch(device))


def experts_and_routing(name, device):
    experts = small_model(name, device).model.layers[0].mlp.experts
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=0.2)
    shares, choices = randn(200, 4, device=device).softmax(1).topk(2)
    return experts, randn(200, 32, device=device), choices, shares


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("mode", ["bf16", "autocast"])
def test_16_bit_experts_and_another_ranks_tokens(device, name, mode):
    experts, tokens, choices, shares = experts_and_routing(name, device)
    exact = copy.deepcopy(experts).double()
    exact.config._experts_implementation = "eager"
    elsewhere = torch.rand_like(shares) < 0.3
    shares = shares.masked_fill(elsewhere, 0)
    expected = exact(tokens.double(), choices, shares.double())
    expected.square().sum().backward()

    dtype = BF16 if mode == "bf16" else FP32
    fw.convert(experts.to(dtype), grad_dtype=FP32)
    with torch.autocast(device, BF16, enabled=mode == "autocast"):
        output = experts(tokens.to(dtype), choices.masked_fill(elsewhere, 4), shares.to(dtype))
    output.float().square().sum().backward()
    assert output.dtype is dtype
    assert 1e-4 < relative_error(output.detach(), expected.detach()) < 2e-2  # not in fp32
    for parameter, twin in zip(experts.parameters(), exact.parameters(), strict=True):
        assert parameter.grad.dtype is FP32
        assert relative_error(parameter.grad, twin.grad) < 3e-2


def test_experts_without_a_gate(device):
    from transformers.integrations.moe import use_experts_implementation

    @use_experts_implementation(has_gate=False)
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 4, nn.ReLU()
            self.up_proj = nn.Parameter(randn(4, 16, 32, device=device))
            self.down_proj = nn.Parameter(randn(4, 32, 16, device=device))

    other, *arguments = experts_and_routing("mixtral", device)
    other.config._experts_implementation = "batched_mm"
    stock = Experts(other.config)
    fused = fw.convert(copy.deepcopy(stock))
    for experts in (stock, fused):
        experts(*arguments).square().sum().backward()
    assert relative_error(fused.up_proj.grad, stock.up_proj.grad) < 1e-5


@on_both_gpu_backends
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_experts_need_no_host_sync(device, name):
    experts, tokens, choices, shares = experts_and_routing(name, "cuda")
    fw.convert(experts)
    with no_host_sync():
        with torch.autocast("cuda", BF16):
            output = experts(tokens.requires_grad_(), choices, shares)
        output.sum().backward()
    assert experts.down_proj.grad.any()


def test_a_shared_config_is_left_alone_and_still_selects(capsys):
    fused = small_model("mixtral")
    other, selected = type(fused)(fused.config), fused.config._experts_implementation
    fw.convert(fused)
    assert other.model.layers[0].mlp.experts.config._experts_implementation == selected
    experts = fused.model.layers[0].mlp.experts
    assert experts.config._experts_implementation == "fused_wgrad"
    fused.set_experts_implementation("eager")
    assert experts.config._experts_implementation == "eager"
    fused.config._experts_implementation = "deepgemm"
    fw.convert(experts, verbose=True)
    assert "its experts_implementation is 'deepgemm'" in capsys.readouterr().out
