"""torch.compile sees the kernels as operators."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fused_wgrad as fw

from helpers import BF16, FP32, assert_matches, assert_norm, exact_norm, operands, product, randn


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


def compiled(model, backend="aot_eager"):
    return torch.compile(model, fullgraph=True, backend=backend)


@pytest.mark.parametrize(
    ("backend", "dtype"), [("aot_eager", BF16), ("aot_eager", FP32), ("inductor", BF16)], ids=str
)
def test_fuse_compiled_never_rounds_to_16_bits(device, backend, dtype):
    layer = fw.convert(nn.Linear(64, 32, device=device, dtype=dtype), fuse_compiled=True)
    optimizer = fw.MixedPrecisionOptimizer(torch.optim.SGD(layer.parameters()))
    layer.weight.main_grad.fill_(torch.nan)
    optimizer.zero_grad(lazy=True)
    inputs, grad_outputs = (randn(3, 50, n, dtype=BF16, device=device) for n in (64, 32))
    run = compiled(layer, backend)
    with torch.autocast(device, BF16, enabled=dtype is FP32):
        outputs = [run(input.to(dtype)) for input in inputs]
    with fw.track_norm(layer.parameters()) as norm:
        for output, grad_output in zip(outputs, grad_outputs, strict=True):
            output.backward(grad_output)
    assert_matches(layer.weight.main_grad, product(inputs, grad_outputs))
    assert_matches(layer.bias.main_grad, grad_outputs.double().sum((0, 1)))
    assert_norm(norm.total, exact_norm(p.main_grad for p in layer.parameters()))


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize("checkpointed", ["no", "inside", "outside"])
def test_fuse_compiled_has_stocks_gradients(device, checkpointed, attached):
    layers = nn.Linear(8, 8), nn.ReLU(inplace=True), nn.LayerNorm(8), nn.Linear(8, 8, bias=False)
    stock = nn.Sequential(*layers, layers[0]).to(device)
    fused = fw.convert(copy.deepcopy(stock), fuse_compiled=True)
    if attached:
        fw.attach_main_grads(fused.parameters())
    inner = compiled(fused)
    run = {
        "no": inner,
        "inside": compiled(lambda input: checkpoint(fused, input, use_reentrant=False)),
        "outside": lambda input: checkpoint(inner, input, use_reentrant=False),
    }[checkpointed]
    input, results = randn(2, 5, 8, device=device), []
    for model in (stock, run):
        leaf = input.clone().requires_grad_()
        for _ in range(2):
            model(leaf).square().sum().backward()
        results.append(leaf.grad)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    for ours, theirs in zip(fused.parameters(), stock.parameters(), strict=True):
        gradient = ours.main_grad if attached else ours.grad
        torch.testing.assert_close(gradient, theirs.grad, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "how",
    ["grad_dtype", "by hand", "main_grad", "autocast", "hook", "grad", "checkpoint", "inductor"],
)
def test_a_compiled_layer_does_not_round_for_an_fp32_destination(device, how):
    layer = fw.Linear(16, 24, device=device, dtype=FP32 if how == "autocast" else BF16)
    if how == "by hand":
        layer.weight.grad_dtype = layer.bias.grad_dtype = FP32
    elif how == "main_grad":
        fw.attach_main_grads(layer.parameters())
    else:
        fw.convert(layer, grad_dtype=FP32)
    if how == "hook":
        layer.weight.register_hook(lambda gradient: 2 * gradient)

    def twice(inputs):
        if how == "checkpoint":
            return [checkpoint(layer, input, use_reentrant=False) for input in inputs]
        return [layer(input) for input in inputs]

    inputs, grad_outputs = (randn(2, 64, n, dtype=BF16, device=device) for n in (16, 24))
    with torch.autocast(device, BF16, enabled=how == "autocast"):
        outputs = compiled(twice, "inductor" if how == "inductor" else "aot_eager")(inputs)
    if how == "grad":
        weight, bias = torch.autograd.grad(outputs, layer.parameters(), grad_outputs.unbind())
    else:
        torch.autograd.backward(outputs, grad_outputs.unbind())
        weight, bias = (getattr(p, "main_grad", p.grad) for p in layer.parameters())
    assert weight.dtype is bias.dtype is FP32
    assert_matches(weight, product(inputs, grad_outputs) * (2 if how == "hook" else 1))
    assert_matches(bias, grad_outputs.double().sum((0, 1)))


def test_asking_for_fp32_gradients_recompiles(device):
    layer = fw.Linear(16, 16, device=device, dtype=BF16)
    run, (input, grad_output) = compiled(layer), randn(2, 64, 16, dtype=BF16, device=device)
    run(input)
    fw.convert(layer, grad_dtype=FP32)
    run(input).backward(grad_output)
    assert_matches(layer.weight.grad, product(input, grad_output))


@pytest.mark.parametrize("fuse_compiled", [False, True])
@pytest.mark.parametrize("dynamic", [None, True])
def test_shapes_may_change_between_micro_batches(device, fuse_compiled, dynamic):
    """Torch will not trace a weight that holds an fp32 gradient, and runs it eagerly."""
    layer = nn.Linear(16, 24, device=device, dtype=BF16)
    fw.convert(layer, grad_dtype=FP32, fuse_compiled=fuse_compiled)
    run = torch.compile(layer, backend="aot_eager", dynamic=dynamic, fullgraph=bool(dynamic))
    input, grad_output, _ = operands(100, 24, 16, device)
    for rows in (slice(50), slice(50, 80), slice(80, 100)):
        run(input[rows].clone()).backward(grad_output[rows])
    assert_matches(layer.weight.grad, product(input, grad_output))


def test_an_offloaded_compiled_layer_still_gets_its_gradient(device):
    layer = fw.convert(nn.Linear(16, 16, device=device, dtype=BF16), grad_dtype=FP32)
    input, grad_output = randn(2, 64, 16, dtype=BF16, device=device)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        output = compiled(layer)(input.requires_grad_())
    output.backward(grad_output)
    assert_matches(layer.weight.grad.to(BF16), product(input.detach(), grad_output))


@pytest.mark.gpu
@pytest.mark.parametrize("fuse_compiled", [False, True])
def test_the_compilers_cuda_graphs_lose_no_micro_batch(fuse_compiled):
    layer = nn.Linear(16, 16, device="cuda", dtype=BF16)
    fw.convert(layer, grad_dtype=FP32, fuse_compiled=fuse_compiled)
    run = torch.compile(layer, mode="reduce-overhead")
    for _ in range(3):
        inputs, grad_outputs = randn(2, 3, 64, 16, dtype=BF16, device="cuda")
        for input, grad_output in zip(inputs, grad_outputs, strict=True):
            torch.compiler.cudagraph_mark_step_begin()
            run(input).backward(grad_output)
        assert_matches(layer.weight.grad, product(inputs, grad_outputs))
        layer.zero_grad()


def test_fuse_compiled_says_what_it_needs(device):
    layer = fw.convert(nn.Linear(8, 4, device=device), fuse_compiled=True)
    run, input = compiled(layer), randn(5, 8, device=device).requires_grad_()
    flat = fw.attach_main_grads(layer.parameters())
    torch.autograd.grad(run(input).sum(), input)
    with pytest.raises(RuntimeError, match=r"a plain backward\(\)"):
        torch.autograd.grad(run(input).sum(), layer.weight)
    assert not flat.any()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        offloaded = run(input).sum()
    with pytest.raises(RuntimeError, match="cannot be found"):
        offloaded.backward()
    layer.weight.register_hook(lambda gradient: gradient)
    with pytest.raises(RuntimeError, match="must go through autograd"):
        run(input).sum().backward()


def test_compiled_code_clears_and_guards_main_grad(device):
    layer = fw.Linear(8, 8, device=device)
    optimizer = fw.MixedPrecisionOptimizer(torch.optim.SGD(layer.parameters()))

    def after_backward(function):
        layer(randn(4, 8, device=device)).sum().backward()
        return torch.compile(lambda: function(), backend="eager")()

    for owner in (optimizer, layer):
        after_backward(owner.zero_grad)
        assert not layer.weight.main_grad.any()
    optimizer.zero_grad(lazy=True)
    layer(randn(4, 8, device=device)).sum().backward()
    optimizer.zero_grad(lazy=True)
    assert torch.compile(fw.clip_grad_norm_, backend="eager")([layer.weight], 1.0) == 0
    with pytest.raises(RuntimeError, match="would not be trained"):
        after_backward(torch.optim.SGD(layer.parameters()).step)


@pytest.mark.parametrize("attached", [False, True])
def test_compiled_autograd_gets_the_gradients_of_an_eager_forward(device, attached):
    stock = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(device)
    model, input = fw.convert(copy.deepcopy(stock)), randn(4, 8, device=device)
    if attached:
        fw.attach_main_grads(model.parameters())
    stock(input).square().sum().backward()
    loss = model(input).square().sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="eager")()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(ours.main_grad if attached else ours.grad, theirs.grad)


def test_compiled_autograd_keeps_a_gradient_differentiable(device):
    stock = nn.Linear(8, 8, device=device)
    layers, input = (stock, fw.convert(copy.deepcopy(stock))), randn(4, 8, device=device)
    for layer in layers:
        loss = layer(input).square().sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            (slope,) = torch.autograd.grad(loss, layer.weight, create_graph=True)
        (loss + slope.square().sum()).backward()
    torch.testing.assert_close(*(layer.weight.grad for layer in layers), rtol=1e-4, atol=1e-4)


def test_importing_the_package_leaves_compiled_autograd_working():
    layer = nn.Linear(8, 8)
    loss = layer(torch.ones(8)).sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="eager")()
    assert layer.weight.grad.eq(1).all()
