"""Saving and resuming, in each format that we load."""

import copy
import math
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.optim import SGD

import fused_wgrad as fw
from fused_wgrad._optim import _checkpoint, _loss_scale

from helpers import BF16, FP16, FP32, randn
from optimizers import (
    BUILDERS,
    assert_same,
    both,
    checkpoint_of,
    full,
    loss_of,
    masters,
    network,
    step_on,
    through_a_file,
    train,
)

DATA = Path(__file__).parents[1] / "data"
OPTIONS = {"lr": 0.01, "max_norm": 0.5, "loss_scale": "dynamic"}


@pytest.fixture(autouse=True)
def a_scale_that_grows_often(monkeypatch):
    monkeypatch.setattr(_loss_scale, "_STEPS_TO_GROW", 3)


def trained(build, device="cpu", dtype=BF16, steps=4):
    model = network(device, dtype)
    optimizer = build(model.parameters(), **OPTIONS)
    train(model, optimizer, randn(steps, 6, 8, device=device))
    return model, optimizer


def assert_train_alike(first, second, device="cpu", compare=assert_same):
    inputs = randn(4, 6, 8, device=device)
    for pair in (first, second):
        train(*pair, inputs)
    compare(masters(*first), masters(*second))
    assert first[1].loss_scale == second[1].loss_scale


@both
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("model_first", [False, True])
def test_resuming_is_bit_for_bit(device, build, dtype, model_first):
    original, resumed = trained(build, device, dtype), trained(build, device, dtype, steps=1)
    saved = through_a_file([part.state_dict() for part in original])
    pairs = list(zip(resumed, saved, strict=True))
    for target, state in pairs if model_first else reversed(pairs):
        target.load_state_dict(state)
        resumed[1].load_state_dict(resumed[1].state_dict())  # as accelerate does
    assert_train_alike(original, resumed, device)


@both
@pytest.mark.parametrize("source", ["AdamW", "MasterWeights"])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_each_optimizers_state_loads_with_its_masters(device, build, source, dtype):
    original, resumed = trained(BUILDERS[source], device, dtype), trained(build, device, dtype, 0)
    for target, part in zip(reversed(resumed), reversed(original), strict=True):
        target.load_state_dict(part.state_dict())  # no copy: the two must not share tensors
    assert_same(masters(*resumed), masters(*original))
    assert_train_alike(original, resumed, device, torch.testing.assert_close)


@both
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_a_stock_optimizers_state_loads(device, build, dtype):
    stock, model = network(device, dtype), network(device)
    theirs, ours = torch.optim.AdamW(stock.parameters(), lr=0.03), build(model.parameters())
    loss_of(stock, randn(6, 8, device=device)).backward()
    theirs.step()
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    moment = ours.state[model[0].weight]["exp_avg"]
    assert_same(moment, theirs.state[stock[0].weight]["exp_avg"].float())
    train(model, ours, randn(1, 6, 8, device=device))
    assert ours.state[model[0].weight]["step"] == 2 and ours.param_groups[0]["lr"] == 0.03


def test_the_released_format_1_file_loads_into_master_weights():
    """The file holds one step of SGD (lr 2**-10, momentum 0.5) from ones, on a gradient of ones."""
    weight = full(1.0)
    optimizer = fw.MasterWeights(SGD([weight, full(1.0, dtype=FP32)]), loss_scale="dynamic")
    optimizer.load_state_dict(torch.load(DATA / "optimizer_v1.pt", weights_only=True))
    optimizer.scale(weight.sum()).backward()
    optimizer.step()
    assert (optimizer.master(weight) == 1 - 2.5 * 2**-10).all()
    assert optimizer.state_dict()["loss_scale"] == {"scale": 2**15, "good_steps": 2}


def _two_ones():
    return nn.ParameterList(full(1.0, dtype=dtype) for dtype in (BF16, FP16))


def _assert_resumes_from_one_step(model, optimizer):
    """A release wrote each file after an overflow and one step, which took 2**-14 off ones."""
    optimizer.scale(sum(model).sum()).backward()
    optimizer.step()
    assert all((master == 1 - 2**-13).all() for master in masters(model, optimizer))
    assert all(state["step"] == 2 for state in optimizer.state.values())
    assert optimizer.state_dict()["loss_scale"] == {"scale": 2**15, "good_steps": 2}


@both
@pytest.mark.parametrize("name", ["optimizer_v1_adamw.pt", "optimizer_v2.pt"])
def test_a_stored_state_loads(build, name):
    optimizer = build((model := _two_ones()).parameters(), loss_scale="dynamic")
    optimizer.load_state_dict(torch.load(DATA / name, weights_only=True))
    _assert_resumes_from_one_step(model, optimizer)


@pytest.mark.parametrize("kind", ["AdamW", "MasterWeights"])
def test_a_stored_pickle_loads(kind):
    pickles = torch.load(DATA / "optimizer_pickles.pt", weights_only=False)
    _assert_resumes_from_one_step(*pickles[kind])


@both
@pytest.mark.parametrize("kind", ["AdamW", "MasterWeights"])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_stored_distributed_checkpoint_loads(build, kind):
    optimizer = build((model := _two_ones()).parameters(), loss_scale="dynamic")
    state = get_optimizer_state_dict(model, optimizer)
    dcp.load({kind: state}, checkpoint_id=DATA / "optimizer_dcp")
    set_optimizer_state_dict(model, optimizer, state)
    _assert_resumes_from_one_step(model, optimizer)


@both
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_a_state_comes_back_usable_from_torchs_optimizer(device, build, dtype):
    model, optimizer = trained(build, device, dtype)
    before, theirs = masters(model, optimizer), torch.optim.AdamW(model.parameters())
    theirs.load_state_dict(optimizer.state_dict())  # it rounds everything to 16 bits
    optimizer.load_state_dict(theirs.state_dict())
    keeps_remainder = build is fw.AdamW and dtype is BF16
    tolerance = 2**-15 if keeps_remainder else torch.finfo(dtype).eps
    torch.testing.assert_close(masters(model, optimizer), before, rtol=tolerance, atol=1e-7)
    train(model, optimizer, randn(1, 6, 8, device=device))
    state = optimizer.state[model[0].weight]
    assert state["exp_avg"].dtype == FP32 and state["step"] > 1


@both
@pytest.mark.parametrize("source", ["AdamW", "MasterWeights"])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_either_optimizers_distributed_checkpoint_loads(build, source, dtype, in_place, tmp_path):
    model, resumed = network(), network(dtype=dtype)
    first, second = BUILDERS[source](model.parameters()), build(resumed.parameters())
    step_on(model, first, range(3))
    dcp.save(checkpoint_of(model, first), checkpoint_id=tmp_path)
    dcp.load(state := checkpoint_of(resumed, second), checkpoint_id=tmp_path)
    if not in_place:
        state = through_a_file(state)
        set_state_dict(
            resumed, second, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    assert_same(masters(resumed, second), masters(model, first))
    step_on(model, first, [3])
    step_on(resumed, second, [3])
    torch.testing.assert_close(masters(resumed, second), masters(model, first), rtol=0, atol=1e-6)


def _drop_a_master(saved):
    last = saved["state"][5]
    del last["master" if "master" in last else "master_remainder"]


DAMAGE = {
    "version": lambda saved: saved.update(format_version=4),
    "no version": lambda saved: saved.pop("format_version"),
    "no state": lambda saved: saved.pop("state"),
    "no groups": lambda saved: saved.pop("param_groups"),
    "no scale": lambda saved: saved.pop("loss_scale"),
    "empty scale": lambda saved: saved.update(loss_scale={}),
    "zero scale": lambda saved: saved["loss_scale"].update(scale=0.0),
    "NaN scale": lambda saved: saved["loss_scale"].update(scale=math.nan),
    "negative count": lambda saved: saved["loss_scale"].update(good_steps=-1),
    "short group": lambda saved: saved["param_groups"][0]["params"].pop(),
    "no betas": lambda saved: saved["param_groups"][0].pop("betas"),
    "no moment": lambda saved: saved["state"][5].pop("exp_avg_sq"),
    "no step": lambda saved: saved["state"][5].pop("step"),
    "NaN step": lambda saved: saved["state"][5]["step"].fill_(math.nan),
    "shape": lambda saved: saved["state"][5].update(exp_avg=torch.zeros(1)),
    "not a tensor": lambda saved: saved["state"][5].update(exp_avg=None),
    "stray state": lambda saved: saved["state"].update({6: saved["state"][5]}),
    "no master": _drop_a_master,
}


@both
def test_a_damaged_state_raises_before_anything_is_loaded(build):
    good, (_, optimizer) = trained(build)[1].state_dict(), trained(build, steps=1)
    before = copy.deepcopy(optimizer.state_dict())
    for name, damage in DAMAGE.items():
        damage(saved := copy.deepcopy(good))
        with pytest.raises(ValueError):
            optimizer.load_state_dict(saved)
            pytest.fail(f"{name} was loaded")
        after = optimizer.state_dict()
        assert_same(after["state"], before["state"])
        assert after["loss_scale"] == before["loss_scale"]


@pytest.mark.parametrize(
    "stock",
    [
        lambda weights: torch.optim.AdamW(weights, amsgrad=True),
        lambda weights: torch.optim.AdamW(weights, maximize=True),
        lambda weights: torch.optim.Adam(weights, weight_decay=0.1),
        SGD,
    ],
)
def test_adamw_refuses_the_state_of_another_update_rule(stock):
    with pytest.raises(ValueError, match=r"MasterWeights|another optimizer"):
        fw.AdamW([full(1.0)]).load_state_dict(stock([full(1.0)]).state_dict())


@pytest.mark.parametrize("kind", [*_checkpoint._KNOWN, torch.optim.Adafactor])
def test_each_of_torchs_optimizers_loads_whole_and_not_damaged(kind):
    weight = full(1.0, shape=(2, 3))
    optimizer = fw.MasterWeights(kind([weight], **({"momentum": 0.9} if kind is SGD else {})))
    gradient = torch.ones(2, 3)
    weight.grad = gradient.to_sparse() if kind is torch.optim.SparseAdam else gradient
    optimizer.step()
    good = through_a_file(optimizer.state_dict())
    optimizer.load_state_dict(good)
    assert_same(optimizer.state_dict()["state"], good["state"])
    for name in good["state"][0].keys() - {"step"}:
        state = {0: good["state"][0] | {name: torch.ones(7)}}
        with pytest.raises(ValueError, match=name):
            optimizer.load_state_dict(good | {"state": state})


def test_loading_keeps_a_tensor_learning_rate_and_parts_a_shared_one():
    def build(*rates):
        return fw.AdamW([{"params": [full(1.0)], "lr": rate} for rate in rates])

    own, shared = torch.zeros(()), torch.zeros(())
    optimizer = build(own, shared, shared)
    optimizer.load_state_dict(build(1.0, 2.0, 3.0).state_dict())
    assert own == 1 and [group["lr"].item() for group in optimizer.param_groups] == [1, 2, 3]


def test_master_weights_keep_the_options_that_a_state_does_not_have():
    _, optimizer = trained(BUILDERS["MasterWeights-fused"], steps=0)
    optimizer.load_state_dict(trained(fw.AdamW)[1].state_dict())
    assert optimizer.param_groups[0]["fused"]


@both
def test_state_dict_hooks_run_once(build):
    (_, optimizer), calls = trained(build), []
    optimizer.register_state_dict_pre_hook(lambda _: calls.append("save"))
    optimizer.register_state_dict_post_hook(lambda _, saved: {"nested": saved})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["nested"])
    optimizer.register_load_state_dict_post_hook(lambda _: calls.append("loaded"))
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == ["save", "loaded"]


@both
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("steps", [0, 4])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoint_resumes_bit_for_bit(build, flatten, steps, tmp_path):
    original, resumed = trained(build, steps=steps), trained(build, steps=0)
    untouched = copy.deepcopy(original)
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)

    def state_of(pair):
        return dict(
            zip(("model", "optimizer"), get_state_dict(*pair, options=options), strict=True)
        )

    dcp.save(state_of(original), checkpoint_id=tmp_path)
    dcp.load(state := state_of(resumed), checkpoint_id=tmp_path)
    assert flatten or "0.weight" in state["optimizer"]["state"]
    set_state_dict(
        *resumed,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=options,
    )
    assert_train_alike(untouched, resumed)
