"""Imports point down, private torch names stay in their files, and torch is left as it was."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

import fused_wgrad as fw

ROOT = Path(fw.__file__).parent
LAYERS = [
    "_cli",
    "compat",
    "tensor_parallel",
    "_convert",
    "_optim",
    "_layers",
    "_norms",
    "_engines",
    "_grads",
    "_kernels",
    "_build",
    "_torch_internals",
]
ABOVE_ALL = {"__init__", "__main__", "_old_names"}


def modules(layer, but=None):
    """The package and the syntax tree of each."""
    for path in [*ROOT.glob(f"{layer}.py"), *ROOT.glob(f"{layer}/**/*.py")]:
        if path.name == but:
            continue
        package = ".".join(path.parent.relative_to(ROOT.parent).parts)
        yield package, ast.parse(path.read_text())


def imports(package, tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{alias.name}" for alias in node.names)


def test_every_module_has_its_place():
    found = {path.relative_to(ROOT).parts[0].removesuffix(".py") for path in ROOT.rglob("*.py")}
    assert found == {*LAYERS, *ABOVE_ALL}


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_imports_point_down(layer):
    allowed = LAYERS[LAYERS.index(layer) :]
    names = [name.split(".") for module in modules(layer) for name in imports(*module)]
    assert [n for n in names if n[0] == "fused_wgrad" and [*n, ""][1] not in allowed] == []


TENSOR_ATTRIBUTES = {"_base", "_version", "_cdata", "_backward_hooks", "_is_zerotensor"}


def is_private(name):
    parts = name.split(".")
    if parts[0] not in ("torch", "nn", "dist", "F"):
        return len(parts) > 1 and parts[-1] in TENSOR_ATTRIBUTES and parts[0] != "fused_wgrad"
    return any(p.startswith("_") and not p.startswith(("__", "_foreach_")) for p in parts)


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_private_torch_names_live_in_the_files_of_internals(layer):
    names = []
    for package, tree in modules(layer, but="_internals.py"):
        names += imports(package, tree)
        names += (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    assert sorted(set(filter(is_private, names))) == []


TWO_LINES = """
import torch
import torch._dynamo  # every optimizer imports it, and it replaces some of torch's functions
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

def state():
    owners = nn.Module, nn.utils, nn.utils.clip_grad, nn.functional, torch.optim.Optimizer
    hooks = [v for k, v in vars(nn.modules.module).items() if k.startswith("_global_") and v]
    hooks += [_global_optimizer_pre_hooks, _global_optimizer_post_hooks]
    return [dict(vars(owner)) for owner in owners], list(map(len, hooks))

before = state()
import fused_wgrad as fw
assert state() == before
model = fw.convert(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), grad_dtype=torch.float32)
optimizer = fw.AdamW(model.bfloat16().parameters(), max_norm=1.0)
model(torch.ones(4).bfloat16()).sum().backward()
optimizer.step()
assert state() == before
assert not any(vars(parameter.untyped_storage()) for parameter in model.parameters())
fw.attach_main_grads(model.parameters())
model(torch.ones(4).bfloat16()).sum().backward()
assert state() == before
"""


def test_nothing_patches_torch_or_sets_global_hooks():
    subprocess.run([sys.executable, "-c", TWO_LINES], check=True)
