"""A model's state_dict with fp32 masters in place of its 16-bit weights."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._norms import _sharding
from .._torch_internals import own_parameters
from . import _tensors
from ._tensors import is_16_bit, is_dtensor, local


def _entries(model: nn.Module, parameters: list[Tensor]) -> tuple[list[str], dict[str, Tensor]]:
    """All the keys, and each of `parameters` by its keys. FSDP2 reshards when it is asked."""
    entries, wanted = model.state_dict(keep_vars=True), set(map(id, parameters))
    found = {name: value for name, value in entries.items() if id(value) in wanted}
    if not found:
        raise ValueError("model has none of the parameters in this optimizer's param_groups")
    return list(entries), found


def with_masters(
    model: nn.Module, parameters: list[Tensor], state: Mapping[Tensor, Any]
) -> dict[str, Any]:
    """The masters stand in the model meanwhile, so that its hooks treat them as its weights."""
    masters = {
        parameter: _tensors.whole_master(parameter, state.get(parameter, {}))
        for parameter in set(_entries(model, parameters)[1].values())
        if is_16_bit(parameter) or _tensors.stored_master(state.get(parameter, {})) is not None
    }
    tables = [own_parameters(module) for module in model.modules()]
    places = [(table, name, p) for table in tables for name, p in table.items() if p in masters]
    try:
        for table, name, parameter in places:
            table[name] = masters[parameter]
        return model.state_dict()
    finally:
        for table, name, parameter in places:
            table[name] = parameter


def load(
    model: nn.Module, parameters: list[Tensor], state_dict: Mapping[str, Any]
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Loads the model, and yields each parameter with its new master, if it needs one."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict is a {type(state_dict).__name__}: expected a dict")
    names, found = _entries(model, parameters)
    if unmatched := sorted(set(names) ^ state_dict.keys()):
        raise ValueError(f"only one of the model and the state_dict has the keys {unmatched}")
    given: Any = copy.copy(state_dict)  # with the modules' versions, which are an attribute
    split = _sharding.split_parameters()
    for name, parameter in found.items():
        if parameter in split:
            given[name] = _sharding.sharded_like(given[name], parameter)
        given[name] = _shard_of(name, given[name], parameter)
    model.load_state_dict(given)
    for name, parameter in found.items():
        master = None
        if is_16_bit(parameter) and given[name].dtype is not parameter.dtype:
            master = _tensors.copied_like(given[name], parameter, torch.float32)
            local(parameter).detach().copy_(local(master))  # fp64 might round another way
        yield parameter, master


def _shard_of(name: str, value: Any, parameter: Any) -> Tensor:
    if not isinstance(value, Tensor) or value.shape != parameter.shape or value.is_meta:
        seen = f"{tuple(value.shape)} on {value.device}" if torch.is_tensor(value) else repr(value)
        raise ValueError(f"{name} is {seen}: expected values of shape {tuple(parameter.shape)}")
    if is_dtensor(parameter) and not is_dtensor(value):
        from torch.distributed.tensor import distribute_tensor

        mesh, placements = parameter.device_mesh, parameter.placements
        return distribute_tensor(value.detach(), mesh, placements, src_data_rank=None)
    return value
