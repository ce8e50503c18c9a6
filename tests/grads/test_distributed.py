"""DDP, sharded norms and DTensor gradients, on two gloo ranks."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fused_wgrad as fw

from helpers import BF16, assert_norm, exact_norm, randn
from ranks import run_on_ranks


def ddp_reduces_grad(rank, device):
    width = 2048 if device == "cuda" else 8
    stock = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 4)).to(device)
    fused = fw.convert(copy.deepcopy(stock))
    inputs = randn(2, 512, width, device=device)
    for model in (stock, fused):
        wrapped = DistributedDataParallel(model)
        with fw.track_norm(model.parameters(), reread=False) as norm:
            with torch.autocast(device, BF16):
                loss = wrapped(inputs[rank]).square().mean()
            loss.backward()
        assert_norm(norm.total, exact_norm(p.grad for p in model.parameters()))
    for ours, theirs in zip(fused.parameters(), stock.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < theirs.grad.norm() / 100
        first_ranks = ours.grad.clone()
        dist.broadcast(first_ranks, 0)
        assert torch.equal(first_ranks, ours.grad)


def ddp_refuses_a_main_grad_set_by_hand(rank, device):
    layer = fw.Linear(4, 4, device=device)
    layer.weight.main_grad = torch.zeros_like(layer.weight)
    wrapped = DistributedDataParallel(layer)
    with pytest.raises(RuntimeError, match="DistributedDataParallel reduces only"):
        wrapped(randn(2, 4, device=device)).sum().backward()
    del wrapped
    layer(torch.ones(2, 4, device=device)).sum().backward()
    assert (layer.weight.main_grad == 2).all()


def segments_are_summed_over_shards(rank, device):
    flat, bounds = randn(1000, device=device), torch.tensor([0, 10, 10, 700, 1000])
    start = 500 * rank
    shard, offsets = flat[start : start + 500], (bounds - start).clamp(0, 500)
    norms = fw.segment_l2_norm(shard, offsets, shard_group=dist.group.WORLD)
    assert_norm(norms.per_tensor, [exact_norm([part]) for part in flat.tensor_split(bounds[1:-1])])
    assert_norm(norms.total, exact_norm([flat]))

    flat[999], found_inf = math.nan, torch.zeros(1, device=device)
    fw.segment_l2_norm(shard, offsets, found_inf=found_inf, shard_group=dist.group.WORLD)
    assert found_inf == 1


def clipping_is_over_all_shards(rank, device):
    whole = randn(2, 50, device=device)
    parameter = nn.Parameter(torch.zeros(50, device=device))
    for order in (2.0, math.inf, 1.0):
        for holders in (2, 1):  # a rank with nothing joins too
            parameter.grad = whole[rank].clone()
            mine = [parameter] if rank < holders else []
            total = fw.clip_grad_norm_(mine, 1.0, order, shard_group=dist.group.WORLD)
            assert_norm(total, whole[:holders].double().flatten().norm(order))
            if mine:
                torch.testing.assert_close(parameter.grad, whole[rank] / total)

    parameter.grad = None
    with fw.track_norm([parameter], shard_group=dist.group.WORLD) as norm:
        parameter.backward(whole[rank])
    assert_norm(norm.total, exact_norm([whole]))

    parameter.grad[0] = math.nan if rank else 1
    assert fw.clip_grad_norm_(parameter, 1.0, math.inf, shard_group=dist.group.WORLD).isnan()


def dtensor_gradients_count_once(rank, device):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    uneven, single, replicated, halves, plain = randn(5, 3, 4, device=device)
    parts = [
        (uneven, uneven.split(2)[rank], Shard(0)),
        (single[:1], single[: 1 - rank], Shard(0)),
        (replicated, replicated, Replicate()),
        (halves, halves / 2, Partial()),
    ]
    for order in (2.0, math.inf):
        parameters = [nn.Parameter(plain.clone())]
        parameters[0].grad = plain.clone()
        for whole, mine, placement in parts:
            gradient = DTensor.from_local(
                mine.clone(), mesh, [placement], shape=whole.shape, stride=whole.stride()
            )
            parameters.append(nn.Parameter(gradient.clone()))
            parameters[-1].grad = gradient
        everything = torch.cat([plain, *(whole for whole, _, _ in parts)]).double().flatten()
        total = fw.clip_grad_norm_(parameters, 1.0, order)
        assert_norm(total, everything.norm(order))
        for parameter, (_, mine, _) in zip(parameters[1:], parts, strict=True):
            torch.testing.assert_close(parameter.grad.to_local(), mine / total)


@pytest.mark.parametrize(
    "body",
    [
        ddp_reduces_grad,
        ddp_refuses_a_main_grad_set_by_hand,
        segments_are_summed_over_shards,
        clipping_is_over_all_shards,
    ],
)
def test_on_two_ranks(device, body):
    run_on_ranks(2, body, device)


def test_dtensor_gradients(device):
    run_on_ranks(
        2, dtensor_gradients_count_once, device, backend="nccl" if device == "cuda" else "gloo"
    )
