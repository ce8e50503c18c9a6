"""A whole step of Llama 1B with compiled blocks, under FSDP2 on one rank, and with both.

Stock is in the same set-up: pure bf16 when compiled alone, and under FSDP2 fp32 shards with bf16
compute and fp32 reduction. One rank shows FSDP2's copies and casts, and none of its communication.

How much of a step the host limits depends on the machine. So a last table has the same models,
with layers so narrow that the GPU always waits.
"""

import gc
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import fused_wgrad as fw

from . import timing, whole_step
from .table import Table
from .whole_step import Measures

MODEL = "Llama 1B"
BATCHES = 2048, 8  # tokens, micro-batches
SETUPS = {  # whether the blocks are compiled, and sharded
    "Compiled blocks": (True, False),
    "FSDP2": (False, True),
    "FSDP2 and compiled blocks": (True, True),
}
NARROW = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "moe_intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 1024,
}
NARROW_BATCHES = 4, 1, 256  # micro-batches, sequences, tokens
NARROW_ROUNDS = 9


def _set_up(model: Any, recipe: str, compiles: bool, shards: bool) -> Any:
    if shards:
        model.float()
    if recipe == "ours":
        fw.convert(model, grad_dtype=torch.float32, fuse_loss=True, fuse_compiled=compiles)
    blocks = model.model.layers
    if compiles:
        for index, block in enumerate(blocks):  # they share one graph, which FSDP2 stays outside
            blocks[index] = _Compiled(block)
    if shards:
        for module in (*blocks, model):
            fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return model


class _Compiled(torch.nn.Module):
    """`fully_shard` changes a module's class, for which Dynamo would compile the block again."""

    def __init__(self, block: torch.nn.Module) -> None:
        super().__init__()
        self.block = block
        block.compile(fullgraph=True)

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self.block(*arguments, **keywords)


def _measure(transformers: ModuleType, recipe: str, setup: str) -> Iterator[tuple[str, Measures]]:
    compiles, shards = SETUPS[setup]
    model = _set_up(whole_step.new_model(transformers, MODEL), recipe, compiles, shards)
    batches = whole_step.random_batches(MODEL, *BATCHES)
    reduces_each = False

    def before_pass(is_last: bool) -> None:
        if shards:
            model.set_requires_gradient_sync(is_last or reduces_each)

    step = whole_step.step_of(model, recipe, before_pass)
    yield setup, whole_step.measure(step, batches)
    if shards and not compiles:
        reduces_each = True
        yield f"{setup}, reducing every micro-batch", whole_step.measure(step, batches)


def _narrow_row(
    transformers: ModuleType, name: str, compiles: bool, shards: bool
) -> dict[str, float]:
    batches = torch.randint(NARROW["vocab_size"], NARROW_BATCHES, device="cuda")
    steps = {}
    for recipe in ("stock", "ours"):
        model = whole_step.new_model(transformers, name, **NARROW)
        _set_up(model, recipe, compiles, shards)
        before_pass = model.set_requires_gradient_sync if shards else lambda is_last: None
        steps[recipe] = whole_step.step_of(model, recipe, before_pass)
    losses = {recipe: step(batches) for recipe, step in steps.items()}
    timing.check_close(f"the loss of a narrow {name}", losses["ours"], losses["stock"], 1e-3)
    measures = {
        recipe: partial(whole_step.wall_ms, step, batches) for recipe, step in steps.items()
    }
    return timing.in_turns(measures, NARROW_ROUNDS)


def _narrow_table(transformers: ModuleType) -> Table:
    torch.compiler.reset()  # it would take the new sizes for dynamic ones
    table = Table("Narrow models, where the host limits all of a step", "wall ms", rivals=["stock"])
    table.rows["Llama"] = _narrow_row(transformers, MODEL, False, False)
    table.rows["Qwen3-MoE"] = _narrow_row(transformers, "Qwen3-MoE, 3 layers", False, False)
    for setup, options in SETUPS.items():
        table.rows[setup] = _narrow_row(transformers, MODEL, *options)
    return table


def run() -> list[Table]:
    transformers = timing.peer("transformers")
    if transformers is None:
        return [Table(f"{MODEL} in torch's engines", "ms", missing=["transformers"])]
    title = f"{MODEL}, {BATCHES[0]} x {BATCHES[1]}, in torch's engines"
    tables = {
        "gpu_ms": Table(f"{title}: the GPU's time", "ms", rivals=["stock"]),
        "wall_ms": Table(f"{title}: wall time", "ms", rivals=["stock"]),
        "peak_gb": Table(f"{title}: peak memory", "GB", rivals=["stock"]),
    }
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        first_losses = []
        for setup in SETUPS:
            for recipe in ("stock", "ours"):
                results = dict(_measure(transformers, recipe, setup))
                first_losses.append(results[setup].first_loss)
                for label, result in results.items():
                    print(f"{label}, {recipe}: {result.gpu_ms:.1f} ms on the GPU", flush=True)
                    for field, table in tables.items():
                        table.rows.setdefault(label, {})[recipe] = getattr(result, field)
                gc.collect()
                torch.cuda.empty_cache()
        narrow = _narrow_table(transformers)
    finally:
        dist.destroy_process_group()
    losses = torch.tensor(first_losses)
    timing.check_close(f"the loss of {MODEL}", losses, losses[0].expand_as(losses), 1e-3)
    return [*tables.values(), narrow]
