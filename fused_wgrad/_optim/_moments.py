"""AdamW's moments as a parameter's state has them: in torch's form, or in 8 bits."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .._kernels import _codec
from .._kernels._codec import BLOCK, Codes
from ._tensors import is_dtensor, local

# The names differ, since a distributed checkpoint would cast one form into the other's tensors.
WIDE = "exp_avg", "exp_avg_sq"
SCALES = "block_scales"
CODED = "exp_avg_8bit", "exp_avg_sq_8bit", SCALES

_first_blocks: dict[object, int] = {}


def is_coded(state: Mapping[str, Any]) -> bool:
    return CODED[0] in state


def exist(state: Mapping[str, Any]) -> bool:
    return WIDE[0] in state or CODED[0] in state


def suits_8_bits(parameter: Any) -> bool:
    if parameter.dtype is torch.float64 or is_lazy(parameter) or not _gains(parameter.shape):
        return False
    if not is_dtensor(parameter):
        return True
    # Whether a vector's shards are whole blocks would depend on the number of ranks.
    return parameter.dim() > 1 and _placements(parameter) == parameter.placements


@functools.cache
def _gains(shape: torch.Size) -> bool:
    """Not norms and biases, whose form would then depend on how they are sharded."""
    is_large = shape.numel() >= (2**16 if len(shape) == 1 else 2**12)
    return is_large and shape.numel() >= 8 * math.prod(_codec.scales_shape(shape))


def _placements(parameter: Any) -> tuple[Any, ...]:
    """The parameter's, but replicated where a shard would end inside a block."""
    return _block_placements(parameter.shape, parameter.placements, parameter.device_mesh.shape)


@functools.cache
def _block_placements(
    shape: torch.Size, placements: tuple[Any, ...], ranks: tuple[int, ...]
) -> tuple[Any, ...]:
    from torch.distributed.tensor import Replicate

    leading = len(_codec.scales_shape(shape)) - 1
    cuts_rows = [getattr(placement, "dim", -1) >= leading for placement in placements]
    parts = math.prod(n for n, cuts in zip(ranks, cuts_rows, strict=True) if cuts)
    is_last = all(getattr(placement, "dim", 0) <= leading for placement in placements)
    if is_last and (parts == 1 or (len(shape) == leading + 1 and shape[-1] % (parts * BLOCK) == 0)):
        return placements
    return tuple(Replicate() if cuts else p for p, cuts in zip(placements, cuts_rows, strict=True))


def first_block(scales: Any) -> int:
    """The place of a shard's first block in the whole tensor, from which its noise is drawn."""
    if not is_dtensor(scales):
        return 0
    mesh = scales.device_mesh
    key = scales.shape, scales.placements, mesh.shape, tuple(mesh.get_coordinate())
    if key not in _first_blocks:
        offsets = scales.__create_chunk_list__()[0].offsets
        _first_blocks[key] = sum(map(math.prod, zip(offsets, scales.stride(), strict=True)))
    return _first_blocks[key]


def placed(tensor: Any, parameter: Any) -> Tensor:
    """Contiguous, on the parameter's device, and in shards of whole blocks."""
    here = local(tensor).detach().to(local(parameter).device).contiguous()
    if not is_dtensor(parameter):
        return tensor if here.data_ptr() == tensor.data_ptr() else here
    if here.data_ptr() != local(tensor).data_ptr():
        tensor = _shard_of(here, tensor.shape, tensor.device_mesh, tensor.placements)
    placements = _placements(parameter)
    if tensor.placements == placements:
        return tensor
    return tensor.redistribute(parameter.device_mesh, placements).contiguous()


def _shard_of(here: Tensor, shape: tuple[int, ...], mesh: Any, placements: Any) -> Tensor:
    from torch.distributed.tensor import DTensor

    whole = torch.empty(shape, device="meta")
    return DTensor.from_local(here, mesh, placements, shape=whole.shape, stride=whole.stride())


def zeros(parameter: Any) -> dict[str, Tensor]:
    """8-bit moments."""
    shapes = parameter.shape, parameter.shape, _codec.scales_shape(parameter.shape)
    make: Any = functools.partial(torch.zeros, device=parameter.device)
    if is_dtensor(parameter):
        from torch.distributed.tensor import zeros as sharded_zeros

        layout = {"device_mesh": parameter.device_mesh, "placements": _placements(parameter)}
        make = functools.partial(sharded_zeros, **layout)
    return {n: make(s, dtype=d) for n, s, d in zip(CODED, shapes, _codec.DTYPES, strict=True)}


@torch.no_grad()
def to_8_bits(state: dict[str, Any], parameter: Tensor) -> None:
    if is_coded(state):
        replace(state, {name: placed(state[name], parameter) for name in CODED})
        return
    coded = zeros(parameter)
    average, square = (local(placed(state[name], parameter)) for name in WIDE)
    step = torch.as_tensor(state["step"]).to(average.device)
    for slab in _codec.slabs(Codes(*map(local, coded.values())), first_block(coded[SCALES])):
        slab.encode(slab.read(average).float(), slab.read(square).float(), step)
    replace(state, coded)


@torch.no_grad()
def to_32_bits(state: dict[str, Any], parameter: Tensor) -> None:
    if not is_coded(state):
        return
    coded = [placed(state[name], parameter) for name in CODED]
    wide = {name: torch.empty_like(coded[0], dtype=torch.float32) for name in WIDE}
    for slab in _codec.slabs(Codes(*map(local, coded))):
        for tensor, blocks in zip(wide.values(), slab.decode(), strict=True):
            slab.write(local(tensor), blocks)
    replace(state, wide)


def replace(state: dict[str, Any], moments: Mapping[str, Tensor]) -> None:
    state.update(moments)
    for name in {*WIDE, *CODED} - moments.keys():
        state.pop(name, None)
