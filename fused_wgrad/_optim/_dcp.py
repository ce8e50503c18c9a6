"""What torch.distributed.checkpoint needs of an optimizer.

It loads in place, into the tensors of a state_dict that it asks for first, and raises for a key
of that one which the checkpoint lacks.
"""

import functools
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _torch_internals as internals
from . import _checkpoint, _moments, _tensors
from ._tensors import MASTER_NAMES, REMAINDER, local

Has = Callable[[str], bool]  # whether the checkpoint has this key of the dict in question
SetMaster = Callable[[Tensor, Tensor | None], None]


class State(defaultdict[Any, Any]):
    """An optimizer's `state`, which fills itself in when a checkpoint needs state to load into.

    Finding none, torch would assign 16-bit gradients, which an fp32 `grad_dtype` refuses, and take
    a step on a loss that was never scaled.
    """

    def __init__(self, create: Callable[[], None], entries: Mapping[Any, Any]) -> None:
        super().__init__(dict, entries)
        self._create = weakref.WeakMethod(create)

    def __bool__(self) -> bool:
        if internals.is_checkpoint_asking_for_state() and (create := self._create()):
            write_back()
            with torch.no_grad():
                create()
            return True
        return len(self) > 0

    def copy(self) -> Any:
        return defaultdict(dict, self)

    __copy__ = copy

    def __reduce__(self) -> Any:
        return self.copy().__reduce__()


def prepare(
    saved: dict[str, Any], parameters: list[Tensor], set_master: SetMaster, state: Mapping[Any, Any]
) -> None:
    """Readies a state_dict for collectives, and to load any kind of checkpoint into."""
    entries, groups = saved["state"], saved["param_groups"]
    is_template = internals.is_checkpoint_asking_for_template()
    is_sent = dist.is_available() and dist.is_initialized()
    for key, parameter in zip(_checkpoint.keys_of(groups), parameters, strict=False):
        if is_sent and REMAINDER in entries.get(key, ()):  # neither NCCL nor gloo carries int16
            entries[key] = entries[key] | {REMAINDER: _as_int32(entries[key][REMAINDER])}
        if is_template and key in entries:
            match = functools.partial(_match_state, parameter, state[parameter], set_master)
            entries[key] = _Template.of(entries[key], match)
    if is_template:
        saved["param_groups"] = [_Template.of(group, _match_options) for group in groups]


class _Template(dict[str, Any]):
    """A dict that changes its keys to those of the checkpoint that is being loaded into it."""

    _match: Callable[[dict[str, Any], Has], None] | None = None

    @classmethod
    def of(cls, entries: Any, match: Callable[[dict[str, Any], Has], None] | None) -> "_Template":
        template = cls(entries)
        template._match = match
        return template

    def items(self) -> Any:
        if self._match is not None and (has := internals.keys_being_loaded()) is not None:
            self._match(self, has)
        return super().items()

    def copy(self) -> Any:
        return self.of(self, self._match)

    def __reduce__(self) -> Any:
        return OrderedDict, (), None, None, iter(super().items())  # which `weights_only` takes


def _match_options(group: dict[str, Any], has: Has) -> None:
    for name in _checkpoint.TORCHS_OPTIONS:
        if has(name):
            group.setdefault(name, name == "decoupled_weight_decay")  # until it is loaded
        else:
            group.pop(name, None)
    if not has(f"{_checkpoint.LOSS_SCALE}.scale"):
        group.pop(_checkpoint.LOSS_SCALE, None)
    if not has(_checkpoint.STATE_BITS):
        group.pop(_checkpoint.STATE_BITS, None)


def _match_state(
    parameter: Tensor, state: dict[str, Any], set_master: SetMaster, entry: dict[str, Any], has: Has
) -> None:
    """`state`, the optimizer's own, changes with `entry`, so that a load in place reaches it."""
    names = _moments.WIDE if _moments.is_coded(entry) else _moments.CODED
    if _moments.exist(entry) and has(names[0]):
        if names is _moments.CODED:
            _moments.to_8_bits(state, parameter)
        else:  # all are loaded at once, and the GPU may have no room for them
            _moments.to_32_bits(state, parameter)
            state.update({name: state[name].cpu() for name in names})
        _moments.replace(entry, {name: state[name] for name in names})
    name = next(filter(has, MASTER_NAMES), None)
    if name is None:
        _tensors.store_master(entry, None)
    elif name not in entry:
        master = _tensors.converted_master(parameter, state, name)
        _tensors.store_master(entry, master)
        set_master(parameter, master)


_write_backs: dict[int, Callable[[], None]] = {}


def _as_int32(remainder: Tensor) -> Tensor:
    """A copy. What is written to it reaches `remainder` at `write_back`, or when it is dropped."""
    with torch.inference_mode(False):  # an inference tensor has no version
        copy = remainder.to(torch.int32, copy=True)
        source = local(copy).detach()
    key, version = id(source), internals.version_of(source)

    def write_if_changed() -> None:
        nonlocal version
        if internals.version_of(source) != version:
            local(remainder).copy_(source)
            version = internals.version_of(source)

    _write_backs[key] = write_if_changed
    weakref.finalize(local(copy), lambda: _write_backs.pop(key)()).atexit = False
    return copy


def write_back() -> None:
    """Call it before reading a remainder."""
    for write_if_changed in _write_backs.copy().values():
        write_if_changed()
