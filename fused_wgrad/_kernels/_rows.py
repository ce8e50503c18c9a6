"""Updates of some of a matrix's rows. Nothing here waits for the device."""

import torch
from torch import Tensor

from .. import _torch_internals as internals
from .._build import _extension
from . import _checks


def add_rows(
    rows: Tensor, places: Tensor, table: Tensor, overwrite: bool, skipped_place: int = -1
) -> None:
    """`table[places[i]] += rows[i]`, summed in a fixed order and in at least fp32.

    Places outside the table are skipped too.
    """
    _checks.check_tensor("the gradient", table, rows.device)
    if table.dim() != 2 or rows.shape != (len(places), table.shape[1]):
        raise ValueError(
            f"the gradient has shape {tuple(table.shape)}, and {tuple(rows.shape)} is to be added "
            f"to {len(places)} of its rows: expected equal widths, and a place for each row"
        )
    if not table.is_contiguous():
        _checks.check_writable([("the gradient", table)], [])
    if overwrite:
        table.zero_()
    if rows.numel() == 0 or table.numel() == 0:
        return
    if _extension.serves(rows) and _extension.takes(table) and not internals.is_zero_tensor(rows):
        _extension.load().add_rows(rows, table, places, skipped_place)
    else:
        places, order = places.long().sort(stable=True)
        _add_sorted_rows(rows[order], places, table, skipped_place)


def _add_sorted_rows(rows: Tensor, places: Tensor, table: Tensor, skipped_place: int) -> None:
    inside = places.clamp(0, len(table) - 1)
    wide = torch.promote_types(table.dtype, torch.float32)
    unwanted = (places != inside) | (places == skipped_place)
    rows = rows.to(wide).masked_fill_(unwanted[:, None], 0)
    run_starts, sums = torch.searchsorted(inside, inside), torch.zeros_like(rows)
    # Each of these two has a fixed order only there.
    if rows.is_cpu:
        sums.index_add_(0, run_starts, rows)
    else:
        sums.index_put_((run_starts,), rows, accumulate=True)
    table[inside] = (table[inside] + sums[run_starts]).to(table.dtype)  # a run's values are equal


def row_sums(rows: Tensor, places: Tensor, height: int, skipped_place: int = -1) -> Tensor:
    """What `add_rows` adds to a table of this height, from operations that autograd knows."""
    unwanted = (places < 0) | (places >= height) | (places == skipped_place)
    places = places.long().masked_fill(unwanted, height)
    table = rows.new_zeros(height + 1, rows.shape[1])
    if rows.is_cpu:
        return table.index_add(0, places, rows)[:height]
    return table.index_put((places,), rows, accumulate=True)[:height]


def zero_rows_past(matrix: Tensor, ends: Tensor) -> Tensor:
    """Zeroes `matrix[ends[-1]:]` in place. `ends` is int32, on the same device."""
    if _extension.serves(matrix) and matrix.numel() > 0:
        _extension.load().zero_rows_past(matrix, ends)
        return matrix
    past = torch.arange(len(matrix), device=matrix.device) >= ends[-1]
    return matrix.masked_fill_(past[:, None], 0)
