"""The optimizers under test, and small things to train with them."""

import contextlib
import io
import sys

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import fused_wgrad as fw

from helpers import BF16


def _wrapped(**inner_options):
    def build(parameters, *, max_norm=None, loss_scale=None, shard_group=None, **settings):
        inner = torch.optim.AdamW(parameters, **settings, **inner_options)
        return fw.MasterWeights(
            inner, max_norm=max_norm, loss_scale=loss_scale, shard_group=shard_group
        )

    return build


# Each takes the arguments of fw.AdamW.
BUILDERS = {
    "AdamW": fw.AdamW,
    "MasterWeights": _wrapped(),
    "MasterWeights-fused": _wrapped(fused=True),
}


def over(*names):
    return pytest.mark.parametrize("build", [BUILDERS[name] for name in names], ids=names)


both = over("AdamW", "MasterWeights")

# With these, a step moves a weight by lr * g / (|g| + 1): by a half, for a gradient of 1.
MEMORYLESS = {"lr": 1.0, "betas": (0.0, 0.0), "eps": 1.0, "weight_decay": 0.0}


def full(value, device="cpu", dtype=BF16, shape=(4,)):
    return nn.Parameter(torch.full(shape, value, dtype=dtype, device=device))


def network(device="cpu", dtype=BF16):
    layers = nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 8)
    return fw.convert(nn.Sequential(*layers).to(device, dtype))


def loss_of(model, input):
    return model(input.to(model[0].weight.dtype)).float().square().mean()


def train(model, optimizer, inputs):
    for input in inputs:
        for half in input.chunk(2):
            optimizer.scale(loss_of(model, half)).backward()
        optimizer.step()
        optimizer.zero_grad()


def masters(model, optimizer):
    return [optimizer.master(parameter) for parameter in model.parameters()]


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)


def checkpoint_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def in_groups(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def give_gradients(model, seed):
    """They depend on the seed alone, so that models of any dtype can stay in step."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.grad = torch.randn(parameter.shape, generator=generator).to(parameter.device)


def step_on(model, optimizer, seeds):
    for seed in seeds:
        give_gradients(model, seed)
        optimizer.step()
        optimizer.zero_grad()


def interrupt(call, line):
    """Ctrl-C at the `line`th line that `call` runs in our optimizers. False if it ended first."""

    def trace(frame, event, _):
        nonlocal line
        if not frame.f_globals.get("__name__", "").startswith("fused_wgrad._optim"):
            return None
        line -= event == "line"
        if line == 0:
            raise KeyboardInterrupt
        return trace

    # It may land between `with no_grad()` and that block's end.
    with torch.enable_grad(), contextlib.suppress(KeyboardInterrupt):
        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            call()
        finally:
            sys.settrace(previous)
    return line <= 0
