"""A step that the host limits: a tiny Llama on few tokens, with clipping and the update.

Here nothing waits for the GPU, so what counts is the time spent in Python and in autograd.
"""

from collections.abc import Callable
from functools import partial

from torch import Tensor

import fused_wgrad as fw

from . import timing, training
from .table import Table

TITLE = "A step that the host limits"
LLAMA = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_hidden_layers": 12,
    "vocab_size": 1024,
}
TOKENS = 128
CASES = {"1 micro-batch": (1, False), "4 micro-batches": (4, False), "1, checkpointed": (1, True)}


def _step(name: str, autocast: bool, count: int, checkpointed: bool) -> Callable[[], Tensor]:
    model = training.new_model(LLAMA)
    if autocast:
        model.float()
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if name != "stock":
        fw.convert(model)
    optimizer = training.our_adamw(model) if name == "ours" else training.stock_adamw(model)
    batches = training.random_batches(model, TOKENS, count)
    return partial(training.step_of(model, optimizer, autocast), batches)


def _table(autocast: bool) -> Table:
    weights = "fp32 weights under autocast" if autocast else "bf16 weights"
    table = Table(f"{TITLE}, {weights}", "wall ms", rivals=["stock"], by_row=True)
    names = ("stock", "ours", "ours, torch's AdamW")[: 3 if autocast else 2]
    for label, case in CASES.items():
        steps = {name: _step(name, autocast, *case) for name in names}
        training.check_losses(label, {name: float(step()) for name, step in steps.items()})
        table.rows[label], table.errors[label] = timing.close_race(steps)
    return table


def run() -> list[Table]:
    if timing.peer("transformers") is None:
        return [Table(TITLE, "wall ms", missing=["transformers"])]
    return [_table(autocast) for autocast in (True, False)]
