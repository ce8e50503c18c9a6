"""Hugging Face's experts in a compiled block."""

import copy

import pytest
import torch
from small_models import batch, small_model, train_both

import fused_wgrad as fw

transformers = pytest.importorskip("transformers")


def test_compiled_experts_take_any_number_of_tokens_under_checkpointing(experts_device):
    device = experts_device
    stock = small_model("mixtral", device, num_hidden_layers=1, output_router_logits=False)
    fused = fw.convert(copy.deepcopy(stock), fuse_loss=True)
    fused.gradient_checkpointing_enable()
    torch.compiler.reset()
    # Inductor takes a minute to build for the CPU.
    backend = "inductor" if device == "cuda" else "aot_eager"
    fused.model.layers[0].mlp.compile(fullgraph=True, dynamic=True, backend=backend)
    with fw.report(fused) as report:
        for sequences in (3, 5):
            train_both(stock, fused, batch(device, sequences))
    assert report.fused_share > 0.95
