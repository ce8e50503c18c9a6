"""Distributed checkpoints hold whole tensors, while `state_dict()` holds this rank's shards."""

import copy
import gc
import io
import warnings
import weakref
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrize, prune

from .setting import Twins, assert_exact
from helpers import FP64


def erased(model):
    for parameter in model.parameters():
        nn.init.constant_(parameter, torch.nan)
    return model


def read_whole(folder, like):
    """What one process with no tensor parallelism finds in a checkpoint."""
    state = copy.deepcopy(like)
    for tensor in torch.utils._pytree.tree_leaves(state):
        if isinstance(tensor, torch.Tensor):
            tensor.fill_(torch.nan)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state


def assert_holds_its_shards(twins, model):
    for name, parameter in model.named_parameters():
        assert type(parameter) is nn.Parameter
        assert_exact(parameter.detach(), twins.part(name, twins.whole.get_parameter(name).detach()))


def a_checkpoint_holds_the_whole_model_by_every_route(setting):
    twins = Twins(setting, FP64)
    offload = StateDictOptions(cpu_offload=True)
    routes = {
        "get": get_model_state_dict,
        "offloaded": lambda model: get_model_state_dict(model, options=offload),
        "plain": lambda model: model.state_dict(),
        "copied": lambda model: copy.deepcopy(model.state_dict()),
        "stateful": lambda model: model,
    }
    expected, results = {"model": twins.whole.state_dict()}, []
    for name, route in routes.items():
        dcp.save({"model": route(twins.model)}, checkpoint_id=setting.folder / name)
        model = erased(copy.deepcopy(twins.model))
        state = {"model": route(model)}
        dcp.load(state, checkpoint_id=setting.folder / name)
        if name != "stateful":
            model.load_state_dict(state["model"])
        results.append((model, read_whole(setting.folder / name, expected)))
    for model, whole in results:
        assert_holds_its_shards(twins, model)
        torch.testing.assert_close(whole, expected, rtol=0, atol=0)


def whole_tensors_load_and_are_gathered(setting):
    twins, options = Twins(setting, FP64), StateDictOptions(full_state_dict=True)
    expected = twins.whole.state_dict()
    gathered = get_model_state_dict(twins.model, options=options)
    models = [erased(copy.deepcopy(twins.model)) for _ in range(3)]
    set_model_state_dict(models[0], dict(gathered), options=options)
    models[1].load_state_dict(expected, assign=True)
    models[2].load_state_dict(get_model_state_dict(twins.model), assign=True)
    dcp.async_save(get_model_state_dict(twins.model), checkpoint_id=setting.folder).result()
    for whole in (gathered, read_whole(setting.folder, expected)):
        torch.testing.assert_close(whole, expected, rtol=0, atol=0)
    for model in models:
        assert_holds_its_shards(twins, model)
    if setting.size > 1:  # its copy would pass for a replica
        with pytest.raises(RuntimeError, match="get_model_state_dict"):
            dcp.async_save(twins.model.state_dict(), checkpoint_id=setting.folder / "plain")
    with pytest.raises(RuntimeError, match="size mismatch"):
        twins.model.load_state_dict({**expected, "0.weight": torch.ones(48, 8)})


def state_dict_still_holds_plain_shards(setting):
    twins = Twins(setting)
    state = twins.model.state_dict()
    for name, parameter in twins.model.named_parameters():
        assert type(state[name]) is torch.Tensor
        assert state[name].size() == state[name].shape == parameter.shape
        assert twins.model.state_dict()[name].size(0) == len(parameter)
        assert state[name].data_ptr() == parameter.data_ptr()
        assert twins.model.state_dict(keep_vars=True)[name] is parameter
        assert not vars(parameter)
    state["0.weight"].data = state["0.weight"].double()
    torch.save(state, file := io.BytesIO())
    assert b"fused_wgrad" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert loaded["0.weight"].dtype == FP64
    erased(twins.model).load_state_dict(loaded)
    assert_holds_its_shards(twins, twins.model)
    gc.disable()
    dropped = weakref.ref(state.pop("2.weight"))()
    gc.enable()
    assert dropped is None


def a_checkpoint_with_keys_for_each_rank_takes_detached_shards(setting):
    twins, key = Twins(setting), f"rank {setting.group.rank()}"
    bare = {name: parameter.detach().clone() for name, parameter in twins.model.named_parameters()}
    dcp.save({key: bare}, checkpoint_id=setting.folder)
    state = erased(twins.model).state_dict()
    if setting.size > 1:
        with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
            dcp.load({key: state}, checkpoint_id=setting.folder)
    detached = {name: tensor.detach() for name, tensor in state.items()}
    dcp.load({key: detached}, checkpoint_id=setting.folder)
    assert_holds_its_shards(twins, twins.model)


def pruned_and_parametrized_shards_are_saved_whole(setting):
    twins = Twins(setting, FP64)
    mask = setting.signs(24, 8).abs()
    for model, own in ((twins.model, setting.shard(mask)), (twins.whole, mask)):
        prune.custom_from_mask(model[0], "weight", own)
        for name in ("weight", "bias"):
            parametrize.register_parametrization(model[2], name, nn.Hardtanh(-2, 2))
    expected = twins.whole.state_dict()
    dcp.save(twins.model.state_dict(), checkpoint_id=setting.folder)
    torch.testing.assert_close(read_whole(setting.folder, expected), expected, rtol=0, atol=0)


def step(twins, optimizers):
    twins.microbatch()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def training_resumes_on_another_number_of_ranks(setting):
    pair, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    before, after = Twins(setting, FP64), Twins(replace(setting, group=pair), FP64)
    for model in (before.model, after.model, before.whole):
        model[1] = nn.Tanh()  # at ReLU's corner, a rounding would decide the gradient
    first, second, unsplit = (
        torch.optim.AdamW(model.parameters(), 0.1, eps=1e-2)
        for model in (before.model, after.model, before.whole)
    )
    step(before, [first, unsplit])
    model_state, optimizer_state = get_state_dict(before.model, first)
    dcp.save({"model": model_state, "optimizer": optimizer_state}, checkpoint_id=setting.folder)

    model_state, optimizer_state = get_state_dict(erased(after.model), second)
    state = {"model": model_state, "optimizer": optimizer_state}
    dcp.load(state, checkpoint_id=setting.folder)
    set_state_dict(
        after.model, second, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    after.whole = before.whole
    step(after, [second, unsplit])
    for name, parameter in after.model.named_parameters():
        expected = after.part(name, after.whole.get_parameter(name))
        torch.testing.assert_close(parameter, expected, rtol=0, atol=1e-10)


def shards_that_fsdp_shards_again_are_saved_whole(setting):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    twins = Twins(replace(setting, group=mesh.get_group("tensor")), FP64)
    model = fully_shard(twins.model, mesh=mesh["data"])
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    expected, results = twins.whole.state_dict(), []
    routes = {"get": get_model_state_dict, "plain": lambda model: model.state_dict()}
    for name, route in routes.items():
        dcp.save(route(model), checkpoint_id=setting.folder / name)
        state = route(erased(model))
        dcp.load(state, checkpoint_id=setting.folder / name)
        model.load_state_dict(state)
        results.append(read_whole(setting.folder / name, expected))
    full = StateDictOptions(full_state_dict=True)
    set_model_state_dict(erased(model), dict(expected), options=full)
    model_state, optimizer_state = get_state_dict(model, optimizer)
    set_state_dict(model, optimizer, model_state_dict=model_state, optim_state_dict=optimizer_state)
    results.append(get_model_state_dict(model, options=full))
    for whole in results:
        torch.testing.assert_close(whole, expected, rtol=0, atol=0)
    for name, parameter in model.named_parameters():
        assert optimizer_state["state"][name]["exp_avg"].shape == expected[name].shape
        assert optimizer.state[parameter]["exp_avg"].shape == parameter.shape
