"""state_bits=8 under DDP, FSDP2 and tensor parallelism, and resharded by a checkpoint."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import fused_wgrad as fw

from helpers import BF16, relative_error
from rank_pool import ON_TWO
from whole_numbers import named, whole


def build(ranks, layout, bits=8, hidden=128):
    """Shards of 70 and of 3 rows are uneven, and of 3 may be empty."""
    torch.manual_seed(0)
    layers = [nn.Linear(*sizes) for sizes in ((70, hidden), (hidden, 70), (70, 1400), (1400, 3))]
    model = fw.convert(nn.Sequential(*layers).to(ranks.device, BF16))
    if layout == "ddp":
        model = DistributedDataParallel(model)
    elif layout == "fsdp":
        fully_shard(model, mesh=ranks.mesh(dp=-1))
    elif layout != "alone":
        mesh = ranks.mesh(dp=-1, other=2)
        if layout == "tp":
            parallelize_module(
                model, mesh["other"], {"0": ColwiseParallel(), "1": RowwiseParallel()}
            )
        fully_shard(model, mesh=mesh["dp"] if layout == "tp" else mesh)
    return model, fw.AdamW(model.parameters(), state_bits=bits)


def step_on(model, optimizer, seeds):
    """With the same gradients in any layout."""
    for seed in seeds:
        torch.manual_seed(seed)
        for weight in model.parameters():
            gradient = torch.randn(weight.shape).to(weight.device)
            if isinstance(weight, DTensor):
                layout = weight.device_mesh, weight.placements
                gradient = distribute_tensor(gradient, *layout, src_data_rank=None)
            weight.grad = gradient
        optimizer.step()
        optimizer.zero_grad()


def masters(model, optimizer):
    return {name: whole(optimizer.master(p)) for name, p in named(model) if p.dim() > 1}


def resume(first, second, folder, options=None):
    for run, move in ((first, dcp.save), (second, dcp.load)):
        weights, state = get_state_dict(*run, options=options)
        move({"model": weights, "optimizer": state}, checkpoint_id=folder)
    set_state_dict(*second, model_state_dict=weights, optim_state_dict=state, options=options)


def assert_go_on_alike(first, second, within=0.0):
    start = masters(*first)
    for run in (first, second):
        step_on(*run, range(10, 13))
    expected = masters(*first)
    for name, master in masters(*second).items():
        assert relative_error(master - start[name], expected[name] - start[name]) <= within, name


@pytest.mark.parametrize("layout", ["fsdp", "hsdp"])
def test_shards_of_rows_get_the_bits_of_the_whole(ranks, layout):
    assert_go_on_alike(build(ranks, "alone"), sharded := build(ranks, layout))
    assert all("block_scales" in s for p, s in sharded[1].state.items() if p.dim() > 1)


def test_a_sharded_vector_has_one_form_on_any_number_of_ranks(ranks):
    model = fully_shard(nn.Linear(8, 2**16).to(ranks.device, BF16), mesh=ranks.mesh(dp=-1))
    step_on(model, optimizer := fw.AdamW(model.parameters(), state_bits=8), [0])
    assert ["block_scales" in optimizer.state[p] for p in model.parameters()] == [True, False]


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
@ON_TWO
def test_real_steps_follow_32_bits_and_replicas_stay_equal(ranks, layout):
    runs = build(ranks, layout, 32), build(ranks, layout)
    start = masters(*runs[0])
    for model, optimizer in runs:
        optimizer.max_norm, optimizer.param_groups[0]["lr"] = 0.1, 2e-4
        torch.manual_seed(ranks.rank)
        for input in torch.randn(3, 64, 70).to(ranks.device, BF16):
            model(input).float().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    expected = masters(*runs[0])
    for name, master in masters(*runs[1]).items():
        assert relative_error(master - start[name], expected[name] - start[name]) < 0.04
        torch.distributed.broadcast(first := master.to(ranks.device, copy=True), 0)
        assert torch.equal(master, first.cpu())


@pytest.mark.parametrize(
    "saved, loaded", [("fsdp", "hsdp"), ("hsdp", "fsdp"), ("fsdp", "alone"), ("ddp", "fsdp")]
)
def test_a_checkpoint_reshards_bit_for_bit(ranks, saved, loaded, tmp_path):
    step_on(*(first := build(ranks, saved)), range(3))
    resume(first, second := build(ranks, loaded), tmp_path)
    assert_go_on_alike(first, second)


@pytest.mark.parametrize("hidden", [128, 96], ids=["whole blocks", "cut blocks"])
@pytest.mark.parametrize("saved, loaded", [("tp", "tp"), ("tp", "fsdp"), ("fsdp", "tp")])
def test_a_checkpoint_reshards_over_columns(ranks, saved, loaded, hidden, tmp_path):
    step_on(*(first := build(ranks, saved, hidden=hidden)), range(3))
    resume(first, second := build(ranks, loaded, hidden=hidden), tmp_path)
    assert_go_on_alike(first, second, 0 if saved == loaded else 0.02)


@pytest.mark.parametrize("saved, loaded", [(8, 32), (32, 8)])
def test_each_form_loads_the_others_shards(ranks, saved, loaded, tmp_path):
    step_on(*(first := build(ranks, "hsdp", saved)), range(3))
    resume(first, second := build(ranks, "fsdp", loaded), tmp_path)
    assert ("block_scales" in second[1].state[second[0][0].weight]) == (loaded == 8)
    assert_go_on_alike(first, second, 0.02)


@ON_TWO
def test_a_flattened_checkpoint(ranks, tmp_path):
    step_on(*(first := build(ranks, "fsdp")), range(3))
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    resume(first, second := build(ranks, "fsdp"), tmp_path, options)
    assert_go_on_alike(first, second)


@ON_TWO
def test_a_full_state_dict_broadcast_from_rank_0(ranks):
    first, second = build(ranks, "fsdp"), build(ranks, "fsdp")
    step_on(*first, range(3))
    options = StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)
    weights, state = get_state_dict(*first, options=options)
    set_model_state_dict(second[0], weights, options=options)
    set_optimizer_state_dict(*second, state, options=options)
    assert_go_on_alike(first, second)


@ON_TWO
def test_inside_zero_redundancy_optimizer(ranks):
    first, (model, _) = build(ranks, "alone"), build(ranks, "alone")
    optimizer = ZeroRedundancyOptimizer(model.parameters(), fw.AdamW, state_bits=8)
    fw.convert(model, grad_dtype=torch.float32)
    for run in (first, (model, optimizer)):
        step_on(*run, range(2))
    for rank in range(ranks.size):
        optimizer.consolidate_state_dict(rank)
        if rank == ranks.rank:
            saved = optimizer.state_dict()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), fw.AdamW, state_bits=8)
    optimizer.load_state_dict(saved)
    for run in (first, (model, optimizer)):
        step_on(*run, range(2, 4))
    torch.testing.assert_close(model.state_dict(), first[0].state_dict(), rtol=0, atol=0)
