"""Trains a small transformer twice, with stock PyTorch and with fused_wgrad, and compares them.

Stock has fp32 weights under autocast, torch's clipping and its fused AdamW. Ours has bf16 weights,
with fp32 gradients and masters, and `fw.AdamW`. The text is the language reference that comes with
Python, read as bytes.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fused_wgrad as fw

BYTE_VALUES = 256
HEAD_WIDTH = 64
MAX_NORM = 1.0
WARMUP_STEPS = 10

CPU_NOTE = """\
No GPU found, so a small model ran on the CPU. That shows that the two train alike, and how accurate
their gradients are. It does not show speed: the kernels that save time are for GPUs, and on a CPU
plain PyTorch operations stand in for them, which are slower than stock."""


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    sequence: int
    batch: int
    microbatches: int
    steps: int
    learning_rate: float


GPU_SIZE = Size(
    width=3072, layers=3, sequence=256, batch=8, microbatches=4, steps=60, learning_rate=2e-4
)
CPU_SIZE = Size(
    width=128, layers=2, sequence=64, batch=8, microbatches=4, steps=60, learning_rate=3e-3
)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.to_heads = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.from_heads = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.RMSNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = (
            self.to_heads(hidden).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        )
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.from_heads(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class Transformer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTE_VALUES, size.width)
        self.positions = nn.Parameter(torch.randn(size.sequence, size.width) / 3)
        self.blocks = nn.Sequential(*(Block(size.width) for _ in range(size.layers)))
        self.head = nn.Sequential(nn.RMSNorm(size.width), nn.Linear(size.width, BYTE_VALUES))

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each next byte."""
        with torch.autocast(text.device.type, torch.bfloat16):
            logits = self.head(self.blocks(self.embedding(text[:, :-1]) + self.positions))
            return F.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def backward(model: nn.Module, batches: Sequence[Tensor]) -> list[Tensor]:
    losses = []
    for batch in batches:
        loss = model(batch)
        loss.backward()
        losses.append(loss.detach())
    return losses


def gradient_error(model: nn.Module, batches: Sequence[Tensor]) -> float:
    """Of one weight's gradient, against the fp64 product of the same activations."""
    layer = model.get_submodule("blocks.0.from_heads")
    products = []

    def record(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        rows = inputs[0].detach().flatten(0, 1).double()
        output.register_hook(lambda grad: products.append(grad.flatten(0, 1).double().T @ rows))

    with layer.register_forward_hook(record):
        backward(model, batches)
    exact = torch.stack(products).sum(0)
    gradient = layer.get_parameter("weight").grad
    assert gradient is not None
    error = float((gradient - exact).norm() / exact.norm())
    model.zero_grad()
    return error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, help="optimizer steps to train for")
    steps = parser.parse_args().steps
    if torch.cuda.is_available():
        device, size = "cuda", GPU_SIZE
        print(f"Training on {torch.cuda.get_device_name()}.")
    else:
        device, size = "cpu", CPU_SIZE
        print("Training on the CPU.")
    steps = steps or size.steps

    torch.manual_seed(0)
    text = torch.tensor(list("".join(topics.values()).encode()), device=device)
    windows = text.unfold(0, size.sequence + 1, 1)
    starts = torch.randint(len(windows), (steps, size.microbatches, size.batch), device=device)
    with torch.device(device):
        stock = Transformer(size)
    fused = fw.convert(copy.deepcopy(stock).bfloat16())
    models = {"stock": stock, "fused": fused}
    optimizers = {
        "stock": torch.optim.AdamW(stock.parameters(), fused=True),
        "fused": fw.AdamW(fused.parameters(), max_norm=MAX_NORM),
    }
    count = sum(parameter.numel() for parameter in stock.parameters())
    tokens = f"{size.microbatches} x {size.batch * size.sequence}"
    print(f"{count / 1e6:.1f} M parameters, {tokens} tokens a step\n")

    errors = {
        name: gradient_error(model, windows[starts[0]].unbind()) for name, model in models.items()
    }
    times: dict[str, list[float]] = {name: [] for name in models}
    losses = {}
    for step in range(1, steps + 1):
        batches = windows[starts[step - 1]].unbind()
        for name, model in models.items():
            optimizers[name].param_groups[0]["lr"] = size.learning_rate * min(
                1, step / WARMUP_STEPS
            )
            start = time.perf_counter()
            of_batches = backward(model, batches)
            if model is stock:
                nn.utils.clip_grad_norm_(stock.parameters(), MAX_NORM)
            optimizers[name].step()
            optimizers[name].zero_grad()
            losses[name] = torch.stack(of_batches).mean().item()  # waits for the step
            times[name].append(time.perf_counter() - start)
        if step in (1, steps) or step % 10 == 0:
            both = ", ".join(f"{name} {loss:.4f}" for name, loss in losses.items())
            print(f"step {step:3}/{steps}   loss: {both}", flush=True)

    medians = {name: statistics.median(seconds) * 1e3 for name, seconds in times.items()}
    print(f"\n{'':5} {'step time':>12} {'gradient error vs fp64':>24} {'final loss':>12}")
    for name in models:
        print(f"{name} {medians[name]:9.1f} ms {errors[name]:24.1e} {losses[name]:12.4f}")
    if device == "cpu":
        print(f"\n{CPU_NOTE}")
    else:
        ratio = medians["stock"] / medians["fused"]
        print(f"\nA whole step, update included, runs at {ratio:.2f}x the speed of stock.")


if __name__ == "__main__":
    main()
