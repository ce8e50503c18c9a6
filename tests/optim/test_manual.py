"""The examples in docs/optimizers.md do what it says."""

import copy
import math
import re
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.data import DataLoader

import fused_wgrad as fw

from helpers import BF16, exact_norm, randn
from optimizers import assert_same, checkpoint_of, step_on

PAGE = (Path(__file__).parents[2] / "docs" / "optimizers.md").read_text()
SECTIONS = re.findall(r"^##+ ([^\n]+)\n(?:(?!^#).)*?```python\n(.*?)```", PAGE, re.S | re.M)
EXAMPLES = dict(SECTIONS)


def run(heading, model, **names):
    def loss_of(input):
        return model(input.to(model.weight.dtype)).float().square().mean()

    names |= {"torch": torch, "fw": fw, "model": model, "loss_of": loss_of}
    exec(EXAMPLES[heading], names)
    return names


def test_every_example_has_a_test():
    assert len(EXAMPLES) == PAGE.count("```python") == 9


@pytest.mark.parametrize("heading", ["AdamW", "MasterWeights", "Loss scaling", "Muon with AdamW"])
def test_an_example_lowers_the_loss(device, heading):
    model, batch = nn.Linear(8, 8, device=device), randn(16, 8, device=device)
    before = model(batch).square().mean()
    names = run(heading, model, batches=[batch] * 50)
    for _ in range(10 if heading == "MasterWeights" else 0):
        names["loss_of"](batch).backward()
        names["optimizer"].step()
        names["optimizer"].zero_grad()
    assert names["loss_of"](batch) < 0.98 * before


def test_muon_and_adamw_share_one_clip_and_skip_together():
    model = nn.Linear(8, 8)
    names = run("Muon with AdamW", model, batches=[randn(16, 8) * math.nan, randn(16, 8) * 9])
    muon, adamw = names["optimizers"]
    # After one step, each one's momentum is its gradient times 1 - beta.
    gradients = muon.state[model.weight]["momentum_buffer"], adamw.state[model.bias]["exp_avg"]
    assert exact_norm([gradients[0] / 0.05, gradients[1] / 0.1]) == pytest.approx(1, rel=1e-5)


def stock_run():
    stock = nn.Linear(8, 8)
    step_on(stock, optimizer := torch.optim.AdamW(stock.parameters(), lr=1e-5), range(3))
    return stock, optimizer


def test_fp32_weights_go_in_and_come_out():
    stock, theirs = stock_run()
    given = {"fp32_weights": stock.state_dict(), "stock_state": theirs.state_dict()}
    names = run("fp32 weights in and out", nn.Linear(8, 8), batches=[randn(16, 8)], **given)
    torch.testing.assert_close(names["fp32_weights"], stock.state_dict(), rtol=0, atol=2e-5)
    assert names["optimizer"].state[names["model"].weight]["step"] == 4


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_stock_distributed_checkpoint_is_carried_on(tmp_path):
    stock, theirs = stock_run()
    dcp.save(checkpoint_of(stock, theirs), checkpoint_id=tmp_path)
    ours = run("Distributed checkpoints", model := nn.Linear(8, 8), folder=tmp_path)["optimizer"]
    assert_same(ours.master_state_dict(model), stock.state_dict())
    step_on(stock, theirs, [3])
    step_on(model, ours, [3])
    torch.testing.assert_close(ours.master_state_dict(model), stock.state_dict(), rtol=1e-6, atol=0)


def average_of(history, decays):
    average = history[0].double()
    for weight, decay in zip(history[1:], decays, strict=False):
        average = decay * average + (1 - decay) * weight.double()
    return average


@pytest.mark.parametrize("heading", ["torch", "diffusers"])
def test_an_average_is_as_good_as_fp32(device, heading):
    if heading == "diffusers":
        pytest.importorskip("diffusers.training_utils")
    model, history = fw.convert(nn.Linear(8, 8, device=device, dtype=BF16)), []

    def train_on(_):
        model.weight.data.add_(2**-8)
        history.append(model.weight.detach().clone())

    average = run(heading, model, batches=range(50), train_on=train_on)["average"]
    if heading == "torch":
        found, decays = average.module.weight.detach(), [0.999] * 49
    else:
        found, decays = average.shadow_params[0], map(average.get_decay, range(2, 51))
    torch.testing.assert_close(found, average_of(history, decays).float(), rtol=1e-5, atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*(num_workers|GPU available|LeafSpec)")
def test_lightnings_average_is_as_good_as_fp32_across_validations():
    lightning, history = pytest.importorskip("lightning"), []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = fw.convert(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).bfloat16())

        def training_step(self, batch, _):
            return (self.model(batch) * batch).float().mean()

        def validation_step(self, batch, _):
            validated.append(self.model[0].weight.detach().clone())

        def on_train_batch_end(self, *_):
            history.append(copy.deepcopy(self.model[0].weight.detach()))

        def configure_optimizers(self):
            return fw.AdamW(self.parameters(), lr=0.01)

    callback, validated = run("Lightning", None)["callback"], []
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(
        accelerator="cpu", precision="bf16-true", max_epochs=3, callbacks=[callback], **quiet
    )
    trainer.fit(Module(), *[DataLoader(randn(40, 8), batch_size=4)] * 2)
    found = callback._average_model.module.model[0].weight.detach()
    torch.testing.assert_close(
        found, average_of(history, [0.999] * 29).float(), rtol=1e-5, atol=1e-6
    )
    assert_same(validated[-1], found.bfloat16())
