"""Averages `main_grad`s over the ranks that train the same parameters."""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor

from .._torch_internals import base_of
from . import _gradients, _ledger


class Averager:
    """Averaging is linear and leaves an average alone, so it may be done early, and again."""

    def __init__(self, group: "dist.ProcessGroup") -> None:
        self.group = group
        self.parameters: list[Tensor] = []
        self.is_current = False

    def add(self, parameter: Tensor) -> None:
        self.parameters.append(parameter)
        _gradients.watch(parameter).averager = self

    @torch.no_grad()
    def average(self) -> None:
        for parameter in self.parameters:
            _gradients.settle(parameter)
        _ledger.void_all()
        for buffer in self._buffers():
            dense = buffer.contiguous()
            dist.all_reduce(dense, group=self.group)
            torch.div(dense, self.group.size(), out=buffer)
        self.is_current = True

    def _buffers(self) -> list[Tensor]:
        """Whole flat buffers where they hold nothing else, and otherwise each `main_grad`."""
        by_base: dict[int, list[Tensor]] = defaultdict(list)
        for parameter in self.parameters:
            main_grad = parameter.main_grad  # type: ignore[attr-defined]
            by_base[id(base_of(main_grad))].append(main_grad)
        buffers = []
        for views in by_base.values():
            base = base_of(views[0])
            if base is not None and base.numel() == sum(map(_gradients.padded_size, views)):
                buffers.append(base)
            else:
                buffers += views
        return buffers

    def on_any_rank(self, flags: list[bool], device: torch.device) -> list[bool]:
        """A rank whose flags are all set knows the answer, and does not wait for it."""
        if all(flags):
            dist.all_reduce(
                torch.ones(len(flags), dtype=torch.int32, device=device), group=self.group
            )
            return flags
        counts = torch.tensor(flags, dtype=torch.int32, device=device)
        dist.all_reduce(counts, group=self.group)
        return counts.bool().tolist()
