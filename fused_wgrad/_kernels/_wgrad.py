"""The weight-gradient GEMM."""

import functools
import warnings

import torch
from torch import Tensor

from .._build import _extension
from .._torch_internals import is_zero_tensor
from . import _checks, _norm, _reference

_UNSUPPORTED, _PRODUCT_ONLY, _WITH_EXTRAS = range(3)  # the core's Outcome
# The core's Backend. For one gradient, the portable kernel is the library's.
_CORE_BACKENDS = {"auto": 0, "blaslt": 1, "portable": 1, "sm90": 2}

SM90_NEEDS = (
    "a Hopper GPU, bf16 or fp16 inputs, an fp32 main_grad, and in all three contiguous rows that "
    "start on 16-byte boundaries"
)


def wgrad_accumulate(
    input: Tensor,
    grad_output: Tensor,
    main_grad: Tensor,
    *,
    overwrite: bool = False,
    bias_grad: Tensor | None = None,
    sq_norm: Tensor | None = None,
    backend: str = "auto",
    sm_margin: int = 0,
) -> None:
    """Adds `grad_output.T @ input` to `main_grad`, in place, with no 16-bit rounding between.

    Args:
        input: `(..., in_features)`.
        grad_output: `(..., out_features)`, in the dtype of `input`.
        main_grad: `(out_features, in_features)`, in fp32 or the dtype of `input`.
        overwrite: replace `main_grad` and `bias_grad` without reading them.
        bias_grad: `(out_features,)`; the column sums of `grad_output` are added to it.
        sq_norm: one fp32 element; set to the sum of squares of the updated `main_grad`.
        backend: `"auto"`, `"blaslt"`, `"sm90"`, `"reference"`, or `"portable"` for what a GPU
            other than Hopper gets. A named one runs or raises.
        sm_margin: how many SMs to leave free, for communication.
    """
    if _extension.is_traced(input):
        torch.ops.fused_wgrad.wgrad_accumulate(
            input, grad_output, main_grad, bias_grad, sq_norm, overwrite, backend, sm_margin
        )
        return
    has_sum = accumulate(
        input, grad_output, main_grad, bias_grad, sq_norm, overwrite, backend, sm_margin
    )
    if sq_norm is not None and not has_sum:
        with torch.no_grad():
            sq_norm.copy_(_norm.sum_of_squares(main_grad, backend))


def accumulate(
    input: Tensor,
    grad_output: Tensor,
    main_grad: Tensor,
    bias_grad: Tensor | None = None,
    sq_norm: Tensor | None = None,
    overwrite: bool = False,
    backend: str = "auto",
    sm_margin: int = 0,
) -> bool:
    """As `wgrad_accumulate`, but sets `sq_norm` only if the GEMM can. Returns whether it did."""
    operands, overwrite = (input, grad_output, main_grad), bool(overwrite)
    outcome, fused_bias = _UNSUPPORTED, bias_grad
    module = _extension.if_loaded()
    is_named = type(backend) is str and backend in _CORE_BACKENDS
    if module is not None and is_named and _checks.is_sm_margin(sm_margin):
        chosen = _CORE_BACKENDS[backend]
        outcome = module.try_wgrad(*operands, bias_grad, sq_norm, overwrite, chosen, sm_margin)
    if outcome == _UNSUPPORTED:
        _checks.check_wgrad(*operands, bias_grad, sq_norm, backend, sm_margin)
        if (
            bias_grad is None
            or bias_grad.dtype is not torch.float32
            or not bias_grad.is_contiguous()
        ):
            fused_bias = None
        if (kernel := choose_kernel(*operands, backend)) is not None:
            module = _extension.load()
            outcome = module.wgrad(*operands, fused_bias, sq_norm, overwrite, kernel, sm_margin)
            if outcome == _UNSUPPORTED and backend != "auto":
                raise refusal(backend, *operands)
            if outcome == _UNSUPPORTED:
                _warn_of_no_algorithm()
    if outcome == _UNSUPPORTED:
        with torch.no_grad():
            _reference.wgrad(*operands, overwrite)
    if bias_grad is not None and (fused_bias is None or outcome != _WITH_EXTRAS):
        with torch.no_grad():
            _reference.bias_grad(grad_output, bias_grad, overwrite)
    return outcome == _WITH_EXTRAS


def choose_kernel(
    input: Tensor, grad_output: Tensor, main_grad: Tensor, backend: str
) -> int | None:
    """The core's number for the back end, or None where the reference is to run."""
    wanted = _extension.default_backend() if backend == "auto" else backend
    if wanted == "reference":
        return None
    plain = _extension.PLAIN_TYPES
    if not (_extension.takes(input) and type(grad_output) in plain and type(main_grad) in plain):
        if backend != "auto":
            raise refusal(backend, input, grad_output, main_grad)
        return None
    if input.numel() == 0 or grad_output.numel() == 0:
        return None
    # Autograd passes some gradients, such as sgn's, as zeros that have no memory behind them.
    if is_zero_tensor(input) or is_zero_tensor(grad_output):
        return None
    return _CORE_BACKENDS[wanted]


def refusal(
    backend: str,
    input: Tensor,
    grad_output: Tensor,
    main_grad: Tensor,
    needs: str = "fp32, fp16 or bf16 GPU tensors, and an algorithm",
) -> RuntimeError:
    needs = SM90_NEEDS if backend == "sm90" else needs
    named = {"input": input, "grad_output": grad_output, "main_grad": main_grad}
    seen = "; ".join(
        f"{name} is {tensor.dtype} {tuple(tensor.shape)} on {tensor.device}, with strides "
        f"{tensor.stride()} and offset {tensor.storage_offset()}"
        for name, tensor in named.items()
    )
    return RuntimeError(f"backend={backend!r} cannot run this call: it needs {needs}. Here {seen}")


@functools.cache
def _warn_of_no_algorithm() -> None:
    warnings.warn(
        "fused_wgrad: the GEMM library has no algorithm for one of the weight gradients. Such "
        "gradients are still accumulated, more slowly, by torch's own GEMM.",
        RuntimeWarning,
        stacklevel=4,
    )
