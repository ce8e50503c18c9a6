"""Compiled blocks under FSDP2 and DDP."""

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import (
    MixedPrecisionPolicy,
)
from torch.nn.parallel import DistributedDataParallel

import fused_wgrad as fw

import whole_numbers as exact
from helpers import BF16, FP32
from set_ups import accumulate, shard, wide_model


@pytest.mark.only_on("2-gloo", "2-nccl")
@pytest.mark.parametrize("checkpoints", [None, "inside", "outside"])
def test_under_fsdp(ranks, checkpoints):
    torch.compiler.reset()
    model = wide_model(ranks)
    for index, block in enumerate(model.blocks):
        block = checkpoint_wrapper(block) if checkpoints == "inside" else block
        block = torch.compile(block, backend="aot_eager", fullgraph=True)
        model.blocks[index] = checkpoint_wrapper(block) if checkpoints == "outside" else block
    shard(model, ranks.mesh(dp=-1))
    for times, syncs_each in enumerate((True, False), 1):
        with fw.report(model) as report:
            accumulate(model, ranks, syncs_each)
        exact.assert_exact(model, ranks.size, times)
        assert report.fused_share > 0.99


@pytest.mark.only_on("2-gloo", "2-nccl")
def test_a_block_recompiles_while_its_unsharded_parameters_hold_gradients(ranks):
    model = wide_model(ranks)
    for block in model.blocks:
        block.compile(backend="aot_eager", fullgraph=True)
    shard(model, ranks.mesh(dp=-1))
    for index, (ids, target) in enumerate(exact.batches(ranks.rank, ranks.device)):
        if index < 2:
            torch.compiler.reset()
        model.set_requires_gradient_sync(index == exact.MICRO_BATCHES - 1)
        exact.loss_of(model(ids), target).backward()
    exact.assert_exact(model, ranks.size)


@pytest.mark.only_on("2-gloo", "2-nccl")
@pytest.mark.parametrize("compiles", ["blocks", "model", "wrapper"])
def test_under_ddp(ranks, compiles):
    torch.compiler.reset()
    model = wide_model(ranks)
    for module in {"blocks": model.blocks, "model": [model], "wrapper": []}[compiles]:
        module.compile(backend="aot_eager")
    wrapped = DistributedDataParallel(model)
    if compiles == "wrapper":
        wrapped = torch.compile(wrapped, backend="aot_eager")
    for _ in range(2):
        model.zero_grad()
        accumulate(wrapped, ranks)
        exact.assert_exact(model, ranks.size)


@pytest.mark.only_on("4-gloo")
def test_under_hsdp_with_fp32_shards(ranks):
    torch.compiler.reset()
    model = wide_model(ranks, FP32)
    for block in model.blocks:
        block.compile(backend="aot_eager")
    shard(model, ranks.mesh(replicate=2, shard=2), mp_policy=MixedPrecisionPolicy(BF16))
    accumulate(model, ranks)
    exact.assert_exact(model, ranks.size)
