"""The two kinds of linear layer: torch's, and Hugging Face's `Conv1D`."""

import sys

from torch import nn

from .._layers._linear import Linear, TransposedLinear
from ._kind import LayerKind, Options


class LinearKind(LayerKind):
    fused = Linear

    def stock(self) -> type[nn.Module]:
        return nn.Linear

    def obstacle(self, module: nn.Module, parent: nn.Module | None) -> str | None:
        if type(parent) is nn.MultiheadAttention:
            return "MultiheadAttention uses its weight without calling it"
        return super().obstacle(module, parent)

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
