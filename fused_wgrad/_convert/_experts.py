"""Hugging Face's experts, which find their forward in a registry, by a name in their config."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .. import _torch_internals as internals
from .._layers._calls import is_plain_call
from .._layers._experts import run_experts
from ._kind import Kind, Options

_NAME = "fused_wgrad"
_REGISTRY_MODULE = "transformers.integrations.moe"
_REPLACEABLE = (None, "auto", "eager", "grouped_mm", "batched_mm")  # others are chosen for a kernel


class ExpertsConfig:
    """One experts module's view of its model's config, in which our name is selected.

    The config itself may be shared with other models, and with quantised experts whose registry is
    another. Selecting something else there afterwards takes effect as usual.
    """

    def __init__(self, config: Any, *_: bool, fuses_compiled: bool = True) -> None:
        """The other positional arguments are options that stored pickles still pass."""
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

        ALL_EXPERTS_FUNCTIONS.register(_NAME, _forward)
        self.stock_config, self.replaced = config, config._experts_implementation
        self.fuses_compiled = fuses_compiled

    @property
    def _experts_implementation(self) -> str | None:
        selected = self.stock_config._experts_implementation
        return _NAME if selected == self.replaced else selected

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # such as copy's and pickle's hooks
            raise AttributeError(name)
        return getattr(self.stock_config, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return ExpertsConfig, (self.stock_config,), vars(self)


def _forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    config, arguments = experts.config, (hidden_states, top_k_index, top_k_weights)
    if not isinstance(config, ExpertsConfig):  # selected by name, on a model that is not converted
        return run_experts(experts, *arguments, True)
    # Reentrant checkpointing runs a training pass without gradients first.
    trains = experts.training or torch.is_grad_enabled()
    weight = experts.down_proj
    if torch.compiler.is_dynamo_compiling():
        is_ours = type(weight) in (Tensor, nn.Parameter) and not internals.in_export()
    else:
        is_ours = is_plain_call(hidden_states, weight)
    if (trains and is_ours) or config.replaced == _NAME:
        return run_experts(experts, *arguments, config.fuses_compiled)
    registry = sys.modules[_REGISTRY_MODULE].ALL_EXPERTS_FUNCTIONS
    eager = type(experts).forward.__wrapped__
    return registry.get_interface(config.replaced or "eager", eager)(experts, *arguments)


def _registry_of(module: nn.Module) -> object:
    """The one in which its forward looks, if `use_experts_implementation` made that forward."""
    forward = type(module).forward
    if getattr(forward, "__globals__", {}).get("__name__") != _REGISTRY_MODULE:
        return None
    return inspect.getclosurevars(forward).nonlocals.get("experts_interface")


def _stock_config(module: Any) -> Any:
    config = module.config
    return config.stock_config if isinstance(config, ExpertsConfig) else config


class ExpertsKind(Kind):
    def matches(self, module: nn.Module) -> bool:
        return all(name in vars(module) for name in ("config", "has_gate", "is_transposed"))

    def obstacle(self, module: nn.Module) -> str | None:
        registry = getattr(sys.modules.get(_REGISTRY_MODULE), "ALL_EXPERTS_FUNCTIONS", None)
        if registry is None or _registry_of(module) is not registry:
            return f"{type(module).__name__} has a forward of its own"
        if parametrize.is_parametrized(module):
            return "it is parametrized, so autograd must see its gradients"
        selected = _stock_config(module)._experts_implementation
        if selected not in (*_REPLACEABLE, _NAME):
            return f"its experts_implementation is {selected!r}"
        return None

    def switch(self, module: Any, options: Options) -> None:
        config = _stock_config(module)
        module.config = ExpertsConfig(config, fuses_compiled=options.fuse_compiled)

    def is_switched(self, module: nn.Module) -> bool:
        return isinstance(module.config, ExpertsConfig)

    def restore(self, module: nn.Module) -> None:
        module.config = _stock_config(module)
