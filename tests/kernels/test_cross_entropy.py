"""The loss of given logits, and their gradient, against fp64."""

import pytest
import torch
import torch.nn.functional as F

from fused_wgrad._kernels import _cross_entropy
from fused_wgrad._kernels._cross_entropy import Formula

from helpers import BF16, FP16, FP32, TOLERANCES, randn

FORMULAS = {
    "plain": Formula(),
    "smoothed": Formula(ignore_index=0, label_smoothing=0.2),
    "scaled": Formula(scale=-0.3),
    "capped": Formula(label_smoothing=0.1, scale=2.0, cap=5.0),
}


def exact(logits, target, grad_losses, formula):
    logits = logits.double().requires_grad_()
    values = logits * formula.scale
    if formula.cap:
        values = formula.cap * torch.tanh(values / formula.cap)
    losses = F.cross_entropy(
        values,
        target,
        reduction="none",
        ignore_index=formula.ignore_index,
        label_smoothing=formula.label_smoothing,
    )
    return losses.detach(), torch.autograd.grad(losses, logits, grad_losses.double())[0]


def run(values, target, grad_losses, formula, in_place=True):
    """In place, in padded rows, or from the values as they lie into a new tensor."""
    tokens, classes = values.shape
    logits, out = values, values.new_full(values.shape, torch.nan)
    if in_place:
        room = values.new_full((tokens, _cross_entropy.padded(classes)), torch.nan)
        logits = out = room[:, :classes].copy_(values)
    normalizers, losses = (torch.empty(tokens, *n, device=values.device) for n in ((2,), ()))
    _cross_entropy.write_losses(logits, target, normalizers, losses, formula)
    _cross_entropy.write_gradient(logits, target, normalizers, grad_losses, formula, out)
    return losses, out


def check(values, target, formula, in_place=True):
    grad_losses = randn(2 * len(values), device=values.device)[::2]
    losses, gradient = run(values, target, grad_losses, formula, in_place)
    expected_losses, expected = exact(values, target, grad_losses, formula)
    torch.testing.assert_close(losses.double(), expected_losses, rtol=1e-5, atol=1e-5)
    rtol = TOLERANCES[values.dtype, values.dtype][0] + 2e-5
    torch.testing.assert_close(gradient.double(), expected, rtol=rtol, atol=2e-6)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("formula", FORMULAS)
def test_each_formula(device, dtype, formula):
    target = torch.randint(20011, (9,), device=device)
    target[2] = FORMULAS[formula].ignore_index
    check(3 * randn(9, 20011, dtype=dtype, device=device), target, FORMULAS[formula])


@pytest.mark.sanitize
@pytest.mark.parametrize("classes", [1, 7, 64, 2049, 8192, 8193])
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_any_number_of_classes(device, classes, dtype):
    target = torch.tensor([0, classes - 1, -100, classes // 2], device=device)
    check(randn(4, classes, dtype=dtype, device=device), target, Formula(label_smoothing=0.1))


LAYOUTS = {
    "dense": lambda room, classes: room[: 17 * classes].view(17, classes),
    "offset": lambda room, classes: room[3 : 3 + 17 * classes].view(17, classes),
    "sliced": lambda room, classes: room.view(17, -1)[:, 1 : 1 + classes],
    "transposed": lambda room, classes: room[: 17 * classes].view(classes, 17).T,
    "expanded": lambda room, classes: room[:classes].expand(17, classes),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("classes", [1, 3, 9, 8192, 8207])
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_rows_at_any_address_are_left_as_they_are(device, layout, classes, dtype):
    room = randn(17 * (classes + 2), dtype=dtype, device=device)
    before, target = room.clone(), torch.randint(classes, (17,), device=device)
    target[:4], target[4:8], target[8] = 0, classes - 1, -100
    check(LAYOUTS[layout](room, classes), target, Formula(label_smoothing=0.1), in_place=False)
    assert torch.equal(room, before)


@pytest.mark.sanitize
@pytest.mark.parametrize("tokens", [1, 255, 5000])
def test_the_mean_counts_the_tokens_that_are_not_ignored(device, tokens):
    target = torch.arange(tokens, device=device) % 3
    losses = randn(tokens, device=device).abs() * (target != 1)
    mean, count = _cross_entropy.mean_loss(losses, target, 1)
    assert count.item() == (tokens + 2) // 3 + tokens // 3
    assert mean.item() == pytest.approx(losses.double().sum().item() / count.item(), rel=1e-6)


def test_scaled_logits_round_alike_in_forward_and_backward(device):
    values, target = 1e10 * randn(4, 300, device=device), torch.arange(4, device=device)
    check(values, target, Formula(scale=0.3))


def test_huge_and_masked_logits(device):
    values = randn(4, 5000, device=device)
    values[0] += 3e4
    values[1] -= 3e4
    values[2, :4990] = -torch.inf
    values[3] *= 1e3
    check(values, torch.full((4,), 4995, device=device), Formula())


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_overflow_shows_in_its_tokens_loss_and_gradient(device, bad):
    values, target = randn(2, 300, dtype=FP16, device=device), torch.arange(2, device=device)
    values[0, 200] = bad
    losses, gradient = run(values, target, torch.ones(2, device=device), Formula())
    assert losses.isnan().tolist() == gradient.isnan().any(1).tolist() == [True, False]


@pytest.mark.huge
def test_logits_past_32_bits():
    logits = torch.zeros(2**14 + 2, 2**17, dtype=BF16, device="cuda")
    logits[-1, -1] = 30
    target = torch.zeros(len(logits), dtype=torch.int64, device="cuda")
    normalizers, losses = (torch.empty(len(logits), *n, device="cuda") for n in ((2,), ()))
    _cross_entropy.write_losses(logits, target, normalizers, losses, Formula())
    grad_losses = torch.ones_like(losses)
    _cross_entropy.write_gradient(logits, target, normalizers, grad_losses, Formula(), logits)
    assert losses[-1].item() == pytest.approx(30)
    assert logits[-1, [0, -1]].tolist() == [-1, 1]
    assert (logits[:-1, 1] == 2**-17).all()
