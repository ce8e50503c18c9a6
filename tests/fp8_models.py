"""FP8 layers of any size, and what they should compute, in fp64."""

import contextlib

import torch
from torch import nn

from fused_wgrad._kernels._fp8 import dtype_on
from fused_wgrad._layers import _fp8


@contextlib.contextmanager
def any_width():
    before, _fp8.LEAST_WIDTH = _fp8.LEAST_WIDTH, 0
    try:
        yield
    finally:
        _fp8.LEAST_WIDTH = before


def rounded(tensor):
    values, format = tensor.detach().float(), dtype_on(tensor.device)
    factor = (torch.finfo(format).max / values.abs().max().double()).float()
    return (values * factor).to(format).double() / factor.double()


def products(input, weight, grad_output):
    """The output less the bias, the input's gradient and the weight's."""
    x, w, dy = map(rounded, (input, weight, grad_output))
    return x @ w.T, dy @ w, dy.reshape(-1, len(w)).T @ x.reshape(-1, w.shape[1])


class Block(nn.Module):
    """A gated feed-forward block, whose first two layers share their input."""

    def __init__(self, width=32, inner=48):
        super().__init__()
        self.gate, self.up = nn.Linear(width, inner), nn.Linear(width, inner, bias=False)
        self.down = nn.Linear(inner, width)

    def forward(self, x):
        hidden = x * 2
        return x + self.down(self.gate(hidden).relu() * self.up(hidden))
