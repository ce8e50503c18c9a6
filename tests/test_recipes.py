"""The recipes for one process."""

import pytest
import torch

from helpers import relative_error
from ranks import run_on_ranks
from recipes import ON_GPU, ON_RANKS, RECIPES, check, skip_without_frameworks

pytestmark = [pytest.mark.gpu] if ON_GPU else []


@pytest.mark.parametrize("title", [t for t in RECIPES if t not in (*ON_RANKS, "Liger")])
def test_in_one_process(title, tmp_path, monkeypatch):
    skip_without_frameworks(title)
    monkeypatch.chdir(tmp_path)
    with torch.compiler.set_stance(force_backend="aot_eager"):  # Inductor would take a minute
        check(title)


def assert_same_gradients(ours, theirs):
    """After the recipe's steps, so that a lost micro-batch in any of them would show."""
    pairs = zip(ours["model"].parameters(), theirs["model"].parameters(), strict=True)
    assert max(relative_error(one.grad, other.grad) for one, other in pairs) < 0.1


@pytest.mark.gpu
def test_reduce_overhead_replays_graphs_and_trains_as_eager_code_does():
    title, counters = "CUDA graphs, with reduce-overhead", torch._dynamo.utils.counters
    skip_without_frameworks(title)
    torch.compiler.reset()
    counters.clear()
    with torch.profiler.profile() as profile:
        replayed = check(title)
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert any("GraphLaunch" in event.name for event in profile.events())
    with torch.compiler.set_stance("force_eager"):
        assert_same_gradients(replayed, check(title))


def check_liger(rank):
    plain = check("Liger", lambda code: code.replace("\napply_liger", "\n# apply_liger"))
    ours = check("Liger")
    assert "Liger" in repr(ours["model"])
    assert_same_gradients(ours, plain)
    theirs = check("Liger", lambda code: code.replace("entropy=False", "entropy=True"), share=0.79)
    assert_same_gradients(theirs, plain)


@pytest.mark.gpu
def test_liger():
    skip_without_frameworks("Liger")
    run_on_ranks(1, check_liger)  # in a process of its own, since Liger patches transformers
