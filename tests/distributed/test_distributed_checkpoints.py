"""torch.distributed.checkpoint: saved under one layout, and resumed under another."""

import copy
import itertools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import fused_wgrad as fw

import whole_numbers as exact
from helpers import BF16, FP16, FP32
from rank_pool import ON_TWO

STATE = "step", "exp_avg", "exp_avg_sq"


def build(ranks, layout, kind, dtype=BF16):

    model = fw.convert(exact.new_model(ranks.device, dtype), grad_dtype=FP32)
    if layout == "ddp":
        model = DistributedDataParallel(model)
    elif layout != "alone":
        mesh = ranks.mesh(other=2, dp=-1) if layout in ("hsdp", "tp") else ranks.mesh(dp=-1)
        if layout == "tp":
            plan = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
            parallelize_module(model, mesh["other"], plan)
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh["dp"] if layout == "tp" else mesh)
    scale = "dynamic" if dtype is FP16 else None
    return model, exact.new_optimizer(kind, model.parameters(), loss_scale=scale)


def train(model, optimizer, ranks, steps):
    for _ in range(steps):
        ids, target = exact.batches(0, ranks.device)[0]
        optimizer.scale(exact.loss_of(model(ids), target) / 2**14).backward()
        optimizer.step()
        optimizer.zero_grad()


def everything(model, optimizer):
    return {
        name: {
            "weight": exact.whole(parameter),
            "whole": exact.whole(optimizer.master(parameter)),
            **{key: exact.whole(optimizer.state[parameter][key]) for key in STATE},
        }
        for name, parameter in exact.named(model)
    } | {"loss_scale": optimizer.loss_scale, "lr": optimizer.param_groups[0]["lr"]}


def save(model, optimizer, folder, options=None):
    weights, state = get_state_dict(model, optimizer, options=options)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)


def load(model, optimizer, folder, options=None):
    weights, state = get_state_dict(model, optimizer, options=options)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=weights, optim_state_dict=state, options=options
    )


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("kind", exact.OPTIMIZERS)
@pytest.mark.parametrize(
    "layout, dtype, flattens",
    [("fsdp", BF16, False), ("fsdp", FP16, True), ("hsdp", FP32, False), ("ddp", FP16, False)],
)
@ON_TWO
def test_training_resumes_bit_for_bit(ranks, kind, layout, dtype, flattens, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flattens)
    first, second = (build(ranks, layout, kind, dtype) for _ in range(2))
    first[1].param_groups[0]["lr"] /= 2
    if dtype is FP16:  # the scale overflows once, and halves
        first[1].scale(first[0](exact.batches(0, ranks.device)[0][0]).sum()).backward()
        first[1].step()
        first[1].zero_grad()
        assert first[1].loss_scale == 2**15
    train(*first, ranks, 2)
    save(*first, tmp_path, options)
    load(*second, tmp_path, options)
    for trained in (first, second):
        train(*trained, ranks, 2)
    assert_same(everything(*second), everything(*first))


@pytest.mark.parametrize("kind", exact.OPTIMIZERS)
@ON_TWO
def test_a_full_state_dict_broadcast_from_rank_0(ranks, kind):
    first, second = (build(ranks, "fsdp", kind) for _ in range(2))
    train(*first, ranks, 2)
    options = StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)
    weights, state = get_state_dict(*first, options=options)
    set_model_state_dict(second[0], weights, options=options)
    set_optimizer_state_dict(*second, state, options=options)
    for trained in (first, second):
        train(*trained, ranks, 1)
    assert_same(everything(*second), everything(*first))


@pytest.mark.parametrize("kind", exact.OPTIMIZERS)
@pytest.mark.parametrize("layout, flattens", [("fsdp", False), ("fsdp", True), ("ddp", False)])
@ON_TWO
def test_a_load_in_place_restores_the_masters(ranks, kind, layout, flattens, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flattens)
    trained = build(ranks, layout, kind)
    train(*trained, ranks, 2)
    save(*trained, tmp_path, options)
    expected = copy.deepcopy(everything(*trained))
    held = dict(zip(("model", "optimizer"), get_state_dict(*trained, options=options), strict=True))
    for is_dropped in (False, True):
        train(*trained, ranks, 1)
        dcp.load(held, checkpoint_id=tmp_path)
        if is_dropped:
            held.clear()
        assert_same(everything(*trained), expected)


@pytest.mark.parametrize("saver, loader", list(itertools.permutations(exact.OPTIMIZERS)))
@ON_TWO
def test_each_optimizer_loads_the_others(ranks, saver, loader, tmp_path):
    first, second = build(ranks, "fsdp", saver), build(ranks, "fsdp", loader)
    train(*first, ranks, 2)
    save(*first, tmp_path)
    load(*second, tmp_path)
    # A remainder cannot say that a master lies exactly half way between two bf16 numbers.
    torch.testing.assert_close(
        everything(*second), everything(*first), rtol=2**-23, atol=0, check_device=False
    )


@pytest.mark.parametrize("kind", exact.OPTIMIZERS)
@ON_TWO
def test_a_stock_fp32_checkpoint_is_carried_on_with_bf16_weights(ranks, kind, tmp_path):
    stock, _ = build(ranks, "fsdp", kind, FP32)
    theirs = torch.optim.AdamW(stock.parameters(), lr=0.003)
    ids, target = exact.batches(0, ranks.device)[0]
    exact.loss_of(stock(ids), target).backward()
    theirs.step()
    save(stock, theirs, tmp_path)

    model, optimizer = build(ranks, "fsdp", kind)
    weights, state = optimizer.master_state_dict(model), get_optimizer_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=tmp_path)
    set_optimizer_state_dict(model, optimizer, state)
    whole = {name: exact.whole(value) for name, value in stock.state_dict().items()}
    for given in (weights, whole):
        optimizer.load_master_state_dict(model, given)
        assert_same(
            {k: exact.whole(v) for k, v in optimizer.master_state_dict(model).items()}, whole
        )
    for ours, original in zip(model.parameters(), stock.parameters(), strict=True):
        for name in STATE:
            moments = optimizer.state[ours][name], theirs.state[original][name]
            assert_same(*map(exact.whole, moments))
    train(model, optimizer, ranks, 1)
    assert {float(state["step"]) for state in optimizer.state.values()} == {2}


def train_and_save(ranks, layout, kind, folder):
    trained = build(ranks, layout, kind)
    train(*trained, ranks, 2)
    save(*trained, folder)
    torch.save(everything(*trained), folder / f"expected{ranks.rank}.pt")


def load_and_train(ranks, layout, kind, folder):
    resumed = build(ranks, layout, kind)
    load(*resumed, folder)
    assert_same(everything(*resumed), torch.load(folder / "expected0.pt"))
    train(*resumed, ranks, 1)
    assert {float(state["step"]) for state in resumed[1].state.values()} == {3}


@pytest.mark.parametrize("kind", exact.OPTIMIZERS)
@pytest.mark.parametrize(
    "saver, loader",
    [((4, "fsdp"), (2, "fsdp")), ((2, "ddp"), (4, "tp")), ((4, "tp"), (2, "alone"))],
    ids=["fsdp4-fsdp2", "ddp2-tp4", "tp4-alone"],
)
def test_another_number_of_ranks_loads_it(pools, kind, saver, loader, tmp_path):
    for (size, layout), body in ((saver, train_and_save), (loader, load_and_train)):
        pools((size, "cpu")).run(body, {"layout": layout, "kind": kind, "folder": tmp_path})
