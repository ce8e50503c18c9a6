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


REASONS = {
    "tensor hook": hooked,
    "fuse_compiled=False": compiled,
    "another operation": lambda m, x: (m(x).sum() + m[0].weight.sum()).backward(),
    "without calling": lambda m, x: (x @ m[0].weight).sum().backward(),
    "autograd.grad": lambda m, x: torch.autograd.grad(m(x).sum(), m[0].weight),
    "not converted": lambda m, x: fw.unconvert(m)(x).sum().backward(),
    "no gradient": lambda m, x: m[2](x).sum().backward(),
}


@pytest.mark.parametrize("reason", REASONS)
def test_each_other_parameter_has_its_reason(device, reason):
    model = network(device)
    with fw.report(model) as report:
        REASONS[reason](model, randn(4, 8, device=device))
    assert reason in reason_for("0.weight", report)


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
