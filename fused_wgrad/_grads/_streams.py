"""Keeps a gradient's writers and readers in order when they are on different streams.

Autograd orders streams only along the gradients that it is given, and we give it none. Yet hooks on
the accumulator, and whoever called backward, rely on that order.
"""

import torch
from torch import Tensor

from .._torch_internals import current_stream
from ._routes import accumulator_of, passive


@passive
class _LastWriter:
    """Makes a parameter's accumulator, and later writers, wait for the stream that last wrote."""

    def __init__(self, stream: torch.Stream) -> None:
        self.stream = stream

    def __call__(self, *_: object) -> None:
        current = current_stream(self.stream.device_index)
        if current != self.stream:
            # A capture cannot wait for work outside it, which has ended before it began.
            if _is_capturing(self.stream) or not _is_capturing(current):
                current.wait_stream(self.stream)
            self.stream = current


def _is_capturing(stream: torch.Stream) -> bool:
    with stream:
        return torch.cuda.is_current_stream_capturing()


def order_streams(parameter: Tensor, own: torch.Stream | None) -> None:
    """Call it before a write. `own` is the accumulator's stream, if that is known."""
    accumulator = accumulator_of(parameter)
    metadata: dict[str, _LastWriter] = accumulator.metadata  # type: ignore[assignment]
    if (writer := metadata.get(__name__)) is None:
        current = current_stream(parameter.get_device())
        if own is not None and own == current:
            return
        # Until now, any writer was on the accumulator's own stream.
        writer = metadata[__name__] = _LastWriter(own or current)
        accumulator.register_prehook(writer)
    writer()
