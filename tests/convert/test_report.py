"""`report` says what really happened to each gradient, and `unconvert` undoes `convert`."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import fused_wgrad as fw

from helpers import FP32, randn


def reason_for(name, report):
    before, found, _ = str(report).partition(f"\n  {name} ")
    return [line for line in before.splitlines() if line.endswith(":")][-1] if found else None


def network(device="cpu", **options):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8)).to(device)
    return fw.convert(model, **options)


@pytest.mark.parametrize("setting", ["grad", "main_grad", "checkpointed", "compiled"])
def test_the_share_is_of_elements_and_the_gradients_are_unchanged(device, setting):
    model = network(device)
    twin, input = copy.deepcopy(model), randn(4, 8, device=device)
    run = {
        "checkpointed": lambda x: checkpoint(model, x, use_reentrant=False),
        "compiled": torch.compile(model, backend="aot_eager", fullgraph=True),
    }.get(setting, model)
    if setting == "main_grad":
        fw.attach_main_grads(model.parameters())
    with fw.report(model) as report:
        for _ in range(2):
            run(input).square().sum().backward()
            twin(input).square().sum().backward()
    assert report.fused_share == 144 / 160
    assert reason_for("1.weight", report) == "Not fused, because LayerNorm has no fused backward:"
    assert reason_for("0.weight", report) is None
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(getattr(ours, "main_grad", ours.grad), theirs.grad)


def hooked(model, input):
    model[0].weight.register_hook(lambda gradient: gradient)
    model(input).sum().backward()


def compiled(model, input):
    torch.compile(fw.convert(model, fuse_compiled=False), backend="aot_eager")(
        input
    ).sum().backward()


class Tagged(torch.Tensor):
    pass


REASONS = {
    "tensor hook": hooked,
    "fuse_compiled=False": compiled,
    "another operation": lambda m, x: (m(x).sum() + m[0].weight.sum()).backward(),
    "not fused uses it (MmBackward0)": lambda m, x: (x @ m[0].weight).sum().backward(),
    "torch.func": lambda m, x: torch.vmap(m)(x).sum().backward(),
    "on a Tagged": lambda m, x: m(x.as_subclass(Tagged)).sum().backward(),
    "autograd.grad": lambda m, x: torch.autograd.grad(m(x).sum(), m[0].weight),
    "not converted": lambda m, x: fw.unconvert(m)(x).sum().backward(),
    "no gradient": lambda m, x: m[2](x).sum().backward(),
}


@pytest.mark.parametrize("reason", REASONS)
def test_each_other_parameter_has_its_reason(device, reason):
    model = network(device)
    with fw.report(model) as report:
        REASONS[reason](model, randn(4, 8, device=device))
    assert [each for each in REASONS if each in reason_for("0.weight", report)] == [reason]


def test_each_gradients_dtype_is_given():
    model = network().bfloat16()

    def lines():
        with fw.report(model) as report:
            model(randn(4, 8).bfloat16()).sum().backward()
        model.zero_grad()
        return str(report).splitlines()

    assert lines()[1] == "Gradients are torch.bfloat16."
    model[0].weight.main_grad = torch.zeros(8, 8)
    assert lines()[1:3] == [
        "Gradients are torch.bfloat16, but for these.",
        "In torch.float32: 0.weight.",
    ]
    fw.convert(model, grad_dtype=FP32)
    assert lines()[1] == "Gradients are torch.float32."
    assert lines()[-1].split() == ["1.bias", "8", "torch.float32"]


@pytest.mark.parametrize(
    "layer, why",
    [(nn.Conv2d(1, 1, 1), "no linear layer"), (nn.Embedding(2, 2, sparse=True), "uses sparse")],
)
def test_convert_warns_once_if_it_finds_nothing(layer, why, recwarn):
    fw.convert(nn.Sequential(layer, nn.Linear(1, 1)))
    assert not recwarn
    fw.convert(nn.Sequential(layer, copy.deepcopy(layer)))
    assert [why in str(warning.message) for warning in recwarn] == [True]


def test_frozen_and_parametrized_layers():
    model = nn.Sequential(nn.Linear(2, 2), parametrizations.weight_norm(nn.Linear(2, 2)))
    model[0].weight.requires_grad_(False)
    with fw.report(fw.convert(model)) as report:
        model(randn(2)).sum().backward()
    assert "frozen" in reason_for("0.bias", report) and reason_for("0.weight", report) is None
    assert "parametrized" in reason_for("1.parametrizations.weight.original0", report)


def test_a_report_ends_with_its_block():
    model = network()
    with pytest.raises(KeyError), fw.report(model) as report:
        raise KeyError
    model(randn(4, 8)).sum().backward()
    assert report.fused_share == 0 and "No parameter got a gradient" in str(report)


class Custom(nn.Linear):
    pass


def test_unconvert_leaves_nothing_of_ours():
    stock = nn.Sequential(nn.Linear(2, 2), Custom(2, 2), nn.LayerNorm(2)).bfloat16()
    model = fw.convert(copy.deepcopy(stock), grad_dtype=FP32)
    assert fw.unconvert(model) is model
    assert list(map(type, model)) == list(map(type, stock))
    assert b"fused_wgrad" not in pickle.dumps(model)


def test_layers_under_accelerates_hooks_are_converted_and_restored():
    hooks = pytest.importorskip("accelerate.hooks")
    layer = hooks.add_hook_to_module(nn.Linear(4, 4), hooks.AlignDevicesHook("cpu"))
    for change, share in ((fw.convert, 1), (fw.unconvert, 0)):
        with fw.report(change(layer)) as report:
            layer(randn(2, 4)).sum().backward()
        assert report.fused_share == share
