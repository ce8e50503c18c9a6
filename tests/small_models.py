"""Small Hugging Face causal language models, with random weights."""

import pytest
import torch

VOCABULARY = 99
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "use_cache": False,
    "initializer_range": 0.2,  # logits large enough for a cap or a scale to matter
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 16}
_ROUTED = {**_LLAMA, "num_experts_per_tok": 2, "output_router_logits": True}
MODELS = {
    "llama": {**_LLAMA, "tie_word_embeddings": True},
    "gemma": _LLAMA,
    "gemma2": {**_LLAMA, "final_logit_softcapping": 2.0},
    "granite": {**_LLAMA, "logits_scaling": 3.0},
    "cohere": {**_LLAMA, "logit_scale": 0.5},
    "gpt2": {},
    "falcon": {"bias": True},
    "qwen3_moe": {**_ROUTED, "num_experts": 4, "moe_intermediate_size": 24},
    "mixtral": {**_ROUTED, "num_local_experts": 4},
    "gpt_oss": {**_ROUTED, "num_local_experts": 4},
}


def small_model(name, device="cpu", **changes):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(name, **_SIZES | MODELS.get(name, {}) | changes)
    return transformers.AutoModelForCausalLM.from_config(config).to(device).train()


def batch(device="cpu", sequences=3):
    ids = torch.randint(VOCABULARY, (sequences, 10), device=device)
    labels = ids.clone()
    labels[:, :3] = -100
    return {"input_ids": ids, "labels": labels}


def train_both(stock, fused, inputs):
    """One pass of each, which must give the same loss and gradients. Returns fused's output."""
    outputs = []
    for model in (stock, fused):
        torch.manual_seed(1)  # for dropout
        outputs.append(model(**inputs))
        outputs[-1][0].backward()
    torch.testing.assert_close(outputs[1][0], outputs[0][0])
    expected, found = ({n: p.grad for n, p in m.named_parameters()} for m in (stock, fused))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
    return outputs[1]
