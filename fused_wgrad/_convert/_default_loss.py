"""A Hugging Face causal language model's stock loss, computed with no fp32 copy of the logits."""

import math
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _torch_internals as internals
from .._build._extension import KERNEL_DTYPES
from .._kernels._cross_entropy import Formula
from .._layers._calls import is_plain, is_plain_call
from .._layers._loss import logits_loss
from ._causal_lm import CausalLMKind, is_defined_in
from ._deferred_logits import DeferredLogits
from ._kind import Kind, Options


class DefaultLossKind(Kind):
    def matches(self, module: nn.Module) -> bool:
        return CausalLMKind().matches(module) and hasattr(module, "generate")

    def obstacle(self, module: nn.Module) -> str | None:
        from transformers.loss import loss_utils

        is_set = hasattr(module, "_loss_function") and not self.is_switched(module)
        is_stock = not is_set and _registered_loss(loss_utils, module) is loss_utils.ForCausalLMLoss
        return None if is_stock else "it has a loss_function of its own"

    def switch(self, module: nn.Module, options: Options) -> None:
        vars(module)["_loss_function"] = CausalLMLoss(module)  # behind transformers' property

    def is_switched(self, module: nn.Module) -> bool:
        return isinstance(vars(module).get("_loss_function"), CausalLMLoss)

    def restore(self, module: nn.Module) -> None:
        del vars(module)["_loss_function"]


class CausalLMLoss:
    """A model's `loss_function`. It leaves any unusual call to the one that it stands for."""

    def __init__(self, model: nn.Module | None) -> None:
        # Weakly, or only the garbage collector could free the model.
        self._model = (lambda: None) if model is None else weakref.ref(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return CausalLMLoss, (self._model(),)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from transformers.loss import loss_utils

        # Looked up on each call, since other libraries patch these, also after `convert`.
        function = _registered_loss(loss_utils, self._model())
        is_stock = (
            not torch.compiler.is_dynamo_compiling()
            and function is loss_utils.ForCausalLMLoss
            and is_defined_in(loss_utils, function, loss_utils.fixed_cross_entropy)
            and is_defined_in(F, F.cross_entropy)
        )
        loss = _fused_loss(*args, **kwargs) if is_stock else None
        return function(*args, **kwargs) if loss is None else loss


def _registered_loss(loss_utils: Any, model: nn.Module | None) -> Any:
    known = loss_utils.LOSS_MAPPING
    return known.get(getattr(model, "loss_type", ""), known["ForCausalLM"])


def _fused_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: object,
) -> Tensor | None:
    """None where only stock's operations will do."""
    if isinstance(logits, DeferredLogits) and not logits.call.can_defer():
        logits = logits.value("its loss")
    form = logits.form if isinstance(logits, DeferredLogits) else logits
    target = labels if shift_labels is None else shift_labels
    if not (
        (is_plain_call(logits, target) if form is logits else is_plain(target))
        and form.dtype in KERNEL_DTYPES
        and target.dtype is torch.int64
        and form.shape[-1] == vocab_size
        and math.prod(form.shape) == target.numel() * vocab_size > 0
        and not internals.in_make_fx()
    ):
        return None
    if shift_labels is None:
        target = F.pad(labels, (-1, 1), value=ignore_index)
    target = target.reshape(-1).contiguous().to(logits.device)
    reduction = "mean" if num_items_in_batch is None else "sum"
    if isinstance(logits, DeferredLogits):
        loss = logits.loss(target, reduction, ignore_index)
    else:
        loss = logits_loss(logits.reshape(-1, vocab_size), target, reduction, Formula(ignore_index))
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch
