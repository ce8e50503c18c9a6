"""Knows which parameters DistributedDataParallel reduces, since they bear no mark of it."""

import gc
import weakref

import torch.distributed as dist
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

# The ids of each live wrapper's parameters, which the wrapper keeps alive. None until first needed.
_wrappers: weakref.WeakKeyDictionary[nn.Module, frozenset[int] | None] = weakref.WeakKeyDictionary()


def _notice(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel):
        _wrappers[parent] = None


def reduces(parameter: Tensor) -> bool:
    if not _wrappers:
        return False
    for wrapper, ids in list(_wrappers.items()):
        if ids is None:
            if not hasattr(wrapper, "reducer"):  # still being made, or it failed to be
                continue
            parameters: list[Tensor] = wrapper._module_parameters  # type: ignore[assignment]
            ids = _wrappers[wrapper] = frozenset(map(id, parameters))
        if id(parameter) in ids:
            return True
    return False


def refuse_main_grad(parameter: Tensor) -> None:
    if not reduces(parameter):
        return
    gc.collect()  # a discarded wrapper lingers in reference cycles
    if reduces(parameter):
        raise RuntimeError(
            f"a parameter of shape {tuple(parameter.shape)} has a main_grad under "
            "DistributedDataParallel, which reduces only .grad: each rank would train on its own "
            "gradient. Either use DDP without main_grad, or drop DDP and pass data_parallel_group "
            "to MixedPrecisionOptimizer."
        )


def notice_existing_wrappers() -> None:
    """Finds those made before this module was imported, and copies, which skip `__init__`."""
    if dist.is_available() and dist.is_initialized():
        for candidate in gc.get_objects():
            if issubclass(type(candidate), DistributedDataParallel):
                _wrappers.setdefault(candidate, None)


# Dynamo must not trace the hook: it fails on a half-built module, such as compiled autograd's own.
# torch.compiler.disable would say the same, but importing Dynamo takes seconds.
_SKIP = eval_frame._FrameAction.SKIP
eval_frame.set_code_exec_strategy(_notice.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP))
register_module_module_registration_hook(_notice)
notice_existing_wrappers()
