"""A training step of a Hugging Face Llama with 8B-sized layers, less the optimizer's update.

Clearing the gradients, forward, backward and clipping are timed. All contenders of a mode take
turns on one model, so they share weights, data and memory.
"""

import time
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fused_wgrad as fw
from fused_wgrad._grads import _gradients
from fused_wgrad._layers import _casts

from . import timing
from .table import Table

LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 4,
    "vocab_size": 32000,
    "use_cache": False,
}
BATCHES = [(1024, 8), (2048, 4), (4096, 4), (8192, 2), (4096, 1)]  # tokens, micro-batches
SEQUENCE = 1024
ROUNDS = 3
MAX_NORM = 1.0
OPTIONS = {"autocast": "ours, reuse_casts", "main_grad": "ours, lazy zero_grad"}


class _Thin(torch.autograd.Function):
    """The least that a fused backward can be: torch's own GEMM into fp32."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor) -> Tensor:
        operand = weight.bfloat16()
        ctx.save_for_backward(input, operand)
        ctx.weight = weight
        return F.linear(input, operand)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        input, operand = ctx.saved_tensors
        left, right = grad_output.flatten(0, -2).T, input.flatten(0, -2)
        target = getattr(ctx.weight, "main_grad", ctx.weight.grad)
        if target is None:
            ctx.weight.grad = torch.mm(left, right, out_dtype=torch.float32)
        else:
            torch.addmm(target, left, right, out_dtype=torch.float32, out=target)
        return grad_output @ operand, None


class _ThinLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _Thin.apply(input.bfloat16(), self.weight)


class Trainer:
    """`autocast` has fp32 weights. Otherwise they are bf16, with an fp32 main_grad."""

    def __init__(self, transformers: types.ModuleType, autocast: bool) -> None:
        with torch.device("cuda"):
            self.model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA))
        self.autocast = autocast
        self.flat = None if autocast else fw.attach_main_grads(self.model.bfloat16().parameters())
        self.parameters = list(self.model.parameters())
        self.linears = [layer for layer in self.model.modules() if type(layer) is nn.Linear]

    @contextmanager
    def _layers_as(self, layer_class: type[nn.Linear]) -> Iterator[None]:
        for layer in self.linears:
            layer.__class__ = layer_class
        yield
        for layer in self.linears:
            layer.__class__ = nn.Linear

    def _backward(self, batch: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=self.autocast):
            loss = self.model(input_ids=batch, labels=batch).loss
        loss.backward()
        return loss.detach()

    def gradients(self) -> list[Tensor]:
        return [getattr(parameter, "main_grad", parameter.grad) for parameter in self.parameters]

    def zero_grad(self) -> None:
        if self.flat is None:
            self.model.zero_grad()
        else:
            self.flat.zero_()

    def baseline(self, layer_class: type[nn.Linear], batches: Tensor) -> Tensor:
        """With a main_grad, a hook adds each bf16 gradient to it."""
        self.zero_grad()
        with self._layers_as(layer_class):
            losses = [self._backward(batch) for batch in batches]
        gradients = self.gradients()
        total = nn.utils.get_total_norm(gradients)
        torch._foreach_mul_(gradients, (MAX_NORM / (total + 1e-6)).clamp(max=1.0))
        return torch.stack(losses).mean()

    def ours(self, batches: Tensor, option: bool = False) -> Tensor:
        if option and not self.autocast:
            # What MixedPrecisionOptimizer.zero_grad(lazy=True) does, without its master weights.
            _gradients.clear(self.parameters, set_to_none=True, lazy=True)
        else:
            self.zero_grad()
        with self._layers_as(fw.Linear):
            for layer in self.linears:
                vars(layer)["_reuse_casts"] = option and self.autocast  # as convert sets it
            losses = [self._backward(batch) for batch in batches[:-1]]
            with fw.track_norm(self.parameters) as norm:
                losses.append(self._backward(batches[-1]))
        norm.clip_(MAX_NORM)
        _casts._kept.clear()  # as an optimizer's step would: each step pays for its own casts
        return torch.stack(losses).mean()

    def contenders(self) -> dict[str, Callable[[Tensor], Tensor]]:
        return {
            "stock": partial(self.baseline, nn.Linear),
            "thin": partial(self.baseline, _ThinLinear),
            "ours": self.ours,
            OPTIONS["autocast" if self.autocast else "main_grad"]: partial(self.ours, option=True),
        }


def _random_batches(tokens: int, count: int) -> Tensor:
    return torch.randint(LLAMA["vocab_size"], (count, tokens // SEQUENCE, SEQUENCE), device="cuda")


def _check_gradients(trainer: Trainer) -> None:
    batches, expected = _random_batches(SEQUENCE, 2), None
    for name, step in trainer.contenders().items():
        step(batches)
        sample = torch.cat([gradient.flatten()[::97] for gradient in trainer.gradients()])
        expected = sample if expected is None else expected
        timing.check_close(name, sample, expected, 2e-2)


def _measure(trainer: Trainer, batches: Tensor) -> tuple[dict[str, float], dict[str, float]]:
    """Milliseconds and peak gigabytes."""
    peaks = {}

    def timed(name: str, step: Callable[[Tensor], Tensor]) -> float:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        step(batches)
        torch.cuda.synchronize()
        elapsed = time.perf_counter() - start
        peaks[name] = torch.cuda.max_memory_allocated() / 1e9
        return elapsed * 1e3

    measures = {name: partial(timed, name, step) for name, step in trainer.contenders().items()}
    times = timing.in_turns(measures, ROUNDS)
    return times, {name: peaks[name] for name in times}


def _loss_curves(trainer: Trainer, steps: int = 16) -> Table:
    """Stock and ours learn one batch, from the same weights."""
    table = Table("Llama loss under autocast, with SGD", "loss")
    batches = _random_batches(SEQUENCE, 2)
    initial = [parameter.detach().clone() for parameter in trainer.parameters]
    optimizer = torch.optim.SGD(trainer.parameters, lr=0.1)
    for name in ("stock", "ours"):
        torch._foreach_copy_([parameter.data for parameter in trainer.parameters], initial)
        for step in range(steps):
            loss = trainer.contenders()[name](batches)
            optimizer.step()
            if step % 3 == 0:
                table.rows.setdefault(f"step {step}", {})[name] = float(loss)
    gap = max(abs(row["ours"] - row["stock"]) for row in table.rows.values())
    table.notes.append(f"The largest difference is {gap:.1e}")
    return table


def _host_times(layers: int = 50) -> Table:
    """Where the GPU waits for the host, as it may at 1024 tokens, this decides a step's time."""
    table = Table("Host time of a layer's forward and backward", "µs", rivals=["stock", "thin"])
    input = torch.randn(1, SEQUENCE, 1024, dtype=torch.bfloat16, device="cuda", requires_grad=True)

    def passes(model: nn.Module, autocast: bool) -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            output = model(input)
        output.backward(input.detach())

    for mode in ("autocast", "main_grad"):
        contenders = {}
        for name, kind in {"stock": nn.Linear, "thin": _ThinLinear, "ours": fw.Linear}.items():
            model = nn.Sequential(*(kind(1024, 1024, False, "cuda") for _ in range(layers)))
            if mode == "main_grad":
                fw.attach_main_grads(model.bfloat16().parameters())
            contenders[name] = partial(passes, model)
        times = timing.wall_times(contenders, [mode == "autocast"], calls=2, wait=False)
        table.rows[mode] = {name: elapsed / layers for name, elapsed in times.items()}
    return table


def run() -> list[Table]:
    transformers = timing.peer("transformers")
    if transformers is None:
        return [Table("Llama training step", "ms", missing=["transformers"])]
    tables, memory = [], Table("Llama training step, peak memory", "GB")
    for mode in ("autocast", "main_grad"):
        trainer = Trainer(transformers, autocast=mode == "autocast")
        _check_gradients(trainer)
        tables.append(Table(f"Llama training step, {mode}", "ms", rivals=["stock", "thin"]))
        for tokens, count in BATCHES:
            label = f"{tokens} tokens x {count}"
            tables[-1].rows[label], memory.rows[f"{mode}, {label}"] = _measure(
                trainer, _random_batches(tokens, count)
            )
        gain = geometric_mean(row["stock"] / row[OPTIONS[mode]] for row in tables[-1].rows.values())
        tables[-1].notes.append(
            f"`{OPTIONS[mode]}` against `stock`: **{gain:.3f}x** (geometric mean)"
        )
        if trainer.autocast:
            curves = _loss_curves(trainer)
        del trainer
    return [*tables, _host_times(), memory, curves]
