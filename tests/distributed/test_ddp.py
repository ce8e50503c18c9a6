"""DistributedDataParallel, with 16-bit weights and fp32 gradients."""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import fused_wgrad as fw

import whole_numbers as exact
from helpers import BF16, FP32, FP64
from rank_pool import ON_TWO
from set_ups import ROOT, Branches, accumulate, assert_holds_the_gradients, wide_model

OPTIONS = {
    "default": {},
    "small-buckets": {"bucket_cap_mb": 0.001},
    "bucket-view": {"gradient_as_bucket_view": True},
    "find-unused": {"find_unused_parameters": True, "bucket_cap_mb": 0.001},
    "find-unused-bucket-view": {"find_unused_parameters": True, "gradient_as_bucket_view": True},
    "static-graph": {"static_graph": True},
}
for newer in ("batched_grad_copy", "lazy_bucket_allocation"):
    if newer in inspect.signature(DistributedDataParallel).parameters:
        OPTIONS[newer] = {newer: True, "gradient_as_bucket_view": True}
        OPTIONS[f"find-unused-{newer}"] = {newer: True, "find_unused_parameters": True}
BOTH_KINDS = pytest.mark.parametrize("options", ["default", "find-unused"])


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("converts_first", [True, False], ids=["convert-first", "wrap-first"])
def test_gradients_are_summed_and_reduced_in_fp32(ranks, options, converts_first):
    model = wide_model(ranks) if converts_first else exact.new_model(ranks.device)
    model = DistributedDataParallel(model, **OPTIONS[options])
    if not converts_first:
        fw.convert(model, grad_dtype=FP32)
    for step, syncs_each in enumerate((True, False, False)):
        accumulate(model, ranks, syncs_each)
        exact.assert_exact(model, ranks.size)
        model.zero_grad(set_to_none=step == 0)


@ON_TWO
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("attaches_first", [True, False], ids=["attach-first", "wrap-first"])
def test_attached_main_grads_are_reduced(ranks, options, dtype, attaches_first):
    model = fw.convert(exact.new_model(ranks.device, dtype))
    flat = fw.attach_main_grads(model.parameters()) if attaches_first else None
    model = DistributedDataParallel(model, **OPTIONS[options])
    flat = flat if attaches_first else fw.attach_main_grads(model.parameters())
    for step, syncs_each in enumerate((True, False, False)):
        accumulate(model, ranks, syncs_each)
        exact.assert_exact(model, ranks.size)
        assert_holds_the_gradients(flat, model.parameters())
        model.zero_grad(set_to_none=step == 0)


@ON_TWO
@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("options", ["find-unused", "find-unused-bucket-view"])
def test_attached_main_grads_that_only_some_ranks_or_steps_use(ranks, options, dtype):
    model = fw.convert(Branches().to(ranks.device, dtype))
    flat = fw.attach_main_grads(model.parameters())
    wrapped = DistributedDataParallel(model, **OPTIONS[options])
    ones = torch.ones(257, 1, dtype=dtype, device=ranks.device)
    for first in (0, 1, 2, 0):  # a rank's layer is the one that the other had in the last step
        model.zero_grad()
        wrapped(ones, first + ranks.rank).backward()
        expected = [128.5 if index - first in (0, 1) else 0 for index in range(4)]
        assert [layer.weight.main_grad.item() for layer in model.layers] == expected
        assert_holds_the_gradients(flat, model.parameters())


@pytest.mark.parametrize("kind", exact.OPTIMIZERS)
@pytest.mark.parametrize("wraps_first", [True, False], ids=["wrap-first", "optimizer-first"])
def test_the_optimizer_alone_asks_for_fp32(ranks, kind, wraps_first):
    model = fw.convert(exact.new_model(ranks.device, tied=True))
    wrapped = DistributedDataParallel(model) if wraps_first else None
    optimizer = exact.new_optimizer(kind, model.parameters())
    wrapped = wrapped or DistributedDataParallel(model, find_unused_parameters=True)
    exact.assert_steps_follow_fp64(
        model, optimizer, lambda: accumulate(wrapped, ranks), ranks.size, tied=True
    )


@BOTH_KINDS
@ON_TWO
def test_a_communication_hook_gets_fp32_buckets_while_backward_runs(ranks, options):
    model = DistributedDataParallel(
        wide_model(ranks), **OPTIONS[options] | OPTIONS["small-buckets"]
    )
    seen = []

    def hook(group, bucket):
        seen.append((bucket.buffer().dtype, model.module.embedding.weight.grad is None))
        return allreduce_hook(group, bucket)

    model.register_comm_hook(None, hook)
    accumulate(model, ranks)
    exact.assert_exact(model, ranks.size)
    model.zero_grad()
    seen.clear()
    ids, target = exact.batches(ranks.rank, ranks.device)[0]
    exact.loss_of(model(ids), target).backward()
    assert seen[0] == (FP32, True) and seen[-1] == (FP32, False)


def test_parameters_that_only_some_ranks_or_passes_use(ranks):
    model = fw.convert(Branches().to(ranks.device, BF16), grad_dtype=FP32)
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    ones = torch.ones(257, 1, dtype=BF16, device=ranks.device)
    for _ in range(2):
        with wrapped.no_sync():
            wrapped(ones, 2).backward()
        wrapped(ones, min(ranks.rank, 1)).backward()
        *used, unused = (layer.weight.grad for layer in model.layers)
        share = 257 / ranks.size
        assert [grad.item() for grad in used] == [share, 257 - share, 257]
        assert unused is None
        model.zero_grad()


@BOTH_KINDS
@ON_TWO
def test_channels_last_sparse_and_fp32_parameters_alongside(ranks, options):
    is_sparse = ranks.device == "cpu" and options == "default"  # NCCL takes none

    def gradients(dtype):
        torch.manual_seed(0)
        layers = nn.ModuleDict(
            {
                "convolution": nn.Conv2d(2, 3, 2).to(dtype, memory_format=torch.channels_last),
                "linear": nn.Linear(2, 2).to(torch.promote_types(dtype, FP32)),
                "rows": nn.Embedding(4, 2, sparse=is_sparse).to(dtype),
            }
        ).to(ranks.device)
        x = torch.arange(8, device=ranks.device).view(1, 2, 2, 2) + ranks.rank
        layers.forward = lambda: (
            layers.convolution(x.to(dtype)).sum()
            + layers.linear(x.to(layers.linear.weight.dtype)).sum()
            + layers.rows(x % 4).sum()
        )
        if dtype is BF16:
            fw.convert(layers, grad_dtype=FP32)
        wrapped = DistributedDataParallel(layers, **OPTIONS[options])
        wrapped().backward()
        return [parameter.grad.to_dense().double() for parameter in layers.parameters()]

    torch.testing.assert_close(gradients(BF16), gradients(FP64), rtol=0, atol=0)


@BOTH_KINDS
def test_a_rank_that_has_run_out_of_data_sends_zeros(ranks, options):
    layer = fw.convert(nn.Linear(1, 1).to(ranks.device, BF16), grad_dtype=FP32)
    wrapped = DistributedDataParallel(layer, **OPTIONS[options])
    with wrapped.join():
        for _ in range(1 if ranks.rank else 3):
            layer.zero_grad()
            wrapped(torch.ones(257, 1, dtype=BF16, device=ranks.device)).sum().backward()
    assert layer.weight.grad == (257 if ranks.rank else 257 / ranks.size)


@BOTH_KINDS
@ON_TWO
def test_a_copy_of_the_wrapper(ranks, options):
    model = DistributedDataParallel(wide_model(ranks), **OPTIONS[options])
    accumulate(model, ranks)
    model = copy.deepcopy(model)
    accumulate(model, ranks)
    exact.assert_exact(model, ranks.size)


@pytest.mark.only_on("2-gloo")
@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older torch cannot read 2.13's DDP")
def test_wrappers_that_the_release_pickled(ranks):
    wrappers = torch.load(ROOT / "tests/data/ddp_0.1.0.pt", weights_only=False)
    assert [wrapper.find_unused_parameters for wrapper in wrappers] == [False, True]
    for wrapper in wrappers:
        wrapper(torch.ones(1 + 512 * ranks.rank, 1, dtype=BF16)).sum().backward()
        assert [parameter.grad.item() for parameter in wrapper.parameters()] == [257, 257]


@ON_TWO
def test_one_rank_may_evaluate_first_and_the_optimizer_hold_only_some(ranks):
    model = DistributedDataParallel(fw.convert(exact.new_model(ranks.device)))
    fw.AdamW(model.module.blocks.parameters())
    if ranks.rank == 0:
        with torch.no_grad():
            model(exact.batches(0, ranks.device)[0][0])
    accumulate(model, ranks)
    exact.assert_exact(model, ranks.size)


@ON_TWO
def test_a_stock_model_keeps_its_buckets(ranks):
    wide_model(ranks)
    model = DistributedDataParallel(exact.new_model(ranks.device))
    accumulate(model, ranks)
    assert {parameter.grad.dtype for parameter in model.parameters()} == {BF16}


@ON_TWO
def test_what_cannot_be_reduced_in_fp32_is_refused(ranks):
    model = wide_model(ranks)
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    with (
        pytest.raises(RuntimeError, match="Drop one of them"),
        wrapped.join(divide_by_initial_world_size=False),
    ):
        accumulate(wrapped, ranks)
    model = wide_model(ranks)
    model.head.double()
    with pytest.raises(TypeError, match="Cast that one to float32"):
        accumulate(DistributedDataParallel(model), ranks)


@pytest.mark.only_on("2-gloo")
def test_a_sparse_embedding_with_find_unused_parameters_is_right_or_refused(ranks):
    rows = nn.Embedding(2, 1, sparse=True, dtype=BF16)
    model = fw.convert(nn.Sequential(rows, nn.Linear(1, 1, dtype=BF16)), grad_dtype=FP32)
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    try:
        output = wrapped(torch.full((257,), ranks.rank))
    except RuntimeError as error:
        assert "and a sparse embedding" in str(error) and torch.__version__ < "2.16"
        return
    output.sum().backward()
    assert model[1].bias.grad == 257
    assert rows.weight.grad.to_dense().eq(model[1].weight.float() * 257 / 2).all()


@ON_TWO
@pytest.mark.parametrize("options", ["bucket-view", "find-unused", "static-graph"])
def test_asking_for_fp32_after_steps_in_bf16(ranks, options):
    model = DistributedDataParallel(fw.convert(exact.new_model(ranks.device)), **OPTIONS[options])
    accumulate(model, ranks, syncs_each=True)
    optimizer = fw.AdamW(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        accumulate(model, ranks)
        exact.assert_exact(model, ranks.size)
