"""A whole training step of Hugging Face models, uncompiled: forward, backward, clipping and AdamW.

The contenders do not fit on a card together, so each runs alone, from one seed.
"""

import fused_wgrad as fw

from . import timing, training
from .table import Table
from .training import Measures

TITLE = "A whole step, uncompiled"
BATCHES = [(2048, 8), (8192, 2)]  # tokens, micro-batches
RIVALS = ["autocast", "pure bf16"]


def _measure(name: str, contender: str) -> dict[str, Measures]:
    model = training.new_model(training.MODELS[name])
    if contender == "ours":
        optimizer = training.our_adamw(fw.convert(model))
    else:
        optimizer = training.stock_adamw(model.float() if contender == "autocast" else model)
    step = training.step_of(model, optimizer, autocast=contender == "autocast")
    return {
        f"{name}, {tokens} x {count}": training.measure(
            step, training.random_batches(model, tokens, count)
        )
        for tokens, count in BATCHES
    }


def run() -> list[Table]:
    if timing.peer("transformers") is None:
        return [Table(TITLE, "ms", missing=["transformers"])]
    results: dict[str, dict[str, Measures]] = {}
    for name in training.MODELS:
        first_losses: dict[str, float] = {}
        for contender in (*RIVALS, "ours"):
            for label, measures in _measure(name, contender).items():
                results.setdefault(label, {})[contender] = measures
                first_losses.setdefault(contender, measures.first_loss)
            timing.free_memory()
        training.check_losses(name, first_losses)
    return training.tables_of(TITLE, results, RIVALS)
