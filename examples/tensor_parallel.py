"""Trains a residual MLP that is split over all ranks, with sequence parallelism.

torchrun --nproc-per-node 2 examples/tensor_parallel.py
"""

import argparse
import os
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

import fused_wgrad as fw
from fused_wgrad.tensor_parallel import ColumnParallelLinear, RowParallelLinear

WIDTH, SEQUENCE, BATCH, MICROBATCHES = 32, 48, 2, 2


class Block(nn.Module):
    """Takes and returns this rank's part of the sequence."""

    def __init__(self, group: dist.ProcessGroup, device: str, transport: str) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, device=device)
        options: dict[str, Any] = {"sequence_parallel": True, "transport": transport}
        self.up = ColumnParallelLinear(WIDTH, 6 * WIDTH, group=group, device=device, **options)
        self.down = RowParallelLinear(6 * WIDTH, WIDTH, group=group, device=device, **options)
        # The norm sees only this rank's tokens. As DTensors, its gradients say so, and get summed.
        style = SequenceParallel(sequence_dim=0, use_local_output=True)
        parallelize_module(self.norm, cast(DTensor, self.up.weight).device_mesh, style)

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens + self.down(F.gelu(self.up(self.norm(tokens))))


def train(group: dist.ProcessGroup, device: str, transport: str, steps: int) -> list[float]:
    torch.manual_seed(0)  # on every rank: they share the data and the replicated parameters
    model = Block(group, device, transport).bfloat16()
    optimizer = fw.AdamW(model.parameters(), lr=1e-2, max_norm=1.0)  # of the whole model's norm

    def backward() -> Tensor:
        sequence = torch.randn(SEQUENCE, BATCH, WIDTH)
        tokens = sequence.chunk(group.size())[group.rank()].to(device, torch.bfloat16)
        errors = model(tokens).float() - tokens.roll(1, -1).float()
        loss = errors.square().sum() / (sequence.numel() * MICROBATCHES)
        loss.backward()
        return loss.detach()

    losses = []
    for _ in range(steps):
        loss = torch.stack([backward() for _ in range(MICROBATCHES)]).sum()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss, group=group)
        losses.append(loss)
    return torch.stack(losses).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--transport", choices=["process_group", "symmetric_memory"], default="process_group"
    )
    transport = parser.parse_args().transport
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    assert dist.group.WORLD is not None
    losses = train(dist.group.WORLD, device, transport, steps=100)
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks: loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
