"""The weight gradient beside communication, over very many tokens, and into 16 bits."""

from functools import partial

import torch

from . import timing
from .gemm import Contenders, Layer, Shape, addmm, floor, layers, measure, ours, reference
from .table import Table

LARGE = [
    Shape(6144, 4096, 4096),
    Shape(4096, 4096, 2048),
    Shape(14336, 4096, 2048),
    Shape(4096, 14336, 8192),
    Shape(8192, 2048, 4096),
]
OTHERS = [Shape(2304, 768, 8192), Shape(1024, 1024, 4096), Shape(4096, 4096, 32768)]
LONG = [Shape(4096, 4096, 32768), Shape(4096, 4096, 131072)]


def _held_tables() -> list[Table]:
    contenders: Contenders = {"addmm": addmm, "ours": ours}
    tables = []
    for held in (0, 8, 16, 24):
        tables.append(Table(f"{held} SMs held" if held else "No SMs held", "µs", rivals=["addmm"]))
        for shape in LARGE if held else LARGE + OTHERS:
            tables[-1].rows[str(shape)] = measure(shape, contenders, held)
    return tables


def _long_table() -> Table:
    table = Table("Long batches on the Hopper kernel", "µs", ours="sm90", rivals=["addmm"])
    for shape in LONG:
        contenders: Contenders = {"addmm": addmm, "sm90": partial(ours, backend="sm90")}
        table.rows[str(shape)] = measure(shape, contenders)
    return table


def _narrow_table() -> Table:
    table = Table("Accumulate into bf16", "µs", rivals=["eager", "addmm_"])
    contenders: Contenders = {
        "eager": lambda layer: layer.main_grad.add_(layer.grad_output.T @ layer.input),
        "addmm_": lambda layer: layer.main_grad.addmm_(layer.grad_output.T, layer.input),
        "ours": ours,
    }
    for shape in LARGE + OTHERS[:2]:
        sets: list[Layer] = [
            layer._replace(main_grad=layer.main_grad.to(torch.bfloat16)) for layer in layers(shape)
        ]
        first = sets[0]
        expected = 1 + reference(first)
        for name, run in contenders.items():
            first.main_grad.fill_(1)
            run(first)
            timing.check_close(name, first.main_grad, expected, 5e-3)
        table.rows[str(shape)] = timing.gpu_times(contenders, sets, floor(shape))
    return table


def run() -> list[Table]:
    return [*_held_tables(), _long_table(), _narrow_table()]
