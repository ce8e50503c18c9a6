"""Which calls of a layer may record its fused backward. Any other makes stock's operations."""

import torch
from torch import Tensor, nn

from .. import _torch_internals as internals
from ._destination import is_plain


def is_eager_call(input: Tensor, weight: Tensor) -> bool:
    """In an eager pass, and on plain tensors."""
    return is_eager_pass() and is_plain(input) and is_plain(weight) and not input.is_nested


def is_eager_pass() -> bool:
    """Eager, and recorded for reverse mode alone."""
    return (
        not torch.compiler.is_dynamo_compiling()
        and torch.is_grad_enabled()
        and internals.allow_fusing()
        and not internals.in_functorch()
        and not internals.in_forward_mode()
        and not internals.in_jit_trace()
    )


def is_plain_call(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """`is_eager_call`, whether gradients are on or off: for a layer with a forward of our own."""
    if torch.compiler.is_dynamo_compiling():
        return False
    with torch.enable_grad():
        return is_eager_call(input, weight) and (bias is None or is_plain(bias))


def is_compiled_call(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Whether torch.compile is tracing a call on parameters, which its backward can find again."""
    return (
        torch.compiler.is_dynamo_compiling()
        and torch.is_grad_enabled()
        and internals.allow_fusing()
        and not internals.in_export()
        and not internals.in_functorch()
        and not internals.in_forward_mode()
        and not input.is_nested
        and type(weight) is nn.Parameter
        and (bias is None or type(bias) is nn.Parameter)
    )


# Called from code that Dynamo has given up on, they must not be compiled by themselves.
internals.hide_from_dynamo(is_eager_call)
internals.hide_from_dynamo(is_plain_call)
internals.hide_from_dynamo(is_compiled_call)
