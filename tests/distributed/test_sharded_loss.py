"""The loss that `convert` gives a causal language model, with sharded weights or logits."""

import copy

import pytest
import torch
from small_models import batch, small_model
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel

import fused_wgrad as fw

from helpers import relative_error

pytest.importorskip("transformers")
pytestmark = pytest.mark.only_on("2-gloo", "2-nccl")


def test_fsdp_has_stocks_gradients(ranks):
    torch.manual_seed(0)
    stock, inputs = (
        small_model("llama", ranks.device, tie_word_embeddings=False),
        batch(ranks.device),
    )
    model = fw.convert(copy.deepcopy(stock))
    for unit in (model.lm_head, model):
        fully_shard(unit, mesh=ranks.mesh(dp=-1))
    loss = model(**inputs).loss
    assert "LogitsLoss" in loss.grad_fn.name()
    torch.autograd.backward([loss, stock(**inputs).loss])
    for parameter, twin in zip(model.parameters(), stock.parameters(), strict=True):
        assert relative_error(parameter.grad.full_tensor(), twin.grad) < 1e-4


def test_logits_that_are_split_by_class_get_stocks_loss(ranks):
    torch.manual_seed(0)
    stock, labels = small_model("llama"), batch(ranks.device)["labels"]
    logits = torch.randn(3, 10, 100, device=ranks.device)
    split = distribute_tensor(logits, ranks.mesh(tp=-1), [Shard(2)])
    with loss_parallel():
        loss = fw.convert(copy.deepcopy(stock)).loss_function(split, labels, 100)
    torch.testing.assert_close(loss.full_tensor(), stock.loss_function(logits, labels, 100))
