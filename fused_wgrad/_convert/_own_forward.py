"""Linear layers and embeddings with another forward: a subclass's, or one set on the instance."""

import functools
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from .. import _torch_internals as internals
from .._build._extension import PLAIN_TYPES
from .._layers._embedding import Embedding
from .._layers._linear import FUSED_DTYPES, Linear
from .._layers._own_forward import run_fused
from ._kind import PARAMETRIZED, LayerKind, Options, has_replaced_forward


class OwnForward(nn.Module):
    """Marks a switched subclass. Each gets its own forward, with the original's signature."""

    # Set by `convert`.
    _stock_class: type[nn.Module]
    _fuses_compiled = True
    _fp8 = False

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript gets the stock class, around the same parameters."""
        stock = object.__new__(self._stock_class)
        vars(stock).update(self.__getstate__())
        return stock


class OwnForwardKind(LayerKind):
    fused = OwnForward

    def stock(self) -> type[nn.Module]:
        return nn.Module

    def matches(self, module: nn.Module) -> bool:
        for stock, ours in ((nn.Linear, Linear), (nn.Embedding, Embedding)):
            if isinstance(module, stock) and type(module).forward is not ours.forward:
                return type(module).forward is not stock.forward or has_replaced_forward(module)
        return False

    def obstacle(self, module: nn.Module) -> str | None:
        if parametrize.is_parametrized(module):
            return PARAMETRIZED
        weight = internals.local_shard(internals.own_parameters(module).get("weight"))
        if weight is None:
            return "its weight is not a parameter"
        if not (type(weight) in PLAIN_TYPES or nn.parameter.is_lazy(weight)):
            return f"its weight is a {type(weight).__name__}"
        return None if weight.dtype in FUSED_DTYPES else f"its weight is {weight.dtype}"

    def is_switched(self, module: nn.Module) -> bool:
        return "_fuses_compiled" in vars(module) or super().is_switched(module)

    def switch(self, module: nn.Module, options: Options) -> None:
        if not self.is_switched(module) and has_replaced_forward(module):
            # It holds the class's forward as it was, so another class would change nothing.
            wrapper = functools.partial(_run, module, module.forward)
            vars(module)["forward"] = functools.update_wrapper(wrapper, module.forward, updated=())
            vars(module)["_fuses_compiled"] = options.fuse_compiled
        super().switch(module, options)

    def restore(self, module: nn.Module) -> None:
        if getattr(wrapper := vars(module).get("forward"), "func", None) is _run:
            vars(module)["forward"] = wrapper.args[1]  # type: ignore[union-attr]
        super().restore(module)

    def class_members(self, original: Any) -> dict[str, Any]:
        @functools.wraps(original.forward)
        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return run_fused(self, original.forward, self, *args, **kwargs)

        members: dict[str, Any] = {"forward": forward}
        if _is_torchtitans(original):
            members["inplace_wgrad_accum"] = property(lambda _: False, _keep_for_later)
        return members


def _run(layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A frame for Dynamo to start in."""
    return run_fused(layer, forward, *args, **kwargs)


def _is_torchtitans(layer: type) -> bool:
    """Its plain layer hides the product in a Function, unless that option is off.

    The Function adds in place as we do, but refuses autocast and the compiler.
    """
    owner = next((base for base in layer.__mro__ if "_linear" in vars(base)), object)
    return owner.__module__.startswith("torchtitan.") and nn.Linear in owner.__bases__


def _keep_for_later(layer: nn.Module, value: bool) -> None:
    vars(layer)["inplace_wgrad_accum"] = value  # until `unconvert`
