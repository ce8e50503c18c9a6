"""The optimizers under test, and small things to train with them."""

import pytest
import torch
from torch import nn

import fused_wgrad as fw

from helpers import BF16


def _wrapped(wrapper, **inner_options):
    def build(parameters, *, max_norm=None, loss_scale=None, shard_group=None, **settings):
        inner = torch.optim.AdamW(parameters, **settings, **inner_options)
        sharded = {} if shard_group is None else {"shard_group": shard_group}
        return wrapper(inner, max_norm=max_norm, loss_scale=loss_scale, **sharded)

    return build


# Each takes the arguments of fw.AdamW.
BUILDERS = {
    "AdamW": fw.AdamW,
    "MasterWeights": _wrapped(fw.MasterWeights),
    "MasterWeights-fused": _wrapped(fw.MasterWeights, fused=True),
    "MixedPrecisionOptimizer": _wrapped(fw.MixedPrecisionOptimizer),
}


def over(*names):
    return pytest.mark.parametrize("build", [BUILDERS[name] for name in names], ids=names)


both_new = over("AdamW", "MasterWeights")
all_three = over("AdamW", "MasterWeights", "MixedPrecisionOptimizer")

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
