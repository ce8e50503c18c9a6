"""Which calls of a layer may record its fused backward. Any other makes stock's operations."""

import torch
from torch import Tensor, nn

from .. import _torch_internals as internals
from .._build import _autograd, _extension
from .._grads import _routes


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
    if are_plain and (bias is None or is_plain(bias)):
        return True
    if not torch.compiler.is_dynamo_compiling() and _routes.stock_calls:
        _routes.note_stock_call(weight, why_not_plain(input, weight, bias))
    return False


def why_not_plain(*tensors: Tensor | None) -> str:
    """In the words that `report` prints."""
    if internals.in_functorch():
        return "its layer ran under torch.func"
    if internals.in_forward_mode():
        return "its layer ran under forward-mode differentiation"
    for tensor in (tensor for tensor in tensors if tensor is not None):
        if type(tensor) not in _extension.PLAIN_TYPES:
            return f"its layer ran on a {type(tensor).__name__}"
        if tensor.is_nested or not is_plain(tensor):
            return "its layer ran on a nested or sparse tensor"
    return "its layer was being traced"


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
        is_traceable_pass()
        and type(input) in _extension.PLAIN_TYPES
        and not input.is_nested
        and type(weight) is nn.Parameter
        and (bias is None or type(bias) is nn.Parameter)
    )


def is_compiled_pass() -> bool:
    return torch.is_grad_enabled() and is_traceable_pass()


def is_traceable_pass() -> bool:
    return torch.compiler.is_dynamo_compiling() and _can_trace()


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
    is_traceable_pass,
):
    internals.hide_from_dynamo(_question)
