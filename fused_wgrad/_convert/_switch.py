"""Switches a model's modules to the fused backward, and back."""

import warnings
from typing import Any, TypeVar

import torch
from torch import nn

from .._grads import _wide
from .._norms._sharding import split_layers
from . import _fp8, _resizing
from ._causal_lm import CausalLMKind
from ._kind import Kind, LayerKind, Options
from ._table import KINDS

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def convert(
    module: ModuleT,
    *,
    grad_dtype: torch.dtype | None = None,
    fp8: bool = False,
    fuse_loss: bool = False,
    fuse_compiled: bool = True,
    verbose: bool = False,
) -> ModuleT:
    """Gives each layer of `module` that we know the fused backward, in place.

    Returns `module`. Parameters, hooks and the state_dict stay as they are. Converting again
    replaces the options.

    Args:
        grad_dtype: `torch.float32` gives every 16-bit parameter an fp32 `.grad`, converted layer or
            not. That lasts through copies, loads and casts, and until `unconvert`.
        fp8: in training mode, large linear layers multiply in FP8: faster, and less exact.
        fuse_loss: a Hugging Face causal language model that trains with labels returns no logits.
        fuse_compiled: False shows `torch.compile` stock's layers, which do not fuse.
        verbose: print what became of each layer, and why. `report` says what then really fused.
    """
    if grad_dtype not in (None, torch.float32):
        raise ValueError(f"grad_dtype is {grad_dtype!r}: expected torch.float32 or None")
    if fp8:
        _fp8.check(module, fuse_compiled)
    options = Options(fuse_compiled, fuse_loss)
    for kind in KINDS:
        kind.check(module, options)
    for name, found, kind in known_modules(module):
        if not kind.is_asked_for(options):
            if kind.is_switched(found):
                kind.restore(found)
            continue
        obstacle = kind.obstacle(found)
        if obstacle is None:
            kind.switch(found, options)
        else:
            kind.decline(found, obstacle)
        if verbose:
            outcome = "converted" if obstacle is None else f"not converted: {obstacle}"
            if obstacle is None and not any(p.requires_grad for p in found.parameters()):
                outcome += " (frozen, so it has no gradient to fuse)"
            print(f"{name or type(found).__name__}: {outcome}")
    _warn_if_nothing_fuses(module)
    _fp8.mark(module, fp8)
    _resizing.follow(module, True)
    _wide.track(module, widens_all=grad_dtype is not None)
    return module


def convert_keeping_options(root: nn.Module, **options: Any) -> None:
    """`convert`, where an option that is left out stays as an earlier call set it."""
    modules = list(root.modules())
    earlier: dict[str, Any] = {
        "fuse_loss": any(map(CausalLMKind().is_switched, modules)),
        "fuse_compiled": all(vars(module).get("_fuses_compiled", True) for module in modules),
    }
    in_fp8 = {module: vars(module)["_fp8"] for module in modules if "_fp8" in vars(module)}
    convert(root, **earlier | options)
    if "fp8" not in options:  # it may have been asked of only a part of the model
        for module, fp8 in in_fp8.items():
            vars(module)["_fp8"] = fp8


def unconvert(module: ModuleT) -> ModuleT:
    """Undoes `convert`, in place, and returns `module`: for export and quantisation."""
    for _, found, kind in known_modules(module):
        if kind.is_switched(found):
            kind.restore(found)
    _fp8.mark(module, False)
    _resizing.follow(module, False)
    _wide.release(module)
    return module


def _warn_if_nothing_fuses(root: nn.Module) -> None:
    known = known_modules(root)
    is_any_switched = any(kind.is_switched(found) for _, found, kind in known)
    if not is_any_switched and split_layers.isdisjoint(root.modules()):
        obstacles = (kind.obstacle(found) for _, found, kind in known)
        why = next(filter(None, obstacles), "it has no linear layer, embedding or experts")
        message = f"convert found nothing to convert in this {type(root).__name__}: {why}"
        warnings.warn(message, stacklevel=3)


def known_modules(root: nn.Module) -> list[tuple[str, nn.Module, Kind]]:
    """Each module of a kind in the table, with its name. Parents come first."""
    return [
        (name, m, kind) for name, m in root.named_modules() for kind in KINDS if kind.matches(m)
    ]


def _new_fused(original: type) -> nn.Module:
    """An empty instance of the switched class of `original`, for pickle to fill."""
    blank: nn.Module = object.__new__(original)
    kind = next(k for k in KINDS if isinstance(k, LayerKind) and k.matches(blank))
    return object.__new__(kind.fused_class(original))


_new_fused.__module__ = __package__  # where released pickles name it
