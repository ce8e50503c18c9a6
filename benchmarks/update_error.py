"""`python -m benchmarks.update_error TEXT`: how far 8-bit optimizers end from AdamW in fp64.

All take the same gradients: some recorded while the small Llama of `convergence` learns the text,
and some of log-normal sizes. The error is relative to the norm of the total update.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fused_wgrad as fw

from . import convergence, timing, training
from .table import Table

STEPS = 500
RECORDED = {
    "a query": "model.layers.1.self_attn.q_proj.weight",
    "a down projection": "model.layers.1.mlp.down_proj.weight",
    "the head": "lm_head.weight",
}


def _recorded(text: Path) -> Iterator[tuple[str, Tensor]]:
    run = convergence.Run(convergence.from_scratch(text)._replace(steps=STEPS), "bf16", seed=0)
    steps = []
    for _ in range(STEPS):
        run.backward()
        steps.append([run.model.get_parameter(name).grad.clone() for name in RECORDED.values()])
        run.update()
    for label, gradients in zip(RECORDED, zip(*steps, strict=True), strict=True):
        yield f"Recorded: {label}", torch.stack(gradients)


def _log_normal() -> Iterator[tuple[str, Tensor]]:
    for label, draws in (("drawn at each step", STEPS), ("fixed for each element", 1)):
        for sigma in (1, 2):
            sizes = (sigma * torch.randn(draws, 256, 256, device=training.DEVICE)).exp()
            noise = torch.randn(STEPS, 256, 256, device=training.DEVICE)
            yield f"Log-normal sizes of sigma {sigma}, {label}", 1e-3 * sizes * noise


def errors(gradients: Tensor, beta2: float) -> dict[str, float]:
    """In percent."""
    settings = {"lr": 1e-3, "betas": (0.9, beta2), "weight_decay": 0.0}
    start = (0.02 * torch.randn_like(gradients[0])).bfloat16()

    def trained(build: Any, dtype: torch.dtype, **options: Any) -> tuple[Any, Any]:
        model: Any = nn.ParameterDict({"weight": start.to(dtype, copy=True)})
        optimizer = build(model.parameters(), **settings, **options)
        for gradient in gradients.to(model.weight.grad_dtype):
            model.weight.grad = gradient
            optimizer.step()
        return model, optimizer

    exact = trained(torch.optim.AdamW, torch.float64, fused=True)[0].weight.detach()
    model, optimizer = trained(fw.AdamW, torch.bfloat16, state_bits=8)
    ends = {"ours": optimizer.master(model.weight)}
    if flashoptim := timing.peer("flashoptim"):
        model, optimizer = trained(flashoptim.FlashAdamW, torch.bfloat16)
        ends["flashoptim"] = optimizer.get_fp32_model_state_dict(model)["weight"]
    update = (exact - start).norm()
    return {name: float(100 * (end - exact).norm() / update) for name, end in ends.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.update_error", description=__doc__)
    parser.add_argument("text", type=Path)
    torch.manual_seed(0)
    table = Table(f"Error of the total update after {STEPS} steps, on {timing.machine()}", "%")
    for label, gradients in (*_recorded(parser.parse_args().text), *_log_normal()):
        for beta2 in (0.95, 0.999):
            table.rows[f"{label}; beta2 = {beta2}"] = errors(gradients, beta2)
    print(table.markdown())


if __name__ == "__main__":
    main()
