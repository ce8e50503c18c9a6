"""A converted model among autograd's other features, and through a model's life."""

import copy
import io
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fused_wgrad as fw
from fused_wgrad._build import _extension

from helpers import (
    BF16,
    FP16,
    FP32,
    assert_matches,
    assert_norm,
    exact_norm,
    product,
    randn,
    relative_error,
)


def twins(device, **options):
    stock = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 8)).to(device)
    return stock, fw.convert(copy.deepcopy(stock), **options)


def gradients(model):
    return [getattr(parameter, "main_grad", parameter.grad) for parameter in model.parameters()]


def plainly(model, input):
    model(input).square().sum().backward()


def checkpointed(model, input):
    checkpoint(model, model(input), use_reentrant=False).square().sum().backward()


def checkpointed_reentrantly(model, input):
    checkpoint(model, model(input), use_reentrant=True).square().sum().backward()


def checkpointed_gradient_penalty(model, input):
    output = checkpoint(model, input, use_reentrant=False)
    (slope,) = torch.autograd.grad(output.square().sum(), input, create_graph=True)
    (slope.square().sum() + output.sum()).backward()


def offloaded(model, input):
    with torch.autograd.graph.save_on_cpu():
        output = model(input)
    output.square().sum().backward()


def retained(model, input):
    output = model(input)
    output.sum().backward(retain_graph=True)
    output.square().sum().backward()


def interleaved(model, input):
    for output in [model(input), model(2 * input)]:
        output.square().sum().backward()


def with_module_hook(model, input):
    with model[2].register_full_backward_pre_hook(lambda _, grads: (grads[0] * 3,)):
        plainly(model, input)


def zeroed_either_way(model, input):
    for set_to_none in (True, False):
        plainly(model, input)
        model.zero_grad(set_to_none)
    plainly(model, input)


def assert_like_stock(stock, fused, use, attached, device):
    if attached:
        fw.attach_main_grads(fused.parameters())
    input, results = randn(2, 3, 8, device=device), []
    for model in (stock, fused):
        leaf = input.clone().requires_grad_()
        use(model, leaf)
        with fw.track_norm(model.parameters(), reread=False) as norm:
            use(model, leaf)
        results.append((gradients(model), leaf.grad))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)
    assert_norm(norm.total, exact_norm(gradients(stock)), rtol=1e-5)


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize(
    "use",
    [
        checkpointed,
        checkpointed_reentrantly,
        checkpointed_gradient_penalty,
        offloaded,
        retained,
        interleaved,
        with_module_hook,
        zeroed_either_way,
    ],
)
def test_gradients_and_norm_match_stock(device, use, attached):
    assert_like_stock(*twins(device), use, attached, device)


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize("convert_first", [False, True])
@pytest.mark.parametrize("change", ["tie", "weight_norm", "prune"])
def test_tied_and_computed_weights(device, change, convert_first, attached):
    stock, converted = twins(device)
    fused = converted if convert_first else copy.deepcopy(stock)
    for model in (stock, fused):
        if change == "tie":
            model[2].weight = model[0].weight
        elif change == "weight_norm":
            parametrizations.weight_norm(model[0])
        else:
            prune.l1_unstructured(model[0], "weight", 0.5)
    assert_like_stock(stock, fw.convert(fused), plainly, attached, device)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


def test_checkpointing_does_not_recompute_the_last_gemm():
    counts = []
    for model in twins("cpu"):
        loss = checkpoint(model, randn(5, 8), use_reentrant=False).sum()
        with Calls() as calls:
            loss.backward()
        counts.append(calls.names.count("addmm"))
    assert counts == [1, 1]


def test_backward_frees_what_was_saved_first():
    layer, input = fw.Linear(8, 8), randn(5, 8)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        loss = layer(input).sum()
    saved = weakref.ref(input)
    del input
    loss.backward()
    assert saved() is None


@pytest.mark.parametrize("kind", ["linear", "fp8", "embedding", "experts"])
def test_a_second_backward_raises_stocks_error(device, kind):
    inputs = [torch.ones(4, 1536, dtype=torch.bfloat16, device=device)]
    if kind == "embedding":
        layer, inputs = nn.Embedding(8, 8), [torch.arange(4, device=device)]
    elif kind == "experts":
        layer, inputs = fw.GroupedLinear(2, 1536, 8), [*inputs, torch.tensor([1, 4], device=device)]
    else:
        layer = nn.Linear(1536, 1536)
    loss = fw.convert(layer.to(device, torch.bfloat16), fp8=kind == "fp8")(*inputs).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        loss.backward()


def test_a_post_accumulate_hook_sees_the_whole_gradient_once(device):
    input, results = randn(5, 8, device=device), []
    for model in twins(device):
        results.append([])
        model[0].weight.register_post_accumulate_grad_hook(
            lambda parameter: results[-1].append(parameter.grad.clone())
        )
        model(model(input)).sum().backward()
    torch.testing.assert_close(*results)


def test_grad_scaler_skips_and_steps_as_with_stock(device):
    input, results = randn(5, 8, device=device), []
    for model in twins(device):
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(device)
        for factor in (1e6, 1, 1):
            with torch.autocast(device, FP16):
                loss = model(input).float().square().mean() * factor
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        results.append((model.state_dict(), scaler.get_scale()))
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)
    assert results[1][1] == 2**15


@pytest.mark.gpu
@pytest.mark.parametrize("attached", [False, True])
def test_a_captured_step_with_fp32_weights_trains_like_eager(attached):
    eager, model = twins("cuda")
    fw.convert(eager)
    if attached:
        fw.attach_main_grads(model.parameters())
    input = randn(5, 8, device="cuda")

    def step(model):
        model.zero_grad()
        with torch.autocast("cuda", BF16, cache_enabled=False):
            losses = [model(half).float().square().mean() for half in (input[:2], input[2:])]
        for loss in losses:
            loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    for _ in range(3):
        step(eager)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(model)
    with torch.cuda.graph(graph, stream=stream):
        step(model)
    for _ in range(2):
        graph.replay()
    torch.testing.assert_close(model.state_dict(), eager.state_dict())


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_has_gradients_of_its_own(device, duplicate):
    stock, original = twins(device)
    flat = fw.attach_main_grads(original.parameters())
    assert_like_stock(stock, duplicate(original), zeroed_either_way, False, device)
    assert not flat.any()


def test_construction_on_meta_and_state_dicts_both_ways(device):
    stock, _ = twins(device)
    with torch.device("meta"):
        _, fused = twins("meta")
    assert fused(torch.empty(5, 8, device="meta")).shape == (5, 8)
    fused.to_empty(device=device).load_state_dict(stock.state_dict())
    stock.load_state_dict(fused.state_dict())
    assert_like_stock(stock, fused, plainly, True, device)


def test_casting_after_attaching_keeps_main_grad(device):
    stock, fused = twins(device)
    fw.attach_main_grads(fused.parameters())
    input = randn(5, 8, dtype=BF16, device=device)
    for model in (stock, fused):
        plainly(model.bfloat16(), input)
    for ours, theirs in zip(gradients(fused), gradients(stock), strict=True):
        assert ours.dtype is FP32
        assert relative_error(ours, theirs) < 2**-8


@pytest.mark.gpu
@pytest.mark.parametrize("converted", [False, True])
def test_moving_after_attaching_raises(converted):
    model = twins("cpu")[converted]
    fw.attach_main_grads(model.parameters())
    with pytest.raises((ValueError, RuntimeError), match="main_grad is on cpu"):
        plainly(model.cuda(), randn(5, 8, device="cuda"))


def test_verbose_says_what_was_left_and_why(capsys):
    class Doubled(nn.Linear):
        def forward(self, input):
            return 2 * super().forward(input)

    layers = nn.Linear(2, 2), Doubled(2, 2), parametrizations.weight_norm(nn.Linear(2, 2))
    fw.convert(nn.Sequential(*layers, nn.MultiheadAttention(2, 1)), verbose=True)
    assert capsys.readouterr().out.splitlines() == [
        "0: converted",
        "1: converted",
        "2: not converted: it is parametrized, so autograd must see its gradients",
        "3: converted",
        "3.out_proj: converted",
    ]


def test_a_gradient_without_memory_stays_off_the_kernels(device, monkeypatch):
    if device == "cpu":  # on a GPU, the kernel itself would fault
        monkeypatch.setattr(_extension, "takes", lambda tensor: True)
        monkeypatch.setattr(_extension, "load", lambda: pytest.fail("a kernel got a null pointer"))
    layer, experts = fw.Linear(8, 8, device=device), fw.GroupedLinear(2, 8, 8, device=device)
    input = randn(4, 8, device=device)
    for output in (layer(input), experts(input, torch.tensor([1, 4]))):
        output.sgn().sum().backward()
    assert not any(gradient.any() for gradient in gradients(layer) + gradients(experts))


@pytest.mark.parametrize("device_threads", [True, False])
def test_backward_from_several_threads_loses_nothing(device, device_threads):
    with torch.device(device):
        layer, experts = fw.Linear(256, 256), fw.GroupedLinear(1, 256, 256)
        input, grad_output = torch.ones(2, 64, 256)

    def run(_):
        with torch.autograd.set_multithreading_enabled(device_threads):
            (layer(input) + experts(input, torch.tensor([64]))).backward(grad_output)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(400)))
    for gradient in gradients(layer) + gradients(experts):
        assert gradient.eq(400 * 64).all()


def test_threads_that_also_use_the_weight_in_an_ordinary_op():
    layer, input = fw.Linear(256, 256, bias=False), torch.ones(64, 256)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: (layer(input).sum() + layer.weight.sum()).backward(), range(600)))
    assert layer.weight.grad.eq(600 * 65).all()


@pytest.mark.parametrize("attached", [False, True])
def test_threads_that_race_for_the_first_write(device, attached):
    """Each would find no gradient yet, and overwrite the others'."""
    layer, input = fw.Linear(64, 64, device=device), torch.ones(64, 64, device=device)
    if attached:
        fw.attach_main_grads(layer.parameters())
    together = threading.Barrier(4)

    def run(_):
        with torch.autograd.set_multithreading_enabled(False):
            output = layer(input)
            together.wait()
            output.backward(input)

    with ThreadPoolExecutor(4) as pool:
        for _ in range(50):
            layer.zero_grad()
            list(pool.map(run, range(4)))
            assert all(gradient.eq(4 * 64).all() for gradient in gradients(layer))


@pytest.mark.filterwarnings("ignore:Anomaly", "ignore:Error detected")
def test_anomaly_mode_sees_a_nan_weight_gradient(device):
    layer = fw.Linear(4, 4, bias=False, device=device)
    with torch.autograd.set_detect_anomaly(True), pytest.raises(RuntimeError, match="nan"):
        layer(torch.full((2, 4), torch.inf, device=device)).backward(torch.zeros(2, 4).to(device))


def test_the_flop_counter_counts_the_weight_gradient(device):
    counts = []
    for model in twins(device):
        early = model(randn(4, 8, device=device)).sum()
        with FlopCounterMode(display=False) as counter:
            (early + model(randn(4, 8, device=device)).sum()).backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


@pytest.mark.parametrize("attached", [False, True])
def test_a_hooked_gradient_is_not_rounded_on_its_way_to_fp32(device, attached):
    layer = fw.convert(nn.Linear(16, 16).to(device, BF16), grad_dtype=None if attached else FP32)
    if attached:
        fw.attach_main_grads(layer.parameters())
    for parameter in layer.parameters():
        parameter.register_hook(lambda gradient: None)
    input, grad_output = randn(2, 64, 16, dtype=BF16, device=device)
    layer(input).backward(grad_output)
    assert_matches(gradients(layer)[0], product(input, grad_output))
    assert_matches(gradients(layer)[1], grad_output.double().sum(0))
    (asked,) = torch.autograd.grad(layer(input), layer.weight, grad_output)
    assert asked.dtype is FP32


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("how", ["fx", "script", "export", "strict export"])
def test_a_converted_model_can_be_exported(how):
    model = fw.convert(nn.Sequential(nn.Linear(4, 4), nn.ReLU()).bfloat16(), grad_dtype=FP32)
    input = randn(2, 4, dtype=BF16)
    if how == "script" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    if "export" in how:
        exported = torch.export.export(model, (input,), strict="strict" in how).module()
        assert "fused_wgrad" not in exported.code
    else:
        exported = (torch.fx.symbolic_trace if how == "fx" else torch.jit.script)(model)
    torch.testing.assert_close(exported(input), model(input))
