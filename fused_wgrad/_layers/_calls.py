"""Which calls of a layer may record its fused backward. Any other makes stock's operations."""

import torch
from torch import Tensor, nn

from .. import _torch_internals as internals
from .._build import _autograd, _extension


def is_plain(tensor: Tensor) -> bool:
    """False for subclasses, and for the wrappers that vmap and its kin put around tensors."""
    return (
        type(tensor) in _extension.PLAIN_TYPES
        and tensor.layout is torch.strided
        and internals.has_storage(tensor)
    )


def is_eager_call(input: Tensor, weight: Tensor) -> bool:
    """A plain call that autograd records."""
    return torch.is_grad_enabled() and is_plain_call(input, weight)


def is_plain_call(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Eager, and on plain tensors, whether gradients are on or off."""
    are_plain = is_eager() and is_plain(input) and is_plain(weight) and not input.is_nested
    return are_plain and (bias is None or is_plain(bias))


def is_eager() -> bool:
    """Not traced or transformed, nor recorded for forward mode."""
    return (
        not torch.compiler.is_dynamo_compiling()
        and internals.allow_fusing()
        and not internals.in_functorch()
        and not internals.in_forward_mode()
        and not internals.in_jit_trace()
    )


def is_compiled_call(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Whether torch.compile is tracing a call on parameters, which its backward can find again."""
    return torch.is_grad_enabled() and is_traceable_call(input, weight, bias)


def is_traceable_call(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """The same, whether gradients are on or off."""
    return (
        torch.compiler.is_dynamo_compiling()
        and _can_trace()
        and type(input) in _extension.PLAIN_TYPES
        and not input.is_nested
        and type(weight) is nn.Parameter
        and (bias is None or type(bias) is nn.Parameter)
    )


def is_compiled_pass() -> bool:
    return torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled() and _can_trace()


@internals.asked_once_by_dynamo  # traced, it would add guards that every call must check
def _can_trace() -> bool:
    return not (
        internals.in_export()
        or internals.in_functorch()
        or internals.in_forward_mode()
        or internals.is_compiled_autograd_on()  # it runs a backward without its node
        or _autograd.load() is None
    )


def not_a_view(output: Tensor) -> Tensor:
    """A Function's views cannot be changed in place. The compiler drops the copy."""
    return output.clone() if _extension.is_traced(output) else output.detach()


# Called from code that Dynamo has given up on, they must not be compiled by themselves.
for _question in (
    is_eager_call,
    is_plain_call,
    is_eager,
    is_compiled_call,
    is_traceable_call,
    is_compiled_pass,
):
    internals.hide_from_dynamo(_question)
