"""torch.compile sees the kernels as operators."""

import copy

import pytest
import torch
from torch import nn

import fused_wgrad as fw

from helpers import assert_matches, assert_norm, exact_norm, operands, product, randn


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def test_operators_are_well_formed(device):
    input, grad_output, main_grad = operands(8, 16, 24, device)
    one, ops = torch.ones((), device=device), torch.ops.fused_wgrad
    calls = [
        (
            ops.wgrad_accumulate,
            (input, grad_output, main_grad, main_grad[:, 0].clone(), one, False, "auto", 0),
        ),
        (ops.norms, ([input, main_grad], 2.0, 1.0, one)),
        (
            ops.segment_norms,
            (main_grad.flatten(), torch.tensor([0, 5, 9], device=device), 0.5, None),
        ),
        (ops.clip_, ([main_grad], one, 0.5)),
    ]
    for operator, arguments in calls:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_kernels_compile_into_one_graph(device):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(input, grad_output, main_grad):
        fw.wgrad_accumulate(input, grad_output, main_grad)
        segments = fw.segment_l2_norm(main_grad.view(-1), [0, 5, main_grad.numel()])
        return fw.l2_norm([main_grad], inv_scale=0.5).total, segments.total

    input, grad_output, main_grad = operands(8, 16, 24, device)
    expected = main_grad + product(input, grad_output)
    half, whole = step(input, grad_output, main_grad)
    assert_matches(main_grad, expected)
    assert_norm(half, exact_norm([expected]) / 2)
    assert_norm(whole, exact_norm([expected]))


@pytest.mark.parametrize("attached", [False, True])
def test_a_compiled_model_has_stocks_gradients(device, attached):
    stock = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)).to(device)
    fused, input = fw.convert(copy.deepcopy(stock)), randn(5, 8, device=device)
    if attached:
        fw.attach_main_grads(fused.parameters())
    for model in (stock, torch.compile(fused, fullgraph=True, backend="aot_eager")) * 2:
        model(input).square().sum().backward()
    for ours, theirs in zip(fused.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(ours.main_grad if attached else ours.grad, theirs.grad)


def test_compiled_code_clears_and_clips_main_grad(device):
    layer = fw.Linear(8, 8, device=device)
    fw.attach_main_grads(layer.parameters())
    optimizer = fw.AdamW(layer.parameters())

    def after_backward(function):
        layer(randn(4, 8, device=device)).sum().backward()
        return torch.compile(lambda: function(), backend="eager")()

    after_backward(optimizer.zero_grad)
    assert not layer.weight.main_grad.any()
    after_backward(layer.zero_grad)
    assert torch.compile(fw.clip_grad_norm_, backend="eager")([layer.weight], 1.0) == 0
    after_backward(lambda: nn.utils.clip_grad_norm_(layer.weight, 0.5))
    assert layer.weight.main_grad.norm().item() == pytest.approx(0.5)
