"""FSDP2 and HSDP."""

import copy
import importlib
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import (
    FSDPModule,
    MixedPrecisionPolicy,
    fully_shard,
    register_fsdp_forward_method,
)

import fused_wgrad as fw
from fused_wgrad._engines import _internals

import whole_numbers as exact
from helpers import BF16, FP32
from rank_pool import ON_TWO
from set_ups import Branches, accumulate, shard, wide_model

POLICIES = {
    "fp32-weights": (FP32, MixedPrecisionPolicy(BF16, FP32)),
    "no-reduce-dtype": (FP32, MixedPrecisionPolicy(BF16)),
    "accelerates-policy": (FP32, MixedPrecisionPolicy(BF16, BF16, BF16)),
    "bf16-weights": (BF16, MixedPrecisionPolicy()),
    "bf16-weights-and-policy": (BF16, MixedPrecisionPolicy(BF16, FP32)),
}


@pytest.mark.parametrize(
    "policy, converts_first",
    [*((policy, True) for policy in POLICIES), ("fp32-weights", False), ("bf16-weights", False)],
)
def test_gradients_never_pass_through_bf16(ranks, policy, converts_first):
    dtype, mp_policy = POLICIES[policy]
    model = wide_model(ranks, dtype) if converts_first else exact.new_model(ranks.device, dtype)
    shard(model, ranks.mesh(dp=-1), mp_policy=mp_policy)
    if not converts_first:
        fw.convert(model, grad_dtype=FP32)
    for times, syncs_each in enumerate((True, False), 1):
        accumulate(model, ranks, syncs_each)
        exact.assert_exact(model, ranks.size, times)


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_hsdp(ranks, dtype):
    mesh = ranks.mesh(replicate=2, shard=-1)
    model = shard(wide_model(ranks, dtype), mesh, mp_policy=MixedPrecisionPolicy(BF16))
    accumulate(model, ranks)
    exact.assert_exact(model, ranks.size)
    for index, (ids, target) in enumerate(exact.batches(ranks.rank, ranks.device)):
        model.set_requires_all_reduce(index == exact.MICRO_BATCHES - 1)
        exact.loss_of(model(ids), target).backward()
    exact.assert_exact(model, ranks.size, times=2)


@pytest.mark.parametrize("reshard_after_forward", [True, False])
@ON_TWO
def test_checkpointed_blocks(ranks, reshard_after_forward):
    model = wide_model(ranks)
    for index, block in enumerate(model.blocks):
        model.blocks[index] = checkpoint_wrapper(block)
    shard(model, ranks.mesh(dp=-1), reshard_after_forward=reshard_after_forward)
    accumulate(model, ranks)
    exact.assert_exact(model, ranks.size)


@ON_TWO
def test_the_report_knows_the_parameters_that_layers_see(ranks):
    model = shard(wide_model(ranks), ranks.mesh(dp=-1))
    total = sum(parameter.numel() for parameter in model.parameters())
    for _ in range(2):  # FSDP2 makes them in the first pass
        with fw.report(model) as report:
            accumulate(model, ranks)
        assert report.fused_share == pytest.approx(1 - exact.VOCABULARY / total)
        assert "head.shift" in str(report)


def test_a_model_built_on_meta_and_loaded_after_sharding(ranks):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    model = copy.deepcopy(fw.convert(exact.new_model("meta"), grad_dtype=FP32))
    shard(model, ranks.mesh(dp=-1)).to_empty(device=ranks.device)
    weights = exact.new_model(ranks.device).state_dict()
    set_model_state_dict(model, weights, options=StateDictOptions(full_state_dict=True))
    accumulate(model, ranks)
    exact.assert_exact(model, ranks.size)


@ON_TWO
def test_frozen_layers_groups_of_modules_and_unsharding_by_hand(ranks):
    model, mesh = wide_model(ranks), ranks.mesh(dp=-1)
    model.blocks[0].up.requires_grad_(False)
    fully_shard(list(model.blocks[:2]), mesh=mesh)
    fully_shard(model, mesh=mesh)
    for ids, target in exact.batches(ranks.rank, ranks.device):
        loss = exact.loss_of(model(ids), target)
        model.unshard()  # as pipeline schedules do
        loss.backward()
    exact.assert_exact(model, ranks.size)


@ON_TWO
def test_a_forward_method_of_another_name(ranks):
    model = wide_model(ranks, FP32)
    fully_shard(model, mesh=ranks.mesh(dp=-1), mp_policy=MixedPrecisionPolicy(BF16))
    model.predict = type(model).forward.__get__(model)
    register_fsdp_forward_method(model, "predict")
    for ids, target in exact.batches(ranks.rank, ranks.device):
        exact.loss_of(model.predict(ids), target).backward()
    exact.assert_exact(model, ranks.size)


@ON_TWO
def test_asking_for_fp32_after_a_pass_and_unconverting(ranks):
    model = shard(fw.convert(exact.new_model(ranks.device)), ranks.mesh(dp=-1))

    def assert_stock_dtype():
        accumulate(model, ranks)
        assert {parameter.grad.dtype for parameter in model.parameters()} == {BF16}
        model.zero_grad()

    assert_stock_dtype()
    fw.convert(model, grad_dtype=FP32)
    accumulate(model, ranks)
    exact.assert_exact(model, ranks.size)
    fw.unconvert(model)
    assert_stock_dtype()


@ON_TWO
def test_grad_dtype_set_by_a_forward_hook(ranks):
    def keep_fp32_gradients(module, _):
        for parameter in module.parameters():
            parameter.grad_dtype = FP32

    model = fw.convert(exact.new_model(ranks.device, FP32))
    shard(model, ranks.mesh(dp=-1), mp_policy=MixedPrecisionPolicy(BF16, FP32))
    for module in (*model.blocks, model):
        module.register_forward_pre_hook(keep_fp32_gradients)
    accumulate(model, ranks)
    exact.assert_exact(model, ranks.size)


@pytest.mark.only_on("4-gloo")
def test_resharding_to_a_smaller_group_after_forward(ranks):
    model = shard(wide_model(ranks), ranks.mesh(dp=-1), reshard_after_forward=2)
    for times, syncs_each in enumerate((True, False), 1):
        accumulate(model, ranks, syncs_each)
        exact.assert_exact(model, ranks.size, times)


@pytest.mark.parametrize("engine", ["replicate", "replicate_with_fsdp"])
@ON_TWO
def test_the_composable_forms_of_data_parallelism(ranks, engine):
    replicate = importlib.import_module(f"torch.distributed._composable.{engine}").replicate
    model = replicate(wide_model(ranks), **{"mesh": ranks.mesh(dp=-1)} if "fsdp" in engine else {})
    accumulate(model, ranks)
    exact.assert_exact(model, ranks.size)


@ON_TWO
@pytest.mark.skipif(
    not hasattr(FSDPModule, "set_reduce_scatter_unused_params"), reason="needs a newer torch"
)
def test_a_layer_that_only_one_rank_uses(ranks):
    model = fw.convert(Branches().to(ranks.device, BF16), grad_dtype=FP32)
    fully_shard(model, mesh=ranks.mesh(dp=-1)).set_reduce_scatter_unused_params(True)
    model(torch.ones(257, 1, dtype=BF16, device=ranks.device), ranks.rank).backward()
    gradients = [exact.whole(layer.weight.grad).item() for layer in model.layers]
    assert gradients == [128.5, 128.5, 0, 0]


@ON_TWO
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_sharding_and_casting_may_follow_the_optimizer(ranks, dtype):
    model = fw.convert(exact.new_model(ranks.device, dtype, tied=True))
    fw.AdamW(model.parameters())
    shard(model, ranks.mesh(dp=-1)).bfloat16()
    accumulate(model, ranks)
    exact.assert_exact(model, ranks.size, tied=True)


@ON_TWO
def test_an_optimizer_of_fp32_shards_leaves_a_bf16_reduction_alone(ranks):
    def gradients(optimizer):
        torch.manual_seed(0)
        model = nn.LayerNorm(2)
        model.rnn = nn.RNN(2, 2)  # whose weights FSDP2 assigns in each pass
        model.register_forward_hook(lambda module, _, output: output + module.rnn.bias_ih_l0)
        fw.convert(model.to(ranks.device))
        optimizer(model.parameters())
        fully_shard(model, mesh=ranks.mesh(dp=-1), mp_policy=MixedPrecisionPolicy(BF16, BF16))
        model(torch.randn(257, 2, device=ranks.device)).sum().backward()
        return [exact.whole(p.grad) for p in model.parameters() if p.grad is not None]

    torch.testing.assert_close(gradients(fw.AdamW), gradients(torch.optim.AdamW), rtol=0, atol=0)


@ON_TWO
@pytest.mark.parametrize("converts", [True, False], ids=["converted", "stock"])
def test_a_move_or_a_load_between_passes_keeps_fp32_gradients(ranks, converts):
    model = Branches().to(ranks.device, BF16)
    model = fw.convert(model) if converts else model
    for module in (model.layers[0], model):
        fully_shard(module, mesh=ranks.mesh(dp=-1), reshard_after_forward=False)
    fw.AdamW(model.parameters())
    changes = lambda: model.to(ranks.device), lambda: model.load_state_dict(model.state_dict())
    ones = torch.ones(256, 1, dtype=BF16, device=ranks.device)
    for step, change in enumerate(changes * 2, 1):
        (model(ones, 0) + model(ones, 1)).backward()
        with torch.no_grad():
            model(ones, 0)  # which leaves the modules unsharded
        change()
        for index in (0, 1):
            model(ones[:1], index).backward()
            grad = model.layers[index].weight.grad
            assert (grad * 1).dtype is FP32 and exact.whole(grad).item() == 257 * step


@ON_TWO
@pytest.mark.parametrize("order", ["convert, shard", "shard, convert", "convert, compile, shard"])
def test_a_shards_hook_runs_once_on_the_gradient_of_several_passes(ranks, order):
    torch.compiler.reset()
    model, converts_first = exact.new_model(ranks.device, FP32), order.startswith("convert")
    for block in model.blocks if "compile" in order else ():
        block.compile(backend="aot_eager")
    shard(fw.convert(model) if converts_first else model, ranks.mesh(dp=-1))
    if not converts_first:
        fw.convert(model)
    seen = []
    for name, parameter in model.named_parameters():
        parameter.register_post_accumulate_grad_hook(
            lambda parameter, name=name: seen.append((name, parameter.grad.clone()))
        )
    batches = exact.batches(ranks.rank, ranks.device)
    sum(exact.loss_of(model(ids), target) for ids, target in batches).backward()
    expected = exact.exact_gradients(ranks.size)
    assert sorted(name for name, _ in seen) == sorted(expected)
    assert all(exact.whole(grad).double().equal(expected[name]) for name, grad in seen)

    model.set_requires_gradient_sync(False)  # now no hook will run, so the layers add in place
    with fw.report(model) as report:
        exact.loss_of(model(batches[0][0]), batches[0][1]).backward()
    assert report.fused_share > 0.99


@ON_TWO
def test_later_passes_spend_no_time_on_dtypes(ranks):
    model = shard(fw.convert(exact.new_model(ranks.device)), ranks.mesh(dp=-1))
    optimizer = fw.AdamW(model.parameters(), lr=0.0)
    accumulate(model, ranks)
    with mock.patch.object(_internals, "reduce_in_grad_dtype") as set_up:
        optimizer.step()
        optimizer.zero_grad()
        accumulate(model, ranks)
    set_up.assert_not_called()
    exact.assert_exact(model, ranks.size)
