"""Runs a recipe of docs/recipes.md as printed, and checks that it learns and fuses."""

import importlib.util
import math
import re
from pathlib import Path

import pytest
import torch

import fused_wgrad as fw

from helpers import FP32, assert_matches, product

ROOT = Path(__file__).resolve().parents[1]
BEGINNING, *SECTIONS = re.split(r"^## ", (ROOT / "docs" / "recipes.md").read_text(), flags=re.M)
RECIPES = {section.splitlines()[0]: section for section in SECTIONS}
ON_RANKS = ["FSDP2", "DDP", "Megatron"]
NEEDS = {
    "The Hugging Face Trainer": "accelerate",
    "TRL": "trl",
    "Lightning": "lightning",
    "Liger": "liger_kernel",
    "Megatron": "megatron",
}

ON_GPU = torch.cuda.is_available()  # the recipes choose their device


def code_of(text):
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.S))


def skip_without_frameworks(title):
    for name in ("transformers", NEEDS.get(title, "torch")):
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"needs {name}")


def check(title, change=lambda code: code, share=0.98):
    """Returns the names that the recipe has set."""
    names = {"__name__": "__main__"}
    torch.manual_seed(0)
    if title == "Megatron":
        exec(code_of(RECIPES[title]), names)
        grad_output = torch.ones_like(names["output"])
        assert_matches(names["layer"].weight.main_grad, product(names["input"], grad_output))
        return names

    exec(change(code_of(BEGINNING + RECIPES[title])), names)
    model = names["model"]
    tokens = names["tokens"][:8].to(model.device)
    with fw.report(model) as report:
        loss = names.get("parallel", model)(input_ids=tokens, labels=tokens).loss
        loss.backward()
    assert loss < math.log(model.config.vocab_size) - 0.5  # where a random model starts
    assert report.fused_share > (0.8 if title == "TRL" else share)  # which bypasses the head
    assert {parameter.grad.dtype for parameter in model.parameters()} == {FP32}
    assert model.model.rotary_emb.inv_freq.dtype is FP32
    return names
