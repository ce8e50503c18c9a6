"""The experts' GEMMs in Triton, for NVIDIA and AMD. `_portable.py` launches them.

A program finds its group's rows from the offsets, and computes one tile of the result alone. So
there are no atomics, and every run gives the same bits. Rows and addresses are 64-bit.
"""

# Triton reads annotations as types of its own.
# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors

import triton
import triton.language as tl

OFFSETS_AT_ONCE = tl.constexpr(256)
PART = tl.constexpr(3072)  # the most tokens in one sum of the tensor cores
SLICE = tl.constexpr(64)
BAND = tl.constexpr(8)  # rows of tiles that run together, to share their operands in the L2 cache
# Triton's interpreter multiplies bf16's bits as integers, and truncates where it should round.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _add_product(a, b, total, PRECISION: tl.constexpr):
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def _rounded(values, dtype: tl.constexpr):
    if INTERPRETED and dtype == tl.bfloat16:
        bits = values.to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16
        values = tl.where(values == values, bits.to(tl.float32, bitcast=True), values)
    return values.to(dtype)


@triton.jit
def _mask_if(mask, condition):
    mask &= condition
    if INTERPRETED:  # it spreads a scalar condition as integers, which its own loads refuse
        mask = mask != 0
    return mask


@triton.jit
def _tile_in_bands(index, tile_rows, tile_columns):
    """The row and column of a tile, where each band is numbered column by column."""
    top = index // (BAND * tile_columns) * BAND
    height = tl.minimum(tile_rows - top, BAND)
    index -= top * tile_columns
    return top + index % height, index // height


@triton.jit
def _rows_of(ends, group, tokens):
    """The group's first row and its end. Offsets that fall, or leave the tokens, are clamped."""
    before = tl.zeros([OFFSETS_AT_ONCE], ends.dtype.element_ty)
    end = tl.load(ends + group).to(tl.int64)
    for first in range(0, group, OFFSETS_AT_ONCE):
        earlier = first + tl.arange(0, OFFSETS_AT_ONCE)
        before = tl.maximum(before, tl.load(ends + earlier, earlier < group, 0))
    start = tl.minimum(tl.max(before).to(tl.int64), tokens)
    return start, tl.minimum(tl.maximum(end, start), tokens)


@triton.jit
def _add_to_rows(total, rows, has_row, first, width, stride, adds):
    """Adds a tile from column `first` on, and returns each row's new sum of squares.

    It goes SLICE columns at a time. All at once would take the registers of a second program.
    """
    if total.shape[1] > SLICE:
        HALF: tl.constexpr = total.shape[1] // 2
        left, right = total.reshape(total.shape[0], 2, HALF).permute(0, 2, 1).split()
        squares = _add_to_rows(left, rows, has_row, first, width, stride, adds)
        squares += _add_to_rows(right, rows, has_row, first + HALF, width, stride, adds)
    else:
        columns = (first + tl.arange(0, total.shape[1]))[None, :]
        places, inside = rows + columns * stride, has_row & (columns < width)
        total += tl.load(places, _mask_if(inside, adds), 0.0).to(tl.float32)
        result = _rounded(total, rows.dtype.element_ty)
        tl.store(places, result, inside)
        stored = tl.where(inside, result.to(tl.float32), 0.0)
        squares = tl.sum(stored * stored, 1)
    return squares


@triton.jit(do_not_specialize=["tokens", "overwrite"])
def grouped_wgrad(
    input,
    grad_output,
    gradients,  # a stack, or with `addresses` any one of them
    addresses,  # None, or each group's gradient. A group with a null address is skipped
    ends,
    squares,  # None, or each tile's sum of squares
    tokens,
    out_features,
    in_features,
    input_stride,
    grad_output_stride,
    group_stride,
    row_stride,
    column_stride,
    overwrite,
    ALIGNMENT: tl.constexpr,  # of the addresses, in bytes
    PRECISION: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """gradients[g] (+)= grad_output[rows of g].T @ input[rows of g]."""
    tile_rows, tile_columns = tl.cdiv(out_features, HEIGHT), tl.cdiv(in_features, WIDTH)
    tiles = tile_rows * tile_columns
    group = tl.program_id(0) // tiles
    tile_row, tile_column = _tile_in_bands(tl.program_id(0) % tiles, tile_rows, tile_columns)
    start, end = _rows_of(ends, group, tokens)
    if squares is None:  # noqa: SIM102 (decided at compile time)
        if (start == end) & (overwrite == 0):
            return
    if addresses is None:
        gradient = gradients + group.to(tl.int64) * group_stride
    else:
        address = tl.load(addresses + group)
        if address == 0:
            return
        gradient = tl.multiple_of(address.to(gradients.dtype), ALIGNMENT)

    rows = (tile_row.to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT))[:, None]
    first = tile_column.to(tl.int64) * WIDTH
    columns = (first + tl.arange(0, WIDTH))[None, :]
    has_row, has_column = rows < out_features, columns < in_features
    starts = gradient + rows * row_stride
    steps = tl.arange(0, DEPTH)
    sums = tl.zeros([HEIGHT], tl.float32)
    # Tensor cores truncate their sum at each step. So the old value is added outside them, and a
    # long group goes in parts. A 16-bit gradient takes one part, to be rounded once.
    part = PART if gradient.dtype.element_ty == tl.float32 else end - start + 1
    for begin in tl.range(start, tl.maximum(end, start + 1), part, disable_licm=True):
        stop = tl.minimum(begin + part, end)
        left = grad_output + (begin + steps)[None, :] * grad_output_stride + rows
        right = input + (begin + steps)[:, None] * input_stride + columns
        total = tl.zeros([HEIGHT, WIDTH], tl.float32)
        for token in range(begin, stop, DEPTH):
            has_token = steps < tl.minimum(stop - token, DEPTH).to(tl.int32)
            a = tl.load(left, has_row & has_token[None, :], 0.0)
            b = tl.load(right, has_token[:, None] & has_column, 0.0)
            total = _add_product(a, b, total, PRECISION)
            left += DEPTH * tl.cast(grad_output_stride, tl.int64)
            right += DEPTH * tl.cast(input_stride, tl.int64)
        adds = (overwrite == 0) | (begin > start)
        sums = _add_to_rows(total, starts, has_row, first, in_features, column_stride, adds)
        tl.debug_barrier()  # the next part reads what this one stored
    if squares is not None:
        tl.store(squares + tl.program_id(0), tl.sum(sums))


@triton.jit(do_not_specialize=["tokens", "groups", "tile_rows"])
def grouped_multiply(
    input,
    matrices,
    bias,  # None, or contiguous
    ends,  # they do not fall
    output,  # contiguous
    tokens,
    groups,
    tile_rows,
    in_features,
    out_features,
    input_stride,
    group_stride,
    row_stride,
    column_stride,
    PRECISION: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """output[rows of g] = input[rows of g] @ matrices[g] + bias[g], and zeros past the last group.

    Group g's rows of tiles are numbered from `start // HEIGHT + g`. That leaves room for all of
    them, and at most one spare, so a program finds its group by counting, with no prefix sum.
    """
    tile_row, tile_column = _tile_in_bands(
        tl.program_id(0), tile_rows, tl.cdiv(out_features, WIDTH)
    )
    passed = tl.zeros([OFFSETS_AT_ONCE], tl.int32)
    for first in range(0, groups, OFFSETS_AT_ONCE):
        each = first + tl.arange(0, OFFSETS_AT_ONCE)
        its_end = tl.load(ends + each, each < groups, 0)
        passed += ((each < groups) & (its_end // HEIGHT + each < tile_row)).to(tl.int32)
    group = tl.sum(passed)
    is_group = group < groups
    start = tl.load(ends + group - 1, group > 0, 0).to(tl.int64)
    end = tl.where(is_group, tl.load(ends + group, is_group, 0).to(tl.int64), tokens)
    top = start + (tile_row - group - start // HEIGHT) * HEIGHT
    if top >= end:
        return

    rows = (top + tl.arange(0, HEIGHT))[:, None]
    columns = (tile_column.to(tl.int64) * WIDTH + tl.arange(0, WIDTH))[None, :]
    has_row, has_column = rows < end, columns < out_features
    steps = tl.arange(0, DEPTH)
    left = input + rows * input_stride + steps[None, :]
    right = matrices + group.to(tl.int64) * group_stride
    right += steps.to(tl.int64)[:, None] * row_stride + columns * column_stride
    total = tl.zeros([HEIGHT, WIDTH], tl.float32)
    for done in range(0, tl.where(is_group, in_features, 0), DEPTH):
        has_step = steps < in_features - done
        a = tl.load(left, has_row & has_step[None, :], 0.0)
        b = tl.load(right, has_step[:, None] & has_column, 0.0)
        total = _add_product(a, b, total, PRECISION)
        left += DEPTH
        right += DEPTH * tl.cast(row_stride, tl.int64)

    if bias is not None:
        biases = bias + group.to(tl.int64) * out_features + columns
        total += tl.load(biases, _mask_if(has_column, is_group), 0.0).to(tl.float32)
    result = _rounded(total, output.dtype.element_ty)
    tl.store(output + rows * out_features + columns, result, has_row & has_column)
