"""What the autograd Function in csrc/linear.cpp asks of Python during backward."""

from torch import Tensor

from .._build import _extension
from .._grads import _ddp, _gradients, _ledger, _megatron
from .._grads._backward import parameter_gradients
from .._kernels import _reference
from .._torch_internals import running_node


def routine_main_grads(
    weight: Tensor, bias: Tensor | None
) -> tuple[Tensor | None, Tensor | None] | None:
    """The two `main_grad`s, with None for `.grad`, if they can be added to with nobody told."""
    if _ledger.any_open() or not _is_routine(weight) or not (bias is None or _is_routine(bias)):
        return None
    return getattr(weight, "main_grad", None), getattr(bias, "main_grad", None)


def _is_routine(parameter: Tensor) -> bool:
    if _megatron.has_a_say(parameter):
        return False
    main_grad = _gradients.main_grad_of(parameter)
    if main_grad is None:
        return True
    watch = _gradients.find_watch(parameter)
    return (
        watch is not None
        and type(main_grad) in _extension.PLAIN_TYPES
        and watch.has_noted(main_grad)
        and not _ddp.reduces(parameter)
    )


def gradients_of_running_node(
    input: Tensor, grad_output: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Every case that is not routine."""
    edges = running_node().next_functions
    accumulators = edges[1][0], None if bias is None else edges[2][0]
    return parameter_gradients(input, grad_output, weight, bias, *accumulators, 0, transposed)


def product_like(input: Tensor, grad_output: Tensor, weight: Tensor) -> Tensor:
    return _reference.product(input, grad_output, weight.dtype)
