"""Thin autograd Functions, and the modules that call them."""

from ._grouped_linear import GroupedLinear, grouped_linear
from ._linear import Linear, linear
from ._loss import linear_cross_entropy

__all__ = ["GroupedLinear", "Linear", "grouped_linear", "linear", "linear_cross_entropy"]
