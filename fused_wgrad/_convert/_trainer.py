"""Puts `convert` and `AdamW` into Hugging Face's Trainer, or a subclass such as TRL's."""

import math
import sys
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._optim import AdamW
from ._switch import convert

TrainerT = TypeVar("TrainerT")

_ADAMW_NAMES = ("adamw_torch", "adamw_torch_fused")
_TORCHS_HINTS = ("foreach", "fused", "capturable")
_OWN_OPTIMIZER = (
    "To keep another optimizer, leave configure_trainer out: call fused_wgrad.convert(model), and "
    "pass optimizers=(fused_wgrad.MasterWeights(optimizer), None)."
)


def configure_trainer(trainer: TrainerT, *, state_bits: int = 32, **options: Any) -> TrainerT:
    """Converts the trainer's model, and has it train with `AdamW`. Returns `trainer`.

    The optimizer takes the trainer's own settings and groups, and clips within its update.

    Args:
        state_bits: `AdamW`'s.
        options: `convert`'s. Here `grad_dtype` is fp32 by default.
    """
    base = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    if base is None or not isinstance(trainer, base):
        raise TypeError(f"trainer is a {type(trainer).__name__}: expected a transformers.Trainer")
    if state_bits not in (8, 32):
        raise ValueError(f"state_bits is {state_bits!r}: expected 8 or 32")
    _check(trainer, ours=None)
    options = {"grad_dtype": torch.float32} | options
    convert(trainer.model, **options)
    if not isinstance(trainer, _Configured):
        stock = type(trainer)
        trainer.__class__ = type(stock.__name__, (_Configured, stock), {})
    vars(trainer).update(_state_bits=state_bits, _convert_options=options | {"verbose": False})
    return trainer


def _check(trainer: Any, ours: Optimizer | None) -> None:
    if trainer.is_deepspeed_enabled:
        raise ValueError(
            "DeepSpeed keeps its own gradients and master weights, so configure_trainer cannot "
            "serve it. Use FSDP2, or leave configure_trainer out."
        )
    if trainer.is_fsdp_xla_enabled or (
        trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version != 2
    ):
        raise ValueError(
            'configure_trainer cannot serve FSDP1. Use FSDP2: fsdp_config={"version": 2}, or '
            "fsdp_version: 2 in accelerate's config."
        )
    if (name := getattr(trainer.args.optim, "value", trainer.args.optim)) not in _ADAMW_NAMES:
        raise ValueError(
            f"optim is {name!r}, but configure_trainer makes an AdamW. Leave optim out, and for "
            f"8-bit state pass state_bits=8. {_OWN_OPTIMIZER}"
        )
    if _unwrapped(trainer.optimizer) not in (None, ours) or trainer.optimizer_cls_and_kwargs:
        raise ValueError(
            "this trainer has an optimizer already. Call configure_trainer before training, and "
            f"leave out optimizers and optimizer_cls_and_kwargs. {_OWN_OPTIMIZER}"
        )


def _unwrapped(optimizer: Any) -> Any:
    """Accelerate wraps it once more at each call of `train`."""
    while hasattr(optimizer, "accelerator_state"):
        optimizer = optimizer.optimizer
    return optimizer


class _Configured:
    """Goes before the trainer's own class."""

    args: Any
    accelerator: Any
    model: Any
    optimizer: Any
    _convert_options: dict[str, Any]
    _state_bits: int
    _adamw: AdamW | None = None
    _logged_norm: Tensor

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        _check(self, self._adamw)
        # `model_init` or a resume may bring new layers.
        convert(self.model, **self._convert_options)
        if self._adamw is not None and not _parameters(self._adamw) <= set(self.model.parameters()):
            self.optimizer = None  # resuming has replaced PEFT's adapters
        if self.optimizer is None:
            # Torch's has no state yet, and has the groups that the trainer or a subclass chose.
            super().create_optimizer(*args, **kwargs)  # type: ignore[misc]
            stock: Any = self.optimizer
            self.optimizer = None
            self.optimizer = self._adamw = _in_place_of(stock, self._state_bits, self._max_norm())
            self._logged_norm = norm = torch.zeros((), device=self.args.device)
            self._adamw.register_step_post_hook(lambda ours, *_: _copy_norm(ours, norm))
        return self.optimizer

    def _max_norm(self) -> float:
        return self.args.max_grad_norm if self.args.max_grad_norm > 0 else math.inf

    def _clip_grad_norm(self, model: Any) -> None:
        """The step clips."""

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Tensor:
        """The trainer asks before the step, and reads the result after it."""
        assert self._adamw is not None
        self._adamw.max_norm = self._max_norm()
        self.accelerator.unscale_gradients()  # for callbacks, as stock does
        return self._logged_norm.fill_(math.nan)  # which stays if a GradScaler skips the step


def _parameters(optimizer: Optimizer) -> set[Tensor]:
    return {parameter for group in optimizer.param_groups for parameter in group["params"]}


def _copy_norm(optimizer: Any, logged: Tensor) -> None:
    logged.copy_(optimizer.grad_norm)


def _in_place_of(stock: Optimizer, state_bits: int, max_norm: float) -> AdamW:
    if type(stock) is not torch.optim.AdamW:
        raise ValueError(
            f"this trainer's create_optimizer made a {type(stock).__name__}, where "
            f"configure_trainer expected torch's AdamW. {_OWN_OPTIMIZER}"
        )
    groups = [
        {name: value for name, value in group.items() if name not in _TORCHS_HINTS}
        for group in stock.param_groups
    ]
    settings = {name: stock.defaults[name] for name in ("lr", "betas", "eps", "weight_decay")}
    return AdamW(groups, **settings, max_norm=max_norm, state_bits=state_bits)
