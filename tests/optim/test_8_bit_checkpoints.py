"""Format 3: 8-bit state is saved, resumed, and exchanged with 32-bit state."""

import copy
import itertools
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import fused_wgrad as fw

from helpers import BF16, FP16, FP32, relative_error
from optimizers import BUILDERS, assert_same, checkpoint_of, masters, step_on, through_a_file

KINDS = {
    "8": partial(fw.AdamW, state_bits=8),
    "32": fw.AdamW,
    "MasterWeights": BUILDERS["MasterWeights"],
}
CROSSINGS = [pair for pair in itertools.permutations(KINDS, 2) if "8" in pair]

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def new_model(device="cpu", dtype=BF16):
    return nn.Sequential(nn.Linear(96, 70), nn.Linear(70, 64)).to(device, dtype)


def trained(kind, device="cpu", dtype=BF16, steps=3):
    model = new_model(device, dtype)
    optimizer = KINDS[kind](model.parameters(), max_norm=1.0)
    step_on(model, optimizer, range(steps))
    return model, optimizer


def bytes_held(optimizer):
    return sum(value.nbytes for state in optimizer.state.values() for value in state.values())


def by_state_dict(first, second, _):
    second[1].load_state_dict(through_a_file(first[1].state_dict()))
    second[0].load_state_dict(first[0].state_dict())


def in_place(first, second, folder):
    dcp.save(checkpoint_of(*first), checkpoint_id=folder)
    dcp.load(loaded := checkpoint_of(*second), checkpoint_id=folder)
    return loaded


def by_dcp(first, second, folder):
    loaded = in_place(first, second, folder)
    set_state_dict(*second, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])


ways = pytest.mark.parametrize("load", [by_state_dict, by_dcp, in_place])


@ways
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_a_run_resumes_bit_for_bit(device, dtype, load, tmp_path):
    first, second = trained("8", device, dtype), trained("8", device, dtype, steps=0)
    load(first, second, tmp_path)
    for run in (first, second):
        step_on(*run, range(3, 6))
    assert_same(masters(*second), masters(*first))
    assert_same(second[1].state_dict()["state"], first[1].state_dict()["state"])
    assert second[1].state_dict()["format_version"] == 3


@ways
@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("saver, loader", CROSSINGS)
def test_each_form_loads_the_other_and_keeps_its_own(device, saver, loader, dtype, load, tmp_path):
    first, second = trained(saver, device, dtype), trained(loader, device, dtype, steps=1)
    held, start = bytes_held(second[1]), masters(*first)
    load(first, second, tmp_path)
    torch.testing.assert_close(masters(*second), start, rtol=0 if saver == "8" else 2**-15, atol=0)
    for run in (first, second):
        step_on(*run, range(3, 6))
    for loaded, kept, before in zip(masters(*second), masters(*first), start, strict=True):
        assert relative_error(loaded - before, kept - before) < 0.02
    assert bytes_held(second[1]) == held


@pytest.mark.parametrize("saver", ["32", "MasterWeights"])
def test_a_load_leaves_no_32_bit_state_behind(saver):
    (model, wide), (twin, narrow) = trained(saver), trained("8")
    twin.load_state_dict(model.state_dict())
    narrow.load_state_dict(wide.state_dict())
    assert narrow.param_groups[0]["state_bits"] == 8
    for layer in twin:
        assert sum(v.nbytes for v in narrow.state[layer.weight].values()) < 4 * layer.weight.numel()


def test_torchs_state_and_fp32_weights_are_carried_on(device):
    stock = new_model(device, FP32)
    step_on(stock, theirs := torch.optim.AdamW(stock.parameters()), range(3))
    start = copy.deepcopy(list(stock.parameters()))
    model, ours = trained("8", device, steps=0)
    ours.load_master_state_dict(model, stock.state_dict())
    ours.load_state_dict(theirs.state_dict())
    assert bytes_held(ours) < 4 * sum(parameter.numel() for parameter in start)
    exported = ours.master_state_dict(model)
    torch.testing.assert_close(exported, stock.state_dict(), rtol=2**-15, atol=0)
    ours.load_master_state_dict(model, exported)
    assert_same(ours.master_state_dict(model), exported)
    ours.max_norm = None
    for run in ((stock, theirs), (model, ours)):
        step_on(*run, range(3, 6))
    for mine, wide, before in zip(masters(model, ours), stock.parameters(), start, strict=True):
        assert relative_error((mine - before).detach(), (wide - before).detach()) < 0.02


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))])
def test_a_copy_goes_on_alike(duplicate):
    second = duplicate(first := trained("8"))
    for run in (first, second):
        step_on(*run, range(3, 5))
    assert_same(masters(*second), masters(*first))


def test_whole_masters_that_load_before_their_weights_take_no_room_on_the_gpu(device):
    first, (twin, narrow) = trained("MasterWeights", device), trained("8", device, steps=1)
    narrow.load_state_dict(first[1].state_dict())
    assert all(narrow.state[layer.weight]["master"].is_cpu for layer in twin)
    twin.load_state_dict(first[0].state_dict())
    assert_same(masters(twin, narrow), masters(*first))
    step_on(twin, narrow, [3])
    assert bytes_held(narrow) == bytes_held(trained("8")[1])


def _change(name, change):
    return lambda entry: entry.update({name: change(entry[name])})


DAMAGE = {
    "no scales": lambda entry: entry.pop("block_scales"),
    "no first moment": lambda entry: entry.pop("exp_avg_8bit"),
    "no second moment": lambda entry: entry.pop("exp_avg_sq_8bit"),
    "no step": lambda entry: entry.pop("step"),
    "no master": lambda entry: entry.pop("master_remainder_8bit"),
    "short scales": _change("block_scales", lambda scales: scales[:, :-1]),
    "short codes": _change("exp_avg_8bit", lambda codes: codes[1:]),
    "cast scales": _change("block_scales", torch.Tensor.bfloat16),
    "cast codes": _change("exp_avg_sq_8bit", torch.Tensor.char),
    "cast master": _change("master_remainder_8bit", torch.Tensor.short),
    "garbled scales": _change("block_scales", torch.Tensor.bitwise_not),
    "huge scales": _change("block_scales", lambda scales: scales | 0xFFFFFF << 24),
    "not a tensor": _change("block_scales", lambda _: None),
    "on meta": _change("block_scales", lambda scales: scales.to("meta")),
    "both forms": lambda entry: entry.update(exp_avg=torch.zeros(64, 70)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_state_raises_before_anything_is_loaded(kind):
    good, (_, optimizer) = trained("8")[1].state_dict(), trained(kind, steps=1)
    before = copy.deepcopy(optimizer.state_dict())
    for name, damage in DAMAGE.items():
        damage((saved := copy.deepcopy(good))["state"][2])
        with pytest.raises(ValueError, match=r"state\[2\]"):
            optimizer.load_state_dict(saved)
            pytest.fail(f"{name} was loaded")
        assert_same(optimizer.state_dict()["state"], before["state"])


def test_a_full_state_dict_of_other_bits_is_refused_and_the_remedy_works():
    first, options = trained("32"), StateDictOptions(full_state_dict=True)
    weights, state = get_state_dict(*first, options=options)
    load = partial(
        set_state_dict, model_state_dict=weights, optim_state_dict=state, options=options
    )
    with pytest.raises(ValueError, match="set each group's state_bits"):
        load(*trained("8"))
    load(*(second := trained("32", steps=0)))
    second[1].param_groups[0]["state_bits"] = 8
    step_on(*second, [3])
    assert bytes_held(second[1]) == bytes_held(trained("8")[1])


def test_a_stored_state_of_format_3_still_means_the_same():
    stored = torch.load(Path(__file__).parents[1] / "data" / "optimizer_v3.pt")
    weight = nn.Parameter(stored["weight"])
    optimizer = fw.AdamW([weight])
    optimizer.load_state_dict(stored["optimizer"])
    assert_same(optimizer.master(weight), stored["master"])
    for name in ("exp_avg", "exp_avg_sq"):
        torch.testing.assert_close(optimizer.state[weight][name], stored[name], rtol=1e-5, atol=0)
