"""Switches a model's modules to the fused backward."""

from ._report import report
from ._switch import _new_fused as _new_fused  # pickles name it here
from ._switch import convert, unconvert
from ._trainer import configure_trainer

__all__ = ["configure_trainer", "convert", "report", "unconvert"]
