"""Distributed checkpoints hold whole tensors, and plain tensors load, whole or as shards."""

import copy
import io
import warnings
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
from torch.distributed.tensor import DTensor, Shard
from torch.nn.utils import parametrize, prune

import fused_wgrad as fw
from fused_wgrad.tensor_parallel import ColumnParallelLinear, RowParallelLinear

from .setting import Twins, assert_exact, local
from helpers import BF16, FP32, FP64, relative_error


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
        assert isinstance(parameter, DTensor) and isinstance(parameter, nn.Parameter)
        assert_exact(parameter.detach(), twins.part(name, twins.whole.get_parameter(name).detach()))


def a_checkpoint_holds_the_whole_model_by_every_route(setting):
    twins = Twins(setting, FP64)
    offload = StateDictOptions(cpu_offload=True)
    routes = {
        "get": get_model_state_dict,
        "offloaded": lambda model: get_model_state_dict(model, options=offload),
        "plain": lambda model: model.state_dict(),
        "copied": lambda model: copy.deepcopy(model.state_dict()),
        "cast": lambda model: {k: v.float().double() for k, v in model.state_dict().items()},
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
    dcp.async_save(twins.model.state_dict(), checkpoint_id=setting.folder).result()
    for whole in (gathered, read_whole(setting.folder, expected)):
        torch.testing.assert_close(whole, expected, rtol=0, atol=0)
    for model in models:
        assert_holds_its_shards(twins, model)
    with pytest.raises(RuntimeError, match="size mismatch"):
        twins.model.load_state_dict({**expected, "0.weight": torch.ones(48, 8)})


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def as_plain_shards(state):
    """What the layers and their optimizers once saved."""
    return through_a_file(torch.utils._pytree.tree_map(local, state))


def saved_dtensors_and_plain_shards_load(setting):
    twins = Twins(setting)
    for saved in (through_a_file, as_plain_shards):
        for assign in (False, True):
            model = erased(copy.deepcopy(twins.model))
            model.load_state_dict(saved(twins.model.state_dict()), assign=assign)
            assert_holds_its_shards(twins, model)
    with pytest.raises(TypeError, match="expected a DTensor"):
        model[0].weight = nn.Parameter(model[0].weight.to_local())


def optimizers_resume_from_plain_shards(setting):
    def train(model, optimizer):
        model(input).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for dtype, build in (
        (FP32, torch.optim.AdamW),
        (BF16, fw.AdamW),
        (BF16, lambda parameters: fw.MasterWeights(torch.optim.AdamW(parameters))),
    ):
        twins = Twins(setting, dtype)
        input, _ = twins.inputs()
        models = twins.model, copy.deepcopy(twins.model)
        first, second = (build(model.parameters()) for model in models)
        for _ in range(2):  # torch's is seen at its first step, and at each load after that
            train(models[0], first)
            models[1].load_state_dict(as_plain_shards(models[0].state_dict()))
            second.load_state_dict(as_plain_shards(first.state_dict()))
            for model, optimizer in zip(models, (first, second), strict=True):
                train(model, optimizer)
            found, expected = (as_plain_shards(o.state_dict()["state"]) for o in (second, first))
            torch.testing.assert_close(found, expected, rtol=0, atol=0)


def a_checkpoint_with_keys_for_each_rank_takes_local_shards(setting):
    twins, key = Twins(setting), f"rank {setting.group.rank()}"
    dcp.save({key: as_plain_shards(twins.model.state_dict())}, checkpoint_id=setting.folder)
    shards = {name: value.to_local() for name, value in erased(twins.model).state_dict().items()}
    dcp.load({key: shards}, checkpoint_id=setting.folder)
    assert_holds_its_shards(twins, twins.model)


def pruned_and_parametrized_shards_are_saved_whole(setting):
    twins = Twins(setting, FP64)
    mask = setting.signs(24, 8).abs()
    split = DTensor.from_local(setting.shard(mask), twins.model[0].weight.device_mesh, [Shard(0)])
    for model, own in ((twins.model, split), (twins.whole, mask)):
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
        torch.testing.assert_close(local(parameter), expected, rtol=0, atol=1e-10)


def eight_bit_state_steps_and_reshards(setting):
    """Four ranks' shards of 192 columns would cut a block, and two ranks' would not."""

    def run(whole, group, state_bits):
        model = copy.deepcopy(whole)
        if group is not None:
            model[0] = ColumnParallelLinear.from_linear(whole[0], group=group)
            model[1] = RowParallelLinear.from_linear(whole[1], group=group)
        return model, fw.AdamW(model.parameters(), 1e-3, max_norm=1.0, state_bits=state_bits)

    def train(model, optimizer, inputs):
        for input in inputs:
            model(input).float().mul(input).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        masters = (optimizer.master(layer.weight) for layer in model)
        return torch.cat([getattr(m, "full_tensor", m.clone)().flatten() for m in masters])

    pair, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    checks = []
    for inner, first, second in (
        (256, setting.group, pair),
        (256, pair, None),
        (192, setting.group, pair),
        (192, pair, setting.group),
    ):
        whole = nn.Sequential(nn.Linear(64, inner), nn.Linear(inner, 64)).bfloat16()
        inputs, folder = torch.randn(6, 128, 64).bfloat16(), setting.folder / str(len(checks))
        saved, resumed, exact = run(whole, first, 8), run(whole, second, 8), run(whole, None, 32)
        start, halfway = train(*exact, []), train(*saved, inputs[:3])
        dcp.save(dict(zip("mo", get_state_dict(*saved), strict=True)), checkpoint_id=folder)
        state = dict(zip("mo", get_state_dict(*resumed), strict=True))
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(*resumed, model_state_dict=state["m"], optim_state_dict=state["o"])
        loaded, end = train(*resumed, []), train(*resumed, inputs[3:])
        is_8_bit = ["exp_avg_8bit" in resumed[1].state[layer.weight] for layer in resumed[0]]
        checks.append((inner, second, is_8_bit, halfway, loaded, end, start, train(*exact, inputs)))
    for inner, second, is_8_bit, halfway, loaded, end, start, expected in checks:
        assert is_8_bit == [True, (inner, second) != (192, setting.group)]
        torch.testing.assert_close(loaded, halfway, rtol=0 if inner == 256 else 2**-15, atol=0)
        assert relative_error(end - start, expected - start) < 0.04


def shards_that_fsdp_shards_again_are_saved_whole(setting):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    twins = Twins(replace(setting, group=mesh.get_group("tensor")), FP64, outputs=6)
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
    # Plain shards were DTensors on FSDP2's mesh alone.
    stored = {
        name: DTensor.from_local(value.to_local().clone(), mesh["data"], [Shard(0)])
        for name, value in model.state_dict().items()
        if name != "2.bias"
    }
    erased(model).load_state_dict(stored | {"2.bias": expected["2.bias"]})
    full = StateDictOptions(full_state_dict=True)
    results.append(get_model_state_dict(model, options=full))
    set_model_state_dict(erased(model), dict(expected), options=full)
    twins.microbatch()
    for name, parameter in model.named_parameters():
        assert_exact(parameter.grad.full_tensor(), twins.whole.get_parameter(name).grad)
    optimizer.zero_grad()
    model_state, optimizer_state = get_state_dict(model, optimizer)
    set_state_dict(model, optimizer, model_state_dict=model_state, optim_state_dict=optimizer_state)
    results.append(get_model_state_dict(model, options=full))
    for whole in results:
        torch.testing.assert_close(whole, expected, rtol=0, atol=0)
    for name, parameter in model.named_parameters():
        assert optimizer_state["state"][name]["exp_avg"].shape == expected[name].shape
        assert optimizer.state[parameter]["exp_avg"].shape == parameter.shape
