"""`nn.Embedding`, with a backward that adds to only the rows that were used."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _torch_internals as internals
from .._build import _extension
from .._grads._gradients import is_folded_by_owner
from .._kernels import _reference, _rows
from . import _compiled
from ._calls import is_compiled_call, is_eager_call
from ._destination import Destination, Formula, Kernel

_NO_ROW = -1


class Embedding(nn.Embedding):
    # Set by `convert`.
    _fuse_compiled = False

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
            return F.embedding(input, self.weight, self.padding_idx, *options)
        else:  # TorchScript does not compile this branch
            return _look_up(self, input)


def _look_up(layer: Embedding, ids: Tensor) -> Tensor:
    weight = layer.weight
    is_tensor = isinstance(weight, Tensor)  # not while torch.fx traces
    trains = is_tensor and weight.requires_grad and weight.is_floating_point()
    if trains and unfused_option(layer) is None and not is_folded_by_owner(weight):
        if is_eager_call(ids, weight):
            return _fused(ids, weight, layer.padding_idx)
        if is_compiled_call(ids, weight):
            fuse = layer._fuse_compiled and not _compiled.has_hooks(weight)
            if fuse or _compiled.goes_round_the_graph(weight):
                return _CompiledEmbedding.apply(ids, weight, layer.padding_idx, fuse)
    return nn.Embedding.forward(layer, ids)


def _fused(ids: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
    module = _extension.if_loaded()
    if (
        module is not None
        and _extension.serves(weight)
        and min(ids.numel(), weight.numel()) > 0
        # A mode must see the calls that stock makes.
        and not internals.in_function_mode()
        and not internals.dispatch_mode_count()
    ):
        return module.embedding(ids, weight, _skipped_row(padding_idx, weight.shape[0]))  # in C++
    return _apply_fused(ids, weight, padding_idx)


def _skipped_row(padding_idx: int | None, height: int) -> int:
    return _NO_ROW if padding_idx is None else padding_idx % height


def unfused_option(layer: nn.Embedding) -> str | None:
    if layer.max_norm is not None:
        return "max_norm"
    if layer.scale_grad_by_freq:
        return "scale_grad_by_freq"
    return "sparse" if layer.sparse else None


def rows_gradient(
    ids: Tensor, grad_output: Tensor, height: int, padding_idx: int | None
) -> tuple[Kernel, Formula]:
    ids, rows = ids.reshape(-1), _reference.as_rows(grad_output)
    skipped = _skipped_row(padding_idx, height)
    return (
        lambda buffer, overwrite, _: _rows.add_rows(rows, ids, buffer, overwrite, skipped),
        lambda dtype: _rows.row_sums(rows.to(dtype), ids, height, skipped),
    )


class _FusedEmbedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        # Checkpointing and offloading hand back saved tensors without their attributes.
        ctx.layer = weight, padding_idx
        ctx.set_materialize_grads(False)
        # The result may be a view, and a Function's views cannot be changed in place.
        return F.embedding(ids, weight, padding_idx).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_output is None:
            return None, None, None
        (ids,), (weight, padding_idx) = ctx.saved_tensors, ctx.layer
        with Destination(weight, ctx.next_functions[1][0], grad_output) as to:
            to.add_with(*rows_gradient(ids, grad_output, len(weight), padding_idx), partial=True)
        return None, to.result, None


# Function.apply first looks for torch.func's wrappers, which is_eager_call has ruled out.
_apply_fused = super(torch.autograd.Function, _FusedEmbedding).apply  # type: ignore[misc]


class _CompiledEmbedding(torch.autograd.Function):
    """What torch.compile traces: fused, or else at least not rounded on its way to fp32."""

    @staticmethod
    def forward(
        ctx: Any, ids: Tensor, weight: Tensor, padding_idx: int | None, fuse: bool
    ) -> Tensor:
        ctx.save_for_backward(ids, weight)
        ctx.padding_idx, ctx.fuse = padding_idx, fuse
        return F.embedding(ids, weight, padding_idx).clone()  # not a view

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        ids, weight = ctx.saved_tensors
        operators, layer = torch.ops.fused_wgrad, (ids, grad_output, weight, ctx.padding_idx)
        operators.embedding_backward(*layer, ctx.fuse)
        return None, None if ctx.fuse else operators.embedding_through_the_graph(*layer), None, None


@_compiled.backward_operator("fused_wgrad::embedding_backward")
def _embedding_backward(
    ids: Tensor, grad_output: Tensor, weight: Tensor, padding_idx: int | None, fuse: bool
) -> None:
    gradient = rows_gradient(ids, grad_output, len(weight), padding_idx)
    _compiled.deliver(weight, grad_output, *gradient, fuse, partial=True)


def _like_output(
    ids: Tensor, grad_output: Tensor, weight: Tensor, padding_idx: int | None
) -> Tensor:
    return weight.new_empty(weight.shape)


@_compiled.output_operator("fused_wgrad::embedding_through_the_graph", _like_output)
def _through_the_graph(
    ids: Tensor, grad_output: Tensor, weight: Tensor, padding_idx: int | None
) -> Tensor:
    _, formula = rows_gradient(ids, grad_output, len(weight), padding_idx)
    return _compiled.graph_output(weight, formula)
