"""Embeddings, attention, and our own layer of experts."""

from typing import Any

from torch import nn

from .._layers._attention import MultiheadAttention
from .._layers._embedding import Embedding, unfused_option
from .._layers._grouped_linear import GroupedLinear
from ._kind import LayerKind


class EmbeddingKind(LayerKind):
    fused = Embedding

    def stock(self) -> type[nn.Module]:
        return nn.Embedding

    def can_take_over(self, forward: Any) -> bool:
        """Ours goes under a subclass's forward, so one that scales the rows still does."""
        names = getattr(getattr(forward, "__code__", None), "co_names", ())
        return super().can_take_over(forward) or {"super", "forward"} <= set(names)

    def obstacle(self, module: nn.Module, parent: nn.Module | None) -> str | None:
        assert isinstance(module, nn.Embedding)
        option = unfused_option(module)
        return super().obstacle(module, parent) if option is None else f"it uses {option}"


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
