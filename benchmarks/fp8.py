"""FP8 without the compiler: Llama 8B's layers, forward and backward, and the quantizing kernels.

Both of our contenders add to an fp32 gradient. torchao adds to a bf16 one.
"""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import fused_wgrad as fw
from fused_wgrad._kernels import _fp8

from . import timing
from .table import Table

# In and out features.
LAYERS = {"qkv": (4096, 6144), "o": (4096, 4096), "gate, up": (4096, 28672), "down": (14336, 4096)}
TOKENS = (4096, 8192)
SMALL_LAYERS = {"least": (1536, 1536), "narrow": (1024, 4096), "middle": (2048, 4096)}
SMALL_TOKENS = (1024, 4096, 16384)
MATRICES = [(4096, 4096), (8192, 4096), (14336, 4096), (8192, 14336)]
ROUNDS, CALLS = 5, 6

Measure = Callable[[Callable[[], object]], float]


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def _contenders(features: tuple[int, int], with_torchao: bool) -> dict[str, nn.Module]:
    stock = nn.Linear(*features, bias=False, device="cuda", dtype=torch.bfloat16)
    layers: dict[str, nn.Module] = {
        name: fw.convert(copy.deepcopy(stock), grad_dtype=torch.float32, fp8=name == "ours, fp8")
        for name in ("ours, bf16", "ours, fp8")
    }
    if with_torchao:
        from torchao.float8 import convert_to_float8_training

        layers["torchao"] = convert_to_float8_training(stock)
    return layers


def wall_microseconds(run: Callable[[], object]) -> float:
    """Of eager calls in a row, so it is the host's time where that is the longer."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    run()
    start.record()
    for _ in range(CALLS):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / CALLS


def gpu_microseconds(run: Callable[[], object]) -> float:
    return sum(timing.kernel_ms(run, CALLS)) * 1e3 / CALLS


def _race(
    layers: dict[str, nn.Module], tokens: int, features: tuple[int, int], measure: Measure
) -> dict[str, float]:
    input, grad_output = _random(tokens, features[0]).requires_grad_(), _random(tokens, features[1])

    def run(layer: nn.Module) -> None:
        input.grad = None
        layer(input).backward(grad_output)

    gradients = {}
    for name, layer in layers.items():
        layer.zero_grad()
        run(layer)
        gradients[name] = layer.get_parameter("weight").grad
    for name, gradient in gradients.items():
        assert gradient is not None and gradients["ours, bf16"] is not None
        timing.check_close(name, gradient, gradients["ours, bf16"], 0.07)
    measures = {name: partial(measure, partial(run, layer)) for name, layer in layers.items()}
    return timing.in_turns(measures, ROUNDS)


def layers_table(
    title: str,
    shapes: dict[str, tuple[int, int]],
    counts: tuple[int, ...],
    with_torchao: bool,
    measure: Measure,
) -> Table:
    table = Table(title, "µs", ours="ours, fp8", rivals=["ours, bf16", "torchao"], by_row=True)
    for name, features in shapes.items():
        layers = _contenders(features, with_torchao)
        for tokens in counts:
            label = "{}, {} to {}, {} tokens".format(name, *features, tokens)
            table.rows[label] = _race(layers, tokens, features, measure)
    return table


def quantizing_table() -> Table:
    table = Table("Quantizing to both FP8 layouts", "µs", rivals=["floor"], by_row=True)
    for shape in MATRICES:
        size = shape[0] * shape[1]
        sets = timing.rotation(partial(_random, *shape), 2 * size)
        for known, moved in ((None, 6 * size), (sets[0].abs().max(), 4 * size)):
            quantize = partial(_fp8.quantize, largest=known, copy=True, transposed=True)
            floor = timing.floor(0, moved)
            label = "{} x {}".format(*shape) + ("" if known is None else ", maximum known")
            table.rows[label] = timing.gpu_times({"ours": quantize}, sets, floor) | {"floor": floor}
    table.notes.append("`floor` is the time to copy as many bytes: 6 an element, or 4")
    return table


def run() -> list[Table]:
    if _fp8.find_dtype(torch.device("cuda")) is None:
        return []
    with_torchao = timing.peer("torchao") is not None
    title = "Uncompiled FP8 layers of Llama 8B: wall time"
    large = layers_table(title, LAYERS, TOKENS, with_torchao, wall_microseconds)
    large.missing = [] if with_torchao else ["torchao"]
    small = [
        layers_table(f"The smallest FP8 layers: {name}", SMALL_LAYERS, SMALL_TOKENS, False, measure)
        for name, measure in (("wall time", wall_microseconds), ("GPU time", gpu_microseconds))
    ]
    return [large, *small, quantizing_table()]
