"""Without a C++ compiler, gradients on the CPU are still right, and are not rounded."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import sys, warnings
import torch
from torch import nn
import fused_wgrad as fw

model = nn.Sequential(nn.Embedding(2, 2), nn.Linear(2, 2)).bfloat16()
for parameter in model.parameters():
    nn.init.ones_(parameter)
fw.convert(model, grad_dtype=torch.float32)
model[1].bias.main_grad = torch.zeros(2)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        model(torch.zeros(257, dtype=torch.long)).sum().backward()  # bf16 has no 257
assert model[0].weight.grad[0].eq(4 * 257).all() and model[1].weight.grad.eq(2 * 257).all()
assert model[1].bias.main_grad.eq(2 * 257).all() and model[1].bias.grad is None
assert sum("no C++ compiler" in str(each.message) for each in caught) == int(sys.argv[1])

model.zero_grad()
torch.compile(model, backend="aot_eager", fullgraph=True)(torch.arange(2)).sum().backward()
assert model[1].weight.grad.eq(2).all()
"""


@pytest.mark.parametrize(("backend", "warnings"), [("auto", "1"), ("reference", "0")])
def test_gradients_are_right(tmp_path, backend, warnings):
    settings = {"CXX": "absent", "FUSED_WGRAD_CACHE": str(tmp_path), "FUSED_WGRAD_BACKEND": backend}
    subprocess.run([sys.executable, "-c", PROGRAM, warnings], env=os.environ | settings, check=True)
