"""The weight gradients of a mixture of experts: bf16 into fp32."""

import os
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from unittest import mock

import torch

import fused_wgrad as fw

from . import timing, training
from .table import Table

# experts, out_features, in_features, tokens
WORKLOADS = [
    (8, 14336, 4096, 8192),
    (32, 4096, 7168, 8192),
    (128, 1536, 2048, 32768),
    (64, 1024, 2048, 32768),
]
PORTABLE_WORKLOADS = [
    (64, 2048, 2048, 16384),
    (128, 1536, 2048, 16384),
    (128, 1536, 2048, 65536),
    (8, 14336, 4096, 8192),
]
_LABEL = "{} x {} x {}, {} tokens"


def _counts(routing: str, experts: int, tokens: int) -> list[int]:
    """Tokens for each expert, in the multiples that the peers need."""
    generator = torch.Generator().manual_seed(0)
    shares = 0.2 + torch.rand(experts, generator=generator)
    if routing == "skewed":
        shares[1::2] = 0
        shares[2] = 3 * shares.sum()
    multiple = 128 if routing == "multiples of 128" else 16
    drawn = torch.multinomial(shares, tokens // multiple, replacement=True, generator=generator)
    return (torch.bincount(drawn, minlength=experts) * multiple).tolist()


def _measure(
    routing: str, experts: int, out_features: int, in_features: int, tokens: int
) -> dict[str, float]:
    input = torch.randn(tokens, in_features, dtype=torch.bfloat16, device="cuda")
    grad_output = torch.randn(tokens, out_features, dtype=torch.bfloat16, device="cuda")
    main_grad = torch.empty(experts, out_features, in_features, device="cuda")
    sq_norm = torch.empty(experts, device="cuda")
    counts = _counts(routing, experts, tokens)
    device_counts = torch.tensor(counts, dtype=torch.int32, device="cuda")
    offs = device_counts.cumsum(0, dtype=torch.int32)
    ranges = list(pairwise([0, *offs.tolist()]))

    def loop(target: torch.Tensor) -> None:
        for gradient, (start, end) in zip(target, ranges, strict=True):
            if end > start:
                left, right = grad_output[start:end].T, input[start:end]
                torch.addmm(gradient, left, right, out_dtype=torch.float32, out=gradient)

    contenders: dict[str, Callable[[torch.Tensor], object]] = {
        "loop": loop,
        "grouped": lambda target: target.add_(torch._grouped_mm(grad_output.T, input, offs)),
    }
    if routing == "multiples of 128" and (deep_gemm := timing.peer("deep_gemm")):
        contenders["DeepGEMM"] = lambda target: deep_gemm.k_grouped_bf16_gemm_tn_contiguous(
            grad_output, input, target, counts, device_counts, c=target
        )
    contenders["ours"] = lambda target: fw.grouped_wgrad_accumulate(
        input, grad_output, target, offs
    )
    contenders["ours + norm"] = lambda target: fw.grouped_wgrad_accumulate(
        input, grad_output, target, offs, sq_norm=sq_norm
    )

    expected = torch.ones_like(main_grad)
    loop(expected)
    for name, run in contenders.items():
        run(main_grad.fill_(1))
        timing.check_close(name, main_grad, expected, 5e-3 if name == "grouped" else 1e-4)
    timing.check_close("sq_norm", sq_norm, main_grad.square().sum((1, 2)), 1e-5)
    used = sum(count > 0 for count in counts)
    moved = input.nbytes + grad_output.nbytes + 2 * used * main_grad[0].nbytes
    floor = timing.floor(2 * tokens * out_features * in_features, moved)
    return {"floor": floor} | timing.gpu_times(contenders, [main_grad], floor)


def _measure_portable(
    experts: int, out_features: int, in_features: int, tokens: int
) -> dict[str, float]:
    """Eagerly, since the loop reads the offsets on the host."""
    input = torch.randn(tokens, in_features, dtype=torch.bfloat16, device="cuda")
    grad_output = torch.randn(tokens, out_features, dtype=torch.bfloat16, device="cuda")
    main_grad = torch.empty(experts, out_features, in_features, device="cuda")
    offs = torch.tensor(_counts("uneven", experts, tokens), device="cuda").cumsum(0).int()
    ours = partial(fw.grouped_wgrad_accumulate, input, grad_output, offs=offs)
    contenders: dict[str, Callable[[torch.Tensor], object]] = {
        "blaslt": partial(ours, backend="blaslt"),
        "grouped": lambda target: target.add_(torch._grouped_mm(grad_output.T, input, offs)),
        "auto": ours,
        "portable": partial(ours, backend="portable"),
    }
    expected = torch.ones_like(main_grad)
    ours(expected, backend="reference")
    for name, run in contenders.items():
        run(main_grad.fill_(1))
        timing.check_close(name, main_grad, expected, 5e-3 if name == "grouped" else 1e-4)
    return timing.wall_times(contenders, [main_grad], calls=4)


def portable_gradients() -> Table:
    rows = {_LABEL.format(*each): _measure_portable(*each) for each in PORTABLE_WORKLOADS}
    title = "Experts on the portable back end"
    return Table(title, "µs", rows, ours="portable", rivals=["blaslt | grouped"], by_row=True)


def portable_step() -> Table:
    """One model takes its steps on both back ends, in turns."""
    name = "Qwen3-MoE, 3 layers"
    model = fw.convert(training.new_model(training.MODELS[name]))
    training.compile_blocks(model)
    step = training.step_of(model, training.our_adamw(model))
    batches = training.random_batches(model, 2048, 8)

    def step_on(backend: str) -> None:
        with mock.patch.dict(os.environ, FUSED_WGRAD_BACKEND=backend):
            step(batches)

    steps = {backend: partial(step_on, backend) for backend in ("auto", "portable")}
    wall = timing.step_times(steps, rounds=15)
    gpu = {backend: min(timing.kernel_ms(run, 2)) for backend, run in steps.items()}
    title, rows = f"{name}, 2048 x 8, compiled, by back end", {"GPU time": gpu, "wall time": wall}
    return Table(title, "ms", rows, ours="portable", rivals=["auto"], by_row=True)


def run_portable() -> list[Table]:
    return [portable_gradients(), portable_step()]


def run() -> list[Table]:
    titles = {
        "uneven": "Experts, uneven routing",
        "multiples of 128": "Experts, tokens in multiples of 128",
        "skewed": "Experts, half of them empty and one with 3/4 of the tokens",
    }
    tables = []
    for routing, title in titles.items():
        tables.append(Table(title, "µs", rivals=["loop | grouped", "DeepGEMM"]))
        for workload in WORKLOADS:
            tables[-1].rows[_LABEL.format(*workload)] = _measure(routing, *workload)
    return tables
