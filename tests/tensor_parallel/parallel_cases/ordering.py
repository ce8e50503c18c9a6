"""Each algorithm alone: its result, under delays and with a wait removed, and its issue order."""

import contextlib
import json
import re
import tempfile
from unittest import mock

import torch
import torch.distributed as dist

from fused_wgrad.tensor_parallel import _algorithms, _streams, _symmetric
from fused_wgrad.tensor_parallel._plan import make_plan

from .layers import SCHEDULES, check_all
from .setting import Twins
from .simulation import SharedFiles, Timeline
from helpers import FP32

ALGORITHMS = (
    "ring_gather",
    "bulk_gather",
    "ring_scatter",
    "pipelined_scatter",
    "pipelined_all_reduce",
    "bulk_scatter",
    "bulk_all_reduce",
)
DELAY_CYCLES = 20_000_000  # about 10 ms


def prepare(setting, name):
    """A call that runs the algorithm on fresh values, and the fp64 result it must return."""
    transport = make_plan(setting.group, setting.transport, True, True, 0, None).transport
    all_rows, matrix = setting.signs(setting.size, 12, 8), setting.signs(8, 5)
    scatter = name.endswith("scatter")
    expected = (all_rows.flatten(0, 1) if "gather" in name else all_rows.sum(0)) @ matrix
    mine, matrix = all_rows[transport.rank].to(FP32), matrix.to(FP32)

    def multiply(rows=mine):
        return _algorithms.matmul(rows, matrix)

    def run():
        rows = mine.clone()  # so that the compute stream produces what is sent
        if name == "ring_gather":
            result = _algorithms.ring_gather_matmul(rows, matrix, None, transport)[1]
        elif name == "bulk_gather":
            result = multiply(_algorithms.bulk_gather(rows, transport, multiply)[0])
        elif name == "ring_scatter":
            result = _algorithms.ring_matmul_scatter(rows, matrix, transport)
        elif name.startswith("pipelined"):
            result = _algorithms.pipelined_matmul_reduce(rows, matrix, transport, scatter, 2)
        else:
            result = _algorithms.bulk_reduce(multiply(rows), transport, scatter, multiply)[0]
        return result.clone()  # and reads what arrives

    return run, setting.shard(expected) if scatter else expected


def expected_order(name, size):
    """T is a transfer, G a GEMM, and | the compute stream's wait."""
    if name.startswith("ring"):
        steps = "TG|" * (size - 1)
        return steps + "G" if name == "ring_gather" else "G" + steps
    return {"bulk_gather": "TG|G"}.get(name, "GTG|T|" if "pipelined" in name else "GTG|")


def on_any_rank(setting, flag):
    flags = torch.tensor(float(flag), device=setting.device)
    dist.all_reduce(flags, group=setting.group)
    return bool(flags)


def every_algorithm_matches(setting):
    prepared = {name: prepare(setting, name) for name in ALGORITHMS}
    assert [
        name for name, (run, exact) in prepared.items() if not run().double().equal(exact)
    ] == []


def transfers_come_before_their_gemms_and_never_race(setting):
    found = {}
    for name in ALGORITHMS:
        run, _ = prepare(setting, name)
        with Timeline().recording() as timeline:
            run()
        found[name] = re.sub("T+", "T", timeline.order), timeline.races
    assert found == {name: (expected_order(name, setting.size), []) for name in ALGORITHMS}


def the_layers_hide_every_transfer_and_never_race(setting):
    timelines = []
    for options in SCHEDULES:
        twins = Twins(setting, **options)
        mine, _ = twins.inputs()
        with Timeline().recording() as timeline:
            twins.model(mine).sum().backward()
        timelines.append(timeline)
    assert [timeline.races for timeline in timelines] == [[]] * len(SCHEDULES)
    gather, scatter = (expected_order(f"ring_{n}", setting.size) for n in ("gather", "scatter"))
    assert re.sub("T+", "T", timelines[0].order) == gather + scatter + gather + "G" + "TG|TG|"
    assert "TG" not in timelines[2].order + timelines[5].order  # overlap=False


def removing_a_wait_makes_a_race(setting):
    unnoticed = []
    for wait in ("_fork", "_join"):
        for name in ALGORITHMS:
            run, _ = prepare(setting, name)
            with mock.patch.object(_streams, wait), Timeline().recording() as timeline:
                run()
            unnoticed += [] if timeline.races else [(wait, name)]
    assert unnoticed == []


def a_slow_peer_is_safe_only_with_both_barriers(setting):
    def goes_wrong(skipped, lag):
        transport = _symmetric.SymmetricTransport(setting.group)
        sent, received = setting.signs(3, setting.size, 32), torch.empty(3, 32).double()
        transport.shift(received[0], sent[0, 0])  # registers the buffers
        dist.barrier(setting.group)
        lag = lag if transport.rank == 0 else 0.0
        with mock.patch.multiple(SharedFiles, lag=lag, skipped_channel=skipped):
            for into, values in zip(received, sent, strict=True):
                transport.shift(into, values[transport.rank])
        return on_any_rank(setting, not received.equal(sent[:, transport.rank - 1]))

    outcomes = [
        any(goes_wrong(skipped, lag) for lag in (0.02, 0.1))
        for skipped in (None, _symmetric._ALL_HAVE_READ, _symmetric._ALL_HAVE_WRITTEN)
    ]
    assert outcomes == [False, True, True]


@contextlib.contextmanager
def delayed(stream, cycles=DELAY_CYCLES):
    """Stalls the GPU before each transfer, or else at once and before each plain GEMM."""
    fork, mm = _streams._fork, torch.mm

    def slow_fork(compute, communication):
        fork(compute, communication)
        with torch.cuda.stream(communication):
            torch.cuda._sleep(cycles)

    def slow_mm(*args, **kwargs):
        torch.cuda._sleep(cycles)
        return mm(*args, **kwargs)

    if stream == "communication":
        patch = mock.patch.object(_streams, "_fork", slow_fork)
    else:
        patch = mock.patch.object(torch, "mm", slow_mm)
        torch.cuda._sleep(cycles)
    with patch:
        yield


def is_wrong_when_delayed(setting, name, stream, cycles=DELAY_CYCLES):
    run, expected = prepare(setting, name)
    on_any_rank(setting, False)  # the ranks start together, with idle streams
    with delayed(stream, cycles):
        result = run()
    torch.cuda.synchronize()
    return on_any_rank(setting, not result.double().equal(expected))


def results_hold_when_either_stream_is_delayed(setting):
    wrong, everything = [], []
    for stream in ("compute", "communication"):
        wrong += [(stream, n) for n in ALGORITHMS if is_wrong_when_delayed(setting, n, stream)]
        for options in (SCHEDULES[0], SCHEDULES[1], SCHEDULES[3]):
            everything.append(Twins(setting, **options))
            with delayed(stream):
                everything[-1].microbatch()
    assert wrong == []
    check_all(everything)


def removing_a_wait_gives_wrong_results(setting):
    unnoticed = []
    for wait, stream in (("_fork", "compute"), ("_join", "communication")):
        for name in ALGORITHMS:
            with mock.patch.object(_streams, wait):
                delays = (2 * DELAY_CYCLES, 10 * DELAY_CYCLES)
                if not any(is_wrong_when_delayed(setting, name, stream, d) for d in delays):
                    unnoticed.append((wait, name))
    assert unnoticed == []


def a_trace_shows_each_transfer_on_its_own_stream_before_its_gemm(setting):
    runs = [prepare(setting, name)[0] for name in ALGORITHMS]
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=activities) as profile:
        for run in runs:
            run()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        with open(f"{folder}/trace.json") as file:
            events = json.load(file)["traceEvents"]

    gemms = {e["args"]["External id"] for e in events if e.get("name") == "aten::mm"}
    on_gpu = [e["args"] for e in events if e.get("cat") in ("kernel", "gpu_memcpy")]
    compute_streams = {e["stream"] for e in on_gpu if e.get("External id") in gemms}
    assert len(compute_streams) == 1
    order = ""
    for event in sorted(on_gpu, key=lambda e: e["correlation"]):  # as the host issued them
        if event["stream"] not in compute_streams:
            order += "T"
        elif event.get("External id") in gemms:
            gemms.remove(event["External id"])  # one GEMM may be several kernels
            order += "G"
    expected = "".join(expected_order(name, setting.size) for name in ALGORITHMS)
    assert re.sub("T+", "T", order) == re.sub("T+", "T", expected.replace("|", ""))
