"""`fuse_loss`: a Hugging Face causal language model runs its own forward, with its head put off."""

import functools
import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _torch_internals as internals
from .._grads import _routes
from .._kernels._cross_entropy import Formula
from .._layers._calls import is_plain_call
from .._layers._linear import Linear
from .._layers._loss import head_loss
from ._deferred_logits import DeferredLogits, HeadCall
from ._kind import LayerKind, Options

# The modules of hooks that pass on a result whatever it is.
_KNOWN_HOOKS = ("torch.distributed.fsdp.", "fused_wgrad.")
_DECLINED = "_why_own_loss"  # an attribute of a model that was asked for and not switched


class FusedLossModel(nn.Module):
    """Marks a switched model. Each class gets its own forward, whose signature trainers read."""


class CausalLMKind(LayerKind):
    fused = FusedLossModel

    def stock(self) -> type[nn.Module] | None:
        return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)

    def matches(self, module: nn.Module) -> bool:
        return super().matches(module) and "labels" in _argument_names(type(module))

    def is_asked_for(self, options: Options) -> bool:
        return options.fuse_loss

    def can_take_over(self, forward: Any) -> bool:
        return True

    def obstacle(self, module: Any, parent: nn.Module | None) -> str | None:
        is_causal = hasattr(module, "generate") and not module.config.is_encoder_decoder
        if not is_causal or module.get_output_embeddings() is None:
            return "it keeps its own loss, as it is not a causal language model"
        reason = super().obstacle(module, parent)
        return None if reason is None else f"it keeps its own loss, as {reason}"

    def decline(self, module: nn.Module, obstacle: str) -> None:
        if not isinstance(module, FusedLossModel):
            vars(module)[_DECLINED] = obstacle

    def remark(self, module: nn.Module) -> str | None:
        obstacle = vars(module).get(_DECLINED)
        return obstacle and f"{type(module).__name__}: {obstacle}."

    def is_switched(self, module: nn.Module) -> bool:
        return super().is_switched(module) or _DECLINED in vars(module)

    def switch(self, module: nn.Module, options: Options) -> None:
        vars(module).pop(_DECLINED, None)
        super().switch(module, options)

    def restore(self, module: nn.Module) -> None:
        vars(module).pop(_DECLINED, None)
        super().restore(module)

    def check(self, root: nn.Module, options: Options) -> None:
        if options.fuse_loss and not any(map(self.matches, root.modules())):
            warnings.warn(
                f"fuse_loss=True does nothing: {type(root).__name__} holds no Hugging Face model "
                "that takes labels. Call linear_cross_entropy in place of the head and its loss.",
                stacklevel=3,
            )

    def class_members(self, original: Any) -> dict[str, Any]:
        place = _argument_names(original).index("labels")

        @functools.wraps(original.forward)
        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            labels = args[place] if len(args) > place else kwargs.get("labels")
            # A wrapper may still hold this function after `unconvert`.
            if labels is None or not (torch.is_grad_enabled() and isinstance(self, FusedLossModel)):
                return original.forward(self, *args, **kwargs)
            if torch.compiler.is_dynamo_compiling():  # which fuses the model's own loss
                output = original.forward(self, *args, **kwargs)
                return _without_logits(output) if self.training else output
            return _run_with_fused_loss(self, lambda: original.forward(self, *args, **kwargs))

        # Transformers looks things up by a class's full name.
        names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
        return {"forward": forward, **names}


def _argument_names(model_class: Any) -> list[str]:
    return list(inspect.signature(model_class.forward).parameters)[1:]


def _without_logits(output: Any) -> Any:
    """As a result of the graph, they would get a gradient of zeros as large as themselves."""
    if isinstance(output, dict) and "logits" in output:
        return type(output)(**{name: value for name, value in output.items() if name != "logits"})
    return output


def _run_with_fused_loss(model: Any, run: Callable[[], Any]) -> Any:
    head, name = model.get_output_embeddings(), type(model).__name__
    if head is not None and internals.MODULE_CALL in vars(head):  # a model around this one has it
        return run()
    obstacle = _obstacle_at_head(model, head) if model.training else "it is in evaluation mode"
    if obstacle is not None:
        _routes.remark(f"{name} kept its own loss: {obstacle}.")
        return run()

    calls: list[HeadCall] = []
    thread = threading.get_ident()

    def call_now(*args: Any, **kwargs: Any) -> Any:
        return getattr(type(head), internals.MODULE_CALL)(head, *args, **kwargs)

    def put_off(*args: Any, **kwargs: Any) -> Any:
        input = args[0] if len(args) == 1 and not kwargs else None
        is_ours = isinstance(input, Tensor) and threading.get_ident() == thread
        if not (is_ours and torch.is_grad_enabled() and is_plain_call(args[0], args[0])):
            return call_now(*args, **kwargs)
        loss = functools.partial(_loss_of, head, call_now, args[0])
        calls.append(HeadCall(args[0], head.weight.shape[0], lambda: call_now(input), loss))
        return calls[-1].logits

    try:
        with _shadowed(head, internals.MODULE_CALL, put_off):
            output = run()
        for call in calls:
            if not call.gave_loss:
                call.compute("the model's output")
        _routes.remark(f"{name} {_outcome(calls)}.")
        return _settled(output)
    finally:
        for call in calls:
            call.close()


def _obstacle_at_head(model: nn.Module, head: nn.Module | None) -> str | None:
    if head is None or type(head).forward not in (nn.Linear.forward, Linear.forward):
        return f"its head, {type(head).__name__}, is not a plain Linear"
    if "forward" in vars(head):
        return "its head's forward has been replaced"
    for hook in internals.result_hooks(head):
        if not getattr(getattr(hook, "func", hook), "__module__", "").startswith(_KNOWN_HOOKS):
            return "its head has a hook"
    if head not in model.children():
        holders = (m for m in model.modules() if m not in (model, head) and head in m.modules())
        if any(map(internals.result_hooks, holders)):
            return "a module around its head has a hook"
    if F.cross_entropy.__module__ != F.__name__:
        return "another library has replaced torch's cross_entropy"
    return None


def _loss_of(
    head: Any,
    call: Callable[[Tensor], Tensor],
    input: Tensor,
    target: Tensor,
    reduction: str,
    formula: Formula,
) -> Tensor:
    def loss(input: Tensor) -> Tensor:
        return head_loss(input, head.weight, head.bias, target, reduction, formula)

    if not internals.has_call_hooks(head):
        return loss(input)

    # FSDP gathers the weight in these hooks, and again when backward reaches the head's result. It
    # may also round that result. So it gets a zero, which backward must pass to reach the loss.
    losses = []

    def forward(input: Tensor) -> Tensor:
        losses.append(loss(input))
        return losses[0].reshape(-1)[:0].sum()

    with _shadowed(head, "forward", forward):
        zero = call(input)
    return losses[0] + zero.to(losses[0].dtype)


@contextmanager
def _shadowed(module: nn.Module, method: str, replacement: Callable[..., Any]) -> Iterator[None]:
    vars(module)[method] = replacement
    try:
        yield
    finally:
        vars(module).pop(method, None)


def _outcome(calls: list[HeadCall]) -> str:
    if not calls:
        return "kept its own loss: it did not call its head on a plain tensor"
    uses = [call.computed_for for call in calls if call.computed_for is not None]
    if not any(call.gave_loss for call in calls):
        return f"kept its own loss: its logits go to {uses[0]}"
    return f"fused its loss, but also made logits for {uses[0]}" if uses else "fused its loss"


def _settled(output: Any) -> Any:
    """With the logits if they were computed, and otherwise with None."""
    if isinstance(output, DeferredLogits):
        return output.computed
    if type(output) in (tuple, list):
        return type(output)(map(_settled, output))
    if isinstance(output, dict) and any(isinstance(v, DeferredLogits) for v in output.values()):
        return type(output)(**{name: _settled(value) for name, value in output.items()})
    return output
