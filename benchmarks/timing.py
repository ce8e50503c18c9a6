"""Times contenders in turns, so that all of them see the same clocks and temperature."""

import gc
import importlib
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from itertools import count, islice
from types import ModuleType
from typing import TypeVar

import torch

from .held import sms_held

T = TypeVar("T")
Contenders = Mapping[str, Callable[[T], object]]

ROUNDS = 25
CLOSE_RACE_MS = 4000  # the least that each contender runs for
ROTATED_BYTES = 300e6  # several times the L2 cache
MICROSECONDS_PER_TURN = 3000
PEAK_FLOPS = 790e12  # of a large bf16 product on an H100 or H200


def machine() -> str:
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {runtime}"


def peer(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def rotation(make: Callable[[], T], bytes_each: float) -> list[T]:
    """Enough sets of arguments that none is still in the cache when its turn comes again."""
    return [make() for _ in range(math.floor(ROTATED_BYTES / bytes_each) + 1)]


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def wall_ms(run: Callable[[], object], wait: bool = True) -> float:
    """Of one call, from an idle GPU. Without `wait`, that is the host's time alone."""
    on_gpu = torch.cuda.is_initialized()
    if on_gpu:
        torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    if on_gpu and wait:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3


def kernel_ms(run: Callable[[], object], calls: int) -> list[float]:
    """For each of several equal calls in a row, the sum of all that it runs on the GPU."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            run()
        torch.cuda.synchronize()
    # The raw events: `profile.events()` takes seconds to arrange them.
    assert profile.profiler is not None and profile.profiler.kineto_results is not None
    kernels = sorted(
        (event.start_ns(), event.duration_ns())
        for event in profile.profiler.kineto_results.events()
        if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation()
    )
    if not kernels:
        raise RuntimeError("the profiler saw no kernels")
    return [int(part.sum()) / 1e6 for part in torch.tensor(kernels)[:, 1].tensor_split(calls)]


def _rounds(measures: Mapping[str, Callable[[], float]]) -> Iterator[dict[str, float]]:
    """Endless rounds, after one that warms up. Shuffled, so that none always follows the same."""
    shuffle = random.Random(0).sample
    for index in count():
        times = dict.fromkeys(measures, 0.0)
        for name in shuffle(list(measures), len(measures)):
            # Each pays for collecting its own garbage, and none for scanning older objects.
            gc.freeze()
            try:
                times[name] = measures[name]()
                gc.collect()
            finally:
                gc.unfreeze()
        if index > 0:
            yield times


def in_turns(measures: Mapping[str, Callable[[], float]], rounds: int = ROUNDS) -> dict[str, float]:
    """The median of each measure."""
    samples = list(islice(_rounds(measures), rounds))
    return {name: statistics.median(times[name] for times in samples) for name in measures}


def step_times(steps: Mapping[str, Callable[[], object]], rounds: int = ROUNDS) -> dict[str, float]:
    """The median wall milliseconds of each."""
    return in_turns({name: partial(wall_ms, step) for name, step in steps.items()}, rounds)


def close_race(steps: Mapping[str, Callable[[], object]]) -> tuple[dict[str, float], float]:
    """Wall milliseconds, to tell 1% apart on a host whose speed drifts by more than that.

    Each time is the first contender's median, scaled by the median ratio to it within a round.
    Also returns the relative standard error of the least certain ratio.
    """
    first, *others = steps
    samples = []
    for times in _rounds({name: partial(wall_ms, step) for name, step in steps.items()}):
        samples.append(times)
        if len(samples) >= ROUNDS and sum(each[first] for each in samples) >= CLOSE_RACE_MS:
            break
    base = statistics.median(times[first] for times in samples)
    medians, errors = {first: base}, []
    for name in others:
        low, middle, high = statistics.quantiles(times[name] / times[first] for times in samples)
        medians[name] = base * middle
        # A median's standard error, from the quartiles, if the noise is normal.
        errors.append(0.93 * (high - low) / middle / math.sqrt(len(samples)))
    return medians, max(errors)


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

    def turn(run: Callable[[T], object]) -> None:
        for call in range(calls):
            run(sets[call % len(sets)])

    turns = {name: partial(wall_ms, partial(turn, run), wait) for name, run in contenders.items()}
    return {name: elapsed * 1e3 / calls for name, elapsed in in_turns(turns).items()}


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
