"""A whole Llama 8B on one 80 GB card, with `state_bits=8`, against flashoptim.

All have Liger's norms, rotary embedding and activation, and activation checkpointing. flashoptim's
loss is compiled, which is faster than Liger's. The card slows as it warms, so each contender has
two turns, in mirrored order.
"""

import importlib.util
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import fused_wgrad as fw

from . import processes, timing, training
from .table import Table
from .training import Measures

TITLE = "A whole 8B model on one card"
LABEL = "Llama 8B, 4096 x 2"
LAYERS, TOKENS, MICRO_BATCHES = 32, 4096, 2
TURNS = "flashoptim", "ours", "ours", "flashoptim"


def _set_up(contender: str, layers: int) -> tuple[training.Step, Any]:
    from flashoptim import FlashAdamW
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama(fused_linear_cross_entropy=False)
    model = training.new_model(training.MODELS["Llama 8B, 6 layers"], num_hidden_layers=layers)
    model.gradient_checkpointing_enable()
    if contender == "ours":
        optimizer = training.our_adamw(fw.convert(model), state_bits=8)
    else:
        optimizer = FlashAdamW(model.parameters(), lr=training.LEARNING_RATE)
        training.compile_loss(model)
    batches = training.random_batches(model, TOKENS, MICRO_BATCHES).view(-1, 1, TOKENS)
    return training.step_of(model.train(), optimizer), batches


def _measure(contender: str) -> tuple[Measures, float]:
    measures = training.measure(*_set_up(contender, LAYERS))
    return measures, torch.cuda.max_memory_reserved() / 1e9


def _prepare(contender: str, lock: processes.Lock) -> Callable[[], tuple[Measures, float]]:
    step, batches = _set_up(contender, layers=1)
    with lock():  # kernels are chosen by timing them
        step(batches).item()
        del step
        timing.free_memory()
    return partial(_measure, contender)


def run() -> list[Table]:
    peers = "transformers", "flashoptim", "liger_kernel"
    if missing := [name for name in peers if importlib.util.find_spec(name) is None]:
        return [Table(TITLE, "ms", missing=missing)]
    turns: dict[str, list[Measures]] = {name: [] for name in TURNS}
    reserved = {}
    jobs = {(turn, name): partial(_prepare, name) for turn, name in enumerate(TURNS)}
    for (_, name), result in processes.run_in_turns(jobs):
        if isinstance(result, processes.Failure):
            raise RuntimeError(f"{name} failed: {result.reason}")
        measures, reserved[name] = result
        turns[name].append(measures)
        print(f"{name}: GPU {measures.gpu_ms:.1f} ms, wall {measures.wall_ms:.1f} ms", flush=True)
    means = {
        name: Measures(*map(statistics.mean, zip(*both, strict=True)))
        for name, both in turns.items()
    }
    training.check_losses(LABEL, {name: found.first_loss for name, found in means.items()})
    tables = training.tables_of(TITLE, {LABEL: means}, ["flashoptim"])
    tables[-1].notes += [f"`{name}` reserved {size:.1f} GB" for name, size in reserved.items()]
    return tables
