"""The private names of DDP and FSDP2 that we use, each with its reason.

Those are slow to import, so the names are not looked for beforehand. tests/distributed runs each.
"""

import copy
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._torch_internals import hide_from_dynamo

Hook = Callable[[Any], None]


class HookedMethod:
    """Stands in for a method of one object, which it does not keep alive. No class changes."""

    def __init__(self, owner: Any, name: str, before: Hook | None, after: Hook | None) -> None:
        self._owner, self._name, self._hooks = weakref.ref(owner), name, (before, after)

    def __reduce__(self) -> tuple[Any, ...]:
        return HookedMethod, (self._owner(), self._name, *self._hooks)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        owner, (before, after) = self._owner(), self._hooks
        if before is not None:
            before(owner)
        result = getattr(type(owner), self._name)(owner, *args, **kwargs)
        if after is not None:
            after(owner)
        return result


hide_from_dynamo(HookedMethod.__call__)


def _hook(owner: Any, name: str, before: Hook | None = None, after: Hook | None = None) -> None:
    if name in vars(owner):
        return
    if not hasattr(owner, name):
        raise RuntimeError(
            f"fp32 gradients need {type(owner).__name__}.{name}, which torch {torch.__version__} "
            "does not have. Upgrade fused_wgrad, or use an older torch."
        )
    vars(owner)[name] = HookedMethod(owner, name, before, after)


# DistributedDataParallel.


def ddp_parameters(ddp: Any) -> list[Tensor]:
    """Those that it was not told to ignore."""
    return ddp._module_parameters


def ignore_in_ddp(ddp: Any, module: torch.nn.Module, parameters: list[Tensor]) -> None:
    """During its constructor. Its reducer needs one parameter, so it may get one that is idle."""
    ignored = set(parameters)
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if parameter in ignored:
            ddp.parameters_to_ignore.update([name, f".{name}"])  # it spells the root's both ways
    if not any(p.requires_grad and p not in ignored for p in ddp._module_parameters):
        idle = torch.zeros(1, device=parameters[0].device, requires_grad=True)

        def only_idle() -> tuple[list[Tensor], list[bool]]:
            ddp._assign_modules_buffers()
            return [idle], [False]

        ddp._build_params_for_reducer = only_idle
        ddp._build_debug_param_to_name_mapping = lambda _: {0: "idle"}


def is_joining(ddp: Any) -> bool:
    return ddp._join_config.enable


def before_ddp_forward(ddp: Any, hook: Hook) -> None:
    """A forward hook would miss `replicate`. The Python reducer has no buckets, and is traced."""
    if not ddp._use_python_reducer:
        _hook(ddp, "_pre_forward", before=hook)


def set_bucket_dtype(ddp: Any, dtype: torch.dtype) -> bool:
    """What DDP's own `mixed_precision` calls. It holds for all buckets that are built later.

    Returns whether the present ones were cast, which before torch 2.16 fails at a sparse one. Even
    so, the views into which DDP copies gradients still look at the old.
    """
    try:
        ddp.reducer._set_mixed_precision_param_dtype(dtype)
    except RuntimeError:
        return False
    return True


def rebuild_buckets(ddp: Any) -> None:
    """A collective. DDP would do it only after a backward pass."""
    reducer = ddp.reducer
    reducer._reset_state()
    reducer._push_all_rebuilt_params()
    reducer._rebuild_buckets()
    reducer._reset_state()  # so that DDP still sorts them by the order of the next backward pass
    ddp._has_rebuilt_buckets = False


def take_comm_hook(ddp: Any) -> tuple[Callable[..., Any], Any] | None:
    """Leaves `ddp` with a reducer that has no hook and no bucket views. Returns the hook it had."""
    taken = next(iter(ddp._comm_hooks), None)
    if taken is not None or ddp.gradient_as_bucket_view:
        ddp.reducer._remove_autograd_hooks()
        ddp.gradient_as_bucket_view = False
        parameters, is_sparse = ddp._build_params_for_reducer()
        names = ddp._build_debug_param_to_name_mapping(parameters)
        ddp._ddp_init_helper(parameters, is_sparse, names, False)
        if getattr(ddp, "require_manual_backward_finalization", False):
            ddp.require_manual_backward_finalization = True  # the setter tells the new reducer
    return taken


def set_comm_hook(ddp: Any, state: object, hook: Callable[..., Any]) -> None:
    """The public method would also record it, for copies of `ddp` to inherit."""
    torch.distributed._register_comm_hook(ddp.reducer, state, hook)


def divides_by_ranks_left(ddp: Any) -> bool:
    """Whether it is in `join(divide_by_initial_world_size=False)`."""
    return not getattr(ddp, "_divide_by_initial_world_size", True)


# FSDP2. A state belongs to one call of fully_shard, and has groups that are reduced together.


def fsdp_states() -> list[Any]:
    """The live ones. A parameter bears no mark that leads to its state."""
    registry = sys.modules.get("torch.distributed._composable_state")
    references = [] if registry is None else list(registry._module_state_mapping.values())
    return [state for ref in references if hasattr(state := ref(), "_mp_policy")]


def fsdp_groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [] if state._fsdp_param_group is None else [state._fsdp_param_group]  # torch 2.11


def fsdp_parameters(group: Any) -> Iterator[tuple[torch.nn.Module, Tensor, Tensor | None]]:
    """Each one's module, its shard, and the parameter that layers see, once it has been made."""
    for param in group.fsdp_params:
        unsharded = getattr(param, "_unsharded_param", None)
        yield param._module_info.module, param.sharded_param, unsharded


def before_next_fsdp_forward(state: Any, hook: Hook) -> None:
    """Out of Dynamo's sight, and in `register_fsdp_forward_method`'s methods too."""
    _hook(state, "_lazy_init", before=lambda state: delattr(state, "_lazy_init"), after=hook)


def hook_fsdp_dtypes(group: Any, hook: Hook) -> None:
    """Calls `hook` when the group works out its dtypes, and once when it shows layers weights."""
    _hook(group, "_init_mp_dtypes", after=hook)
    _hook(group, "_to_unsharded", before=lambda group: delattr(group, "_to_unsharded"), after=hook)
    if hasattr(group, "reduce_scatter_unused_params"):
        _hook(group, "post_backward", before=_zero_unused_gradients)


def _zero_unused_gradients(group: Any) -> None:
    """For `set_reduce_scatter_unused_params`. Torch 2.13's own zeros have the weights' dtype."""
    if group.reduce_scatter_unused_params and group.reduce_grads:
        for _, _, unsharded in fsdp_parameters(group):
            if unsharded is not None and unsharded.requires_grad and unsharded.grad is None:
                unsharded.grad = torch.zeros_like(unsharded, dtype=unsharded.grad_dtype)


def unhook_fsdp_dtypes(group: Any) -> None:
    """FSDP2 chooses the dtypes again."""
    if "_init_mp_dtypes" not in vars(group):
        return
    for name in ("_init_mp_dtypes", "_to_unsharded", "post_backward"):
        vars(group).pop(name, None)
    _capture_grad_dtypes(group)
    group._init_mp_dtypes()
    for param in group.fsdp_params:
        _describe_gradient(param)
        if (unsharded := getattr(param, "_unsharded_param", None)) is not None:
            unsharded.grad_dtype = getattr(param, "unsharded_grad_dtype", unsharded.dtype)


def run_shard_hooks_once(group: Any) -> None:
    """FSDP2 reduces what is in `.grad` after each use of a module, and runs the shards' hooks.

    Autograd fills `.grad` only after the last use. So where a shard has a hook, such as a step in
    backward, a tensor hook that does nothing has our layers hand that gradient to autograd.
    """
    handles: list[Any] = []

    def update(group: Any) -> None:
        while handles:
            handles.pop().remove()
        for param in group.fsdp_params if group.reduce_grads else ():
            hooks = param.sharded_param._post_accumulate_grad_hooks
            if hooks and param.unsharded_param.requires_grad:
                homes = (getattr(getattr(h, "func", h), "__module__", None) for h in hooks.values())
                if not all(str(home).startswith("fused_wgrad.") for home in homes):  # a report's
                    handles.append(param.unsharded_param.register_hook(lambda _: None))

    _hook(group, "pre_backward", before=update)


def reduce_in_grad_dtype(group: Any) -> None:
    """Has FSDP2 keep each `grad_dtype` as we set it, and round no gradient to 16 bits."""
    for param in group.fsdp_params:
        if param.reduce_dtype is not None and param.reduce_dtype.itemsize < 4:
            param.reduce_dtype = group._reduce_dtype = None
    if _capture_grad_dtypes(group):
        group._fsdp_params_deferring_grad_upcast = []  # their grad_dtype is None in a pass
        return
    if group._orig_dtype is not None:  # to which it casts what it has reduced
        group._orig_dtype = torch.promote_types(group._orig_dtype, torch.float32)
    for param in group.fsdp_params:
        _describe_gradient(param)


def _describe_gradient(param: Any) -> None:
    """FSDP2 gives a gradient its parameter's spec, and DTensor's operators believe that dtype."""
    spec, dtype = param._sharding_spec, param.sharded_param.grad_dtype
    if dtype is not None and spec.tensor_meta.dtype is not dtype:
        param._sharding_spec = copy.copy(spec)
        param._sharding_spec.tensor_meta = spec.tensor_meta._replace(dtype=dtype)


def _capture_grad_dtypes(group: Any) -> bool:
    """False for a torch before 2.15, whose FSDP2 knows nothing of them."""
    params = [param for param in group.fsdp_params if hasattr(param, "sharded_grad_dtype")]
    for param in params:
        param._capture_grad_dtype_policy(param.sharded_param)
    return bool(params)


def is_of_fsdp1(parameter: Tensor) -> bool:
    return hasattr(parameter, "_fsdp_flattened") or hasattr(parameter, "_is_flat_param")
