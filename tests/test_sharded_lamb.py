"""The sharded LAMB example, against LAMB on whole tensors in fp64."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from helpers import randn
from ranks import run_on_ranks

EXAMPLE = Path(__file__).parents[1] / "examples" / "sharded_lamb.py"
LR = 0.1


def lamb_step(weight, gradient, mean, variance, step):
    mean.mul_(0.9).add_(0.1 * gradient)
    variance.mul_(0.999).add_(0.001 * gradient**2)
    update = mean / (1 - 0.9**step) / ((variance / (1 - 0.999**step)).sqrt() + 1e-6) + 0.01 * weight
    weight -= LR * (weight.norm() / update.norm() if weight.any() else 1) * update


def example_matches_whole_lamb_and_learns(rank, device):
    example = runpy.run_path(str(EXAMPLE))
    # On three ranks, the second spans all the shards, and the last shard is padded.
    shapes = [(3,), (20, 9), (1,), (7, 3)]
    parameters = [torch.nn.Parameter(randn(*shape, device=device)) for shape in shapes]
    parameters[0].detach().zero_()
    expected = [parameter.detach().double() for parameter in parameters]
    moments = [(torch.zeros_like(weight), torch.zeros_like(weight)) for weight in expected]
    optimizer = example["ShardedLamb"](parameters, LR, dist.group.WORLD)
    for step in range(1, 5):
        for parameter, weight, state in zip(parameters, expected, moments, strict=True):
            of_each_rank = randn(dist.get_world_size(), *parameter.shape, device=device)
            (parameter * of_each_rank[rank]).sum().backward()
            lamb_step(weight, of_each_rank.double().mean(0), *state, step)
        optimizer.step()
    for parameter, weight in zip(parameters, expected, strict=True):
        torch.testing.assert_close(parameter.detach(), weight.float(), rtol=1e-5, atol=1e-5)

    losses = example["train"](60, torch.device(device))
    assert losses[-1] < losses[0] / 10


def test_on_three_cpu_ranks():
    run_on_ranks(3, example_matches_whole_lamb_and_learns, "cpu")


@pytest.mark.gpu
def test_on_the_gpu():
    run_on_ranks(1, example_matches_whole_lamb_and_learns, "cuda", backend="nccl")
