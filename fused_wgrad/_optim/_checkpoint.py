"""Reads a state_dict in any format that we load, and checks all of it before anything is loaded.

A torch optimizer's has `state` and `param_groups`. Format 1 adds `master_weights` and `loss_scale`.
Format 2 keeps each master in its parameter's state, and the loss scale in each group as well, since
torch.distributed.checkpoint passes on those two keys alone. Format 3 may also have 8-bit moments
and remainders. Every format must keep loading.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor, optim

from .._kernels import _codec
from .._kernels._masters import LARGEST_REMAINDER
from . import _loss_scale
from ._moments import CODED, SCALES, WIDE
from ._tensors import BYTE, MASTER, MASTER_NAMES, REMAINDER, is_dtensor, local

FORMAT_VERSION = 3
LOSS_SCALE, STATE_BITS = "loss_scale", "state_bits"

_OWN_KEYS: dict[int | None, tuple[str, ...]] = {
    None: (),
    1: ("master_weights", LOSS_SCALE),
    **dict.fromkeys((2, 3), ("with_master", LOSS_SCALE)),
}

# The keys that torch's AdamW has in a group, and ours has not.
TORCHS_OPTIONS = (
    *("amsgrad", "maximize", "differentiable", "decoupled_weight_decay"),
    *("foreach", "fused", "capturable"),
)

_MOMENTS = ("step", *WIDE)

# For those of torch's optimizers whose state has the parameter's shape: the settings that tell its
# groups from another's, and what it keeps for each parameter that it has stepped.
_KNOWN: dict[type, tuple[Collection[str], Collection[str]]] = {
    optim.Adadelta: (("lr", "rho", "eps"), ("step", "square_avg", "acc_delta")),
    optim.Adagrad: (("lr", "lr_decay", "eps"), ("step", "sum")),
    optim.Adam: (("lr", "betas", "eps", "weight_decay"), _MOMENTS),
    optim.Adamax: (("lr", "betas", "eps"), ("step", "exp_avg", "exp_inf")),
    optim.AdamW: (("lr", "betas", "eps", "weight_decay"), _MOMENTS),
    optim.ASGD: (("lr", "lambd", "t0"), ("step", "eta", "mu", "ax")),
    optim.Muon: (("lr", "ns_steps"), ("momentum_buffer",)),
    optim.NAdam: (("lr", "betas", "momentum_decay"), (*_MOMENTS, "mu_product")),
    optim.RAdam: (("lr", "betas", "eps"), _MOMENTS),
    optim.RMSprop: (("lr", "alpha", "eps"), ("step", "square_avg")),
    optim.Rprop: (("lr", "etas"), ("step", "prev", "step_size")),
    optim.SGD: (("lr", "momentum", "dampening"), ("momentum_buffer",)),
    optim.SparseAdam: (("lr", "betas", "eps"), _MOMENTS),
}
_SCALARS = ("step", "mu_product", "eta", "mu")

Shape = tuple[int, ...]


@dataclass
class Saved:
    """`states` and `masters` are by the parameter's position in the groups."""

    plain: dict[str, Any]  # what a torch optimizer would have saved
    states: dict[int, dict[str, Any]]
    masters: dict[int, Tensor]  # an integer one is a bf16 weight's remainder
    loss_scale: Mapping[str, Any] | None
    is_torchs: bool = False  # then it says nothing of masters


def keys_of(groups: Sequence[Mapping[str, Any]]) -> list[Any]:
    """Each parameter's key in a state_dict's `state`."""
    return [key for group in groups for key in group["params"]]


def written(plain: dict[str, Any], loss_scale: dict[str, Any] | None) -> dict[str, Any]:
    """The newest format, from a state_dict that has the masters in its state."""
    state, groups = plain["state"], plain["param_groups"]
    if loss_scale is not None:
        groups = [group | {LOSS_SCALE: dict(loss_scale)} for group in groups]
    return plain | {
        "param_groups": groups,
        "format_version": FORMAT_VERSION,
        "with_master": [k for k, entry in state.items() if _has(entry, *MASTER_NAMES)],
        LOSS_SCALE: loss_scale,
    }


def _has(entry: object, *names: str) -> bool:
    return isinstance(entry, Mapping) and any(name in entry for name in names)


def read(state_dict: Mapping[str, Any], groups: Sequence[Sequence[Tensor]], kind: type) -> Saved:
    """For an optimizer with these groups of parameters, whose state is that of `kind`."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict is a {type(state_dict).__name__}: expected a dict")
    plain = dict(state_dict)
    version = plain.pop("format_version", None)
    has_own_keys = "master_weights" in plain or "with_master" in plain
    if version not in tuple(_OWN_KEYS) or (version is None and has_own_keys):
        raise ValueError(
            f"the state_dict has format_version {version!r}: expected 1 to {FORMAT_VERSION}. One "
            "from a newer fused_wgrad needs that release."
        )
    _require("the state_dict", plain, ("state", "param_groups", *_OWN_KEYS[version]))
    own = {name: plain.pop(name) for name in _OWN_KEYS[version]}
    _require("the state_dict's state", plain["state"], ())
    plain["state"] = dict(plain["state"])
    plain["param_groups"] = _read_groups(plain["param_groups"], groups, kind)
    in_groups = [group.pop(LOSS_SCALE, None) for group in plain["param_groups"]]
    loss_scale = own.get(LOSS_SCALE, in_groups[0] if in_groups else None)
    _loss_scale.check_state(loss_scale)

    saved = Saved(plain, {}, {}, loss_scale)
    parameters = [parameter for group in groups for parameter in group]
    _read_states(saved, parameters, own.get("with_master", ()), kind)
    _require("master_weights", by_position := own.get("master_weights", {}), ())
    for position, master in by_position.items():
        if position not in range(len(parameters)):
            raise ValueError(f"master_weights has key {position!r}: expected a parameter's index")
        _check_like(f"master_weights[{position}]", master, parameters[position])
        saved.masters[position] = master
    saved.is_torchs = version is None and not saved.masters
    return saved


def _read_groups(saved: Any, groups: Sequence[Sequence[Tensor]], kind: type) -> list[Any]:
    if not isinstance(saved, Sequence):
        raise ValueError(f"param_groups is a {type(saved).__name__}: expected a list")
    settings = _KNOWN[kind][0] if kind in _KNOWN else ()
    for index, group in enumerate(saved):
        _require(f"param_groups[{index}]", group, ("params", *settings))
    sizes, expected = [len(group["params"]) for group in saved], list(map(len, groups))
    if sizes != expected:
        raise ValueError(f"the state_dict has groups of sizes {sizes}: expected {expected}")
    # The optimizer that loads keeps its own state_bits, as a model keeps its dtype.
    return [{name: group[name] for name in group if name != STATE_BITS} for group in saved]


def _read_states(
    saved: Saved, parameters: list[Tensor], with_master: Collection[object], kind: type
) -> None:
    """Takes the masters out of `saved.plain`."""
    state = saved.plain["state"]
    keys = [(key, group) for group in saved.plain["param_groups"] for key in group["params"]]
    if kind in _KNOWN and (unknown := state.keys() - {key for key, _ in keys}):
        raise ValueError(f"the state_dict has state for {unknown}, which no group lists")
    for position, ((key, group), parameter) in enumerate(zip(keys, parameters, strict=True)):
        name = f"state[{key!r}]"
        _require(name, state.get(key, {}), ())
        entry = dict(state.pop(key, {}))
        if key in with_master and not _has(entry, *MASTER_NAMES):
            raise ValueError(f"{name} lacks its master weight")
        if REMAINDER in entry:
            _check_shape(f"{name}[{REMAINDER!r}]", entry[REMAINDER], tuple(parameter.shape))
            if entry[REMAINDER].is_floating_point():  # torch's load casts it to the weight's dtype
                rounded = entry[REMAINDER].float().clamp(-LARGEST_REMAINDER, LARGEST_REMAINDER)
                entry[REMAINDER] = rounded.short()
        if BYTE in entry:
            _check_coded(f"{name}[{BYTE!r}]", entry[BYTE], parameter, torch.int8)
        for master in (BYTE, REMAINDER, MASTER):
            if master in entry:
                saved.masters[position] = value = entry.pop(master)
                _check_like(f"{name}[{master!r}]", value, parameter, master == MASTER)
        if entry:
            _check_state(name, _as_if_wide(name, entry, parameter), parameter, group, kind)
            saved.states[position] = state[key] = entry


def _as_if_wide(name: str, entry: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
    """Checks any 8-bit moments, and puts stand-ins for their 32-bit form in their place."""
    if not _has(entry, *CODED):
        return entry
    if _has(entry, *WIDE):
        raise ValueError(
            f"{name} has moments of both 8 and 32 bits, as torch makes it when a full_state_dict "
            "is loaded into other state_bits. Load it with those that it was saved with, and then "
            "set each group's state_bits."
        )
    _require(name, entry, ("step", *CODED))
    for key, dtype in zip(CODED, _codec.DTYPES, strict=True):
        shape = _codec.scales_shape(parameter.shape) if key == SCALES else None
        _check_coded(f"{name}[{key!r}]", entry[key], parameter, dtype, shape)
    if not entry[SCALES].is_meta and not _codec.are_possible(local(entry[SCALES])):
        raise ValueError(f"{name}[{SCALES!r}] is damaged: no step writes such scales")
    return {k: v for k, v in entry.items() if k not in CODED} | dict.fromkeys(WIDE, parameter)


def _check_coded(
    name: str, value: Any, parameter: Tensor, dtype: torch.dtype, shape: Shape | None = None
) -> None:
    if isinstance(value, Tensor) and value.dtype is not dtype:
        raise ValueError(
            f"{name} has dtype {value.dtype}: expected {dtype}. 8-bit state does not survive a "
            "cast, such as the one in torch's own load_state_dict."
        )
    _check_like(name, value, parameter, is_floating=False, shape=shape)


def _check_state(
    name: str, entry: dict[str, Any], parameter: Tensor, group: dict[str, Any], kind: type
) -> None:
    if kind is optim.Adafactor:
        _check_factored(name, entry, parameter)
    if kind not in _KNOWN:
        return
    _require(name, entry, (*_KNOWN[kind][1], *(["max_exp_avg_sq"] if group.get("amsgrad") else [])))
    for key, value in entry.items():
        if key in _SCALARS:
            is_number = isinstance(value, Real) or (torch.is_tensor(value) and value.numel() == 1)
            if not (is_number and 0 <= float(value) < torch.inf):
                raise ValueError(f"{name}[{key!r}] is {value!r}: expected a number, zero or more")
        elif torch.is_tensor(value) or (key in _KNOWN[kind][1] and kind is not optim.SGD):
            _check_like(f"{name}[{key!r}]", value, parameter)


def _check_factored(name: str, entry: dict[str, Any], parameter: Tensor) -> None:
    shape = tuple(parameter.shape)
    expected = {"variance": shape}
    if len(shape) > 1:
        expected = {"row_var": (*shape[:-1], 1), "col_var": (*shape[:-2], 1, shape[-1])}
    _require(name, entry, ("step", *expected))
    for key, shape in expected.items():
        _check_shape(f"{name}[{key!r}]", entry[key], shape)


def _require(name: str, mapping: object, keys: Collection[str]) -> None:
    if not isinstance(mapping, Mapping):
        raise ValueError(f"{name} is a {type(mapping).__name__}: expected a dict")
    if missing := [key for key in keys if key not in mapping]:
        raise ValueError(f"{name} lacks {missing}: it is damaged, or from another optimizer")


def _check_shape(name: str, value: object, shape: Shape) -> None:
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} is a {type(value).__name__}: expected a tensor")
    if tuple(value.shape) != shape:
        raise ValueError(f"{name} has shape {tuple(value.shape)}: expected {shape}")


def _check_like(
    name: str, value: Any, parameter: Tensor, is_floating: bool = True, shape: Shape | None = None
) -> None:
    _check_shape(name, value, shape or tuple(parameter.shape))
    if (value.is_floating_point() or value.is_complex()) != is_floating:
        expected = "a floating" if is_floating else "an integer"
        raise ValueError(f"{name} has dtype {value.dtype}: expected {expected} one")
    if value.is_meta and not parameter.is_meta:
        raise ValueError(f"{name} is on the meta device: expected a tensor with values")
    if is_dtensor(value) != is_dtensor(parameter):
        raise ValueError(
            f"{name} is a {type(value).__name__} and its parameter a {type(parameter).__name__}. "
            "Shard or gather it with torch.distributed.checkpoint's set_state_dict and "
            "StateDictOptions(full_state_dict=True)."
        )
