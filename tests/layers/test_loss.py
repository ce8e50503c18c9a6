"""linear_cross_entropy against fp64."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fused_wgrad as fw
from fused_wgrad._layers import _loss

from helpers import BF16, FP16, FP32, FP64, no_host_sync, randn, relative_error


def problem(device, dtype=FP32, tokens=(3, 100), classes=203, width=24):
    """The input, the weight, the bias and the target, of which some is ignored."""
    input = randn(*tokens, width, dtype=dtype, device=device).requires_grad_()
    weight = nn.Parameter(randn(classes, width, dtype=dtype, device=device) / 4)
    bias = nn.Parameter(randn(classes, dtype=dtype, device=device))
    if dtype in (BF16, FP16):
        weight.grad_dtype = bias.grad_dtype = FP32
    target = torch.randint(classes, tokens, device=device)
    target.view(-1)[1::7] = -100
    return input, weight, bias, target


def fused(input, weight, bias, target, **options):
    return fw.linear_cross_entropy(input, weight, target, linear_bias=bias, **options)


def stock(input, weight, bias, target, softcap=None, **options):
    logits = F.linear(input, weight, bias)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    loss = F.cross_entropy(logits.reshape(-1, len(weight)), target.reshape(-1), **options)
    return loss.view(target.shape) if loss.dim() else loss


def check(input, weight, bias, target, run=fused, dtype=None, passes=1, **options):
    leaves = [input, weight, bias]
    exact = [t if t is None else t.detach().double().requires_grad_() for t in leaves]
    expected, loss = stock(*exact, target, **options), run(*leaves, target, **options)
    assert (loss.dtype, loss.shape) == (FP64 if input.dtype is FP64 else FP32, expected.shape)
    # Large enough that fp16's gradients do not underflow.
    grad_loss = 64 + 8 * torch.rand_like(loss)
    expected.backward(passes * grad_loss.double())
    for _ in range(passes):
        loss.backward(grad_loss, retain_graph=True)
    tolerance = max(2 * torch.finfo(dtype or input.dtype).eps, 2e-6)
    assert relative_error(loss.detach(), expected.detach()) < tolerance
    for leaf, twin in zip(leaves, exact, strict=True):
        if leaf is not None and leaf.requires_grad:
            assert relative_error(leaf.grad, twin.grad) < tolerance
        elif leaf is not None:
            assert leaf.grad is None


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(_loss, "SMALL_BYTES", 0)
    monkeypatch.setattr(_loss, "KEPT_BYTES", 0)
    monkeypatch.setattr(_loss, "CHUNK_BYTES", 0)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32, FP64], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reduction": "sum", "label_smoothing": 0.1},
        {"reduction": "none", "softcap": 2.0},
    ],
    ids=str,
)
@pytest.mark.parametrize("classes", [203, 256])  # a GPU takes the second as two layers
def test_each_reduction_and_option(device, dtype, options, classes):
    check(*problem(device, dtype, classes=classes), **options)


@pytest.mark.parametrize("classes", [2, 63, 64, 4097, 50257])
def test_any_vocabulary(device, classes):
    input, weight, _, target = problem(device, BF16, (70,), classes)
    check(input, weight, None, target.clamp(min=0), ignore_index=1)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_chunks(device, dtype, small_chunks):
    check(*problem(device, dtype), reduction="none")


def test_chunks_round_a_16_bit_gradient_once(device, small_chunks):
    input, weight, _, target = problem(device, BF16, (2000,))
    narrow = nn.Parameter(weight.detach())
    for each in (weight, narrow):
        fused(input, each, None, target).backward()
    assert torch.equal(narrow.grad, weight.grad.bfloat16())


def test_autocast(device):
    check(*problem(device), torch.autocast(device, BF16)(fused), dtype=BF16)


@pytest.mark.parametrize("frozen", range(3))
def test_a_frozen_argument(device, frozen):
    arguments = problem(device)
    arguments[frozen].requires_grad_(False)
    check(*arguments)


def test_a_second_backward(device):
    check(*problem(device, BF16), passes=2)


def test_checkpointed_and_hooked(device):
    arguments = problem(device, BF16)
    arguments[1].register_hook(lambda gradient: gradient)
    check(*arguments, lambda *each: checkpoint(fused, *each, use_reentrant=False))


def test_strided_arguments(device):
    input, weight, bias, target = problem(device, BF16)
    input = input.detach().transpose(0, 1).requires_grad_()
    weight.data = weight.data.T.contiguous().T
    check(input, weight, bias, target.T, reduction="none")


@pytest.mark.parametrize("chunked", [False, True])
def test_compiles_into_one_graph(device, chunked, request):
    if chunked:
        request.getfixturevalue("small_chunks")
    torch.compiler.reset()
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    input, weight, bias, target = problem(device, BF16)
    check(input, weight, bias, target, compiled, softcap=3.0)
    assert not torch.equal(weight.grad, weight.grad.bfloat16().float())


@pytest.mark.parametrize("tokens", [(0,), (5,), ()], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_no_token_counts(device, tokens, reduction):
    *leaves, target = problem(device, tokens=tokens)
    target.fill_(-100)
    loss = fused(*leaves, target, reduction=reduction)
    torch.testing.assert_close(
        loss, stock(*leaves, target, reduction=reduction).view(loss.shape), equal_nan=True
    )
    loss.sum().backward()
    assert not any(leaf.grad.any() for leaf in leaves)


def test_forward_writes_no_gradient_and_a_changed_weight_is_noticed(device):
    input, weight, bias, target = problem(device)
    loss = fused(input, weight, bias, target)
    assert weight.grad is None
    with torch.no_grad():
        assert torch.equal(fused(input, weight, bias, target), loss)
        weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_first_and_second_derivatives(device):
    *leaves, target = problem(device, FP64, (4,), 5, 3)

    def run(*leaves):
        return fused(*leaves, target, softcap=2.0, label_smoothing=0.1)

    assert torch.autograd.gradcheck(run, leaves, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(run, leaves)
    assert leaves[1].grad is None


def test_no_tensor_is_as_large_as_fp32_logits():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                sizes.append(result.untyped_storage().nbytes())
            return result

    arguments = problem("cpu", BF16, (512,), 32768, 8)
    with Watch():
        fused(*arguments).backward()
    assert max(sizes) == 512 * 32768 * 2


@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (ValueError, "input has shape", lambda a: {"target": a["target"][:2]}),
        (ValueError, "input has shape", lambda a: {"linear_weight": a["linear_weight"].T}),
        (ValueError, "linear_weight has shape", lambda a: {"linear_weight": a["input"]}),
        (ValueError, "linear_bias has shape", lambda a: {"linear_bias": torch.ones(2)}),
        (TypeError, "input has dtype", lambda a: {"input": a["input"].half()}),
        (TypeError, "target has dtype", lambda a: {"target": a["target"].float()}),
        (ValueError, "reduction is", lambda a: {"reduction": "max"}),
        (ValueError, "label_smoothing is", lambda a: {"label_smoothing": 2}),
        (ValueError, "softcap is", lambda a: {"softcap": 0}),
        (IndexError, "out of bounds", lambda a: {"target": a["target"].clamp(min=203)}),
        (IndexError, "out of bounds", lambda a: {"ignore_index": 0}),
    ],
)
def test_a_wrong_argument_raises(error, message, change):
    input, weight, _, target = problem("cpu")
    arguments = {"input": input, "linear_weight": weight, "target": target}
    with pytest.raises(error, match=message):
        fw.linear_cross_entropy(**arguments | change(arguments))


BAD_TARGET = """
import torch, fused_wgrad as fw
input, target = torch.ones(2, 8, device="cuda"), torch.tensor([0, 2**40], device="cuda")
print(fw.linear_cross_entropy(input, input, target).item())
"""


@pytest.mark.gpu
def test_a_target_out_of_range_trips_a_device_assertion():
    ran = subprocess.run([sys.executable, "-c", BAD_TARGET], capture_output=True, text=True)
    assert ran.returncode != 0
    assert "a target is out of bounds" in ran.stdout + ran.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("chunked", [False, True])
def test_extra_memory_and_no_host_sync(chunked, request):
    if chunked:
        request.getfixturevalue("small_chunks")
    arguments = problem("cuda", BF16, (4096,), 32000, 64)
    for _ in range(2):  # tunes the GEMMs that make the gradient and add to it
        fused(*arguments).backward()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with no_host_sync():
        fused(*arguments).backward()
    share = (torch.cuda.max_memory_allocated() - before) / (4096 * 32000 * 2)
    assert share < (0.3 if chunked else 1.3)


@pytest.mark.gpu
@pytest.mark.parametrize("classes", [203, 256])
def test_a_captured_graph_follows_new_targets(classes):
    input, weight, bias, target = problem("cuda", BF16, classes=classes)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        fused(input, weight, bias, target).backward()
    graph = torch.cuda.CUDAGraph()
    weight.grad = bias.grad = input.grad = None
    with torch.cuda.graph(graph):
        fused(input, weight, bias, target).backward()
    target.random_(203)
    graph.replay()
    exact = [leaf.detach().double().requires_grad_() for leaf in (input, weight, bias)]
    stock(*exact, target).backward()
    assert relative_error(weight.grad, exact[1].grad) < 2**-6
