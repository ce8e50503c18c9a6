"""`fp8=True`: which linear layers are asked to run in FP8, and the report's lines on which did."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from .._kernels._fp8 import dtype_on
from .._layers import _fp8
from .._layers._calls import is_plain
from .._layers._linear import TransposedLinear

_NOT_RUN = (
    "it was not called in training mode, or ran on a DTensor or another tensor subclass, in fp64, "
    "on a cast or a reshape of its weight, or under torch.func or compiled autograd"
)


def check(root: nn.Module, fuse_compiled: bool) -> None:
    """Raises, before anything is switched, if FP8 cannot be had."""
    if not fuse_compiled:
        raise ValueError(
            "fp8=True needs fuse_compiled=True: otherwise torch.compile sees stock's layers"
        )
    for device in {parameter.device for parameter in root.parameters()}:
        dtype_on(device)


def mark(root: nn.Module, fp8: bool) -> None:
    """Call it once the layers are switched. A head is marked False, and the report lists it."""
    for module in root.modules():
        vars(module).pop("_fp8", None)
    if fp8:
        layers = {
            name: module
            for name, module in root.named_modules()
            if isinstance(module, nn.Linear | TransposedLinear)
        }
        heads = _heads(root, layers)
        for name, layer in layers.items():
            vars(layer)["_fp8"] = name not in heads


def _heads(root: nn.Module, layers: dict[str, Any]) -> set[str]:
    """By name, by a Hugging Face model's word, or by an output for each row of the embedding."""
    asks = (getattr(module, "get_output_embeddings", None) for module in root.modules())
    declared = [ask() for ask in asks if ask is not None]
    named = {n for n, layer in layers.items() if "lm_head" in n.split(".") or layer in declared}
    sizes = [module.num_embeddings for module in root.modules() if isinstance(module, nn.Embedding)]
    vocabulary = max(sizes, default=-1)
    as_wide = [n for n, layer in layers.items() if getattr(layer, "out_features", 0) == vocabulary]
    return named | set(as_wide[-1:])


def obstacle(layer: Any) -> str | None:
    """Why a marked layer never runs in FP8."""
    if not layer._fp8:
        return "it is a language model's head"
    if "_fuses_compiled" not in vars(layer):
        return "it is not converted"
    if nn.parameter.is_lazy(layer.weight) or layer.weight.dim() != 2:
        return None
    return _fp8.shape_obstacle(*layer.weight.shape)


@contextmanager
def watching(root: nn.Module, remarks: dict[str, None]) -> Iterator[None]:
    """Adds to a report's remarks the layers that ran in FP8, and why the others did not."""
    marked = {name or "(the module)": m for name, m in root.named_modules() if "_fp8" in vars(m)}
    waiting: dict[str, Any] = {name: m for name, m in marked.items() if obstacle(m) is None}
    ran = set()

    def watcher(weight: Tensor) -> None:
        # By address: the layer may pass an alias, and FSDP puts another parameter in its place.
        for name, layer in list(waiting.items()):
            if is_plain(layer.weight) and layer.weight.data_ptr() == weight.data_ptr():
                ran.add(name)
                waiting.pop(name, None)

    _fp8.watchers.add(watcher)
    try:
        yield
    finally:
        _fp8.watchers.remove(watcher)
        groups = defaultdict(list)
        for name in sorted(marked, key=lambda name: name not in ran):
            reason = None if name in ran else obstacle(marked[name]) or _NOT_RUN
            groups[f"Not in FP8, because {reason}:" if reason else "Ran in FP8:"].append(name)
        for heading, names in groups.items():
            remarks["\n  ".join([heading, *names])] = None
