"""The autograd Function in C++."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fused_wgrad as fw
from fused_wgrad._build import _autograd
from fused_wgrad._layers import _callbacks, _linear

from helpers import BF16, FP16, FP32, assert_matches, product, randn


@pytest.mark.parametrize("shape", [(50, 24, 40), (1000, 1024, 1032)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("has_grad", ["", "weight", "bias", "weight bias"])
@pytest.mark.parametrize(
    "dtypes", [(FP32, BF16), (FP32, FP16), (BF16, BF16), (FP32, FP32)], ids=str
)
def test_the_plain_backward_needs_no_python(
    device, monkeypatch, shape, transposed, has_grad, dtypes
):
    monkeypatch.delattr(_callbacks, "linear_gradients")
    if device == "cpu":
        shape = [size // 4 for size in shape]
    (tokens, out_features, in_features), (stored, computed) = shape, dtypes
    input = randn(2, tokens, in_features, dtype=computed, device=device).requires_grad_()
    grad_output = randn(tokens, 2, out_features, dtype=computed, device=device).transpose(0, 1)
    sums = product(input.detach(), grad_output)
    expected = {"weight": sums.T if transposed else sums, "bias": grad_output.double().sum((0, 1))}
    parameters = {}
    for name, gradient in expected.items():
        parameters[name] = nn.Parameter(randn(*gradient.shape, dtype=stored, device=device))
        if name in has_grad:
            parameters[name].grad = torch.randn_like(parameters[name])
            expected[name] = gradient + parameters[name].grad

    weight, bias = parameters.values()
    with torch.autocast(device, computed, enabled=computed is not stored):
        output = _linear.affine(input, weight, bias, transposed, True)
        stock = F.linear(input, weight.T if transposed else weight, bias)
    assert "fused_wgrad::FusedLinear" in output.grad_fn.name()
    output.backward(grad_output)
    torch.testing.assert_close(output, stock)
    torch.testing.assert_close(input.grad, *torch.autograd.grad(stock, input, grad_output))
    for name, parameter in parameters.items():
        assert parameter.grad.dtype is stored
        assert_matches(parameter.grad, expected[name])


def test_a_main_grad_attached_after_forward_gets_the_gradient(device):
    layer, input = fw.Linear(8, 4, device=device), torch.ones(5, 8, device=device)
    output = layer(input)
    fw.attach_main_grads([layer.bias])
    output.sum().backward()
    assert layer.bias.grad is layer.bias.main_grad
    assert layer.bias.main_grad.eq(5).all() and layer.weight.grad.eq(5).all()


def is_taken_in_cpp(input, weight, bias=None):
    return _autograd.load().try_linear(input, weight, bias, False) is not None


def fusable_call(device):
    return [nn.Parameter(randn(*shape, device=device)) for shape in ((3, 8), (4, 8), (4,))]


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("position", "change"),
    [
        *((position, lambda tensor: tensor.as_subclass(Subclass)) for position in range(3)),
        *((position, lambda tensor: tensor.detach().to_sparse()) for position in range(3)),
        (0, lambda input: torch.nested.as_nested_tensor([input])),
        (1, torch.detach),
        (1, lambda weight: 2 * weight),
        (1, lambda weight: nn.Parameter(weight[:, 0])),
        (1, lambda weight: nn.Parameter(weight[:, :0])),
        (1, lambda weight: nn.Parameter(weight.cfloat())),
        (2, lambda bias: bias[:1]),
        (2, lambda bias: bias[None]),
    ],
)
def test_cpp_takes_no_tensor_that_python_would_refuse(device, position, change):
    call = fusable_call(device)
    assert is_taken_in_cpp(*call)
    call[position] = change(call[position])
    assert not is_taken_in_cpp(*call)


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        forward_ad.dual_level,
        lambda: torch.device("cpu"),
        lambda: FlopCounterMode(display=False),
    ],
)
def test_cpp_takes_no_call_in_a_mode(device, context):
    call = fusable_call(device)
    with context():
        assert not is_taken_in_cpp(*call)
    assert is_taken_in_cpp(*call)


@pytest.mark.parametrize("transform", ["grad", "vmap", "functionalize", "trace"])
def test_cpp_takes_no_call_in_a_transform(device, transform):
    """Not even on tensors that the transform has not wrapped."""
    call, taken, input = fusable_call(device), [], randn(2, device=device)

    def look(input):
        taken.append(is_taken_in_cpp(*call))
        return input.sum()

    if transform == "trace":
        torch.jit.trace(look, input, check_trace=False)
    else:
        getattr(torch.func, transform)(look)(input)
    assert taken == [False]


def test_a_torch_function_mode_still_sees_the_product(device):
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return 2 * result if function is F.linear else result

    layer, input = fw.Linear(8, 4, device=device), randn(5, 8, device=device)
    with Doubling():
        doubled = layer(input)
    torch.testing.assert_close(doubled, 2 * layer(input))


@pytest.mark.parametrize("backend", [None, "auto", ""])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_fp32_gradients_need_no_python_under_checkpointing(device, monkeypatch, reentrant, backend):
    monkeypatch.delattr(_callbacks, "linear_gradients")
    monkeypatch.delattr(_linear, "_apply_fused")
    if backend is not None:
        monkeypatch.setenv("FUSED_WGRAD_BACKEND", backend)
    layer = fw.convert(nn.Linear(24, 40, device=device, dtype=BF16), grad_dtype=FP32)
    inputs, grad_outputs = (randn(3, 2, 32, n, dtype=BF16, device=device) for n in (24, 40))
    for input, grad_output in zip(inputs.clone(), grad_outputs, strict=True):
        input = input.detach().requires_grad_()
        if reentrant is None:
            output = layer(input)
        else:
            output = checkpoint(layer, input, use_reentrant=reentrant)
        assert output.equal(F.linear(input, layer.weight, layer.bias))
        (output if reentrant else output.mul_(1)).backward(grad_output)
        torch.testing.assert_close(input.grad, grad_output @ layer.weight)
    assert layer.weight.grad.dtype is layer.bias.grad.dtype is FP32
    assert_matches(layer.weight.grad, product(inputs, grad_outputs))
    assert_matches(layer.bias.grad, grad_outputs.double().sum((0, 1, 2)))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("first", ["python", "c++"])
def test_either_function_can_recompute_for_the_other(device, monkeypatch, transposed, first):
    """A mode may be on for only one of the two passes."""
    weight, input = (randn(8, 8, device=device).requires_grad_() for _ in range(2))
    grad_output, loaded = randn(8, 8, device=device), _autograd.load()
    monkeypatch.setattr(_autograd, "load", lambda: None)
    monkeypatch.setattr(_autograd, "module", loaded if first == "c++" else None)
    arguments = input, weight, None, transposed, True
    output = checkpoint(_linear.affine, *arguments, use_reentrant=False)
    monkeypatch.setattr(_autograd, "module", None if first == "c++" else loaded)
    output.backward(grad_output)
    stock = input @ (weight if transposed else weight.T)
    expected = torch.autograd.grad(stock, (input, weight), grad_output)
    torch.testing.assert_close((input.grad, weight.grad), expected, rtol=1e-4, atol=1e-4)


def test_checkpointing_does_not_recompute_the_last_product(device):
    layer, input = fw.Linear(8, 8, device=device), randn(4, 8, device=device).requires_grad_()
    loss = checkpoint(lambda x: layer(layer(x)), input, use_reentrant=False).sum()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss.backward()
    assert [event.name for event in profile.events()].count("aten::linear") == 1
