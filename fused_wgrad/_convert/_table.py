"""The kinds of module that we know."""

from ._causal_lm import CausalLMKind
from ._experts import ExpertsKind
from ._kind import Kind
from ._linears import Conv1DKind, LinearKind
from ._products import ProductKind
from ._torch_layers import AttentionKind, EmbeddingKind, GroupedLinearKind

KINDS: tuple[Kind, ...] = (
    LinearKind(),
    ProductKind(),
    Conv1DKind(),
    EmbeddingKind(),
    AttentionKind(),
    GroupedLinearKind(),
    ExpertsKind(),
    CausalLMKind(),
)
