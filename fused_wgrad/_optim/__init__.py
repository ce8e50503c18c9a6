"""Optimizers that keep fp32 master weights."""

from ._adamw import AdamW
from ._master_weights import MasterWeights

__all__ = ["AdamW", "MasterWeights"]
