"""Unmodified megatron-core on our kernels. It is imported only inside ranks, after install()."""

import collections
import importlib.util
import os
from unittest import mock

import pytest
import torch

import fused_wgrad as fw
from fused_wgrad._build import _extension
from fused_wgrad._kernels import _wgrad
from fused_wgrad.compat import _apex

from helpers import BF16, FP32, assert_matches, exact_norm, product, randn
from ranks import run_on_ranks

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("megatron") is None, reason="needs megatron-core"
)

STEPS, MICROBATCHES, LAYERS = 20, 2, 2
VOCABULARY, SEQUENCE, BATCH, HIDDEN = 512, 64, 4, 128
MAX_NORM = 0.5


def start_megatron(tensor_parallel_size):
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    fw.compat.install()
    torch.compiler.set_stance("force_eager")  # Megatron compiles its pointwise functions
    from megatron.core import parallel_state

    parallel_state.initialize_model_parallel(tensor_parallel_size)


def column_parallel_linear_accumulates(rank):
    start_megatron(2)
    from megatron.core import ModelParallelConfig
    from megatron.core.tensor_parallel import ColumnParallelLinear

    for dtype, grad_dtype in [(FP32, FP32), (BF16, FP32), (BF16, BF16)]:
        config = ModelParallelConfig(
            tensor_model_parallel_size=2,
            params_dtype=dtype,
            use_cpu_initialization=True,
            gradient_accumulation_fusion=True,
        )
        layer = ColumnParallelLinear(24, 32, config=config, init_method=torch.nn.init.normal_)
        main_grad = layer.weight.main_grad = torch.zeros(16, 24, dtype=grad_dtype)
        for _ in range(2):
            input, grad_output = randn(5, 3, 24, dtype=dtype), randn(2, 5, 3, 16, dtype=dtype)[rank]
            expected = product(input, grad_output) + main_grad
            with mock.patch.object(_wgrad, "accumulate", wraps=_wgrad.accumulate) as accumulate:
                layer(input.requires_grad_())[0].backward(grad_output)
            assert accumulate.call_count == 1 and layer.weight.grad is None
            assert_matches(main_grad, expected, dtype)


def the_documented_flags_are_needed():
    """Each turns off a default of pretrain_gpt.py that needs a kernel with no stand-in."""
    from megatron.core.fusions.fused_softmax import FusedScaleMaskSoftmax
    from megatron.core.models.gpt import gpt_layer_specs
    from megatron.core.transformer import TransformerConfig

    def first_norm(**settings):
        config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=2, **settings)
        norm = gpt_layer_specs.get_gpt_layer_local_spec().submodules.input_layernorm
        return norm(config, hidden_size=8)

    assert type(first_norm()) is torch.nn.LayerNorm
    assert not gpt_layer_specs.HAVE_TE  # --transformer-impl local
    with pytest.raises(AssertionError, match="persist_layer_norm"):  # --no-persist-layer-norm
        first_norm(persist_layer_norm=True)
    with pytest.raises(ImportError, match="softmax_cuda"):  # --no-masked-softmax-fusion
        FusedScaleMaskSoftmax.get_batch_per_block(64, 64, 4, 4)
    with pytest.raises(ValueError, match="apply_rope_fusion"):  # --no-rope-fusion
        first_norm(apply_rope_fusion=True)
    with pytest.raises(AssertionError, match="sequence parallel"):
        first_norm(sequence_parallel=True, tensor_model_parallel_size=2)


def on_the_cpu(rank):
    column_parallel_linear_accumulates(rank)
    if not any(map(importlib.util.find_spec, ("apex", "transformer_engine"))):
        the_documented_flags_are_needed()


def test_column_parallel_linear_runs_on_the_cpu_and_the_documented_flags_are_needed():
    run_on_ranks(2, on_the_cpu)


class CountingExtension:
    """Passes calls on to the compiled extension, and counts those that it did not decline."""

    def __init__(self):
        self.extension = _extension.load()
        self.counts = collections.Counter()

    def __getattr__(self, name):
        def counted(*arguments):
            result = getattr(self.extension, name)(*arguments)
            self.counts[name.removesuffix("_if_usual")] += bool(result)
            return result

        return counted


def in_megatrons_ddp(config, module):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    ddp_config = DistributedDataParallelConfig(grad_reduce_in_fp32=True, overlap_grad_reduce=True)
    return DistributedDataParallel(config, ddp_config, module)


def gpt_config(fused):
    from megatron.core.transformer import TransformerConfig

    return TransformerConfig(
        num_layers=LAYERS,
        hidden_size=HIDDEN,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=True,
        params_dtype=BF16,
        use_cpu_initialization=True,
        gradient_accumulation_fusion=fused,
    )


def small_gpt(fused):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
    from megatron.core.transformer.module import Float16Module

    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0)
    config = gpt_config(fused)
    spec = get_gpt_layer_local_spec()
    gpt = GPTModel(config, spec, VOCABULARY, SEQUENCE, share_embeddings_and_output_weights=True)
    model = in_megatrons_ddp(config, Float16Module(config, gpt.cuda()))
    settings = OptimizerConfig(lr=1e-3, bf16=True, params_dtype=BF16, clip_grad=MAX_NORM)
    return model, get_megatron_optimizer(settings, [model])


def train(fused):
    """Returns each step's loss and norm, and how often each of our kernels ran."""
    model, optimizer = small_gpt(fused)
    positions = torch.arange(SEQUENCE, device="cuda").expand(BATCH, -1)
    future = torch.ones(1, 1, SEQUENCE, SEQUENCE, dtype=torch.bool, device="cuda").triu(1)
    generator = torch.Generator().manual_seed(0)

    def microbatch():
        tokens = torch.randint(32, (BATCH, SEQUENCE), generator=generator).cuda()
        loss = model(tokens, positions, future, labels=tokens + 1).mean() / MICROBATCHES
        loss.backward()
        return loss.item()

    def gradient_norm():
        return exact_norm(parameter.main_grad for parameter in model.parameters())

    losses, norms, extension = [], [], CountingExtension()
    with mock.patch.object(_extension, "_module", extension):
        for _ in range(STEPS):
            model.zero_grad_buffer()
            optimizer.zero_grad()
            with model.no_sync():
                loss = sum(microbatch() for _ in range(MICROBATCHES - 1))
            losses.append(loss + microbatch())
            model.finish_grad_sync()
            expected_norm = gradient_norm()
            stepped, norm, _ = optimizer.step()
            assert stepped and norm == pytest.approx(expected_norm, rel=1e-5)
            assert gradient_norm() == pytest.approx(min(norm, MAX_NORM), rel=1e-5)
            norms.append(norm)
    return losses, norms, extension.counts


def gpt_trains_fused_as_unfused():
    from megatron.core.optimizer import clip_grads

    assert clip_grads.l2_norm_impl is _apex.multi_tensor_l2norm
    losses, norms, counts = train(fused=True)
    unfused_losses, unfused_norms, unfused_counts = train(fused=False)
    print(f"{losses=}\n{unfused_losses=}\n{norms=}\n{unfused_norms=}\n{counts=}")

    linear_layers = 4 * LAYERS + 1
    assert counts["wgrad"] == STEPS * MICROBATCHES * linear_layers
    assert counts["norm"] == STEPS
    assert counts["scale"] == sum(norm > MAX_NORM for norm in norms) > 0
    assert unfused_counts["wgrad"] == 0
    assert losses[-1] < 0.7 * losses[0]
    # The unfused run rounds each gradient to bf16, and the two drift apart from there.
    assert norms[0] == pytest.approx(unfused_norms[0], rel=1e-3)
    assert losses == pytest.approx(unfused_losses, rel=5e-3)
    assert norms == pytest.approx(unfused_norms, rel=2e-2)


def our_layers_work_in_megatrons_ddp():
    totals = []
    for layer_class in (torch.nn.Linear, fw.Linear):
        torch.manual_seed(0)
        embedding, hidden, head = torch.nn.Embedding(32, 32), *(layer_class(32, 32) for _ in "ab")
        head.weight = embedding.weight
        module = torch.nn.Sequential(embedding, hidden, torch.nn.Tanh(), hidden, head).cuda()
        model = in_megatrons_ddp(gpt_config(fused=True), module)
        first, last = torch.randint(32, (2, 64)).cuda()
        with model.no_sync():
            model(first).square().mean().backward()
        model(last).square().mean().backward()
        model.finish_grad_sync()
        assert hidden.weight.grad_added_to_main_grad == (layer_class is fw.Linear)
        totals.append([parameter.main_grad for parameter in module.parameters()])
    torch.testing.assert_close(*totals, rtol=1e-4, atol=1e-5)


def on_the_gpu(rank):
    start_megatron(1)
    gpt_trains_fused_as_unfused()
    our_layers_work_in_megatrons_ddp()


@pytest.mark.gpu
@pytest.mark.skipif(
    importlib.util.find_spec("transformer_engine") is not None,
    reason="with Transformer Engine installed, Megatron takes its norm from there",
)
def test_a_small_gpt_trains_on_our_kernels_and_our_layers_work_in_megatrons_ddp():
    run_on_ranks(1, on_the_gpu, backend="nccl")  # one process: Megatron is slow to import
