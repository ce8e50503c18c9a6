"""What really happened to each parameter's gradient, and why."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from .. import _torch_internals as internals
from .._build._extension import PLAIN_TYPES
from .._engines import _megatron
from .._grads import _routes
from . import _fp8
from ._kind import Options
from ._switch import known_modules
from ._table import KINDS

_NOT_RUN_FUSED = (
    "its layer ran under torch.func, on a tensor subclass, or compiled with fuse_compiled=False, "
    "or the parameter was used without calling the layer"
)
_ALSO_ELSEWHERE = "autograd added to it as well: another operation uses it"


class Report:
    """What `report` yields. `str()` gives the table."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._sizes: dict[str, int] = {}
        self._added_in_place: set[str] = set()
        self._through_autograd: set[str] = set()
        self._reasons: dict[str, str] = {}
        self._remarks: dict[str, None] = {}
        self._seen: dict[int, tuple[Tensor, str | None]] = {}  # with its name, if it is ours
        self._hooks = ExitStack()

    @property
    def fused_share(self) -> float:
        """Of the elements that got a gradient, those always added to in place."""
        total = self._elements(self._added_in_place | self._through_autograd)
        return self._elements(self._added_in_place - self._through_autograd) / max(total, 1)

    def __str__(self) -> str:
        reached = self._added_in_place | self._through_autograd
        if not reached:
            lines = ["No parameter got a gradient: run a backward pass inside the block."]
        else:
            lines = [
                f"Fused: {self.fused_share:.1%} of {self._elements(reached):,} elements, in "
                f"{len(reached - self._through_autograd)} of {len(reached)} parameters"
            ]
        by_reason = defaultdict(list)
        for name in self._sizes:
            if name in self._through_autograd:
                by_reason[f"Not fused, because {self._reason(name)}"].append(name)
            elif reached and name not in reached:
                by_reason["Got no gradient"].append(name)
        width = max(map(len, self._sizes), default=0)
        for reason, names in by_reason.items():
            lines.append(f"{reason}:")
            lines += (f"  {name:<{width}}  {self._sizes[name]:>13,}" for name in names)
        return "\n".join([*lines, *self._remarks])

    def _elements(self, names: set[str]) -> int:
        return sum(self._sizes[name] for name in names)

    def _reason(self, name: str) -> str:
        if name not in self._reasons:
            return _why_autograd(self._module, name, name in self._added_in_place)
        return self._reasons[name]

    def _watch_parameters(self) -> None:
        """Again whenever a stranger turns up: FSDP puts others in their place during a pass."""
        for name, parameter in self._module.named_parameters():
            if id(parameter) in self._seen or not parameter.requires_grad:
                continue
            if nn.parameter.is_lazy(parameter):
                continue
            self._seen[id(parameter)] = parameter, name
            self._sizes.setdefault(name, parameter.numel())
            watcher = functools.partial(self._note_autograd, name)
            self._hooks.enter_context(_routes.watching_autograd(parameter, watcher))
            if type(parameter) not in PLAIN_TYPES:  # FSDP fills a shard's .grad by itself
                hook = functools.partial(self._note_shard, name)
                self._hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))

    def _note(self, parameter: Tensor, obstacle: str | None) -> None:
        if id(parameter) not in self._seen:
            self._watch_parameters()
        _, name = self._seen.setdefault(id(parameter), (parameter, None))
        if name is not None and obstacle is None:
            self._added_in_place.add(name)
        elif name is not None and obstacle is not None:
            self._through_autograd.add(name)
            self._reasons.setdefault(name, obstacle)

    def _note_autograd(self, name: str, parameter: Tensor, gradient: Tensor) -> None:
        if not _megatron.is_placeholder(gradient, parameter):
            self._through_autograd.add(name)

    def _note_shard(self, name: str, _: Tensor) -> None:
        if name not in self._added_in_place:
            self._through_autograd.add(name)


def _why_autograd(root: nn.Module, name: str, partly_fused: bool) -> str:
    """For a gradient that autograd was given, with no `Destination` to say why."""
    if internals.missing:
        return f"this torch does not have {internals.missing[0]}"
    if partly_fused:
        return _ALSO_ELSEWHERE
    path = name.rpartition(".")[0]
    owner = root.get_submodule(path)
    if ".parametrizations." in f".{name}":
        return "it is parametrized, so autograd must see its gradients"
    for kind in (kind for kind in KINDS if kind.matches(owner) and kind.is_asked_for(Options())):
        weight = getattr(owner, "weight", None)
        if not kind.is_switched(owner):
            return kind.obstacle(owner) or "its layer is not converted"
        if isinstance(weight, Tensor) and not weight.requires_grad:
            return "its layer's weight is frozen"
        return _NOT_RUN_FUSED
    if type(owner).__module__.startswith("fused_wgrad"):
        return _NOT_RUN_FUSED
    return f"{type(owner).__name__} has no fused backward"


@contextmanager
def report(module: nn.Module) -> Iterator[Report]:
    """Watches the forward and backward passes inside the block, and changes none of their results.

    What it yields has `fused_share`, and prints as a table of each other parameter with the reason.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module is a {type(module).__name__}: expected an nn.Module")
    result = Report(module)
    for _, found, kind in known_modules(module):
        if (remark := kind.remark(found)) is not None:
            result._remarks[remark] = None
    with result._hooks, _routes.listening(result._note, result._remarks):
        result._hooks.callback(result._seen.clear)
        result._hooks.enter_context(_fp8.watching(module, result._remarks))
        result._watch_parameters()
        try:
            yield result
        finally:
            result._reasons = {name: result._reason(name) for name in result._through_autograd}
