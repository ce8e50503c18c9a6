"""MixedPrecisionOptimizer, against torch's optimizers on fp32 parameters."""

import copy
import io
import math
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW

import fused_wgrad as fw
from fused_wgrad._optim import _loss_scale

from helpers import BF16, FP16, FP32, no_host_sync, randn

FIXTURE = Path(__file__).parents[1] / "data" / "optimizer_v1.pt"


def network(device, dtype=BF16):
    layers = nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 8)
    return fw.convert(nn.Sequential(*layers).to(device, dtype))


def wrap(model, inner=AdamW, **options):
    return fw.MixedPrecisionOptimizer(inner(model.parameters(), lr=0.01), **options)


def loss_of(model, input):
    return model(input.to(model[0].weight.dtype)).float().square().mean()


def train(model, optimizer, inputs, clear=None):
    for input in inputs:
        for half in input.chunk(2):
            optimizer.scale(loss_of(model, half)).backward()
        optimizer.step()
        (clear or optimizer.zero_grad)()


def masters(optimizer):
    return [master for group in optimizer.param_groups for master in group["params"]]


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def ones(device, dtype=BF16):
    return nn.Parameter(torch.ones(4, dtype=dtype, device=device))


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize(
    "inner",
    [AdamW, partial(AdamW, fused=True), partial(SGD, momentum=0.9), torch.optim.RMSprop],
    ids=["adamw", "fused", "sgd", "rmsprop"],
)
def test_groups_and_schedulers_follow_torch(device, dtype, inner):
    model = network(device, dtype)
    twin = copy.deepcopy(model).float()
    ours = fw.MixedPrecisionOptimizer(inner(model[0].parameters(), lr=0.01))
    theirs = inner(twin[0].parameters(), lr=0.01)
    schedulers = []
    for optimizer, layers in ((ours, model), (theirs, twin)):
        optimizer.add_param_group({"params": layers[1:].parameters(), "lr": 0.03})
        schedulers.append(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    for input in randn(3, 6, 8, device=device):
        loss_of(model, input).backward()
        for parameter, original in zip(twin.parameters(), model.parameters(), strict=True):
            parameter.grad = original.main_grad.clone()
        for stepped in (ours, theirs, *schedulers):
            stepped.step()
        ours.zero_grad()
    assert_same(masters(ours), masters(theirs))
    assert_same(model.state_dict(), twin.to(dtype).state_dict())


def test_lbfgs_reevaluates_its_closure(device):
    stock = nn.Linear(8, 1, device=device)
    fused, input = fw.convert(copy.deepcopy(stock)), randn(32, 8, device=device)
    lbfgs = partial(torch.optim.LBFGS, max_iter=4)

    def closure(model):
        model.zero_grad()
        loss = (model(input) - input[:, :1]).square().mean()
        loss.backward()
        return loss

    lbfgs(stock.parameters()).step(partial(closure, stock))
    fw.MixedPrecisionOptimizer(lbfgs(fused.parameters())).step(partial(closure, fused))
    torch.testing.assert_close(fused.state_dict(), stock.state_dict())


@pytest.mark.parametrize("how", ["model", "inner", "lazy"])
def test_every_way_of_zeroing_trains_alike(device, how):
    model, inputs = network(device), randn(3, 6, 8, device=device)
    twin, inner = copy.deepcopy(model), AdamW(model.parameters(), lr=0.01)
    optimizer, plain = fw.MixedPrecisionOptimizer(inner), wrap(twin)
    clear = {
        "model": model.zero_grad,
        "inner": inner.zero_grad,
        "lazy": partial(optimizer.zero_grad, lazy=True),
    }[how]
    (loss_of(model, inputs[0]) * math.nan).backward()  # a batch that is thrown away
    clear()
    train(model, optimizer, inputs, clear)
    train(twin, plain, inputs)
    torch.testing.assert_close(masters(optimizer), masters(plain))


@pytest.mark.parametrize("lazy", [False, True])
def test_a_parameter_with_no_gradient_is_not_stepped(device, lazy):
    used, idle = ones(device), ones(device)
    optimizer = fw.MixedPrecisionOptimizer(AdamW([used, idle], lr=0.1), max_norm=math.inf)
    (used + idle).sum().backward()
    optimizer.step()
    optimizer.zero_grad(lazy=lazy)
    before = idle.clone()
    (used * 0).sum().backward()  # a gradient of zero is still a gradient
    optimizer.step()
    assert torch.equal(idle, before)
    assert (used < before).all()
    assert optimizer.grad_norm == 0


def test_a_gradient_written_by_hand_is_stepped(device):
    weight = ones(device)
    optimizer = fw.MixedPrecisionOptimizer(SGD([weight], lr=0.5))
    weight.main_grad.data[0] = 1
    optimizer.step()
    assert weight.tolist() == [0.5, 1, 1, 1]


def test_a_parameter_unfrozen_later_gets_a_master(device):
    weight = ones(device).requires_grad_(False)
    optimizer = fw.MixedPrecisionOptimizer(SGD([weight], lr=2**-11))
    assert optimizer.state_dict()["master_weights"] == {}
    weight.requires_grad_()
    for _ in range(64):
        weight.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (weight == 1 - 2**-5).all()


def test_an_attached_buffer_is_kept(device):
    model = network(device)
    flat, optimizer = fw.attach_main_grads(model.parameters()), wrap(model)
    loss_of(model, randn(6, 8, device=device)).backward()
    assert flat.any()
    optimizer.zero_grad()
    assert not flat.any()


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("how", ["load_state_dict", "data.copy_", "data ="])
def test_weights_loaded_later_are_not_overwritten(device, dtype, steps_before, how):
    layer = fw.Linear(4, 1, bias=False, device=device, dtype=dtype)
    optimizer = fw.MixedPrecisionOptimizer(SGD(layer.parameters(), lr=0.5))
    new = torch.full_like(layer.weight, 8)
    for step in range(steps_before + 1):
        if step == steps_before and how == "load_state_dict":
            layer.load_state_dict({"weight": new})
        elif step == steps_before and how == "data.copy_":
            layer.weight.data.copy_(new)
        elif step == steps_before:
            layer.weight.data = new
        layer(torch.ones_like(new)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (layer.weight == 7.5).all()


def test_an_edit_of_a_master_lasts_while_nobody_writes_the_weight(device):
    weight = ones(device)
    optimizer = fw.MixedPrecisionOptimizer(SGD([weight], lr=0.5))
    for _ in range(2):
        weight.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        masters(optimizer)[0].data.add_(4)
    assert (weight == 4).all()
    assert optimizer.state_dict()["master_weights"][0] is masters(optimizer)[0]


def test_max_norm_applies_to_unscaled_gradients(device):
    weight = ones(device, FP16)
    optimizer = fw.MixedPrecisionOptimizer(SGD([weight], lr=1), max_norm=1, loss_scale=128)
    optimizer.scale(3 * weight.sum()).backward()
    assert (weight.main_grad == 3 * 128).all()
    optimizer.step()
    assert optimizer.grad_norm == 6
    assert (weight == 0.5).all()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("loss_scale", [2.0**16, "dynamic"])
def test_an_overflowed_step_is_skipped(device, fused, loss_scale, monkeypatch):
    monkeypatch.setattr(_loss_scale, "_STEPS_TO_GROW", 2)
    weight, twin = ones(device, FP16), ones(device, FP32)
    inner = partial(AdamW, lr=0.1, fused=fused)
    optimizer = fw.MixedPrecisionOptimizer(inner([weight]), loss_scale=loss_scale)
    plain, scales = inner([twin]), []
    for slope in (4, 0.25, 0.125):  # the first is too steep for fp16 at this scale
        optimizer.scale(slope * weight.float().sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert optimizer.grad_norm.isfinite() == (slope < 1)
        scales.append(math.log2(optimizer.loss_scale))
        if slope < 1:
            twin.grad = torch.full_like(twin, slope)
            plain.step()
    assert_same(masters(optimizer), [twin.detach()])
    assert scales == ([15, 15, 16] if loss_scale == "dynamic" else [16] * 3)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("model_first", [False, True])
def test_resuming_is_bit_for_bit(device, dtype, model_first, monkeypatch):
    monkeypatch.setattr(_loss_scale, "_STEPS_TO_GROW", 3)
    model, inputs, file = network(device, dtype), randn(9, 6, 8, device=device), io.BytesIO()
    optimizer = wrap(model, max_norm=0.5, loss_scale="dynamic")
    train(model, optimizer, inputs[:5])
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    train(model, optimizer, inputs[5:])

    file.seek(0)
    resumed = network(device, dtype)
    second = wrap(resumed, max_norm=0.5, loss_scale="dynamic")
    pairs = list(zip((resumed, second), torch.load(file, "cpu", weights_only=True), strict=True))
    for target, state in pairs if model_first else reversed(pairs):
        target.load_state_dict(state)
    train(resumed, second, inputs[5:])
    assert_same(resumed.state_dict(), model.state_dict())
    assert_same(masters(second), masters(optimizer))
    assert second.loss_scale == optimizer.loss_scale


def test_format_version_1_still_loads():
    """The file holds one step of SGD (lr 2**-10, momentum 0.5) from ones, on a gradient of ones."""
    weight, wide = ones("cpu"), ones("cpu", FP32)
    optimizer = fw.MixedPrecisionOptimizer(SGD([weight, wide]), loss_scale="dynamic")
    optimizer.load_state_dict(torch.load(FIXTURE, weights_only=True))
    assert optimizer.loss_scale == 2**15
    optimizer.scale(weight.sum()).backward()
    optimizer.step()
    assert (masters(optimizer)[0] == 1 - 2.5 * 2**-10).all()
    assert optimizer.state_dict()["loss_scale"] == {"scale": 2**15, "good_steps": 2}


def test_a_state_dict_that_does_not_fit_raises():
    optimizer = wrap(network("cpu"))
    state = optimizer.state_dict()
    with pytest.raises(ValueError, match="format_version 2"):
        optimizer.load_state_dict({**state, "format_version": 2})
    with pytest.raises(ValueError, match="format_version None"):
        optimizer.load_state_dict(AdamW(network("cpu").parameters()).state_dict())
    with pytest.raises(ValueError, match=r"master_weights\[0\] has shape"):
        optimizer.load_state_dict({**state, "master_weights": {0: torch.zeros(8)}})
    with pytest.raises(ValueError, match="groups of sizes"):
        wrap(network("cpu")[0]).load_state_dict(state)


def test_misuse_raises():
    model = network("cpu", FP32)
    inner = SGD(model.parameters())
    for loss_scale in (0, math.inf, "auto", True):
        with pytest.raises(ValueError, match="loss_scale is"):
            fw.MixedPrecisionOptimizer(inner, loss_scale=loss_scale)
    optimizer = fw.MixedPrecisionOptimizer(inner)
    with pytest.raises(RuntimeError, match="is wrapped"):
        inner.step()
    with pytest.raises(ValueError, match="already in"):
        fw.MixedPrecisionOptimizer(inner)
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": [model[0].weight]})
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(optimizer)
    with pytest.raises(RuntimeError, match="would not be clipped"):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    with pytest.raises(RuntimeError, match="would not be clipped"):
        nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, torch.tensor(2.0))
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(model, randn(6, 8))).backward()
    with pytest.raises(AssertionError, match="No inf checks"):
        scaler.step(optimizer)
    model.bfloat16()
    with pytest.raises(RuntimeError, match="Cast and move the model first"):
        optimizer.step()


@pytest.mark.gpu
@pytest.mark.parametrize("loss_scale", [None, "dynamic"])
def test_a_step_does_not_wait_for_the_gpu(loss_scale):
    model, inputs = network("cuda"), randn(3, 6, 8, device="cuda")
    optimizer = wrap(model, partial(AdamW, fused=True), max_norm=1.0, loss_scale=loss_scale)
    train(model, optimizer, inputs[:1])
    with no_host_sync():
        train(model, optimizer, inputs[1:], partial(optimizer.zero_grad, lazy=True))
    assert 0 < optimizer.grad_norm < math.inf


@pytest.mark.gpu
@pytest.mark.parametrize("captured", ["whole step", "backward"])
def test_cuda_graphs_train_like_eager(captured):
    model, inputs = network("cuda"), randn(5, 6, 8, device="cuda")
    twin, static = copy.deepcopy(model), inputs[0].clone()
    inner = partial(AdamW, fused=True, capturable=True)
    optimizer, plain = (wrap(m, inner, max_norm=0.5, loss_scale=8) for m in (model, twin))
    train(twin, plain, inputs)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        train(model, optimizer, [static])
    with torch.cuda.graph(graph, stream=stream):
        if captured == "whole step":
            train(model, optimizer, [static])
        else:
            for half in static.chunk(2):
                optimizer.scale(loss_of(model, half)).backward()
    for input in inputs[1:]:
        static.copy_(input)
        graph.replay()
        if captured == "backward":
            optimizer.step()
            optimizer.zero_grad(lazy=True)  # must zero all the same
    torch.testing.assert_close(masters(optimizer), masters(plain))
