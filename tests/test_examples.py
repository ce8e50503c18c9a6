"""The README's first example and the scripts that it points to run."""

import re
import runpy
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]


def test_the_readmes_first_example(capsys):
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1], {})
    assert float(capsys.readouterr().out.split()[-1]) > 0


def test_the_demo_trains_both_models_alike(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["demo.py", "--steps", "12"])
    runpy.run_path(str(ROOT / "examples" / "demo.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert ("No GPU" in output) != torch.cuda.is_available()
    first_loss = float(re.search(r"loss: stock ([\d.]+)", output)[1])
    rows = re.findall(r"^(?:stock|fused) +[\d.]+ ms +(\S+) +(\S+)$", output, re.M)
    (stock_error, stock_loss), (error, loss) = (map(float, row) for row in rows)
    assert error < stock_error / 100
    assert loss < first_loss
    assert abs(loss - stock_loss) < stock_loss / 20


def test_the_experts_learn(device):
    losses = runpy.run_path(str(ROOT / "examples" / "experts.py"))["train"](device)
    assert losses[-1] < losses[0] / 10
