"""Whole models compile into one graph, with their experts, embeddings and loss."""

import copy

import pytest
import torch
from small_models import batch, small_model, train_both

import fused_wgrad as fw

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize(
    ("name", "fuse_compiled"),
    [("gemma2", True), ("falcon", True), ("gpt_oss", True), ("gpt_oss", False)],
)
def test_one_compiled_graph(name, fuse_compiled):
    stock = small_model(name, num_hidden_layers=1, output_router_logits=False)
    fused = fw.convert(copy.deepcopy(stock), fuse_loss=True, fuse_compiled=fuse_compiled)
    torch.compiler.reset()
    fused.compile(fullgraph=True, backend="aot_eager")
    with fw.report(fused) as report:
        train_both(stock, fused, batch())
    assert (report.fused_share > 0.95) == fuse_compiled
