"""An optimizer for 16-bit weights: fp32 master weights, stepped on `main_grad`."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _checks, _gradients, _norm


class MixedPrecisionOptimizer(torch.optim.Optimizer):
    """Runs `optimizer` on fp32 copies of its parameters, with gradients accumulated in fp32.

    It attaches a `main_grad` to each parameter, and takes `optimizer` over: from here on, step and
    zero this one.

    Args:
        max_norm: clip the gradients to this L2 norm before each step.

    Attributes:
        grad_norm: the norm that the last step measured before clipping, or None.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, *, max_norm: float | None = None) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(
                f"optimizer is a {type(optimizer).__name__}: expected a torch optimizer"
            )
        self._max_norm = None if max_norm is None else _checks.check_max_norm(max_norm)
        self.grad_norm: Tensor | None = None
        self._inner = optimizer
        self._pairs: list[tuple[Tensor, Tensor]] = []  # (parameter, master)
        self._buffers: list[Tensor] = []
        super().__init__([torch.empty(0)], optimizer.defaults)
        self.param_groups, self.state = optimizer.param_groups, optimizer.state
        for group in self.param_groups:
            self._adopt(group)

    def _adopt(self, group: dict[str, Any]) -> None:
        by_device = defaultdict(list)
        for parameter in group["params"]:
            by_device[parameter.device].append(parameter)
        self._buffers += map(_gradients.attach_main_grads, by_device.values())
        for index, parameter in enumerate(group["params"]):
            # Wide parameters need no copy: their master is another name for their memory.
            dtype = torch.promote_types(parameter.dtype, torch.float32)
            master = group["params"][index] = parameter.detach().to(dtype)
            self._pairs.append((parameter, master))
            if parameter in self.state:
                self.state[master] = {
                    name: value.to(dtype)
                    if torch.is_tensor(value) and value.dtype == parameter.dtype
                    else value
                    for name, value in self.state.pop(parameter).items()
                }

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        gradients = []
        for parameter, master in self._pairs:
            gradient = _gradients.whole_gradient(parameter) if parameter.requires_grad else None
            master.grad = None if gradient is None else gradient.to(master.dtype)
            if master.grad is not None:
                gradients.append(master.grad)
        if self._max_norm is not None:
            self.grad_norm = _norm.list_norms(gradients, 2.0).total
            _norm.clip_(gradients, self.grad_norm, self._max_norm)
        self._inner.step()
        copies = [pair for pair in self._pairs if pair[0].dtype != pair[1].dtype]
        if copies:
            torch._foreach_copy_([pair[0] for pair in copies], [pair[1] for pair in copies])
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Zeroes every `main_grad`, whichever `set_to_none` is: the buffers stay."""
        for buffer in self._buffers:
            buffer.zero_()
        for parameter, master in self._pairs:
            parameter.grad = master.grad = None
