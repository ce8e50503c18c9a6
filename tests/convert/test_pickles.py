"""What release 0.1.0 pickled still loads and trains."""

import pickle
from pathlib import Path

import pytest
import torch

import fused_wgrad as fw
from fused_wgrad._grads._gradients import whole_gradient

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
    gradients = list(map(whole_gradient, model.parameters()))
    torch.testing.assert_close(gradients, saved["gradients"], rtol=2**-6, atol=1e-3)
    assert isinstance(saved["norms"], fw.Norms)

    optimizer = fw.MixedPrecisionOptimizer(torch.optim.AdamW(model.parameters(), 3e-2))
    for _ in range(30):
        optimizer.step()
        optimizer.zero_grad()
        _, loss = backward()
    assert loss < first_loss / 10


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
