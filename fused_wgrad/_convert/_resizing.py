"""Converts the new head that a Hugging Face model's `resize_token_embeddings` builds."""

import sys
import weakref
from typing import Any

from torch import nn

from .._grads import _wide
from ._kind import Options
from ._torch_layers import LinearKind

_METHOD = "resize_token_embeddings"


def follow(root: nn.Module, follows: bool) -> None:
    base: Any = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    for model in (module for module in root.modules() if isinstance(module, base)):
        if follows:
            vars(model).setdefault(_METHOD, Resize(model))
        elif isinstance(vars(model).get(_METHOD), Resize):
            del vars(model)[_METHOD]


class Resize:
    """Stands in for the method, on one model."""

    def __init__(self, model: nn.Module) -> None:
        self._model: Any = weakref.ref(model)  # or only the garbage collector could free the model

    def __reduce__(self) -> tuple[Any, ...]:
        return Resize, (self._model(),)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model()
        old = model.get_output_embeddings()
        result = getattr(type(model), _METHOD)(model, *args, **kwargs)
        new = model.get_output_embeddings()
        if type(new) is nn.Linear and new is not old and hasattr(old, "_fuses_compiled"):
            LinearKind().switch(new, Options(fuse_compiled=old._fuses_compiled))
            if "_fp8" in vars(old):
                vars(new)["_fp8"] = old._fp8
            tracker = _wide.tracker_of(old)
            _wide.track(new, widens_all=tracker is not None and tracker.widens_all)
        return result
