"""DTensor's column- and row-parallel layers, alone and under FSDP2."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    parallelize_module,
)

import fused_wgrad as fw

import whole_numbers as exact
from helpers import BF16, FP32, FP64
from rank_pool import ON_TWO
from set_ups import accumulate, shard

ON_FOUR_OR_A_GPU = pytest.mark.only_on("4-gloo", "2-nccl")


def split(model, mesh, by_sequence=False):
    """`by_sequence` leaves each rank some of the tokens between the blocks."""
    between = Shard(1) if by_sequence else Replicate()
    plan = {
        "blocks.*.up": ColwiseParallel(input_layouts=between),
        "blocks.*.down": RowwiseParallel(output_layouts=between),
        "embedding": ColwiseParallel(output_layouts=between),
        "head.linear": ColwiseParallel(input_layouts=between, output_layouts=Replicate()),
    }
    return parallelize_module(model, mesh, plan)


def without_embedding(model):
    """DTensor's embedding is not fused, and rounds each micro-batch's gradient."""
    model.embedding.requires_grad_(False)
    return model


def assert_fused(report, model):
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    assert report.fused_share == pytest.approx(1 - exact.VOCABULARY / trained), str(report)


@pytest.mark.parametrize("by_sequence, converts_first", [(False, True), (True, False)])
def test_layers_fuse_on_their_shards(ranks, by_sequence, converts_first):
    model = exact.new_model(ranks.device)
    if converts_first:
        fw.convert(model, grad_dtype=FP32)
    without_embedding(split(model, ranks.mesh(tp=-1), by_sequence))
    if not converts_first:
        fw.convert(model, grad_dtype=FP32)
    with fw.report(model) as report:
        accumulate(model, ranks, replica=0)
    exact.assert_exact(model, replicas=1)
    assert_fused(report, model)


@ON_TWO
def test_backward_communicates_no_more_than_stock(ranks):
    def collectives(model):
        ids, target = exact.batches(0, ranks.device)[0]
        loss = exact.loss_of(split(model, ranks.mesh(tp=-1), by_sequence=True)(ids), target)
        with CommDebugMode() as mode:
            loss.backward()
        return mode.get_comm_counts()

    stock = collectives(exact.new_model(ranks.device))
    assert stock and collectives(fw.convert(exact.new_model(ranks.device))) == stock


@ON_TWO
def test_autocast_and_checkpointing(ranks):
    model = fw.convert(exact.new_model(ranks.device, FP32))
    without_embedding(split(model, ranks.mesh(tp=-1)))
    for index, block in enumerate(model.blocks):
        model.blocks[index] = checkpoint_wrapper(block)
    with fw.report(model) as report:
        accumulate(model, ranks, replica=0, autocast=True)
    exact.assert_exact(model, replicas=1)
    assert_fused(report, model)


@pytest.mark.parametrize("dtype", [FP32, BF16])
@ON_FOUR_OR_A_GPU
def test_under_fsdp(ranks, dtype):
    mesh = ranks.mesh(dp=-1, tp=2)
    model = fw.convert(exact.new_model(ranks.device, dtype), grad_dtype=FP32)
    without_embedding(split(model, mesh["tp"]))
    shard(model, mesh["dp"], mp_policy=MixedPrecisionPolicy(BF16))
    for times, syncs_each in enumerate((True, False), 1):
        with fw.report(model) as report:
            accumulate(model, ranks, syncs_each, mesh["dp"].get_local_rank())
        exact.assert_exact(model, mesh["dp"].size(), times)
        assert_fused(report, model)


@pytest.mark.parametrize("kind", exact.OPTIMIZERS)
def test_the_optimizers(ranks, kind):
    """On four ranks, under FSDP2 too."""
    mesh = ranks.mesh(dp=-1, tp=2)
    model = without_embedding(split(fw.convert(exact.new_model(ranks.device)), mesh["tp"]))
    if ranks.size > 2:
        fully_shard(model, mesh=mesh["dp"])
    optimizer = exact.new_optimizer(kind, model.parameters())
    if kind == "MasterWeights":  # torch's foreach kernels take no plain tensor among DTensors
        optimizer.param_groups[0]["foreach"] = False
    replica, replicas = mesh["dp"].get_local_rank(), mesh["dp"].size()
    exact.assert_steps_follow_fp64(
        model, optimizer, lambda: accumulate(model, ranks, replica=replica), replicas
    )


PLACEMENTS = {  # of the input, the weight, the bias and the output's gradient
    "replicated": (Replicate(), Replicate(), Replicate(), Replicate()),
    "split-tokens": (Shard(0), Replicate(), Replicate(), Shard(0)),
    "summed-output": (Replicate(), Replicate(), Replicate(), Partial()),
    "column": (Replicate(), Shard(0), Shard(0), Shard(1)),
    "column-of-split-tokens": (Shard(0), Shard(0), Shard(0), Shard(0)),
    "column-with-whole-bias": (Replicate(), Shard(0), Replicate(), Replicate()),
    "row": (Shard(1), Shard(1), Replicate(), Replicate()),
    "row-of-whole-input": (Replicate(), Shard(1), Replicate(), Shard(1)),
}


@pytest.mark.parametrize("layout", PLACEMENTS)
@ON_FOUR_OR_A_GPU
def test_any_placements_uneven_shards_and_other_ways_to_ask(ranks, layout):
    """On four ranks, one of them has no rows of the weight."""
    mesh = ranks.mesh(tp=-1)
    shapes = (6, 5), (3, 5), (3,), (6, 3)
    values = [torch.randint(-4, 5, shape, device=ranks.device).to(FP64) for shape in shapes]

    def results(linear, input, weight, bias, grad_output):
        wanted = [tensor.requires_grad_() for tensor in (input, weight, bias)]
        for _ in range(2):
            linear(*wanted).backward(grad_output)
        asked = torch.autograd.grad(linear(*wanted), wanted, grad_output)
        first = torch.autograd.grad(linear(*wanted), weight, grad_output, create_graph=True)[0]
        second = torch.autograd.grad(first.square().sum(), input)
        weight.register_hook(lambda grad: grad * 3)
        linear(*wanted).backward(grad_output)
        return [exact.whole(t) for t in (*(leaf.grad for leaf in wanted), *asked, *second)]

    def placed(value, placement):
        if placement.is_partial():
            return DTensor.from_local(value / ranks.size, mesh, [placement])
        return distribute_tensor(value, mesh, [placement])

    ours = results(fw.linear, *map(placed, [v.clone() for v in values], PLACEMENTS[layout]))
    torch.testing.assert_close(ours, results(nn.functional.linear, *values), rtol=0, atol=0)


@pytest.mark.parametrize("by_sequence", [False, True])
@ON_TWO
def test_compiled_layers_fuse_on_their_shards(ranks, by_sequence):
    torch.compiler.reset()
    model = fw.convert(exact.new_model(ranks.device), grad_dtype=FP32)
    without_embedding(split(model, ranks.mesh(tp=-1), by_sequence))
    for block in model.blocks:
        block.compile(backend="aot_eager", fullgraph=True)
    with fw.report(model) as report:
        accumulate(model, ranks, replica=0)
    exact.assert_exact(model, replicas=1)
    assert_fused(report, model)
    model.blocks[0].up.weight.register_hook(lambda gradient: gradient)
    accumulate(model, ranks, replica=0)
    exact.assert_exact(model, replicas=1, times=2)
