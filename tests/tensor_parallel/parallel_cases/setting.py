"""A group, a device and a transport; and an MLP on them, beside its unsharded fp64 twin."""

import copy
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from fused_wgrad.tensor_parallel import ColumnParallelLinear, RowParallelLinear

from helpers import FP32, FP64, exact_norm


@dataclass(frozen=True)
class Setting:
    group: dist.ProcessGroup
    device: str
    transport: str
    folder: Path  # the same on every rank

    @property
    def size(self):
        return self.group.size()

    @property
    def options(self):
        return {"group": self.group, "transport": self.transport}

    def shard(self, whole, dim=0):
        return whole.tensor_split(self.size, dim)[self.group.rank()]

    def signs(self, *shape, dtype=FP64):
        """-1, 0 or 1. In these small models every sum of them is exact, even in bf16."""
        return torch.randint(-1, 2, shape).to(self.device, dtype)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def assert_exact(actual, expected):
    torch.testing.assert_close(local(actual).double(), expected, rtol=0, atol=0)


class Twins:
    """Comparisons wait for `check`, so that a rank that fails has joined every collective."""

    def __init__(self, setting, dtype=FP32, bias=True, chunks=None, inner=24, outputs=5, **options):
        self.setting, self.dtype, self.pairs = setting, dtype, []
        self.splits_tokens = options.get("sequence_parallel", False)
        self.whole = nn.Sequential(
            nn.Linear(8, inner, bias), nn.ReLU(), nn.Linear(inner, outputs, bias)
        )
        for parameter in self.whole.to(setting.device, FP64).parameters():
            parameter.data = setting.signs(*parameter.shape)
        first, _, second = copy.deepcopy(self.whole).to(dtype)
        self.model = nn.Sequential(
            ColumnParallelLinear.from_linear(first, **setting.options, **options),
            nn.ReLU(inplace=True),
            RowParallelLinear.from_linear(second, **setting.options, chunks=chunks, **options),
        )

    def tokens(self, whole):
        return self.setting.shard(whole) if self.splits_tokens else whole

    def part(self, name, whole):
        dim = {"0.weight": 0, "0.bias": 0, "2.weight": 1}.get(name)
        return whole if dim is None else self.setting.shard(whole, dim)

    def inputs(self, leading=(12, 3), requires_grad=True):
        whole = self.setting.signs(*leading, 8)
        mine = self.tokens(whole).to(self.dtype, copy=True)
        return mine.requires_grad_(requires_grad), whole.requires_grad_()

    def microbatch(self, leading=(12, 3), input_grad=True, forward=None):
        mine, whole = self.inputs(leading, input_grad)
        grad_output = self.setting.signs(*leading, self.whole[2].out_features)
        output, expected = (forward or self.model)(mine), self.whole(whole)
        output.backward(self.tokens(grad_output).to(output.dtype))
        expected.backward(grad_output)
        self.pairs.append((output, self.tokens(expected)))
        if input_grad:
            self.pairs.append((mine.grad, self.tokens(whole.grad)))

    def gradients(self):
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                expected = self.part(name, self.whole.get_parameter(name).grad)
                yield getattr(parameter, "main_grad", parameter.grad), expected

    def norms(self):
        return [exact_norm([parameter.grad]) for parameter in self.whole.parameters()]

    def total_norm(self):
        return exact_norm(parameter.grad for parameter in self.whole.parameters())

    def check(self, compare=assert_exact):
        for actual, expected in (*self.pairs, *self.gradients()):
            compare(local(actual).detach(), expected.detach())
