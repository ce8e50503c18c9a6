"""The error of a linear layer's three FP8 products, on a pretrained model's own tensors.

    python -m benchmarks.fp8_error [MODEL] [--device cuda]

It needs transformers and torchao, and downloads the model. The text is Python's own manual.
"""

import argparse
import copy
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pydoc_data.topics import topics
from statistics import mean
from typing import Any

import torch
from torch import Tensor, nn

import fused_wgrad as fw
from fused_wgrad._layers import _fp8

from .table import Table

TOKENS = 2048
PRODUCTS = ("output", "input's gradient", "weight's gradient")
RIVAL = "torchao, tensor-wise"


def recorded(name: str, device: str) -> Iterator[tuple[nn.Linear, Tensor, Tensor]]:
    """Each linear layer but the head, with its input and its output's gradient, in bf16."""
    import transformers

    # Run in fp32 and rounded afterwards: many CPUs would take an hour in bf16.
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    ids = transformers.AutoTokenizer.from_pretrained(name)(topics["specialnames"]).input_ids
    batch = torch.tensor([ids[:TOKENS]], device=device)
    seen: list[tuple[Any, Tensor, Any]] = []

    def record(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        output.retain_grad()
        seen.append((layer, inputs[0], output))

    layers = [layer for layer in model.base_model.modules() if isinstance(layer, nn.Linear)]
    hooks = [layer.register_forward_hook(record) for layer in layers]
    model(input_ids=batch, labels=batch).loss.backward()
    model.zero_grad()
    for hook in hooks:
        hook.remove()
    for layer, input, output in seen:
        layer.bias = None
        yield layer.bfloat16(), input[0].detach().bfloat16(), output.grad[0].bfloat16()


def _torchao(recipe: str, layer: nn.Linear) -> nn.Module:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=layer.weight.is_cpu)
    return convert_to_float8_training(layer, config=config)


CONTENDERS = {
    "ours": partial(fw.convert, grad_dtype=torch.float32, fp8=True),
    RIVAL: partial(_torchao, "tensorwise"),
    "torchao, row-wise": partial(_torchao, "rowwise"),
}


def _errors(layer: nn.Linear, input: Tensor, grad_output: Tensor) -> dict[str, list[float]]:
    x, w, dy = (each.detach().double() for each in (input, layer.weight, grad_output))
    exact, errors = (x @ w.T, dy @ w, dy.T @ x), {}
    for name, convert in CONTENDERS.items():
        twin, leaf = convert(copy.deepcopy(layer).train()), input.clone().requires_grad_()
        output = twin(leaf)
        output.backward(grad_output)
        pairs: Any = zip((output.detach(), leaf.grad, twin.weight.grad), exact, strict=True)
        errors[name] = [100 * float((found - true).norm() / true.norm()) for found, true in pairs]
    return errors


def run(model: str, device: str) -> Table:
    _fp8.LEAST_WIDTH = 0  # a small model's layers stand in for a large one's
    errors: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in PRODUCTS}
    for tensors in recorded(model, device):
        for contender, three in _errors(*tensors).items():
            for product, error in zip(PRODUCTS, three, strict=True):
                errors[product][contender].append(error)
    table = Table(f"Distance from fp64 in the layers of {model}, on {device}", "%")
    for product, found in errors.items():
        table.rows[f"{product}, mean"] = {name: mean(each) for name, each in found.items()}
        table.rows[f"{product}, worst"] = {name: max(each) for name, each in found.items()}
        ratios = [a / b for a, b in zip(found["ours"], found[RIVAL], strict=True)]
        table.notes.append(
            f"{product}: `ours` is {min(ratios):.4f} to {max(ratios):.4f} times `{RIVAL}`, over "
            f"{len(ratios)} layers"
        )
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fp8_error", description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    print(run(**vars(parser.parse_args())).markdown())
