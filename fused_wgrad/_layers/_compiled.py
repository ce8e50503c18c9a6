"""The part of a compiled backward that is left to run time.

The graph holds no gradient: the views of one flat buffer would look to the compiler like aliases
that share a version, and a `.grad` may not exist yet. The parameters are found through the running
autograd node instead.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.library import CustomOpDef, custom_op

from .._build import _extension
from .._engines import _megatron
from .._grads import _wide
from .._torch_internals import (
    asked_once_by_dynamo,
    hide_from_dynamo,
    is_compiled_autograd_on,
    keep_in_graph,
    keep_out_of_cuda_graphs,
    keep_under_compiled_autograd,
    running_node,
    running_pass,
    storage_id,
    tensor_hooks,
)
from ._destination import Destination, Formula, Kernel, Node

_NEEDS = "fuse_compiled=True needs a plain backward()"
_NO_CUDA_GRAPH = (torch.Tag.cudagraph_unsafe,)


def backward_operator(name: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """For one that adds to gradients: it is never dropped or merged, nor put in a CUDA graph.

    It can have no results, which torch 2.11 would unpack inside a CUDA graph. It is no `custom_op`,
    whose wrappers take the host longer than a launch does.
    """

    def when_traced(*_: object) -> None:
        keep_out_of_cuda_graphs(name)
        keep_under_compiled_autograd()

    def define(body: Callable[..., None]) -> Callable[..., None]:
        def kernel(*arguments: object) -> None:
            with torch.no_grad() if torch.is_grad_enabled() else nullcontext():
                body(*arguments)

        hide_from_dynamo(kernel)
        schema = torch.library.infer_schema(body, mutates_args=())
        torch.library.define(name, schema, tags=(torch.Tag.pt2_compliant_tag, *_NO_CUDA_GRAPH))
        torch.library.impl(name, "default", kernel)
        torch.library.register_fake(name, when_traced)
        keep_in_graph(name)
        return body

    return define


def output_operator(
    name: str, fake: Callable[..., Any]
) -> Callable[[Callable[..., Any]], CustomOpDef]:
    """For one that looks for the parameters. `fake` makes empty tensors like its results."""

    def define(body: Callable[..., Any]) -> CustomOpDef:
        operator = custom_op(name, torch.no_grad()(body), mutates_args=(), tags=_NO_CUDA_GRAPH)
        operator.register_fake(fake)
        return operator

    return define


class FusedDestination(Destination):
    """A saved parameter's, inside an operator that a compiled backward calls.

    The graph has no output for this gradient, so it raises unless it can be added in place.
    """

    def __init__(self, saved: Tensor, operand: Tensor, *, in_parts: bool = False) -> None:
        if (accumulator := find_accumulator(saved)) is None:
            raise RuntimeError(
                f"{_NEEDS}, but a parameter of shape {tuple(saved.shape)} cannot be found from the "
                "compiled backward, as happens under save_on_cpu or compiled autograd. Convert "
                "without fuse_compiled."
            )
        super().__init__(accumulator.variable, accumulator, operand, in_parts=in_parts)

    def __enter__(self) -> Destination:
        super().__enter__()
        parameter = self._parameter
        if self.wanted and (self.obstacle is not None or _megatron.manages(parameter)):
            self.__exit__()
            raise RuntimeError(
                f"{_NEEDS}, but the gradient of a parameter of shape {tuple(parameter.shape)} must "
                f"go through autograd: {self.obstacle or 'Megatron waits for it there'}. Convert "
                "without fuse_compiled."
            )
        return self


@asked_once_by_dynamo
def has_hooks(parameter: Tensor) -> bool:
    """Such as one that masks an embedding's rows. It must be shown the gradient."""
    return bool(tensor_hooks(parameter))


def goes_round_the_graph(parameter: Tensor) -> bool:
    """A graph would return a 16-bit gradient for this parameter's fp32 one.

    Under compiled autograd there is no way round, since no node leads to the parameter.
    """
    is_narrow = parameter.dtype in (torch.bfloat16, torch.float16)
    return is_narrow and _wide.may_be_wide(parameter) and not is_compiled_autograd_on()


def deliver(
    saved: Tensor,
    operand: Tensor,
    kernel: Kernel,
    formula: Formula,
    fuse: bool,
    *,
    partial: bool = False,
    in_parts: bool = False,
) -> None:
    """`Destination.add_with`, in such an operator.

    Unless it must `fuse`, the graph also has an output for this gradient, from `graph_output`.
    """
    if fuse:
        with FusedDestination(saved, operand, in_parts=in_parts) as to:
            to.add_with(kernel, formula, partial=partial)
    elif (accumulator := find_accumulator(saved)) is not None:
        with Destination(accumulator.variable, accumulator, operand, in_parts=in_parts) as to:
            to.add_with(kernel, formula, partial=partial)
        if to.result is not None:
            hand_to_autograd(accumulator, to.result)


def graph_output(saved: Tensor, formula: Formula) -> Tensor:
    """Zeros, since `deliver` has taken the gradient round the graph, which would round it.

    Only where the parameter cannot be found is it the gradient itself.
    """
    output = saved.new_empty(saved.shape)
    is_found = find_accumulator(saved) is not None
    return output.zero_() if is_found else output.copy_(formula(torch.float32))


def like_parameters(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Empty outputs for the two. An operator cannot return None."""
    for_bias = weight.new_empty(0) if bias is None else bias.new_empty(bias.shape)
    return weight.new_empty(weight.shape), for_bias


def hand_to_autograd(accumulator: Node, gradient: Tensor) -> None:
    """Adds to what the running backward returns for a parameter, past the graph's 16-bit output."""
    node, this_pass = running_node(), running_pass()
    index = [leaf for leaf, _ in node.next_functions].index(accumulator)

    def add(returned: tuple[Tensor, ...], _: object) -> tuple[Tensor, ...]:
        handle.remove()
        if running_pass() != this_pass:  # that one raised
            return returned
        total = (returned[index] + gradient).to(returned[index].dtype)
        return (*returned[:index], total, *returned[index + 1 :])

    handle = node.register_hook(add)


def find_accumulator(saved: Tensor) -> Node:
    """By the storage, since checkpointing hands back another tensor than the Parameter."""
    if (node := running_node()) is None:
        return None
    if (found := node.metadata.get("fused_wgrad_leaves")) is None:
        found = {}
        for leaf, _ in node.next_functions:
            if hasattr(leaf, "variable"):
                # Two parameters in the same memory cannot be told apart.
                place = _place(leaf.variable)
                found[place] = leaf if found.get(place, leaf) is leaf else None
        node.metadata["fused_wgrad_leaves"] = found
    return found.get(_place(saved))


def _place(tensor: Tensor) -> object:
    if type(tensor) not in _extension.PLAIN_TYPES:
        return None
    return storage_id(tensor), tensor.storage_offset(), tensor.shape
