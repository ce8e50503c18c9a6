"""A whole step of Llama 1B under FSDP2 on one rank, with and without compiled blocks.

Both contenders have fp32 shards, bf16 compute and fp32 reduction. One rank shows FSDP2's copies and
casts, and none of its communication.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import fused_wgrad as fw

from . import timing, training
from .table import Table
from .training import Measures

MODEL = "Llama 1B"
BATCHES = 2048, 8  # tokens, micro-batches
TITLE = f"{MODEL}, {BATCHES[0]} x {BATCHES[1]}, under FSDP2"


class _Holder(nn.Module):
    """`fully_shard` changes a module's class, for which Dynamo would compile the block again."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self.block(*arguments, **keywords)


@contextmanager
def one_rank() -> Iterator[None]:
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def shard(model: Any, ours: bool, compiles: bool) -> torch.optim.Optimizer:
    """Puts the model under FSDP2, and returns its optimizer."""
    model.float()
    if ours:  # stock sums its micro-batches in fp32 too
        fw.convert(model, grad_dtype=torch.float32)
    blocks = model.model.layers
    if compiles:
        training.compile_blocks(model)
        for index, block in enumerate(blocks):
            blocks[index] = _Holder(block)
    for module in (*blocks, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return training.our_adamw(model) if ours else training.stock_adamw(model)


def _measure(contender: str, compiles: bool) -> dict[str, Measures]:
    model = training.new_model(training.MODELS[MODEL])
    if compiles and contender == "stock":
        training.compile_loss(model)
    optimizer = shard(model, contender == "ours", compiles)
    batches = training.random_batches(model, *BATCHES)
    step = training.step_of(model, optimizer, before_pass=model.set_requires_gradient_sync)
    if compiles:
        return {"FSDP2 and compiled blocks": training.measure(step, batches)}
    reducing_once = training.measure(step, batches)
    # The last micro-batch has left the reduction on.
    reducing_each = training.measure(training.step_of(model, optimizer), batches)
    return {"FSDP2": reducing_once, "FSDP2, reducing every micro-batch": reducing_each}


def run() -> list[Table]:
    if timing.peer("transformers") is None:
        return [Table(TITLE, "ms", missing=["transformers"])]
    results: dict[str, dict[str, Measures]] = {}
    with one_rank():
        for compiles in (False, True):
            for contender in ("stock", "ours"):
                for label, measures in _measure(contender, compiles).items():
                    results.setdefault(label, {})[contender] = measures
                    print(f"{label}, {contender}: {measures.gpu_ms:.1f} ms on the GPU", flush=True)
                timing.free_memory()
    for label in ("FSDP2", "FSDP2 and compiled blocks"):
        training.check_losses(label, {name: m.first_loss for name, m in results[label].items()})
    return training.tables_of(TITLE, results, ["stock"])
