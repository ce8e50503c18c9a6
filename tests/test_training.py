"""The README's two loops train."""

import copy

import pytest
import torch
from torch import nn

import fused_wgrad as fw

from helpers import BF16, FP32, exact_norm, randn


def network(device):
    return nn.Sequential(nn.Linear(16, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 8)).to(
        device
    )


def microbatches(device):
    inputs, mapping = randn(3, 32, 16, device=device), randn(16, 8, device=device)
    return [(input, input @ mapping) for input in inputs]


def loss_of(model, batch):
    input, target = batch
    return (model(input.to(model[0].weight.dtype)).float() - target).square().mean()


def train_stock_loop(model, batches, clip):
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
    for _ in range(60):
        for batch in batches:
            with torch.autocast(batch[0].device.type, BF16):
                loss = loss_of(model, batch)
            loss.backward()
        clip(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def test_fp32_weights_need_only_convert(device):
    stock, batches = network(device), microbatches(device)
    losses = train_stock_loop(fw.convert(copy.deepcopy(stock)), batches, fw.clip_grad_norm_)
    expected = train_stock_loop(stock, batches, nn.utils.clip_grad_norm_)
    assert losses[-1] < losses[0] / 10
    assert losses == pytest.approx(expected, abs=expected[0] / 100)


def test_16_bit_weights_train_through_master_weights(device):
    stock, batches = network(device), microbatches(device)
    model = fw.convert(copy.deepcopy(stock).bfloat16())
    optimizer = fw.MixedPrecisionOptimizer(torch.optim.AdamW(model.parameters(), 1e-2))
    losses = []
    for _ in range(60):
        for batch in batches[:-1]:
            loss_of(model, batch).backward()
        with fw.track_norm(model.parameters()) as norm:
            loss = loss_of(model, batches[-1])
            loss.backward()
        norm.clip_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    expected = train_stock_loop(stock, batches, nn.utils.clip_grad_norm_)
    assert losses[-1] < losses[0] / 10
    assert losses == pytest.approx(expected, abs=expected[0] / 50)


def test_steps_too_small_for_bf16_add_up(device):
    weight = nn.Parameter(torch.ones(4, dtype=BF16, device=device))
    optimizer = fw.MixedPrecisionOptimizer(torch.optim.SGD([weight], lr=2**-11))
    for _ in range(64):
        weight.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (weight == 1 - 2**-5).all()


@pytest.mark.parametrize("inner", [torch.optim.SGD, torch.optim.AdamW, torch.optim.Adagrad])
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_max_norm_clips_before_the_inner_step(device, inner, dtype):
    model = fw.convert(network(device).to(dtype))
    twin = copy.deepcopy(model).float()
    optimizer = fw.MixedPrecisionOptimizer(inner(model.parameters(), lr=0.1), max_norm=0.5)
    loss_of(model, microbatches(device)[0]).backward()
    for parameter, original in zip(twin.parameters(), model.parameters(), strict=True):
        parameter.grad = original.main_grad.clone()
    norm = exact_norm(parameter.grad for parameter in twin.parameters())
    nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
    inner(twin.parameters(), lr=0.1).step()
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(norm, rel=1e-6)
    torch.testing.assert_close(model.state_dict(), twin.to(dtype).state_dict())
