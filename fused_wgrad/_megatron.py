"""The attributes through which Megatron and Transformer Engine hand a `main_grad` around."""

import torch
from torch import Tensor

_placeholders: dict[tuple[object, ...], tuple[Tensor, int]] = {}


def manages(parameter: Tensor) -> bool:
    return hasattr(parameter, "grad_added_to_main_grad")


def main_grad_of(parameter: Tensor) -> Tensor | None:
    """During backward. Megatron's FSDP makes the buffer only when asked."""
    if hasattr(parameter, "__fsdp_param__"):
        parameter.main_grad = parameter.get_main_grad()  # type: ignore[attr-defined]
    return getattr(parameter, "main_grad", None)


def overwrites(parameter: Tensor) -> bool:
    return bool(getattr(parameter, "overwrite_main_grad", False))


def placeholder_gradient(parameter: Tensor) -> Tensor | None:
    """Marks the gradient as added, and returns the zeros that Megatron's hook expects in `.grad`.

    One buffer serves all parameters of a shape. It is replaced if someone has written to it, or
    still holds it.
    """
    parameter.grad_added_to_main_grad = True  # type: ignore[attr-defined]
    if parameter.grad is not None:
        return None
    key = (parameter.shape, parameter.stride(), parameter.dtype, parameter.device)
    zeros, idle_uses = _placeholders.get(key, (None, 0))
    if zeros is None or zeros._version != 0 or _uses(zeros) != idle_uses:
        zeros = torch.zeros_like(parameter).data  # with a version of its own
        _placeholders[key] = zeros, _uses(zeros)
    return zeros.detach()  # autograd keeps a tensor that nobody else holds, and copies others


def _uses(tensor: Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
