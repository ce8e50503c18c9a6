"""A step that the host limits: a tiny Llama on few tokens, with clipping and the update.

Here nothing waits for the GPU, so what counts is the time spent in Python and in autograd.
"""

import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn

import fused_wgrad as fw

from . import timing
from .table import Table

LLAMA = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "vocab_size": 1024,
    "use_cache": False,
}
TOKENS = 128
CASES = {"1 micro-batch": (1, False), "4 micro-batches": (4, False), "1, checkpointed": (1, True)}
MAX_NORM = 1.0


class Trainer:
    """`stock`; `ours`, which is converted and has our optimizer; or `ours, torch's AdamW`."""

    def __init__(self, model: Any, name: str, autocast: bool) -> None:
        self.model: Any = model if name == "stock" else fw.convert(model)
        self.autocast, self.clips_itself = autocast, name == "ours"
        self.optimizer: torch.optim.Optimizer
        if self.clips_itself:
            self.optimizer = fw.AdamW(model.parameters(), 1e-4, max_norm=MAX_NORM)
        else:
            self.optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step(self, batches: torch.Tensor) -> torch.Tensor:
        for tokens in batches:
            with torch.autocast(tokens.device.type, torch.bfloat16, enabled=self.autocast):
                loss = self.model(tokens, labels=tokens).loss
            loss.backward()
        if not self.clips_itself:
            nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def measure(self, batches: torch.Tensor) -> Callable[[], float]:
        def milliseconds() -> float:
            start = time.perf_counter()
            self.step(batches).item()
            return (time.perf_counter() - start) * 1e3

        return milliseconds


def _table(
    transformers: ModuleType, autocast: bool, device: str, layers: int, rounds: int
) -> Table:
    weights = "fp32 weights under autocast" if autocast else "bf16 weights"
    table = Table(f"A step that the host limits, {weights}", "wall ms", rivals=["stock"])
    trainers = {}
    for name in ("stock", "ours", "ours, torch's AdamW")[: 3 if autocast else 2]:
        torch.manual_seed(0)
        config = transformers.LlamaConfig(**LLAMA, num_hidden_layers=layers)
        with torch.device(device):
            model = transformers.LlamaForCausalLM(config)
        trainers[name] = Trainer(model if autocast else model.bfloat16(), name, autocast)
    for case, (count, checkpointed) in CASES.items():
        batches = torch.randint(LLAMA["vocab_size"], (count, 1, TOKENS), device=device)
        if checkpointed:
            for trainer in trainers.values():
                trainer.model.gradient_checkpointing_enable({"use_reentrant": False})
        losses = {name: trainer.step(batches) for name, trainer in trainers.items()}
        for name, loss in losses.items():
            timing.check_close(f"the loss of {name}", loss, losses["stock"], 0.03)
        measures = {name: trainer.measure(batches) for name, trainer in trainers.items()}
        table.rows[case] = timing.in_turns(measures, rounds)
    return table


def run(device: str = "cuda", layers: int = 12, rounds: int = timing.ROUNDS) -> list[Table]:
    transformers = timing.peer("transformers")
    if transformers is None:
        return [Table("A step that the host limits", "wall ms", missing=["transformers"])]
    return [_table(transformers, autocast, device, layers, rounds) for autocast in (True, False)]
