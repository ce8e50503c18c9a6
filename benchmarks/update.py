"""The update: clipping, AdamW and clearing the gradients."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import fused_wgrad as fw

from . import timing
from .table import Table

LLAMA_8B_LAYER = [6144 * 4096, 4096 * 4096, 28672 * 4096, 14336 * 4096, 4096, 4096]
SMALL_LLAMA = [*[256 * 256] * 4, *[512 * 256] * 3, 256, 256] * 12
BYTES_MOVED = 32  # the norm reads 4; the pass reads 16 and writes 12
BYTES_MOVED_IN_8_BITS = 18.5
IN_8_BITS = "AdamW, state_bits=8"
LR = 1e-3

# Gives its parameters gradients, updates, and returns the first one's fp32 value.
Contender = tuple[Callable[[], object], Callable[[], object], Callable[[], Tensor]]


def _parameters(gradients: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [nn.Parameter(torch.zeros_like(gradient, dtype=dtype)) for gradient in gradients]


def _fused_adamw(parameters: list[Tensor]) -> torch.optim.AdamW:
    return torch.optim.AdamW(parameters, LR, fused=True)


def _stock(gradients: list[Tensor], max_norm: float) -> Contender:
    optimizer = _fused_adamw(parameters := _parameters(gradients, torch.float32))

    def update() -> None:
        nn.utils.clip_grad_norm_(parameters, max_norm)
        optimizer.step()
        optimizer.zero_grad()

    return partial(torch.autograd.backward, parameters, gradients), update, parameters[0].detach


def _separate_passes(gradients: list[Tensor], max_norm: float) -> Contender:
    """Norm, scale, Adam, copy and zero, with no look at whether a weight was edited."""
    optimizer = _fused_adamw(masters := _parameters(gradients, torch.float32))
    weights = _parameters(gradients, torch.bfloat16)

    @torch.no_grad()
    def update() -> None:
        fw.clip_grad_norm_(masters, max_norm)
        optimizer.step()
        torch._foreach_copy_(weights, masters)
        optimizer.zero_grad(set_to_none=False)

    return partial(torch.autograd.backward, masters, gradients), update, masters[0].detach


def _ours(build: Callable, gradients: list[Tensor], max_norm: float) -> Contender:
    optimizer = build(parameters := _parameters(gradients, torch.bfloat16), max_norm)
    return (
        partial(torch.autograd.backward, parameters, gradients),
        lambda: (optimizer.step(), optimizer.zero_grad()),
        lambda: optimizer.master(parameters[0]),
    )


CONTENDERS: dict[str, Callable[[list[Tensor], float], Contender]] = {
    "stock, fp32 weights": _stock,
    "separate passes": _separate_passes,
    "MasterWeights": partial(
        _ours, lambda given, limit: fw.MasterWeights(_fused_adamw(given), max_norm=limit)
    ),
    "AdamW": partial(_ours, lambda given, limit: fw.AdamW(given, LR, max_norm=limit)),
    IN_8_BITS: partial(
        _ours, lambda given, limit: fw.AdamW(given, LR, max_norm=limit, state_bits=8)
    ),
}


def _milliseconds(contender: Contender, device: str, on_host: bool) -> float:
    fill, update, _ = contender
    fill()
    if on_host:
        torch.get_device_module(device).synchronize()
        began = time.perf_counter()
        update()
        return (time.perf_counter() - began) * 1e3
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()  # the GPU is still filling, so it does not wait for the host
    update()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def times(
    sizes: list[int], max_norm: float, device: str, on_host: bool, rounds: int, idle: float = 0
) -> dict[str, float]:
    gradients = [torch.randn(size, dtype=torch.bfloat16, device=device) for size in sizes]
    for gradient in gradients:  # as for unused experts and embedding rows
        gradient[: int(idle * len(gradient))] = 0
    contenders = {name: make(gradients, max_norm) for name, make in CONTENDERS.items()}
    found = timing.in_turns(
        {name: partial(_milliseconds, each, device, on_host) for name, each in contenders.items()},
        rounds,
    )
    expected = contenders["stock, fp32 weights"][2]()
    for name, (*_, result) in contenders.items():
        timing.check_close(name, result(), expected, 1e-2 if name == IN_8_BITS else 1e-5)
    return found


def run() -> list[Table]:
    rivals = ["stock, fp32 weights", "separate passes"]
    # All the contenders together hold 19 GB for each layer.
    sizes = LLAMA_8B_LAYER * max(1, min(4, torch.cuda.mem_get_info()[1] // 21_000_000_000))
    floor = timing.floor(0, BYTES_MOVED * sum(sizes)) / 1e3
    gpu = Table(
        f"The update of {sum(sizes) / 1e6:.0f} M parameters in {len(sizes)} tensors, GPU time",
        "ms",
        ours="AdamW",
        rivals=rivals,
    )
    cases = {"It clips": (1.0, 0), "It need not clip": (1e9, 0), "Half are zeros": (1.0, 0.5)}
    for label, (max_norm, idle) in cases.items():
        gpu.rows[label] = {"floor": floor} | times(sizes, max_norm, "cuda", False, 9, idle)
    clips = gpu.rows["It clips"]
    gpu.notes = [
        f"`AdamW` takes {clips['AdamW'] / floor:.3f}x the floor, which is "
        f"{BYTES_MOVED} bytes a parameter at the copy rate",
        f"`{IN_8_BITS}` is **{clips['AdamW'] / clips[IN_8_BITS]:.3f}x** as fast, and takes "
        f"{clips[IN_8_BITS] / floor * BYTES_MOVED / BYTES_MOVED_IN_8_BITS:.3f}x its own floor of "
        f"{BYTES_MOVED_IN_8_BITS} bytes",
        "All but stock have bf16 weights. `MasterWeights` holds `torch.optim.AdamW(fused=True)`",
    ]
    host = Table("The update of a small model, host time", "ms", ours="AdamW", rivals=rivals)
    host.rows[f"{len(SMALL_LLAMA)} tensors"] = times(SMALL_LLAMA, 1.0, "cuda", True, rounds=51)
    return [gpu, host]
