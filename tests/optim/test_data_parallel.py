"""DDP, FSDP2 and data_parallel_group on two ranks, against a stock model that sees all data."""

import contextlib
import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fused_wgrad as fw

from helpers import BF16, FP16, assert_matches, assert_norm, exact_norm, product, randn
from ranks import run_on_ranks


class Model(nn.Module):
    """A layer used twice, a tied pair, and a layer that may be left out."""

    def __init__(self):
        super().__init__()
        self.reused, self.tied, self.optional, self.head = (nn.Linear(8, 8) for _ in range(4))
        self.head.weight = self.tied.weight

    def forward(self, input, whole=True):
        hidden = self.tied(self.reused(self.reused(input).tanh()))
        return self.head(self.optional(hidden) if whole else hidden).square().mean()


def expected_gradients(stock, inputs, whole=(True, True)):
    """`inputs` is indexed by rank, then by micro-batch."""
    stock.zero_grad()
    for of_rank, uses_all in zip(inputs, whole, strict=True):
        for input in of_rank:
            (stock(input, uses_all) / 2).backward()
    return [parameter.grad for parameter in stock.parameters()]


def ddp(rank, device):
    for options in (
        {},
        {"gradient_as_bucket_view": True},
        {"find_unused_parameters": True},
        {"find_unused_parameters": True, "gradient_as_bucket_view": True},
        {"static_graph": True},
    ):
        stock = Model().to(device)
        model = DistributedDataParallel(fw.convert(copy.deepcopy(stock)), **options)
        whole = (True, "find_unused_parameters" not in options)
        for step in range(3):
            inputs = randn(2, 2, 5, 8, device=device)
            # Torch's static graph cannot begin under no_sync.
            with contextlib.nullcontext() if "static_graph" in options else model.no_sync():
                model(inputs[rank, 0], whole[rank]).backward()
            with fw.track_norm(model.parameters()) as norm:
                model(inputs[rank, 1], whole[rank]).backward()
            expected = expected_gradients(stock, inputs, whole)
            torch.testing.assert_close([p.grad for p in model.parameters()], expected)
            assert_norm(norm.total, exact_norm(expected), rtol=1e-5)
            model.zero_grad(set_to_none=step == 0)


def averaged_main_grads(rank, device):
    stock = Model().to(device)
    model = fw.convert(copy.deepcopy(stock))
    plain = torch.optim.SGD(stock.parameters(), 0.1, momentum=0.9)
    optimizer = fw.MixedPrecisionOptimizer(
        torch.optim.SGD(model.parameters(), 0.1, momentum=0.9),
        max_norm=0.1,
        data_parallel_group=dist.group.WORLD,
    )
    for step, whole in enumerate([(True, True), (False, True), (False, False), (True, False)]):
        inputs = randn(2, 2, 5, 8, device=device)
        found = [g for g in expected_gradients(stock, inputs, whole) if g is not None]
        model(inputs[rank, 0], whole[rank]).backward()
        with fw.track_norm(model.parameters() if step % 2 else []) as norm:
            model(inputs[rank, 1], whole[rank]).backward()
        optimizer.step()
        optimizer.zero_grad(lazy=step > 0)
        assert_norm(norm.total, exact_norm(found) if step % 2 else 0, rtol=1e-5)
        assert_norm(optimizer.grad_norm, exact_norm(found), rtol=1e-5)
        nn.utils.clip_grad_norm_(stock.parameters(), 0.1)
        plain.step()
        torch.testing.assert_close(model.state_dict(), stock.state_dict())


def ranks_agree_on_what_to_step(rank, device):
    weight = nn.Parameter(torch.ones(4, dtype=FP16, device=device))
    optimizer = fw.MixedPrecisionOptimizer(
        torch.optim.SGD([weight], 1, weight_decay=0.5),
        loss_scale="dynamic",
        data_parallel_group=dist.group.WORLD,
    )
    for factor, expected in ((math.inf, 1), (0, 0.5)):
        if rank == 0:
            optimizer.scale(weight.float().sum() * factor).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert (weight == expected).all()
        assert optimizer.loss_scale == 2**15


def fsdp2(rank, device):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    for sync_always in (False, True):
        stock = Model().to(device)
        model = fw.convert(copy.deepcopy(stock))
        for module in (model.reused, model.optional, model):
            fully_shard(module, mesh=mesh)
        inputs = randn(2, 2, 5, 8, device=device)
        model.set_requires_gradient_sync(sync_always)
        model(inputs[rank, 0]).backward()
        model.set_requires_gradient_sync(True)
        model.reshard()
        with fw.track_norm(model.parameters()) as norm:
            model(inputs[rank, 1]).backward()
        expected = expected_gradients(stock, inputs)
        torch.testing.assert_close([p.grad.full_tensor() for p in model.parameters()], expected)
        assert_norm(norm.total, exact_norm(expected), rtol=1e-5)

    # The gathered weights' memory is freed and filled again behind the kept casts.
    layer, input = fw.convert(nn.Linear(8, 8, device=device), reuse_casts=True), inputs[0, 0]
    fully_shard(layer, mesh=mesh)
    for value in (1, 2):
        nn.init.constant_(layer.weight, value)
        nn.init.zeros_(layer.bias)
        with torch.autocast(device, BF16):
            output = layer(torch.ones_like(input))
        output.sum().backward()
        assert (output == 8 * value).all()

    def keep_fp32_gradients(module, _):
        for parameter in module.parameters():
            parameter.grad_dtype = torch.float32

    layer, after = fw.Linear(64, 32, device=device), nn.PReLU(init=1.0, device=device)
    model = nn.Sequential(nn.Sequential(layer, after))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(BF16, torch.float32))
        module.register_forward_pre_hook(keep_fp32_gradients)
    inputs, grad_outputs = (randn(2, 3, 50, n, dtype=BF16, device=device) for n in (64, 32))
    for index in range(3):
        model.set_requires_gradient_sync(index == 2)
        model(inputs[rank, index]).backward(grad_outputs[rank, index])
    assert_matches(layer.weight.grad.full_tensor(), product(inputs, grad_outputs) / 2)
    with pytest.raises(TypeError, match="is a DTensor"):
        fw.MixedPrecisionOptimizer(torch.optim.SGD(model.parameters()))


def tensor_parallel_weights_are_measured_whole(rank, device):
    layer = fw.tensor_parallel.ColumnParallelLinear(4, 8, bias=False, group=dist.group.WORLD)
    optimizer = fw.MixedPrecisionOptimizer(
        torch.optim.SGD(layer.to(device, BF16).parameters()), max_norm=1
    )
    (layer.weight.sum() * (3 + rank)).backward()
    optimizer.step()
    assert_norm(optimizer.grad_norm, 4 * 5)


def data_parallel_group(rank, device):
    averaged_main_grads(rank, device)
    ranks_agree_on_what_to_step(rank, device)
    tensor_parallel_weights_are_measured_whole(rank, device)


def test_ddp(device):
    run_on_ranks(2, ddp, device)


def test_data_parallel_group(device):
    run_on_ranks(2, data_parallel_group, device)


def test_fsdp2(device):
    run_on_ranks(2, fsdp2, device, backend="nccl" if device == "cuda" else "gloo")
