"""The step with state_bits=8, against torch's AdamW in fp64."""

import copy
import math

import pytest
import torch
from torch import nn

import fused_wgrad as fw
from fused_wgrad._optim import _adamw_state, _moments

from helpers import (
    BF16,
    FP16,
    FP32,
    FP64,
    LAYOUTS,
    assert_guards_intact,
    kernels_launched,
    laid_out,
    no_host_sync,
    relative_error,
)
from optimizers import MEMORYLESS, assert_same, full

DTYPES = (BF16, FP16, FP32)
SHAPE = (64, 128)
# Whole blocks, padded rows, rows longer than a chunk, a vector, and rows of several dimensions.
SHAPES = [(129, 96), (517, 9), (131, 45), (3, 32779), (2**16 + 7,), (40, 16, 3, 3), (5, 30, 64)]


def in_8_bits(parameters, **options):
    return fw.AdamW(parameters, state_bits=8, **options)


def errors_of(parameters, gradient_of, steps, **options):
    """Of each parameter's total update, element by element, and that update in fp64."""
    starts = [parameter.detach().double() for parameter in parameters]
    twins = [nn.Parameter(start.clone()) for start in starts]
    ours, max_norm = in_8_bits(parameters, **options), options.pop("max_norm", math.inf)
    options.pop("loss_scale", None)
    exact = torch.optim.AdamW(twins, **options)
    for _ in range(steps):
        for parameter, twin in zip(parameters, twins, strict=True):
            twin.grad = gradient_of(twin).float().double()
            parameter.grad = ours.scale(twin.grad).float()
        ours.step()
        nn.utils.clip_grad_norm_(twins, max_norm)
        exact.step()
    for parameter in parameters:
        assert _moments.is_coded(ours.state[parameter])
        assert_same(ours.master(parameter).to(parameter.dtype), parameter.detach())
    return [
        (ours.master(parameter) - twin.detach(), twin.detach() - start)
        for parameter, twin, start in zip(parameters, twins, starts, strict=True)
    ]


def assert_follows(parameters, gradient_of=torch.randn_like, steps=5, within=0.02, **options):
    for error, update in errors_of(parameters, gradient_of, steps, **options):
        assert error.norm() < within * update.norm()
        assert error.abs().max() < 10 * within * update.abs().max()


def small_weights(shape, dtype, device):
    return nn.Parameter((0.02 * torch.randn(shape, device=device)).to(dtype))


def moments_of(optimizer, parameter):
    _moments.to_32_bits(state := dict(optimizer.state[parameter]), parameter)
    return state["exp_avg"], state["exp_avg_sq"]


@pytest.mark.sanitize
def test_every_shape_and_dtype_in_one_step(device):
    parameters = [small_weights(shape, dtype, device) for shape in SHAPES for dtype in DTYPES]
    assert_follows(parameters, steps=3, max_norm=1.0, loss_scale=64.0, weight_decay=0.5)


def test_more_tensors_than_one_launch_holds(device):
    assert_follows([small_weights((64, 64), BF16, device) for _ in range(150)], steps=2)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gets_the_same_bits(device, layout, dtype):
    dense = small_weights(SHAPE, dtype, device)
    view = laid_out(dense.detach(), layout)
    weights = [dense, nn.Parameter(view)]
    optimizer = in_8_bits([{"params": [weight]} for weight in weights])
    for _ in range(3):
        dense.grad = torch.randn(SHAPE, device=device)
        weights[1].grad = laid_out(dense.grad, layout)
        optimizer.step()
    assert_same(*map(optimizer.master, weights))
    assert_guards_intact(view)


@pytest.mark.parametrize("betas", [(0.9, 0.95), (0.9, 0.999), (0.0, 0.9)])
def test_gradients_of_log_normal_sizes(device, betas):
    def gradient(like):
        return torch.randn_like(like) * (2 * torch.randn_like(like)).exp()

    assert_follows([small_weights(SHAPE, BF16, device)], gradient, 200, 0.04, betas=betas)


@pytest.mark.parametrize("size", [1e-12, 1e-8, 1e17])
def test_gradients_of_every_magnitude(device, size):
    weights = [small_weights(SHAPE, BF16, device)]
    assert_follows(weights, lambda like: size * torch.randn_like(like), eps=1e-20)


@pytest.mark.parametrize("eps", [0.0, 1e-20])
def test_a_gradient_whose_square_underflows_takes_no_larger_step(device, eps):
    optimizer = in_8_bits([weight := full(0.0, device, shape=SHAPE)], eps=eps)
    weight.grad = torch.logspace(-46, -14, weight.numel(), device=device).view(SHAPE)
    optimizer.step()
    assert -1.01e-3 < weight.min() < -0.99e-3
    assert weight.max() == 0


def test_a_small_gradient_beside_a_huge_one_neither_explodes_nor_stalls(device):
    def gradient(like):
        values = 1e-6 * (1 + 0.3 * torch.randn_like(like))
        values[:, ::32] *= 1e9
        return values

    ((error, update),) = errors_of([small_weights(SHAPE, BF16, device)], gradient, 100)
    assert (error / update).abs().max() < 0.25
    assert (error / update).mean().abs() < 0.03


def test_steps_below_the_last_place_of_the_master_add_up(device):
    weight, lr = full(1.5, device, shape=SHAPE), 2**-15 / 15
    optimizer = in_8_bits([weight], lr=lr, weight_decay=0)
    weight.grad = torch.ones(SHAPE, device=device)
    for _ in range(150):
        optimizer.step()
    moved = (1.5 - optimizer.master(weight).double()) / (150 * lr)
    assert abs(moved.mean() - 1) < 0.01
    assert moved.min() > 0.7


def test_the_second_moment_decays_by_less_than_a_code_a_step(device):
    optimizer = in_8_bits([weight := full(0.0, device, shape=SHAPE)], eps=1e-16)
    weight.grad = (2 * torch.randn(SHAPE, device=device)).exp()
    expected = 1e-3 * weight.grad.square() * 0.999**500
    for _ in range(501):
        optimizer.step()
        weight.grad.zero_()
    shares = moments_of(optimizer, weight)[1] / expected
    assert abs(shares.mean() - 1) < 0.02
    assert 0.5 < shares.min() < shares.max() < 2


@pytest.mark.parametrize("period", [13, 21])
def test_a_periodic_gradient_does_not_resonate_with_the_noise(device, period):
    optimizer = in_8_bits([weight := full(0.0, device, shape=(64, 64))])
    sizes, expected = 1 + 0.1 * torch.randn(64, 64, device=device), 0
    for step in range(600):
        weight.grad = sizes * (0.05 if step % period else 1)
        weight.grad[:, 0::32], weight.grad[:, 1::32] = 100, 1e-3  # these hold each block's grid
        expected = 0.999 * expected + 0.001 * weight.grad.square()
        optimizer.step()
    assert abs((moments_of(optimizer, weight)[1] / expected).mean() - 1) < 0.05


def test_a_lazy_module_gets_8_bits_once_it_has_a_shape(device):
    layer = nn.LazyLinear(64, device=device)
    optimizer = in_8_bits(layer.parameters())
    optimizer.step()
    layer(torch.randn(3, 128, device=device)).sum().backward()
    optimizer.step()
    assert _moments.is_coded(optimizer.state[layer.weight])


@pytest.mark.parametrize("dtype", DTYPES)
def test_zeros_stay_zeros(device, dtype):
    weight = small_weights(SHAPE, dtype, device)
    weight.data[:8] = 0
    start, is_idle = weight.detach().float().clone(), torch.rand(SHAPE, device=device) < 0.5
    is_idle[::2] = True
    optimizer = in_8_bits([weight], weight_decay=0)
    for _ in range(20):
        weight.grad = torch.randn(SHAPE, device=device) * ~is_idle
        optimizer.step()
    assert_same(optimizer.master(weight)[is_idle], start[is_idle])
    assert not any(moment[is_idle].any() for moment in moments_of(optimizer, weight))


def test_replicas_stay_equal_whatever_the_generator_and_their_place(device):
    first = small_weights(SHAPE, BF16, device)
    second, other = copy.deepcopy(first), small_weights((70, 96), BF16, device)
    optimizers = in_8_bits([first]), in_8_bits([other, second])
    for _ in range(4):
        other.grad = torch.randn(other.shape, device=device)
        first.grad = second.grad = torch.randn(SHAPE, device=device)
        for optimizer in optimizers:
            torch.rand(3, device=device)
            optimizer.step()
    assert_same(optimizers[0].state[first], optimizers[1].state[second])
    assert_same(first, second)


def test_the_state_holds_3_25_bytes_a_parameter(device):
    optimizer = in_8_bits([weight := full(1.0, device, shape=SHAPE)])
    weight.grad = torch.ones(SHAPE, device=device)
    optimizer.step()
    assert sum(value.nbytes for value in optimizer.state[weight].values()) == 3.25 * 8192 + 4


def test_each_group_has_its_own_bits_and_small_tensors_keep_32(device):
    narrow, wide = (full(1.0, device, shape=SHAPE) for _ in range(2))
    kept = [full(1.0, device, shape=shape) for shape in ((), (0, 64), (4096,), (8, 8), (4096, 2))]
    kept.append(full(1.0, device, FP64, SHAPE))
    optimizer = fw.AdamW([{"params": [narrow, *kept], "state_bits": 8}, {"params": [wide]}])
    assert [group["state_bits"] for group in optimizer.param_groups] == [8, 32]
    for parameter in (narrow, wide, *kept):
        parameter.grad = torch.ones_like(parameter, dtype=parameter.grad_dtype)
    optimizer.step()
    assert _moments.is_coded(optimizer.state[narrow])
    assert all("exp_avg" in optimizer.state[parameter] for parameter in (wide, *kept))
    for group in optimizer.param_groups:
        group["state_bits"] = 40 - group["state_bits"]
    optimizer.step()
    assert [_moments.is_coded(optimizer.state[p]) for p in (narrow, wide)] == [False, True]
    assert relative_error(1 - optimizer.master(narrow), 1 - optimizer.master(wide)) < 0.02


@pytest.mark.parametrize("bits", [4, 16, "8", None, True])
def test_other_bits_are_refused(bits):
    with pytest.raises(ValueError, match="expected 8 or 32"):
        fw.AdamW([full(1.0)], state_bits=bits)
    with pytest.raises(ValueError, match="expected 8 or 32"):
        fw.AdamW([{"params": [full(1.0)], "state_bits": bits}])


@pytest.mark.sanitize
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_norm_that_is_not_finite_changes_nothing(device, bad):
    weights = [small_weights((70, 100), dtype, device) for dtype in DTYPES]
    optimizer = in_8_bits(weights, max_norm=1.0)
    for weight in weights:
        weight.grad = torch.randn(weight.shape, device=device)
    optimizer.step()
    before = copy.deepcopy([weights, list(optimizer.state.values())])
    weights[1].grad[3, 3] = bad
    optimizer.step()
    assert_same([weights, list(optimizer.state.values())], before)


def test_without_a_norm_a_nan_reaches_its_own_weight_alone(device):
    optimizer = in_8_bits([weight := full(1.0, device, shape=SHAPE)])
    weight.grad = torch.ones(SHAPE, device=device)
    weight.grad[3, 3], weight.grad[9, 9] = math.nan, math.inf
    optimizer.step()
    optimizer.step()
    assert_same(weight.isnan(), ~weight.grad.isfinite())


def test_an_edited_weight_wins_and_a_cast_keeps_the_master(device):
    layer = nn.Linear(128, 64, False, device, BF16)
    optimizer = in_8_bits(layer.parameters(), weight_decay=0)
    layer.weight.grad = torch.randn(SHAPE, device=device)
    optimizer.step()
    layer.weight.data[0], layer.weight.data[1] = 0, 3
    master = optimizer.master(layer.weight)
    assert_same(master.bfloat16(), layer.weight.detach())
    assert not master[0].any()
    layer.float()
    optimizer.param_groups[0]["lr"] = 0
    optimizer.step()
    assert_same(layer.weight.detach(), master)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES)
def test_the_kernel_rounds_as_the_reference_does(shape):
    on_gpu = small_weights(shape, BF16, "cuda")
    on_cpu = nn.Parameter(on_gpu.detach().cpu())
    optimizer = in_8_bits([on_gpu, on_cpu])
    for count in (1000, 2**20):  # the noise depends on these
        on_cpu.grad = torch.randn(shape)
        on_gpu.grad = on_cpu.grad.cuda()
        optimizer.step()
        for state in optimizer.state.values():
            state["step"].fill_(count)
    for name in (*_moments.CODED[:2], "master_remainder_8bit"):
        differ = optimizer.state[on_gpu][name].cpu() != optimizer.state[on_cpu][name]
        assert differ.float().mean() < 0.03, name


@pytest.mark.gpu
def test_a_step_is_one_pass_that_waits_for_nothing(monkeypatch):
    weights = [small_weights(SHAPE, dtype, "cuda") for dtype in DTYPES]
    optimizer = in_8_bits(weights, max_norm=1.0)
    for weight in weights:
        weight.grad = torch.randn(SHAPE, device="cuda")
    optimizer.step()
    monkeypatch.delattr(_adamw_state, "fits")
    with no_host_sync():
        optimizer.step()
    names = kernels_launched(optimizer.step)
    assert sum("adamw_chunks" in name for name in names) == 1
    assert not any("at::native" in name for name in names)


@pytest.mark.gpu
def test_each_replay_of_a_captured_step_draws_new_noise():
    weights = [full(1.5, "cuda", shape=SHAPE) for _ in range(2)]
    captured, eager = (in_8_bits([weight], lr=2**-19, max_norm=1e3) for weight in weights)
    for weight, optimizer in zip(weights, (captured, eager), strict=True):
        weight.grad = torch.ones(SHAPE, device="cuda")
        optimizer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured.step()
    for _ in range(40):
        graph.replay()
        eager.step()
    assert_same(captured.master(weights[0]), eager.master(weights[1]))
    assert (captured.master(weights[0]) < 1.5).all()


@pytest.mark.gpu
def test_no_step_load_or_save_holds_the_whole_state_in_fp32():
    model = nn.Sequential(*(nn.Linear(2048, 2048, False, "cuda", BF16) for _ in range(32)))
    wide, narrow = fw.AdamW(model.parameters()), in_8_bits(model.parameters())
    for weight in model.parameters():
        weight.grad = torch.randn(2048, 2048, device="cuda")
    wide.step()
    saved, masters = wide.state_dict(), wide.master_state_dict(model)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    narrow.step()
    narrow.load_state_dict(saved)
    narrow.load_master_state_dict(model, masters)
    narrow.state_dict()
    assert torch.cuda.max_memory_allocated() - before < 7 * 2**27


@pytest.mark.gpu
def test_weights_of_another_layout_are_copied_one_at_a_time():
    weights = [nn.Parameter(full(1.0, "cuda", shape=(512, 512)).data.t()) for _ in range(32)]
    optimizer = in_8_bits(weights)
    for weight in weights:
        weight.grad = torch.ones_like(weight, dtype=FP32)
    optimizer.step()
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 3 * 6 * 512**2


@pytest.mark.huge
def test_more_than_2_to_the_31_elements():
    weight = full(1.0, "cuda", shape=(2**21 + 3, 1027))
    optimizer = in_8_bits([weight], **MEMORYLESS)
    weight.main_grad = torch.ones_like(weight)
    weight.main_grad[-1] = -1
    optimizer.step()
    assert weight[-1].aminmax() == (1.5, 1.5)
    assert weight[:-1].aminmax() == (0.5, 0.5)
