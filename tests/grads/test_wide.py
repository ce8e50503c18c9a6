"""16-bit weights with fp32 `.grad`."""

import copy
import gc
import io
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import fused_wgrad as fw

from helpers import BF16, FP16, FP32, FP64, assert_matches, assert_norm, exact_norm, product, randn


def stock_model(device="cpu", dtype=BF16):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8))
    model[2].weight = model[0].weight
    return model.to(device, dtype)


def wide_model(device="cpu", dtype=BF16):
    return fw.convert(stock_model(device, dtype), grad_dtype=FP32)


def by_optimizer(device="cpu", dtype=BF16):
    model = fw.convert(stock_model(device, dtype))
    fw.AdamW(model.parameters())
    return model


def by_optimizer_first(device="cpu", dtype=BF16):
    model = stock_model(device, dtype)
    fw.AdamW(model.parameters())
    return fw.convert(model)


def by_optimizer_of_a_copy(device="cpu", dtype=BF16):
    model = pickled(copy.deepcopy(by_optimizer(device, dtype)))
    fw.AdamW(model.parameters())
    return model


EVERY_REQUEST = pytest.mark.parametrize(
    "make", [wide_model, by_optimizer, by_optimizer_first, by_optimizer_of_a_copy]
)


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


def loaded_by_swapping(model):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.load_state_dict(copy.deepcopy(model.state_dict()))
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    return model


IN_PLACE = [assigned, emptied, swapped, loaded_by_swapping, lambda m: m.double().bfloat16()]
CHANGES = [copy.deepcopy, pickled, *IN_PLACE]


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


@EVERY_REQUEST
@pytest.mark.parametrize("change", IN_PLACE)
def test_any_request_outlasts_a_change_in_place(make, change):
    assert backward(change(make())) == {FP32}
    assert backward(change(make(dtype=FP32)).bfloat16()) == {FP32}


@pytest.mark.parametrize("change", CHANGES)
def test_without_a_request_gradients_have_stocks_dtype(change):
    model = change(fw.convert(stock_model()))
    assert backward(model) == {model[0].weight.dtype}
    assert backward(model.float().bfloat16()) == {BF16}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_does_not_inherit_an_optimizers_request(duplicate):
    assert backward(duplicate(by_optimizer()).half()) == {FP16}


def test_an_optimizer_asks_only_for_its_own_parameters():
    layer = fw.convert(nn.Linear(2, 2))
    fw.AdamW([layer.weight])
    layer.bfloat16()(randn(3, 2, dtype=BF16)).sum().backward()
    assert (layer.weight.grad.dtype, layer.bias.grad.dtype) == (FP32, BF16)


def test_an_unconverted_model_may_be_cast_after_its_optimizer_was_made():
    model = stock_model(dtype=FP32)
    fw.AdamW(model.parameters())
    assert backward(model.bfloat16()) == {FP32}


def test_a_grad_dtype_chosen_for_an_fp32_parameter_stays():
    layer = nn.Linear(2, 2)
    layer.weight.grad_dtype = FP64
    assert fw.convert(layer, grad_dtype=FP32).cpu().weight.grad_dtype is FP64


@EVERY_REQUEST
@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("change", [nn.Module.half, nn.Module.cpu, swapped])
def test_a_cast_keeps_the_very_gradients(make, dtype, change):
    model = make(dtype=dtype)
    backward(model)
    before = [(p.grad, p.grad.data_ptr(), p.grad.clone()) for p in model.parameters()]
    assert change(model) is model
    for parameter, (grad, address, values) in zip(model.parameters(), before, strict=True):
        assert parameter.grad is grad and grad.data_ptr() == address and grad.equal(values)


@EVERY_REQUEST
def test_the_order_of_asking_and_casting_is_free(make):
    assert backward(make(dtype=FP32).bfloat16()) == {FP32}
    assert backward(make().double()) == {FP64}


@EVERY_REQUEST
def test_unconvert_gives_gradients_the_weights_dtype_again(make):
    model = make()
    parameters = list(model.parameters())
    backward(model)
    loss = model(randn(4, 8, dtype=BF16)).sum()
    fw.unconvert(model)
    loss.backward()
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert backward(model) == backward(assigned(copy.deepcopy(model))) == {BF16}
    assert backward(model.float()) == {FP32}
    assert backward(fw.convert(model).half()) == {FP16}


@EVERY_REQUEST
def test_an_unconverted_model_is_pickled_without_our_classes(make):
    file = io.BytesIO()
    torch.save(fw.unconvert(make()), file)
    with torch.serialization.safe_globals([nn.Sequential, nn.Linear, nn.LayerNorm]):
        assert backward(torch.load(io.BytesIO(file.getvalue()))) == {BF16}


@EVERY_REQUEST
@pytest.mark.parametrize("duplicate", [copy.copy, lambda m: m._replicate_for_data_parallel()])
def test_a_shallow_copy_with_its_own_parameters_is_a_module_of_its_own(make, duplicate):
    layer = make()[0]
    weight, twin = layer.weight, duplicate(layer)
    twin._parameters = {"bias": None}
    twin.weight = nn.Parameter(torch.ones(8, 8, dtype=BF16))
    twin.half()
    assert layer.weight is weight and weight.dtype is BF16
    del layer
    assert pickled(twin.float())(torch.ones(8)).eq(8).all()


CAPTURES = {
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
}
if hasattr(torch.jit, "trace"):  # torch 2.16 has no TorchScript
    CAPTURES.update(script=lambda model, x: torch.jit.script(model), trace=torch.jit.trace)


@pytest.mark.parametrize("make", [lambda: fw.convert(stock_model()), wide_model, by_optimizer])
@pytest.mark.parametrize("capture", CAPTURES)
def test_a_model_can_still_be_captured(make, capture):
    x = randn(4, 8, dtype=BF16)
    assert CAPTURES[capture](make(), x)(x).equal(stock_model()(x))


@pytest.mark.parametrize("capture", CAPTURES)
def test_a_model_may_hold_a_captured_module(capture):
    norm = CAPTURES[capture](nn.LayerNorm(8, dtype=BF16), randn(4, 8, dtype=BF16))
    model = fw.convert(nn.Sequential(nn.Linear(8, 8, dtype=BF16), norm), grad_dtype=FP32)
    assert backward(model) == {FP32}
    assert capture != "fx" or pickled(model)[1].weight.eq(1).all()


def test_a_cast_leaves_gradients_in_the_flat_buffer(device):
    model = fw.convert(stock_model(device))
    flat = fw.attach_main_grads(model.parameters())
    backward(model)
    before = flat.clone()
    model.to(device).half()
    assert flat.equal(before) and all(p.grad is p.main_grad for p in model.parameters())
    assert backward(fw.unconvert(model).bfloat16()) == {FP32}
    assert_norm(flat.norm(), exact_norm(p.grad for p in model.parameters()))


def test_a_lazy_layer_gets_fp32_gradients():
    layer = fw.convert(nn.LazyLinear(4, dtype=BF16), grad_dtype=FP32)
    layer(randn(2, 3, dtype=BF16)).sum().backward()
    assert type(layer) is fw.Linear and layer.weight.grad.dtype is FP32


def test_unconvert_forgets_fp32_gradients_in_a_model_cast_since():
    assert backward(fw.unconvert(wide_model().float()).bfloat16()) == {BF16}


@pytest.mark.parametrize("make", [lambda: fw.convert(stock_model()), wide_model, by_optimizer])
def test_a_deleted_model_is_freed_at_once(make):
    model = make()
    gc.collect()
    gc.disable()
    try:
        weight = weakref.ref(model[0].weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_another_grad_dtype_is_refused_before_anything_is_converted():
    layer = nn.Linear(2, 2)
    with pytest.raises(ValueError, match=r"grad_dtype is torch\.float16"):
        fw.convert(layer, grad_dtype=FP16)
    assert type(layer) is nn.Linear


@pytest.mark.parametrize("whole", [True, False], ids=["model", "layers"])
def test_compiling_in_the_middle_of_a_step_breaks_no_graph(whole, device):
    model, eager = by_optimizer(device), wide_model(device)
    for module in [model] if whole else model:
        # Dynamo starts no graph in torch's own modules, so each is called through a function.
        module.forward = torch.compile(
            lambda x, forward=module.forward: forward(x), backend="aot_eager", fullgraph=True
        )
    for rows in (4, 3, 5):
        if rows != 3:
            torch.compiler.reset()
        x = randn(rows, 8, dtype=BF16, device=device)
        for each in (model, eager):
            each(x).float().square().sum().backward()
    for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
        assert_matches(ours.grad, theirs.grad.double())


def test_compiled_code_reads_and_writes_the_real_gradients():
    torch.compiler.reset()
    model = wide_model()

    @torch.compile(backend="aot_eager", fullgraph=True)
    def halve():
        grads = [p.grad for p in model.parameters() if p.grad is not None]
        for grad in grads:
            grad.mul_(0.5)
        return model[0].weight.sum(), [grad.dtype for grad in grads]

    assert halve()[1] == []
    for _ in range(2):
        backward(model)
        expected = [p.grad / 2 for p in model.parameters()]
        assert halve()[1] == [FP32] * len(expected)
        torch.testing.assert_close([p.grad for p in model.parameters()], expected, rtol=0, atol=0)


def test_dynamo_treats_other_peoples_parameters_as_before():
    torch.compiler.reset()
    wide_model()
    weight = nn.Parameter(torch.ones(2, dtype=BF16))
    weight.grad_dtype = FP32
    weight.grad = torch.ones(2)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="dtype mismatch"):
        torch.compile(lambda: weight * 2, backend="eager", fullgraph=True)()


def test_another_tracer_never_finds_the_gradient_missing():
    layer = fw.convert(nn.Linear(2, 2, dtype=BF16), grad_dtype=FP32)
    layer(torch.ones(2, dtype=BF16)).sum().backward()
    with pytest.raises(RuntimeError, match="grad_dtype"):
        make_fx(lambda weight: weight.grad, tracing_mode="fake")(layer.weight)


COMPILES_LATER = """
import sys, torch, fused_wgrad as fw
layer = fw.convert(torch.nn.LayerNorm(2).bfloat16(), grad_dtype=torch.float32)
layer(torch.ones(2).bfloat16()).sum().backward()
assert "torch._dynamo" not in sys.modules
torch.compile(layer, backend="aot_eager", fullgraph=True)(torch.ones(2).bfloat16()).sum().backward()
assert layer.bias.grad.tolist() == [2, 2]
"""


def test_dynamo_is_not_imported_and_may_be_imported_later():
    subprocess.run([sys.executable, "-c", COMPILES_LATER], check=True)
