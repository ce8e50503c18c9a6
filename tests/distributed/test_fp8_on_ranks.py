"""FP8 layers under DDP and FSDP2 give the mean of what each rank's data gives alone."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fused_wgrad as fw

from fp8_models import Block, any_width
from helpers import BF16, FP32, relative_error


def accumulate(model, rank, device):
    generator = torch.Generator().manual_seed(rank)
    for tokens in (70, 70):
        input = torch.randn(tokens, 32, generator=generator).to(device, BF16)
        model(input).backward(input)


@pytest.mark.only_on("2-gloo", "2-nccl")
@pytest.mark.parametrize("engine", ["ddp", "fsdp", "fsdp, compiled"])
def test_the_mean_is_taken_in_fp32(ranks, engine):
    torch.compiler.reset()
    torch.manual_seed(0)
    blocks = nn.Sequential(Block(), Block()).to(ranks.device, BF16)
    model = fw.convert(blocks, fp8=True, grad_dtype=FP32)
    alone, wrapped = copy.deepcopy(model), model
    if engine == "ddp":
        wrapped = DistributedDataParallel(model)
    else:
        for module in (*model, model):
            fully_shard(module, mesh=ranks.mesh(dp=-1))
    for block in (*model, *alone) if "compiled" in engine else ():
        block.compile(backend="aot_eager")
    with any_width():
        with fw.report(model) as report:
            accumulate(wrapped, ranks.rank, ranks.device)
        for rank in range(ranks.size):
            accumulate(alone, rank, ranks.device)
    assert report.fused_share == 1 and "Not in FP8" not in str(report)
    for ours, summed in zip(model.parameters(), alone.parameters(), strict=True):
        found = ours.grad if engine == "ddp" else ours.grad.full_tensor()
        assert relative_error(found, summed.grad / ranks.size) < 1e-6
