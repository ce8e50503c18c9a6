"""The Lt back end's plans, tuning and scratch."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import fused_wgrad as fw
from fused_wgrad._build import _extension
from scripts.build_library import build_library

from helpers import FP32, assert_matches, laid_out, operands, product, relative_error

pytestmark = pytest.mark.gpu
MB = 2**20


def accumulate_and_check(input, grad_output, main_grad, backend="blaslt"):
    expected = main_grad + product(input, grad_output)
    fw.wgrad_accumulate(input, grad_output, main_grad, backend=backend)
    assert_matches(main_grad, expected)


def races_during(run):
    before = _extension.load().tuning_count()
    run()
    return _extension.load().tuning_count() - before


def scratch_bytes(run):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def test_tunes_once_for_nearby_token_counts_and_leaves_the_gradient_alone():
    def run():
        for tokens in range(1100, 2000, 100):
            accumulate_and_check(*operands(tokens, 1096, 1200, "cuda"))

    assert races_during(run) == 1


def test_does_not_tune_in_deterministic_mode():
    torch.use_deterministic_algorithms(True)
    try:
        tensors = operands(1100, 1104, 1200, "cuda")
        assert races_during(lambda: accumulate_and_check(*tensors)) == 0
    finally:
        torch.use_deterministic_algorithms(False)


def test_tunes_after_a_capture_and_not_in_it():
    tensors = operands(1100, 1112, 1200, "cuda")

    def capture():
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            fw.wgrad_accumulate(*tensors, backend="blaslt")

    assert races_during(capture) == 0
    assert races_during(lambda: accumulate_and_check(*tensors)) == 1


def test_does_not_tune_when_memory_is_short():
    input, grad_output, main_grad = operands(64, 8200, 8200, "cuda")
    expected = main_grad + product(input, grad_output)
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 100 * MB) / total)
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(torch.cuda.Stream()):  # for which the allocator has nothing cached
            races = races_during(lambda: fw.wgrad_accumulate(input, grad_output, main_grad))
        torch.cuda.synchronize()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert races == 0
    assert_matches(main_grad, expected)


def test_plan_cache_is_bounded_and_shared_safely_by_threads():
    most = _extension.load().most_plans
    counts = range(64, 64 * (most + 100), 64)
    ones = torch.ones(counts[-1], 8, dtype=torch.bfloat16, device="cuda")

    def add_all_token_counts(_):
        main_grad = torch.zeros(8, 8, device="cuda")
        for tokens in counts:
            fw.wgrad_accumulate(ones[:tokens], ones[:tokens], main_grad, backend="blaslt")
        return main_grad

    with ThreadPoolExecutor(4) as pool:
        for main_grad in pool.map(add_all_token_counts, range(4)):
            assert (main_grad == sum(counts)).all()
    assert _extension.load().plan_count() == most


@pytest.mark.parametrize("layout", ["transposed", "row_strided"])
@pytest.mark.parametrize("which", range(3))
def test_transposed_and_row_strided_matrices_are_not_copied(layout, which):
    tensors = list(operands(6144, 6144, 6144, "cuda"))
    tensors[which] = laid_out(tensors[which], layout, step=64)
    fw.wgrad_accumulate(*tensors, backend="blaslt")  # tunes
    workspace = 32 * MB
    assert scratch_bytes(lambda: fw.wgrad_accumulate(*tensors, backend="blaslt")) <= workspace


@pytest.mark.parametrize("backend", ["auto", "blaslt"])
@pytest.mark.parametrize(
    ("shape", "staged"),
    [((4096, 50257, 768), 1), ((4096, 520, 40003), 2), ((264, 9001, 9001), 3)],
    ids=str,
)
def test_odd_sizes_go_through_bounded_scratch(backend, shape, staged):
    tensors = operands(*shape, "cuda")
    accumulate_and_check(*tensors, backend)
    used = scratch_bytes(lambda: fw.wgrad_accumulate(*tensors, backend=backend))
    assert 0 < used <= (staged * 256 + 64) * MB


def test_tf32_is_used_only_when_torch_allows_it():
    input, grad_output, main_grad = operands(512, 512, 512, "cuda", FP32)
    errors = {}
    for precision in ("highest", "high"):
        torch.set_float32_matmul_precision(precision)
        fw.wgrad_accumulate(input, grad_output, main_grad, overwrite=True)
        errors[precision] = relative_error(main_grad, product(input, grad_output))
    assert errors["highest"] < 2e-6
    assert errors["high"] < 1e-3
    if torch.version.cuda and torch.cuda.get_device_capability()[0] >= 8:
        assert errors["high"] > 1e-5


@pytest.mark.parametrize("backend", ["auto", "blaslt"])
def test_threads_that_tune_one_shape_at_once_get_the_same_bits(backend):
    for out_features in range(520, 584, 8):
        input, grad_output, old = operands(8192, out_features, 648, "cuda")
        torch.cuda.synchronize()
        start = threading.Barrier(4)

        def results(_, input=input, grad_output=grad_output, old=old, start=start):
            with torch.cuda.stream(torch.cuda.Stream()):
                gradients = [old.clone(), old.clone()]
                start.wait()
                for gradient in gradients:
                    fw.wgrad_accumulate(input, grad_output, gradient, backend=backend)
                return [gradient.cpu() for gradient in gradients]

        with ThreadPoolExecutor(4) as pool:
            found = [gradient for pair in pool.map(results, range(4)) for gradient in pair]
        assert all(torch.equal(gradient, found[0]) for gradient in found)


def test_scratch_comes_from_a_pluggable_allocator(tmp_path):
    library = build_library(Path(__file__).with_name("counting_allocator.cpp"), tmp_path)
    script = f"""
import ctypes, torch, fused_wgrad as fw
allocator = torch.cuda.memory.CUDAPluggableAllocator({str(library)!r}, "allocate", "release")
torch.cuda.memory.change_current_allocator(allocator)
allocations = ctypes.c_int.in_dll(ctypes.CDLL({str(library)!r}), "allocations")
ones, main_grad = torch.ones(64, 16, device="cuda"), torch.zeros(8, 8, device="cuda")
before = allocations.value
fw.wgrad_accumulate(ones[:, ::2], ones[:, ::2], main_grad)
assert allocations.value > before
assert main_grad.eq(64).all()
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(fw.__file__).parents[1])
