"""Layers with a forward of their own fuse where they multiply by their weight, and only there."""

import contextlib
import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from small_models import small_model
from torch import nn
from torch.utils.checkpoint import checkpoint

import fused_wgrad as fw

from helpers import BF16, FP32, FP64, product, randn, relative_error


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def hooked(tensor):
    tensor.register_hook(lambda gradient: gradient * 3)
    return tensor


def node_hooked(tensor):
    tensor.grad_fn.register_prehook(lambda gradients: (gradients[0] * 3,))
    return tensor


def rounded_unseen(weight):
    weight = weight.clone()
    with torch.no_grad():
        return weight.mul_(8).round_()


FUSED = {
    "functional": lambda m, x: F.linear(x, m.weight, m.bias),
    "by name": lambda m, x: F.linear(x, bias=m.bias, weight=m.weight),
    "super": lambda m, x: 2 * nn.Linear.forward(m, x),
    "T": lambda m, x: x @ m.weight.T + m.bias,
    "t": lambda m, x: torch.matmul(x, m.weight.t()),
    "transpose": lambda m, x: x[0].mm(m.weight.transpose(-1, 0)),
    "not transposed": lambda m, x: x @ m.weight.transpose(0, 0),
    "as it is": lambda m, x: x @ m.weight,
    "addmm": lambda m, x: torch.addmm(m.bias, x[0], m.weight.mT),
    "einsum": lambda m, x: torch.einsum("...i,oi->...o", x, m.weight),
    "einsum of the transpose": lambda m, x: torch.einsum("abi, io -> abo", x, m.weight),
    "idle cast": lambda m, x: F.linear(x, m.weight.to(x.dtype), m.bias.to(x.dtype)),
    "cast": lambda m, x: F.linear(x.float(), m.weight.float(), m.bias.float()),
    "transposed cast": lambda m, x: x.float() @ m.weight.float().T.contiguous().T.T,
    "cast, as it is": lambda m, x: x.float() @ m.weight.float(),
    "reshape": lambda m, x: F.linear(x[..., :4], m.weight.view(16, 4)),
    "straight through": lambda m, x: F.linear(x, rounded_unseen(m.weight), m.bias),
    "twice": lambda m, x: F.linear(x, m.weight) @ m.weight.T,
}
NOT_FUSED = {
    "scaled": lambda m, x: F.linear(x, m.weight / 2, m.bias),
    "scaled in place": lambda m, x: F.linear(x, m.weight.clone().mul_(2)),
    "a slice": lambda m, x: F.linear(x, m.weight[2:]),
    "reshaped transpose": lambda m, x: F.linear(x[..., :4], m.weight.T.reshape(16, 4)),
    "another backward": lambda m, x: F.linear(x, Reversed.apply(m.weight)),
    "hooked": lambda m, x: x @ hooked(m.weight.t()),
    "hooked on the way": lambda m, x: x @ hooked(m.weight.clone()).t(),
    "hooked at its node": lambda m, x: x @ node_hooked(m.weight.t()),
    "checkpointed within": lambda m, x: checkpoint(F.linear, x, m.weight, use_reentrant=False),
    "detached": lambda m, x: x @ m.weight.detach().T + m.weight.sum(),
    "another einsum": lambda m, x: torch.einsum("abi,ii->abi", x, m.weight),
    "einsum with a vector": lambda m, x: torch.einsum("abi,o->abo", x, m.weight[0]),
    "einsum with a number": lambda m, x: torch.einsum(",io->o", x.mean(), m.weight),
}


class Custom(nn.Linear):
    def forward(self, input):
        return (FUSED | NOT_FUSED)[self.way](self, input)


def twins(way, device="cpu", dtype=FP32):
    stock = Custom(8, 8, device=device, dtype=dtype)
    stock.way = way
    return stock, pickle.loads(pickle.dumps(fw.convert(copy.deepcopy(stock))))


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def checkpointed(layer):
    return lambda input: checkpoint(layer, input, use_reentrant=False)


RUNS = {
    "eager": lambda layer: layer,
    "checkpointed": checkpointed,
    "compiled": compiled,
    "compiled and checkpointed": lambda layer: compiled(checkpointed(layer)),
}


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("way", FUSED | NOT_FUSED)
def test_only_products_with_the_weight_are_fused(device, way, run):
    if "hooked" in way and run != "eager":
        run = "checkpointed"  # stock's does not compile either
    stock, fused = twins(way, device, FP64 if "cast" not in way else BF16)
    fw.convert(fused, grad_dtype=FP32)
    inputs = [randn(3, 5, 8, device=device).to(stock.weight.dtype).requires_grad_()]
    inputs.append(inputs[0].detach().requires_grad_())
    calls = stock, RUNS[run](fused)
    with fw.report(fused) as report:
        for _ in range(2):
            outputs = [call(input) for call, input in zip(calls, inputs, strict=True)]
            sum(output.square().sum() for output in outputs).backward()
    torch.testing.assert_close(*outputs)
    for theirs, ours in (inputs, *zip(stock.parameters(), fused.parameters(), strict=True)):
        assert (ours.grad is None) == (theirs.grad is None)
        if ours.grad is not None:
            assert relative_error(ours.grad, theirs.grad) < (2**-7 if "cast" in way else 1e-12)
    assert (report.fused_share > 0.85) == (way in FUSED), str(report)


class Casting(nn.Linear):
    def forward(self, input):
        return F.linear(input, self.weight.to(input.dtype))


@pytest.mark.parametrize("run", RUNS)
def test_a_cast_weights_gradient_is_not_rounded(device, run):
    layer = fw.convert(Casting(64, 32, bias=False, device=device))
    input, grad_output = (randn(48, n, dtype=BF16, device=device) for n in (64, 32))
    call = RUNS[run](layer)
    for _ in range(2):
        (output := call(input)).backward(grad_output)
    assert torch.equal(output, F.linear(input, layer.weight.bfloat16()))
    assert relative_error(layer.weight.grad, 2 * product(input, grad_output)) < 1e-6


@pytest.mark.parametrize("way", ["T", "cast", "reshape", "straight through"])
@pytest.mark.parametrize("use", ["autocast", "second derivative", "torch.func"])
def test_other_uses_match_stock(device, way, use):
    input, gradients = randn(3, 5, 8, device=device).requires_grad_(), []
    for layer in twins(way, device):
        with torch.autocast(device, BF16, enabled=use == "autocast"):
            loss = (torch.vmap(layer) if use == "torch.func" else layer)(input).square().sum()
        if use == "second derivative":
            firsts = torch.autograd.grad(loss, (input, layer.weight), create_graph=True)
            loss = sum(first.square().sum() for first in firsts)
        loss.backward()
        gradients.append(layer.weight.grad)
    assert relative_error(*gradients) < (2**-7 if use == "autocast" else 1e-5)


@pytest.mark.parametrize("when", ["in forward", "after it"])
def test_a_hook_that_would_be_skipped_raises(when):
    class Late(nn.Linear):
        def forward(self, input):
            self.kept = self.change(self.weight)
            output = input @ self.kept.t()
            if when == "in forward":
                hooked(self.kept)
            return output

    def call():
        output = layer(torch.ones(2))
        if when == "after it":
            hooked(layer.kept)
        return output

    layer = fw.convert(Late(2, 2))
    layer.change = torch.neg
    call().sum().backward()
    assert layer.weight.grad.eq(-3).all()
    layer.change = torch.clone
    with pytest.raises(RuntimeError, match="before the product"):
        call()


def test_a_copy_of_the_weight_from_before_the_call_is_left_to_autograd():
    class Cached(nn.Linear):
        def forward(self, input):
            return input @ self.matrix

    layer = fw.convert(Cached(2, 2))
    layer.matrix = hooked(layer.weight.t())
    layer(torch.ones(2)).sum().backward()
    assert layer.weight.grad.eq(3).all()


def test_a_layer_wrapped_since_it_was_converted_takes_new_options(capsys):
    layer = fw.convert(nn.Linear(2, 2))
    inner = layer.forward
    layer.forward = lambda input: 2 * inner(input)
    fw.convert(layer, fuse_compiled=False, verbose=True)
    assert capsys.readouterr().out == "Linear: converted\n" and not layer._fuses_compiled


@pytest.mark.parametrize("run", ["eager", "compiled"])
@pytest.mark.parametrize("stock", [nn.Linear, Casting, nn.Embedding])
def test_a_forward_wrapped_on_the_instance_fuses_until_unconvert(stock, run):
    layer = stock(4, 4)
    inner = layer.forward
    layer.forward = wrapper = lambda input: 2 * inner(input)
    input = torch.arange(4) if stock is nn.Embedding else torch.eye(4)
    for change, share in ((fw.convert, 1), (fw.convert, 1), (fw.unconvert, 0)):
        layer.zero_grad()
        with fw.report(change(layer)) as report:
            RUNS[run](layer)(input).sum().backward()
        assert report.fused_share == share and layer.weight.grad.eq(2).all()
    assert type(layer) is stock and layer.forward is wrapper


def conv1d(outputs, inputs):
    return pytest.importorskip("transformers.pytorch_utils").Conv1D(outputs, inputs)


@pytest.mark.parametrize("run", ["eager", "compiled"])
@pytest.mark.parametrize("make", [nn.Linear, Casting, nn.Embedding, conv1d, nn.MultiheadAttention])
def test_a_wrapper_that_holds_our_forward_gets_stocks_after_unconvert(make, run):
    stock = make(4, 4)
    layer = fw.convert(copy.deepcopy(stock))
    inner = layer.forward
    layer.forward = lambda *inputs: inner(*inputs)
    inputs = [torch.arange(4) if make is nn.Embedding else torch.eye(4)]
    inputs *= 3 if make is nn.MultiheadAttention else 1
    for change, fuses in ((lambda layer: layer, True), (fw.unconvert, False)):
        with fw.report(change(layer)) as report:
            for model in (stock, RUNS[run](layer)):
                model(*inputs)[0].sum().backward()
        assert (report.fused_share > 0) == fuses
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (layer, stock)))


class Stacked(nn.Linear):
    """Keeps several projections in one 3-d weight, and multiplies in another method."""

    def __init__(self, inputs, outputs, count=1):
        super().__init__(inputs, count * outputs, bias=False)
        if count > 1:
            self.weight = nn.Parameter(self.weight.detach().unflatten(0, (count, outputs)))

    def forward(self, input):
        return self.project(input, self.weight).unflatten(-1, self.weight.shape[:-1])

    def project(self, input, weight):
        return F.linear(input, weight.flatten(0, -2))


class Table(nn.Embedding):
    def forward(self, ids):
        return F.embedding(ids, self.weight, self.padding_idx, self.max_norm)


class Block(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.norms = nn.ModuleList([nn.RMSNorm(width), nn.RMSNorm(width)])
        self.qkv, self.out = Stacked(width, 3 * width), Stacked(width, width)
        self.up, self.down = Stacked(width, inner, 2), Stacked(inner, width)

    def forward(self, x):
        x = x + self.out(F.scaled_dot_product_attention(*self.qkv(self.norms[0](x)).chunk(3, -1)))
        gate, value = self.up(self.norms[1](x)).unbind(-2)
        return x + self.down(F.silu(gate) * value)


@pytest.mark.parametrize("run", ["eager", "compiled"])
def test_a_llama_written_as_torchtitan_writes_its_own(device, run):
    layers = Table(2048, 256, 3), Block(256, 768), nn.RMSNorm(256), Stacked(256, 2048)
    stock, ids = nn.Sequential(*layers).to(device), torch.arange(12, device=device).view(2, 6)
    fused = fw.convert(copy.deepcopy(stock))
    with fw.report(fused) as report:
        for model in (stock, RUNS[run](fused)) * 2:
            F.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
    assert report.fused_share > 0.99
    for ours, theirs in zip(fused.parameters(), stock.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 1e-5


def test_a_stacked_main_grad_may_have_any_strides_but_not_any_shape():
    layer = fw.convert(Stacked(4, 3, 2))
    layer.weight.main_grad = torch.ones(3, 2, 4).transpose(0, 1)
    layer(torch.ones(5, 4)).sum().backward()
    assert layer.weight.main_grad.eq(6).all()
    layer.weight.main_grad = torch.ones(2, 2, 3, 4)
    with pytest.raises(ValueError, match="main_grad has shape"):
        layer(torch.ones(5, 4)).sum().backward()


def test_a_quantized_subclass_is_left_alone(capsys):
    layer = Casting(2, 2)
    layer.weight = nn.Parameter(torch.ones(2, 2, dtype=torch.int8), requires_grad=False)
    fw.convert(nn.Sequential(layer, nn.Linear(2, 2)), verbose=True)
    assert type(layer) is Casting and "its weight is torch.int8" in capsys.readouterr().out


@pytest.mark.parametrize("tied", [False, True])
def test_a_resized_head_is_converted(tied):
    pytest.importorskip("transformers")
    model = small_model("llama", tie_word_embeddings=tied).bfloat16()
    model = copy.deepcopy(fw.convert(model, grad_dtype=FP32))
    model.resize_token_embeddings(model.config.vocab_size + 8, mean_resizing=False)
    with fw.report(model) as report:
        model(input_ids=(ids := torch.arange(8)[None]), labels=ids).loss.backward()
    assert "lm_head" not in str(report) and report.fused_share > 0.97
    assert {parameter.grad.dtype for parameter in model.parameters()} == {FP32}
    assert b"fused_wgrad" not in pickle.dumps(fw.unconvert(model))


@pytest.mark.parametrize("way", ["break", "raise"])
def test_a_graph_break_or_an_error_leaves_no_mode_behind(way):
    class Interrupted(nn.Linear):
        def forward(self, input):
            output = input @ self.weight.T
            torch._dynamo.graph_break()
            return output + {"break": 1}[way]

    layer = fw.convert(Interrupted(2, 2, bias=False))
    torch.compiler.reset()
    with fw.report(layer) as report, contextlib.suppress(KeyError):
        torch.compile(layer, backend="aot_eager")(torch.ones(2)).sum().backward()
    assert report.fused_share == (way == "break")
    assert not torch.overrides.has_torch_function((layer.weight,))
