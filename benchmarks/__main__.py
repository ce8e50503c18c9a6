"""`python -m benchmarks [SUITE ...]` writes results.md, results.json and two plots."""

import argparse
import dataclasses
import json
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from . import (
    conditions,
    engines,
    experts,
    fp8,
    gemm,
    heads,
    host,
    narrow,
    norm,
    one_card,
    rivals,
    stacks,
    step,
    timing,
    update,
    whole_step,
)
from .table import Table

# Those that time the host most closely run before the profiler has been loaded.
SUITES: dict[str, Callable[[], list[Table]]] = {
    "rivals": rivals.run,
    "one_card": one_card.run,
    "host": host.run,
    "narrow": narrow.run,
    "gemm": gemm.run,
    "norm": norm.run,
    "update": update.run,
    "conditions": conditions.run,
    "whole_step": whole_step.run,
    "engines": engines.run,
    "heads": heads.run,
    "experts": experts.run,
    "fp8": fp8.run,
    "portable": experts.run_portable,
    "dispatch": gemm.run_dispatch,
    "step": step.run,
    "stacks": stacks.run,
}


def _write(results: dict[str, Any], folder: Path) -> None:
    (folder / "results.json").write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    page = [
        "# Benchmark results\n",
        "Written by `python -m benchmarks`; docs/benchmarks.md has the method.\n",
    ]
    for name in (name for name in SUITES if name in results):
        suite = results[name]
        page.append(f"## {name}\n\n{suite['machine']}. Copy rate: {suite['copy_rate']:.2f} TB/s.\n")
        page += (Table(**fields).markdown() for fields in suite["tables"])
    (folder / "results.md").write_text("\n".join(page))


def _draw(results: dict[str, Any], folder: Path) -> None:
    if timing.peer("matplotlib") is None:
        print("No plots, as matplotlib is not installed. --redraw makes them from results.json.")
        return
    from .plot import PANELS, plot, plot_rivals

    tables = [Table(**fields) for suite in results.values() for fields in suite["tables"]]
    machines = sorted(
        {s["machine"] for s in results.values() if any(t["title"] in PANELS for t in s["tables"])}
    )
    plot(tables, "; ".join(machines), folder / "results.png")
    if "rivals" in results:
        plot_rivals(tables, results["rivals"]["machine"], folder / "rivals.png")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; all by default"
    )
    parser.add_argument(
        "--output", type=Path, default=Path("results"), help="other suites' results there are kept"
    )
    parser.add_argument(
        "--redraw", action="store_true", help="measure nothing; rewrite the page and the plots"
    )
    trial = parser.add_argument_group("a shorter run of rivals")
    trial.add_argument("--workloads", nargs="+", choices=rivals.WORKLOADS)
    trial.add_argument("--contenders", nargs="+", choices=rivals.CONTENDERS)
    trial.add_argument(
        "--steps", type=int, default=rivals.STEPS, help="timed, and as many profiled"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    if arguments.steps < 1:
        parser.error(f"--steps is {arguments.steps}: expected one or more")
    saved = arguments.output / "results.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    if arguments.redraw:
        if not results:
            parser.error(f"there is nothing to redraw in {saved}")
        _write(results, arguments.output)
        _draw(results, arguments.output)
        return
    if not torch.cuda.is_available():
        sys.exit("The benchmarks need a GPU, and torch sees none.")

    arguments.output.mkdir(parents=True, exist_ok=True)
    race = partial(rivals.run, arguments.workloads, arguments.contenders, arguments.steps)
    suites, failed = SUITES | {"rivals": race}, []
    for name in arguments.suites or SUITES:
        print(f"## {name}, on {timing.machine()}\n", flush=True)
        torch.manual_seed(0)
        started = time.monotonic()
        try:
            tables = suites[name]()
        except Exception:
            traceback.print_exc()
            failed.append(name)
            results.pop(name, None)  # an earlier run's figures must not pass for this one's
        else:
            print("\n".join(table.markdown() for table in tables))
            results[name] = {
                "machine": timing.machine(),
                "copy_rate": timing.copy_rate() / 1e6,
                "tables": [dataclasses.asdict(table) for table in tables],
            }
        print(f"{name} took {time.monotonic() - started:.0f} s\n", flush=True)
        _write(results, arguments.output)
        torch.compiler.reset()
        timing.free_memory()
    _draw(results, arguments.output)
    if failed:
        sys.exit(f"These suites failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
