"""Compiled blocks under FSDP2 and checkpointing, with a real model."""

import copy

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

import fused_wgrad as fw

import whole_numbers as exact
from helpers import BF16, FP32, relative_error

transformers = pytest.importorskip("transformers")


@pytest.mark.only_on("2-gloo", "2-nccl")
@pytest.mark.parametrize("checkpoints", ["inside", "outside"])
def test_compiled_blocks_are_fused_and_follow_fp64(ranks, checkpoints):
    torch.compiler.reset()
    config = transformers.LlamaConfig(
        hidden_size=32,
        intermediate_size=64,
        num_attention_heads=2,
        num_hidden_layers=2,
        vocab_size=64,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config).to(ranks.device, BF16)
    reference = copy.deepcopy(model).double()
    fw.convert(model, grad_dtype=FP32)
    blocks = model.model.layers
    for index, block in enumerate(blocks):
        blocks[index] = checkpoint_wrapper(block)
        if checkpoints == "inside":
            blocks[index] = torch.compile(blocks[index], fullgraph=True, backend="aot_eager")
        else:
            block.compile(fullgraph=True, backend="aot_eager")
    for module in (*blocks, model):
        fully_shard(module, mesh=ranks.mesh(dp=-1))

    batches = torch.randint(64, (3, ranks.size, 2, 16), device=ranks.device)
    # With the `kernels` package installed, attention sets a context variable.
    allowed = torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
    with allowed, fw.report(model) as report:
        for index, batch in enumerate(batches):
            model.set_requires_gradient_sync(index != 1)
            model(batch[ranks.rank], labels=batch[ranks.rank]).loss.backward()
            reference(batch.flatten(0, 1), labels=batch.flatten(0, 1)).loss.backward()
    norms = sum(p.numel() for name, p in model.named_parameters() if "norm" in name)
    assert report.fused_share == pytest.approx(1 - norms / model.num_parameters())
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert ours.grad.dtype is FP32
        assert relative_error(exact.whole(ours.grad), theirs.grad.cpu()) < 0.03, name
