"""Multiplies a list of tensors by one number, in place or into another list."""

from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor

from .._build import _extension
from . import _checks, _reference

Tensors = Sequence[Tensor]


def check(sources: Tensors, destinations: Tensors, factor: float, found_inf: Tensor | None) -> None:
    if len(sources) != len(destinations):
        raise ValueError(
            f"there are {len(sources)} sources and {len(destinations)} destinations: expected as "
            "many of each"
        )
    if not isinstance(factor, Real):
        raise TypeError(f"factor is {factor!r}: expected a float")
    device = None
    outputs: list[_checks.Named] = []
    inputs: list[_checks.Named] = []
    for index, (source, destination) in enumerate(zip(sources, destinations, strict=True)):
        written = f"destinations[{index}]"
        _check_real(written, destination, device)
        device = destination.device
        outputs.append((written, destination))
        if source is destination:
            continue
        read = f"sources[{index}]"
        _check_real(read, source, device)
        if source.numel() != destination.numel():
            raise ValueError(
                f"{written} has {destination.numel()} elements: expected {source.numel()}, as in "
                f"{read}"
            )
        if not _same_elements(source, destination):
            inputs.append((read, source))
    _checks.check_found_inf(found_inf, device)
    if found_inf is not None:
        outputs.append(("found_inf", found_inf))
    _checks.check_writable(outputs, inputs)


def _check_real(name: str, tensor: Tensor, device: torch.device | None) -> None:
    _checks.check_tensor(name, tensor, device)
    if not tensor.is_floating_point():
        raise TypeError(f"{name} has dtype {tensor.dtype}: expected a floating one")


def _same_elements(a: Tensor, b: Tensor) -> bool:
    if a.data_ptr() != b.data_ptr() or a.dtype != b.dtype:
        return False
    alike = a.shape == b.shape and a.stride() == b.stride()
    return alike or (a.is_contiguous() and b.is_contiguous())


def scale(
    sources: Tensors, destinations: Tensors, factor: float, found_inf: Tensor | None = None
) -> None:
    """Sets `destinations[i]` to `sources[i] * factor`, computed in fp32 or wider and rounded once.

    The two of a pair may differ in dtype and shape, or be the same tensor. `found_inf` is set to 1
    if a source is not finite.
    """
    check(sources, destinations, factor, found_inf)
    if not sources or _run_kernel(list(sources), list(destinations), factor, found_inf):
        return
    for source, destination in zip(sources, destinations, strict=True):
        if not _run_kernel([source], [destination], factor, found_inf):
            _run_reference(source, destination, factor, found_inf)


def _run_kernel(
    sources: list[Tensor], destinations: list[Tensor], factor: float, found_inf: Tensor | None
) -> bool:
    """False, with nothing written, unless the kernel can pair all the elements as they lie."""
    return _extension.serves(sources[0]) and _extension.load().scale(
        sources, destinations, sources[0].device, float(factor), found_inf
    )


@torch.no_grad()
def _run_reference(
    source: Tensor, destination: Tensor, factor: float, found_inf: Tensor | None
) -> None:
    _reference.flag_non_finite(source, found_inf)
    wide = torch.float64 if torch.float64 in (source.dtype, destination.dtype) else torch.float32
    destination.copy_((source.to(wide) * float(factor)).reshape(destination.shape))
