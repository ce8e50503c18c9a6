"""The recipes of docs/distributed.md, as printed."""

import copy
import os
import re
from unittest import mock

import pytest
import torch

from helpers import FP32, exact_norm
from set_ups import ROOT

BEGINNING, *SECTIONS = re.split(r"^## ", (ROOT / "docs/distributed.md").read_text(), flags=re.M)
RECIPES = {section.splitlines()[0]: section for section in SECTIONS if "```python" in section}


def run(text, names):
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.S)), names)


@pytest.mark.only_on("4-gloo")
@pytest.mark.parametrize("title", RECIPES)
def test_a_recipe_steps_by_the_norm_that_one_process_finds(ranks, title, tmp_path):
    os.chdir(tmp_path)
    names = {}
    with mock.patch.object(torch.cuda, "is_available", lambda: False):  # one GPU is too few
        run(BEGINNING, names)
        alone = copy.deepcopy(names["model"]).double()
        run(RECIPES[title], names)
    data = names["data"][: 2 if "DTensor" in title else 4].double()
    names["loss_of"](alone(data), data).backward()
    expected = exact_norm(parameter.grad for parameter in alone.parameters())
    optimizer = names["optimizer"]
    assert optimizer.grad_norm.item() == pytest.approx(expected, rel=5e-3)  # activations are bf16
    assert {state["exp_avg"].dtype for state in optimizer.state.values()} == {FP32}
