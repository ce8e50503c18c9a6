"""The examples in docs/optimizers.md train."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import fused_wgrad as fw

from helpers import randn

PAGE = Path(__file__).parents[2] / "docs" / "optimizers.md"
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_lowers_the_loss(device, example):
    model, batch = nn.Linear(8, 8, device=device), randn(16, 8, device=device)

    def loss_of(input):
        return model(input.to(model.weight.dtype)).float().square().mean()

    before = loss_of(batch)
    names = {"torch": torch, "fw": fw, "model": model, "loss_of": loss_of, "batches": [batch] * 50}
    exec(example, names)
    if "optimizer.step()" not in example:
        for _ in range(10):
            loss_of(batch).backward()
            names["optimizer"].step()
            names["optimizer"].zero_grad()
    assert loss_of(batch) < 0.98 * before
