"""Routes tokens through the 3-D weights of Hugging Face's experts modules."""

from typing import Any

import torch
from torch import Tensor

from .._torch_internals import dtensor_behind
from ._autocast import compute_dtype
from ._grouped_linear import grouped_affine


def run_experts(
    experts: Any, tokens: Tensor, choices: Tensor, shares: Tensor, fuse_compiled: bool
) -> Tensor:
    """`choices` and `shares` are `(tokens, top_k)`.

    A choice past the last expert is another rank's. Those sort last, so they get zeros.
    """
    count, top_k = experts.down_proj.shape[0], choices.shape[-1]
    sorted_choices, order = choices.reshape(-1).int().sort(stable=True)
    places = torch.empty_like(order).scatter_(
        0, order, torch.arange(len(order), device=order.device)
    )
    numbers = torch.arange(count, dtype=torch.int32, device=order.device)
    offs = torch.searchsorted(sorted_choices, numbers, right=True, out_int32=True)

    def project(rows: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name)
        bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
        rows = rows.to(compute_dtype(weight))
        # Under tensor and expert parallelism, transformers has swapped in the local shard.
        whole = None if torch.compiler.is_dynamo_compiling() else dtensor_behind(weight)
        return grouped_affine(rows, weight, offs, bias, experts.is_transposed, fuse_compiled, whole)

    rows = _Spread.apply(tokens.to(compute_dtype(experts.down_proj)), order, places, top_k)
    if experts.has_gate:
        rows = experts._apply_gate(project(rows, "gate_up_proj"))
    else:
        rows = experts.act_fn(project(rows, "up_proj"))
    rows = project(rows, "down_proj")
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, sorted_choices.long().clamp(max=count - 1))
    rows = _Spread.apply(rows, places, order, 1).unflatten(0, (-1, top_k))
    return (rows * shares.reshape(-1, top_k, 1)).sum(1).to(tokens.dtype)


class _Spread(torch.autograd.Function):
    """`rows.repeat_interleave(copies, 0)[order]`, where `places` is the inverse of `order`.

    Its backward gathers too. Indexing's would sort the rows again, or add them in no fixed order.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, places: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(places)
        ctx.copies = copies
        return rows.index_select(0, order if copies == 1 else order // copies)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        gradient = grad_output.index_select(0, ctx.saved_tensors[0])
        if ctx.copies > 1:
            gradient = gradient.unflatten(0, (-1, ctx.copies)).sum(1)
        return gradient, None, None, None
