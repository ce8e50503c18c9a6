"""With operands of ones, each element of a gradient counts the tokens that were summed.

cuBLASLt has left out the last few tokens when they exceed a multiple of 64 by 1 to 16.
"""

import random

import pytest
import torch

import fused_wgrad as fw

from helpers import BF16, ENGINES, FP16, FP32, PORTABLE, SM90, laid_out

SHAPES = [(16, 4096), (4096, 16), (768, 768), (1024, 1024), (64, 2048), (2304, 768), (320, 1280)]
MOST_TOKENS = 17000


def ragged_counts(device, seed, count=24):
    draw = random.Random(repr(seed))
    if device == "cpu":
        return [1, 65, 64 * draw.randint(2, 5) + draw.randint(1, 63)]
    grains = (draw.randint(1, MOST_TOKENS // 64 - 1) for _ in range(count))
    return [8193, *(64 * each + draw.choice([1, 2, 8, 16, draw.randint(1, 63)]) for each in grains)]


def ones(shape, device, dtype=BF16):
    """An input and a grad_output."""
    tokens = 400 if device == "cpu" else MOST_TOKENS
    return [torch.ones(tokens, size, dtype=dtype, device=device) for size in shape[::-1]]


@pytest.mark.parametrize("engine", [*ENGINES, SM90])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_into_fp32_with_a_bias(engine, shape, dtype):
    device, backend = engine
    input, grad_output = ones(shape, device, dtype)
    for call, tokens in enumerate(ragged_counts(device, (engine, shape, dtype), 48)):
        main_grad, bias_grad = torch.ones(shape, device=device), torch.ones(shape[0], device=device)
        overwrite = call % 3 == 0
        options = {"bias_grad": bias_grad if call % 2 else None, "overwrite": overwrite}
        fw.wgrad_accumulate(
            input[:tokens], grad_output[:tokens], main_grad, backend=backend, **options
        )
        assert main_grad.eq(tokens + (not overwrite)).all(), tokens
        assert call % 2 == 0 or bias_grad.eq(tokens + (not overwrite)).all(), tokens


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16, 4096), (768, 768)], ids=str)
def test_a_run_of_consecutive_counts(shape):
    input, grad_output = ones(shape, "cuda")
    for tokens in range(7900, 9000):
        main_grad = torch.zeros(shape, device="cuda")
        fw.wgrad_accumulate(input[:tokens], grad_output[:tokens], main_grad)
        assert main_grad.eq(tokens).all(), tokens


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("shape", SHAPES[:4], ids=str)
@pytest.mark.parametrize("overwrite", [False, True])
def test_into_16_bits(engine, shape, overwrite):
    """A count would be rounded, so the tokens cancel, all but the last."""
    device, backend = engine
    input, grad_output = ones(shape, device)
    for tokens in ragged_counts(device, (engine, shape, overwrite)):
        signed = grad_output[:tokens].clone()
        signed[: (tokens - 1) // 2] = -1
        main_grad = input.new_zeros(shape)
        fw.wgrad_accumulate(input[:tokens], signed, main_grad, overwrite=overwrite, backend=backend)
        assert main_grad.eq(2 - tokens % 2).all(), tokens


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("shape", [(17, 4099), (769, 771)], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "offset", "every_other"])
def test_odd_sizes_and_layouts(engine, shape, layout):
    device, backend = engine
    input, grad_output = (laid_out(operand, layout) for operand in ones(shape, device))
    for tokens in ragged_counts(device, (engine, shape, layout)):
        main_grad = laid_out(torch.zeros(shape, device=device), layout)
        fw.wgrad_accumulate(input[:tokens], grad_output[:tokens], main_grad, backend=backend)
        assert main_grad.eq(tokens).all(), tokens


@pytest.mark.parametrize("engine", [*ENGINES, PORTABLE, SM90])
@pytest.mark.parametrize("shape", SHAPES[:3], ids=str)
def test_groups(engine, shape):
    device, backend = engine
    input, grad_output = ones(shape, device)
    for tokens in ragged_counts(device, (engine, shape)):
        main_grad, ends = torch.zeros(2, *shape, device=device), [tokens, len(input)]
        fw.grouped_wgrad_accumulate(input, grad_output, main_grad, ends, backend=backend)
        assert main_grad[0].eq(tokens).all() and main_grad[1].eq(len(input) - tokens).all(), tokens


@pytest.mark.parametrize("shape", SHAPES[:4], ids=str)
@pytest.mark.parametrize("route", ["backward", "autograd.grad", "create_graph"])
@pytest.mark.parametrize("computed", [BF16, FP32], ids=str)
def test_layers(device, shape, route, computed):
    layer = fw.Linear(*shape[::-1], device=device)
    input, grad_output = ones(shape, device, computed)
    for tokens in ragged_counts(device, (shape, route, computed)):
        with torch.autocast(device, BF16, enabled=computed is BF16):
            output = layer(input[:tokens])
        if route == "backward":
            layer.zero_grad()
            output.backward(grad_output[:tokens])
            gradients = [layer.weight.grad, layer.bias.grad]
        else:
            gradients = torch.autograd.grad(
                output,
                [*layer.parameters()],
                grad_output[:tokens],
                create_graph=route != "autograd.grad",
            )
        assert all(gradient.eq(tokens).all() for gradient in gradients), tokens
