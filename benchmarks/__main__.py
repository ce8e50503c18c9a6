"""`python -m benchmarks [SUITE ...]` writes results.md, results.json and results.png."""

import argparse
import dataclasses
import gc
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch

from . import (
    conditions,
    engines,
    experts,
    gemm,
    heads,
    host,
    norm,
    stacks,
    step,
    timing,
    update,
    whole_step,
)
from .plot import plot, plot_whole_step
from .table import Table

# Those that time the host most closely run before the profiler has been loaded.
SUITES = {
    "host": host.run,
    "gemm": gemm.run,
    "norm": norm.run,
    "update": update.run,
    "conditions": conditions.run,
    "whole_step": whole_step.run,
    "engines": engines.run,
    "heads": heads.run,
    "experts": experts.run,
    "dispatch": gemm.run_dispatch,
    "step": step.run,
    "stacks": stacks.run,
}


def _machine() -> str:
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {runtime}"


def _write(results: dict[str, Any], folder: Path) -> None:
    (folder / "results.json").write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    page = [
        "# Benchmark results\n",
        "Written by `python -m benchmarks`; docs/benchmarks.md has the method.\n",
    ]
    tables = []
    for name in (name for name in SUITES if name in results):
        suite = results[name]
        page.append(f"## {name}\n\n{suite['machine']}. Copy rate: {suite['copy_rate']:.2f} TB/s.\n")
        for fields in suite["tables"]:
            tables.append(Table(**fields))
            page.append(tables[-1].markdown())
    (folder / "results.md").write_text("\n".join(page))
    machines = sorted({suite["machine"] for suite in results.values()})
    plot(tables, "; ".join(machines), folder / "results.png")
    plot_whole_step(tables, "; ".join(machines), folder / "whole_step.png")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; all by default"
    )
    parser.add_argument(
        "--output", type=Path, default=Path("results"), help="other suites' results there are kept"
    )
    parser.add_argument(
        "--redraw", action="store_true", help="measure nothing; rewrite the page and the plot"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    saved = arguments.output / "results.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    if arguments.redraw:
        _write(results, arguments.output)
        return
    if not torch.cuda.is_available():
        sys.exit("The benchmarks need a GPU, and torch sees none.")

    arguments.output.mkdir(parents=True, exist_ok=True)
    for name in arguments.suites or SUITES:
        print(f"## {name}, on {_machine()}\n", flush=True)
        torch.manual_seed(0)
        started = time.monotonic()
        tables = SUITES[name]()
        print("\n".join(table.markdown() for table in tables))
        print(f"{name} took {time.monotonic() - started:.0f} s\n", flush=True)
        results[name] = {
            "machine": _machine(),
            "copy_rate": timing.copy_rate() / 1e6,
            "tables": [dataclasses.asdict(table) for table in tables],
        }
        _write(results, arguments.output)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
