"""Loads plain tensors, whole ones or this rank's shards, into the layers and their optimizers."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._norms import _sharding
from .._optim import _base, _loan

StateDict = dict[str, Any]

_known_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def accept_plain_tensors(layer: nn.Module) -> None:
    layer.register_load_state_dict_pre_hook(_before_layer_loads)
    _watch_optimizers()


def _before_layer_loads(layer: nn.Module, state: StateDict, prefix: str, *_: Any) -> None:
    for name, tensor in (*layer.named_parameters(), *layer.named_buffers()):
        if prefix + name in state:
            state[prefix + name] = _sharding.sharded_like(state[prefix + name], tensor)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_meet_optimizer)  # the only event that torch reports for all
    _base.observers.append(_meet_optimizer)  # ours check a state as they load it


def _meet_optimizer(optimizer: Optimizer, *_: Any) -> None:
    if torch.compiler.is_dynamo_compiling() or _loan.is_wrapped(optimizer):
        return
    if optimizer not in _known_optimizers:
        _known_optimizers.add(optimizer)
        optimizer.register_load_state_dict_pre_hook(_before_optimizer_loads)
        for parameter in _sharding.split_parameters().intersection(optimizer.state):
            optimizer.state[parameter].update(_sharded(optimizer.state[parameter], parameter))


def _before_optimizer_loads(optimizer: Optimizer, saved: StateDict) -> StateDict:
    saved = {k: dict(v) if k in ("state", "master_weights") else v for k, v in saved.items()}
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    keys = (key for group in saved["param_groups"] for key in group["params"])
    split, masters = _sharding.split_parameters(), saved.get("master_weights", {})
    for position, (parameter, key) in enumerate(zip(parameters, keys, strict=False)):
        if parameter in split and key in saved["state"]:
            saved["state"][key] = _sharded(saved["state"][key], parameter)
        if parameter in split and position in masters:  # format 1
            masters[position] = _sharding.sharded_like(masters[position], parameter)
    return saved


def _sharded(state: StateDict, parameter: Tensor) -> StateDict:
    return {name: _sharding.sharded_like(value, parameter) for name, value in state.items()}
