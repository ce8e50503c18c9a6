"""The fp32 copy of a parameter that an optimizer steps."""

import torch
from torch import Tensor

from .._grads import _writes


class Master:
    """`value` is a copy once a 16-bit parameter is trained, and otherwise shares its memory."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.value = parameter.detach()
        self._kind = parameter.dtype, parameter.device, parameter.shape
        self._stamp: object = None  # of the parameter, when it was last known to match

    @property
    def is_copy(self) -> bool:
        return self.value.dtype is not self._kind[0]

    def widen(self) -> None:
        if self.value.element_size() < 4:
            self.value.data = self.parameter.detach().float()

    def load(self, saved: Tensor) -> None:
        self.widen()
        self.value.copy_(saved)
        self._stamp = None

    def check(self) -> None:
        kind = self.parameter.dtype, self.parameter.device, self.parameter.shape
        if kind != self._kind:
            raise RuntimeError(
                f"a parameter was {self._kind} when the optimizer was built, and is now {kind}. "
                "Cast and move the model first, and build the optimizer after."
            )

    def current(self) -> Tensor:
        """The copy, except where someone else has changed the parameter: there that one wins."""
        parameter = self.parameter.detach()
        if not _writes.is_captured(parameter) and self._stamp == _writes.stamp(parameter):
            return self.value
        return torch.where(self.value.to(parameter.dtype) == parameter, self.value, parameter)

    def refresh(self) -> None:
        if self.is_copy:
            if (current := self.current()) is not self.value:
                self.value.copy_(current)
        elif not self.value.is_set_to(self.parameter):  # its .data was assigned
            self.value.data = self.parameter.detach()


def publish(masters: list[Master]) -> None:
    """Rounds the copies into their parameters."""
    copies = [master for master in masters if master.is_copy]
    if copies:
        torch._foreach_copy_([m.parameter for m in copies], [m.value for m in copies])
    for master in copies:
        master._stamp = _writes.stamp(master.parameter)
