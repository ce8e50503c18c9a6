"""The weight gradients of a mixture of experts, whose tokens are sorted by expert."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from .._build import _extension
from . import _checks, _norm, _portable, _reference, _wgrad


def grouped_wgrad_accumulate(
    input: Tensor,
    grad_output: Tensor,
    main_grad: Tensor | Sequence[Tensor],
    offs: Tensor | Sequence[int],
    *,
    overwrite: bool = False,
    sq_norm: Tensor | None = None,
    backend: str = "auto",
    sm_margin: int = 0,
) -> None:
    """`wgrad_accumulate` for each group of consecutive tokens. On a GPU, one GEMM does them all.

    Args:
        main_grad: `(groups, out_features, in_features)`, or a list of one matrix for each group.
        offs: each group's end row. Rows past the last are ignored. Offsets on the host are checked.
            On the GPU they are clamped, and read there.
        sq_norm: fp32, one element for each group.
    """
    if _extension.is_traced(input):
        gradients = [main_grad] if isinstance(main_grad, Tensor) else list(main_grad)
        stacked, ends = isinstance(main_grad, Tensor), torch.as_tensor(offs)
        torch.ops.fused_wgrad.grouped_wgrad_accumulate(
            input, grad_output, gradients, stacked, ends, sq_norm, overwrite, backend, sm_margin
        )
        return
    offs = _checked(input, grad_output, main_grad, offs, sq_norm, backend, sm_margin)
    if len(offs) == 0:
        return
    sums = sq_norm if sq_norm is None or sq_norm.is_contiguous() else sq_norm.new_empty(len(offs))
    has_sums = _run(input, grad_output, main_grad, offs, overwrite, sums, backend, sm_margin)
    if sq_norm is not None and sums is not None:
        if not has_sums:
            sums = torch.stack([_norm.sum_of_squares(each.detach(), backend) for each in main_grad])
        if sums is not sq_norm:
            sq_norm.detach().copy_(sums.view(sq_norm.shape))


def _checked(
    input: Tensor,
    grad_output: Tensor,
    main_grad: Tensor | Sequence[Tensor],
    offs: Tensor | Sequence[int],
    sq_norm: Tensor | None,
    backend: str,
    sm_margin: int,
) -> Tensor:
    """Checks all arguments, and returns `offs` as a tensor."""
    shape = _checks.check_operands(input, grad_output, backend, sm_margin)
    offs = _checks.checked_offsets("offs", offs, input.shape[:-1].numel(), input.device)
    if isinstance(main_grad, Tensor):
        outputs, shape_of_each = [("main_grad", main_grad)], (len(offs), *shape)
    elif isinstance(main_grad, Sequence) and len(main_grad) == len(offs):
        outputs = [(f"main_grad[{index}]", each) for index, each in enumerate(main_grad)]
        shape_of_each = shape  # type: ignore[assignment]
    else:
        seen = (
            f"has {len(main_grad)} items"
            if isinstance(main_grad, Sequence)
            else f"is {main_grad!r}"
        )
        raise ValueError(f"main_grad {seen}: expected a gradient for each of {len(offs)} offs")
    for name, output in outputs:
        _checks.check_gradient(name, output, shape_of_each, input)
    if sq_norm is not None:
        _checks.check_sq_norm(sq_norm, len(offs), input.device)
        outputs.append(("sq_norm", sq_norm))
    _checks.check_writable(
        outputs, [("input", input), ("grad_output", grad_output), ("offs", offs)]
    )
    return offs


def _run(
    input: Tensor,
    grad_output: Tensor,
    main_grad: Tensor | Sequence[Tensor],
    offs: Tensor,
    overwrite: bool,
    sq_norm: Tensor | None,
    backend: str = "auto",
    sm_margin: int = 0,
) -> bool:
    """Returns whether a grouped kernel did it all, and so has set `sq_norm`."""
    gradients = [main_grad] if isinstance(main_grad, Tensor) else list(main_grad)
    wanted = _extension.default_backend() if backend == "auto" else backend
    operands = input, grad_output, gradients[0]
    if wanted in ("auto", "sm90") and _wgrad.choose_kernel(*operands, backend) is not None:
        alike = len({(type(each), each.dtype, each.stride()) for each in gradients}) == 1
        if alike and _extension.load().grouped_wgrad(
            input, grad_output, gradients, offs, sq_norm, bool(overwrite), sm_margin
        ):
            return True
        if backend == "sm90":
            raise _wgrad.refusal(backend, *operands)
    input, grad_output = _reference.as_rows(input), _reference.as_rows(grad_output)
    if _portable.takes(wanted, input, grad_output, *gradients):
        _portable.wgrad(input, grad_output, main_grad, offs, overwrite, sq_norm)
        return True
    if backend == "portable":
        raise _wgrad.refusal(backend, *operands, _portable.NEEDS)
    for group, rows in enumerate(group_rows(offs, len(input))):
        operands = input[rows], grad_output[rows], main_grad[group]
        _wgrad.accumulate(*operands, None, None, overwrite, backend, sm_margin)
    return False


def group_rows(offs: Tensor, tokens: int) -> list[slice]:
    """Reads the offsets, which waits for the GPU if they are there."""
    if tokens == 0:
        return [slice(0, 0)] * len(offs)
    if offs.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "offs is on the GPU, and this call must read it on the host, which graph capture "
            f"forbids. To do without, it needs the default back end, and {_portable.NEEDS}."
        )
    return [slice(*pair) for pair in pairwise([0, *_reference.clamped(offs, tokens).tolist()])]


def accumulate(
    input: Tensor,
    grad_output: Tensor,
    main_grad: Tensor,
    offs: Tensor,
    overwrite: bool,
    sq_norm: Tensor | None = None,
) -> bool:
    """For a layer's backward. Sets `sq_norm` only if the GEMM can, and returns whether it did."""
    # The fastest kernels need aligned rows, and repay a copy.
    input, grad_output = _reference.packed(input), _reference.packed(grad_output)
    shape = len(offs), grad_output.shape[1], input.shape[1]
    _checks.check_gradient("main_grad", main_grad, shape, input)
    if not (main_grad.is_contiguous() and offs.is_cuda and offs.is_contiguous()):
        offs = _checked(input, grad_output, main_grad, offs, sq_norm, "auto", 0)
    return _run(input, grad_output, main_grad, offs, overwrite, sq_norm)
