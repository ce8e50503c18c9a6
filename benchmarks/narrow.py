"""The large models, with layers so narrow that the GPU always waits for the host.

Stock is pure bf16, and under FSDP2 as in `engines`. Compiling its loss may save the host's time or
cost some, so with compiled blocks it runs both ways, and the faster one counts.
"""

from functools import partial
from typing import Any

import fused_wgrad as fw

from . import engines, timing, training
from .table import Table

TITLE = "Narrow models, where the host limits all of a step"
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "moe_intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 1024,
}
BATCHES = 256, 4  # tokens, micro-batches
ROWS = {  # the model, whether its blocks are compiled, and whether it is sharded
    "Llama": ("Llama 1B", False, False),
    "Qwen3-MoE": ("Qwen3-MoE, 3 layers", False, False),
    "Compiled blocks": ("Llama 1B", True, False),
    "FSDP2": ("Llama 1B", False, True),
    "FSDP2 and compiled blocks": ("Llama 1B", True, True),
}
STOCK = ["stock", "stock, compiled loss"]


def _step(model: Any, contender: str, compiles: bool, shards: bool) -> training.Step:
    ours = contender == "ours"
    if contender == "stock, compiled loss":
        training.compile_loss(model)
    if shards:
        optimizer = engines.shard(model, ours, compiles)
        return training.step_of(model, optimizer, before_pass=model.set_requires_gradient_sync)
    optimizer = training.our_adamw(fw.convert(model)) if ours else training.stock_adamw(model)
    if compiles:
        training.compile_blocks(model)
    return training.step_of(model, optimizer)


def run() -> list[Table]:
    if timing.peer("transformers") is None:
        return [Table(TITLE, "wall ms", missing=["transformers"])]
    table = Table(TITLE, "wall ms", rivals=[" | ".join(STOCK)], by_row=True)
    with engines.one_rank():
        for label, (name, compiles, shards) in ROWS.items():
            steps = {}
            for contender in (*(STOCK if compiles else STOCK[:1]), "ours"):
                model = training.new_model(training.MODELS[name], **SIZES)
                batches = training.random_batches(model, *BATCHES)
                steps[contender] = partial(_step(model, contender, compiles, shards), batches)
            training.check_losses(label, {name: float(step()) for name, step in steps.items()})
            table.rows[label], table.errors[label] = timing.close_race(steps)
    return [table]
