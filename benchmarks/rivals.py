"""A whole step with compiled blocks, against the fastest ways to train without us.

The rivals also compile the model's loss, and clip with torch. `ours` is the two lines, no flags.

Each contender has a process for each workload. All compile side by side, on small models that give
the same graphs, and then each has the card to itself for the full model.
"""

import importlib.metadata
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch

import fused_wgrad as fw

from . import processes, timing, training
from .table import Table
from .training import Measures

TITLE = "A whole step, compiled"
STEPS = 4  # timed by the clock, and as many again under the profiler
COMPILE_THREADS = 4  # for each process; Inductor would take one for each core


class Workload(NamedTuple):
    model: str
    tokens: int
    micro_batches: int

    def __str__(self) -> str:
        return f"{self.model}, {self.tokens} x {self.micro_batches}"


# By their names on the command line. The largest is last, when fewest processes are left.
WORKLOADS = {
    "1b-2048": Workload("Llama 1B", 2048, 8),
    "1b-8192": Workload("Llama 1B", 8192, 2),
    "8b-4096": Workload("Llama 8B, 6 layers", 4096, 4),
}
# The card warms up over the turns, so the closest contenders are neighbours.
CONTENDERS = {
    "autocast": "autocast",
    "torchao": "torchao",
    "flashoptim": "flashoptim",
    "bf16": "pure bf16",
    "ours": "ours",
    "fuse_loss": "ours, fuse_loss",
    "8-bit": "ours, state_bits=8",
    "fp8": "ours, fp8",
}
PEERS = ["flashoptim", "torchao"]  # contenders that need the package of their name


def _step(contender: str, model: Any) -> training.Step:
    """Sets up all but the compiling."""
    if contender.startswith("ours"):
        fw.convert(model, fp8="fp8" in contender, fuse_loss="fuse_loss" in contender)
        bits = 8 if "state_bits=8" in contender else 32
        return training.step_of(model, training.our_adamw(model, bits))
    if contender == "flashoptim":
        from flashoptim import FlashAdamW

        return training.step_of(model, FlashAdamW(model.parameters(), lr=training.LEARNING_RATE))
    if contender == "torchao":
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(model.model.layers)
    if contender == "autocast":
        model.float()
    return training.step_of(model, training.stock_adamw(model), autocast=contender == "autocast")


def _tune_inductor_under(lock: processes.Lock) -> None:
    """Inductor chooses among kernels by timing them, which another process's timing would spoil."""
    from torch._inductor import config
    from torch._inductor.runtime.benchmarking import benchmarker

    config.compile_threads = COMPILE_THREADS
    time_kernel = benchmarker.benchmark_gpu

    def alone(*arguments: Any, **keywords: Any) -> Any:
        with lock():
            return time_kernel(*arguments, **keywords)

    vars(benchmarker)["benchmark_gpu"] = alone


def _warm_up_block(contender: str, workload: Workload, lock: processes.Lock) -> None:
    model = training.new_model(training.MODELS[workload.model], num_hidden_layers=1, vocab_size=256)
    step, batches = _step(contender, model), training.random_batches(model, workload.tokens, 2)
    if contender.startswith("ours"):
        step(batches[:, :1, :16])  # builds the extension and loads the libraries
        with lock():  # we choose among kernels by timing them too
            step(batches).item()
    training.compile_blocks(model)
    step(batches)


def _warm_up_loss(contender: str, workload: Workload) -> None:
    config = training.MODELS[workload.model]
    model = training.new_model(config, num_hidden_layers=0, hidden_size=256)
    training.compile_loss(model)
    _step(contender, model)(training.random_batches(model, workload.tokens, 1))


def _measure(contender: str, workload: Workload, steps: int) -> Measures:
    model = training.new_model(training.MODELS[workload.model])
    step = _step(contender, model)
    training.compile_blocks(model)
    if not contender.startswith("ours"):
        training.compile_loss(model)
    batches = training.random_batches(model, workload.tokens, workload.micro_batches)
    return training.measure(step, batches, timed=steps, profiled=steps)


def _prepare(
    contender: str, workload: Workload, steps: int, lock: processes.Lock
) -> Callable[[], Measures]:
    _tune_inductor_under(lock)
    with suppress(torch.OutOfMemoryError):  # then it compiles in its turn
        _warm_up_block(contender, workload, lock)
        timing.free_memory()
        if not contender.startswith("ours"):
            _warm_up_loss(contender, workload)
    timing.free_memory()
    return partial(_measure, contender, workload, steps)


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _race(
    workloads: list[Workload], contenders: list[str], steps: int
) -> tuple[dict[str, dict[str, Measures]], list[str]]:
    """The results by row and by contender, and a sentence for each that has none."""
    jobs = {
        (str(workload), name): partial(_prepare, name, workload, steps)
        for workload in workloads
        for name in contenders
    }
    results: dict[str, dict[str, Measures]] = {str(workload): {} for workload in workloads}
    failures, started = [], time.monotonic()
    for (label, name), result in processes.run_in_turns(jobs):
        if isinstance(result, processes.Failure):
            failures.append(f"**`{name}` failed** on {label}: {result.reason}")
            outcome = result.reason
        else:
            results[label][name] = result
            outcome = "GPU {:.1f} ms, wall {:.1f} ms, {:.1f} GB, first loss {:.4f}".format(*result)
        print(f"{time.monotonic() - started:4.0f} s  {label}, {name}: {outcome}", flush=True)
    for label, row in results.items():
        losses = {name: measures.first_loss for name, measures in row.items()}
        for name, reason in training.wrong_losses(losses).items():
            failures.append(f"**`{name}` is left out** of {label}: {reason}")
            del row[name]
    return results, failures


def run(
    workloads: Sequence[str] | None = None,
    contenders: Sequence[str] | None = None,
    steps: int = STEPS,
) -> list[Table]:
    names = [name for key, name in CONTENDERS.items() if key in (contenders or CONTENDERS)]
    packages = ["transformers", *(name for name in PEERS if name in names)]
    versions = {package: _version(package) for package in packages}
    missing = [package for package, version in versions.items() if version is None]
    if "transformers" in missing:
        return [Table(TITLE, "ms", missing=missing)]
    names = [name for name in names if name not in missing]
    chosen = [workload for key, workload in WORKLOADS.items() if key in (workloads or WORKLOADS)]
    results, failures = _race(chosen, names, steps)

    tables = training.tables_of(TITLE, results, [name for name in names if name != "ours"])
    for table in tables:
        table.notes, table.missing = list(failures), missing
    spread = max((m.gpu_spread for row in results.values() for m in row.values()), default=0)
    tables[0].notes += [
        f"Means of {steps} steps. A contender's steps differ by at most {spread:.1%}",
        "With " + ", ".join(f"{name} {version}" for name, version in versions.items() if version),
    ]
    return tables
