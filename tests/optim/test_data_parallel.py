"""DDP, FSDP2 and ZeRO on two ranks, against a stock model that sees all data."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fused_wgrad as fw

from helpers import BF16, assert_matches, assert_norm, exact_norm, product, randn
from optimizers import BUILDERS, assert_same, network, step_on, through_a_file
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


def zero_redundancy(rank, device):
    from torch.distributed.optim import ZeroRedundancyOptimizer as Zero

    model = network(device)
    twin = copy.deepcopy(model)
    for options in ({"max_norm": 1.0}, {"loss_scale": 8.0}):
        with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"):
            Zero(model.parameters(), fw.AdamW, **options)
    with pytest.raises(TypeError, match="MasterWeights cannot wrap"):
        fw.MasterWeights(Zero(model.parameters(), torch.optim.SGD))

    for build in (BUILDERS["AdamW"], BUILDERS["MasterWeights"]):
        for layers in (model, twin):
            fw.convert(layers, grad_dtype=torch.float32)
        zero, whole = Zero(model.parameters(), build, lr=0.01), build(twin.parameters(), lr=0.01)
        with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"):
            zero.optim.max_norm = 1.0
        for seed in range(3):
            step_on(model, zero, [seed])
            step_on(twin, whole, [seed])
            for receiver in range(2):
                zero.consolidate_state_dict(receiver)
                if device == "cuda":  # torch copies the state to the host without waiting
                    torch.cuda.synchronize()
                if receiver == rank:
                    saved = zero.state_dict()
            zero.load_state_dict(through_a_file(saved))
        step_on(model, zero, [3])
        step_on(twin, whole, [3])
        assert_same(model.state_dict(), twin.state_dict())
        for parameter, original in zip(model.parameters(), twin.parameters(), strict=True):
            if parameter in zero.optim.state:
                assert_same(zero.optim.state[parameter], whole.state[original])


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


def tensor_parallel_weights_are_measured_whole(rank, device):
    layer = fw.tensor_parallel.ColumnParallelLinear(4, 8, bias=False, group=dist.group.WORLD)
    optimizer = fw.MasterWeights(torch.optim.SGD(layer.to(device, BF16).parameters()), max_norm=1)
    (layer.weight.to_local().sum() * (3 + rank)).backward()
    optimizer.step()
    assert_norm(optimizer.grad_norm, 4 * 5)


def test_ddp(device):
    run_on_ranks(2, ddp, device)


def test_tensor_parallel_weights_are_measured_whole(device):
    run_on_ranks(2, tensor_parallel_weights_are_measured_whole, device)


def test_zero_redundancy(device):
    run_on_ranks(2, zero_redundancy, device)


def test_fsdp2(device):
    run_on_ranks(2, fsdp2, device, backend="nccl" if device == "cuda" else "gloo")
