"""After `attach_main_grads`, torch sees every gradient, and the flat buffer holds no other."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fused_wgrad as fw

from helpers import FP16, assert_norm, exact_norm, randn


def twins(device):
    """Two converted models, the second with main_grads, and their buffer."""
    layers = nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.LayerNorm(8)
    plain = fw.convert(nn.Sequential(*layers).to(device))
    attached = copy.deepcopy(plain)
    return plain, attached, fw.attach_main_grads(attached.parameters())


def test_torchs_clipping_scaler_and_optimizer_give_the_same_bits(device):
    *models, _ = twins(device)
    inputs, results = randn(4, 2, 5, 8, device=device), []
    for model in models:
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(device)
        for factor, micro_batches in zip((1e9, 1e-3, 1e-3, 1e-3), inputs, strict=True):
            for input in micro_batches:
                with torch.autocast(device, FP16):
                    loss = model(input).float()[:, 0].sum() * factor
                scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        results.append((model.state_dict(), norm, scaler.get_scale()))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert results[1][1] > 1e-3 and results[1][2] == 2**15


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("used", [slice(0, 1), slice(1, 2), slice(2, 4)], ids=str)
def test_a_pass_leaves_nothing_from_before_zero_grad(device, used, reentrant):
    plain, attached, flat = twins(device)
    input = randn(5, 8, device=device).requires_grad_()
    for model in (plain, attached):
        model(input)[:, 0].sum().backward()
        model.zero_grad()
        checkpoint(model[used], input, use_reentrant=reentrant)[:, 0].sum().backward()
    for ours, theirs in zip(attached.parameters(), plain.parameters(), strict=True):
        assert ours.grad is (None if theirs.grad is None else ours.main_grad)
        expected = torch.zeros_like(theirs) if theirs.grad is None else theirs.grad
        assert torch.equal(ours.main_grad, expected)
    assert_norm(fw.l2_norm([flat]).total, exact_norm(p.grad for p in plain[used].parameters()))


def test_our_zero_grad_zeroes_the_buffer_at_once(device):
    _, model, flat = twins(device)
    model(randn(5, 8, device=device))[:, 0].sum().backward()
    fw.AdamW(model.parameters()).zero_grad()
    assert not flat.any()


def test_the_buffer_may_be_zeroed_by_hand(device):
    plain, attached, flat = twins(device)
    first, second = randn(2, 5, 8, device=device)
    attached(first)[:, 0].sum().backward()
    flat.zero_()
    for model in (plain, attached):
        model(second)[:, 0].sum().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (attached, plain)))


def test_a_main_grad_written_by_the_users_own_code_is_stepped_and_an_unused_one_is_not(device):
    written, unused = parameters = [nn.Parameter(torch.ones(3, device=device)) for _ in range(2)]
    fw.attach_main_grads(parameters)
    optimizer = fw.MasterWeights(torch.optim.SGD(parameters, lr=1, weight_decay=0.5))
    written.main_grad.add_(2)
    optimizer.step()
    assert written.eq(-1.5).all() and unused.eq(1).all()


def test_an_assigned_grad_replaces_the_gradient(device):
    layer = fw.Linear(4, 4, bias=False, device=device)
    flat, input = fw.attach_main_grads(layer.parameters()), torch.ones(1, 4, device=device)
    layer(input).sum().backward()
    layer.weight.grad = torch.full_like(layer.weight, 10)
    layer(input).sum().backward()
    assert layer.weight.grad is layer.weight.main_grad and flat.sum() == 16 * 11


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("passes", [0, 1])
def test_a_pickled_copy_starts_with_no_gradient(device, converted, passes):
    layer, input = nn.Linear(8, 8, device=device), torch.ones(4, 8, device=device)
    fw.attach_main_grads(layer.parameters())
    (fw.convert(layer) if converted else layer)(input).sum().backward()
    torch.save(layer, file := io.BytesIO())
    layer = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for _ in range(passes):
        layer(input).sum().backward()
    for clip in (fw.clip_grad_norm_, nn.utils.clip_grad_norm_):
        assert_norm(clip(layer.parameters(), torch.inf), passes * 4 * 72**0.5)
