"""The report that `python -m fused_wgrad info` prints. It compiles nothing."""

import platform

import torch

from .. import __version__
from .._build import _compile, _extension
from .._build._cuda import HOPPER
from .._build._host import BuildError
from .._build._toolchain import find_toolchain, visible_architectures


def report() -> str:
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    has_runtime = torch.version.hip or torch.version.cuda
    architectures = visible_architectures()
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    binary = _compile.find_binary(architectures)
    try:
        compiler, can_build = str(find_toolchain().compiler), True
    except BuildError as error:
        compiler, can_build = f"none: {error}", False
    rows = {
        "fused_wgrad": __version__,
        "Python": platform.python_version(),
        "torch": f"{torch.__version__} ({runtime if has_runtime else 'CPU only'})",
        "GPU": f"{', '.join(gpus)} ({', '.join(architectures)})" if gpus else "none",
        "compiler": compiler,
        "extension": str(binary or "not built"),
        "autograd": str(_compile.find_autograd_binary() or "not built"),
        "back end": _backend(architectures, binary is not None, can_build),
    }
    return "\n".join(f"{name:<12} {value}" for name, value in rows.items())


def _backend(architectures: list[str], is_built: bool, can_build: bool) -> str:
    chosen = _extension.default_backend()
    if chosen == "reference":
        return "reference (plain PyTorch), because FUSED_WGRAD_BACKEND=reference"
    if not architectures:
        return "reference (plain PyTorch), because torch sees no GPU"
    if not (is_built or can_build):
        return "none: GPU calls will raise, because the extension is not built and cannot be"
    if chosen != "auto":
        backend = f"{chosen}, because FUSED_WGRAD_BACKEND={chosen}"
    elif HOPPER in architectures:
        backend = "sm90 for the shapes where it is faster and blaslt for the rest, on a Hopper GPU"
    else:
        backend = "blaslt, because sm90 needs a Hopper GPU"
    if not is_built:
        return f"{backend}; the first GPU call will compile it"
    try:
        _extension.load()
    except RuntimeError as error:
        return f"none: {error}"
    return backend
