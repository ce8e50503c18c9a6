"""The two optimizers on FSDP2's shards."""

import pytest
import torch
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
)

import fused_wgrad as fw

import whole_numbers as exact
from helpers import BF16, FP32
from rank_pool import ON_TWO
from set_ups import accumulate, shard, wide_model


@pytest.mark.parametrize("kind", exact.OPTIMIZERS)
@pytest.mark.parametrize("layout", ["fsdp", "hsdp", "fp32-weights"])
def test_the_optimizers_step_the_shards_by_the_whole_norm(ranks, kind, layout):
    mesh = ranks.mesh(replicate=2, shard=-1) if layout == "hsdp" else ranks.mesh(dp=-1)
    if layout == "fp32-weights":
        model = shard(wide_model(ranks, FP32, True), mesh, mp_policy=MixedPrecisionPolicy(BF16))
    else:  # the optimizer alone asks for fp32 gradients
        model = shard(fw.convert(exact.new_model(ranks.device, tied=True)), mesh)
    optimizer = exact.new_optimizer(kind, model.parameters())
    exact.assert_steps_follow_fp64(
        model, optimizer, lambda: accumulate(model, ranks), ranks.size, tied=True
    )
    for parameter in model.parameters():
        moment = optimizer.state[parameter]["exp_avg"]
        assert moment.to_local().shape == parameter.to_local().shape
        assert moment.dtype is FP32


@pytest.mark.parametrize("kind", exact.OPTIMIZERS)
def test_an_overflow_in_one_shard_skips_the_step_on_all(ranks, kind):
    model = shard(wide_model(ranks, torch.float16), ranks.mesh(dp=-1))
    optimizer = exact.new_optimizer(kind, model.parameters(), loss_scale="dynamic")
    before = [exact.whole(parameter) for parameter in model.parameters()]
    ids, target = exact.batches(ranks.rank, ranks.device)[0]
    optimizer.scale(exact.loss_of(model(ids), target) / 2**16).backward()
    assert all(exact.whole(parameter.grad).isfinite().all() for parameter in model.parameters())
    if ranks.rank == 1:
        model.blocks[0].up.weight.grad.to_local()[0, 0] = torch.inf
    optimizer.step()
    assert all(map(torch.equal, before, map(exact.whole, model.parameters())))
    assert optimizer.loss_scale == 2**15


@ON_TWO
def test_a_main_grad_is_refused(ranks):
    model = shard(wide_model(ranks), ranks.mesh(dp=-1))
    with pytest.raises(TypeError, match=r"fused_wgrad\.AdamW"):
        fw.attach_main_grads(model.parameters())


@pytest.mark.parametrize("kind", exact.OPTIMIZERS)
@pytest.mark.parametrize("use_orig_params", [False, True])
@ON_TWO
def test_fsdp1_is_refused(ranks, kind, use_orig_params):
    model = FullyShardedDataParallel(
        exact.new_model(ranks.device),
        device_id=torch.empty(0, device=ranks.device).device,
        use_orig_params=use_orig_params,
    )
    with pytest.raises(TypeError, match="fully_shard"):
        exact.new_optimizer(kind, model.parameters())


@pytest.mark.parametrize("kind", exact.OPTIMIZERS)
@ON_TWO
def test_shards_offloaded_to_the_cpu(ranks, kind):
    policy = CPUOffloadPolicy(pin_memory=ranks.device == "cuda")
    model = shard(wide_model(ranks), ranks.mesh(dp=-1), offload_policy=policy)
    optimizer = exact.new_optimizer(kind, model.parameters())
    exact.assert_steps_follow_fp64(model, optimizer, lambda: accumulate(model, ranks), ranks.size)
