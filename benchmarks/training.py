"""What the suites of whole steps share: the models, a step, and its measurement."""

import statistics
from collections.abc import Callable, Mapping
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
DEVICE = "cuda"
SEQUENCE = 2048
LEARNING_RATE = 1e-5
MAX_NORM = 1.0
LOSS_TOLERANCE = 1e-3

Step = Callable[[Tensor], Tensor]


def new_model(config: Mapping[str, Any], **changes: int) -> Any:
    """In bf16, and the same each time."""
    import transformers

    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model(**{**config, **changes}, use_cache=False)
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16)


def random_batches(model: Any, tokens: int, count: int) -> Tensor:
    """`count` micro-batches of `tokens` each, and the same each time."""
    torch.manual_seed(1)
    length = min(tokens, SEQUENCE)
    return torch.randint(model.config.vocab_size, (count, tokens // length, length), device=DEVICE)


def compile_blocks(model: Any) -> None:
    for block in model.model.layers:  # they share one graph
        block.compile(fullgraph=True, dynamic=False)


def compile_loss(model: Any) -> None:
    model.loss_function = torch.compile(model.loss_function, fullgraph=True, dynamic=False)


def stock_adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)


def our_adamw(model: nn.Module, state_bits: int = 32) -> torch.optim.Optimizer:
    return fw.AdamW(model.parameters(), lr=LEARNING_RATE, max_norm=MAX_NORM, state_bits=state_bits)


def step_of(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    autocast: bool = False,
    before_pass: Callable[[bool], None] = lambda is_last: None,
) -> Step:
    """A function from micro-batches to their mean loss, which trains the model on them."""

    def step(batches: Tensor) -> Tensor:
        losses: list[Tensor] = []
        for batch in batches:
            before_pass(len(losses) == len(batches) - 1)
            with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
                loss = model(input_ids=batch, labels=batch).loss / len(batches)
            loss.backward()
            losses.append(loss.detach())
        if not isinstance(optimizer, fw.AdamW):  # which clips by itself
            nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).sum()

    return step


class Measures(NamedTuple):
    gpu_ms: float
    wall_ms: float
    peak_gb: float
    first_loss: float
    gpu_spread: float  # from the fastest step to the slowest, over their mean


def measure(step: Step, batches: Tensor, timed: int = 2, profiled: int = 1) -> Measures:
    first_loss = float(step(batches))  # also tunes kernels, and makes the optimizer's state
    torch.cuda.reset_peak_memory_stats()
    walls = [timing.wall_ms(lambda: step(batches)) for _ in range(timed)]
    peak = torch.cuda.max_memory_allocated() / 1e9
    gpus = timing.kernel_ms(lambda: step(batches), profiled)
    gpu = statistics.mean(gpus)
    spread = (max(gpus) - min(gpus)) / gpu
    return Measures(gpu, statistics.median_low(walls), peak, first_loss, spread)


def tables_of(
    title: str, results: Mapping[str, Mapping[str, Measures]], rivals: list[str]
) -> list[Table]:
    """GPU time, wall time and peak memory, from the results by row and by contender."""
    tables = []
    for field, heading, unit in (
        ("gpu_ms", "GPU time", "ms"),
        ("wall_ms", "wall time", "ms"),
        ("peak_gb", "peak memory", "GB"),
    ):
        rows = {
            label: {name: getattr(measures, field) for name, measures in row.items()}
            for label, row in results.items()
        }
        tables.append(Table(f"{title}: {heading}", unit, rows, rivals=rivals, by_row=True))
    return tables


def wrong_losses(losses: Mapping[str, float], tolerance: float = LOSS_TOLERANCE) -> dict[str, str]:
    """What is wrong with each loss that is far from the median."""
    median = float(torch.tensor(list(losses.values())).nanmedian())
    return {
        name: f"its loss is {loss:.4f}, and the median is {median:.4f}"
        for name, loss in losses.items()
        if not abs(loss - median) <= tolerance * median
    }


def check_losses(
    label: str, losses: Mapping[str, float], tolerance: float = LOSS_TOLERANCE
) -> None:
    if wrong := wrong_losses(losses, tolerance):
        raise AssertionError(f"the losses of {label} disagree: {wrong}")
