"""Norms and clipping of lists of gradients."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

import fused_wgrad as fw

from . import timing
from .table import Table

_H = 1024
_BERT_LAYER = [*[_H * _H, _H] * 4, 4 * _H * _H, 4 * _H, 4 * _H * _H, _H, *[_H] * 4]
BERT = [30522 * _H, *_BERT_LAYER * 24]
LISTS = {
    "BERT-large": BERT,
    "Llama 8B, 4 layers": [6144 * 4096, 4096 * 4096, 28672 * 4096, 14336 * 4096, 4096, 4096] * 4,
    "LoRA": [65536] * 448,
    "Tiny": [1024] * 2000,
}
NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
APEX_CHUNK = 65536

Contenders = dict[str, Callable[[list[Tensor]], Tensor]]


def workloads() -> Iterator[tuple[str, list[list[Tensor]], float]]:
    """A label, lists to rotate through, and the floor for reading one."""
    for name, sizes in LISTS.items():
        for dtype in (torch.float32, torch.bfloat16):
            size = sum(sizes) * dtype.itemsize
            sets = timing.rotation(partial(_random_list, sizes, dtype), size)
            yield f"{name}, {NAMES[dtype]}", sets, timing.floor(0, size)


def _random_list(sizes: list[int], dtype: torch.dtype) -> list[Tensor]:
    return list(torch.randn(sum(sizes), dtype=dtype, device="cuda").split(sizes))


def _exact_norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float32)).double()


def _apex_norm() -> Callable[[list[Tensor], bool], tuple[Tensor, Tensor]] | None:
    amp_c = timing.peer("amp_C")
    flag = torch.zeros(1, dtype=torch.int32, device="cuda")
    if amp_c is None:
        return None
    return lambda tensors, per_tensor: amp_c.multi_tensor_l2norm(
        APEX_CHUNK, flag, [tensors], per_tensor
    )


def _clip_times(sets: list[list[Tensor]]) -> dict[str, dict[str, float]]:
    models = [[torch.nn.Parameter(gradient) for gradient in gradients] for gradients in sets[:4]]
    for parameters, gradients in zip(models, sets, strict=False):
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
    limit = float(fw.l2_norm(sets[0]).total)

    def shrinking() -> float:
        nonlocal limit
        limit *= 0.985  # so that every call has to clip
        return limit

    def contenders(max_norm: Callable[[], float]) -> timing.Contenders[list[torch.nn.Parameter]]:
        return {
            "torch": lambda model: torch.nn.utils.clip_grad_norm_(model, max_norm()),
            "ours": lambda model: fw.clip_grad_norm_(model, max_norm()),
        }

    for name, clip in contenders(shrinking).items():
        clip(models[0])
        timing.check_close(name, _exact_norms(sets[0]).norm(), torch.tensor(limit), 1e-2)
    return {
        "clips": timing.wall_times(contenders(shrinking), models, calls=4),
        "does not": timing.wall_times(contenders(lambda: 1e9), models, calls=4),
    }


def run() -> list[Table]:
    totals: Contenders = {
        "foreach": lambda tensors: torch.stack(torch._foreach_norm(tensors)).norm()
    }
    if apex := _apex_norm():
        totals["apex"] = lambda tensors: apex(tensors, False)[0]
    totals["ours"] = lambda tensors: fw.l2_norm(tensors).total
    both = totals | {"ours, per tensor": lambda tensors: fw.l2_norm(tensors, per_tensor=True).total}

    gpu = Table(
        "L2 norm, GPU time", "µs", rivals=["foreach", "apex"], missing=[] if apex else ["apex"]
    )
    wall = Table("L2 norm, wall time", "µs", rivals=["foreach", "apex"])
    clipping = {
        case: Table(f"clip_grad_norm_ when it {case}, wall time", "µs", rivals=["torch"])
        for case in ("clips", "does not")
    }
    for label, sets, floor in workloads():
        for name, norm in both.items():
            tolerance = 1e-2 if name == "foreach" else 1e-5
            timing.check_close(name, norm(sets[0]), _exact_norms(sets[0]).norm(), tolerance)
        gpu.rows[label] = {"floor": floor} | timing.gpu_times(both, sets, floor)
        wall.rows[label] = timing.wall_times(totals, sets)
        for case, times in _clip_times(sets).items():
            clipping[case].rows[label] = {"floor": floor * (3 if case == "clips" else 1)} | times
    return [gpu, wall, *clipping.values(), _segment_table()]


def _segment_times(sizes: list[int], dtype: torch.dtype) -> dict[str, float]:
    size = sum(sizes) * dtype.itemsize
    flats = timing.rotation(lambda: torch.randn(sum(sizes), dtype=dtype, device="cuda"), size)
    sets = [(flat, list(flat.split(sizes))) for flat in flats]
    on_host = torch.tensor([0, *accumulate(sizes)])
    on_device = on_host.cuda()
    contenders: dict[str, Callable] = {}
    if apex := _apex_norm():
        contenders["apex"] = lambda both: apex(both[1], True)[1]
    contenders["ours, host offsets"] = lambda both: fw.segment_l2_norm(both[0], on_host).per_tensor
    contenders["ours"] = lambda both: fw.segment_l2_norm(both[0], on_device).per_tensor
    expected = _exact_norms(sets[0][1])
    for name, norms in contenders.items():
        timing.check_close(name, norms(sets[0]), expected, 1e-5)
    floor = timing.floor(0, size)
    return {"floor": floor} | timing.gpu_times(contenders, sets, floor + len(sizes) / 50)


def _segment_table() -> Table:
    table = Table("Per-segment norms of one flat buffer, GPU time", "µs", rivals=["apex"])
    for name, sizes in {
        "BERT-large": BERT,
        "BERT-large x 10": BERT * 10,
        "100,000 x 1000": [1000] * 100_000,
    }.items():
        for dtype in (torch.float32, torch.float16):
            table.rows[f"{name}, {NAMES[dtype]}"] = _segment_times(sizes, dtype)
    return table
