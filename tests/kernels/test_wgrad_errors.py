"""Wrong arguments raise, name the argument, and leave every output as it was."""

import itertools
import random

import pytest
import torch

import fused_wgrad as fw
from fused_wgrad._kernels import _overlap

from helpers import BF16, FP16, FP32, assert_matches, operands, product

CASES = {
    "main_grad has shape \\(8, 16\\)": lambda a: {"main_grad": a["main_grad"].T},
    "main_grad has dtype torch.float16": lambda a: {"main_grad": a["main_grad"].to(FP16)},
    "main_grad is on meta": lambda a: {"main_grad": a["main_grad"].to("meta")},
    "main_grad is a NoneType": lambda a: {"main_grad": None},
    "main_grad is sparse": lambda a: {"main_grad": a["main_grad"].to_sparse()},
    "main_grad overlaps itself": lambda a: {"main_grad": a["main_grad"][:1].expand(16, 8)},
    "main_grad overlaps input": lambda a: {"input": a["main_grad"].view(BF16)[:4, :8]},
    "main_grad overlaps grad_output": lambda a: {"grad_output": a["main_grad"].view(BF16)[-4:]},
    "bias_grad overlaps sq_norm": lambda a: {"sq_norm": a["bias_grad"][-1]},
    "main_grad overlaps bias_grad": lambda a: {"bias_grad": a["main_grad"][:, 3]},
    "main_grad overlaps sq_norm": lambda a: {"sq_norm": a["main_grad"][15, 7]},
    "input has shape \\(3, 8\\)": lambda a: {"input": a["input"][:3]},
    "input has shape \\(\\)": lambda a: {"input": a["input"][0, 0]},
    "input has dtype torch.int32": lambda a: {"input": a["input"].int()},
    "grad_output has dtype torch.float32": lambda a: {"grad_output": a["grad_output"].float()},
    "grad_output is on meta": lambda a: {"grad_output": a["grad_output"].to("meta")},
    "bias_grad has shape \\(15,\\)": lambda a: {"bias_grad": a["bias_grad"][1:]},
    "sq_norm has shape \\(2,\\)": lambda a: {"sq_norm": a["sq_norm"].repeat(2)},
    "sq_norm has dtype torch.bfloat16": lambda a: {"sq_norm": a["sq_norm"].to(BF16)},
    "backend is 'fast'": lambda a: {"backend": "fast"},
    "sm_margin is -1": lambda a: {"sm_margin": -1},
}


@pytest.mark.parametrize("message", CASES)
def test_wrong_argument_raises_before_writing(device, message):
    arguments = dict(
        zip(("input", "grad_output", "main_grad"), operands(4, 16, 8, device), strict=True)
    )
    arguments.update(bias_grad=torch.ones(16, device=device), sq_norm=torch.ones(1, device=device))
    fw.wgrad_accumulate(**arguments)  # loads the extension, which then sees each call first
    before = {name: tensor.clone() for name, tensor in arguments.items()}
    with pytest.raises((TypeError, ValueError), match=message):
        fw.wgrad_accumulate(**arguments | CASES[message](arguments))
    torch.testing.assert_close(arguments, before, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["blaslt", "sm90"])
def test_named_backend_raises_on_the_cpu(backend):
    with pytest.raises(RuntimeError, match=f"backend='{backend}' cannot run"):
        fw.wgrad_accumulate(*operands(8, 8, 8, "cpu"), backend=backend)


def test_interleaved_views_of_one_buffer_are_accepted(device):
    input, grad_output, main_grad = torch.randn(8, 24, device=device).split(8, dim=1)
    expected = main_grad + product(input, grad_output)
    fw.wgrad_accumulate(input, grad_output, main_grad)
    assert_matches(main_grad, expected, FP32)


def test_overlap_agrees_with_listing_the_bytes():
    draw = random.Random(0)
    buffer = torch.zeros(400)

    def view():
        rank = draw.randint(0, 3)
        sizes = [draw.randint(1, 4) for _ in range(rank)]
        strides = [draw.randint(0, 12) for _ in range(rank)]
        return buffer.view(draw.choice([FP32, BF16])).as_strided(
            sizes, strides, draw.randint(0, 20)
        )

    def bytes_of(tensor):
        size = tensor.element_size()
        return [
            tensor.data_ptr()
            + size * sum(i * s for i, s in zip(index, tensor.stride(), strict=True))
            + byte
            for index in itertools.product(*map(range, tensor.shape))
            for byte in range(size)
        ]

    for _ in range(3000):
        a, b = view(), view()
        assert _overlap.overlap(a, b) == bool(set(bytes_of(a)) & set(bytes_of(b)))
        assert not _overlap.overlap(a, b) or (0, 1) in _overlap.suspects({0: a, 1: b, 2: view()})
        assert _overlap.overlaps_itself(a) == (len(set(bytes_of(a))) < len(bytes_of(a)))


@pytest.mark.parametrize("shape", [(8, 2000), (3, 4, 2000)])
def test_columns_of_one_buffer_are_not_compared_pair_by_pair(shape):
    buffer = torch.zeros(shape)
    columns = dict(enumerate(buffer.split(2, dim=-1)))
    assert not list(_overlap.suspects(columns))
    assert list(_overlap.suspects(columns | {1000: buffer[1:, ..., 7]})) == [(3, 1000)]


def test_an_inference_tensor_that_torch_cannot_write_raises_first(device):
    input, grad_output, main_grad = operands(4, 16, 8, device)
    before = main_grad.clone()
    with torch.inference_mode():
        sq_norm = torch.ones(1, device=device)
    with pytest.raises(ValueError, match="sq_norm is an inference tensor"):
        fw.wgrad_accumulate(input, grad_output, main_grad, sq_norm=sq_norm, backend="reference")
    assert torch.equal(main_grad, before)
