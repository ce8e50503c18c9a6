"""fp32 weights go in and come out with all their bits."""

import copy

import pytest
import torch
from torch import nn

from helpers import BF16, FP16, FP32, randn
from optimizers import assert_same, both, masters, network, step_on, through_a_file

sixteen_bits = pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)


def tied_with_buffers(device):
    model = nn.Sequential(nn.Embedding(300, 300), nn.BatchNorm1d(300), nn.Linear(300, 300))
    model[2].weight = model[0].weight
    model[1].running_mean.normal_()
    # Half way between two bf16 numbers, either side of an even one, and too small for any.
    model[0].weight.data[0, :3] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1e-42])
    return model.to(device)


def with_weights_in(model, dtype):
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


@both
@sixteen_bits
@pytest.mark.parametrize("weights_first", [False, True])
def test_a_stock_fp32_run_is_carried_on(device, build, dtype, weights_first):
    stock, model = tied_with_buffers(device), with_weights_in(tied_with_buffers(device), dtype)
    theirs, ours = torch.optim.AdamW(stock.parameters(), lr=1e-4), build(model.parameters())
    step_on(stock, theirs, range(5))
    weights, state = through_a_file([stock.state_dict(), theirs.state_dict()])
    loads = [
        lambda: ours.load_master_state_dict(model, weights),
        lambda: ours.load_state_dict(state),
    ]
    for load in loads if weights_first else reversed(loads):
        load()
    assert_same(ours.master_state_dict(model), stock.state_dict())
    assert_same(model[0].weight.detach(), stock[0].weight.detach().to(dtype))
    step_on(stock, theirs, range(5, 15))
    step_on(model, ours, range(5, 15))
    torch.testing.assert_close(
        ours.master_state_dict(model), stock.state_dict(), rtol=2e-6, atol=1e-8
    )


@both
@sixteen_bits
def test_the_round_trip_is_exact_and_keeps_ties(device, build, dtype):
    stock, model = tied_with_buffers(device), with_weights_in(tied_with_buffers(device), dtype)
    optimizer, before = build(model.parameters()), list(model.parameters())
    optimizer.load_master_state_dict(model, stock.state_dict())
    exported = optimizer.master_state_dict(model)
    assert_same(exported, stock.state_dict())
    assert exported["0.weight"].data_ptr() == exported["2.weight"].data_ptr()
    assert list(map(id, model.parameters())) == list(map(id, before))
    for value in stock.state_dict().values():
        value.zero_()
    assert_same(optimizer.master_state_dict(model), exported)


@both
def test_16_bit_weights_replace_the_masters(build):
    optimizer = build((model := network()).parameters())
    step_on(model, optimizer, range(2))
    optimizer.load_master_state_dict(model, model.state_dict())
    assert_same(masters(model, optimizer), [p.detach().float() for p in model.parameters()])


@both
def test_parameters_of_another_optimizer_keep_their_dtype(build):
    exported = build((model := network())[0].parameters()).master_state_dict(model)
    assert [value.dtype for value in exported.values()] == [FP32] * 2 + [BF16] * 4


@both
def test_weights_that_do_not_fit_raise_before_anything_is_loaded(build):
    optimizer = build((model := network()).parameters())
    step_on(model, optimizer, range(2))
    before, good = optimizer.master_state_dict(model), network(dtype=FP32).state_dict()
    damaged = [good | {"2.bias": value} for value in (randn(7), None, torch.ones(8, device="meta"))]
    for bad in (*damaged, good | {"extra": randn(1)}, dict(list(good.items())[:-1])):
        with pytest.raises(ValueError, match=r"2\.bias|extra"):
            optimizer.load_master_state_dict(model, bad)
    with pytest.raises(ValueError, match="none of the parameters"):
        optimizer.master_state_dict(network())
    assert_same(optimizer.master_state_dict(model), before)


@both
@sixteen_bits
@pytest.mark.parametrize("how", ["cast", "resume", "resume, state first"])
def test_fp32_weights_take_up_the_masters(device, build, dtype, how):
    optimizer = build((model := network(device, dtype)).parameters(), lr=1e-4)
    step_on(model, optimizer, range(3))
    wide, second = copy.deepcopy((model, optimizer))
    wide.float()
    if how != "cast":
        second = build((wide := network(device, FP32)).parameters())
        pairs = [(wide, model), (second, optimizer)]
        for target, source in pairs if how == "resume" else reversed(pairs):
            target.load_state_dict(source.state_dict())
    for layers in (model, wide):
        layers[0].weight.data[0] = 0
    assert_same(second.master_state_dict(wide), optimizer.master_state_dict(model))
    step_on(model, optimizer, [3])
    step_on(wide, second, [3])
    torch.testing.assert_close(
        wide.state_dict(), optimizer.master_state_dict(model), rtol=2**-22, atol=0
    )
    assert set(second.state[wide[0].weight]) == {"step", "exp_avg", "exp_avg_sq"}
