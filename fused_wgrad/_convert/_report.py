"""What really happened to each parameter's gradient, and why."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from .. import _torch_internals as internals
from .._build import _autograd
from .._build._extension import PLAIN_TYPES
from .._engines import _megatron
from .._grads import _routes
from . import _fp8
from ._kind import PARAMETRIZED, Options
from ._switch import known_modules
from ._table import KINDS

_ALSO_ELSEWHERE = "autograd added to it as well: another operation uses it"


class Report:
    """What `report` yields. `str()` gives the table."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._sizes: dict[str, int] = {}
        self._added_in_place: set[str] = set()
        self._through_autograd: set[str] = set()
        self._reasons: dict[str, str] = {}
        self._inferred: dict[str, str] = {}  # for a parameter that no fused layer adds to
        self._dtypes: dict[str, torch.dtype] = {}
        self._stock_calls: dict[int, str] = {}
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
                f"{len(reached - self._through_autograd)} of {len(reached)} parameters",
                *self._dtype_lines(),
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
            for name in names:
                dtype = self._dtypes.get(name, "")
                lines.append(f"  {name:<{width}}  {self._sizes[name]:>13,}  {dtype}".rstrip())
        return "\n".join([*lines, *self._remarks])

    def _dtype_lines(self) -> list[str]:
        """The commonest dtype, and then the names of the exceptions."""
        by_dtype = defaultdict(list)
        for name in filter(self._dtypes.__contains__, self._sizes):
            by_dtype[self._dtypes[name]].append(name)
        usual, *others = sorted(by_dtype, key=lambda dtype: -len(by_dtype[dtype]))
        lines = [f"Gradients are {usual}{', but for these' if others else ''}."]
        return lines + [f"In {dtype}: {', '.join(by_dtype[dtype])}." for dtype in others]

    def _elements(self, names: set[str]) -> int:
        return sum(self._sizes[name] for name in names)

    def _reason(self, name: str) -> str:
        if name in self._reasons:
            return self._reasons[name]
        return _ALSO_ELSEWHERE if name in self._added_in_place else self._inferred[name]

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
        if name is None:
            return
        self._dtypes[name] = _dtype_of_gradient(parameter)
        if obstacle is None:
            self._added_in_place.add(name)
        else:
            self._through_autograd.add(name)
            self._reasons.setdefault(name, obstacle)

    def _note_autograd(self, name: str, parameter: Tensor, gradient: Tensor) -> None:
        if not _megatron.is_placeholder(gradient, parameter):
            self._note_unfused(name, parameter)

    def _note_shard(self, name: str, parameter: Tensor) -> None:
        self._dtypes[name] = _dtype_of_gradient(parameter)
        if name not in self._added_in_place:
            self._note_unfused(name, parameter)

    def _note_unfused(self, name: str, parameter: Tensor) -> None:
        self._through_autograd.add(name)
        self._dtypes[name] = _dtype_of_gradient(parameter)
        if name not in self._inferred and name not in self._reasons:
            self._inferred[name] = self._why_autograd(name, parameter)

    def _why_autograd(self, name: str, parameter: Tensor) -> str:
        """During backward, for a gradient with no `Destination` to say why."""
        if internals.missing:
            return f"this torch does not have {internals.missing[0]}"
        if ".parametrizations." in f".{name}":
            return PARAMETRIZED
        owner = self._module.get_submodule(name.rpartition(".")[0])
        kinds = [kind for kind in KINDS if kind.matches(owner) and kind.is_asked_for(Options())]
        if not (kinds or type(owner).__module__.startswith("fused_wgrad")):
            return f"{type(owner).__name__} has no fused backward"
        for kind in (kind for kind in kinds if not kind.is_switched(owner)):
            return kind.obstacle(owner) or "its layer is not converted"
        own = internals.own_parameters(owner)
        if own.get("weight") is not None and not own["weight"].requires_grad:
            return "its layer's weight is frozen"
        for each in (each for each in (parameter, *own.values()) if id(each) in self._stock_calls):
            return self._stock_calls[id(each)]
        if _autograd.module is None:
            return "the autograd extension is not built"
        if internals.in_compiled_autograd():
            return "compiled autograd ran the backward pass"
        uses = sorted(node.name() for node in _autograd.module.uses_of(parameter))
        if "CompiledFunctionBackward" not in uses:
            return f"an operation that is not fused uses it ({uses[0] if uses else 'the loss'})"
        config = vars(owner).get("config")  # where experts keep it
        if not getattr(owner, "_fuses_compiled", getattr(config, "fuses_compiled", True)):
            return "its layer was compiled with fuse_compiled=False"
        return "an operation that is not fused uses it, in a compiled graph"


def _dtype_of_gradient(parameter: Tensor) -> torch.dtype:
    held = getattr(parameter, "main_grad", None)
    if not isinstance(held, Tensor):
        held = parameter.grad if parameter.grad_dtype is None else None
    return parameter.grad_dtype or parameter.dtype if held is None else held.dtype


@contextmanager
def report(module: nn.Module) -> Iterator[Report]:
    """Watches the forward and backward passes inside the block, and changes none of their results.

    What it yields has `fused_share`, and prints as the gradients' dtypes and a table of each
    other parameter with the reason.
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
        _routes.stock_calls[result] = result._stock_calls
        result._hooks.callback(_routes.stock_calls.pop, result)
        result._watch_parameters()
        yield result
