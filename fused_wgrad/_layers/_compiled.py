"""Lets `torch.compile` trace a layer's autograd Function, and still fuse its gradients.

Dynamo sees one operator for the layer. AOTAutograd traces through it, into the Function that eager
code runs. So the compiler fuses round the forward as usual, and its caches take the graph, which
they would not with a Function or an effect token in it.

The backward graph calls a second operator in place of the code that adds to the gradients, and
returns None for the parameters. That operator asks their slots at run time, as eager code does.
"""

import functools
import inspect
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .. import _torch_internals as internals
from .._build import _autograd, _extension
from .._norms._sharding import is_dtensor

Gradients = tuple[Tensor | None, Tensor | None]  # for a weight and a bias
Forward = TypeVar("Forward", bound=Callable[..., Tensor])
Backward = TypeVar("Backward", bound=Callable[..., Gradients])

# The compiler's caches know an operator by its name and arguments, not by what it traces into.
_PACKAGE = Path(__file__).parents[1]
_TRACED = sorted([*_PACKAGE.glob("_layers/*.py"), *_PACKAGE.glob("_kernels/*.py")])
_REVISION = zlib.crc32(b"".join(map(Path.read_bytes, _TRACED)))
_library = torch.library.Library("fused_wgrad", "FRAGMENT")


def _define(name: str, body: Callable[..., Any], rest: str, *tags: torch.Tag) -> Any:
    """An operator that takes `body`'s arguments, and then the `rest` of its schema."""

    def prototype() -> None: ...

    vars(prototype)["__signature__"] = inspect.signature(body).replace(return_annotation=None)
    arguments = torch.library.infer_schema(prototype, mutates_args=()).rpartition(") ->")[0]
    _library.define(f"{name}{arguments}, {rest}", tags=(torch.Tag.pt2_compliant_tag, *tags))
    return getattr(torch.ops.fused_wgrad, name).default


def forward_operator(name: str, body: Forward) -> Forward:
    """`body`, which applies a Function, for Dynamo to call."""
    operator = _define(name, body, "int revision) -> Tensor")
    _library.impl(name, lambda *arguments: body(*arguments[:-1]), "CompositeImplicitAutograd")

    def call(*arguments: Any) -> Tensor:
        return operator(*arguments, _REVISION)

    return cast(Forward, call)


def backward_operator(name: str, *, in_cpp: bool = False) -> Callable[[Backward], Backward]:
    """For a function of a weight, a bias and other operands, which adds to the two's gradients."""

    def decorate(body: Backward) -> Backward:
        rest = "Tensor? tangent, int call) -> ()"
        operator = _define(name, body, rest, torch.Tag.cudagraph_unsafe)
        torch.fx.node.has_side_effect(operator)
        torch.library.register_fake(operator, lambda *_: None, lib=_library)
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")

        def kernel(weight: Tensor | None, bias: Tensor | None, *operands: Any) -> None:
            assert _autograd.module is not None
            found = [_autograd.module.GraphInput(_leaf_of(saved)) for saved in (weight, bias)]
            with torch.no_grad():
                gradients = body(*(each.parameter for each in found), *operands[:-2])
            for each, gradient in zip(found, gradients, strict=True):
                each.hand_over(gradient)

        internals.hide_from_dynamo(kernel)
        if not in_cpp:
            _library.impl(name, kernel, "CompositeExplicitAutograd")

        @functools.wraps(body)
        def call(weight: Tensor | None, bias: Tensor | None, *operands: Any) -> Gradients:
            is_real = type(bias if weight is None else weight) in _extension.PLAIN_TYPES
            if is_real or not _record(operator, *internals.local_shards([weight, bias]), *operands):
                return body(weight, bias, *operands)
            return None, None

        return cast(Backward, call)

    return decorate


def _leaf_of(saved: Tensor | None) -> Tensor | None:
    """A graph saves only the local tensor of a DTensor."""
    if saved is not None and (node := internals.running_node()):
        for edge, _ in node.next_functions:
            leaf = getattr(edge, "variable", saved)
            if is_dtensor(leaf) and internals.local_shard(leaf).is_set_to(saved):
                return leaf
    return saved


def _record(operator: Any, *arguments: Any) -> bool:
    """Adds the call to the joint graph, if one is being traced and the parameters are its inputs.

    They are not inside `torch.cond` or a nested compile region, or once the graph has changed them.
    """
    graph, tangents = internals.joint_graph()
    if not tangents:
        return False
    # With a number of its own, the compiler cannot merge a call with an equal one.
    operator(*arguments, None, len(graph.nodes))
    node = next(node for node in reversed(graph.nodes) if node.target is operator)
    are_inputs = all(p is None or p.op == "placeholder" for p in node.args[:2])
    if not (are_inputs and node.is_impure()):  # a pure call would be dropped, with the gradient
        graph.erase_node(node)
        return False
    # A call that depends on no tangent, as after `round()`, would be moved into forward.
    node.update_arg(len(arguments), min(tangents, key=lambda tangent: tangent.meta["val"].dim()))
    return True
