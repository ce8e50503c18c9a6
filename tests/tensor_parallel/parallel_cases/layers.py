"""The layers against the unsharded model: outputs, gradients and norms."""

import copy
import functools
import itertools
import math
import runpy
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import fused_wgrad as fw
from fused_wgrad._grads import _epilogue_sums
from fused_wgrad._kernels import _wgrad
from fused_wgrad._norms import _sharding, _tracking
from fused_wgrad.tensor_parallel import ColumnParallelLinear, RowParallelLinear, _streams

from .setting import Twins, assert_exact, local
from helpers import (
    BF16,
    FP32,
    FP64,
    assert_matches,
    assert_norm,
    exact_norm,
    forced_tiling,
    no_host_sync,
)

SCHEDULES = [
    {"sequence_parallel": True},
    {"sequence_parallel": True, "chunks": 4, "sm_margin": 8},
    {"sequence_parallel": True, "overlap": False},
    {},
    {"chunks": 5},
    {"overlap": False},
]


def both_layouts(setting, **options):
    return [Twins(setting, sequence_parallel=split, **options) for split in (True, False)]


def check_all(everything):
    for twins in everything:
        twins.check()


def every_schedule_matches_in_outputs_gradients_and_norm(setting):
    results = []
    for options, precision in itertools.product(SCHEDULES, ("fp32", "main_grad", "autocast")):
        twins = Twins(setting, BF16 if precision == "main_grad" else FP32, **options)
        if precision == "main_grad":
            fw.attach_main_grads(twins.model.parameters())
        forward = torch.autocast(setting.device, BF16, precision == "autocast")(twins.model.forward)
        twins.microbatch(forward=forward)
        twins.microbatch((4,), forward=forward)
        with fw.track_norm(twins.model.parameters()) as norm:
            twins.microbatch((20, 1, 2), forward=forward)
        results.append((twins, norm))
    for twins, norm in results:
        twins.check()
        assert_norm(norm.total, twins.total_norm())
        assert_norm(norm.per_parameter, twins.norms())


def real_valued_inputs_match(setting):
    everything = both_layouts(setting)
    for twins in everything:
        with mock.patch.object(torch, "randint", lambda low, high, shape: torch.randn(shape)):
            twins.microbatch()
            twins.microbatch()
    for twins in everything:
        twins.check(functools.partial(assert_matches, input_dtype=FP32))


def no_bias_no_tokens_and_no_input_gradient(setting):
    everything = [*both_layouts(setting, bias=False), *both_layouts(setting, chunks=2)]
    for twins in everything:
        twins.microbatch((0, 3))
        twins.microbatch(input_grad=False)
        twins.microbatch(forward=lambda x, model=twins.model: model(x.mT.contiguous().mT))
    check_all(everything)


def frozen_parameters_leave_the_others_right(setting):
    everything = []
    for frozen in (["0.weight", "2.weight"], ["0.bias", "2.bias"], ["0.weight", "0.bias"]):
        for twins in both_layouts(setting):
            for name in frozen:
                twins.model.get_parameter(name).requires_grad_(False)
            twins.microbatch(input_grad=False)
            twins.microbatch()
            everything.append(twins)
    check_all(everything)
    assert all(p.requires_grad or p.grad is None for t in everything for p in t.model.parameters())


def inference_then_checkpointed_training(setting):
    everything = both_layouts(setting)
    for twins in everything:
        mine, whole = twins.inputs(requires_grad=False)
        with torch.inference_mode():
            twins.pairs.append((twins.model(mine), twins.tokens(twins.whole(whole))))
        fw.attach_main_grads(twins.model.parameters())
        for reentrant in (False, True):
            forward = functools.partial(checkpoint, twins.model, use_reentrant=reentrant)
            twins.microbatch(forward=forward)
    check_all(everything)


def autograd_grad_and_double_backward_match(setting):
    everything, untouched = both_layouts(setting, dtype=FP64), []
    for twins in everything:
        firsts = []
        for model, input in zip((twins.model, twins.whole), twins.inputs(), strict=True):
            wanted = [input, *model.parameters()]
            plain = torch.autograd.grad(model(input).square().sum(), wanted)
            graphed = torch.autograd.grad(model(input).square().sum(), wanted, create_graph=True)
            untouched += [parameter.grad is None for parameter in model.parameters()]
            sum(local(gradient).square().sum() for gradient in graphed).backward()
            firsts.append((plain, graphed))
        for ours, (grad_input, *others) in zip(*firsts, strict=True):
            names = dict(twins.model.named_parameters())
            expected = [twins.tokens(grad_input), *map(twins.part, names, others)]
            twins.pairs += zip(ours, expected, strict=True)
    check_all(everything)
    assert all(untouched)


def func_grad_and_compile_match(setting):
    def loss(parameters, model, input):
        return torch.func.functional_call(model, parameters, input).square().sum()

    everything = both_layouts(setting, dtype=FP64)
    for twins in everything:
        ours, theirs = (
            torch.func.grad(loss)(dict(model.named_parameters()), model, input.detach())
            for model, input in zip((twins.model, twins.whole), twins.inputs(), strict=True)
        )
        twins.pairs += [(ours[name], twins.part(name, theirs[name])) for name in ours]
        twins.microbatch(forward=torch.compile(twins.model, backend="eager"))
    check_all(everything)


def clipping_uses_the_whole_models_norm(setting):
    results = []
    for order in (2.0, 1.0, math.inf):
        twins = Twins(setting, sequence_parallel=True)
        twins.microbatch()
        total = fw.clip_grad_norm_(twins.model.parameters(), 1.0, order)
        results.append((twins, total, nn.utils.clip_grad_norm_(twins.whole.parameters(), 1, order)))
    for twins, total, expected in results:
        assert_norm(total, expected)
        twins.check(functools.partial(assert_matches, input_dtype=FP32))


def torchs_clipping_uses_the_whole_models_norm(setting):
    twins = Twins(setting, sequence_parallel=True)
    twins.microbatch()
    total, expected = (
        nn.utils.clip_grad_norm_(model.parameters(), 1.0) for model in (twins.model, twins.whole)
    )
    assert_norm(total.full_tensor(), expected)
    twins.check(functools.partial(assert_matches, input_dtype=FP32))


def torchs_optimizers_step_split_and_plain_parameters_together(setting):
    as_on_a_gpu = mock.patch.dict(
        torch.optim.Optimizer.step.__globals__,
        _get_foreach_kernels_supported_devices=lambda: [setting.device],
    )
    for wrap in (lambda optimizer: optimizer, fw.MasterWeights):
        twins, plain = Twins(setting), nn.Parameter(setting.signs(3, dtype=FP32))
        ours = wrap(torch.optim.SGD([*twins.model.parameters(), plain], 1.0))
        twins.microbatch()
        plain.grad = plain.detach().clone()
        with as_on_a_gpu:
            ours.step()
        torch.optim.SGD(twins.whole.parameters(), 1.0).step()
        assert not plain.any()
        for name, parameter in twins.model.named_parameters():
            assert_exact(parameter, twins.part(name, twins.whole.get_parameter(name)))


def a_weight_that_changes_before_backward_raises(setting):
    layer = ColumnParallelLinear(8, 8, device=setting.device, **setting.options)
    input = torch.ones(2, 8, device=setting.device, requires_grad=True)
    layer(input).sum().backward()
    for optimizer in (torch.optim.AdamW, fw.AdamW):
        output = layer(input)
        optimizer(layer.parameters()).step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            output.sum().backward()


def a_main_grad_set_by_hand_gets_the_gradient(setting):
    twins = Twins(setting, BF16)
    for parameter in twins.model.parameters():
        parameter.main_grad = torch.zeros_like(parameter, dtype=FP32)
    with fw.report(twins.model) as report:
        twins.microbatch()
    with twins.model[0].weight.register_hook(lambda _: None):  # so that one part goes to .grad
        twins.microbatch()
    total = fw.clip_grad_norm_(twins.model.parameters(), math.inf)
    twins.check()
    assert_norm(total, twins.total_norm())
    assert report.fused_share == 1


def fp32_gradients_survive_a_move(setting):
    twins = Twins(setting)
    optimizer = fw.AdamW(twins.model.cpu().parameters())
    twins.model.to(setting.device, BF16)
    twins.dtype = BF16
    twins.microbatch()
    twins.check()
    for parameter in optimizer.param_groups[0]["params"]:
        assert (parameter.grad.dtype, parameter.device_mesh.device_type) == (FP32, setting.device)


def the_gemms_own_sums_give_the_whole_norm(setting):
    twins, norm_of = Twins(setting), _epilogue_sums.EpilogueSums.norm_of
    used = []

    def spy(*arguments):
        used.append((norm := norm_of(*arguments)) is not None)
        return norm

    flat = fw.attach_main_grads(twins.model.parameters())
    twins.microbatch()
    twins.model.zero_grad()
    twins.whole.zero_grad()
    with (
        mock.patch.object(_epilogue_sums.EpilogueSums, "norm_of", spy),
        fw.track_norm(twins.model.parameters(), reread=False) as norm,
    ):
        twins.microbatch()
    twins.check()
    assert_norm(norm.per_parameter, twins.norms())
    assert_norm(flat.norm(), exact_norm(local(p.grad) for p in twins.model.parameters()))
    assert used == [True, False, True, False]


class Clamped(nn.Module):
    def forward(self, weight):
        return weight.clamp(-2, 2)


def shards_are_known_after_their_parameters_are_replaced(setting):
    def emptied(model):
        state = copy.deepcopy(model.state_dict())
        model.to("meta").to_empty(device=setting.device).load_state_dict(state)
        return model

    def assigned(model):
        model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
        return model

    def parametrized(model):
        for layer, name in itertools.product(model[::2], ("weight", "bias")):
            parametrize.register_parametrization(layer, name, Clamped())
        return model

    results = []
    for change in (copy.deepcopy, emptied, assigned, parametrized):
        twins = Twins(setting, sequence_parallel=True)
        model = change(twins.model)
        twins.microbatch(forward=model)
        results.append((fw.clip_grad_norm_(model.parameters(), 1.0), twins.total_norm()))
    for total, expected in results:
        assert_norm(total, expected)


def new_layers_have_distinct_shards_and_one_bias(setting):
    row = RowParallelLinear(400, 40, **setting.options, device=setting.device)
    assert row.weight.to_local().shape == (40, 400 // setting.size)
    shards = row.weight.full_tensor().chunk(setting.size, 1)
    assert not any(torch.equal(*pair) for pair in itertools.combinations(shards, 2))
    assert 0.049 < row.weight.to_local().abs().max() <= 0.05  # by the whole layer's fan-in
    assert torch.equal(row.bias.to_local(), torch.zeros(40, device=setting.device))


def overlap_takes_any_truth_value(setting):
    for value in (True, False, 1, 0, None, torch.tensor(True)):
        layer = RowParallelLinear(8, 8, overlap=value, **setting.options)
        assert f"overlap={bool(value)}" in repr(layer)


def wrong_arguments_raise_before_any_transfer(setting):
    options = {**setting.options, "device": setting.device}
    column = ColumnParallelLinear(8, 8, sequence_parallel=True, **options)
    row = RowParallelLinear(8, 8, sequence_parallel=True, **options)
    ones = functools.partial(torch.ones, device=setting.device)
    group = setting.group
    calls = {
        "out_features is 7": lambda: ColumnParallelLinear(8, 7, **options),
        "in_features is 7": lambda: RowParallelLinear.from_linear(nn.Linear(7, 8), **options),
        "first dimension to be a multiple": lambda: row(ones(7, 4, 8 // setting.size)),
        "expected 8 features": lambda: column(ones(4, 7)),
        r"expected \(sequence": lambda: column(ones(8)),
        "input has dtype torch.float64": lambda: column(ones(4, 8, dtype=FP64)),
        "input is on meta": lambda: column(ones(4, 8, device="meta")),
        "chunks is 0": lambda: RowParallelLinear(8, 8, chunks=0, **options),
        "only a RowParallelLinear": lambda: ColumnParallelLinear(8, 8, chunks=2, **options),
        "sm_margin is -1": lambda: ColumnParallelLinear(8, 8, sm_margin=-1, **options),
        "needs sequence_parallel=True": lambda: RowParallelLinear(
            8, 8, overlap="single_gemm", **options
        ),
        "and no chunks": lambda: RowParallelLinear(
            8, 8, sequence_parallel=True, overlap="single_gemm", chunks=2, **options
        ),
        "overlap is 'False'": lambda: ColumnParallelLinear(8, 8, overlap="False", **options),
        "transport is 'mpi'": lambda: ColumnParallelLinear(8, 8, group=group, transport="mpi"),
        "group is None": lambda: ColumnParallelLinear(8, 8, group=None),
        "linear is a ReLU": lambda: ColumnParallelLinear.from_linear(nn.ReLU(), group=group),
        r"computes with Shard\(dim=1\)": lambda: setattr(row, "weight", column.weight),
        "summed already": lambda: fw.clip_grad_norm_(row.parameters(), 1.0, shard_group=group),
    }
    with mock.patch.object(_streams, "_fork", side_effect=AssertionError("a transfer started")):
        for message, call in calls.items():
            with pytest.raises((ValueError, TypeError), match=message):
                call()


def symmetric_memory_says_when_it_is_unavailable(setting):
    with pytest.raises(RuntimeError, match=r"is unavailable: (torch sees no GPU|the input is on)"):
        RowParallelLinear(8, 8, group=setting.group, transport="symmetric_memory")(
            torch.ones(4, 8 // setting.size)
        )


def sm_margin_reaches_the_gemm_beside_a_transfer(setting):
    twins = Twins(setting, sm_margin=8)
    with mock.patch.object(_wgrad._checks, "check_wgrad") as check:
        twins.microbatch()
    assert [call.args[-1] for call in check.call_args_list] == [0, 8]


def subgroups_work_beside_data_and_pipeline_parallelism(setting):
    inner, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    outer, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    twins = Twins(replace(setting, group=inner), sequence_parallel=True)
    stage = Twins(replace(setting, group=inner), sequence_parallel=True)
    torch.manual_seed(outer.rank())
    wrapped = DistributedDataParallel(twins.model, process_group=outer)
    with fw.track_norm(twins.model.parameters()) as norm:
        twins.microbatch(forward=wrapped)
    for parameter in twins.whole.parameters():
        dist.all_reduce(parameter.grad.div_(2), group=outer)

    with fw.track_norm(stage.model.parameters(), shard_group=outer) as both_stages:
        stage.microbatch()
    squares = torch.tensor(stage.total_norm() ** 2, dtype=FP64)
    dist.all_reduce(squares, group=outer)
    torch.manual_seed(0)

    check_all([twins, stage])
    assert_norm(norm.total, twins.total_norm())
    assert_norm(both_stages.total, squares.sqrt())
    # A GEMM's own sum is trusted only where no ranks are left to average the gradient over.
    weight = stage.model[0].weight
    found = _sharding.tensor_parallel_groups()[id(weight)]
    assert dist.get_process_group_ranks(found) == dist.get_process_group_ranks(inner)
    assert _tracking._stays_local(weight, outer, inner)
    assert not _tracking._stays_local(weight, None, inner)
    assert not _tracking._stays_local(twins.model[0].weight, outer, inner)


def ddp_averages_shards_and_plain_parameters(setting):
    inner, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    outer, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    everything = []
    choices = {}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}
    for options, has_plain in itertools.product(choices, (False, True)):
        torch.manual_seed(0)
        twins = Twins(replace(setting, group=inner), BF16)
        if has_plain:
            for model, dtype in ((twins.model, BF16), (twins.whole, FP64)):
                model.append(nn.PReLU(init=1.0, dtype=dtype))
        if outer.rank():
            nn.init.zeros_(twins.model[0].weight)  # until DDP brings the first replica's
        fw.convert(twins.model, grad_dtype=FP32)
        wrapped = DistributedDataParallel(twins.model, process_group=outer, **options)
        torch.manual_seed(outer.rank())
        for _ in range(2):
            twins.model.zero_grad()
            twins.whole.zero_grad()
            with wrapped.no_sync():
                twins.microbatch((4,), forward=wrapped)
            unsynced = local(twins.model[2].bias.grad).clone(), twins.whole[2].bias.grad.clone()
            twins.microbatch((4,), forward=wrapped)
        twins.pairs.append(unsynced)
        for parameter in twins.whole.parameters():
            dist.all_reduce(parameter.grad.div_(2), group=outer)
        everything.append(twins)
    with pytest.raises(RuntimeError, match="even out the inputs"), wrapped.join():
        twins.microbatch(forward=wrapped)
    with pytest.raises(ValueError, match="hold different shards"):
        DistributedDataParallel(twins.model)
    check_all(everything)


def the_example_learns(setting):
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples/tensor_parallel.py"))
    losses = example["train"](setting.group, setting.device, setting.transport, steps=20)
    assert losses[-1] < losses[0] / 2


@forced_tiling()
def large_layers_use_the_gemms_own_sums(setting):
    options = {**setting.options, "sequence_parallel": True, "device": "cuda", "dtype": BF16}
    column = ColumnParallelLinear(2048, 4096, sm_margin=8, **options)
    row = RowParallelLinear(4096, 2048, **options)
    parameters = [*column.parameters(), *row.parameters()]
    fw.attach_main_grads(parameters)
    narrow, wide = setting.signs(1024, 2048), setting.signs(1024, 4096)
    tokens, features = setting.shard(narrow).to(BF16), setting.shard(wide, 1).to(BF16)

    def backward():
        column(tokens.detach().requires_grad_()).backward(features)
        row(features.detach().requires_grad_()).backward(tokens)

    used, norm_of = set(), _epilogue_sums.EpilogueSums.norm_of

    def spy(sums, parameter, gradient):
        if (norm := norm_of(sums, parameter, gradient)) is not None:
            used.add(id(parameter))
        return norm

    backward()
    with (
        mock.patch.object(_epilogue_sums.EpilogueSums, "norm_of", spy),
        fw.track_norm(parameters, reread=False) as norm,
    ):
        backward()
    expected = [2 * wide.T @ narrow, 2 * wide.sum(0), 2 * narrow.T @ wide, 2 * narrow.sum(0)]
    shards = [*map(setting.shard, expected[:3], (0, 0, 1)), expected[3]]
    for parameter, shard in zip(parameters, shards, strict=True):
        assert_exact(parameter.main_grad, shard)
    assert_norm(norm.total, exact_norm(expected))
    if torch.version.cuda and torch.cuda.get_device_capability()[0] == 9:
        assert used == {id(column.weight), id(row.weight)}


def a_step_on_another_stream_never_waits_for_the_host(setting):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        twins = Twins(setting, BF16, sequence_parallel=True)
        fw.attach_main_grads(twins.model.parameters())
        twins.microbatch()
        mine, whole = twins.inputs()
        with no_host_sync():
            twins.model(mine).sum().backward()
        twins.whole(whole).sum().backward()
        twins.check()
    torch.cuda.current_stream().wait_stream(stream)


def a_captured_step_replays_on_new_inputs(setting, **options):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        twins = Twins(setting, BF16, **{"sequence_parallel": True} | options)
        fw.attach_main_grads(twins.model.parameters())
        twins.microbatch()
        static, _ = twins.inputs()
        # The process group's watchdog thread makes CUDA calls of its own.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            twins.model(static).sum().backward()
        for _ in range(2):
            mine, whole = twins.inputs()
            static.detach().copy_(mine.detach())
            graph.replay()
            twins.whole(whole).sum().backward()
            twins.pairs.append((static.grad.clone(), twins.tokens(whole.grad)))
    torch.cuda.synchronize()
    graph.reset()  # NCCL cannot shut down while a graph holds its kernels
    twins.check()
