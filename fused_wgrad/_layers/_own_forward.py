"""Runs a forward that is not stock's, and fuses the products and look-ups that use its weight."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import _torch_internals as internals
from . import _derived
from ._calls import is_eager, is_traceable_pass
from ._embedding import look_up
from ._linear import affine

_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_MMS = (torch.mm, Tensor.mm)
_ADDMMS = (torch.addmm, Tensor.addmm)
_GRADIENT_WATCHERS = (Tensor.register_hook, Tensor.retain_grad, Tensor.grad_fn.__get__)  # type: ignore[union-attr]


def run_fused(layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Another wrapper may still hold this after `unconvert`, which removes `_fuses_compiled`."""
    fuses_compiled = getattr(layer, "_fuses_compiled", None)
    fp8 = getattr(layer, "_fp8", False) and layer.training
    if torch.compiler.is_dynamo_compiling():
        fuses = fuses_compiled and is_traceable_pass()
    else:
        fuses = fuses_compiled is not None and is_eager()
    if not (fuses and (fp8 or torch.is_grad_enabled())):
        return forward(*args, **kwargs)
    mode = _FusingMode(layer, fp8)
    internals.even_in_checkpoint(_FusingMode.__enter__, mode)
    try:
        return forward(*args, **kwargs)
    finally:
        internals.even_in_checkpoint(_FusingMode.__exit__, mode, None, None, None)
        if mode.has_skipped and not torch.compiler.is_dynamo_compiling():
            for tensor in (t for t in mode.derived if t.requires_grad):  # the layer may keep one
                vars(tensor).update(register_hook=_refuse_hook, retain_grad=_refuse_hook)


class _FusingMode(TorchFunctionMode):
    def __init__(self, layer: nn.Module, fp8: bool) -> None:
        super().__init__()
        self.layer, self.fp8, self.recording = layer, fp8, _how_autograd_records()
        # What this call has made from the weight, and a fused product's gradient may skip.
        self.derived: tuple[Tensor, ...] = ()
        self.has_hook = self.has_skipped = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # Read now: a wrapper may have put another in its place. A parametrized layer has none.
        weight = internals.own_parameters(self.layer).get("weight")
        # Not in an autograd Function of its own, nor in a checkpoint, which is repeated without us.
        fuses = weight is not None and _how_autograd_records() == self.recording
        if fuses and (output := self._fuse(func, args, kwargs, weight)) is not None:
            return output
        is_of_derived = len(args) > 0 and self._is_derived(args[0])
        if func in _GRADIENT_WATCHERS:
            if is_of_derived and self.has_skipped:
                _refuse_hook()
            self.has_hook = self.has_hook or is_of_derived or torch.compiler.is_dynamo_compiling()
        if torch.compiler.is_dynamo_compiling() and func is Tensor.unflatten:
            func = torch.unflatten  # Dynamo cannot trace the method's own code
        output = func(*args, **kwargs)
        is_of_weight = is_of_derived or (len(args) > 0 and args[0] is weight)
        if fuses and is_of_weight and isinstance(output, Tensor) and output is not weight:
            self.derived += (output,)
        return output

    def _is_derived(self, value: Any) -> bool:
        return isinstance(value, Tensor) and any(value is tensor for tensor in self.derived)

    def _fuse(self, func: Any, args: Any, kwargs: dict[str, Any], weight: Any) -> Tensor | None:
        if func is F.embedding:  # which passes on its other arguments by name
            return look_up(*args, **kwargs) if args[1] is weight else None
        if (product := _as_linear(func, args, kwargs)) is None:
            return None
        input, given, bias, is_transposed = product
        if not (isinstance(input, Tensor) and isinstance(given, Tensor) and given.dim() == 2):
            return None
        own_bias = internals.own_parameters(self.layer).get("bias")
        bias = own_bias if bias is own_bias else bias  # Dynamo loses the class in an idle cast
        if given is weight:
            return affine(input, weight, bias, is_transposed, True, fp8=self.fp8)
        if self.has_hook:
            return None
        if torch.compiler.is_dynamo_compiling():  # which shows us no attribute, such as `.T`
            self.derived, self.has_skipped = (*self.derived, given), True
        elif not self._is_derived(given):
            return None
        elif _derived.is_transposed(given, weight) is not None:
            self.has_skipped = True
        matrix = given.t() if is_transposed else given
        return _derived.derived_linear(input, matrix, bias, weight, self.fp8)


def _refuse_hook(*_: object) -> None:
    raise RuntimeError(
        "this is a view or a cast of a layer's weight, whose gradient the layer's fused product "
        "skips, so a hook would miss it. Set the hook before the product, or on the weight."
    )


def _how_autograd_records() -> tuple[bool, Any]:
    hooks = None if torch.compiler.is_dynamo_compiling() else internals.saved_tensor_hooks()
    return torch.is_grad_enabled(), hooks


def _as_linear(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, Any, bool] | None:
    """A product's input, matrix and bias, and whether the matrix is `(in, out)`."""
    if func is F.linear:
        named = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        if "out" not in named:
            return named["input"], named["weight"], named.get("bias"), False
    if kwargs:
        return None
    if len(args) == 2 and (func in _MATMULS or (func in _MMS and args[0].dim() == 2)):
        return args[0], args[1], None, True
    if func in _ADDMMS and len(args) == 3 and (args[0].dim(), args[1].dim()) == (1, 2):
        return args[1], args[2], args[0], True
    if func is torch.einsum and len(args) == 3 and isinstance(args[0], str):
        operands, _, result = args[0].replace(" ", "").partition("->")
        rows, _, matrix = operands.partition(",")
        letters = rows.replace("...", "") + result[-1:]
        is_product = rows[-1:].isalpha() and result[-1:].isalpha() and rows[:-1] == result[:-1]
        if is_product and len(set(letters)) == len(letters) and args[2].dim() == 2:
            is_transposed = matrix == rows[-1] + result[-1]
            fits = args[1].shape[-1] == args[2].shape[int(not is_transposed)]  # it may broadcast
            if fits and (is_transposed or matrix == result[-1] + rows[-1]):
                return args[1], args[2], None, is_transposed
    return None


for _function in (run_fused, _FusingMode.__torch_function__):
    internals.hide_from_dynamo(_function)  # unless it traces the caller too
