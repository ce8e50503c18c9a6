"""LAMB with its state sharded over ranks.

    torchrun --standalone --nproc-per-node 2 examples/sharded_lamb.py

LAMB scales each parameter's update by ||parameter|| / ||update||. Here all parameters lie in one
flat buffer, cut into equal shards wherever the cuts fall, so a rank may hold all, part or none of
a parameter. `segment_l2_norm` gives every whole norm with one pass and one all-reduce.
"""

import argparse
import itertools
import math
import os
from collections.abc import Iterable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import fused_wgrad as fw

BETAS, EPSILON, WEIGHT_DECAY = (0.9, 0.999), 1e-6, 0.01


class ShardedLamb:
    """For fp32 parameters that start out equal on all ranks. It averages their gradients."""

    def __init__(self, parameters: Iterable[Tensor], lr: float, group: dist.ProcessGroup) -> None:
        parameters = list(parameters)
        self.lr, self.group, self.steps = lr, group, 0
        bounds = [0, *itertools.accumulate(parameter.numel() for parameter in parameters)]
        shard_size = math.ceil(bounds[-1] / group.size())

        self.weights = parameters[0].new_zeros(shard_size * group.size())
        self.gradients = torch.zeros_like(self.weights)
        for parameter, (start, end) in zip(parameters, itertools.pairwise(bounds), strict=True):
            parameter.data = self.weights[start:end].view_as(parameter).copy_(parameter.detach())
            parameter.grad = self.gradients[start:end].view_as(parameter)

        # Each parameter's boundaries within this rank's shard: an empty segment if it is elsewhere.
        first = group.rank() * shard_size
        offsets = (torch.tensor(bounds) - first).clamp(0, shard_size)
        self.offsets = offsets.to(self.weights.device)
        self.used = int(offsets[-1])  # the rest is padding
        self.shard = self.weights[first : first + shard_size]
        self.mean, self.variance = torch.zeros_like(self.shard), torch.zeros_like(self.shard)

    @torch.no_grad()
    def step(self) -> None:
        """Updates the parameters, and zeroes their gradients."""
        gradient = torch.empty_like(self.shard)
        dist.reduce_scatter_tensor(gradient, self.gradients, group=self.group)
        gradient /= self.group.size()
        self.gradients.zero_()

        self.steps += 1
        self.mean.lerp_(gradient, 1 - BETAS[0])
        self.variance.lerp_(gradient.square(), 1 - BETAS[1])
        mean = self.mean / (1 - BETAS[0] ** self.steps)
        variance = self.variance / (1 - BETAS[1] ** self.steps)
        update = mean / (variance.sqrt() + EPSILON) + WEIGHT_DECAY * self.shard

        weight_norms, update_norms = self._whole_norms(self.shard), self._whole_norms(update)
        trust = torch.where((weight_norms > 0) & (update_norms > 0), weight_norms / update_norms, 1)
        trust = trust.repeat_interleave(self.offsets.diff(), output_size=self.used)
        self.shard[: self.used] -= self.lr * trust * update[: self.used]
        dist.all_gather_into_tensor(self.weights, self.shard.clone(), group=self.group)

    def _whole_norms(self, shard: Tensor) -> Tensor:
        norms = fw.segment_l2_norm(shard, self.offsets, shard_group=self.group).per_tensor
        assert norms is not None
        return norms


def train(steps: int, device: torch.device) -> list[float]:
    """Fits a small network to a random linear map, and returns this rank's losses."""
    assert dist.group.WORLD is not None
    torch.manual_seed(0)
    model = fw.convert(nn.Sequential(nn.Linear(32, 127), nn.GELU(), nn.Linear(127, 8)).to(device))
    target = torch.randn(32, 8, device=device) / math.sqrt(32)
    optimizer = ShardedLamb(model.parameters(), 0.03, dist.group.WORLD)

    torch.manual_seed(1 + dist.get_rank())
    losses = []
    for _ in range(steps):
        batch = torch.randn(256, 32, device=device)
        loss = F.mse_loss(model(batch), batch @ target)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description="LAMB with its state sharded over ranks.")
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error(f"--steps is {steps}: expected one or more")
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
    losses = train(steps, device)
    if dist.get_rank() == 0:
        print(f"loss on {device.type}: {losses[0]:.4f} at first, {losses[-1]:.4f} at step {steps}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
