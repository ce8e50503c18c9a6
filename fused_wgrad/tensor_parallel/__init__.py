"""Linear layers that are split over ranks, and hide their communication behind their GEMMs."""

from ._layers import ColumnParallelLinear, RowParallelLinear

__all__ = ["ColumnParallelLinear", "RowParallelLinear"]
