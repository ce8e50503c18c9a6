"""Casts a layer's operands as autocast would, but keeps the weight's cast out of autograd."""

import torch
from torch import Tensor

from .._build import _extension
from .._torch_internals import einsum


def autocast_dtype(weight: Tensor) -> torch.dtype | None:
    device = "cuda" if weight.is_cuda else weight.device.type
    # Dynamo cannot trace the question for the two usual devices, and need not.
    available = device in ("cuda", "cpu") or torch.amp.is_autocast_available(device)
    if available and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matrix product would take it."""
    dtype = autocast_dtype(tensor)
    return dtype if dtype is not None and tensor.dtype in _extension.KERNEL_DTYPES else tensor.dtype


def autocast_operands(input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The two as autocast would cast them. No gradient flows through the weight's cast."""
    dtype = autocast_dtype(weight)
    if dtype is None:
        return input, weight.detach()
    if input.dtype is not dtype and input.dtype in _extension.KERNEL_DTYPES:
        input = input.to(dtype)
    if weight.dtype is dtype or weight.dtype is torch.float64:
        return input, weight.detach()
    # This einsum is the identity, but autocast casts for it through its cache. So a weight that is
    # used twice is cast and kept once, as in stock PyTorch.
    operand = einsum("...->...", (weight,)).detach()
    return input, operand if operand.dtype is dtype else operand.to(dtype)
