"""Pipeline stages and DTensor shards on two ranks, against one process that has everything."""

import contextlib
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fused_wgrad as fw

from helpers import BF16, FP16, FP32, assert_norm, exact_norm, randn
from optimizers import BUILDERS, MEMORYLESS, assert_same, full
from ranks import run_on_ranks

NEW = [BUILDERS[name] for name in ("AdamW", "MasterWeights", "MasterWeights-fused")]


def stages_clip_and_skip_together(rank, device, build):
    weight = full(1.0, device, FP16)
    optimizer = build(
        [weight], **MEMORYLESS, max_norm=5, loss_scale="dynamic", shard_group=dist.group.WORLD
    )
    weight.grad = torch.ones_like(weight, dtype=FP32)
    with pytest.raises(RuntimeError, match="no loss was scaled"):
        optimizer.step()
    for scale, slopes in ((2**16, (3, math.inf)), (2**15, (3, 4))):
        if rank == 1:  # the last stage alone has the loss
            optimizer.scale(torch.ones((), device=device))
        weight.grad.fill_(scale * slopes[rank])
        optimizer.step()
    assert optimizer.grad_norm == 10 and optimizer.loss_scale == 2**15
    clipped = (1.5, 2.0)[rank]
    assert optimizer.master(weight)[0].item() == pytest.approx(1 - clipped / (clipped + 1))

    # A stage with nothing to train still takes part.
    weight.grad = weight.grad.fill_(4 * 2**15) if rank else None
    optimizer.step()
    assert optimizer.grad_norm == 8

    # The last stage notices a later loss that was not scaled, and the others skip that step.
    weight.grad = torch.full_like(weight, 2**15, dtype=FP32)
    if rank == 1:
        optimizer.scale(torch.ones((), device=device))
    optimizer.step()
    before = optimizer.master(weight)
    with pytest.raises(RuntimeError, match="no loss was") if rank else contextlib.nullcontext():
        optimizer.step()
    assert_same(optimizer.master(weight), before)


def shards_follow_the_whole(rank, device, build):
    from torch.distributed.checkpoint import state_dict as checkpoint
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    # Uneven shards, an empty one, and a replica whose gradient is yet to be summed.
    cases = [((5, 3), BF16, Shard(0)), ((1, 3), FP16, Shard(0)), ((4, 3), FP32, Shard(1))]
    cases.append(((3,), BF16, Replicate()))
    whole = [nn.Parameter(randn(*shape, dtype=dtype, device=device)) for shape, dtype, _ in cases]

    def sharded(tensor, placement):
        return distribute_tensor(tensor.detach().clone(), mesh, [placement], src_data_rank=None)

    def make():
        model = nn.ParameterList(sharded(w, case[2]) for w, case in zip(whole, cases, strict=True))
        return model, build(model.parameters(), lr=0.1, max_norm=1.0, loss_scale=4)

    model, ours = make()
    theirs = fw.AdamW(whole, lr=0.1, max_norm=1.0)
    options = checkpoint.StateDictOptions(full_state_dict=True)
    for _ in range(3):
        for twin, parameter, (*_, placement) in zip(whole, model, cases, strict=True):
            twin.grad = torch.randn_like(twin, dtype=FP32)
            scaled = ours.scale(twin.grad)
            if placement.is_replicate():
                parameter.grad = DTensor.from_local(scaled / 2, mesh, [Partial()])
            else:
                parameter.grad = sharded(scaled, placement)
        ours.step()
        theirs.step()
        assert_norm(ours.grad_norm, exact_norm(twin.grad for twin in whole))
        before = [ours.master(parameter).full_tensor() for parameter in model]
        torch.testing.assert_close(before, list(map(theirs.master, whole)))
        assert ours.state[model[0]]["exp_avg"].to_local().shape == (3 - rank, 3)

        weights, state = checkpoint.get_state_dict(model, ours, options=options)
        model, ours = make()
        checkpoint.set_state_dict(
            model, ours, model_state_dict=weights, optim_state_dict=state, options=options
        )
        assert_same([ours.master(parameter).full_tensor() for parameter in model], before)
    with pytest.raises(ValueError, match="set_state_dict"):
        ours.load_state_dict(theirs.state_dict())


def tensor_parallel_state_is_saved_whole(rank, device, build, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import (
        get_optimizer_state_dict,
        set_optimizer_state_dict,
    )

    layer = fw.tensor_parallel.ColumnParallelLinear(4, 8, bias=False, group=dist.group.WORLD)
    saved, fresh = (build(layer.to(device, BF16).parameters()) for _ in range(2))
    (layer.weight.to_local().sum() * (rank + 1)).backward()
    saved.step()
    dcp.save(get_optimizer_state_dict(layer, saved), checkpoint_id=folder)
    dcp.load(state := get_optimizer_state_dict(layer, fresh), checkpoint_id=folder)
    assert state["state"]["weight"]["exp_avg"].shape == (8, 4)
    set_optimizer_state_dict(layer, fresh, state)
    assert_same(fresh.state[layer.weight], saved.state[layer.weight])

    for other in NEW[:2]:  # in place, and into either kind
        fresh = other(layer.parameters())
        dcp.load(get_optimizer_state_dict(layer, fresh), checkpoint_id=folder)
        assert_same(fresh.master(layer.weight), saved.master(layer.weight))

    whole = randn(8, 4, device=device)
    fresh.load_master_state_dict(layer, {"weight": whole})
    assert_same(fresh.master(layer.weight).to_local(), whole.chunk(2)[rank])
    dcp.save(fresh.master_state_dict(layer), checkpoint_id=folder / "masters")
    dcp.load(loaded := {"weight": torch.empty_like(whole)}, checkpoint_id=folder / "masters")
    assert_same(loaded["weight"], whole)


def every_case(rank, device, folder):
    for index, build in enumerate(NEW):
        tensor_parallel_state_is_saved_whole(rank, device, build, folder / str(index))
        stages_clip_and_skip_together(rank, device, build)
        shards_follow_the_whole(rank, device, build)


def test_stages_and_shards(device, tmp_path):
    run_on_ranks(2, every_case, device, tmp_path, backend="nccl" if device == "cuda" else "gloo")
