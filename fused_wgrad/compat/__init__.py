"""Stands in for the apex extensions that Megatron imports."""

from ._install import install

__all__ = ["install"]
