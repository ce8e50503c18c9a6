"""Argument checks. Each raises before anything is written, naming the argument and its value."""

from collections.abc import Iterable, Sequence
from numbers import Real

import torch
from torch import Tensor

from .._build._extension import BACKENDS, KERNEL_DTYPES, PLAIN_TYPES, is_traced
from ._overlap import overlap, overlaps_itself, suspects

_FLOAT_DTYPES = (*KERNEL_DTYPES, torch.float64)

Named = tuple[str, Tensor]


def check_tensor(name: str, tensor: object, device: torch.device | None = None) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}: expected a tensor")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} is sparse or nested ({tensor.layout}): expected a dense tensor")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}: expected {device}, like the other tensors")


def is_sm_margin(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**31


def check_operands(
    input: Tensor, grad_output: Tensor, backend: str, sm_margin: int
) -> tuple[int, int]:
    """Returns the shape of their gradient."""
    check_tensor("input", input)
    check_tensor("grad_output", grad_output, input.device)
    if input.dtype not in _FLOAT_DTYPES:
        raise TypeError(f"input has dtype {input.dtype}: expected one of {_FLOAT_DTYPES}")
    if grad_output.dtype != input.dtype:
        raise TypeError(
            f"grad_output has dtype {grad_output.dtype}: expected input's, {input.dtype}"
        )
    input_shape, output_shape = tuple(input.shape), tuple(grad_output.shape)
    if not input_shape or not output_shape or input_shape[:-1] != output_shape[:-1]:
        raise ValueError(
            f"input has shape {input_shape} and grad_output has shape {output_shape}: expected "
            "(..., in_features) and (..., out_features), with the same leading dimensions"
        )
    if backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}: expected one of {BACKENDS}")
    if not is_sm_margin(sm_margin):
        raise ValueError(f"sm_margin is {sm_margin!r}: expected a number of SMs, zero or more")
    return output_shape[-1], input_shape[-1]


def check_gradient(name: str, gradient: Tensor, shape: tuple[int, ...], input: Tensor) -> None:
    check_tensor(name, gradient, input.device)
    if gradient.dtype is not torch.float32 and gradient.dtype is not input.dtype:
        raise TypeError(
            f"{name} has dtype {gradient.dtype}: expected torch.float32 or input's, {input.dtype}"
        )
    if gradient.shape != shape:
        raise ValueError(
            f"{name} has shape {tuple(gradient.shape)}: expected {shape}, from the features of "
            "grad_output and input"
        )


def check_sq_norm(sq_norm: Tensor, count: int, device: torch.device) -> None:
    check_tensor("sq_norm", sq_norm, device)
    if sq_norm.dtype != torch.float32:
        raise TypeError(f"sq_norm has dtype {sq_norm.dtype}: expected torch.float32")
    if sq_norm.numel() != count:
        raise ValueError(f"sq_norm has shape {tuple(sq_norm.shape)}: expected {count} element(s)")


def check_writable(outputs: Sequence[Named], inputs: Sequence[Named]) -> None:
    """No output may overlap itself, another output or an input."""
    for name, output in outputs:
        if overlaps_itself(output):
            raise ValueError(
                f"{name} overlaps itself: shape {tuple(output.shape)}, strides {output.stride()}"
            )
        if output.is_neg():
            raise ValueError(f"{name} is a lazily negated view, which cannot be written")
        if output.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError(f"{name} is an inference tensor, and inference mode is off")
    named = [*outputs, *inputs]
    real = {i: t for i, (_, t) in enumerate(named) if type(t) in PLAIN_TYPES and not t.is_meta}
    for first, second in suspects(real):
        if first < len(outputs) and overlap(real[first], real[second]):
            raise ValueError(f"{named[first][0]} overlaps {named[second][0]} in memory")


def check_wgrad(
    input: Tensor,
    grad_output: Tensor,
    main_grad: Tensor,
    bias_grad: Tensor | None,
    sq_norm: Tensor | None,
    backend: str,
    sm_margin: int,
) -> None:
    shape = check_operands(input, grad_output, backend, sm_margin)
    check_gradient("main_grad", main_grad, shape, input)
    outputs = [("main_grad", main_grad)]
    if bias_grad is not None:
        check_gradient("bias_grad", bias_grad, shape[:1], input)
        outputs.append(("bias_grad", bias_grad))
    if sq_norm is not None:
        check_sq_norm(sq_norm, 1, input.device)
        outputs.append(("sq_norm", sq_norm))
    check_writable(outputs, (("input", input), ("grad_output", grad_output)))


def as_list(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def as_unique_list(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """In order, with a tied parameter once."""
    return list({id(tensor): tensor for tensor in as_list(tensors)}.values())


def check_floating(name: str, tensors: Sequence[object]) -> None:
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}[{index}] is a {type(tensor).__name__}: expected a tensor")
        if not (tensor.is_floating_point() or tensor.is_complex()):
            raise TypeError(f"{name}[{index}] has dtype {tensor.dtype}: expected a floating one")


def check_inv_scale(inv_scale: object) -> None:
    if isinstance(inv_scale, Tensor):
        if inv_scale.numel() != 1:
            raise ValueError(f"inv_scale has shape {tuple(inv_scale.shape)}: expected one element")
    elif inv_scale is not None and not isinstance(inv_scale, Real):
        raise TypeError(f"inv_scale is {inv_scale!r}: expected a float or a one-element tensor")


def check_found_inf(found_inf: Tensor | None, device: torch.device | None) -> None:
    if found_inf is None:
        return
    check_tensor("found_inf", found_inf, device)
    if found_inf.dtype not in (torch.int32, torch.float32):
        raise TypeError(f"found_inf has dtype {found_inf.dtype}: expected int32 or float32")
    if found_inf.numel() != 1:
        raise ValueError(f"found_inf has shape {tuple(found_inf.shape)}: expected one element")


def check_max_norm(max_norm: float) -> float:
    if not float(max_norm) >= 0:
        raise ValueError(f"max_norm is {max_norm}: expected zero or more")
    return float(max_norm)


def checked_offsets(
    name: str, offsets: Tensor | Sequence[int], limit: int, device: torch.device
) -> Tensor:
    """`offsets` as a tensor. Their values are checked only if that needs no wait for a device."""
    if not isinstance(offsets, Tensor):
        offsets = torch.tensor(offsets, device="cpu", dtype=None if len(offsets) else torch.int64)
    check_tensor(name, offsets, None if offsets.is_cpu else device)
    if offsets.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} has dtype {offsets.dtype}: expected int32 or int64")
    if offsets.dim() != 1:
        raise ValueError(f"{name} has shape {tuple(offsets.shape)}: expected one dimension")
    if not offsets.is_cpu:
        return offsets.contiguous()
    offsets = offsets.long().contiguous()
    if is_traced(offsets) or len(offsets) == 0:
        return offsets
    if offsets[0] < 0 or offsets[-1] > limit or (offsets[1:] < offsets[:-1]).any():
        previous = torch.cat([offsets.new_zeros(1), offsets[:-1]])
        index = int(((offsets < previous) | (offsets > limit)).nonzero()[0])
        raise ValueError(
            f"{name}[{index}] is {int(offsets[index])}: expected a value from "
            f"{int(previous[index])} to {limit}"
        )
    return offsets
