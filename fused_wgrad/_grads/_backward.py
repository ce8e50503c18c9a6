"""The gradients of a linear layer's weight and bias."""

from torch import Tensor

from ._destination import Destination, Node


def parameter_gradients(
    input: Tensor,
    grad_output: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    weight_accumulator: Node,
    bias_accumulator: Node = None,
    sm_margin: int = 0,
    transposed: bool = False,
) -> tuple[Tensor | None, Tensor | None]:
    """Adds them, and returns what backward is to return for the two."""
    with (
        Destination(weight, weight_accumulator, grad_output) as to_weight,
        Destination(bias, bias_accumulator, grad_output) as to_bias,
    ):
        to_weight.add_product(
            input, grad_output, to_bias, transposed=transposed, sm_margin=sm_margin
        )
    return to_weight.result, to_bias.result
