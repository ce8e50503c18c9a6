"""Decides, during backward, where a parameter's gradient goes."""

import enum
import sys
import threading
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._build import _extension
from . import _ddp, _gradients, _megatron

Node = Any  # an autograd node

# torch.accelerator.current_stream, less the parsing of its argument. It runs twice a parameter.
_current_stream = torch._C._accelerator_getStream
_NO_LOCK = nullcontext()


class Route(enum.Enum):
    UNWANTED = enum.auto()  # this backward pass does not need the gradient
    ORDINARY = enum.auto()  # it must be returned to autograd


@dataclass(slots=True)
class InPlace:
    """A buffer to accumulate into, or to overwrite. Call `commit` after writing."""

    parameter: Tensor
    buffer: Tensor
    overwrite: bool
    is_main_grad: bool
    watch: _gradients.Watch | None = None

    def commit(self) -> Tensor | None:
        """Returns what autograd is to be given in place of the gradient."""
        if not self.is_main_grad:
            if self.overwrite:
                self.parameter.grad = self.buffer
            return None
        if self.watch is None:
            return _megatron.placeholder_gradient(self.parameter)
        self.watch.note_write(self.buffer)
        return None


def exclusive(parameter: Tensor, accumulator: Node) -> AbstractContextManager[object]:
    """To hold from `choose` to `commit`, in place of the lock that the accumulator would take.

    Backward runs CPU nodes on each thread that calls it, but a GPU's nodes on one thread, unless
    autograd's multithreading is off.
    """
    if accumulator is None or (not parameter.is_cpu and torch._C._is_multithreading_enabled()):
        return _NO_LOCK
    return accumulator.metadata.setdefault("fused_wgrad_lock", threading.RLock())


def choose(parameter: Tensor, accumulator: Node, grad_output: Tensor) -> InPlace | Route:
    """`accumulator` is the node that autograd would pass this parameter's gradient to."""
    if accumulator is None:
        return Route.UNWANTED
    if not parameter.is_leaf or _in_compiled_autograd():
        return Route.ORDINARY
    try:
        if not torch._C._will_engine_execute_node(accumulator):  # type: ignore[attr-defined]
            return Route.UNWANTED
    except RuntimeError:  # torch.autograd.grad asked for this very gradient
        return Route.ORDINARY
    if not parameter.requires_grad:  # frozen since the forward pass
        return Route.UNWANTED

    main_grad = _megatron.main_grad_of(parameter)
    if main_grad is not None:
        _ddp.refuse_main_grad(parameter)
    creates_graph = torch.is_grad_enabled()
    if creates_graph or parameter._backward_hooks or not is_plain(grad_output):
        return Route.ORDINARY

    if main_grad is not None:
        chosen = InPlace(parameter, main_grad, _megatron.overwrites(parameter), is_main_grad=True)
        if not _megatron.manages(parameter):
            chosen.watch = _gradients.watch(parameter)
            chosen.overwrite = chosen.overwrite or chosen.watch.stale
    elif (grad := parameter.grad) is not None:
        chosen = InPlace(parameter, grad, overwrite=False, is_main_grad=False)
    else:
        fresh = torch.empty_like(parameter, dtype=parameter.grad_dtype or parameter.dtype)
        chosen = InPlace(parameter, fresh, overwrite=True, is_main_grad=False)
    if not _can_take_product(chosen, grad_output.dtype):
        return Route.ORDINARY
    if parameter.is_cuda:
        _order_streams(accumulator, parameter)
    return chosen


def _in_compiled_autograd() -> bool:
    """It runs the graph in the engine's place, and the engine then says that no node will run."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return getattr(module, "in_compiled_autograd_region", False)


def is_plain(tensor: Tensor) -> bool:
    """False for subclasses, and for the wrappers that vmap and its kin put around tensors."""
    return (
        type(tensor) in _extension.PLAIN_TYPES
        and tensor.layout is torch.strided
        and torch._C._has_storage(tensor)
    )


def _can_take_product(chosen: InPlace, dtype: torch.dtype) -> bool:
    buffer = chosen.buffer
    if buffer.dtype is not torch.float32 and buffer.dtype is not dtype:
        return False
    if chosen.is_main_grad:
        return True
    # A .grad may be part of a graph, sparse, or an expanded view that was assigned to it.
    return not buffer.requires_grad and is_plain(buffer) and 0 not in buffer.stride()


class _LastWriter:
    """Makes a parameter's accumulator, and later writers, wait for the stream that last wrote.

    Autograd orders streams only along the gradients that it is given, and we give it none. Yet
    hooks on the accumulator, and whoever called backward, rely on that order.
    """

    def __init__(self, stream: torch.Stream) -> None:
        self.stream = stream

    def __call__(self, *_: object) -> None:
        current = _current_stream(self.stream.device_index)
        if current != self.stream:
            # A capture cannot wait for work outside it, which has ended before it began.
            if _is_capturing(self.stream) or not _is_capturing(current):
                current.wait_stream(self.stream)
            self.stream = current


def _is_capturing(stream: torch.Stream) -> bool:
    with stream:
        return torch.cuda.is_current_stream_capturing()


def _order_streams(accumulator: Node, parameter: Tensor) -> None:
    writer = accumulator.metadata.get("fused_wgrad")
    if writer is None:
        current, module = _current_stream(parameter.get_device()), _extension.if_loaded()
        own = None if module is None else module.accumulator_stream(parameter)
        if own is not None and own == current:
            return
        # Until now, any writer was on the accumulator's own stream.
        writer = accumulator.metadata["fused_wgrad"] = _LastWriter(own or current)
        accumulator.register_prehook(writer)
    writer()
