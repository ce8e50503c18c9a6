"""The kinds of module that we know."""

from ._kind import Kind
from ._linears import Conv1DKind, LinearKind

KINDS: tuple[Kind, ...] = (LinearKind(), Conv1DKind())
