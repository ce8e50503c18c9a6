"""Times the tensor-parallel overlap algorithms, prints a table and writes overlap.json.

    torchrun --nproc-per-node 8 benchmarks/overlap.py --output results

Several ranks time an MLP's forward and backward pass, with and without overlap. One process times
what chunking costs: each algorithm against one whole GEMM, with local copies for its transfers.
Without a GPU the sizes shrink, and the run shows only that the script works.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import fused_wgrad as fw
from fused_wgrad._kernels._chunked import copy_beside_gemm
from fused_wgrad.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    _algorithms,
    _single_gemm,
)
from fused_wgrad.tensor_parallel._symmetric import SymmetricTransport

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
SHRINK = 1 if ON_GPU else 128
TOKENS = 8192 // SHRINK
WIDTHS = [(4096 // SHRINK, 16384 // SHRINK), (8192 // SHRINK, 28672 // SHRINK)]  # hidden, inner
ROUNDS, CALLS = 7, 3
HEAD_START_CYCLES = 10_000_000  # about 5 ms, in which the host queues all of a turn's calls

Contenders = dict[str, Callable[[], object]]
Row = dict[str, Any]


@dataclass
class LocalCopies:
    """Stands for `size` ranks. It writes what a transfer would deliver, from this GPU's memory."""

    size: int
    rank: int = 0
    sms_needed: int = SymmetricTransport.sms_needed

    def all_gather(self, whole: Tensor, shard: Tensor) -> None:
        whole.unflatten(0, (self.size, -1)).copy_(shard)

    def gather_in_turn(self, blocks: Sequence[Tensor], shard: Tensor) -> Iterator[int]:
        for peer in range(self.size - 1, 0, -1):
            copy_beside_gemm(blocks[peer], shard)
            yield peer

    def reduce_scatter(self, shard: Tensor, whole: Tensor) -> None:
        shard.copy_(whole[: len(shard)])

    def all_reduce(self, tensor: Tensor) -> None:
        """Its result would take the place of its input."""

    def shift(self, received: Tensor, sent: Tensor) -> None:
        received.copy_(sent)

    def exchange(self, received: Tensor, sent: Tensor, distance: int) -> None:
        copy_beside_gemm(received, sent)


def one_turn(run: Callable[[], object], head_start: bool) -> float:
    """Microseconds for each call. With a head start, the host's time to issue them is left out."""
    if dist.is_initialized():
        dist.barrier()
    if not ON_GPU:
        began = time.perf_counter()
        run()
        return (time.perf_counter() - began) * 1e6
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    if head_start:
        torch.cuda._sleep(HEAD_START_CYCLES)
    start.record()
    for _ in range(CALLS):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / CALLS


def medians(contenders: Contenders, head_start: bool = False) -> dict[str, float]:
    """Contenders take turns, so that they see the same clocks. The first round only warms up."""
    rounds = [
        {name: one_turn(run, head_start) for name, run in contenders.items()}
        for _ in range(ROUNDS + 1)
    ]
    return {name: statistics.median(times[name] for times in rounds[1:]) for name in contenders}


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


def chunking_costs(hidden: int, inner: int) -> Iterator[Row]:
    for ranks in (2, 4, 8):
        copies, local = LocalCopies(ranks), inner // ranks
        tokens, up = randn(TOKENS, hidden), randn(local, hidden).t()
        features, down = randn(TOKENS, local), randn(hidden, local).t()
        shard = tokens[: TOKENS // ranks]
        contenders: Contenders = {
            "column GEMM": partial(_algorithms.matmul, tokens, up),
            "ring gather": partial(_algorithms.ring_gather_matmul, shard, up, None, copies),
            "single gather": partial(_single_gemm.gather_matmul, shard, up, None, copies),
            "row GEMM": partial(_algorithms.matmul, features, down),
            "ring scatter": partial(_algorithms.ring_matmul_scatter, features, down, copies),
            "single scatter": partial(_single_gemm.matmul_scatter, features, down, copies),
        }
        for kind in ("gather", "scatter"):
            ring, single = (contenders[f"{form} {kind}"]() for form in ("ring", "single"))
            torch.testing.assert_close(single, ring, rtol=0, atol=2**-5 * local**0.5 * ranks)
        for chunks in (2, 4):
            contenders[f"pipeline of {chunks}"] = partial(
                _algorithms.pipelined_matmul_reduce, features, down, copies, True, chunks
            )
        for clock, head_start in (("GPU", True), ("eager", False)):
            yield {"ranks": ranks, "time": clock, **medians(contenders, head_start)}


def mlp_step(hidden: int, inner: int, chunks: int | None, **options: Any) -> Callable[[], Tensor]:
    """One forward and backward pass, which returns the input's gradient."""
    options |= {"group": dist.group.WORLD, "device": DEVICE, "dtype": DTYPE}
    torch.manual_seed(0)
    model = nn.Sequential(
        ColumnParallelLinear(hidden, inner, sequence_parallel=True, **options),
        nn.GELU(),
        RowParallelLinear(inner, hidden, sequence_parallel=True, chunks=chunks, **options),
    )
    fw.attach_main_grads(model.parameters())
    torch.manual_seed(1 + dist.get_rank())
    tokens, grad_output = randn(2, TOKENS // dist.get_world_size(), hidden)

    def step() -> Tensor:
        input = tokens.detach().requires_grad_()
        model(input).backward(grad_output)
        assert input.grad is not None
        return input.grad

    return step


def overlap_gains(hidden: int, inner: int, transports: list[str], sm_margin: int) -> Iterator[Row]:
    for transport in transports:
        make = partial(mlp_step, hidden, inner, transport=transport, sm_margin=sm_margin)
        steps = {
            "no overlap": make(None, overlap=False),
            "ring": make(None),
            "single GEMM": make(None, overlap="single_gemm"),
            "pipeline of 2": make(2),
            "pipeline of 4": make(4),
        }
        expected = steps["no overlap"]().float()
        for name, step in steps.items():
            error = float((step() - expected).norm() / expected.norm())
            if not error < 2**-6:  # the sums are rounded to bf16 in different orders
                raise AssertionError(f"{name} is wrong: its relative error is {error:.1e}")
        times = medians(dict(steps))
        slowest = torch.tensor(list(times.values()), device=DEVICE)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        label = {"ranks": dist.get_world_size(), "transport": transport}
        yield label | dict(zip(times, slowest.tolist(), strict=True))


def markdown(rows: list[Row]) -> str:
    cells = [[f"{v:.0f}" if isinstance(v, float) else str(v) for v in row.values()] for row in rows]
    lines = [list(rows[0]), ["---:"] * len(rows[0]), *cells]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder")
    parser.add_argument("--symmetric-memory", action="store_true", help="time that transport too")
    parser.add_argument("--sm-margin", type=int, default=0)
    arguments = parser.parse_args()
    transports = ["process_group", *["symmetric_memory"] * arguments.symmetric_memory]

    if ON_GPU:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    measure: Callable[[int, int], Iterator[Row]] = chunking_costs
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        dist.init_process_group("nccl" if ON_GPU else "gloo")
        measure = partial(overlap_gains, transports=transports, sm_margin=arguments.sm_margin)
    rows = [{"hidden": h, "inner": i, **row} for h, i in WIDTHS for row in measure(h, i)]

    if int(os.environ.get("RANK", 0)) == 0:
        machine = f"{torch.cuda.get_device_name() if ON_GPU else 'CPU'}, torch {torch.__version__}"
        results = {"machine": machine, "tokens": TOKENS, "dtype": str(DTYPE), "unit": "µs"}
        arguments.output.mkdir(parents=True, exist_ok=True)
        text = json.dumps({**results, "rows": rows}, indent=1)
        (arguments.output / "overlap.json").write_text(text + "\n")
        print(f"{machine}; {TOKENS} tokens of {DTYPE}; microseconds\n\n{markdown(rows)}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
