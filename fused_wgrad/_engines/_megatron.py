"""A `main_grad` that its owner sets by hand, by the protocol of Megatron and Transformer Engine.

Megatron's wrappers hook each parameter's accumulator. The hook needs something in `.grad`, and
discards it if `grad_added_to_main_grad` is set; its DDP adds it all the same under
`zero_out_wgrad`. The functions here, `manages` aside, are for use during backward.
"""

import gc
from collections import defaultdict

import torch
from torch import Tensor

from .._build import _autograd
from .._grads._routes import accumulator_of, passive
from .._torch_internals import running_pass, storage_users, version_of
from . import _bare_optimizers, _ddp

# For each kind of parameter: buffers of zeros, each with its storage's use count when idle.
_placeholders: dict[tuple[object, ...], list[tuple[Tensor, int]]] = defaultdict(list)


def manages(parameter: Tensor) -> bool:
    return hasattr(parameter, "grad_added_to_main_grad")


def _under_fsdp(parameter: Tensor) -> bool:
    return hasattr(parameter, "__fsdp_param__")


def _is_marked(parameter: Tensor) -> bool:
    return getattr(parameter, "grad_added_to_main_grad", False)


def main_grad_of(parameter: Tensor) -> Tensor | None:
    """Megatron's FSDP makes the buffer only when asked."""
    if _under_fsdp(parameter):
        parameter.main_grad = parameter.get_main_grad()  # type: ignore[attr-defined]
    return getattr(parameter, "main_grad", None)


def begin_write(parameter: Tensor) -> bool:
    """Before a layer writes a `main_grad` that was set by hand. Returns whether to overwrite it."""
    _refuse_ddp(parameter)
    if not _is_asked_to_overwrite(parameter):
        return False
    return _uses_of(parameter).overwritten_in != running_pass()  # only a weight's first use may


def end_write(parameter: Tensor) -> Tensor | None:
    """Marks the gradient as added, and returns the zeros that Megatron's hook expects, if due."""
    if _is_asked_to_overwrite(parameter):
        _uses_of(parameter).overwritten_in = running_pass()
    if not manages(parameter):
        _bare_optimizers.watch(parameter)
        return None
    parameter.grad_added_to_main_grad = True  # type: ignore[attr-defined]
    uses = _uses_of(parameter)
    is_first, uses.marked_in = uses.marked_in != running_pass(), running_pass()
    return _zeros_for(parameter) if is_first else None


def _refuse_ddp(parameter: Tensor) -> None:
    _ddp.watch()
    if _ddp.wrapper_of(parameter) is not None:
        gc.collect()  # a discarded wrapper lingers in reference cycles
    if _ddp.wrapper_of(parameter) is not None:
        raise RuntimeError(
            f"a parameter of shape {tuple(parameter.shape)} has a main_grad that was set by hand, "
            "and DistributedDataParallel reduces only .grad: each rank would train on its own "
            "gradient. Use fused_wgrad.attach_main_grads, or no main_grad."
        )


def _is_asked_to_overwrite(parameter: Tensor) -> bool:
    asked = getattr(parameter, "overwrite_main_grad", False)
    if _under_fsdp(parameter):
        # A sharded gradient gets an uninitialised bucket for each microbatch. An unsharded one
        # holds the earlier microbatches, whatever the attribute says.
        asked = getattr(getattr(parameter, "_gbuf", None), "is_data_distributed", asked)
        asked = asked and not _is_marked(parameter)
    return asked


@passive
class _Uses:
    """The backward passes that last wrote a parameter's `main_grad`; a hook on its accumulator."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.overwritten_in: int | None = None
        self.marked_in: int | None = None

    def __call__(self, gradients: tuple[Tensor | None]) -> tuple[Tensor | None] | None:
        """Saves an ordinary gradient, a tied embedding's say, that our mark would have dropped."""
        parameter, (gradient,) = self.parameter, gradients
        if self.marked_in == running_pass():
            # FSDP clears the mark whenever it gathers the weight, which may be between two uses.
            parameter.grad_added_to_main_grad = True  # type: ignore[attr-defined]
        if gradient is None or not _is_marked(parameter) or is_placeholder(gradient, parameter):
            return None
        if not getattr(parameter, "zero_out_wgrad", False):
            _refuse_uninitialised(parameter)
        elif not _under_fsdp(parameter):
            return None
        parameter.main_grad.add_(gradient.detach())  # type: ignore[attr-defined]
        return (_zeros_for(parameter),)


def _refuse_uninitialised(parameter: Tensor) -> None:
    """Their Functions keep these options on `ctx`, and with one on, return `torch.empty`."""
    options = "gradient_accumulation_fusion", "fuse_wgrad_accumulation"
    for node in _autograd.module.uses_of(parameter) if _autograd.module else ():
        if any(getattr(node, option, False) for option in options):
            raise RuntimeError(
                f"a weight of shape {tuple(parameter.shape)} is also used by a fused layer of "
                "Megatron's or Transformer Engine's, which returns uninitialised memory as its "
                "gradient. Set zero_out_wgrad = True on the weight, as Megatron does for tied ones."
            )


def _uses_of(parameter: Tensor) -> _Uses:
    # Kept on the accumulator: an attribute of the parameter would be pickled with it.
    accumulator = accumulator_of(parameter)
    metadata: dict[str, _Uses] = accumulator.metadata  # type: ignore[assignment]
    uses = metadata.get(__name__)
    if uses is None:
        uses = metadata[__name__] = _Uses(parameter)
        accumulator.register_prehook(uses)
    return uses


def _pool_for(parameter: Tensor) -> list[tuple[Tensor, int]]:
    return _placeholders[parameter.shape, parameter.stride(), parameter.dtype, parameter.device]


def _zeros_for(parameter: Tensor) -> Tensor | None:
    """Zeros for an empty `.grad`. Parameters of a shape take turns with the same buffer."""
    if parameter.grad is not None:
        return None
    pool = _pool_for(parameter)
    pool[:] = [entry for entry in pool if version_of(entry[0]) == 0]  # the others were written to
    zeros = next((zeros for zeros, idle in pool if storage_users(zeros) == idle), None)
    if zeros is None:
        zeros = torch.zeros_like(parameter).data  # with a version of its own
        pool.append((zeros, storage_users(zeros)))
    return zeros.detach()  # autograd keeps a tensor that nobody else holds, and copies others


def is_placeholder(gradient: Tensor, parameter: Tensor) -> bool:
    return (
        manages(parameter)
        and not gradient.is_sparse
        and any(
            zeros.data_ptr() == gradient.data_ptr() and version_of(zeros) == 0
            for zeros, _ in _pool_for(parameter)
        )
    )
