"""The autograd Function in C++, which GPU layers use."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

import fused_wgrad as fw
from fused_wgrad._layers import _linear, _native

from helpers import BF16, FP16, FP32, assert_matches, product, randn

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("shape", [(50, 24, 40), (1000, 1024, 1032)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("has_grad", ["", "weight", "bias", "weight bias"])
@pytest.mark.parametrize(
    "dtypes", [(FP32, BF16), (FP32, FP16), (BF16, BF16), (FP32, FP32)], ids=str
)
def test_the_usual_backward_needs_no_python(monkeypatch, shape, transposed, has_grad, dtypes):
    monkeypatch.delattr(_native, "gradients_of_running_node")
    (tokens, out_features, in_features), (stored, computed) = shape, dtypes
    input = randn(2, tokens, in_features, dtype=computed, device="cuda").requires_grad_()
    grad_output = randn(tokens, 2, out_features, dtype=computed, device="cuda").transpose(0, 1)
    sums = product(input.detach(), grad_output)
    expected = {"weight": sums.T if transposed else sums, "bias": grad_output.double().sum((0, 1))}
    parameters = {}
    for name, gradient in expected.items():
        parameters[name] = nn.Parameter(randn(*gradient.shape, dtype=stored, device="cuda"))
        if name in has_grad:
            parameters[name].grad = torch.randn_like(parameters[name])
            expected[name] = gradient + parameters[name].grad

    weight, bias = parameters.values()
    with torch.autocast("cuda", computed, enabled=computed is not stored):
        output = _linear.affine(input, weight, bias, transposed, False, False)
        stock = F.linear(input, weight.T if transposed else weight, bias)
    assert "fused_wgrad::FusedLinear" in output.grad_fn.name()
    output.backward(grad_output)
    torch.testing.assert_close(output, stock)
    torch.testing.assert_close(input.grad, *torch.autograd.grad(stock, input, grad_output))
    for name, parameter in parameters.items():
        assert parameter.grad.dtype is stored
        assert_matches(parameter.grad, expected[name])


def test_only_a_steps_first_write_to_main_grad_is_decided_in_python(monkeypatch):
    layer, input = fw.Linear(8, 4, device="cuda"), torch.ones(5, 8, device="cuda")
    optimizer = fw.MixedPrecisionOptimizer(torch.optim.SGD(layer.bfloat16().parameters()))
    decide, decided = _native.gradients_of_running_node, []
    monkeypatch.setattr(
        _native, "gradients_of_running_node", lambda *given: decided.append(1) or decide(*given)
    )
    for step, lazy in enumerate([True, False, True], start=1):
        for _ in range(3):
            layer(input.bfloat16()).backward(torch.ones(5, 4, dtype=BF16, device="cuda"))
        assert len(decided) == step
        assert all(p.main_grad.eq(15).all() and p.grad is None for p in layer.parameters())
        optimizer.zero_grad(lazy=lazy)


def test_a_main_grad_attached_after_forward_gets_the_gradient():
    layer, input = fw.Linear(8, 4, device="cuda"), torch.ones(5, 8, device="cuda")
    output = layer(input)
    fw.attach_main_grads([layer.bias])
    output.sum().backward()
    assert layer.bias.grad is None
    assert layer.bias.main_grad.eq(5).all() and layer.weight.grad.eq(5).all()


def test_a_torch_function_mode_still_sees_the_product():
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return 2 * result if function is F.linear else result

    layer, input = fw.Linear(8, 4, device="cuda"), randn(5, 8, device="cuda")
    with Doubling():
        doubled = layer(input)
    torch.testing.assert_close(doubled, 2 * layer(input))
