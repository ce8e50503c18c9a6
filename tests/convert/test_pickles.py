"""What release 0.1.0 pickled still loads and trains."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from small_models import train_both

import fused_wgrad as fw

from helpers import BF16, FP32

DATA = Path(__file__).parents[1] / "data"


def test_a_released_model_loads_and_trains():
    saved = torch.load(DATA / "model_0.1.0.pt", weights_only=False)
    model = saved["model"]

    def backward():
        output = model["experts"](model["layers"](saved["input"]), torch.tensor([2, 6]))
        loss = output.float().square().mean()
        loss.backward()
        return output, loss.item()

    with fw.report(model) as report:
        output, first_loss = backward()
    assert report.fused_share == 272 / 288
    torch.testing.assert_close(output, saved["output"])
    gradients = [p.grad for p in model.parameters()]
    torch.testing.assert_close(
        gradients, saved["gradients"], rtol=2**-6, atol=1e-3, check_dtype=False
    )
    assert isinstance(saved["norms"], fw.Norms)

    optimizer = fw.MasterWeights(torch.optim.AdamW(model.parameters(), 3e-2))
    for _ in range(30):
        optimizer.step()
        optimizer.zero_grad()
        _, loss = backward()
    assert loss < first_loss / 10


@pytest.mark.parametrize(
    "name, dtype, grad_dtype",
    [
        ("reuse_casts", FP32, FP32),
        ("fuse_compiled", BF16, BF16),
        ("grad_dtype", BF16, FP32),
        ("optimizer", BF16, BF16),  # it had one, which was not stored with it
        ("stale", BF16, FP32),  # its main_grads hold a step's values, after zero_grad(lazy=True)
    ],
)
def test_a_model_released_with_an_option_trains_as_a_new_one(name, dtype, grad_dtype):
    saved = torch.load(DATA / "options_0.1.0.pt", weights_only=False)
    old, new = saved[name], saved["stock"].to(dtype)
    new.load_state_dict(old.state_dict())
    fw.convert(new, grad_dtype=FP32 if grad_dtype is FP32 else None)
    for model in (old, new):
        model(torch.arange(4)).square().sum().backward()
    for ours, theirs in zip(old.parameters(), new.parameters(), strict=True):
        assert ours.grad.double().equal(theirs.grad.double())
    for model in (old, new):
        optimizer = fw.MasterWeights(torch.optim.SGD(model.parameters(), lr=0.01))
        for _ in range(2):
            optimizer.step()
            optimizer.zero_grad()
            model(torch.arange(4)).square().sum().backward()
    torch.testing.assert_close(old.state_dict(), new.state_dict(), rtol=0, atol=0)


def test_a_released_grad_dtype_lasts_until_unconvert():
    model = torch.load(DATA / "options_0.1.0.pt", weights_only=False)["grad_dtype"]
    model = pickle.loads(pickle.dumps(model))
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    assert {p.grad_dtype for p in model.half().parameters()} == {FP32}
    assert {p.grad_dtype for p in fw.unconvert(model).bfloat16().parameters()} == {BF16}


def test_released_experts_with_a_fused_loss_and_every_other_option():
    transformers = pytest.importorskip("transformers", minversion="5.27")  # which pickled it
    model = torch.load(DATA / "mixtral_0.1.0.pt", weights_only=False)
    stock = transformers.AutoModelForCausalLM.from_config(model.config).train()
    stock.load_state_dict(model.state_dict())
    ids = torch.arange(8).view(2, 4)
    with fw.report(model) as report:
        output = train_both(stock, model, {"input_ids": ids, "labels": ids})
    assert output.logits is None and report.fused_share > 0.9


def test_a_released_conv1d_loads_fused():
    pytest.importorskip("transformers")
    layer = torch.load(DATA / "conv1d_0.1.0.pt", weights_only=False)
    with fw.report(layer) as report:
        layer(torch.ones(3, 8)).sum().backward()
    assert report.fused_share == 1 and layer.weight.grad.eq(3).all()


def test_new_pickles_name_the_public_classes():
    for value in (fw.Linear(1, 1), fw.GroupedLinear(1, 1, 1), fw.l2_norm([])):
        assert b"fused_wgrad._" not in pickle.dumps(value)
        assert type(pickle.loads(pickle.dumps(value))) is type(value)
