"""A training step of a Hugging Face Llama with 8B-sized layers, less the optimizer's update.

Only its Linear layers are converted. Clearing the gradients, forward, backward and clipping are
timed. The contenders take turns, on copies of one model.
"""

import copy
import types
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fused_wgrad as fw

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
DEVICE = "cuda"
MODES = {"autocast": True, "main_grad": False}  # whether under autocast
CONTENDERS = ["stock", "thin", "ours"]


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


def _add_to_main_grad(parameter: Any) -> None:
    if parameter.grad is not None:
        parameter.main_grad.add_(parameter.grad)
        parameter.grad = None


def _attach_by_hand(parameters: list[Any]) -> Tensor:
    """What a trainer does without us: a flat fp32 buffer, and a hook that adds to it."""
    sizes = [parameter.numel() for parameter in parameters]
    flat = torch.zeros(sum(sizes), device=DEVICE)
    for parameter, part in zip(parameters, flat.split(sizes), strict=True):
        parameter.main_grad = part.view_as(parameter)
        parameter.register_post_accumulate_grad_hook(_add_to_main_grad)
    return flat


class Trainer:
    """`autocast` has fp32 weights. Otherwise they are bf16, with an fp32 main_grad."""

    def __init__(self, original: nn.Module, contender: str, autocast: bool) -> None:
        self.model = copy.deepcopy(original).to(torch.float32 if autocast else torch.bfloat16)
        self.is_ours, self.autocast = contender == "ours", autocast
        for layer in [layer for layer in self.model.modules() if type(layer) is nn.Linear]:
            if self.is_ours:
                fw.convert(layer)
            elif contender == "thin":
                layer.__class__ = _ThinLinear
        self.parameters: list[Any] = list(self.model.parameters())
        self.flat = None if autocast or self.is_ours else _attach_by_hand(self.parameters)
        if self.is_ours and not autocast:
            fw.attach_main_grads(self.parameters)

    def _backward(self, batch: Tensor) -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=self.autocast):
            loss = self.model(input_ids=batch, labels=batch).loss
        loss.backward()
        return loss.detach()

    def gradients(self) -> list[Tensor]:
        return [getattr(parameter, "main_grad", parameter.grad) for parameter in self.parameters]

    def step(self, batches: Tensor) -> Tensor:
        if self.flat is None:
            self.model.zero_grad()
        else:
            self.flat.zero_()
        losses = [self._backward(batch) for batch in batches[:-1]]
        if self.is_ours:
            with fw.track_norm(self.parameters, reread=False) as norm:
                losses.append(self._backward(batches[-1]))
            norm.clip_(MAX_NORM)
        else:
            losses.append(self._backward(batches[-1]))
            gradients = self.gradients()
            total = nn.utils.get_total_norm(gradients)
            torch._foreach_mul_(gradients, (MAX_NORM / (total + 1e-6)).clamp(max=1.0))
        return torch.stack(losses).mean()

    def peak_gigabytes(self, batches: Tensor) -> float:
        """Of a step after the first, without what the other contenders hold."""
        own = sum(tensor.nbytes for tensor in (*self.parameters, *self.gradients()))
        others = torch.cuda.memory_allocated() - own
        torch.cuda.reset_peak_memory_stats()
        self.step(batches)
        return (torch.cuda.max_memory_allocated() - others) / 1e9


def _trainers(transformers: types.ModuleType, autocast: bool) -> dict[str, Trainer]:
    with torch.device(DEVICE):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA))
    trainers = {name: Trainer(model, name, autocast) for name in CONTENDERS}
    batches, expected = _random_batches(SEQUENCE, 2), None
    for name, trainer in trainers.items():
        trainer.step(_random_batches(SEQUENCE, 1))  # leaves gradients, which the next must clear
        trainer.step(batches)
        sample = torch.cat([gradient.flatten()[::97] for gradient in trainer.gradients()])
        expected = sample if expected is None else expected
        timing.check_close(name, sample, expected, 2e-2)
    return trainers


def _random_batches(tokens: int, count: int) -> Tensor:
    return torch.randint(LLAMA["vocab_size"], (count, tokens // SEQUENCE, SEQUENCE), device=DEVICE)


def _loss_curves(trainers: dict[str, Trainer], steps: int = 16) -> Table:
    """Stock and ours learn one batch, from the same weights."""
    table = Table("Llama loss under autocast, with SGD", "loss")
    batches = _random_batches(SEQUENCE, 2)
    for name in ("stock", "ours"):
        optimizer = torch.optim.SGD(trainers[name].parameters, lr=0.1)
        for step in range(steps):
            loss = trainers[name].step(batches)
            optimizer.step()
            if step % 3 == 0:
                table.rows.setdefault(f"step {step}", {})[name] = float(loss)
    gap = max(abs(row["ours"] - row["stock"]) for row in table.rows.values())
    table.notes.append(f"The largest difference is {gap:.1e}")
    return table


def _host_times(layers: int = 50) -> Table:
    """Where the GPU waits for the host, as it may at 1024 tokens, this decides a step's time."""
    table = Table("Host time of a layer's forward and backward", "µs", rivals=["stock", "thin"])
    input = torch.randn(1, SEQUENCE, 1024, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    stack = nn.Sequential(*(nn.Linear(1024, 1024, False, DEVICE) for _ in range(layers)))

    def passes(model: nn.Module, autocast: bool) -> None:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            output = model(input)
        output.backward(input.detach())

    for mode, autocast in MODES.items():
        contenders = {
            name: partial(passes, Trainer(stack, name, autocast).model) for name in CONTENDERS
        }
        times = timing.wall_times(contenders, [autocast], calls=2, wait=False)
        table.rows[mode] = {name: elapsed / layers for name, elapsed in times.items()}
    return table


def run() -> list[Table]:
    transformers = timing.peer("transformers")
    if transformers is None:
        return [Table("Llama training step", "ms", missing=["transformers"])]
    tables, memory = [], Table("Llama training step, peak memory", "GB")
    for mode, autocast in MODES.items():
        trainers = _trainers(transformers, autocast)
        tables.append(Table(f"Llama training step, {mode}", "ms", rivals=["stock", "thin"]))
        for tokens, count in BATCHES:
            label, batches = f"{tokens} tokens x {count}", _random_batches(tokens, count)
            steps = {name: partial(trainer.step, batches) for name, trainer in trainers.items()}
            tables[-1].rows[label] = timing.step_times(steps, ROUNDS)
            # The peak is reached in the second micro-batch, when all gradients exist.
            memory.rows[f"{mode}, {label}"] = {
                name: trainer.peak_gigabytes(batches[:2]) for name, trainer in trainers.items()
            }
        if autocast:
            curves = _loss_curves(trainers)
        del trainers, steps
        timing.free_memory()
    return [*tables, _host_times(), memory, curves]
