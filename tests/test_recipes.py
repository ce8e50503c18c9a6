"""The recipes for one process."""

import pytest
import torch

from recipes import ON_GPU, ON_RANKS, RECIPES, check, skip_without_frameworks

pytestmark = [pytest.mark.gpu] if ON_GPU else []


@pytest.mark.parametrize("title", [title for title in RECIPES if title not in ON_RANKS])
def test_in_one_process(title, tmp_path, monkeypatch):
    skip_without_frameworks(title)
    monkeypatch.chdir(tmp_path)
    with torch.compiler.set_stance(force_backend="aot_eager"):  # Inductor would take a minute
        check(title)
