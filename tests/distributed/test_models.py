"""Hugging Face models with tied embeddings, experts and `fuse_loss`, under DDP and FSDP2."""

import copy
import os
from unittest import mock

import pytest
import torch
from packaging.version import Version
from small_models import batch, small_model
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import fused_wgrad as fw

from helpers import BF16, FP32, relative_error

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.only_on("2-gloo", "2-nccl")

OPTIONS = {
    "initializer_range": 0.05,
    "output_router_logits": False,
    # Each token goes to every expert, so that rounding cannot change its route.
    "num_local_experts": 8,
    "num_experts_per_tok": 8,
    # With two sinks, their gradient may nearly cancel, and stock bf16 is then up to 10% off.
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
}


def shard(model, mesh, **options):
    """As accelerate does it: the head gathers its weight in hooks of its own."""
    inner = model.model
    tied = model.lm_head.weight is inner.embed_tokens.weight
    ends = [inner.embed_tokens, model.lm_head]
    for unit in (*inner.layers, *([[inner.norm, *ends]] if tied else ends), model):
        fully_shard(unit, mesh=mesh, **options)
    return model


def convert(model, **options):
    return fw.convert(model, grad_dtype=FP32, fuse_loss=True, **options)


def with_compiled_experts(model):
    torch.compiler.reset()
    for layer in model.model.layers:
        layer.mlp.compile(fullgraph=True, backend="aot_eager")
    return convert(model)


ENGINES = {
    "ddp": lambda model, mesh: DistributedDataParallel(convert(model)),
    "bf16 ddp": lambda model, mesh: DistributedDataParallel(convert(model.bfloat16())),
    "one unit": lambda model, mesh: fully_shard(convert(model), mesh=mesh),
    "units, converted later": lambda model, mesh: convert(shard(model, mesh)),
    "units, compiled": lambda model, mesh: shard(with_compiled_experts(model), mesh),
    "bf16 units": lambda model, mesh: shard(convert(model.bfloat16()), mesh),
    "bf16 results": lambda model, mesh: shard(
        convert(model), mesh, mp_policy=MixedPrecisionPolicy(BF16, FP32, output_dtype=BF16)
    ),
}


def train_and_compare(ranks, name, engine, loss_function=None):
    """Returns the last output, and the report."""
    torch.manual_seed(0)
    # Both start from weights that bf16 holds.
    stock = small_model(name, **OPTIONS).to(ranks.device, BF16).float()
    if loss_function is not None:
        stock.loss_function = loss_function
    model, batches = copy.deepcopy(stock), [batch(ranks.device) for _ in range(4)]
    wrapped = ENGINES[engine](model, ranks.mesh(dp=-1))
    with fw.report(model) as report:
        for inputs in batches[ranks.rank :: 2]:
            output = wrapped(**inputs)
            output.loss.backward()
    for inputs in batches:
        (stock(**inputs).loss / 2).backward()
    for (key, parameter), twin in zip(model.named_parameters(), stock.parameters(), strict=True):
        gradient = parameter.grad
        gradient = gradient.full_tensor() if isinstance(gradient, DTensor) else gradient
        assert gradient.dtype is FP32
        error = relative_error(gradient, twin.grad)
        assert error < (5e-2 if "bf16" in engine else 1e-4), (key, error)
    return output, report


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_gradients_are_stocks_and_fused(ranks, name, engine):
    output, report = train_and_compare(ranks, name, engine)
    assert output.logits is None and output.loss.dtype is (BF16 if "results" in engine else FP32)
    assert report.fused_share > 0.95


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_a_sharded_head_gives_logits_after_all(ranks, name):
    def with_z_loss(logits, labels, *_, **__):
        loss = torch.nn.functional.cross_entropy(logits.view(-1, 99), labels.view(-1))
        return loss + logits.logsumexp(-1).square().mean()

    output, _ = train_and_compare(ranks, name, "units, converted later", with_z_loss)
    assert output.logits.shape == (3, 10, 99)


@pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"), reason="needs a newer transformers"
)
@pytest.mark.only_on("2-gloo")
@pytest.mark.parametrize(
    "name, sizes",
    [("llama", {}), ("qwen3_moe", {}), ("qwen3_moe", {"ep_size": 2}), ("gpt_oss", {"ep_size": 2})],
    ids=str,
)
def test_layers_fuse_under_the_parallelism_of_transformers(ranks, name, sizes, tmp_path):
    from transformers.distributed import DistributedConfig

    torch.manual_seed(0)
    stock = small_model(name, vocab_size=100, tie_word_embeddings=False, **OPTIONS)
    stock.save_pretrained(tmp_path)
    torch.distributed.barrier()
    rank = str(ranks.rank)
    with mock.patch.dict(os.environ, RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2"):
        config = DistributedConfig(tp_size=2, **sizes)
        stock, fused = (
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path, distributed_config=config)
            for _ in range(2)
        )
    inputs = batch()
    with fw.report(fw.convert(fused)) as report:
        for model in (stock, fused) * 2:
            model.train()(**inputs).loss.backward()
    found, expected = (
        [p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad for p in m.parameters()]
        for m in (fused, stock)
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
    assert report.fused_share > 0.85 and "_proj " not in str(report), str(report)
    assert "proj.weight" not in str(report), str(report)
