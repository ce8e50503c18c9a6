"""torch.distributed.pipelining, and the norm of a model whose ranks hold different layers."""

import math
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import fused_wgrad as fw
from fused_wgrad._norms import _sharding

import whole_numbers as exact
from helpers import BF16, FP32, assert_norm, exact_norm
from ranks import run_on_ranks
from set_ups import assert_holds_the_gradients

ON_GLOO = pytest.mark.only_on("2-gloo", "4-gloo")
V_SHAPED = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="this torch has a rank send to itself, which gloo cannot"
)
SCHEDULES = {  # and how many stages a rank has
    "ScheduleGPipe": 1,
    "Schedule1F1B": 1,
    "ScheduleInterleaved1F1B": 2,
    "ScheduleInterleavedZeroBubble": 2,
    "ScheduleZBVZeroBubble": 2,
}


class Part(nn.Module):
    """Some of a model's layers in a row, under the names that they have there."""

    def __init__(self, model, index, count, checkpoints):
        super().__init__()
        each = len(model.blocks) // count
        blocks = list(model.blocks.named_children())[index * each : (index + 1) * each]
        self.embedding = model.embedding if index == 0 else nn.Identity()
        self.blocks = nn.Sequential(OrderedDict(blocks))
        self.head = model.head if index == count - 1 else nn.Identity()
        self.checkpoints = checkpoints

    def forward(self, x):
        x = self.embedding(x)
        x = checkpoint(self.blocks, x, use_reentrant=False) if self.checkpoints else self.blocks(x)
        return self.head(x)


def pipeline(model, name, mesh, replica=0, checkpoints=False, wrap=lambda part: part):
    """This rank's parts, and a function that leaves in them the micro-batches' mean gradient."""
    rank, count = mesh.get_local_rank(), mesh.size() * SCHEDULES[name]
    indices = (rank, count - 1 - rank) if "ZBV" in name else range(rank, count, mesh.size())
    parts = [wrap(Part(model, index, count, checkpoints)) for index in indices]
    ids, targets = zip(*exact.batches(replica), strict=True)
    hidden = torch.zeros(*ids[0].shape, exact.WIDTH, dtype=BF16, requires_grad=True)
    logits = torch.zeros(targets[0].shape, dtype=BF16, requires_grad=True)
    stages = [
        pipelining.PipelineStage(
            part,
            index,
            count,
            torch.device("cpu"),
            input_args=(hidden if index else ids[0],),
            output_args=(logits if index == count - 1 else hidden,),
            group=mesh.get_group(),
        )
        for part, index in zip(parts, indices, strict=True)
    ]
    schedule = getattr(pipelining, name)(
        stages if len(stages) > 1 else stages[0], exact.MICRO_BATCHES, exact.loss_of
    )
    inputs = (torch.cat(ids),) if 0 in indices else ()
    target = torch.cat(targets) if count - 1 in indices else None
    return parts, lambda: schedule.step(*inputs, target=target)


def assert_exact(parts, replicas=1):
    for part in parts:
        exact.assert_exact(part, replicas, times=1 / exact.MICRO_BATCHES)


def stage_mesh(ranks, name):
    """Four blocks are too few for two stages on each of four ranks."""
    return ranks.mesh(other=-1, pp=min(ranks.size, exact.BLOCKS // SCHEDULES[name]))


@ON_GLOO
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=V_SHAPED if "ZBV" in name else ()) for name in SCHEDULES]
)
@pytest.mark.parametrize("checkpoints", [False, True], ids=["plain", "checkpointed"])
def test_schedules_give_the_exact_gradients(ranks, name, checkpoints):
    model = fw.convert(exact.new_model("cpu"), grad_dtype=FP32)
    parts, step = pipeline(model, name, stage_mesh(ranks, name)["pp"], checkpoints=checkpoints)
    for _ in range(2):
        model.zero_grad()
        with fw.report(model) as report:
            step()
        assert_exact(parts)
        if "ZeroBubble" in name:
            assert "torch.autograd.grad asked for it" in str(report)
        else:
            assert report.fused_share > 0.95


@pytest.mark.only_on("2-gloo")
@pytest.mark.parametrize("name", [name for name in SCHEDULES if "ZBV" not in name])
def test_attached_main_grads_hold_the_micro_batches_mean(ranks, name):
    model = fw.convert(exact.new_model("cpu"))
    parts, step = pipeline(model, name, ranks.mesh(pp=-1))
    parameters = [parameter for part in parts for parameter in part.parameters()]
    flat = fw.attach_main_grads(parameters)
    for _ in range(2):
        model.zero_grad()
        step()
        assert_exact(parts)
        if "ZeroBubble" not in name:  # which assigns `.grad` itself, and runs no hook
            assert_holds_the_gradients(flat, parameters)


@pytest.mark.only_on("4-gloo")
@pytest.mark.parametrize("kind", exact.OPTIMIZERS)
@pytest.mark.parametrize(
    "engine, name",
    [
        ("fsdp", "Schedule1F1B"),
        ("fsdp", "ScheduleInterleaved1F1B"),
        ("fsdp", "ScheduleInterleavedZeroBubble"),
        ("ddp", "ScheduleGPipe"),
    ],
)
def test_stages_with_data_parallelism_clip_together(ranks, engine, name, kind):
    mesh = ranks.mesh(dp=2, pp=2)

    def wrap(part):
        if engine == "fsdp":
            return fully_shard(part, mesh=mesh["dp"])
        return DistributedDataParallel(part, process_group=mesh["dp"].get_group())

    model = fw.convert(exact.new_model("cpu"))
    parts, step = pipeline(model, name, mesh["pp"], mesh["dp"].get_local_rank(), wrap=wrap)
    parameters = [parameter for part in parts for parameter in part.parameters()]
    optimizer = exact.new_optimizer(kind, parameters, shard_group=mesh["pp"].get_group())
    step()
    assert_exact(parts, replicas=2)
    norm = exact_norm(exact.exact_gradients(2).values()) / exact.MICRO_BATCHES
    assert_norm(fw.clip_grad_norm_(parameters, math.inf, shard_group=dist.group.WORLD), norm)
    optimizer.step()
    assert_norm(optimizer.grad_norm, norm)


@ON_GLOO
@pytest.mark.parametrize("kind", exact.OPTIMIZERS)
def test_a_weight_tied_across_stages_counts_once(ranks, kind):
    model = fw.convert(exact.new_model("cpu", tied=True))
    (part,), step = pipeline(model, "Schedule1F1B", ranks.mesh(pp=-1))
    optimizer = exact.new_optimizer(kind, part.parameters(), shard_group=dist.group.WORLD)
    first_and_last, tied = dist.new_group([0, ranks.size - 1]), model.embedding.weight
    if ranks.rank == ranks.size - 1:
        tied.shared = True
    step()
    if ranks.rank in (0, ranks.size - 1):
        dist.all_reduce(tied.grad, group=first_and_last)
    optimizer.step()
    gradients = exact.exact_gradients(1, tied=True)
    assert_norm(optimizer.grad_norm, exact_norm(gradients.values()) / exact.MICRO_BATCHES)
    if ranks.rank in (0, ranks.size - 1):
        first = optimizer.master(tied)
        dist.broadcast(first, 0, group=first_and_last)
        assert torch.equal(first, optimizer.master(tied))


@pytest.mark.parametrize("layout", ["dtensor-experts", "fsdp", "ddp", "marked"])
def test_expert_parallel_layouts_give_the_true_norm(ranks, layout):
    """Each rank has one expert. The layouts differ in how the rest of the model is held."""
    mesh, dense = ranks.mesh(ep=-1), nn.Linear(4, 6, bias=False, device=ranks.device)
    gradients = (
        torch.randn(6, 4, device=ranks.device),
        torch.randn(ranks.size, 4, 4).to(ranks.device),
    )
    group, wrappers = dist.group.WORLD, []
    experts = gradients[1][ranks.rank]
    if layout == "dtensor-experts":
        experts, group = distribute_tensor(gradients[1], mesh, [Shard(0)]), None
    elif layout == "fsdp":
        fully_shard(dense, mesh=mesh)
    elif layout == "ddp":
        wrappers.append(DistributedDataParallel(dense))
    else:
        dense.weight.shared = ranks.rank > 0
    parameters = [dense.weight, nn.Parameter(experts.clone())]
    parameters[0].grad = (
        distribute_tensor(gradients[0], mesh, [Shard(0)]) if layout == "fsdp" else gradients[0]
    )
    parameters[1].grad = experts
    everything = torch.cat([gradient.flatten() for gradient in gradients]).double()
    for order in (2.0, 1.0, math.inf, -math.inf):
        total = fw.clip_grad_norm_(parameters, math.inf, order, shard_group=group)
        assert_norm(total, everything.norm(order))
    with fw.track_norm(parameters, shard_group=group) as tracked:
        pass
    assert_norm(tracked.total, everything.norm())


def a_rank_with_no_gradients_joins(rank, device):
    assert _sharding.device_for(dist.group.WORLD) in (None, torch.device(device, 0))
    parameter = nn.Parameter(torch.zeros(4, device=device))
    parameter.grad = torch.ones(4, device=device)
    assert fw.clip_grad_norm_([parameter][:rank], 10.0, shard_group=dist.group.WORLD) == 2


def test_a_bare_init_process_group(device):
    """With no backend named, torch takes the one of the accelerator that it was built for."""
    if (torch.accelerator.current_accelerator() or torch.device("cpu")).type != device:
        pytest.skip(f"a bare process group does not serve {device} in this build of torch")
    run_on_ranks(2, a_rank_with_no_gradients_joins, device, backend=None)


@pytest.mark.only_on("2-gloo")
def test_compiled_blocks_fuse_under_1f1b(ranks):
    torch.compiler.reset()
    model = fw.convert(exact.new_model("cpu"), grad_dtype=FP32)
    for block in model.blocks:
        block.compile(backend="aot_eager")
    parts, step = pipeline(model, "Schedule1F1B", ranks.mesh(pp=-1))
    with fw.report(model) as report:
        step()
    assert_exact(parts)
    assert report.fused_share > 0.95


def as_a_stage(module, *inputs):
    return pipelining.PipelineStage.forward_maybe_with_nosync(
        SimpleNamespace(submod=module), *inputs
    )


def test_outside_a_pipeline_a_layer_adds_only_its_own_node():
    layer = fw.Linear(4, 4)
    output = layer(torch.ones(2, 4))
    assert "FusedLinear" in output.grad_fn.name()
    output.gather(1, torch.zeros(2, 1, dtype=torch.int64), sparse_grad=True).sum().backward()
    assert layer.bias.grad.to_dense().tolist() == [2, 0, 0, 0]


@pytest.mark.parametrize("checkpoints", [False, True], ids=["plain", "checkpointed"])
def test_the_two_halves_of_a_zero_bubble_backward(device, checkpoints):
    """In one process, which lets a GPU's own autograd Function take them."""
    from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight

    model = fw.convert(exact.new_model(device), grad_dtype=FP32)
    last = Part(model, 1, 2, checkpoints)
    for ids, target in exact.batches(0, device):
        hidden = Part(model, 0, 2, checkpoints)(ids)
        input = hidden.detach().requires_grad_()
        loss = exact.loss_of(as_a_stage(last, input), target)
        (grad_input,), groups = stage_backward_input([loss], None, [input], last.parameters())
        hidden.backward(grad_input)
        stage_backward_weight(last.parameters(), groups)
    exact.assert_exact(model, replicas=1)


class EveryKind(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.experts = nn.MultiheadAttention(8, 2), fw.GroupedLinear(2, 8, 8)
        self.head = nn.Linear(8, 5)

    def forward(self, x, depth):
        """The output of one kind, so that no later layer keeps its node alive."""
        x = self.attention(x, x[:4], x[2:], need_weights=False)[0]
        if depth > 1:
            x = self.experts(x, torch.tensor([2, 6], dtype=torch.int32))
        if depth > 2:
            target = torch.arange(6) % 5
            return fw.linear_cross_entropy(x, self.head.weight, target, linear_bias=self.head.bias)
        return x.square().sum()


@pytest.mark.parametrize("depth", [1, 2, 3], ids=["attention", "experts", "loss"])
def test_every_kind_of_layer_in_a_zero_bubble_backward(depth):
    from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight

    model, input = fw.convert(EveryKind()), torch.randn(6, 8, requires_grad=True)
    model(input, depth).backward()
    expected = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()
    output = as_a_stage(model, input, depth)
    _, groups = stage_backward_input([output], None, [input], model.parameters())
    stage_backward_weight(model.parameters(), groups)
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], expected)


@torch._functorch.config.patch(donated_buffer=False)  # or torch itself refuses
def test_a_compiled_block_in_the_two_halves_of_a_zero_bubble_backward():
    from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight

    torch.compiler.reset()
    block, input = exact.Block(), torch.ones(2, exact.WIDTH, requires_grad=True)
    expected = torch.autograd.grad(block(input).sum(), list(block.parameters()))
    fw.convert(block).compile(backend="aot_eager")
    output = block(input)  # torch 2.11 would free a compiled node that nothing holds
    _, groups = stage_backward_input([output.sum()], None, [input], block.parameters())
    stage_backward_weight(block.parameters(), groups)
    torch.testing.assert_close([parameter.grad for parameter in block.parameters()], expected)
