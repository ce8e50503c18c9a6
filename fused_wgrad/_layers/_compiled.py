"""The part of a compiled backward that `fuse_compiled` leaves to run time.

The graph holds no `main_grad`: the views of one flat buffer would look to the compiler like aliases
that share a version. The parameters are found through the running autograd node instead.
"""

import torch
from torch import Tensor

from .._build import _extension
from .._grads import _backward, _megatron
from .._grads._destination import Node

_NEEDS = "fuse_compiled=True needs a main_grad on each trained parameter and a plain backward()"


def accumulate(
    input: Tensor, grad_output: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool
) -> None:
    weight_accumulator = _accumulator_of(weight)
    bias_accumulator = None if bias is None else _accumulator_of(bias)
    with torch.no_grad():
        returned = _backward.parameter_gradients(
            input,
            grad_output,
            weight_accumulator.variable,
            bias_accumulator and bias_accumulator.variable,
            weight_accumulator,
            bias_accumulator,
            transposed=transposed,
        )
    if any(gradient is not None for gradient in returned):
        raise RuntimeError(
            f"{_NEEDS}, but the gradient of the layer whose weight has shape {tuple(weight.shape)} "
            "must go through autograd: for torch.autograd.grad, a hook, Megatron's DDP, or a "
            "main_grad of another dtype. Convert without fuse_compiled."
        )


def _accumulator_of(saved: Tensor) -> Node:
    """By the storage, since checkpointing hands back another tensor than the Parameter."""
    node: Node = torch._C._current_autograd_node()
    if node is not None and "fused_wgrad_leaves" not in node.metadata:
        leaves = (leaf for leaf, _ in node.next_functions if hasattr(leaf, "variable"))
        found: dict[object, Node] = {}
        for leaf in leaves:
            # Two parameters in the same memory cannot be told apart.
            place = _place(leaf.variable)
            found[place] = leaf if found.get(place, leaf) is leaf else None
        node.metadata["fused_wgrad_leaves"] = found
    accumulator = node and node.metadata["fused_wgrad_leaves"].get(_place(saved))
    described = f"a parameter of shape {tuple(saved.shape)}"
    if accumulator is None:
        raise RuntimeError(
            f"{_NEEDS}, but {described} cannot be found from the compiled backward, as happens "
            "under save_on_cpu or compiled autograd. Convert without fuse_compiled."
        )
    if _megatron.main_grad_of(accumulator.variable) is None:
        raise RuntimeError(
            f"{_NEEDS}, but {described} has no main_grad. Use attach_main_grads or "
            "MixedPrecisionOptimizer, or convert without fuse_compiled."
        )
    return accumulator


def _place(tensor: Tensor) -> object:
    if type(tensor) not in _extension.PLAIN_TYPES:
        return None
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape
