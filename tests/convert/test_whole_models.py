"""`convert` reaches nearly all of a model, which keeps stock's loss and gradients."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from small_models import MODELS, batch, small_model, train_both

import fused_wgrad as fw

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize("name", MODELS)
def test_small_models_have_stocks_loss_and_gradients(device, name):
    stock = small_model(name, device)
    fused = fw.convert(copy.deepcopy(stock), fuse_loss=True)
    with fw.report(fused) as report:
        assert train_both(stock, fused, batch(device)).logits is None
        train_both(stock, fused, batch(device) | {"num_items_in_batch": torch.tensor(50)})
    assert "fused its loss." in str(report)
    assert report.fused_share > 0.95
    torch.testing.assert_close(fused.state_dict(), stock.state_dict(), rtol=0, atol=0)
    classes = [
        [type(module) for module in model.modules()] for model in (fw.unconvert(fused), stock)
    ]
    assert classes[0] == classes[1]


def test_generation_and_saving_are_stocks(tmp_path):
    stock = small_model("qwen3_moe", output_router_logits=False).eval()
    fused, prompt = fw.convert(copy.deepcopy(stock), fuse_loss=True), batch()["input_ids"]
    assert torch.equal(*(model.generate(prompt, max_new_tokens=3) for model in (stock, fused)))
    for name, model in (("stock", stock), ("fused", fused)):
        model.save_pretrained(tmp_path / name)
    for file in (tmp_path / "stock").iterdir():
        assert file.read_bytes() == (tmp_path / "fused" / file.name).read_bytes()


UNPICKLE = """
import pickle, sys, torch
model, ids = pickle.load(sys.stdin.buffer), torch.ones(1, 4, dtype=torch.int64)
output = model(ids, labels=ids)
output.loss.backward()
assert output.logits is None
assert model.model.layers[0].mlp.experts.config._experts_implementation == "fused_wgrad"
"""


def test_a_pickle_trains_in_another_process():
    # An unpickled stock model cannot find its router logits in transformers 5.17.
    model = small_model("mixtral", output_router_logits=False)
    model = copy.deepcopy(fw.convert(model, fuse_loss=True))
    subprocess.run([sys.executable, "-c", UNPICKLE], input=pickle.dumps(model), check=True)
