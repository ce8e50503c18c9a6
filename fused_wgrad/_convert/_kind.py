"""What `convert`, `unconvert` and `report` need to know about one kind of module."""

import abc
import functools
from dataclasses import dataclass
from types import MethodType
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

PARAMETRIZED = "it is parametrized, so autograd must see its gradients"


@dataclass(frozen=True)
class Options:
    """`convert`'s keywords."""

    fuse_compiled: bool = True
    fuse_loss: bool = False


class Kind(abc.ABC):
    """A layer or a whole model. A module may be of several kinds; parents are switched first."""

    @abc.abstractmethod
    def matches(self, module: nn.Module) -> bool:
        """Whether it is of this kind, switched or not."""

    def is_asked_for(self, options: Options) -> bool:
        """If not, `convert` restores the module, and says nothing of it."""
        return True

    @abc.abstractmethod
    def obstacle(self, module: nn.Module) -> str | None:
        """Why it cannot be switched. `verbose` prints this, and the report gives it as a reason."""

    @abc.abstractmethod
    def switch(self, module: nn.Module, options: Options) -> None:
        """In place. It may have been switched before, with other options."""

    @abc.abstractmethod
    def is_switched(self, module: nn.Module) -> bool: ...

    @abc.abstractmethod
    def restore(self, module: nn.Module) -> None:
        """Undoes `switch`."""

    def decline(self, module: nn.Module, obstacle: str) -> None:  # noqa: B027
        """In place of `switch`, where there is an obstacle."""

    def remark(self, module: nn.Module) -> str | None:
        """A line for the report, of what no parameter's reason would say."""
        return None

    def check(self, root: nn.Module, options: Options) -> None:  # noqa: B027
        """Raises, before anything is switched, if the options cannot be met on this model."""


class LayerKind(Kind):
    """A layer that is switched by giving it a class with another `forward`.

    That class finds `fuse_compiled` in its attribute `_fuses_compiled`.
    """

    fused: type[nn.Module]
    is_public = False  # if so, pickles may name `fused`

    @abc.abstractmethod
    def stock(self) -> type[nn.Module] | None:
        """The class to switch, or None if no model can hold one yet."""

    def matches(self, module: nn.Module) -> bool:
        stock = self.stock()
        return stock is not None and isinstance(module, stock)

    def obstacle(self, module: nn.Module) -> str | None:
        if has_replaced_forward(module) and not self.is_switched(module):
            return "its forward has been replaced"
        if not self.can_take_over(type(module).forward):
            return f"{type(module).__name__} has a forward of its own"
        if parametrize.is_parametrized(module):
            return PARAMETRIZED
        return None

    def can_take_over(self, forward: Any) -> bool:
        """Whether a class with this forward, switched or not, gives the same results with ours."""
        stock = self.stock()
        return stock is not None and forward in (stock.forward, self.fused.forward)

    def class_members(self, original: type) -> dict[str, Any]:
        """What the switched class of `original` has besides its bases."""
        return {}

    def is_switched(self, module: nn.Module) -> bool:
        return isinstance(module, self.fused)

    def switch(self, module: nn.Module, options: Options) -> None:
        if not self.is_switched(module):
            original: type = type(module)
            _set_class(module, self.fused_class(original))
        vars(module).update(_fuses_compiled=options.fuse_compiled)

    def restore(self, module: nn.Module) -> None:
        _set_class(module, self._stock_of(type(module)))
        vars(module).pop("_fuses_compiled", None)

    @functools.cache  # noqa: B019  (kinds live as long as the process)
    def fused_class(self, original: type) -> type[nn.Module]:
        stock = self.stock()
        assert stock is not None
        if original is stock and self.is_public:
            return self.fused

        def __reduce_ex__(module: nn.Module, protocol: int) -> tuple[Any, ...]:
            from . import _new_fused

            # Pickle finds classes by name, and this one has no name of its own.
            return _new_fused, (original,), module.__getstate__()

        is_stock_like = stock is not nn.Module and issubclass(self.fused, stock)
        bases = (original, self.fused) if is_stock_like else (self.fused, original)
        members = {"__reduce_ex__": __reduce_ex__, "_stock_class": original}
        return type(
            original.__name__,
            (self.fused,) if issubclass(self.fused, original) else bases,
            members | self.class_members(original),
        )

    def _stock_of(self, switched: type) -> type:
        if switched is self.fused:
            return self.stock() or switched
        if "_stock_class" in vars(switched):
            return switched._stock_class  # type: ignore[attr-defined]
        if issubclass(switched, self.fused) and switched.__module__.startswith("torch."):
            # FSDP or a parametrization has made a subclass since.
            bases = tuple(map(self._stock_of, switched.__bases__))
            return type(switched.__name__, bases, dict(vars(switched)))
        return switched


def has_replaced_forward(module: nn.Module) -> bool:
    return "forward" in vars(module) and _name_of_own_forward(module) is None


def _name_of_own_forward(module: nn.Module) -> str | None:
    """Where the instance holds its class's `forward`, as it does under accelerate's hooks."""
    name = "_old_forward" if "_hf_hook" in vars(module) else "forward"
    return name if vars(module).get(name) == MethodType(type(module).forward, module) else None


def _set_class(module: nn.Module, new: type) -> None:
    name = _name_of_own_forward(module)
    module.__class__ = new
    if name is not None:
        vars(module)[name] = MethodType(type(module).forward, module)
