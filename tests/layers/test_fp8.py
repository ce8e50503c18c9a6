"""Linear layers under `convert(fp8=True)`."""

import copy
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fused_wgrad as fw
from fused_wgrad._build import _autograd
from fused_wgrad._layers import _callbacks

from fp8_models import Block, any_width, products
from helpers import (
    BF16,
    FP16,
    FP32,
    LAYOUTS,
    assert_guards_intact,
    assert_matches,
    laid_out,
    no_host_sync,
    randn,
    relative_error,
)

# Of the rounded operands' product. FP8's own error is ten times the larger.
ROUNDED_ONCE, IN_FP32 = 3e-3, 2.5e-4


@pytest.fixture(autouse=True)
def small_layers_too():
    torch.compiler.reset()
    with any_width():
        yield


def converted(module, device, dtype=BF16):
    return fw.convert(module.to(device, dtype), fp8=True, grad_dtype=FP32)


def compiled(module, backend="aot_eager", **options):
    return torch.compile(module, backend=backend, fullgraph=True, **options) if backend else module


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def one_pass(model, input, run=None):
    """The output and every gradient."""
    model.zero_grad()
    input = input.detach().requires_grad_()
    output = (model if run is None else run)(input)
    output.backward(input.detach())
    return {"output": output.detach().clone(), "input": input.grad.clone(), **gradients(model)}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.fixture
def calls(monkeypatch):
    """Lists what `keep` makes of each call that C++ makes to a kernel's reference, on the CPU."""

    def watch(name, keep):
        seen, original = [], getattr(_callbacks, name)

        def watched(*arguments):
            seen.append(keep(*arguments))
            original(*arguments)

        monkeypatch.setattr(_callbacks, name, watched)
        return seen

    return watch


@pytest.fixture
def use_cpp(monkeypatch):
    """Switches between the Function in C++ and that in Python."""
    loaded = _autograd.load()
    monkeypatch.setattr(_autograd, "load", lambda: None)
    return lambda on: monkeypatch.setattr(_autograd, "module", loaded if on else None)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize(
    ("dtype", "autocast"), [(BF16, False), (FP16, False), (FP32, False), (FP32, True)], ids=str
)
def test_all_three_products_take_rounded_operands(device, backend, dtype, autocast):
    layer = converted(nn.Linear(80, 144), device, dtype)
    run, expected, sums = compiled(layer, backend), 0, 0
    for tokens in (67, 1, 131):
        input = randn(2, tokens, 80, dtype=dtype, device=device).requires_grad_()
        with torch.autocast(device, BF16, enabled=autocast):
            output = run(input)
        assert output.dtype is (BF16 if autocast else dtype)
        grad_output = torch.randn_like(output)
        with fw.report(layer) as report:
            output.backward(grad_output)
        assert report.fused_share == 1
        y, dx, dw = products(input, layer.weight, grad_output)
        expected, sums = expected + dw, sums + grad_output.double().sum((0, 1))
        assert relative_error(output.detach(), y + layer.bias.detach()) < ROUNDED_ONCE
        assert relative_error(input.grad, dx) < ROUNDED_ONCE
    assert relative_error(layer.weight.grad, expected) < IN_FP32
    assert_matches(layer.bias.grad, sums)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_conv1d_is_the_transposed_layer(device, backend):
    conv = converted(pytest.importorskip("transformers.pytorch_utils").Conv1D(48, 32), device)
    input = randn(50, 32, dtype=BF16, device=device).requires_grad_()
    output = compiled(conv, backend)(input)
    output.backward(grad_output := torch.randn_like(output))
    y, dx, dw = products(input, conv.weight.T, grad_output)
    assert relative_error(output.detach(), y) < ROUNDED_ONCE
    assert relative_error(input.grad, dx) < ROUNDED_ONCE
    assert relative_error(conv.weight.grad.T, dw) < IN_FP32


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("trained", ["input", "weight", "bias", "nothing"])
def test_any_one_tensor_may_be_trained_alone(device, backend, trained):
    layer = converted(nn.Linear(32, 32), device)
    input = randn(20, 32, dtype=BF16, device=device)
    expected = one_pass(layer, input)
    layer.zero_grad()
    tensors = {"input": input, "weight": layer.weight, "bias": layer.bias}
    for name, tensor in tensors.items():
        tensor.requires_grad_(name == trained)
    output = compiled(layer, backend)(input)
    assert_same(output, expected["output"])
    if output.requires_grad:
        output.backward(input.detach())
    for name, tensor in tensors.items():
        torch.testing.assert_close(tensor.grad, expected[name] if name == trained else None)


def test_eval_and_the_state_dict_are_stocks(device):
    stock = Block().to(device, BF16)
    model, input = converted(copy.deepcopy(stock), device), randn(9, 32, dtype=BF16, device=device)
    assert not model(input).equal(stock(input))
    assert model.eval()(input).equal(stock(input))
    assert_same(model.state_dict(), stock.state_dict())
    assert fw.convert(model.train())(input).equal(stock(input))
    assert "_fp8" not in vars(fw.unconvert(converted(model, device)).up)


def test_a_copy_and_a_pickle_still_run_in_fp8(device):
    model, input = converted(Block(), device), randn(9, 32, dtype=BF16, device=device)
    torch.save(model, stored := io.BytesIO())
    stored.seek(0)
    for other in (copy.deepcopy(model), torch.load(stored, weights_only=False)):
        assert_same(one_pass(other, input), one_pass(model, input))


def test_deterministic_mode_gives_the_same_bits(device):
    """It also fills new tensors with NaN, which would show in any padding left unwritten."""
    model, input = converted(Block(), device), randn(70, 32, dtype=BF16, device=device)
    expected = one_pass(model, input)
    torch.use_deterministic_algorithms(True)
    try:
        assert_same(one_pass(model, input), expected)
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_weight_is_read_anew_in_each_call(device):
    layer = converted(nn.Linear(32, 32, bias=False), device)
    input = randn(9, 32, dtype=BF16, device=device)
    before = layer(input)
    layer.weight.data.mul_(-4)
    assert layer(input).equal(before * -4)


def test_a_weight_changed_before_backward_raises_as_in_stock(device):
    layer = converted(nn.Linear(32, 32), device)
    output = layer(randn(9, 32, dtype=BF16, device=device).requires_grad_()).relu_()
    with torch.no_grad():
        layer.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_zeros_stay_zeros(device):
    layer = converted(nn.Linear(32, 32, bias=False), device)
    input = randn(9, 32, dtype=BF16, device=device)
    assert not any(each.any() for each in one_pass(layer, input * 0).values())
    input[4] = input[:, 5] = 0
    found = one_pass(layer, input)
    zeros = found["output"][4], found["input"][4], found["weight"][5], found["weight"][:, 5]
    assert found["weight"].any() and not any(each.any() for each in zeros)
    layer.zero_grad()
    layer(input).sgn().sum().backward()  # whose gradient has no memory
    assert not layer.weight.grad.any()


@pytest.mark.parametrize("size", [1e-30, 1e-12, 1e12, 1e30])
def test_tiny_and_huge_gradients_keep_their_relative_error(device, size):
    layer = converted(nn.Linear(64, 48), device)
    input = randn(200, 64, dtype=BF16, device=device).requires_grad_()
    grad_output = randn(200, 48, dtype=BF16, device=device) * size
    layer(input).backward(grad_output)
    x, w, dy = (each.detach().double() for each in (input, layer.weight, grad_output))
    assert relative_error(input.grad, dy @ w) < 0.04
    assert relative_error(layer.weight.grad, dy.T @ x) < 0.04


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_an_inf_or_nan_reaches_the_norm(device, backend):
    layer = converted(nn.Linear(32, 32, bias=False), device)
    run = compiled(layer, backend)
    for bad in (torch.inf, -torch.inf, torch.nan):
        for place in range(3):
            nn.init.normal_(layer.weight)
            input, grad_output = (randn(40, 32, dtype=BF16, device=device) for _ in range(2))
            (input, grad_output, layer.weight.data)[place][17, 3] = bad
            layer.zero_grad()
            output = run(input.requires_grad_())
            output.backward(grad_output)
            results = output.detach(), input.grad, layer.weight.grad
            finite = [bool(fw.l2_norm([each]).total.isfinite()) for each in results]
            assert (
                finite == [[False, True, False], [True, False, False], [False, False, True]][place]
            )


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_layers_quantize_a_shared_input_once_and_save_only_that(device, backend):
    model = converted(Block(), device)
    run, input = compiled(model, backend), randn(256, 32, dtype=BF16, device=device)
    one_pass(model, input, run)
    saved = {}

    def keep(tensor):
        saved[tensor.data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        run(input.requires_grad_())
    in_fp8 = sorted(
        tuple(each.shape)
        for each in saved.values()
        if each.element_size() == 1 and each.is_floating_point()
    )
    assert in_fp8 == [(32, 256), (48, 256)]  # and no weight
    assert not any(each.shape == (256, 32) for each in saved.values())


def test_an_input_that_has_changed_is_quantized_again(device):
    first, second = (converted(nn.Linear(32, 32, bias=False), device) for _ in range(2))
    input = randn(9, 32, dtype=BF16, device=device)
    expected = second(input.clone())
    first(input := input.requires_grad_() * 1)
    assert second(input.neg_()).equal(-expected)
    input.data.neg_()
    assert second(input).equal(expected)
    first(input).sum().backward()
    input.data.neg_()
    assert second(input).equal(-expected)
    input.data = input.data[:5]
    assert first(input).equal(first(input.clone()))


@pytest.mark.parametrize("case", ["leaf", "frozen", "no_grad"])
def test_a_write_that_autograd_cannot_see_reaches_the_next_layer(device, case):
    first, second = (converted(nn.Linear(32, 32, bias=False), device) for _ in range(2))
    input = randn(9, 32, dtype=BF16, device=device)
    expected = one_pass(second, input * -4)
    second.zero_grad()
    if case != "leaf":
        input = input.requires_grad_() * 1
    for layer in (first, second):
        layer.requires_grad_(case != "frozen")
    with torch.set_grad_enabled(case != "no_grad"):
        first(input)
        input.data.mul_(-4)
        output = second(input)
    assert_same(output.detach(), expected["output"])
    if case == "leaf":
        output.backward(input)
        assert_same(second.weight.grad, expected["weight"])


def test_layers_save_one_copy_of_a_leaf(device):
    model, input = converted(Block(), device), randn(256, 32, dtype=BF16, device=device)
    expected, saved = one_pass(model.gate, input, lambda x: model.gate(x)[:, :32]), []
    model.zero_grad()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model.gate(input), model.up(input)
    assert len({each.data_ptr() for each in saved if each.element_size() == 1}) == 1
    output, _ = model.gate(input), model.up(input)
    output[:, :32].backward(input)
    assert_same(model.gate.weight.grad, expected["weight"])


def test_no_copy_outlives_its_input(calls):
    made = calls("quantize_into", lambda _, __, copy, *rest: weakref.ref(copy.untyped_storage()))
    converted(Block(), "cpu")(randn(9, 32, dtype=BF16, device="cpu").requires_grad_())
    assert len(made) == 2 + 3 and not any(each() is not None for each in made)


@pytest.mark.gpu
def test_another_stream_makes_its_own_copy():
    first, second = (converted(nn.Linear(32, 32), "cuda") for _ in range(2))
    input = randn(9, 32, dtype=BF16, device="cuda").requires_grad_() * 1
    expected = second(input.clone())
    torch.cuda.synchronize()
    torch.cuda._sleep(10**8)  # the first layer's copy is not yet written when the second runs
    first(input)
    with torch.cuda.stream(torch.cuda.Stream()):
        found = second(input)
    torch.cuda.synchronize()
    assert found.equal(expected)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("forward_in_cpp", [False, True])
@pytest.mark.parametrize("recomputed_in_cpp", [False, True])
def test_the_functions_in_cpp_and_in_python_agree(
    device, use_cpp, dtype, forward_in_cpp, recomputed_in_cpp
):
    model, input = converted(Block(), device, dtype), randn(70, 32, dtype=dtype, device=device)
    expected = one_pass(model, input)

    def run(input):
        use_cpp(forward_in_cpp)
        output = checkpoint(model, input, use_reentrant=False)
        use_cpp(recomputed_in_cpp)
        return output

    assert_same(one_pass(model, input, run), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_operands_and_gradients_may_have_any_layout(device, layout):
    layer, input = converted(nn.Linear(32, 32), device), randn(70, 32, dtype=BF16, device=device)
    expected = one_pass(layer, input)
    layer.weight.data = laid_out(layer.weight.data, layout)
    layer.weight.grad = laid_out(expected["weight"], layout)
    layer.bias.data = layer.bias.data.repeat_interleave(2)[1::2]
    input = laid_out(input, layout).requires_grad_()
    output = layer(input)
    output.backward(input.detach())
    assert_same((output.detach(), input.grad), (expected["output"], expected["input"]))
    assert relative_error(layer.weight.grad, expected["weight"] * 2) < IN_FP32
    assert_guards_intact(layer.weight.grad)


def test_a_mode_in_backward_alone_changes_nothing(device):
    from torch.utils.flop_counter import FlopCounterMode

    layer, input = converted(nn.Linear(32, 32), device), randn(70, 32, dtype=BF16, device=device)
    expected = one_pass(layer, input)
    layer.zero_grad()
    output = layer(input.requires_grad_())
    with FlopCounterMode(display=False):
        output.backward(input.detach())
    torch.testing.assert_close(layer.weight.grad, expected["weight"])
    assert_same(input.grad, expected["input"])


def test_a_whole_step_may_be_given_to_the_compiler(device):
    """Dynamo runs `backward()` eagerly, and must leave alone the Python that C++ then calls."""
    model, input = converted(Block(), device), randn(70, 32, dtype=BF16, device=device)
    expected, graphs = one_pass(model, input), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def step():
        output = torch.compiler.disable(model)(input)
        output.backward(input)

    model.zero_grad()
    torch.compile(step, backend=backend)()
    assert_same(model.up.weight.grad, expected["up.weight"])
    assert not graphs


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(device, backend, reentrant):
    model, input = converted(Block(), device), randn(2, 35, 32, dtype=BF16, device=device)
    run = compiled(model, backend)
    found = one_pass(model, input, lambda x: checkpoint(run, x, use_reentrant=reentrant))
    assert_same(found, one_pass(model, input, run))


def test_checkpointing_spares_the_last_gemm(calls):
    model, multiplied = converted(Block(), "cpu"), calls("multiply_fp8", lambda *_: None)
    input = randn(9, 32, dtype=BF16, device="cpu")
    one_pass(model, input, lambda x: checkpoint(model, x, use_reentrant=False))
    assert len(multiplied) == 3 + 2 + 6


def test_a_split_backward_multiplies_each_product_once(calls):
    layer, input = converted(nn.Linear(32, 32), "cpu"), randn(9, 32, dtype=BF16, device="cpu")
    expected, multiplied = one_pass(layer, input), calls("multiply_fp8", lambda *_: None)
    layer.zero_grad()
    output = layer(input.requires_grad_())
    for inputs in ([input], list(layer.parameters())):
        output.backward(input.detach(), inputs=inputs, retain_graph=True)
    assert len(multiplied) == 3
    assert_same({"output": output.detach(), "input": input.grad, **gradients(layer)}, expected)


def test_each_of_a_batch_of_gradients_has_its_own_scale(device):
    layer, input = converted(nn.Linear(32, 32), device), randn(9, 32, dtype=BF16, device=device)
    expected, sizes = one_pass(layer, input), (1, 2**-30)
    batch = torch.stack([input * size for size in sizes])
    tensors = {"input": input.requires_grad_(), "weight": layer.weight}
    found = torch.autograd.grad(layer(input), [*tensors.values()], batch, is_grads_batched=True)
    for name, each in zip(tensors, found, strict=True):
        assert_same(each, torch.stack([expected[name] * size for size in sizes]))


@pytest.mark.parametrize("how", ["inside a graph", "selective", "offloaded", "counted"])
def test_what_watches_or_moves_saved_tensors_changes_nothing(device, how):
    from torch.utils.checkpoint import create_selective_checkpoint_contexts
    from torch.utils.flop_counter import FlopCounterMode

    model, input = converted(Block(), device), randn(70, 32, dtype=BF16, device=device)
    expected, run, context = one_pass(model, input), model, torch.enable_grad()
    if how == "inside a graph":
        run = compiled(lambda x: checkpoint(model, x, use_reentrant=False))
    elif how == "selective":
        kept = [torch.ops.fused_wgrad.fp8_output.default]
        options = {"context_fn": lambda: create_selective_checkpoint_contexts(kept)}
        run = lambda x: checkpoint(model, x, use_reentrant=False, **options)  # noqa: E731
    elif how == "offloaded":
        context = torch.autograd.graph.save_on_cpu()
    else:
        context = FlopCounterMode(display=False)
    with context:
        torch.testing.assert_close(one_pass(model, input, run), expected)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_hooks_and_autograd_grad_get_the_gradient_in_fp32(device, backend):
    model, input = converted(Block(), device), randn(70, 32, dtype=BF16, device=device)
    run = compiled(model, backend)
    expected, seen = one_pass(model, input, run), []
    model.zero_grad()
    (found,) = torch.autograd.grad(run(input), model.up.weight, input)
    assert_same(found, expected["up.weight"])
    assert not gradients(model)
    model.up.weight.register_hook(lambda grad: grad * 2)
    model.down.weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    assert_same(one_pass(model, input, run), expected | {"up.weight": 2 * found})
    assert_same(seen, [expected["down.weight"]])


def test_main_grads_and_16_bit_gradients_are_added_to(device):
    stock, input = Block().to(device, BF16), randn(70, 32, dtype=BF16, device=device)
    expected = one_pass(converted(copy.deepcopy(stock), device), input)["up.weight"] * 2
    narrow, attached, by_hand = (fw.convert(copy.deepcopy(stock), fp8=True) for _ in range(3))
    fw.attach_main_grads(attached.parameters())
    by_hand.up.weight.main_grad = torch.zeros_like(expected)
    for model in (narrow, attached, by_hand) * 2:
        with fw.track_norm(model.up.parameters(), reread=False) as norm:
            model(input).backward(input)
    assert relative_error(narrow.up.weight.grad, expected) < ROUNDED_ONCE
    torch.testing.assert_close(attached.up.weight.grad, expected)
    torch.testing.assert_close(by_hand.up.weight.main_grad, expected)
    torch.testing.assert_close(norm.total, expected.norm())
    by_hand.up.weight.main_grad = torch.zeros(48, 16, device=device)
    with pytest.raises(ValueError, match="main_grad has shape"):
        by_hand(input).backward(input)


def test_inductor_gives_eagers_bits_at_any_token_count(device):
    """The block's other operations are exact, or rounded once, in both."""
    model = converted(Block(), device)
    run = compiled(model, "inductor", dynamic=True)
    for tokens in (70, 128, 300):
        input = randn(tokens, 32, dtype=BF16, device=device)
        found, expected = one_pass(model, input, run), one_pass(model, input)
        assert_same(found["output"], expected["output"])
        assert_same(found["up.weight"], expected["up.weight"])
        assert all(relative_error(found[name], expected[name]) < 5e-3 for name in expected)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_the_token_count_may_depend_on_data_and_be_zero(device, backend):
    """As in a loop over experts."""
    layer, input = converted(nn.Linear(32, 32), device), randn(140, 32, dtype=BF16, device=device)
    twin, rows = copy.deepcopy(layer), torch.arange(140, device=device)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        run = compiled(lambda input, chosen: layer(input[chosen]), backend)
        for tokens in (0, 130, 0, 1):
            ours, eager = (input.clone().requires_grad_() for _ in range(2))
            found, expected = run(ours, rows < tokens), twin(eager[:tokens])
            for output in (found, expected):
                output.backward(input[:tokens])
            assert_same((found, ours.grad), (expected, eager.grad))
            torch.testing.assert_close(gradients(layer), gradients(twin))


def test_double_backward_is_refused(device):
    layer = converted(nn.Linear(32, 32), device)
    input = randn(9, 32, dtype=BF16, device=device).requires_grad_()
    with pytest.raises(RuntimeError, match="create_graph=True cannot pass through"):
        torch.autograd.grad(layer(input).sum(), input, create_graph=True)


def test_unusual_calls_are_stocks(device):
    layer = converted(nn.Linear(32, 32), device)
    layer(torch.empty(0, 32, dtype=BF16, device=device)).sum().backward()
    assert not layer.weight.grad.any()
    for wrong in (randn(9, 48, dtype=BF16, device=device), randn(9, 32, device=device)):
        with pytest.raises(RuntimeError, match=r"shapes cannot be multiplied|same dtype"):
            layer(wrong)
    input = randn(9, 32, dtype=BF16, device=device)
    with torch.inference_mode():
        inferred = layer(input.clone())
    assert inferred.equal(layer(input))
    layer.double()
    assert layer(input.double()).equal(F.linear(input.double(), layer.weight, layer.bias))


@pytest.mark.gpu
def test_a_captured_pass_reads_new_inputs_and_weights():
    model, input = converted(Block(256, 512), "cuda"), randn(300, 256, dtype=BF16, device="cuda")
    graphs, outputs = [torch.cuda.CUDAGraph() for _ in range(3)], []
    with torch.cuda.stream(torch.cuda.Stream()), no_host_sync():
        one_pass(model, input)
    hidden = input.detach().requires_grad_() * 1
    torch.cuda.synchronize()
    with torch.cuda.graph(graphs[0]):
        found = one_pass(model, input)
    for graph, layer in zip(graphs[1:], (model.gate, model.up), strict=True):
        with torch.cuda.graph(graph):  # the second may not use the first's copy
            outputs.append(layer(hidden).detach())
    hidden.detach().copy_(input.normal_(std=3))
    model.up.weight.data.mul_(5)
    graphs[0].replay()
    graphs[2].replay()
    assert_same(found, one_pass(model, input))
    assert_same(outputs[1], model.up(input).detach())


@pytest.mark.gpu
def test_reduce_overhead_sums_micro_batches():
    model = converted(Block(256, 512), "cuda")
    twin, run = copy.deepcopy(model), compiled(model, "inductor", mode="reduce-overhead")
    for _ in range(5):
        input = randn(300, 256, dtype=BF16, device="cuda")
        torch.compiler.cudagraph_mark_step_begin()
        for each in (run, twin):
            each(input).backward(input)
    for ours, eager in zip(model.parameters(), twin.parameters(), strict=True):
        assert relative_error(ours.grad, eager.grad) < 5e-3
