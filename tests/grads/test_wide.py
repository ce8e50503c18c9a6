"""16-bit weights with fp32 `.grad`."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn

import fused_wgrad as fw

from helpers import BF16, FP16, FP32, FP64, assert_matches, product, randn


def wide_model(device="cpu", dtype=BF16):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8))
    model[2].weight = model[0].weight
    return fw.convert(model.to(device, dtype), grad_dtype=FP32)


def backward(model):
    weight = model[0].weight
    model(randn(4, 8, dtype=weight.dtype, device=weight.device)).square().sum().backward()
    return {p.grad.dtype for p in model.parameters()}


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assigned(model):
    model.load_state_dict({k: v.clone() for k, v in model.state_dict().items()}, assign=True)
    return model


def emptied(model):
    state, device = copy.deepcopy(model.state_dict()), model[0].weight.device
    model.to("meta").to_empty(device=device).load_state_dict(state)
    return model


def swapped(model):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        return model.half()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


CHANGES = [copy.deepcopy, pickled, assigned, emptied, swapped, lambda m: m.float().bfloat16()]


@pytest.mark.parametrize("first", CHANGES)
@pytest.mark.parametrize("second", CHANGES)
def test_fp32_gradients_outlast(first, second, device):
    model = wide_model(device)
    assert backward(model) == {FP32}
    model = second(first(model))
    assert {p.grad_dtype for p in model.parameters()} == {FP32} == backward(model)


def test_micro_batches_are_summed_unrounded(device):
    layer = fw.convert(nn.Linear(16, 16, device=device, dtype=BF16), grad_dtype=FP32)
    x, dy = randn(2, 3, 64, 16, dtype=BF16, device=device)
    for index in range(3):
        layer(x[index]).backward(dy[index])
    assert_matches(layer.weight.grad, product(x, dy))
    assert_matches(layer.bias.grad, dy.double().sum((0, 1)))


def test_a_cast_does_not_round_a_gradient():
    model = wide_model()
    backward(model)
    before = [p.grad.clone() for p in model.parameters()]
    assert model.to(FP16) is model
    assert all(p.grad.equal(g) for p, g in zip(model.parameters(), before, strict=True))


def test_the_order_of_converting_and_casting_is_free():
    assert backward(wide_model(dtype=FP32).bfloat16()) == {FP32}
    assert backward(wide_model().double()) == {FP64}


def test_unconvert_gives_gradients_the_weights_dtype_again():
    model = wide_model()
    parameters = list(model.parameters())
    backward(model)
    fw.unconvert(model)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert backward(model) == backward(assigned(copy.deepcopy(model))) == {BF16}
    model.zero_grad()
    assert backward(model.float()) == {FP32}


def test_a_lazy_layer_gets_fp32_gradients():
    layer = fw.convert(nn.LazyLinear(4, dtype=BF16), grad_dtype=FP32)
    layer(randn(2, 3, dtype=BF16)).sum().backward()
    assert type(layer) is fw.Linear and layer.weight.grad.dtype is FP32


def test_unconvert_forgets_fp32_gradients_in_a_model_cast_since():
    assert backward(fw.unconvert(wide_model().float()).bfloat16()) == {BF16}


def test_a_deleted_model_is_freed_at_once():
    gc.disable()
    try:
        weight = weakref.ref(wide_model()[0].weight)
        assert weight() is None
    finally:
        gc.enable()


def test_another_grad_dtype_is_refused_before_anything_is_converted():
    layer = nn.Linear(2, 2)
    with pytest.raises(ValueError, match=r"grad_dtype is torch\.float16"):
        fw.convert(layer, grad_dtype=FP16)
    assert type(layer) is nn.Linear
