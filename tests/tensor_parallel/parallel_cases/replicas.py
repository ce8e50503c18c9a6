"""Parameters that every rank holds stay the same to the bit, whichever kernels the ranks choose."""

import os
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import fused_wgrad as fw
from fused_wgrad._build import _extension
from fused_wgrad._kernels import _wgrad
from fused_wgrad.tensor_parallel import ColumnParallelLinear, RowParallelLinear

from .setting import local
from helpers import BF16


def assert_same_on_every_rank(setting, tensors):
    mine = torch.cat([local(tensor).detach().flatten().float() for tensor in tensors])
    first = mine.clone()
    dist.broadcast(first, group=setting.group, group_src=0)
    assert mine.abs().sum() > 0
    assert torch.equal(mine, first)


def a_row_layers_bias_does_not_depend_on_the_gemm(setting):
    accumulate, rank = _wgrad.accumulate, setting.group.rank()

    def in_this_ranks_order(input, grad_output, *others, **options):
        return accumulate(input.roll(rank, 0), grad_output.roll(rank, 0), *others, **options)

    gradients = []
    for sequence_parallel in (False, True):
        row = RowParallelLinear(8, 64, sequence_parallel=sequence_parallel, **setting.options)
        with mock.patch.object(_wgrad, "accumulate", side_effect=in_this_ranks_order) as gemm:
            for _ in range(2):
                output = row(torch.randn(64, 8 // setting.size))
                output.backward(torch.randn_like(output))
        assert gemm.called
        gradients.append(row.bias.grad)
    assert_same_on_every_rank(setting, gradients)


def a_row_layers_bias_is_the_same_on_different_back_ends(setting):
    row = RowParallelLinear(4096, 1024, device="cuda", dtype=BF16, **setting.options)
    fw.attach_main_grads(row.parameters())
    input = torch.randn(4096, 4096 // setting.size, device="cuda", dtype=BF16)
    backend = ("auto", "blaslt")[setting.group.rank() % 2]
    with mock.patch.dict(os.environ, FUSED_WGRAD_BACKEND=backend):
        row(input).backward(torch.randn(4096, 1024, device="cuda", dtype=BF16))
    assert_same_on_every_rank(setting, [row.bias.main_grad])


def only_shards_are_tuned(setting):
    like = {"device": "cuda", "dtype": BF16}
    replica = fw.Linear(1152, 1280, **like)
    column = ColumnParallelLinear(1280, 2816, **setting.options, **like)
    row = RowParallelLinear(2816, 1280, **setting.options, **like)
    model, races = nn.Sequential(replica, column, row), _extension.load().tuning_count
    fw.attach_main_grads(model.parameters())
    input = torch.randn(2048, 1152, **like)
    counts = [races()]
    for layer in (replica, model):
        with fw.track_norm(model.parameters()) as norm:
            layer(input).float().square().sum().backward()
        counts.append(races())
    norm.clip_(1.0)
    replicas = [replica.weight, replica.bias, row.bias]
    assert_same_on_every_rank(setting, [norm.total, *(p.main_grad for p in replicas)])
    assert counts[0] == counts[1] < counts[2]
