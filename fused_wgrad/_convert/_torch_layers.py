"""The kinds of layer that are switched by their class alone."""

import sys
from typing import Any

from torch import nn

from .._layers._attention import MultiheadAttention
from .._layers._embedding import Embedding, unfused_option
from .._layers._grouped_linear import GroupedLinear
from .._layers._linear import Linear, TransposedLinear
from ._kind import LayerKind, Options
from ._own_forward import OwnForwardKind


class LinearKind(LayerKind):
    fused = Linear
    is_public = True

    def stock(self) -> type[nn.Module]:
        return nn.Linear

    def matches(self, module: nn.Module) -> bool:
        return super().matches(module) and not OwnForwardKind().matches(module)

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


class EmbeddingKind(LayerKind):
    fused = Embedding

    def stock(self) -> type[nn.Module]:
        return nn.Embedding

    def matches(self, module: nn.Module) -> bool:
        return super().matches(module) and not OwnForwardKind().matches(module)

    def obstacle(self, module: nn.Module) -> str | None:
        assert isinstance(module, nn.Embedding)
        option = unfused_option(module)
        return super().obstacle(module) if option is None else f"it uses {option}"


class AttentionKind(LayerKind):
    fused = MultiheadAttention

    def stock(self) -> type[nn.Module]:
        return nn.MultiheadAttention

    def class_members(self, original: type) -> dict[str, Any]:
        return {"__module__": original.__module__}  # by which torch.fx knows not to look inside


class GroupedLinearKind(LayerKind):
    """It is fused already, and only takes the options."""

    fused = GroupedLinear
    is_public = True

    def stock(self) -> type[nn.Module]:
        return GroupedLinear
