"""A layer's checked options."""

from collections.abc import Callable
from dataclasses import dataclass

import torch.distributed as dist

from ._symmetric import SymmetricTransport
from ._transport import ProcessGroupTransport, Transport

SINGLE_GEMM = "single_gemm"

_TRANSPORTS: dict[str, Callable[["dist.ProcessGroup"], Transport]] = {
    "process_group": ProcessGroupTransport,
    "symmetric_memory": SymmetricTransport,
}


@dataclass(frozen=True)
class Plan:
    group: "dist.ProcessGroup"
    transport: Transport
    sequence_parallel: bool
    overlap: bool | str
    sm_margin: int
    chunks: int | None

    def __deepcopy__(self, memo: dict[int, object]) -> "Plan":
        return self  # a process group cannot be copied, and a layer's copy talks to the same ranks


def make_plan(
    group: "dist.ProcessGroup",
    transport: str,
    sequence_parallel: bool,
    overlap: bool | str,
    sm_margin: int,
    chunks: int | None,
) -> Plan:
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            f"group is {group!r}: expected a process group that this rank belongs to, such as "
            "torch.distributed.group.WORLD after init_process_group, or a 1-d DeviceMesh"
        )
    if transport not in _TRANSPORTS:
        raise ValueError(f"transport is {transport!r}: expected one of {tuple(_TRANSPORTS)}")
    if hasattr(overlap, "__bool__"):  # numbers and None have it, and a schedule's name has not
        overlap = bool(overlap)
    elif overlap != SINGLE_GEMM:
        raise ValueError(f"overlap is {overlap!r}: expected True, False or {SINGLE_GEMM!r}")
    elif not sequence_parallel or chunks is not None:
        raise ValueError(
            f"overlap is {overlap!r}, which needs sequence_parallel=True and no chunks"
        )
    if type(sm_margin) is not int or sm_margin < 0:
        raise ValueError(f"sm_margin is {sm_margin!r}: expected a number of SMs, zero or more")
    if chunks is not None and (type(chunks) is not int or chunks < 1):
        raise ValueError(f"chunks is {chunks!r}: expected None, or one or more")
    chosen = _TRANSPORTS[transport](group)
    return Plan(group, chosen, bool(sequence_parallel), overlap, sm_margin, chunks)
