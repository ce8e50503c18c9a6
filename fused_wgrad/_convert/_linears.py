"""The two kinds of linear layer: torch's, and Hugging Face's `Conv1D`."""

import sys

from torch import nn

from .._layers._linear import Linear, TransposedLinear
from ._kind import LayerKind, Options
from ._products import ProductKind


class LinearKind(LayerKind):
    fused = Linear
    is_public = True

    def stock(self) -> type[nn.Module]:
        return nn.Linear

    def matches(self, module: nn.Module) -> bool:
        return super().matches(module) and not ProductKind().matches(module)

    def is_switched(self, module: nn.Module) -> bool:
        return isinstance(module, Linear) or vars(module).get("cls_to_become") is Linear

    def switch(self, module: nn.Module, options: Options) -> None:
        if isinstance(module, nn.LazyLinear):
            module.cls_to_become = Linear
        super().switch(module, options)

    def restore(self, module: nn.Module) -> None:
        vars(module).pop("cls_to_become", None)
        super().restore(module)


class Conv1DKind(LayerKind):
    fused = TransposedLinear

    def stock(self) -> type[nn.Module] | None:
        # No model can hold one until transformers has been imported.
        return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
