"""A language model's head with its loss, and its embedding: forward and backward.

Weights are bf16. Stock adds to a bf16 gradient; the others add to an fp32 one.
"""

from collections.abc import Callable
from functools import partial
from statistics import mean

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fused_wgrad as fw

from . import timing
from .table import Table

# Vocabulary, hidden size and tokens.
HEADS = [(128256, 4096, 8192), (128256, 2048, 2048), (151936, 2048, 8192)]
ODD_HEADS = [(50257, 768, 8192)]
EMBEDDINGS = [(128256, 4096, 2048), (151936, 2048, 8192)]
ROUNDS = 5

Pass = Callable[[], object]


def _with_gradient(weight: Tensor, dtype: torch.dtype) -> nn.Parameter:
    """Contenders share the weight's memory, and each has a gradient of its own."""
    parameter = nn.Parameter(weight)
    parameter.grad_dtype = dtype
    parameter.grad = torch.zeros_like(weight, dtype=dtype)
    return parameter


def _check(weights: dict[str, nn.Parameter], passes: dict[str, Pass], rival: str) -> None:
    for name in (rival, "ours"):
        passes[name]()
    ours, theirs = weights["ours"].grad, weights[rival].grad
    assert ours is not None and theirs is not None
    timing.check_close("ours", ours, theirs.float(), 2e-2)


def _milliseconds(passes: dict[str, Pass], calls: int) -> dict[str, float]:
    def measure(run: Pass) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start.record()
        for _ in range(calls):
            run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / calls

    return timing.in_turns({name: partial(measure, run) for name, run in passes.items()}, ROUNDS)


def _extra_gigabytes(run: Pass) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - before) / 1e9


def _head_passes(vocabulary: int, hidden: int, tokens: int) -> dict[str, Pass]:
    weight = torch.randn(vocabulary, hidden, dtype=torch.bfloat16, device="cuda") / hidden**0.5
    input = torch.randn(tokens, hidden, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    target = torch.randint(vocabulary, (tokens,), device="cuda")
    weights = {
        "stock": _with_gradient(weight, torch.bfloat16),
        "ours": _with_gradient(weight, torch.float32),
    }
    passes: dict[str, Pass] = {
        "stock": lambda: F.cross_entropy(
            F.linear(input, weights["stock"]).float(), target
        ).backward(),
        "ours": lambda: fw.linear_cross_entropy(input, weights["ours"], target).backward(),
    }
    _check(weights, passes, "stock")
    return passes


def _heads(title: str, shapes: list[tuple[int, int, int]]) -> list[Table]:
    times = Table(title, "ms", rivals=["stock"])
    memory = Table(f"{title}, extra memory", "GB", rivals=["stock"])
    for shape in shapes:
        label, passes = " x ".join(map(str, shape)), _head_passes(*shape)
        times.rows[label] = _milliseconds(passes, calls=2)
        memory.rows[label] = {name: _extra_gigabytes(run) for name, run in passes.items()}
    return [times, memory]


def _embedding_passes(vocabulary: int, hidden: int, tokens: int) -> dict[str, Pass]:
    weight = torch.randn(vocabulary, hidden, dtype=torch.bfloat16, device="cuda")
    # Log-uniform, as the ranks of words nearly are: a few tokens are very frequent.
    ids = (vocabulary ** torch.rand(tokens, device="cuda")).long().clamp(max=vocabulary) - 1
    grad_output = torch.randn(tokens, hidden, dtype=torch.bfloat16, device="cuda")
    layers = {
        name: nn.Embedding(vocabulary, hidden, _weight=weight)
        for name in ("stock", "dense", "ours")
    }
    weights = {
        name: _with_gradient(weight, torch.bfloat16 if name == "stock" else torch.float32)
        for name in layers
    }
    for name, layer in layers.items():
        layer.weight = weights[name]
    fw.convert(layers["ours"])

    def run(layer: nn.Module) -> None:
        layer(ids).backward(grad_output)

    passes: dict[str, Pass] = {name: partial(run, layer) for name, layer in layers.items()}
    _check(weights, passes, "dense")
    return passes


def _embeddings() -> list[Table]:
    wall = Table("Embedding, wall time", "ms", rivals=["stock", "dense"])
    gpu = Table("Embedding, the GPU's time", "ms", rivals=["stock", "dense"])
    for shape in EMBEDDINGS:
        label, passes = " x ".join(map(str, shape)), _embedding_passes(*shape)
        wall.rows[label] = _milliseconds(passes, calls=20)
        gpu.rows[label] = {name: mean(timing.kernel_ms(run, 5)) for name, run in passes.items()}
    wall.notes.append("`dense` is stock's bf16 gradient of the whole table, added to an fp32 one")
    return [wall, gpu]


def run() -> list[Table]:
    return [
        *_heads("Head and loss", HEADS),
        *_heads("Head and loss with an odd vocabulary", ODD_HEADS),
        *_embeddings(),
    ]
