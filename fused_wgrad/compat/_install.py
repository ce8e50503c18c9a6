"""Puts our modules in the place of apex's."""

import importlib
import importlib.util
import sys
import warnings
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import NoReturn

from . import _apex

_EXTENSIONS = {
    "fused_weight_gradient_mlp_cuda": ("wgrad_gemm_accum_fp32", "wgrad_gemm_accum_fp16"),
    "amp_C": (
        "multi_tensor_l2norm",
        "multi_tensor_l2norm_mp",
        "multi_tensor_l2norm_scale",
        "multi_tensor_scale",
        "multi_tensor_unscale_l2norm",
    ),
}
_APPLIER = "apex.multi_tensor_apply"


def install() -> None:
    """Provides `fused_weight_gradient_mlp_cuda`, `amp_C` and `apex.multi_tensor_apply`.

    Call it before importing Megatron. Where apex is installed, its other kernels keep working.
    A second call does nothing.
    """
    missing = [name for name in _EXTENSIONS if not isinstance(sys.modules.get(name), _StandIn)]
    if missing and "megatron.core" in sys.modules:
        warnings.warn(
            "Megatron was imported before fused_wgrad.compat.install(), and keeps the kernels that "
            "it found then. Call install() first, or start the script with "
            "`python -m fused_wgrad run`.",
            RuntimeWarning,
            stacklevel=2,
        )
    for name in missing:
        sys.modules[name] = _StandIn(name, _EXTENSIONS[name], _import_if_usable(name))
    # No top-level `apex` is made: Megatron would take it to have layer norms and optimizers too.
    if _APPLIER not in sys.modules and not _apex_has_applier():
        sys.modules[_APPLIER] = _StandIn(_APPLIER, ("MultiTensorApply", "multi_tensor_applier"))


class _StandIn(ModuleType):
    """A module with our versions of some names, and `original`'s versions of the rest."""

    def __init__(
        self, name: str, ours: tuple[str, ...], original: ModuleType | None = None
    ) -> None:
        super().__init__(name, f"fused_wgrad's stand-in for {name}.")
        self.__spec__ = ModuleSpec(name, None)  # find_spec raises on a module without one
        if original is not None:
            vars(self).update({k: v for k, v in vars(original).items() if not k.startswith("__")})
        vars(self).update({key: getattr(_apex, key) for key in ours})

    def __getattr__(self, key: str) -> NoReturn:
        raise AttributeError(
            f"{self.__name__}.{key} is not among the calls that fused_wgrad stands in for, and no "
            "working apex provides it"
        )


def _import_if_usable(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ImportError:  # absent, or built for another torch
        return None


def _apex_has_applier() -> bool:
    """apex's own is plain Python, and serves our `amp_C` as well. This does not import apex."""
    if "apex" in sys.modules:
        folders = getattr(sys.modules["apex"], "__path__", None)
    else:
        spec = importlib.util.find_spec("apex")
        folders = spec and spec.submodule_search_locations
    return bool(folders) and PathFinder.find_spec(_APPLIER, folders) is not None
