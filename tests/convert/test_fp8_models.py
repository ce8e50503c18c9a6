"""Which layers `fp8=True` takes, what the report says of them, and that a model learns."""

import copy

import pytest
import torch
from small_models import batch, small_model
from torch import nn

import fused_wgrad as fw

from fp8_models import any_width
from helpers import BF16, FP32, relative_error


def reported(model, run):
    """The names under each of the report's headings on FP8."""
    with fw.report(model) as report:
        run()
    groups, names = {}, []
    for line in str(report).splitlines():
        if line.startswith("  "):
            names.append(line.strip())
        else:
            names = groups.setdefault(line, []) if "in FP8" in line else []
    return groups


def test_the_rule_is_on_the_weights_shape(device):
    shapes = {"a": (1024, 3072), "b": (1024, 1024), "c": (1544, 1544), "unused": (1536, 1536)}
    model = nn.ModuleDict({name: nn.Linear(*shape) for name, shape in shapes.items()})
    stock = copy.deepcopy(model.to(device, BF16))
    fw.convert(model, fp8=True)

    def run():
        for name in "abc":
            input = torch.randn(3, shapes[name][0], dtype=BF16, device=device)
            assert model[name](input).equal(stock[name](input)) == (name != "a")

    groups = reported(model, run)
    assert list(groups.values()) == [["a"], ["b"], ["c"], ["unused"]]
    reasons = "Ran in FP8", "too small to gain", "multiples of 16", "not called in training mode"
    assert all(reason in heading for reason, heading in zip(reasons, groups, strict=True))


def test_a_hugging_face_head_is_known_whatever_its_name_and_width():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 48, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    model = transformers.BertForMaskedLM(transformers.BertConfig(**sizes, num_attention_heads=2))
    fw.convert(model, fp8=True)
    groups = reported(model, lambda: model(torch.arange(8)[None]).logits.sum().backward())
    assert groups["Not in FP8, because it is a language model's head:"] == [
        "cls.predictions.decoder"
    ]


def test_a_head_is_known_by_its_width(device):
    layers = nn.Embedding(64, 32), nn.Linear(32, 64), nn.Linear(64, 32), nn.Linear(32, 64)
    model = fw.convert(nn.Sequential(*layers).to(device), fp8=True)
    with any_width():
        groups = reported(model, lambda: model(torch.arange(5, device=device)))
    assert groups == {
        "Ran in FP8:": ["1", "2"],
        "Not in FP8, because it is a language model's head:": ["3"],
    }


def test_stocks_layers_cannot_be_shown_to_the_compiler():
    with pytest.raises(ValueError, match="fp8=True needs fuse_compiled=True"):
        fw.convert(nn.Linear(8, 8), fp8=True, fuse_compiled=False)


@pytest.mark.parametrize(
    ("name", "compiles"),
    [("llama", False), ("llama", True), ("gpt2", False), ("falcon", False), ("falcon", True)],
)
def test_every_layer_but_the_head_runs_in_fp8(device, name, compiles):
    torch.compiler.reset()
    stock = small_model(name, device, vocab_size=128, initializer_range=0.02)
    model, inputs = fw.convert(copy.deepcopy(stock), fp8=True), batch(device)
    blocks = model.model.layers if name == "llama" else model.transformer.h
    for block in blocks if compiles else ():
        block.compile(backend="aot_eager", fullgraph=True)

    def run(model=model):
        torch.manual_seed(1)  # for dropout
        model(**inputs).loss.backward()

    run(stock)
    with any_width():
        ran, head = reported(model, run).values()
    assert (len(ran), head) == (14 if name == "llama" else 8, ["lm_head"])
    ours, theirs = (torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (model, stock))
    assert 0.001 < relative_error(ours, theirs) < 0.1


@pytest.mark.parametrize("state_bits", [32, 8])
def test_a_model_learns_as_in_bf16(device, state_bits):
    stock = small_model("llama", device, initializer_range=0.02).to(BF16)
    inputs, losses = batch(device), []
    for fp8 in (False, True):
        model = fw.convert(copy.deepcopy(stock), fp8=fp8)
        optimizer = fw.AdamW(model.parameters(), lr=3e-3, max_norm=1.0, state_bits=state_bits)
        for _ in range(30):
            optimizer.zero_grad()
            with any_width():
                loss = model(**inputs).loss
            loss.backward()
            optimizer.step()
        assert all(parameter.grad.dtype is FP32 for parameter in model.parameters())
        losses.append(loss.item())
    assert losses[0] < 2.5 and losses[1] != losses[0]
    assert losses[1] == pytest.approx(losses[0], rel=0.05)
