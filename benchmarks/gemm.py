"""The weight gradient of one layer: bf16 into fp32."""

import math
import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_wgrad as fw

from . import timing
from .table import Table


class Shape(NamedTuple):
    out_features: int
    in_features: int
    tokens: int

    def __str__(self) -> str:
        return " x ".join(map(str, self))


ALIGNED = [
    ("Llama 8B qkv", Shape(6144, 4096, 4096)),
    ("Llama 8B o", Shape(4096, 4096, 4096)),
    ("Llama 8B up", Shape(28672, 4096, 4096)),
    *(("Llama 8B down", Shape(4096, 14336, tokens)) for tokens in (1024, 2048, 4096, 8192)),
    ("Llama 70B qkv, 8-way", Shape(1280, 8192, 8192)),
    ("Llama 70B up, 8-way", Shape(7168, 8192, 8192)),
    ("BERT-large o", Shape(1024, 1024, 28672)),
    ("BERT-large up", Shape(4096, 1024, 28672)),
    ("GPT-2 up", Shape(3072, 768, 8192)),
    ("Expert", Shape(4096, 7168, 256)),
    ("Expert", Shape(1536, 2048, 512)),
]
ODD = [
    ("GPT-2 head", Shape(50257, 768, 8192)),
    ("BERT head", Shape(30522, 1024, 4096)),
    ("Odd input", Shape(4096, 4099, 4096)),
]


class Layer(NamedTuple):
    input: Tensor
    grad_output: Tensor
    main_grad: Tensor
    bias_grad: Tensor
    sq_norm: Tensor
    flag: Tensor


Contenders = dict[str, Callable[[Layer], object]]


def layers(shape: Shape) -> list[Layer]:
    out_features, in_features, tokens = shape
    randn = partial(torch.randn, device="cuda")

    def make() -> Layer:
        return Layer(
            randn(tokens, in_features, dtype=torch.bfloat16),
            randn(tokens, out_features, dtype=torch.bfloat16),
            randn(out_features, in_features),
            randn(out_features),
            randn(1),
            torch.zeros(1, dtype=torch.int32, device="cuda"),
        )

    return timing.rotation(make, _bytes(shape, passes=1))


def _bytes(shape: Shape, passes: int) -> int:
    out_features, in_features, tokens = shape
    return 2 * tokens * (in_features + out_features) + 4 * passes * out_features * in_features


def floor(shape: Shape, overwrite: bool = False) -> float:
    return timing.floor(2 * math.prod(shape), _bytes(shape, passes=1 if overwrite else 2))


def ours(
    layer: Layer,
    backend: str = "auto",
    norm: bool = False,
    bias: bool = False,
    overwrite: bool = False,
) -> None:
    fw.wgrad_accumulate(
        *layer[:3],
        overwrite=overwrite,
        bias_grad=layer.bias_grad if bias else None,
        sq_norm=layer.sq_norm if norm else None,
        backend=backend,
    )


def addmm(layer: Layer) -> Tensor:
    input, grad_output, main_grad = layer[:3]
    return torch.addmm(main_grad, grad_output.T, input, out_dtype=torch.float32, out=main_grad)


def _mm(layer: Layer) -> None:
    torch.mm(layer.grad_output.T, layer.input, out_dtype=torch.float32, out=layer.main_grad)


def _padded(layer: Layer) -> None:
    rows, columns = layer.main_grad.shape
    input, grad_output = (
        F.pad(t, (0, -t.shape[1] % 8)) if t.shape[1] % 8 else t for t in layer[:2]
    )
    product = torch.mm(grad_output.T, input, out_dtype=torch.float32)
    layer.main_grad.add_(product[:rows, :columns])


def _accumulators() -> Contenders:
    contenders: Contenders = {
        "eager": lambda layer: layer.main_grad.add_(layer.grad_output.T @ layer.input),
        "addmm": addmm,
    }
    if apex := timing.peer("fused_weight_gradient_mlp_cuda"):
        contenders["apex"] = lambda layer: apex.wgrad_gemm_accum_fp32(*layer[:3])
    return contenders | {"ours, blaslt": partial(ours, backend="blaslt"), "ours": ours}


def reference(layer: Layer) -> Tensor:
    product = torch.zeros_like(layer.main_grad, dtype=torch.float32)
    for input, grad_output in zip(*(operand.split(4096) for operand in layer[:2]), strict=True):
        product += torch.mm(grad_output.T, input, out_dtype=torch.float32)
    return product


def measure(shape: Shape, contenders: Contenders, held: int = 0) -> dict[str, float]:
    sets = layers(shape)
    first = sets[0]
    product = reference(first)
    for name, run in contenders.items():
        expected = first.main_grad.normal_() * ("overwrite" not in name) + product
        run(first)
        # Stock sums all tokens in the tensor cores, whose error grows with their number.
        tolerance = 1e-4 * (max(shape.tokens / 32768, 1) if name == "addmm" else 1)
        timing.check_close(name, first.main_grad, expected, 5e-3 if name == "eager" else tolerance)
        if name.startswith("ours") and "norm" in name:
            timing.check_close(name, first.sq_norm, first.main_grad.square().sum(), 1e-5)
    return timing.gpu_times(contenders, sets, floor(shape), held)


def _aligned_tables() -> list[Table]:
    plain = _accumulators()
    if deep_gemm := timing.peer("deep_gemm"):
        plain["DeepGEMM"] = lambda layer: deep_gemm.bf16_gemm_tn(
            layer.grad_output, layer.input, layer.main_grad, c=layer.main_grad
        )
    with_norm: Contenders = {"addmm + norm": lambda layer: (addmm(layer), layer.main_grad.norm())}
    if "apex" in plain and (amp_c := timing.peer("amp_C")):
        with_norm["apex + norm"] = lambda layer: (
            plain["apex"](layer),
            amp_c.multi_tensor_l2norm(65536, layer.flag, [[layer.main_grad]], False),
        )
    with_norm["ours + norm"] = partial(ours, norm=True)
    with_bias: Contenders = {
        "addmm + bias": lambda layer: (
            addmm(layer),
            layer.bias_grad.add_(layer.grad_output.sum(0)),
        ),
        "ours + bias": partial(ours, bias=True),
    }
    overwriting: Contenders = {
        "mm, overwrite": _mm,
        "ours, overwrite": partial(ours, overwrite=True),
    }

    missing = [name for name in ("apex", "DeepGEMM") if name not in plain]
    tables = [
        (
            plain,
            Table(
                "Accumulate",
                "µs",
                rivals=["eager", "addmm | apex", "addmm | apex | DeepGEMM"],
                missing=missing,
            ),
        ),
        (
            with_norm,
            Table(
                "Accumulate and take the norm",
                "µs",
                ours="ours + norm",
                rivals=["addmm + norm", "apex + norm"],
            ),
        ),
        (
            with_bias,
            Table(
                "Accumulate with the bias gradient",
                "µs",
                ours="ours + bias",
                rivals=["addmm + bias"],
            ),
        ),
        (overwriting, Table("Overwrite", "µs", ours="ours, overwrite", rivals=["mm, overwrite"])),
    ]
    for label, shape in ALIGNED:
        times = measure(shape, plain | with_norm | with_bias | overwriting)
        for names, table in tables:
            least = floor(shape, overwrite=names is overwriting)
            table.rows[f"{label}: {shape}"] = {"floor": least} | {
                name: times[name] for name in names
            }
    return [table for _, table in tables]


def _odd_table() -> Table:
    table = Table("Odd sizes", "µs", rivals=["addmm | apex", "padded"])
    for label, shape in ODD:
        times = measure(shape, {"padded": _padded} | _accumulators())
        table.rows[f"{label}: {shape}"] = {"floor": floor(shape)} | times
    return table


def _host_table() -> Table:
    table = Table("Host time of an eager call", "µs", rivals=["addmm"])
    contenders: Contenders = {
        "addmm": addmm,
        "ours, blaslt": partial(ours, backend="blaslt"),
        "ours": ours,
    }
    for shape in (Shape(256, 256, 256), Shape(4096, 4096, 256)):
        table.rows[str(shape)] = timing.wall_times(
            contenders, layers(shape)[:1], calls=200, wait=False
        )
    return table


def run() -> list[Table]:
    return [*_aligned_tables(), _odd_table(), _host_table()]


def random_shapes(seed: int, count: int) -> list[Shape]:
    """Features from 256 to 16384 and tokens from 128 to 32768, evenly on a log scale."""
    draw = random.Random(seed)

    def size(low: int, high: int, multiple: int) -> int:
        return round(low * (high / low) ** draw.random() / multiple) * multiple

    return [
        Shape(size(256, 16384, 64), size(256, 16384, 64), size(128, 32768, 8)) for _ in range(count)
    ]


def run_dispatch() -> list[Table]:
    """How well `auto` chooses, on shapes that its rule was not fitted to."""
    table = Table(
        "Choice of back end on random layers", "µs", ours="auto", rivals=["blaslt | sm90"]
    )
    contenders: Contenders = {
        name: partial(ours, backend=name) for name in ("blaslt", "sm90", "auto")
    }
    for shape in random_shapes(seed=1414, count=40):
        table.rows[str(shape)] = {"floor": floor(shape)} | measure(shape, contenders)
    close = sum(ratio >= 1 / 1.03 for ratio in table.speedups("blaslt | sm90"))
    table.notes.append(
        f"`auto` is within 3% of the better back end on {close} of {len(table.rows)} shapes"
    )
    return [table]
