"""Tells `torch.distributed.checkpoint` which tensors are shards.

It takes a plain tensor for a replica, and saves one rank's. A DTensor would tell it better, but
programs expect this rank's plain shard from `state_dict()`. So DTensors go only to the checkpoint's
own calls, such as `get_state_dict`. Other callers get plain tensors that answer its questions.
"""

import copy
import functools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._norms import _sharding
from .._optim import _base, _loan
from .._torch_internals import is_called_from
from ._split import Split

StateDict = dict[str, Any]

_CHECKPOINT = "torch.distributed.checkpoint"
_PLANNER = f"{_CHECKPOINT}.default_planner"
_COPIERS = (_CHECKPOINT, "torch.distributed._state_dict_utils")

_known_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def describe_shards(layer: nn.Module) -> None:
    """For a layer with `_splits()`, and for the state of every optimizer that steps it."""
    layer.register_state_dict_post_hook(_describe_layer)
    layer.register_load_state_dict_pre_hook(_take_layers_parts)
    _watch_optimizers()


def _describe_layer(layer: Any, state: StateDict, prefix: str, _: Any) -> None:
    for name, tensor, split in layer._splits():
        if state.get(prefix + name, tensor) is not tensor:  # `keep_vars` gives the parameter itself
            state[prefix + name] = _described(state[prefix + name], split)


def _take_layers_parts(layer: Any, state: StateDict, prefix: str, *_: Any) -> None:
    for name, tensor, split in layer._splits():
        if isinstance(state.get(prefix + name), Tensor):
            state[prefix + name] = split.part(state[prefix + name], tensor)


@functools.cache
def _watch_optimizers() -> None:
    # A step is the only event that torch reports for all optimizers. `get_state_dict` takes one.
    register_optimizer_step_post_hook(_meet_optimizer)
    _base.observers.append(_meet_optimizer)  # for ours, it takes none


def _meet_optimizer(optimizer: Optimizer, *_: Any) -> None:
    if torch.compiler.is_dynamo_compiling() or _loan.is_wrapped(optimizer):
        return
    if optimizer not in _known_optimizers:
        _known_optimizers.add(optimizer)
        optimizer.register_state_dict_post_hook(_describe_optimizer)
        optimizer.register_load_state_dict_pre_hook(_take_optimizers_parts)


def _describe_optimizer(optimizer: Optimizer, saved: StateDict) -> None:
    for entries, name, _, split in _split_entries(optimizer, saved):
        entries[name] = _described(entries[name], split)


def _take_optimizers_parts(optimizer: Optimizer, saved: StateDict) -> StateDict:
    saved = dict(saved)
    for entries, name, parameter, split in _split_entries(optimizer, saved):
        like = optimizer.state.get(parameter, {}).get(name, parameter)
        entries[name] = split.part(entries[name], like)
    return saved


def _split_entries(
    optimizer: Optimizer, saved: StateDict
) -> Iterator[tuple[dict[Any, Any], Any, Tensor, Split]]:
    """Each tensor that has the dimensions of a split parameter, as a key of a dict to change."""
    layers: list[Any] = list(_sharding.split_layers)
    splits = {id(tensor): split for layer in layers for _, tensor, split in layer._splits()}
    state = saved["state"] = dict(saved["state"])  # the caller's, or the optimizer's own
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        for parameter, key in zip(group["params"], saved_group["params"], strict=False):
            if id(parameter) in splits and key in state:
                entries = state[key] = state[key].copy()
                for name, value in entries.items():
                    if isinstance(value, Tensor) and value.dim() == parameter.dim():
                        yield entries, name, parameter, splits[id(parameter)]


def _described(part: Tensor, split: Split) -> Tensor:
    if is_called_from(_CHECKPOINT):
        return split.whole(part)
    return _Answers.attached_to(part.detach() if part.requires_grad else part[...], split)


class _Answers:
    """Methods for one tensor. As a subclass, it would stop `nn.Parameter` and the like."""

    _NAMES = (
        "size",
        "__create_write_items__",
        "__create_chunk_list__",
        "__get_tensor_shard__",
        "__reduce_ex__",
        "__deepcopy__",
    )

    @classmethod
    def attached_to(cls, part: Tensor, split: Split) -> Tensor:
        answers = cls(part, split)
        vars(part).update({name: getattr(answers, name) for name in cls._NAMES})
        return part

    def __init__(self, part: Tensor, split: Split) -> None:
        # A cycle would hold the memory. The alias serves a method that has outlived its tensor.
        self._owner, self._alias, self._split = weakref.ref(part), part.detach(), split

    @property
    def _part(self) -> Tensor:
        owner = self._owner()
        return self._alias if owner is None else owner.detach()

    def size(self, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller == _PLANNER:  # compares it with the saved tensor's
            return self._split.whole_shape(self._part)
        if caller.startswith(_COPIERS):
            raise RuntimeError(
                "this call would copy a tensor-parallel shard as if it were the whole tensor. Pass "
                "it the result of torch.distributed.checkpoint.state_dict.get_state_dict or "
                "get_model_state_dict, not that of state_dict()."
            )
        return self._part.size(*args, **kwargs)

    def __create_write_items__(self, name: str, _: Any) -> Any:
        whole = self._split.whole(self._part)
        return whole.__create_write_items__(name, whole)

    def __create_chunk_list__(self) -> Any:
        return self._split.whole(self._part).__create_chunk_list__()

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return self._split.whole(self._part).__get_tensor_shard__(index)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._part.__reduce_ex__(protocol)  # a file holds the bare shard

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.attached_to(copy.deepcopy(self._part, memo), self._split)
