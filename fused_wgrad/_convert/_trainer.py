"""Puts `convert` and `AdamW` into Hugging Face's Trainer, or a subclass such as TRL's."""

import math
import sys
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._optim import AdamW
from .._torch_internals import optimizer_hooks
from ._switch import convert_keeping_options

TrainerT = TypeVar("TrainerT")

_ADAMW_NAMES = ("adamw_torch", "adamw_torch_fused")
_TORCHS_HINTS = ("foreach", "fused", "capturable")
_CLIPPING_METHODS = ("_clip_grad_norm", "_get_grad_norm")
_HOOKS = [
    f"{call}_{t}" for call in ("step", "state_dict", "load_state_dict") for t in ("pre", "post")
]
_OWN_OPTIMIZER = (
    "To keep another optimizer, leave configure_trainer out: call fused_wgrad.convert(model), and "
    "pass optimizers=(fused_wgrad.MasterWeights(optimizer), None)."
)


def configure_trainer(trainer: TrainerT, *, state_bits: int = 32, **options: Any) -> TrainerT:
    """Converts the trainer's model, and has it train with `AdamW`. Returns `trainer`.

    The optimizer takes the trainer's own settings and groups, and clips within its update.

    Args:
        state_bits: `AdamW`'s.
        options: `convert`'s. Those of an earlier `convert` stay, and `grad_dtype` is fp32.
    """
    base = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    if base is None or not isinstance(trainer, base):
        raise TypeError(f"trainer is a {type(trainer).__name__}: expected a transformers.Trainer")
    if state_bits not in (8, 32):
        raise ValueError(f"state_bits is {state_bits!r}: expected 8 or 32")
    _check(trainer, ours=None)
    _check_clipping(type(trainer), base)
    options = {"grad_dtype": torch.float32} | options
    convert_keeping_options(trainer.model, **options)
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


def _check_clipping(kind: type, base: type) -> None:
    subclasses = (each for each in kind.__mro__ if each not in (_Configured, base))
    for name in (name for each in subclasses for name in _CLIPPING_METHODS if name in vars(each)):
        raise ValueError(
            f"{kind.__name__} has its own {name}, which configure_trainer would replace. Call "
            "fused_wgrad.convert(model), and pass optimizers=(fused_wgrad.AdamW(...), None)."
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
    lr_scheduler: Any
    model: Any
    optimizer: Any
    _convert_options: dict[str, Any]
    _state_bits: int
    _adamw: AdamW | None = None
    _logged_norm: Tensor
    _outside_model: set[Tensor]  # a subclass may also train those of its loss

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        _check(self, self._adamw)
        # `model_init` or a resume may bring new layers.
        convert_keeping_options(self.model, **self._convert_options)
        in_model = set(self.model.parameters())
        if self._adamw is not None and _parameters(self._adamw) - in_model - self._outside_model:
            self.optimizer = None  # resuming has replaced PEFT's adapters
        if self.optimizer is None:
            # Torch's has no state yet, and has the groups that the trainer or a subclass chose.
            super().create_optimizer(*args, **kwargs)  # type: ignore[misc]
            stock: Any = self.optimizer
            self.optimizer = None
            self._adamw = _in_place_of(stock, self.lr_scheduler, self._state_bits, self._max_norm())
            self.optimizer = self._adamw
            self._outside_model = _parameters(self._adamw) - in_model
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


def _in_place_of(stock: Optimizer, scheduler: Any, state_bits: int, max_norm: float) -> AdamW:
    if type(stock) is not torch.optim.AdamW:
        raise ValueError(
            f"this trainer's create_optimizer made a {type(stock).__name__}, where "
            f"configure_trainer expected torch's AdamW. {_OWN_OPTIMIZER}"
        )
    has_scheduler = getattr(scheduler, "optimizer", None) is stock
    if has_scheduler or any(optimizer_hooks(stock, event) for event in _HOOKS):
        raise ValueError(
            "this trainer's create_optimizer gives torch's AdamW a scheduler or a hook, which "
            "would be lost when configure_trainer replaces it. Add those in create_scheduler."
        )
    groups = [
        {name: value for name, value in group.items() if name not in _TORCHS_HINTS}
        for group in stock.param_groups
    ]
    settings = {name: stock.defaults[name] for name in ("lr", "betas", "eps", "weight_decay")}
    return AdamW(groups, **settings, max_norm=max_norm, state_bits=state_bits)
