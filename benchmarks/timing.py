"""Times contenders in turns, so that all of them see the same clocks and temperature."""

import importlib
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping
from functools import cache
from types import ModuleType
from typing import TypeVar

import torch

from .held import sms_held

T = TypeVar("T")
Contenders = Mapping[str, Callable[[T], object]]

ROUNDS = 25
ROTATED_BYTES = 300e6  # several times the L2 cache
MICROSECONDS_PER_TURN = 3000
PEAK_FLOPS = 790e12  # of a large bf16 product on an H100 or H200


def peer(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def rotation(make: Callable[[], T], bytes_each: float) -> list[T]:
    """Enough sets of arguments that none is still in the cache when its turn comes again."""
    return [make() for _ in range(math.floor(ROTATED_BYTES / bytes_each) + 1)]


def in_turns(measures: Mapping[str, Callable[[], float]], rounds: int = ROUNDS) -> dict[str, float]:
    """The median of each measure. The order is shuffled, so that none always follows the same."""
    samples: dict[str, list[float]] = {name: [] for name in measures}
    shuffle = random.Random(0).sample
    for _ in range(rounds + 1):
        for name in shuffle(list(measures), len(measures)):
            samples[name].append(measures[name]())
    return {name: statistics.median(values[1:]) for name, values in samples.items()}


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _captured(run: Callable[[T], object], sets: list[T], calls: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        run(sets[0])  # makes handles and plans
        graph.capture_begin()
        for call in range(calls):
            run(sets[call % len(sets)])
        graph.capture_end()
    torch.cuda.synchronize()
    return graph


def gpu_times(
    contenders: Contenders[T], sets: list[T], expected: float, held: int = 0
) -> dict[str, float]:
    """Microseconds for each call, from graph replays, with `held` SMs kept busy.

    `expected` only sets the replays' length.
    """
    calls = len(sets) * math.ceil(MICROSECONDS_PER_TURN / max(expected, 20) / len(sets))
    graphs = {name: _captured(run, sets, calls) for name, run in contenders.items()}
    for graph in graphs.values():
        graph.replay()
    turns: dict[str, list[list[torch.cuda.Event]]] = {name: [] for name in graphs}
    shuffle = random.Random(0).sample
    # Nothing waits between turns: the card stays under load, as it is in training.
    with sms_held(held):
        for _ in range(ROUNDS):
            for name in shuffle(list(graphs), len(graphs)):
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                start.record()
                graphs[name].replay()
                end.record()
                turns[name].append([start, end])
    torch.cuda.synchronize()
    return {
        name: statistics.median(start.elapsed_time(end) for start, end in events) * 1e3 / calls
        for name, events in turns.items()
    }


def wall_times(
    contenders: Contenders[T], sets: list[T], calls: int = 10, wait: bool = True
) -> dict[str, float]:
    """Microseconds for each eager call. Without `wait`, that is the host's time alone."""

    def measure_of(run: Callable[[T], object]) -> Callable[[], float]:
        def measure() -> float:
            torch.cuda.synchronize()
            start = time.perf_counter()
            for call in range(calls):
                run(sets[call % len(sets)])
            if wait:
                torch.cuda.synchronize()
            return (time.perf_counter() - start) * 1e6 / calls

        return measure

    return in_turns({name: measure_of(run) for name, run in contenders.items()})


@cache
def copy_rate() -> float:
    """Bytes read and written in a microsecond, by a large copy on this card."""
    source = torch.randn(2**29, device="cuda")
    destination = torch.empty_like(source)
    # Eagerly: in a graph, a copy goes to the copy engines, which are slower than the SMs.
    copy = wall_times({"copy": destination.copy_}, [source], calls=20)["copy"]
    return 2 * source.nbytes / copy


def floor(flops: float, moved_bytes: float) -> float:
    """Microseconds that no kernel can go much below."""
    return max(flops / PEAK_FLOPS * 1e6, moved_bytes / copy_rate())


def check_close(name: str, actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    """A wrong result must not be timed."""
    error = float((actual - expected).norm() / expected.norm())
    if not error <= tolerance:
        raise AssertionError(f"{name} is wrong: its relative error is {error:.1e}")
