"""examples/fsdp.py, as its docstring runs it."""

import re

from set_ups import ROOT, torchrun


def test_the_example_resumes_on_another_number_of_ranks(tmp_path):
    def train(size, steps):
        options = "--checkpoint", tmp_path, "--steps", steps, "--width", 32
        options += "--backend", "aot_eager"  # Inductor would take minutes
        output = torchrun(size, ROOT / "examples/fsdp.py", *options, needs=["transformers"])
        assert float(re.search(r"Fused: ([\d.]+)%", output)[1]) > 99
        return {
            int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+),", output)
        }

    losses = train(2, steps=6) | (resumed := train(1, steps=8))
    assert list(resumed) == [7, 8]
    assert losses[8] < losses[5] < losses[1] - 0.1
