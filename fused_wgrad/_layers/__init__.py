"""Thin autograd Functions, and the modules that call them."""

from ._grouped_linear import GroupedLinear
from ._linear import Linear, linear

__all__ = ["GroupedLinear", "Linear", "linear"]
