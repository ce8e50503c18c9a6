"""Whole training loops follow stock's."""

import copy

import pytest
import torch
from torch import nn

import fused_wgrad as fw

from helpers import BF16, FP32, exact_norm, randn, relative_error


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


def gradient_of(parameter):
    return getattr(parameter, "main_grad", parameter.grad)


def assert_has_gradients_of_all(model, batches):
    """Against fp64 at the same weights. Adam and clipping would hide a lost one from the loss."""
    exact = network(batches[0][0].device).double()
    exact.load_state_dict(model.state_dict())
    sum(loss_of(exact, batch) for batch in batches).backward()
    for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
        assert relative_error(gradient_of(ours), theirs.grad) < 0.03


def train(model, optimizer, batches, clip, backward_for=slice(None)):
    losses = []
    for step in range(60):
        for batch in batches[backward_for]:
            with torch.autocast(batch[0].device.type, BF16, enabled=model[0].weight.dtype is FP32):
                loss = loss_of(model, batch)
            loss.backward()
        if step < 4:
            assert_has_gradients_of_all(model, batches)
        clip(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-2)


def with_main_grads(model):
    fw.attach_main_grads(model.parameters())
    return fw.MasterWeights(adamw(model))


RECIPES = {  # the weights' dtype, the optimizer, and how near the losses stay to stock's
    "autocast": (FP32, adamw, 100),
    "AdamW": (BF16, lambda model: fw.AdamW(model.parameters(), 1e-2), 50),
    "main_grad": (BF16, with_main_grads, 50),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_training_follows_stock(device, recipe):
    (dtype, optimizer_for, share), batches = RECIPES[recipe], microbatches(device)
    stock = network(device)
    model = fw.convert(copy.deepcopy(stock).to(dtype))
    losses = train(model, optimizer_for(model), batches, fw.clip_grad_norm_)
    expected = train(stock, adamw(stock), batches, nn.utils.clip_grad_norm_)
    assert losses[-1] < losses[0] / 10
    assert losses == pytest.approx(expected, abs=expected[0] / share)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kept", [slice(1, None), slice(None, None, 2), slice(2)], ids=str)
def test_that_test_notices_a_dropped_micro_batch(recipe, kept):
    dtype, optimizer_for, _ = RECIPES[recipe]
    model = fw.convert(network("cpu").to(dtype))
    with pytest.raises(AssertionError):
        train(model, optimizer_for(model), microbatches("cpu"), fw.clip_grad_norm_, kept)


def test_16_bit_weights_train_with_a_tracked_norm(device):
    stock, batches = network(device), microbatches(device)
    model = fw.convert(copy.deepcopy(stock).bfloat16())
    optimizer = with_main_grads(model)
    losses = []
    for step in range(60):
        for batch in batches[:-1]:
            loss_of(model, batch).backward()
        with fw.track_norm(model.parameters(), reread=False) as norm:
            loss = loss_of(model, batches[-1])
            loss.backward()
        if step < 4:
            assert_has_gradients_of_all(model, batches)
        norm.clip_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    expected = train(stock, adamw(stock), batches, nn.utils.clip_grad_norm_)
    assert losses[-1] < losses[0] / 10
    assert losses == pytest.approx(expected, abs=expected[0] / 50)


def test_steps_too_small_for_bf16_add_up(device):
    weight = nn.Parameter(torch.ones(4, dtype=BF16, device=device))
    optimizer = fw.MasterWeights(torch.optim.SGD([weight], lr=2**-11))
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
    optimizer = fw.MasterWeights(inner(model.parameters(), lr=0.1), max_norm=0.5)
    loss_of(model, microbatches(device)[0]).backward()
    for parameter, original in zip(twin.parameters(), model.parameters(), strict=True):
        parameter.grad = original.grad.clone()
    norm = exact_norm(parameter.grad for parameter in twin.parameters())
    nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
    inner(twin.parameters(), lr=0.1).step()
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(norm, rel=1e-6)
    torch.testing.assert_close(model.state_dict(), twin.to(dtype).state_dict())
