"""A whole training step of Hugging Face models: forward, backward, clipping and AdamW.

`autocast` has fp32 weights. `pure bf16` keeps weights, gradients and moments in bf16: the fastest
stock recipe, and an inaccurate one. Both use `AdamW(fused=True)`. `ours` has bf16 weights,
`fuse_loss` and `fw.AdamW`. They do not fit on a card together, so each runs alone, from one seed.
"""

import gc
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import fused_wgrad as fw

from . import timing
from .table import Table

_LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
MODELS: dict[str, dict[str, Any]] = {
    "Llama 1B": {
        **_LLAMA,
        "model_type": "llama",
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
    "Llama 8B, 6 layers": {
        **_LLAMA,
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 6,
    },
    "Qwen3-MoE, 3 layers": {
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 3,
        "vocab_size": 32000,
    },
}
BATCHES = [(2048, 8), (8192, 2)]  # tokens, micro-batches
RECIPES = ["autocast", "pure bf16", "ours"]
SEQUENCE = 2048
TIMED_STEPS = 2
LEARNING_RATE = 1e-5
MAX_NORM = 1.0

Step = Callable[[Tensor], Tensor]


class Measures(NamedTuple):
    gpu_ms: float
    wall_ms: float
    peak_gb: float
    first_loss: float


def new_model(transformers: ModuleType, name: str, **changes: int) -> Any:
    """In bf16, and the same each time."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**MODELS[name] | changes, use_cache=False)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def make_step(transformers: ModuleType, name: str, recipe: str) -> Step:
    model = new_model(transformers, name)
    if recipe == "ours":
        fw.convert(model, fuse_loss=True)
    elif recipe == "autocast":
        model.float()
    return step_of(model, recipe)


def step_of(
    model: nn.Module, recipe: str, before_pass: Callable[[bool], None] = lambda is_last: None
) -> Step:
    """A function from micro-batches to their mean loss, which trains the model on them."""
    optimizer: torch.optim.Optimizer
    if recipe == "ours":
        optimizer = fw.AdamW(model.parameters(), lr=LEARNING_RATE, max_norm=MAX_NORM)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)

    def step(batches: Tensor) -> Tensor:
        losses: list[Tensor] = []
        for batch in batches:
            before_pass(len(losses) == len(batches) - 1)
            with torch.autocast("cuda", torch.bfloat16, enabled=recipe == "autocast"):
                loss = model(input_ids=batch, labels=batch).loss / len(batches)
            loss.backward()
            losses.append(loss.detach())
        if recipe != "ours":
            nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).sum()

    return step


def random_batches(name: str, tokens: int, count: int) -> Tensor:
    torch.manual_seed(1)
    shape = count, tokens // SEQUENCE, SEQUENCE
    return torch.randint(MODELS[name]["vocab_size"], shape, device="cuda")


def kernel_times(run: Callable[[], object]) -> list[tuple[str, float]]:
    """The name and milliseconds of all that a call runs on the GPU."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    # The raw events: `profile.events()` takes seconds to arrange them.
    assert profile.profiler is not None and profile.profiler.kineto_results is not None
    return [
        (event.name(), event.duration_ns() / 1e6)
        for event in profile.profiler.kineto_results.events()
        if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation()
    ]


def wall_ms(step: Step, batches: Tensor) -> float:
    start = time.perf_counter()
    step(batches)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3


def measure(step: Step, batches: Tensor) -> Measures:
    first_loss = float(step(batches))  # also tunes kernels, and makes the optimizer's state
    torch.cuda.reset_peak_memory_stats()
    walls = [wall_ms(step, batches) for _ in range(TIMED_STEPS)]
    peak = torch.cuda.max_memory_allocated() / 1e9
    gpu = sum(elapsed for _, elapsed in kernel_times(lambda: step(batches)))
    return Measures(gpu, min(walls), peak, first_loss)


def run() -> list[Table]:
    transformers = timing.peer("transformers")
    if transformers is None:
        return [Table("A whole step", "ms", missing=["transformers"])]
    rivals = ["autocast", "pure bf16"]
    tables = {
        "gpu_ms": Table("A whole step, the GPU's time", "ms", rivals=rivals),
        "wall_ms": Table("A whole step, wall time", "ms", rivals=rivals),
        "peak_gb": Table("A whole step, peak memory", "GB", rivals=rivals),
    }
    for name in MODELS:
        first_losses = []
        for recipe in RECIPES:
            step = make_step(transformers, name, recipe)
            results = [measure(step, random_batches(name, *sizes)) for sizes in BATCHES]
            first_losses.append(results[0].first_loss)
            for (tokens, count), result in zip(BATCHES, results, strict=True):
                for field, table in tables.items():
                    row = table.rows.setdefault(f"{name}, {tokens} x {count}", {})
                    row[recipe] = getattr(result, field)
            del step
            gc.collect()
            torch.cuda.empty_cache()
        losses = torch.tensor(first_losses)
        timing.check_close(f"the loss of {name}", losses, losses[0].expand_as(losses), 1e-3)
    return list(tables.values())
