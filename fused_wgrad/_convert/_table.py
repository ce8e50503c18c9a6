"""The kinds of module that we know."""

from ._causal_lm import CausalLMKind
from ._default_loss import DefaultLossKind
from ._experts import ExpertsKind
from ._kind import Kind
from ._own_forward import OwnForwardKind
from ._torch_layers import AttentionKind, Conv1DKind, EmbeddingKind, GroupedLinearKind, LinearKind

KINDS: tuple[Kind, ...] = (
    LinearKind(),
    OwnForwardKind(),
    Conv1DKind(),
    EmbeddingKind(),
    AttentionKind(),
    GroupedLinearKind(),
    ExpertsKind(),
    DefaultLossKind(),
    CausalLMKind(),
)
