"""Adding rows to a table, and zeroing a matrix's last rows, against fp64."""

import pytest
import torch

from fused_wgrad._kernels._rows import add_rows, zero_rows_past

from helpers import (
    BF16,
    FP32,
    FP64,
    LAYOUTS,
    TOLERANCES,
    assert_guards_intact,
    assert_matches,
    laid_out,
    no_host_sync,
    randn,
)


def added(table, places, rows, skipped=-1):
    wanted = (places >= 0) & (places < len(table)) & (places != skipped)
    return table.to(FP64, copy=True).index_add_(0, places[wanted].long(), rows[wanted].double())


@pytest.mark.parametrize(("dtype", "table_dtype"), TOLERANCES)
@pytest.mark.parametrize("overwrite", [False, True])
def test_frequent_and_rare_rows_are_rounded_once(device, dtype, table_dtype, overwrite):
    places = (torch.rand(1500, device=device) ** 8 * 300).long()
    rows = randn(1500, 70, dtype=dtype, device=device)
    table = randn(300, 70, dtype=table_dtype, device=device)
    expected = added(table * (not overwrite), places, rows)
    add_rows(rows, places, table.fill_(torch.nan) if overwrite else table, overwrite)
    assert_matches(table, expected, dtype)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "runs", [[], [1], [32], [33], [31, 1, 32, 64, 1], [31, 2, 95, 33], [1] * 70, [5, 200]], ids=str
)
def test_runs_may_start_and_end_anywhere(device, runs):
    places = torch.arange(len(runs)).repeat_interleave(torch.tensor(runs, dtype=torch.int64))
    places = places[torch.randperm(len(places))].to(device, torch.int32)
    rows = randn(len(places), 1030, dtype=BF16, device=device)
    table = randn(70, 1030, device=device)
    expected = added(table, places, rows)
    add_rows(rows, places, table, False)
    assert_matches(table, expected)


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_and_nothing_outside_the_table_is_touched(device, layout):
    places = torch.randint(-2, 9, (400,), device=device)
    rows = laid_out(randn(400, 9, dtype=BF16, device=device), layout)
    rows[(places == 3) | (places < 0) | (places > 6)] = torch.nan
    table = laid_out(randn(7, 9, device=device), layout)
    expected = added(table, places, rows, skipped=3)
    add_rows(rows, places, table, False, skipped_place=3)
    assert_matches(table, expected)
    assert_guards_intact(table)


def test_a_table_that_does_not_fit_is_refused(device):
    rows, places = randn(4, 3, device=device), torch.arange(4, device=device)
    with pytest.raises(ValueError, match=r"shape \(5, 2\)"):
        add_rows(rows, places, randn(5, 2, device=device), True)
    with pytest.raises(ValueError, match="overlaps itself"):
        add_rows(rows, places, randn(1, 3, device=device).expand(5, 3), True)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_long_list_gives_the_same_bits_without_a_sync(backend, monkeypatch):
    monkeypatch.setenv("FUSED_WGRAD_BACKEND", backend)
    places = (torch.rand(70001, device="cuda") ** 4 * 5000).long()
    rows, tables = randn(70001, 40, device="cuda"), torch.zeros(3, 5000, 40, device="cuda")
    with no_host_sync():
        for table in tables:
            add_rows(rows, places, table, False)
    assert (tables == tables[0]).all()
    expected = added(torch.zeros_like(tables[0]), places, rows)
    torch.testing.assert_close(tables[0].double(), expected, rtol=1e-4, atol=2e-3)


@pytest.mark.huge
def test_a_table_past_32_bits():
    table = torch.zeros(2**21 + 3, 1024, dtype=BF16, device="cuda")
    places = torch.tensor([len(table) - 1, 0], device="cuda")
    rows = randn(2, 1024, dtype=BF16, device="cuda")
    add_rows(rows, places, table, False)
    assert torch.equal(table[places], rows)


@pytest.mark.sanitize
@pytest.mark.parametrize("end", [0, 3, 699, 700])
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_only_the_rows_past_the_last_end_are_zeroed(device, end, dtype):
    matrix = laid_out(randn(700, 9, dtype=dtype, device=device), "row_strided")
    expected = matrix.clone()
    expected[end:], matrix[end:] = 0, torch.nan
    zero_rows_past(matrix, torch.tensor([0, end], dtype=torch.int32, device=device))
    assert torch.equal(matrix, expected)
    assert_guards_intact(matrix)
