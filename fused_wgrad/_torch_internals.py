"""Every private torch name that we use, each with its reason.

A newer torch may have dropped one. Importing the package still works then: the layers ask
`allow_fusing`, and hand every gradient to autograd. Only a call of the missing name raises.
The `torch._foreach_*` operators are documented, and are not listed.
"""

import contextlib
import functools
import importlib
import operator
import sys
import traceback
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

Found = TypeVar("Found")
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


@functools.cache
def allow_fusing() -> bool:
    """Whether this torch has every name. If not, it warns once."""
    if missing:
        message = (
            f"fused_wgrad: torch {torch.__version__} does not have {', '.join(missing)}, so "
            "gradients go through autograd. They are right, but not fused. Upgrade fused_wgrad."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return not missing


# What the running backward pass is doing. Torch's own checkpointing asks the same.
will_engine_execute = _find("_C._will_engine_execute_node")
running_node = _find("_C._current_autograd_node")
running_pass = _find("_C._current_graph_task_id")  # -1 outside backward
_queue_callback = _find("autograd.Variable._execution_engine.queue_callback")


def after_backward(callback: Callable[[], None]) -> None:
    """Calls it when the outermost backward pass has ended, and DDP has finished reducing."""

    def if_outermost() -> None:
        if (node := running_node()) is None:
            _queue_callback(callback)  # behind those that were queued during the pass
            return

        def again(*_: object) -> None:  # in the pass that ran a reentrant checkpoint
            handle.remove()
            _queue_callback(if_outermost)

        handle = node.register_hook(again)

    if in_compiled_autograd():  # which runs no callbacks
        callback()
    else:
        _queue_callback(if_outermost)


# The nodes that pass a gradient on with its elements in the same order.
CAST_NODE = "ToCopyBackward0"
RESHAPE_NODES = ("ViewBackward0", "UnsafeViewBackward0", "ReshapeAliasBackward0")


def swaps_two_dimensions(node: Any) -> bool | None:
    """For the node of a matrix. None unless it is a transpose, a permutation or a copy."""
    if node.name() == "TransposeBackward0":
        return node._saved_dim0 % 2 != node._saved_dim1 % 2
    if node.name() == "PermuteBackward0":
        return node._saved_dims[0] % 2 == 1
    return {"TBackward0": True, "CloneBackward0": False}.get(node.name())


# An identity whose backward raises.
delayed_error = _find("_C._functions.DelayedError")

# Whatever traces, transforms or watches a call must see the operations that stock makes.
in_functorch = _find("_C._are_functorch_transforms_active")
in_jit_trace = _find("_C._is_tracing") if hasattr(torch.jit, "trace") else lambda: False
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


def saved_tensor_hooks() -> Any:
    """The innermost pair that checkpointing or offloading has set, or None."""
    return _saved_tensor_hooks(False)


def in_make_fx() -> bool:
    """It traces real tensors, and would not record a kernel."""
    tracing = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return bool(tracing and dispatch_mode_count() and tracing.get_proxy_mode())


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


def find_hook(parameter: Tensor, kind: type[Found]) -> Found | None:
    """Among its post-accumulate hooks, which unlike its attributes are not pickled."""
    hooks = (post_accumulate_hooks(parameter) or {}).values()
    return next((hook for hook in hooks if isinstance(hook, kind)), None)


def storage_users(tensor: Tensor) -> int:
    return _use_count(tensor.untyped_storage()._cdata)


# torch.einsum less its Python, for a cast through autocast's cache.
einsum = _find("_C._VariableFunctions.einsum", torch.einsum)

# Every cast and move of a module goes through the first method, and every load through the second.
# The third makes nn.DataParallel's shallow copies.
MODULE_APPLY, MODULE_LOAD = "_apply", "_load_from_state_dict"
MODULE_REPLICATE = "_replicate_for_data_parallel"
_find(f"nn.Module.{MODULE_APPLY}")


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own dict, which a copy has rebuilt before the module's other attributes."""
    return module._parameters


@functools.cache
def fake_without_grad(is_ours: Callable[[Tensor], bool]) -> None:
    """Lets Dynamo trace our parameters, which it would refuse for a `.grad` of another dtype.

    There is no hook for this, so it replaces the helper with which torch looks at a gradient when
    it makes a fake tensor. Traced code that reads `.grad` gets it from the real tensor, guarded.
    """

    def safe_grad(tensor: Tensor) -> Tensor | None:
        grad = original(tensor)
        would_fail = grad is not None and grad.dtype is not tensor.dtype and is_ours(tensor)
        # Other tracers, compiled autograd's among them, read the fake's. They have no frame.
        frame = getattr(torch._guards.CompileContext.current_compile_id(), "frame_id", None)
        return None if would_fail and frame is not None else grad

    hide_from_dynamo(safe_grad)
    original: Any = getattr(torch._subclasses.meta_utils, "safe_grad", None)
    # If Dynamo has not been imported yet, it will take ours from the first.
    for name in ("torch._subclasses.meta_utils", "torch._dynamo.variables.builder"):
        if hasattr(sys.modules.get(name), "safe_grad"):
            vars(sys.modules[name])["safe_grad"] = safe_grad


# A module's call, hooks included, goes through this method. `fuse_loss` defers a head's.
MODULE_CALL = "_call_impl"
_find(f"nn.Module.{MODULE_CALL}")


_HOOK_KINDS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def call_hooks(module: torch.nn.Module) -> list[Any]:
    """Every hook that a call of the module runs or sets up, the global ones included."""
    own, shared = vars(module), vars(torch.nn.modules.module)
    return [h for k in _HOOK_KINDS for h in (*own[k].values(), *shared["_global" + k].values())]


# The functions of torch.nn.functional in which attention calls `linear`, besides its own.
PROJECT_SEPARATELY, PROJECT_PACKED = "_in_projection", "_in_projection_packed"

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


def set_optimizer_hooks(optimizer: Any, by_event: dict[str, dict[int, Any]]) -> None:
    vars(optimizer).update({f"_optimizer_{e}_hooks": hooks for e, hooks in by_event.items()})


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


def is_checkpoint_asking_for_template() -> bool:
    """Whether it may load a checkpoint into this state_dict. Not so for one that it broadcasts."""
    return is_called_from("torch.distributed.checkpoint") and not any(
        frame.f_code.co_name == "_load_optim_state_dict" for frame, _ in traceback.walk_stack(None)
    )


def keys_being_loaded() -> Callable[[str], bool] | None:
    """For a dict's `items`, when `dcp.load` calls it: whether the checkpoint has a given key.

    Only a planner is told what a checkpoint holds, and the planner is the user's argument.
    """
    caller = sys._getframe(2)
    for frame, _ in traceback.walk_stack(caller):
        if frame.f_code.co_name == "set_up_planner":
            keys = getattr(frame.f_locals.get("metadata"), "state_dict_metadata", None)
            if keys is not None and (path := caller.f_locals.get("path")) is not None:
                return lambda name: ".".join(map(str, (*path, name))) in keys
    return None


def local_shard(tensor: Any) -> Any:
    """This rank's shard of a DTensor, and anything else itself. `to_local` is ten times slower."""
    return getattr(tensor, "_local_tensor", tensor)


def local_shards(tensors: list[Any]) -> list[Any]:
    return [getattr(tensor, "_local_tensor", tensor) for tensor in tensors]


def dtensor_behind(local: Tensor) -> Tensor | None:
    """The leaf whose `to_local()` this is, if its gradient is placed as the leaf is."""
    node: Any = local.grad_fn
    if node is None or node.name() != "_ToTorchTensorBackward" or node.grad_placements:
        return None
    return getattr(node.next_functions[0][0], "variable", None)


def load_symmetric_memory() -> Any:
    """Buffers that other ranks can read. Importing it takes long, and only one transport does."""
    return importlib.import_module("torch.distributed._symmetric_memory")


def joint_graph() -> tuple[Any, list[Any]]:
    """The graph being traced, and its tangents: none unless it is AOTAutograd's outermost one."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

    if torch.compiler.is_dynamo_compiling() or (mode := get_proxy_mode()) is None:
        return None, []
    inputs = mode.tracer.graph.find_nodes(op="placeholder")
    # The partitioner knows them by this name too.
    tangents = [node for node in inputs if node.name.startswith("tangents_")]
    return mode.tracer.graph, [n for n in tangents if isinstance(n.meta.get("val"), Tensor)]


def wrap_call(overload: Any, wrap: Callable[[Any], Any]) -> None:
    """Wraps the function through which Python calls an operator of ours that has a side effect."""
    overload._op = wrap(overload._op)
    torch.fx.node.has_side_effect(overload)  # again, since its hash is that function's


def asked_once_by_dynamo(question: Question) -> Question:
    """`torch.compiler.assume_constant_result`, which would import Dynamo."""
    vars(question)["_dynamo_marked_constant"] = True
    return question


def even_in_checkpoint(function: Callable[..., Any], *arguments: Any) -> None:
    """Calls it. Dynamo refuses a side effect in a checkpoint, even one that is undone there."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(
            function, *arguments
        )
    else:
        function(*arguments)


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
