"""The one-pass update and its reference, against torch's AdamW in fp32."""

import copy
import math

import pytest
import torch
from torch import nn

import fused_wgrad as fw
from fused_wgrad._kernels import _masters
from fused_wgrad._optim import _adamw_state

from helpers import (
    BF16,
    FP16,
    FP32,
    FP64,
    LAYOUTS,
    assert_guards_intact,
    assert_norm,
    exact_norm,
    kernels_launched,
    laid_out,
    no_host_sync,
    randn,
)
from optimizers import MEMORYLESS, assert_same, both, full, masters, network, over, train

DTYPES = (BF16, FP16, FP32)


def follow_torch(parameters, build, steps, gradient_like=None, lr=0.01, max_norm=None, **options):
    """Steps both on the same gradients, some of which are missing, and compares the masters."""
    twins = [nn.Parameter(p.detach().float().contiguous().clone()) for p in parameters]
    ours = build(parameters, lr=lr, max_norm=max_norm, **options)
    scale = options.pop("loss_scale", 1)
    theirs = torch.optim.AdamW(twins, lr=float(lr), **options)
    for step in range(steps):
        for index, (parameter, twin) in enumerate(zip(parameters, twins, strict=True)):
            twin.grad = parameter.grad = None
            if (step + index) % 5 != 4:
                twin.grad = torch.randn_like(twin) * 3 ** (step % 3 - 2)
                scaled = ours.scale(twin.grad).to(parameter.grad_dtype, copy=True)
                parameter.grad = scaled if gradient_like is None else gradient_like(scaled)
        ours.step()
        if max_norm is not None:
            assert_norm(ours.grad_norm, exact_norm(t.grad for t in twins if t.grad is not None))
            nn.utils.clip_grad_norm_(twins, max_norm)
        theirs.step()
    assert scale == (ours.loss_scale or 1)
    for parameter, twin in zip(parameters, twins, strict=True):
        master = ours.master(parameter)
        torch.testing.assert_close(master.float(), twin.detach(), rtol=1e-5, atol=2e-6)
        assert_same(master.to(parameter.dtype), parameter.detach())
        assert ours.state[parameter]["step"].item() == theirs.state[twin]["step"].item()
    return ours


@over("AdamW", "MasterWeights-fused")
@pytest.mark.parametrize("options", [{}, {"max_norm": 20.0, "loss_scale": 1024}], ids=str)
def test_masters_follow_torch_for_200_steps(device, build, options):
    parameters = [nn.Parameter(randn(33, 131, dtype=dtype, device=device)) for dtype in DTYPES]
    follow_torch(parameters, build, 200, **options)


@pytest.mark.sanitize
@both
def test_every_size_and_dtype_in_one_step(device, build):
    shapes = [(), (0,), (1,), (3,), (1023,), (4096,), (4097,), (3, 5, 7), (70_001,)]
    parameters = [nn.Parameter(randn(*s, dtype=d, device=device)) for s in shapes for d in DTYPES]
    follow_torch(parameters, build, 3, max_norm=1.0)


@both
def test_more_tensors_than_one_launch_holds(device, build):
    count = 1500 if device == "cuda" else 30
    follow_torch([full(1.0, device, DTYPES[i % 3]) for i in range(count)], build, 2)


@pytest.mark.sanitize
@both
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("gradient_layout", ["transposed", "offset", "every_other"])
def test_any_layout(device, build, layout, gradient_layout):
    views = [laid_out(randn(67, 65, dtype=dtype, device=device), layout) for dtype in DTYPES]
    parameters = list(map(nn.Parameter, views))
    follow_torch(parameters, build, 3, lambda g: laid_out(g, gradient_layout), loss_scale=4)
    for view in views:
        assert_guards_intact(view)


@pytest.mark.parametrize("betas", [(0.0, 0.0), (0.3, 0.5), (0.99, 0.9999)], ids=str)
def test_other_settings(device, betas):
    parameters = [nn.Parameter(randn(99, dtype=d, device=device)) for d in (*DTYPES, FP64)]
    follow_torch(parameters, fw.AdamW, 10, betas=betas, eps=1e-3, weight_decay=0.5)


@pytest.mark.parametrize("eps", [0.0, 1e-30, 1e-8])
def test_gradients_of_every_magnitude(device, eps):
    """Without memory, a step moves a weight by g / (sqrt(g * g) + eps)."""
    sizes = torch.cat([torch.zeros(1), torch.logspace(-45, 25, 999, dtype=FP64).float()])
    gradient = torch.cat([sizes, -sizes])
    weight = full(0.0, device, FP32, gradient.shape)
    weight.grad = gradient.to(device)
    fw.AdamW([weight], **MEMORYLESS | {"eps": eps}).step()
    expected = -gradient.double() / (gradient.square().double().sqrt() + eps)
    torch.testing.assert_close(
        weight.detach().cpu(), expected.float(), rtol=1e-6, atol=1e-44, equal_nan=True
    )


@pytest.mark.parametrize("on_cpu", [False, True])
def test_a_tensor_learning_rate(device, on_cpu):
    lr = torch.tensor([0.01], dtype=FP64, device="cpu" if on_cpu else device)
    follow_torch([nn.Parameter(randn(99, dtype=BF16, device=device))], fw.AdamW, 5, lr=lr)


def test_bf16_training_holds_16_bytes_a_parameter(device):
    weight = full(1.0, device, shape=(100,))
    optimizer = fw.AdamW([weight])
    weight.sum().backward()
    optimizer.step()
    held = [weight, weight.grad, *(t for t in optimizer.state[weight].values() if t.dim())]
    assert sum(tensor.nbytes for tensor in held) == 16 * 100


def test_gradients_are_left_as_they_are(device):
    weight = full(1.0, device, FP16)
    optimizer = fw.AdamW([weight], max_norm=1.0, loss_scale=8)
    optimizer.scale(3 * weight.sum()).backward()
    optimizer.step()
    assert optimizer.grad_norm == 6
    assert (weight.grad == 24).all()


@pytest.mark.sanitize
@over("AdamW", "MasterWeights", "MasterWeights-fused")
@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize(
    "options", [{"loss_scale": "dynamic"}, {"max_norm": 1.0}, {"max_norm": math.inf}], ids=str
)
def test_a_norm_that_is_not_finite_changes_nothing_but_the_scale(device, build, bad, options):
    parameters = [full(1.0, device, dtype) for dtype in DTYPES]
    parameters.append(nn.Parameter(laid_out(randn(4, 4, dtype=BF16, device=device), "every_other")))
    optimizer = build(parameters, **options)
    for slope in (0.25, bad):
        before = copy.deepcopy((parameters, optimizer.state_dict()["state"]))
        loss = sum(parameter.float().sum() for parameter in parameters) / 4
        optimizer.scale(loss + slope * parameters[0][0]).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same((parameters, optimizer.state_dict()["state"]), before)
    assert not optimizer.grad_norm.isfinite() and optimizer.loss_scale in (None, 2**15)


def test_a_remainder_holds_a_master_to_its_last_bit(device):
    bits = torch.randint(-(2**31), 2**31, (200_000,), device=device).int()
    master = bits.view(FP32)[(bits.view(FP32).abs() > 1e-37) & (bits.view(FP32).abs() < 1e38)]
    joined = _masters.join(master.bfloat16(), _masters.remainder_of(master))
    is_tie = master.view(torch.int32) & 0xFFFF == 0x8000
    assert_same((joined.view(torch.int32) - master.view(torch.int32)).abs(), is_tie.int())
    assert_same(joined.bfloat16(), master.bfloat16())


@pytest.mark.parametrize("remainder", [-0x7FFF, -1, 0, 0x7FFF])
def test_any_weight_wins_over_an_old_remainder(device, remainder):
    every = torch.arange(-(2**15), 2**15, device=device).short().view(BF16)
    weight = nn.Parameter(every.clone())
    optimizer = fw.AdamW([weight], lr=0.0)
    weight.grad = torch.ones_like(weight, dtype=FP32)
    optimizer.step()
    optimizer.state[weight]["master_remainder"].fill_(remainder)
    optimizer.step()
    for result in (weight.detach(), optimizer.master(weight).bfloat16()):
        torch.testing.assert_close(result, every, rtol=0, atol=0, equal_nan=True)


@both
@pytest.mark.parametrize("attached", [False, True])
def test_a_main_grad_is_read(device, build, attached):
    layer = fw.Linear(4, 1, bias=False, device=device, dtype=BF16)
    idle = full(1.0, device)
    nn.init.zeros_(layer.weight)
    if attached:
        fw.attach_main_grads([layer.weight, idle])
    else:
        layer.weight.main_grad = torch.zeros_like(layer.weight, dtype=FP32)
    optimizer = build([layer.weight, idle], **MEMORYLESS, max_norm=math.inf)
    layer(torch.ones_like(layer.weight)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    assert (layer.weight == -0.5).all() and optimizer.grad_norm == 2
    assert "step" not in optimizer.state[idle]
    assert bool(layer.weight.main_grad.any()) != attached  # one set by hand is its owner's to clear


def test_torchs_hints_change_nothing():
    plain, hinted = (fw.AdamW([full(1.0)], **h) for h in ({}, {"fused": True, "foreach": False}))
    assert hinted.state_dict() == plain.state_dict()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_second_moment_is_as_exact_in_any_layout(device, layout):
    weight = nn.Parameter(laid_out(randn(6, 5, dtype=BF16, device=device), layout))
    optimizer = fw.AdamW([weight])
    weight.grad = torch.ones(6, 5, device=device)
    optimizer.step()
    squares = optimizer.state[weight]["exp_avg_sq"]
    torch.testing.assert_close(squares, torch.full_like(squares, 1e-3), rtol=1e-6, atol=0)


@pytest.mark.gpu
def test_python_checks_no_tensor_in_a_later_step(monkeypatch):
    optimizer = follow_torch([full(1.0, "cuda", dtype) for dtype in DTYPES], fw.AdamW, 2)
    monkeypatch.delattr(_adamw_state, "fits")
    before = optimizer.state[weight := optimizer.param_groups[0]["params"][0]]["step"].item()
    optimizer.step()
    assert optimizer.state[weight]["step"] == before + 1


def test_bad_arguments_raise():
    weight = full(1.0)
    for name, value in [
        ("lr", -1),
        ("lr", torch.ones(2)),
        ("betas", (0.9, 1.0)),
        ("eps", math.nan),
        ("weight_decay", -1),
        ("max_norm", -1),
        ("max_norm", 0),
        ("max_norm", math.nan),
        *(("loss_scale", value) for value in (0, math.inf, "auto", True)),
    ]:
        with pytest.raises(ValueError, match=name):
            fw.AdamW([weight], **{name: value})
    with pytest.raises(ValueError, match="amsgrad"):
        fw.AdamW([{"params": [weight], "amsgrad": True}])
    with pytest.raises(TypeError, match="complex"):
        fw.AdamW([full(1.0, dtype=torch.complex64)])
    with pytest.raises(TypeError, match="process group"):
        fw.AdamW([weight], shard_group=[0, 1])
    with pytest.raises(ValueError, match="twice"), pytest.warns(UserWarning, match="duplicate"):
        fw.AdamW([weight, weight])
    with pytest.raises(ValueError, match="not in this optimizer"):
        fw.AdamW([weight]).master(full(1.0))


def test_a_sparse_gradient_raises_before_anything_is_stepped():
    weight, embedding = full(1.0), nn.Embedding(4, 4, sparse=True)
    optimizer = fw.AdamW([{"params": [weight]}, {"params": embedding.parameters()}], **MEMORYLESS)
    (weight.sum() + embedding(torch.tensor(1)).sum()).backward()
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    assert (weight == 1).all()


@pytest.mark.gpu
def test_the_reference_runs_on_a_gpu_without_waiting(monkeypatch):
    monkeypatch.setenv("FUSED_WGRAD_BACKEND", "reference")
    parameters = [nn.Parameter(randn(99, dtype=dtype, device="cuda")) for dtype in DTYPES]
    optimizer = follow_torch(parameters, fw.AdamW, 5, max_norm=1.0, loss_scale=8)
    with no_host_sync():
        optimizer.step()


@pytest.mark.gpu
def test_parameters_on_the_cpu_and_on_the_gpu_together():
    parameters = [full(1.0, "cuda"), full(1.0, "cpu"), full(1.0, "cuda", FP64)]
    follow_torch(parameters, fw.AdamW, 3, max_norm=1.0)


@pytest.mark.gpu
def test_a_step_is_the_norm_and_one_pass():
    parameters = [full(1.0, "cuda", dtype) for dtype in DTYPES]
    optimizer = follow_torch(parameters, fw.AdamW, 2, max_norm=1.0)
    names = kernels_launched(optimizer.step)
    assert sum("adamw_chunks" in name for name in names) == 1
    assert len([name for name in names if "fused_wgrad" in name]) == 4
    assert not any("at::native" in name for name in names)


@pytest.mark.gpu
@over("AdamW", "MasterWeights-fused")
@pytest.mark.parametrize("loss_scale", [None, "dynamic"])
def test_a_step_does_not_wait_for_the_gpu(build, loss_scale):
    model, inputs = network("cuda"), randn(3, 6, 8, device="cuda")
    optimizer = build(model.parameters(), max_norm=1.0, loss_scale=loss_scale)
    train(model, optimizer, inputs[:1])
    with no_host_sync():
        train(model, optimizer, inputs[1:])
    assert 0 < optimizer.grad_norm < math.inf


@pytest.mark.gpu
@over("AdamW", "MasterWeights-fused")
def test_a_captured_step_trains_like_an_eager_one(build):
    model, inputs = network("cuda"), randn(6, 6, 8, device="cuda")
    inputs[3] = math.inf
    twin, static = copy.deepcopy(model), inputs[0].clone()
    options = {"max_norm": 0.5, "loss_scale": "dynamic"}
    options |= {} if build is fw.AdamW else {"capturable": True}
    captured, eager = (
        build(m.parameters(), lr=torch.tensor(0.01, device="cuda"), **options)
        for m in (model, twin)
    )
    train(twin, eager, inputs[:1])
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        train(model, captured, [static])
    with torch.cuda.graph(graph, stream=stream):
        train(model, captured, [static])
    for input in inputs[1:]:
        for layers, optimizer in ((model, captured), (twin, eager)):
            optimizer.param_groups[0]["lr"].mul_(0.5)
            layers[0].weight.data[0].zero_()
        static.copy_(input)
        graph.replay()
        train(twin, eager, [input])
    torch.testing.assert_close(masters(model, captured), masters(twin, eager))
    assert captured.loss_scale == eager.loss_scale == 2**15


@pytest.mark.gpu
def test_a_captured_step_that_cannot_skip_keeps_the_weights_finite():
    weight, graph = full(1.0, "cuda"), torch.cuda.CUDAGraph()
    optimizer = fw.MasterWeights(torch.optim.SGD([weight], lr=0.25), max_norm=8.0)
    weight.grad = torch.ones(4, device="cuda")
    optimizer.step()
    with torch.cuda.graph(graph):
        optimizer.step()
    for gradient, expected in ((math.nan, 0.75), (1, 0.5)):
        weight.grad.fill_(gradient)
        graph.replay()
        assert (weight == expected).all()


@pytest.mark.gpu
def test_the_first_step_cannot_be_captured():
    weight = full(1.0, "cuda")
    optimizer = fw.AdamW([weight])
    weight.grad = torch.ones(4, device="cuda")
    with (
        pytest.raises(RuntimeError, match="one step before"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        weight.grad.mul_(2)
        optimizer.step()


@pytest.mark.huge
def test_more_than_2_to_the_31_elements():
    weight = full(1.0, "cuda", shape=(2**31 + 4099,))
    optimizer = fw.AdamW([weight], **MEMORYLESS)
    weight.main_grad = torch.ones_like(weight)
    weight.main_grad[-1] = -1
    optimizer.step()
    assert weight[-1] == 1.5
    assert weight[:-1].aminmax() == (0.5, 0.5)
