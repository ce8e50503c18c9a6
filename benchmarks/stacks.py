"""Where converting has least to gain: LoRA, a small model, torch.compile. Also memory over time."""

import copy
import gc
import os
import random
import types
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fused_wgrad as fw

from . import timing
from .table import Table

DEVICE = "cuda"
LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 16,
    "vocab_size": 32000,
}
GPT2_SMALL: dict[str, int] = {}  # the config's defaults
GPT2_TINY = {"n_layer": 2, "n_embd": 256, "n_head": 4, "vocab_size": 5001}
BLOCK = 4096, 14336  # width and hidden width
SEQUENCE = 1024
MICRO_BATCHES = 2
ROUNDS = 5
MEMORY_STEPS = 500

Loss = Callable[[nn.Module, Tensor], Tensor]


def _language_loss(model: nn.Module, batch: Tensor) -> Tensor:
    return model(input_ids=batch, labels=batch).loss


def _accumulate(model: nn.Module, loss_of: Loss, batches: Tensor) -> None:
    model.zero_grad()
    for batch in batches:
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = loss_of(model, batch)
        loss.backward()


def _compare(models: Mapping[str, nn.Module], loss_of: Loss, batches: Tensor) -> dict[str, float]:
    """Milliseconds for a step's micro-batches, once their gradients are seen to agree."""
    expected = None
    for name, model in models.items():
        torch.manual_seed(0)  # for dropout
        _accumulate(model, loss_of, batches)
        trained: list[Any] = [p for p in model.parameters() if p.requires_grad]
        sample = torch.cat([p.grad.flatten()[::97] for p in trained])
        expected = sample if expected is None else expected
        timing.check_close(name, sample, expected, 5e-2)
    steps = {name: partial(_accumulate, model, loss_of, batches) for name, model in models.items()}
    return timing.step_times(steps, ROUNDS)


def _language_rows(
    name: str, stock: Any, sequences: tuple[int, ...]
) -> dict[str, dict[str, float]]:
    models = {"stock": stock, "ours": fw.convert(copy.deepcopy(stock))}
    rows = {}
    for count in sequences:
        shape = MICRO_BATCHES, count, SEQUENCE
        batches = torch.randint(stock.config.vocab_size, shape, device=DEVICE)
        label = f"{name}, {count * SEQUENCE} tokens x {MICRO_BATCHES}"
        rows[label] = _compare(models, _language_loss, batches)
    return rows


def _lora(transformers: types.ModuleType, peft: types.ModuleType) -> nn.Module:
    """A frozen bf16 model, with fp32 adapters of rank 16 on every layer."""
    with torch.device(DEVICE):
        base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA_1B, use_cache=False))
        config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(base.bfloat16(), config)


def _gpt2(transformers: types.ModuleType, sizes: dict[str, int]) -> nn.Module:
    with torch.device(DEVICE):
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, use_cache=False))


class _Block(nn.Module):
    """Llama's feed-forward half, which compiles in seconds."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        normed = self.norm(input)
        return input + self.down(F.silu(self.gate(normed)) * self.up(normed))


def _compiled_row() -> dict[str, float]:
    with torch.device(DEVICE):
        stock = _Block(*BLOCK)
    models = {"stock": stock, "ours": fw.convert(copy.deepcopy(stock))}
    for model in models.values():
        model.compile(fullgraph=True)
    batches = torch.randn(MICRO_BATCHES, 4 * SEQUENCE, BLOCK[0], device=DEVICE)
    return _compare(models, lambda model, batch: model(batch).square().mean(), batches)


def _megabytes() -> dict[str, float]:
    gc.collect()
    torch.cuda.synchronize()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    free, total = torch.cuda.mem_get_info()
    return {
        "host, resident": pages * os.sysconf("SC_PAGE_SIZE") / 1e6,
        "GPU, in tensors": torch.cuda.memory_allocated() / 1e6,
        "GPU, outside torch's allocator": (total - free - torch.cuda.memory_reserved()) / 1e6,
    }


def _memory_growth(transformers: types.ModuleType) -> Table:
    """Libraries keep a plan for each new length, so only a repeat of the lengths shows a leak."""
    table = Table("Memory while sequence lengths vary", "MB")
    stock: Any = _gpt2(transformers, GPT2_TINY).bfloat16()
    # cuDNN's attention builds and keeps a large plan for each length, which would hide the rest.
    stock.set_attn_implementation("eager")
    ours = fw.convert(copy.deepcopy(stock))
    plain = torch.optim.AdamW(stock.parameters(), fused=True)
    masters = fw.MasterWeights(torch.optim.AdamW(ours.parameters(), fused=True))

    def stock_step(batch: Tensor) -> None:
        _language_loss(stock, batch).backward()
        nn.utils.clip_grad_norm_(stock.parameters(), 1.0)
        plain.step()
        plain.zero_grad()

    def our_step(batch: Tensor) -> None:
        with fw.track_norm(ours.parameters(), reread=False) as norm:
            _language_loss(ours, batch).backward()
        norm.clip_(1.0)
        masters.step()
        masters.zero_grad()

    for name, run_step in (("stock", stock_step), ("ours", our_step), ("ours again", our_step)):
        lengths = random.Random(0)
        for step in range(1, MEMORY_STEPS + 1):
            shape = 2, lengths.randint(2, SEQUENCE)
            run_step(torch.randint(stock.config.vocab_size, shape, device=DEVICE))
            if step in (MEMORY_STEPS // 5, MEMORY_STEPS):
                table.rows[f"{name}, step {step}"] = _megabytes()
        *_, first, last = table.rows.values()
        changes = (f"{kind} {last[kind] - first[kind]:+.1f} MB" for kind in first)
        table.notes.append(f"`{name}`, between its two rows: {'; '.join(changes)}")
    return table


def run() -> list[Table]:
    table = Table("Forward and backward under autocast", "ms", rivals=["stock"])
    transformers, peft = timing.peer("transformers"), timing.peer("peft")
    peers = {"transformers": transformers, "peft": peft}
    table.missing = [name for name, module in peers.items() if module is None]
    tables = [table]
    if transformers is not None:
        if peft is not None:
            table.rows |= _language_rows("LoRA on Llama 1B", _lora(transformers, peft), (1, 4))
        table.rows |= _language_rows("GPT-2 small", _gpt2(transformers, GPT2_SMALL), (1, 8))
        tables.append(_memory_growth(transformers))
    label = f"Compiled Llama 8B feed-forward, {4 * SEQUENCE} tokens x {MICRO_BATCHES}"
    table.rows[label] = _compiled_row()
    return tables
