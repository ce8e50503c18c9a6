"""Whether strided tensors share memory."""

import itertools
from collections.abc import Iterator

from torch import Tensor


def _dimensions(tensor: Tensor) -> list[tuple[int, int]]:
    """(stride in bytes, size) of each dimension that has more than one element, largest first."""
    size = tensor.element_size()
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    return sorted(((stride * size, count) for stride, count in pairs if count > 1), reverse=True)


def _reaches(low: int, high: int, dimensions: list[tuple[int, int]]) -> bool:
    """Whether some index, one for each dimension, gives an offset in [low, high]."""
    if not dimensions:
        return low <= 0 <= high
    (stride, count), inner = dimensions[0], dimensions[1:]
    if stride == 0:
        return low <= 0 <= high
    inner_extent = sum(step * (size - 1) for step, size in inner)
    first = max(0, -((inner_extent - low) // stride))
    last = min(count - 1, high // stride)
    return any(_reaches(low - i * stride, high - i * stride, inner) for i in range(first, last + 1))


def byte_range(tensor: Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    extent = sum(stride * (count - 1) for stride, count in _dimensions(tensor))
    return start, start + extent + tensor.element_size()


def overlap(a: Tensor, b: Tensor) -> bool:
    """Exact, so that interleaved views of one buffer are told apart."""
    if a.numel() == 0 or b.numel() == 0:
        return False
    # Counting b's indices down from its last element makes all the strides positive.
    merged: dict[int, int] = {}
    for stride, count in _dimensions(a) + _dimensions(b):
        merged[stride] = merged.get(stride, 1) + count - 1
    distance = byte_range(b)[1] - b.element_size() - a.data_ptr()
    low, high = distance - a.element_size() + 1, distance + b.element_size() - 1
    return _reaches(low, high, sorted(merged.items(), reverse=True))


def overlaps_itself(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    dimensions = _dimensions(tensor)
    for position, (stride, count) in enumerate(dimensions):
        # Can some steps along this dimension be undone by steps, either way, along the later ones?
        inner = dimensions[position + 1 :]
        back = sum(step * (size - 1) for step, size in inner) - stride
        steps = [(stride, count - 1), *((step, 2 * size - 1) for step, size in inner)]
        if _reaches(back, back, steps):
            return True
    return False


def suspects(tensors: dict[int, Tensor]) -> Iterator[tuple[int, int]]:
    """The keys of the pairs that may overlap, the lower first."""
    for run in _runs([(*byte_range(tensor), key) for key, tensor in tensors.items()]):
        parts, first = [run], tensors[run[0]]
        # Columns of one buffer span the same addresses, but not the same offsets within a row.
        for pitch in [stride for stride, _ in _dimensions(first) if stride]:
            parts = [p for part in parts for p in _split(part, tensors, first.data_ptr(), pitch)]
        for part in parts:
            yield from itertools.combinations(sorted(part), 2)


def _runs(ranges: list[tuple[int, int, int]]) -> list[list[int]]:
    """Of (start, end, key): the keys of each chain of two or more ranges that overlap."""
    runs: list[list[int]] = []
    covered = 0
    for start, end, key in sorted(ranges):
        if start >= covered:
            runs.append([])
        runs[-1].append(key)
        covered = max(covered, end)
    return [run for run in runs if len(run) > 1]


def _split(keys: list[int], tensors: dict[int, Tensor], origin: int, pitch: int) -> list[list[int]]:
    """`_runs`, of the tensors' addresses modulo `pitch`."""
    ranges = []
    for key in keys:
        tensor = tensors[key]
        start = (tensor.data_ptr() - origin) % pitch
        extent = sum(stride % pitch * (count - 1) for stride, count in _dimensions(tensor))
        if (end := start + extent + tensor.element_size()) > pitch:
            return [keys]
        ranges.append((start, end, key))
    return _runs(ranges)
