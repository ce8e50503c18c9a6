"""`fuse_loss`: a Hugging Face causal language model runs its own forward, but defers its head."""

import functools
import inspect
import sys
import threading
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _torch_internals as internals
from .._grads import _routes
from .._layers._calls import is_eager_call
from .._layers._linear import Linear
from ._deferred_logits import HeadCall, call_module, map_logits, shadowed
from ._kind import LayerKind, Options

_FSDP = "torch.distributed.fsdp."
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

    def obstacle(self, module: Any) -> str | None:
        is_causal = hasattr(module, "generate") and not module.config.is_encoder_decoder
        if not is_causal or module.get_output_embeddings() is None:
            return "it keeps its own loss, as it is not a causal language model"
        reason = super().obstacle(module)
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


def is_defined_in(module: ModuleType, *functions: object) -> bool:
    """False for what another library has patched in, even under the original's name."""
    return all(getattr(each, "__globals__", None) is vars(module) for each in functions)


def _run_with_fused_loss(model: Any, run: Callable[[], Any]) -> Any:
    head = model.get_output_embeddings()
    if head is None or internals.MODULE_CALL in vars(head):  # a model around this one has it
        return run()
    calls: list[HeadCall] = []
    obstacle: str | None = "it did not call its head"
    thread, hooks = threading.get_ident(), internals.saved_tensor_hooks()

    def defer(*args: Any, **kwargs: Any) -> Any:
        nonlocal obstacle
        is_ours = threading.get_ident() == thread and len(args) == 1 and not kwargs
        if not (is_ours and isinstance(args[0], Tensor) and is_eager_call(args[0], args[0])):
            obstacle = "it did not call its head on a plain tensor"
        elif internals.saved_tensor_hooks() != hooks:  # backward would repeat it, and not defer it
            obstacle = "its head is checkpointed"
        elif (obstacle := _obstacle_at_head(model, head)) is None:
            calls.append(HeadCall(head, args[0]))
            return calls[-1].logits
        return call_module(head, *args, **kwargs)

    try:
        with shadowed(head, internals.MODULE_CALL, defer):
            output = run()
        for outcome in [call.finish() for call in calls] or [f"kept its own loss: {obstacle}"]:
            _routes.remark(f"{type(model).__name__} {outcome}.")
        return map_logits(lambda logits: logits.computed, output)  # None, if nothing needed them
    finally:
        for call in calls:
            call.close()


def _obstacle_at_head(model: nn.Module, head: nn.Module) -> str | None:
    if not model.training:
        return "it is in evaluation mode"
    if type(head).forward not in (nn.Linear.forward, Linear.forward):
        return f"its head, {type(head).__name__}, is not a plain Linear"
    if "forward" in vars(head):
        return "its head's forward has been replaced"
    for hook in internals.call_hooks(head):  # only FSDP's may run late, or twice
        if not getattr(getattr(hook, "func", hook), "__module__", "").startswith(_FSDP):
            return "its head has a hook"
    if head not in model.children():
        holders = (m for m in model.modules() if m not in (model, head) and head in m.modules())
        if any(map(internals.call_hooks, holders)):
            return "a module around its head has a hook"
    if hasattr(vars(model).get("_loss_function"), "get_compiler_config"):
        return "its loss_function is compiled"
    if not is_defined_in(F, F.cross_entropy):
        return "another library has replaced torch's cross_entropy"
    return None
