"""`nn.Embedding`, with a backward that adds to only the rows that were used."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _torch_internals as internals
from .._build import _autograd
from .._kernels import _reference, _rows
from . import _compiled
from ._calls import is_compiled_call, is_eager_call, not_a_view
from ._destination import Destination

_NO_ROW = -1


class Embedding(nn.Embedding):
    # Set by `convert`.
    _fuses_compiled = True

    def forward(self, input: Tensor) -> Tensor:
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        if torch.jit.is_scripting() or not hasattr(self, "_fuses_compiled"):
            return F.embedding(input, self.weight, self.padding_idx, *options)
        else:  # TorchScript does not compile this branch
            return look_up(input, self.weight, self.padding_idx, *options, self._fuses_compiled)


def look_up(
    ids: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    fuse_compiled: bool = True,
) -> Tensor:
    """`F.embedding`."""
    is_tensor = isinstance(weight, Tensor)  # not while torch.fx traces
    trains = is_tensor and weight.requires_grad and weight.is_floating_point()
    has_options = max_norm is not None or scale_grad_by_freq or sparse
    rows = weight.shape[0] if trains and weight.dim() == 2 and weight.numel() > 0 else 0
    if not has_options and -rows <= (padding_idx or 0) < rows:
        skipped = _NO_ROW if padding_idx is None else padding_idx % rows
        if is_eager_call(ids, weight):
            module = _autograd.module or _autograd.load()
            output = None if module is None else module.try_embedding(ids, weight, skipped)
            return _fused(ids, weight, skipped) if output is None else output
        if fuse_compiled and is_compiled_call(ids, weight):
            return _compiled_embedding(ids, weight, skipped)
    return F.embedding(ids, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)


internals.hide_from_dynamo(look_up)  # unless it traces the caller too


def unfused_option(layer: nn.Embedding) -> str | None:
    if layer.max_norm is not None:
        return "max_norm"
    if layer.scale_grad_by_freq:
        return "scale_grad_by_freq"
    return "sparse" if layer.sparse else None


class _FusedEmbedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, skipped: int) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.layer = weight, skipped
        ctx.set_materialize_grads(False)
        return not_a_view(F.embedding(ids, weight))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_output is None:
            return None, None, None
        (ids,), (weight, skipped) = ctx.saved_tensors, ctx.layer
        return None, *embedding_gradients(weight, None, ids, grad_output, skipped)


def _fused(ids: Tensor, weight: Tensor, skipped: int) -> Tensor:
    return _FusedEmbedding.apply(ids, weight, skipped)


_compiled_embedding = _compiled.forward_operator("embedding", _fused)


@_compiled.backward_operator("embedding_backward")
def embedding_gradients(
    weight: Tensor, bias: Tensor | None, ids: Tensor, grad_output: Tensor, skipped: int
) -> _compiled.Gradients:
    ids, rows = ids.reshape(-1), _reference.as_rows(grad_output)
    with Destination(weight, grad_output) as to:
        to.add_with(
            lambda buffer, overwrite, _: _rows.add_rows(rows, ids, buffer, overwrite, skipped),
            lambda dtype: _rows.row_sums(rows.to(dtype), ids, len(weight), skipped),
            partial=True,
        )
    return to.result, None
