"""Each private torch name does what we use it for. Needs only torch and pytest."""

import subprocess
import sys

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.autograd.graph import get_gradient_edge, save_on_cpu
from torch.utils.flop_counter import FlopCounterMode

from fused_wgrad import _torch_internals as internals


def during_backward(ask, start=lambda output: output.backward()):
    answers = []
    output = torch.ones((), requires_grad=True) * 2
    output.grad_fn.register_prehook(lambda _: answers.append(ask(output)))
    start(output)
    return answers[0]


def test_this_torch_has_every_name():
    assert internals.missing == []
    assert internals.allow_fusing()


def test_the_engine_says_which_accumulators_will_run():
    wanted, other = (torch.ones((), requires_grad=True) for _ in range(2))
    nodes, answers = [get_gradient_edge(leaf).node for leaf in (wanted, other)], []
    output = wanted * other
    output.register_hook(lambda _: answers.extend(map(internals.will_engine_execute, nodes)))
    output.backward(inputs=[wanted], retain_graph=True)
    assert answers == [True, False]
    with pytest.raises(RuntimeError, match="leaf"):
        torch.autograd.grad(output, wanted)


def test_the_running_node_and_pass_are_known():
    assert during_backward(lambda output: internals.running_node() is output.grad_fn)
    first, second = (during_backward(lambda _: internals.running_pass()) for _ in range(2))
    assert internals.running_pass() == -1 < first < second


def test_a_callback_runs_after_the_outermost_pass_and_the_other_callbacks():
    events, leaf = [], torch.ones((), requires_grad=True)

    def queue_another(_):
        torch.autograd.Variable._execution_engine.queue_callback(lambda: events.append("other"))

    def inner(x):
        if (output := x * 2).requires_grad:
            output.register_hook(lambda _: internals.after_backward(lambda: events.append("ours")))
        return output

    leaf.register_hook(queue_another)
    torch.utils.checkpoint.checkpoint(inner, leaf * 1, use_reentrant=True).backward()
    assert events == ["other", "ours"]


def test_compiled_autograd_is_noticed():
    from torch._dynamo import compiled_autograd

    assert compiled_autograd.in_compiled_autograd_region is False
    assert not during_backward(lambda _: internals.in_compiled_autograd())


@pytest.mark.parametrize(
    "name, context",
    [
        ("dispatch_mode_count", lambda: FlopCounterMode(display=False)),
        ("in_forward_mode", torch.autograd.forward_ad.dual_level),
        ("saved_tensor_hooks", save_on_cpu),
        ("saved_tensor_hooks", save_on_cpu),
    ],
)
def test_a_context_is_noticed(name, context):
    ask = getattr(internals, name)
    outside = bool(ask())
    with context():
        assert bool(ask()) != outside


@pytest.mark.filterwarnings("ignore")
def test_transforms_and_traces_are_noticed():
    seen = []

    def look(x):
        seen.append((internals.in_functorch(), internals.in_jit_trace(), internals.has_storage(x)))
        return x + 1

    look(torch.ones(2))
    torch.vmap(look)(torch.ones(2))
    assert seen == [(False, False, True), (True, False, False)]
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none
        torch.jit.trace(look, torch.ones(2), check_trace=False)
        assert seen[2:] == [(False, True, True)]


def test_a_functions_forward_is_told_from_no_grad():
    class Asks(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * internals.in_function_forward()

    assert Asks.apply(torch.ones(()))
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            assert not internals.in_function_forward()


def test_zero_and_fake_tensors_are_told_from_real_ones():
    real = torch.zeros(2)
    assert internals.is_zero_tensor(torch._efficientzerotensor(2))
    assert internals.is_fake(torch._subclasses.FakeTensorMode().from_tensor(real))
    assert not internals.is_zero_tensor(real) and not internals.is_fake(real)


def test_views_share_a_version_a_base_and_a_storage():
    flat = torch.zeros(4)
    idle = internals.storage_users(flat)
    view = flat[2:]
    flat.add_(1)
    assert internals.version_of(view) == 1 and internals.base_of(view) is flat
    assert internals.storage_users(flat) == idle + 1


def test_hooks_are_listed():
    layer = nn.Linear(1, 1)
    layer.weight.register_hook(print)
    layer.weight.register_post_accumulate_grad_hook(repr)
    assert list(internals.tensor_hooks(layer.weight).values()) == [print]
    assert list(internals.post_accumulate_hooks(layer.weight).values()) == [repr]
    assert not internals.tensor_hooks(layer.bias)


def test_a_parent_casts_a_child_through_one_method():
    child, calls = nn.Linear(1, 1), []
    vars(child)[internals.MODULE_APPLY] = calls.append
    nn.Sequential(child).half().to_empty(device="cpu")
    assert len(calls) == 2
    assert internals.own_parameters(child)["weight"] is child.weight


def test_a_modules_call_goes_through_one_method_and_its_hooks_are_listed():
    layer = nn.Linear(1, 1)
    assert not internals.call_hooks(layer)
    layer.register_forward_pre_hook(divmod)
    layer.register_forward_hook(print)
    layer.register_full_backward_pre_hook(repr)
    layer.register_full_backward_hook(abs)
    with nn.modules.module.register_module_forward_hook(len):
        assert internals.call_hooks(layer) == [divmod, print, len, repr, abs]
    vars(layer)[internals.MODULE_CALL] = str
    assert layer(1) == "1"


def test_attention_projects_in_the_functions_that_we_name():
    functional = nn.functional
    for name in (internals.PROJECT_SEPARATELY, internals.PROJECT_PACKED):
        assert name in functional.multi_head_attention_forward.__code__.co_names
        assert "linear" in getattr(functional, name).__code__.co_names


def test_einsum_casts_through_autocasts_cache():
    weight = torch.ones(2, 2, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        first, second = (internals.einsum("...->...", (weight,)) for _ in range(2))
    assert first.equal(weight) and first.data_ptr() == second.data_ptr()


@pytest.mark.gpu
def test_the_current_stream_is_found():
    with torch.Stream() as stream:
        assert internals.current_stream(stream.device_index) == stream


def test_the_architectures_are_those_of_the_build():
    assert ("sm_" in (internals.built_architectures() or "")) == (torch.version.cuda is not None)


def test_symmetric_memory_can_be_made_and_shared():
    module = internals.load_symmetric_memory()
    assert callable(module.empty) and callable(module.rendezvous)


def test_grouped_mm_takes_each_groups_end():
    rows, matrices = torch.ones(16, 8).bfloat16(), torch.ones(2, 8, 8).bfloat16()
    matrices[1] = 2
    product = internals.grouped_mm(rows, matrices, torch.tensor([4, 16], dtype=torch.int32))
    assert product[:, 0].tolist() == [8] * 4 + [16] * 12


def test_an_optimizers_hooks_are_listed_shared_and_hidden():
    first, second = (torch.optim.SGD([nn.Parameter(torch.ones(1))]) for _ in range(2))
    calls = []
    first.register_step_post_hook(hook := lambda optimizer, *_: calls.append(optimizer))
    assert list(internals.optimizer_hooks(first, "step_post").values()) == [hook]
    internals.set_optimizer_hooks(
        second, {"step_post": internals.optimizer_hooks(first, "step_post")}
    )
    with internals.without_hooks(first, "step_post"):
        first.step()
        second.step()
    first.step()
    assert calls == [second, first]


def test_a_distributed_checkpoint_is_noticed_asking_for_state():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    class State(dict):
        def __bool__(self):
            answers.append(internals.is_checkpoint_asking_for_state())
            return True

    layer, answers = nn.Linear(1, 1), []
    optimizer = torch.optim.SGD(layer.parameters())
    optimizer.state = State()
    get_optimizer_state_dict(layer, optimizer)
    assert optimizer.state and answers == [True, False]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_dict_learns_the_keys_of_the_checkpoint_that_is_loaded_into_it(tmp_path):
    import torch.distributed.checkpoint as dcp

    class Asking(dict):
        def items(self):
            if has := internals.keys_being_loaded():
                answers.append((has("saved"), has("other")))
            return super().items()

    answers, state = [], {"outer": [Asking(saved=torch.ones(1))], "other": 1}
    dcp.save(state, checkpoint_id=tmp_path)
    dcp.load(state, checkpoint_id=tmp_path)
    assert answers == [(True, False)]


def test_an_overflow_shrinks_a_loss_scale():
    scale = torch.full((1,), 8.0)
    internals.update_loss_scale(scale, torch.zeros(1, dtype=torch.int32), torch.ones(1), 2, 0.5, 9)
    assert scale == 4


def test_dynamo_skips_what_is_hidden():
    calls = []

    def hidden(x):
        calls.append(torch.compiler.is_dynamo_compiling())
        return x + 1

    torch.compile(lambda x: internals.never_compiled(hidden)(x), backend="eager")(torch.ones(1))
    internals.hide_from_dynamo(hidden)
    torch.compile(hidden, backend="eager")(torch.ones(1))
    assert calls == [False, False]


def test_compiled_autograds_setting_is_read():
    from torch._dynamo import config

    assert not internals.is_compiled_autograd_on()
    with config.patch(compiled_autograd=True):
        assert internals.is_compiled_autograd_on()


def test_exporting_is_told_from_compiling():
    class Asking(nn.Module):
        def forward(self, x):
            return x + internals.in_export()

    zero = torch.zeros(1)
    assert torch.compile(Asking(), backend="eager", fullgraph=True)(zero) == 0
    assert torch.export.export(Asking(), (zero,), strict=True).module()(zero) == 1


def test_dynamo_asks_a_constant_question_of_the_real_tensor():
    is_wide = internals.asked_once_by_dynamo(lambda tensor: tensor.grad_dtype is torch.float32)
    leaf = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
    leaf.grad_dtype = torch.float32
    assert torch.compile(lambda x: x + is_wide(x), backend="eager", fullgraph=True)(leaf) == 2


WITHOUT_NAMES = """
import warnings
import torch

del torch._C._will_engine_execute_node, torch._C._current_autograd_node
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import fused_wgrad as fw

    layer = fw.convert(torch.nn.Linear(4, 4).bfloat16(), grad_dtype=torch.float32)
    for _ in range(2):
        layer(torch.ones(3, 4).bfloat16()).sum().backward()
assert layer.weight.grad.dtype is torch.float32 and layer.weight.grad.eq(6).all()
(ours,) = [str(w.message) for w in caught if "fused_wgrad" in str(w.message)]
assert "_will_engine_execute_node" in ours and "not fused" in ours
"""


def test_a_missing_name_means_autograds_route_and_one_warning():
    subprocess.run([sys.executable, "-c", WITHOUT_NAMES], check=True)
