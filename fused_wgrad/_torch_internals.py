"""Every private torch name that we use, each with its reason.

A newer torch may have dropped one. Importing the package still works then: the layers ask
`allow_fusing`, and hand every gradient to autograd. Only a call of the missing name raises.
The `torch._foreach_*` operators are documented, and are not listed.
"""

import contextlib
import copy
import functools
import importlib
import operator
import sys
import traceback
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

Question = TypeVar("Question", bound=Callable[..., bool])

missing: list[str] = []


def _find(path: str, stand_in: Any = None) -> Any:
    """`torch.<path>`. If it is gone: `stand_in`, or else a function that raises."""
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        missing.append(f"torch.{path}")

    def gone(*_: object, **__: object) -> Any:
        raise RuntimeError(
            f"this needs torch.{path}, which torch {torch.__version__} does not have. Upgrade "
            "fused_wgrad, or use an older torch."
        )

    return gone if stand_in is None else stand_in


def _tensor_attribute(name: str) -> Callable[[Tensor], Any]:
    _find(f"Tensor.{name}")
    return lambda tensor: getattr(tensor, name, None)


def allow_fusing() -> bool:
    """Whether this torch has every name. If not, it warns once."""
    if missing and not torch.compiler.is_dynamo_compiling():
        _warn_of_missing_names()
    return not missing


@functools.cache
def _warn_of_missing_names() -> None:
    warnings.warn(
        f"fused_wgrad: torch {torch.__version__} does not have {', '.join(missing)}, so gradients "
        "go through autograd and are not fused. They are still right. Upgrade fused_wgrad.",
        RuntimeWarning,
        stacklevel=2,
    )


# What the running backward pass is doing. Torch's own checkpointing asks the same.
will_engine_execute = _find("_C._will_engine_execute_node")
running_node = _find("_C._current_autograd_node")
running_pass = _find("_C._current_graph_task_id")  # -1 outside backward
has_device_threads = _find("_C._is_multithreading_enabled")

# Whatever traces, transforms or watches a call must see the operations that stock makes.
in_functorch = _find("_C._are_functorch_transforms_active")
in_jit_trace = _find("_C._is_tracing") if hasattr(torch.jit, "trace") else lambda: False
in_function_mode = _find("_C._is_torch_function_mode_enabled")
dispatch_mode_count = _find("_C._len_torch_dispatch_stack")
_saved_tensor_hooks = _find("_C._autograd._top_saved_tensors_default_hooks")
_find("autograd.forward_ad._current_level")


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


_has_forward_gradients = _find("_C._is_fwd_grad_enabled")


def in_function_forward() -> bool:
    """Whether an autograd Function's forward is running. `no_grad` leaves forward mode on."""
    return not _has_forward_gradients() and not torch.is_inference_mode_enabled()


def in_export() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting()` is also true under `torch.compile`."""
    if hasattr(torch.compiler, "_is_exporting_flag"):
        return torch.compiler._is_exporting_flag
    return torch.compiler.is_exporting()


def packs_saved_tensors() -> bool:
    """Whether checkpointing or offloading has hooked the tensors that autograd saves."""
    return _saved_tensor_hooks(False) is not None


_COMPILED_AUTOGRAD = "torch._dynamo.compiled_autograd"


def in_compiled_autograd() -> bool:
    """It runs the graph in the engine's place, and the engine then says that no node will run."""
    return getattr(sys.modules.get(_COMPILED_AUTOGRAD), "in_compiled_autograd_region", False)


# What a tensor is, where no public name says.
has_storage = _find("_C._has_storage", lambda tensor: False)  # vmap's wrappers have none
is_zero_tensor = _find("Tensor._is_zerotensor", lambda tensor: False)  # zeros with no memory
is_fake = _find("_subclasses.fake_tensor.is_fake", lambda tensor: False)
version_of = _tensor_attribute("_version")
base_of = _tensor_attribute("_base")
tensor_hooks = _tensor_attribute("_backward_hooks")
post_accumulate_hooks = _tensor_attribute("_post_accumulate_grad_hooks")
_use_count = _find("_C._storage_Use_Count")
_find("UntypedStorage._cdata")


def storage_id(tensor: Tensor) -> int:
    """The same for all views of one storage, even while FSDP has freed its memory."""
    return tensor.untyped_storage()._cdata


def storage_users(tensor: Tensor) -> int:
    return _use_count(storage_id(tensor))


# Copy-on-write, whose end shows a write that left the version alone.
lazy_clone = _find("_lazy_clone")
is_copy_on_write = _find("_C._is_cow_tensor")

# torch.einsum less its Python, for a cast through autocast's cache.
einsum = _find("_C._VariableFunctions.einsum", torch.einsum)

# Every cast and move of a module goes through this method, and there is no hook on it.
MODULE_APPLY = "_apply"
_find(f"nn.Module.{MODULE_APPLY}")


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own dict, which a copy has rebuilt before the module's other attributes."""
    return module._parameters


def load_hooks(module: torch.nn.Module) -> dict[int, Any]:
    """A hook's handle does not last through pickling."""
    return module._load_state_dict_post_hooks


# A module's call, hooks included, goes through this method. `fuse_loss` puts a head's off.
MODULE_CALL = "_call_impl"
_find(f"nn.Module.{MODULE_CALL}")


def result_hooks(module: torch.nn.Module) -> list[Any]:
    """Those that are shown the module's result, or its gradient."""
    kinds = module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return [hook for hooks in kinds for hook in hooks.values()]


def has_call_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_pre_hooks or result_hooks(module))


# The functions of torch.nn.functional in which attention calls `linear`, besides its own.
ATTENTION_PROJECTIONS = ("_in_projection", "_in_projection_packed")

# torch.accelerator.current_stream, less the parsing of its argument. It runs twice a parameter.
current_stream = _find("_C._accelerator_getStream")

# torch.compiler.disable would import Dynamo with this package, which takes seconds.
never_compiled = _find("_disable_dynamo", torch.compiler.disable)

# The one GEMM over groups of rows that reads its offsets on the GPU.
grouped_mm = _find("_grouped_mm")

# The GPU architectures that torch was built for, without waking the GPU. CPU builds have none.
built_architectures = getattr(torch._C, "_cuda_getArchFlags", lambda: None)

# A dynamic loss scale's update, on the device. GradScaler keeps its own to itself.
update_loss_scale = _find("_amp_update_scale_")


def optimizer_hooks(optimizer: Any, event: str) -> dict[int, Any]:
    """For `step_pre`, say. Torch registers them, but runs them only from its own methods."""
    return getattr(optimizer, f"_optimizer_{event}_hooks")


def share_hooks(owner: Any, sharer: Any, *events: str) -> None:
    for event in events:
        setattr(sharer, f"_optimizer_{event}_hooks", optimizer_hooks(owner, event))


@contextlib.contextmanager
def without_hooks(optimizer: Any, *events: str) -> Iterator[None]:
    hidden = {f"_optimizer_{event}_hooks": optimizer_hooks(optimizer, event) for event in events}
    vars(optimizer).update({name: OrderedDict() for name in hidden})
    try:
        yield
    finally:
        vars(optimizer).update(hidden)


def is_checkpoint_asking_for_state() -> bool:
    """Whether our caller's caller is torch.distributed.checkpoint, which has no hook for this."""
    return sys._getframe(2).f_code.co_name == "_init_optim_state"


_ordered_effect = _find("_library.effects.EffectType.ORDERED")
_register_effect = _find("library._register_effectful_op")


def load_symmetric_memory() -> Any:
    """Buffers that other ranks can read. Importing it takes long, and only one transport does."""
    return importlib.import_module("torch.distributed._symmetric_memory")


_find("nn.utils.clip_grad._clip_grads_with_norm_")


def replace_clipping(clip: Callable[..., None]) -> None:
    """`clip_grad_norm_` looks the private name up on each call, however it was itself imported."""
    torch.nn.utils.clip_grad._clip_grads_with_norm_ = clip
    torch.nn.utils.clip_grads_with_norm_ = clip


def keep_in_graph(operator: str) -> None:
    """Makes the compiler neither drop, merge nor reorder an operator that returns nothing."""
    if not missing:
        _register_effect(operator, _ordered_effect)


def keep_out_of_cuda_graphs(operator: str) -> None:
    """While tracing: Inductor overlooks `cudagraph_unsafe` on an operator with an effect."""
    config = sys.modules.get("torch._inductor.config")
    listed = getattr(config, "custom_should_partition_ops", None)
    if listed is not None and operator not in listed:
        listed.append(operator)


def keep_under_compiled_autograd() -> None:
    """While tracing: compiled autograd would drop an operator with an effect, as dead code."""
    kept = getattr(sys.modules.get(_COMPILED_AUTOGRAD), "_impure_targets", None)
    keep = torch.fx.node.has_side_effect if kept is None else kept.add  # the first is for all of fx
    keep(torch.ops.higher_order.with_effects)


def asked_once_by_dynamo(question: Question) -> Question:
    """`torch.compiler.assume_constant_result`, which would import Dynamo."""
    vars(question)["_dynamo_marked_constant"] = True
    return question


@asked_once_by_dynamo
def is_compiled_autograd_on() -> bool:
    """While tracing: whether it may run this graph's backward."""
    return getattr(sys.modules.get("torch._dynamo.config"), "compiled_autograd", False)


def hide_from_dynamo(hook: Callable[..., Any]) -> None:
    """As `never_compiled`, but it does not import Dynamo even when `hook` is called."""
    if not missing:
        _set_strategy(hook.__code__, _strategy(_skip_frame, _skip_frame))


_skip_frame = _find("_C._dynamo.eval_frame._FrameAction.SKIP")
_strategy = _find("_C._dynamo.eval_frame._FrameExecStrategy")
_set_strategy = _find("_C._dynamo.eval_frame.set_code_exec_strategy")


_PIPELINING = "torch.distributed.pipelining"
_FUNCTIONS_OWN_THEIR_NODES = torch.__version__ >= "2.13"


def is_called_from(package: str) -> bool:
    """Whether any caller, however far up, is in this package."""
    return package in sys.modules and any(
        frame.f_globals.get("__name__", "").startswith(package)
        for frame, _ in traceback.walk_stack(None)
    )


def for_split_backward(output: Tensor) -> Tensor:
    """Keeps a Python Function's node alive until a zero-bubble schedule's second pass.

    The schedule frees the graph, and keeps the node's Python object and its output's gradient. In
    an older torch that object does not own the node, so the gradient is made to.
    """
    if _FUNCTIONS_OWN_THEIR_NODES or output.grad_fn is None or not is_called_from(_PIPELINING):
        return output
    alias, owner = (torch.ops.aten._unsafe_view(output, output.shape) for _ in range(2))
    owning_node = owner.grad_fn

    def hand_over(gradients: tuple[Tensor | None], _: object) -> None:
        if gradients[0] is not None:
            vars(gradients[0])["_fused_wgrad_node"] = owning_node

    alias.grad_fn.register_hook(hand_over)
    return alias


# The rest belong to objects of DDP and FSDP2, which are slow to import, and so are not looked for
# beforehand. tests/distributed runs each of them.

Hook = Callable[[Any], None]


class _Hooked:
    """Stands in for a method of one object, which it does not keep alive. No class changes."""

    def __init__(self, owner: Any, name: str, before: Hook | None, after: Hook | None) -> None:
        self._owner, self._name, self._hooks = weakref.ref(owner), name, (before, after)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hooked, (self._owner(), self._name, *self._hooks)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        owner, (before, after) = self._owner(), self._hooks
        if before is not None:
            before(owner)
        result = getattr(type(owner), self._name)(owner, *args, **kwargs)
        if after is not None:
            after(owner)
        return result


hide_from_dynamo(_Hooked.__call__)


def _hook(owner: Any, name: str, before: Hook | None = None, after: Hook | None = None) -> None:
    if name in vars(owner):
        return
    if not hasattr(owner, name):
        raise RuntimeError(
            f"fp32 gradients need {type(owner).__name__}.{name}, which torch {torch.__version__} "
            "does not have. Upgrade fused_wgrad, or use an older torch."
        )
    vars(owner)[name] = _Hooked(owner, name, before, after)


# DistributedDataParallel.


def ddp_parameters(ddp: Any) -> list[Tensor]:
    """Those that it was not told to ignore."""
    return ddp._module_parameters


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
    if registry is None or not registry._module_state_mapping:
        return []
    states = (reference() for reference in list(registry._module_state_mapping.values()))
    return [state for state in states if hasattr(state, "_mp_policy")]


def fsdp_groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [] if state._fsdp_param_group is None else [state._fsdp_param_group]  # torch 2.11


def fsdp_parameters(group: Any) -> Iterator[tuple[torch.nn.Module, Tensor, Tensor | None]]:
    """Each one's module, its shard, and the parameter that layers see, once it has been made."""
    for held in group.fsdp_params:
        yield held._module_info.module, held.sharded_param, getattr(held, "_unsharded_param", None)


def before_fsdp_forward(state: Any, hook: Hook) -> None:
    """Out of Dynamo's sight, and in `register_fsdp_forward_method`'s methods too."""
    _hook(state, "_lazy_init", after=hook)


def follow_fsdp_group(group: Any, hook: Hook) -> None:
    """Calls `hook` when the group has worked out its dtypes, and when layers are shown weights."""
    _hook(group, "_init_mp_dtypes", after=hook)
    _hook(group, "_to_unsharded", after=functools.partial(_unless_gathered_again, hook))
    _hook(group, "post_backward", before=_zero_unused_gradients)


def _unless_gathered_again(hook: Hook, group: Any) -> None:
    """Backward gathers into the same parameters as its forward did."""
    if group._training_state.name != "PRE_BACKWARD":
        hook(group)


def _zero_unused_gradients(group: Any) -> None:
    """For `set_reduce_scatter_unused_params`. Torch 2.13's own zeros have the weights' dtype."""
    if getattr(group, "reduce_scatter_unused_params", False) and group.reduce_grads:
        for _, _, whole in fsdp_parameters(group):
            if whole is not None and whole.requires_grad and whole.grad is None:
                whole.grad = torch.zeros_like(whole, dtype=whole.grad_dtype)


def is_fsdp_group_followed(group: Any) -> bool:
    return "_init_mp_dtypes" in vars(group)


def leave_fsdp_group(group: Any) -> None:
    """FSDP2 chooses the dtypes again."""
    for name in ("_init_mp_dtypes", "_to_unsharded", "post_backward"):
        del vars(group)[name]
    _tell_of_grad_dtypes(group)
    group._init_mp_dtypes()
    for held in group.fsdp_params:
        _describe_gradient(held)
        if (whole := getattr(held, "_unsharded_param", None)) is not None:
            whole.grad_dtype = getattr(held, "unsharded_grad_dtype", whole.dtype)


def reduce_in_grad_dtype(group: Any) -> None:
    """Has FSDP2 keep each `grad_dtype` as we set it, and round no gradient to 16 bits."""
    for held in group.fsdp_params:
        if held.reduce_dtype is not None and held.reduce_dtype.itemsize < 4:
            held.reduce_dtype = group._reduce_dtype = None
    if _tell_of_grad_dtypes(group):
        group._fsdp_params_deferring_grad_upcast = []  # their grad_dtype is None in a pass
        return
    if group._orig_dtype is not None:  # to which it casts what it has reduced
        group._orig_dtype = torch.promote_types(group._orig_dtype, torch.float32)
    for held in group.fsdp_params:
        _describe_gradient(held)


def _describe_gradient(held: Any) -> None:
    """FSDP2 gives a gradient its parameter's spec, and DTensor's operators believe that dtype."""
    spec, dtype = held._sharding_spec, held.sharded_param.grad_dtype
    if dtype is not None and spec.tensor_meta.dtype is not dtype:
        held._sharding_spec = copy.copy(spec)
        held._sharding_spec.tensor_meta = spec.tensor_meta._replace(dtype=dtype)


def _tell_of_grad_dtypes(group: Any) -> bool:
    """False for a torch before 2.15, whose FSDP2 knows nothing of them."""
    for held in group.fsdp_params:
        if not hasattr(held, "sharded_grad_dtype"):
            return False
        held._capture_grad_dtype_policy(held.sharded_param)
    return True


def is_of_fsdp1(parameter: Tensor) -> bool:
    return hasattr(parameter, "_fsdp_flattened") or hasattr(parameter, "_is_flat_param")
