"""Run by test_faulty_library.py, in a process that has faulty_library.cpp preloaded.

Plans are kept, so each case has shapes of its own.
"""

import ctypes
import warnings

import pytest

import fused_wgrad as fw
from fused_wgrad._cli import _self_test
from fused_wgrad._kernels import _wgrad

from helpers import BF16, FP32, assert_matches, operands, product

NO_ALGORITHM, REFUSES, ONLY_FIRST_CHOICE_WORKS, NOTHING_WORKS = range(1, 5)


def variable(name):
    return ctypes.c_int.in_dll(ctypes.CDLL(None), name)


@pytest.fixture
def spoil():
    variable("calls_spoiled").value = 0
    _wgrad._warn_of_no_algorithm.cache_clear()
    yield lambda fault: setattr(variable("fault"), "value", fault)
    variable("fault").value = 0


def accumulate_and_check(input, grad_output, main_grad, backend="auto"):
    expected = main_grad + product(input, grad_output)
    fw.wgrad_accumulate(input, grad_output, main_grad, backend=backend)
    assert_matches(main_grad, expected)


@pytest.mark.parametrize("fault", [NO_ALGORITHM, REFUSES])
@pytest.mark.parametrize("shape", [(64, 24, 16), (1000, 1001, 1003)], ids=str)
def test_without_an_algorithm_torch_accumulates_and_warns_once(spoil, shape, fault):
    tensors = operands(*(size + fault for size in shape), "cuda", FP32)
    spoil(fault)
    with pytest.raises(RuntimeError, match="backend='blaslt' cannot run"):
        fw.wgrad_accumulate(*tensors, backend="blaslt")
    with pytest.warns(RuntimeWarning, match="no algorithm") as caught:
        for _ in range(2):
            accumulate_and_check(*tensors)
    assert len(caught) == 1


@pytest.mark.hopper
@pytest.mark.parametrize("fault", [NO_ALGORITHM, REFUSES])
@pytest.mark.parametrize("shape", [(64, 24, 16), (1000, 1001, 1003)], ids=str)
def test_the_hopper_kernel_takes_what_the_library_will_not(spoil, shape, fault):
    tensors = operands(*(size + 8 * fault for size in shape), "cuda", BF16)
    spoil(fault)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        accumulate_and_check(*tensors)


def test_a_candidate_that_is_fast_and_wrong_loses_the_race(spoil):
    spoil(ONLY_FIRST_CHOICE_WORKS)
    accumulate_and_check(*operands(1024, 2048, 2056, "cuda"), "blaslt")
    assert variable("calls_spoiled").value > 0


@pytest.mark.hopper
def test_a_library_that_is_fast_and_wrong_loses_to_the_hopper_kernel(spoil):
    spoil(NOTHING_WORKS)
    accumulate_and_check(*operands(1024, 2048, 2064, "cuda"))
    assert variable("calls_spoiled").value > 0


def test_the_checks_rows_say_when_the_library_has_no_algorithm(spoil, capsys):
    spoil(NO_ALGORITHM)
    _self_test.run("cuda")
    rows = capsys.readouterr().out.splitlines()
    assert "no algorithm" in rows[0]
    # Torch's GEMM stands in everywhere but in FP8.
    fp8 = [row for row in rows if row.startswith("FP8")]
    assert [row for row in rows if " FAIL " in row] == fp8
    assert all("no FP8 algorithm" in row for row in fp8)
