"""AdamW's moments in 8 bits, in PyTorch. csrc/core/multi_tensor/moments.cuh has the format.

It works on a slab at a time, so that no tensor is ever held whole in fp32.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 32
_SLAB = 2**18
_LEAST_LOG, _MOST_LOG = -126, 127
_LOG_MASK = 2**24 - 1
_INFINITE_UNIT = 0x7F80

# What the noise gains from one element to the next, and from one step to the next, out of 2^32.
_SQUARE_NOISE = 0xD1B54A33, 0x9E3779B9
_AVERAGE_NOISE = 0xABC98389, 0xBB67AE85
_MASTER_NOISE = 0x8CB92BA7, 0x6A09E667


class Codes(NamedTuple):
    """All are contiguous. A row is the dimensions that the last one of `scales` stands for."""

    average: Tensor
    square: Tensor
    scales: Tensor


DTYPES = torch.int8, torch.uint8, torch.int64


def scales_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A row is the fewest last dimensions that make whole blocks, but never a matrix's first."""
    leading = max(len(shape) - 1, 0)
    while leading > 1 and math.prod(shape[leading:]) % BLOCK:
        leading -= 1
    return (*shape[:leading], -(-math.prod(shape[leading:]) // BLOCK))


def are_possible(scales: Tensor) -> bool:
    bottom, top, unit = _fields(scales)
    in_range = (bottom <= top) & (top <= (_MOST_LOG - _LEAST_LOG) << 16)
    return bool((in_range & (unit >= 0) & (unit < _INFINITE_UNIT)).all())


def _fields(scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return scales & _LOG_MASK, scales >> 24 & _LOG_MASK, scales >> 48


class Slab(NamedTuple):
    """Whole rows, or whole blocks of one row. It reads and writes them as (blocks, BLOCK)."""

    codes: Codes
    rows: slice
    blocks: slice
    first_block: int  # in the whole tensor

    def _part(self, tensor: Tensor) -> Tensor:
        rows = tensor.view(math.prod(self.codes.scales.shape[:-1]), -1)
        return rows[self.rows, self.blocks.start * BLOCK : self.blocks.stop * BLOCK]

    def _scales(self) -> Tensor:
        return self.codes.scales.view(-1, self.codes.scales.shape[-1])[self.rows, self.blocks]

    def read(self, tensor: Tensor) -> Tensor:
        part = self._part(tensor)
        return pad(part, (0, -part.shape[1] % BLOCK)).view(-1, BLOCK)

    def write(self, tensor: Tensor, blocks: Tensor, unless: Tensor | None = None) -> None:
        part = self._part(tensor)
        _assign(part, blocks.view(len(part), -1)[:, : part.shape[1]], unless)

    def _noise(self, step: Tensor, strides: tuple[int, int]) -> Tensor:
        """32 bits for each element."""
        first = self.first_block * BLOCK % 2**32
        places = torch.arange(first, first + self._scales().numel() * BLOCK, device=step.device)
        return (places.view(-1, BLOCK) * strides[0] + step.long() * strides[1]) & 0xFFFFFFFF

    def _uniform(self, step: Tensor, strides: tuple[int, int], jump: Tensor | int = 0) -> Tensor:
        return (((self._noise(step, strides) + jump) & 0xFFFFFFFF) >> 9) * 2.0**-23

    def decode(self) -> tuple[Tensor, Tensor]:
        bottom, top, unit = _fields(self._scales().reshape(-1, 1))
        least, spacing = _grid(bottom, top)
        code = self.read(self.codes.square).float()
        root = torch.exp2(code * spacing + (least - spacing)) * (code != 0)
        return self.read(self.codes.average) * _unit_of(unit) * root, root * root

    def encode(
        self,
        average: Tensor,
        square: Tensor,
        step: Tensor,
        negligible: Tensor | float = 0.0,
        unless: Tensor | None = None,
    ) -> None:
        """A square below `negligible` becomes zero, once its average has."""
        is_kept = (square >= 2.0**_LEAST_LOG) & (square < 2.0**_MOST_LOG)
        is_kept &= (average != 0) | (square >= negligible)
        logs = square.log2()
        greatest = logs.where(is_kept, _LEAST_LOG).amax(1, keepdim=True)
        bottom, top = (
            (log * 2**16).floor().long() - _LEAST_LOG * 2**16
            for log in (logs.where(is_kept, greatest).amin(1, keepdim=True), greatest)
        )
        least, spacing = _grid(bottom, top)
        lower = ((logs / 2 - least) / spacing + 1).floor().clamp(1, 254)
        inv_root = torch.exp2(-(lower * spacing + (least - spacing)))
        noise = self._uniform(step, _SQUARE_NOISE, _square_jump(step))
        threshold = 1 + noise * (torch.exp2(2 * spacing) - 1)
        rounds_up = square * inv_root * inv_root > threshold
        ratio = (average * inv_root * torch.exp2(-spacing * rounds_up)).where(is_kept, 0)
        largest = ratio.abs().amax(1, keepdim=True) / 126.99
        unit = (largest.view(torch.int32).long() + 0xFFFF) >> 16
        counted = (ratio / _unit_of(unit)).where(_unit_of(unit) > 2.0**_LEAST_LOG, 0)
        code = (counted + (self._uniform(step, _AVERAGE_NOISE) - 0.5)).round()
        self.write(self.codes.average, code.to(torch.int8), unless)
        self.write(self.codes.square, (lower + rounds_up).where(is_kept, 0).byte(), unless)
        scales = self._scales()
        _assign(scales, (unit << 48 | top << 24 | bottom).view(scales.shape), unless)

    def split(self, master: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
        """A bf16 weight and its byte, from a master that it rounds to 24 bits."""
        bits = master.view(torch.int32).where(~master.isnan(), 0x7FC00000)
        bits = bits + (self._noise(step, _MASTER_NOISE) >> 24).int() + 0x8000
        return (bits >> 16).short().view(torch.bfloat16), ((bits >> 8 & 0xFF) - 128).to(torch.int8)


def _square_jump(step: Tensor) -> Tensor:
    jump = step.long() // 16 * _SQUARE_NOISE[1] & 0xFFFFFFFF
    for _ in range(2):
        jump = (jump ^ jump >> 16) * 0x2C1B3C6D & 0xFFFFFFFF
    return jump


def _assign(tensor: Tensor, value: Tensor, unless: Tensor | None) -> None:
    tensor.copy_(value if unless is None else tensor.where(unless, value))


def _grid(bottom: Tensor, top: Tensor) -> tuple[Tensor, Tensor]:
    """The log2 of a block's least root, and what each code adds to it."""
    return bottom * 2.0**-17 + _LEAST_LOG / 2, (top + 1 - bottom) * (2.0**-17 / 254)


def _unit_of(bits: Tensor) -> Tensor:
    return (bits << 16).int().view(torch.float32)


def slabs(codes: Codes, first_block: int = 0) -> Iterator[Slab]:
    if codes.scales.numel() == 0:
        return
    row_blocks = codes.scales.shape[-1]
    # A GPU needs larger ones to outlast their launches.
    most = _SLAB // BLOCK * (1 if codes.scales.is_cpu else 16)
    width = min(row_blocks, most)
    for row in range(0, codes.scales.numel() // row_blocks, height := most // width):
        for block in range(0, row_blocks, width):
            rows, blocks = slice(row, row + height), slice(block, block + width)
            yield Slab(codes, rows, blocks, first_block + row * row_blocks + block)
