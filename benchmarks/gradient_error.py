"""`python -m benchmarks.gradient_error` draws docs/gradient_error.png. It needs no GPU."""

import copy
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import nn

import fused_wgrad as fw

FEATURES = TOKENS = 256
COUNTS = [2**power for power in range(9)]
COLORS = "#8c8c8c", "#e08a1e", "#0b5fd0"


def errors() -> dict[str, list[float]]:
    """Of one layer's weight gradient after each of COUNTS, against fp64 on the same bf16 data."""
    torch.manual_seed(0)
    stock = nn.Linear(FEATURES, FEATURES, bias=False, dtype=torch.bfloat16)
    layers = {
        "stock: summed in bf16": stock,
        "rounded to bf16, summed in fp32": copy.deepcopy(stock),
        "fused_wgrad": fw.convert(copy.deepcopy(stock)),
    }
    for layer in list(layers.values())[1:]:
        fw.attach_main_grads(layer.parameters())
    exact = torch.zeros(FEATURES, FEATURES, dtype=torch.float64)
    found: dict[str, list[float]] = {name: [] for name in layers}
    for count in range(1, COUNTS[-1] + 1):
        input, grad_output = torch.randn(2, TOKENS, FEATURES).bfloat16()
        exact += grad_output.double().T @ input.double()
        for name, layer in layers.items():
            layer(input).backward(grad_output)
            if count in COUNTS:
                gradient: Any = layer.weight.grad
                found[name].append(float((exact - gradient).norm() / exact.norm()))
    return found


def main() -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot()
    for (name, values), color in zip(errors().items(), COLORS, strict=True):
        axes.loglog(COUNTS, values, "o-", color=color, label=name)
        print(f"{name}: {values[0]:.1e} at {COUNTS[0]}, {values[-1]:.1e} at {COUNTS[-1]}")
    axes.set_xticks(COUNTS, list(map(str, COUNTS)))
    axes.minorticks_off()
    axes.set_xlabel("micro-batches")
    axes.set_ylabel("relative error against fp64")
    axes.grid(color="0.92")
    axes.legend(frameon=False)
    figure.savefig(Path(__file__).parents[1] / "docs" / "gradient_error.png", dpi=110)


if __name__ == "__main__":
    main()
