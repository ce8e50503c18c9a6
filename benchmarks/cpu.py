"""`python -m benchmarks.cpu` times the PyTorch reference against stock PyTorch."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

import fused_wgrad as fw

from . import timing
from .table import Table

WIDTH, LAYERS, TOKENS = 1024, 4, 512


def _rows(dtype: torch.dtype) -> dict[str, dict[str, float]]:
    stock = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    fused, input = fw.convert(copy.deepcopy(stock)), torch.randn(TOKENS, WIDTH)

    def backward(model: nn.Module) -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype is torch.bfloat16):
            loss = model(input).square().mean()
        loss.backward()

    passes = {"stock": partial(backward, stock), "ours": partial(backward, fused)}
    rows = {"Forward and backward": timing.step_times(passes)}
    for count, size in ((2000, 1024), (24, 2**21)):
        tensors = list(torch.randn(count, size).to(dtype))
        norms: dict[str, Callable] = {"stock": nn.utils.get_total_norm, "ours": fw.l2_norm}
        rows[f"Norm of {count} x {size}"] = timing.step_times(
            {name: partial(norm, tensors) for name, norm in norms.items()}
        )
    return rows


def main() -> None:
    table = Table(f"CPU, torch {torch.__version__}, {torch.get_num_threads()} threads", "ms")
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        table.rows |= {f"{label}, {name}": row for label, row in _rows(dtype).items()}
    print(table.markdown())


if __name__ == "__main__":
    main()
