"""`python -m benchmarks.convergence TEXT` trains on a text file, and plots each recipe's loss.

A small Llama learns its bytes from scratch, and a pretrained model is fine-tuned on it. One run
leaves most of a GPU idle, so each is a CUDA graph on a stream of its own.
"""

import argparse
import copy
import json
import math
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import fused_wgrad as fw
from fused_wgrad._layers import _fp8

from . import timing, training

SEEDS = 3
BATCH, LENGTH = 16, 256
HELD_OUT_BATCHES = 16
EAGER_STEPS = 2  # before the capture
SMOOTHING = 20  # steps for each point of a curve
SMALL_LLAMA: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_attention_heads": 4,
    "num_hidden_layers": 4,
}
COLORS = {"bf16": "#0b5fd0", "state_bits=8": "#4a9d5b", "fp8=True": "#c03a8c", "torchao": "#e08a1e"}


class Task(NamedTuple):
    model: Callable[[], Any]  # in fp32
    tokens: Tensor
    steps: int
    lr: float
    beta2: float
    recipes: list[str]


def from_scratch(text: Path) -> Task:
    import transformers

    config = transformers.AutoConfig.for_model(**SMALL_LLAMA, use_cache=False)
    tokens = torch.frombuffer(bytearray(text.read_bytes()), dtype=torch.uint8).long()
    model = partial(transformers.AutoModelForCausalLM.from_config, config)
    return Task(model, tokens, 1000, 2e-3, 0.95, list(COLORS))


def fine_tune(text: Path, name: str) -> Task:
    import transformers

    lines = text.read_text(errors="replace").splitlines(keepends=True)
    ids = transformers.AutoTokenizer.from_pretrained(name)(lines).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = torch.tensor([token for line in ids for token in line])
    return Task(partial(copy.deepcopy, model), tokens, 300, 1e-4, 0.999, ["bf16", "state_bits=8"])


def _loss(model: Any, rows: Tensor) -> Tensor:
    # Given no mask, transformers would read the positions on the host.
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=rows.device).tril()
    logits = model(input_ids=rows[:, :-1], attention_mask=mask, use_cache=False).logits
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), rows[:, 1:].flatten())


class Run:
    """One recipe and seed. A step takes its batch and its rate from the device."""

    def __init__(self, task: Task, recipe: str, seed: int) -> None:
        device, self.task, self.recipe = training.DEVICE, task, recipe
        torch.manual_seed(seed)
        self.model = task.model().to(device).train()
        rows = task.tokens.to(device).unfold(0, LENGTH + 1, LENGTH)
        self.rows, self.held_out = rows.tensor_split([-HELD_OUT_BATCHES * BATCH])
        self.order = torch.randint(len(self.rows), (task.steps, BATCH)).to(device)
        share = torch.arange(1, task.steps + 1, device=device) / task.steps
        self.rates = task.lr * (20 * share).clamp(max=1) * (0.55 + 0.45 * (math.pi * share).cos())
        self.count = torch.zeros(1, dtype=torch.long, device=device)
        self.losses = torch.zeros(task.steps, device=device)
        self.optimizer = self._optimizer(lr=self.rates[0].clone(), betas=(0.9, task.beta2))

    def _optimizer(self, **settings: Any) -> torch.optim.Optimizer:
        if self.recipe == "torchao":  # at its most accurate: on fp32 weights, under autocast
            from torchao.float8 import convert_to_float8_training

            convert_to_float8_training(self.model.model.layers)
            return torch.optim.AdamW(
                self.model.parameters(), **settings, fused=True, capturable=True
            )
        for parameter in self.model.parameters():  # not the rotary frequencies
            parameter.data = parameter.data.bfloat16()
        fw.convert(self.model, fp8=self.recipe == "fp8=True")
        bits = 8 if self.recipe == "state_bits=8" else 32
        return fw.AdamW(self.model.parameters(), **settings, max_norm=1.0, state_bits=bits)

    def backward(self) -> None:
        is_stock = self.recipe == "torchao"
        with torch.autocast(training.DEVICE, torch.bfloat16, is_stock, cache_enabled=False):
            loss = _loss(self.model, self.rows[self.order[self.count][0]])
        loss.backward()
        self.losses.index_copy_(0, self.count, loss.detach()[None])
        if is_stock:
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)

    def update(self) -> None:
        self.optimizer.param_groups[0]["lr"].copy_(self.rates[self.count][0])
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.count += 1

    def captured(self) -> Callable[[], None]:
        """Takes the first steps, and returns what takes one more."""
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(EAGER_STEPS):
                self.backward()
                self.update()
            stream.synchronize()
            graph.capture_begin()
            self.backward()
            self.update()
            graph.capture_end()

        def replay() -> None:
            with torch.cuda.stream(stream):
                graph.replay()

        return replay

    @torch.no_grad()
    def result(self) -> dict[str, Any]:
        """All recipes' weights are judged alike: in a stock model, in fp32."""
        judge = self.task.model().to(training.DEVICE).eval()
        if isinstance(self.optimizer, fw.AdamW):
            judge.load_state_dict(self.optimizer.master_state_dict(self.model))
        else:
            judge.load_state_dict(self.model.state_dict())
        held_out = torch.stack([_loss(judge, rows) for rows in self.held_out.split(BATCH)]).mean()
        curve = [round(loss, 4) for loss in self.losses.view(-1, SMOOTHING).mean(1).tolist()]
        return {"held_out": round(float(held_out), 4), "curve": curve}


def train(task: Task) -> dict[str, list[dict[str, Any]]]:
    """Each recipe's results, by seed."""
    _fp8.LEAST_WIDTH = 0  # or layers this small would stay in bf16
    runs = {name: [Run(task, name, seed) for seed in range(SEEDS)] for name in task.recipes}
    replays = [run.captured() for some in runs.values() for run in some]
    for _ in range(task.steps - EAGER_STEPS):
        for replay in replays:
            replay()
    torch.cuda.synchronize()
    return {name: [run.result() for run in some] for name, some in runs.items()}


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 6.5), layout="constrained")
    panels = figure.subplots(len(results["tasks"]), 2, width_ratios=(3, 2), squeeze=False)
    for (title, recipes), (curves, ends) in zip(results["tasks"].items(), panels, strict=True):
        for place, (name, runs) in enumerate(recipes.items()):
            means = list(map(statistics.mean, zip(*(run["curve"] for run in runs), strict=True)))
            steps = [SMOOTHING * (index + 1) for index in range(len(means))]
            curves.plot(steps, means, color=COLORS[name], label=name, lw=4 if place == 0 else 1.2)
            for run, marker in zip(runs, "os^", strict=False):
                ends.plot(place, run["held_out"], marker, color=COLORS[name], fillstyle="none")
        curves.set_title(title, loc="left", fontweight="bold")
        curves.set(xlabel="step", ylabel=f"training loss, mean of {SEEDS} seeds")
        curves.legend(frameon=False)
        ends.set_xticks(range(len(recipes)), list(recipes))
        ends.set(ylabel="held-out loss; a shape for each seed", xlim=(-0.5, len(recipes) - 0.5))
    figure.supxlabel(results["machine"], fontsize=9)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.convergence", description=__doc__)
    parser.add_argument("text", type=Path, help="of some megabytes")
    parser.add_argument("--pretrained", default="EleutherAI/pythia-14m", help="a name or a folder")
    parser.add_argument("--output", type=Path, default=Path("results"))
    arguments = parser.parse_args()
    tasks = {
        "A small Llama, from scratch": from_scratch(arguments.text),
        f"{Path(arguments.pretrained).name}, fine-tuned": fine_tune(
            arguments.text, arguments.pretrained
        ),
    }
    results: dict[str, Any] = {"machine": timing.machine(), "tasks": {}}
    arguments.output.mkdir(parents=True, exist_ok=True)
    for title, task in tasks.items():
        results["tasks"][title] = found = train(task)
        for name, runs in found.items():
            print(f"{title}, {name}: held-out loss", *(run["held_out"] for run in runs), flush=True)
        (arguments.output / "convergence.json").write_text(json.dumps(results) + "\n")
    draw(results, arguments.output / "convergence.png")


if __name__ == "__main__":
    main()
