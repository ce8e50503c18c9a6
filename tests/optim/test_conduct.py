"""What a training loop may do to an optimizer, its weights and its gradients."""

import copy
import math
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grads_with_norm_
from torch.optim import SGD

import fused_wgrad as fw
from fused_wgrad._optim import _loss_scale

from helpers import BF16, FP16, FP32, randn
from optimizers import (
    MEMORYLESS,
    assert_same,
    both,
    full,
    in_groups,
    interrupt,
    loss_of,
    masters,
    network,
    train,
)


def zero_layer(device="cpu", dtype=BF16):
    layer = fw.Linear(8, 8, bias=False, device=device, dtype=dtype)
    nn.init.zeros_(layer.weight)
    return layer


def four_everywhere(layer):
    """A loss whose gradient is 4 in every element, with a norm of 32."""
    return layer(layer.weight.new_ones(4, 8)).float().sum()


QUARTERINGS = {
    "those with a .grad": lambda m, o: nn.utils.clip_grad_norm_(
        [p for p in m.parameters() if p.grad is not None], 8.0
    ),
    "those in the groups": lambda m, o: nn.utils.clip_grad_norm_(in_groups(o), 8.0),
    "by value": lambda m, o: nn.utils.clip_grad_value_(m.parameters(), 1.0),
    "imported by name": lambda m, o: clip_grads_with_norm_(m.parameters(), 8, torch.tensor(32.0)),
    "divided": lambda m, o: m.weight.grad.div_(4),
    "max_norm set later": lambda m, o: setattr(o, "max_norm", 8.0),
}


@both
@pytest.mark.parametrize("how", QUARTERINGS)
def test_outside_code_can_scale_the_gradient(device, build, how):
    layer = zero_layer(device)
    optimizer = build(layer.parameters(), **MEMORYLESS)
    four_everywhere(layer).backward()
    QUARTERINGS[how](layer, optimizer)
    optimizer.step()
    assert (layer.weight == -0.5).all()


@both
def test_setting_grad_to_none_clears_it(device, build):
    layer = zero_layer(device)
    optimizer = build(layer.parameters(), max_norm=math.inf)
    four_everywhere(layer).backward()
    layer.weight.grad = None
    four_everywhere(layer).backward()
    optimizer.step()
    assert optimizer.grad_norm == 32


@both
def test_state_and_groups_are_keyed_by_the_models_parameters(device, build):
    model = network(device)
    optimizer = build(model.parameters())
    train(model, optimizer, randn(1, 6, 8, device=device))
    assert list(map(id, in_groups(optimizer))) == list(map(id, model.parameters()))
    assert set(optimizer.state) == set(model.parameters())
    assert optimizer.state[model[0].weight]["exp_avg"].dtype == FP32


@both
@pytest.mark.filterwarnings("error")
def test_groups_and_schedulers_follow_torch(device, build):
    model = network(device)
    twin = copy.deepcopy(model).float()
    ours, theirs = build(model[0].parameters()), torch.optim.AdamW(twin[0].parameters())
    schedulers = []
    for optimizer, layers in ((ours, model), (theirs, twin)):
        optimizer.add_param_group({"params": layers[1:].parameters(), "weight_decay": 0.5})
        schedulers.append(torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.3], 10))
    for input in randn(5, 6, 8, device=device):
        loss_of(model, input).backward()
        for parameter, original in zip(twin.parameters(), model.parameters(), strict=True):
            parameter.grad = original.grad.clone()
        for stepped in (ours, theirs, *schedulers):
            stepped.step()
        ours.zero_grad(set_to_none=False)
    torch.testing.assert_close(masters(model, ours), list(twin.parameters()))


@pytest.mark.parametrize(
    "inner",
    [partial(SGD, momentum=0.9), torch.optim.Muon, torch.optim.Adafactor, torch.optim.Adagrad],
    ids=["SGD", "Muon", "Adafactor", "Adagrad"],
)
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_master_weights_give_any_optimizers_fp32_result(device, inner, dtype):
    weight = nn.Parameter(randn(8, 16, dtype=dtype, device=device))
    twin = nn.Parameter(weight.detach().float().clone())
    ours, theirs = fw.MasterWeights(inner([weight], lr=0.01)), inner([twin], lr=0.01)
    for gradient in randn(4, 8, 16, device=device):
        weight.grad, twin.grad = gradient.clone(), gradient
        ours.step()
        theirs.step()
        ours.load_state_dict(copy.deepcopy(ours.state_dict()))
    assert_same(ours.master(weight), twin.detach())


def test_the_inner_optimizer_sees_a_new_parameter_with_its_marks_and_no_state():
    class Marked(torch.optim.Optimizer):
        def step(self):
            for parameter in in_groups(self):
                if parameter.requires_grad and parameter not in self.state:
                    self.state[parameter] = {"shift": parameter.shift}
                parameter.data.add_(self.state[parameter]["shift"])

    weight = full(1.0)
    weight.shift = 2
    fw.MasterWeights(Marked([weight], {})).step()
    assert (weight == 3).all()


def test_master_weights_pass_sparse_gradients_on():
    embedding = nn.Embedding(4, 2, sparse=True, dtype=BF16)
    nn.init.zeros_(embedding.weight)
    optimizer = fw.MasterWeights(torch.optim.SparseAdam(embedding.parameters(), 1), max_norm=1)
    embedding(torch.tensor([1])).sum().backward()
    optimizer.step()
    assert embedding.weight[:, 0].tolist() == [0, -1, 0, 0]


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_lbfgs_reevaluates_its_closure(device, dtype):
    weight, target = full(0.0, device, dtype), torch.tensor([1, 2, 3, 4.0], device=device)
    optimizer = fw.MasterWeights(torch.optim.LBFGS([weight], max_iter=10))

    def closure():
        optimizer.zero_grad()
        loss = ((weight - target) * target.sqrt()).square().sum()
        loss.backward()
        return loss

    assert optimizer.step(closure).item() == pytest.approx(100)
    torch.testing.assert_close(weight.detach().float(), target, rtol=0.02, atol=0)


def test_the_inner_optimizers_own_methods_move_the_masters(device):
    class Averaging(SGD):  # as schedule-free optimizers do
        mode = "train"

        def eval(self, shift):
            self.mode = "eval"
            for parameter in in_groups(self):
                parameter.data.add_(shift)

    weight = full(1.0, device)
    optimizer = fw.MasterWeights(Averaging([weight]))
    for _ in range(128):
        optimizer.eval(shift=2**-10)
    assert (weight == 1.125).all() and optimizer.mode == "eval"
    assert not hasattr(optimizer, "train")


@both
@pytest.mark.parametrize("loss_scale", ["dynamic", 64])
def test_a_loss_that_was_not_scaled_is_refused_at_any_step(build, loss_scale):
    weight = full(1.0)
    optimizer = build([weight], **MEMORYLESS, loss_scale=loss_scale)
    optimizer.step()  # with no gradient, there is nothing to refuse
    for expected in (1, 0.5):
        weight.sum().backward()
        for refusing in (optimizer.step, optimizer.unscale_):
            with pytest.raises(RuntimeError, match=r"optimizer\.scale"):
                refusing()
        assert (weight == expected).all()
        optimizer.zero_grad()
        optimizer.scale(weight.sum()).backward()
        optimizer.step()
        optimizer.zero_grad()


@both
def test_a_loss_may_be_scaled_by_hand(build):
    weight = full(1.0)
    optimizer = build([weight], **MEMORYLESS, loss_scale="dynamic")
    scale = optimizer.loss_scale
    for _ in range(2):
        (weight.sum() * scale).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (weight == 0).all()


@both
@pytest.mark.parametrize("loss_scale", [None, 256, "dynamic"])
def test_other_code_clips_after_unscaling(device, build, loss_scale):
    weight = full(1.0, device)
    optimizer = build([weight], **MEMORYLESS, loss_scale=loss_scale)
    for slope, expected in ((4, 0.5), (4, 0), *[(math.inf, 0)] * bool(loss_scale)):
        optimizer.scale(slope * weight.sum()).backward()
        optimizer.unscale_()
        assert (weight.grad == slope).all()
        nn.utils.clip_grad_value_([weight], 1.0)  # it makes an overflow look finite
        optimizer.step()
        weight.grad = None
        assert (weight == expected).all()
    assert loss_scale != "dynamic" or optimizer.loss_scale == 2**15


@both
def test_unscaling_twice_is_refused_unless_the_batch_was_dropped(build):
    weight = full(1.0)
    optimizer = build([weight], **MEMORYLESS, loss_scale=256)
    optimizer.scale(weight.sum()).backward()
    optimizer.unscale_()
    with pytest.raises(RuntimeError, match="already"):
        optimizer.unscale_()
    weight.grad = None
    optimizer.scale(weight.sum()).backward()
    optimizer.step()
    assert (weight == 0.5).all()


@both
def test_a_dynamic_scale_stops_falling_at_1(device, build):
    weight = full(1.0, device, FP16)
    optimizer = build([weight], **MEMORYLESS, loss_scale="dynamic")
    for slope in (*[math.nan] * 40, 1):
        optimizer.scale(slope * weight.sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert optimizer.loss_scale == 1 and (weight == 0.5).all()


@both
def test_a_dynamic_scale_grows_after_good_steps(device, build, monkeypatch):
    monkeypatch.setattr(_loss_scale, "_STEPS_TO_GROW", 2)
    weight, scales = full(1.0, device, FP16), []
    optimizer = build([weight], loss_scale="dynamic")
    for slope in (4, 0.25, 0.125):  # the first is too steep for fp16 at this scale
        optimizer.scale(slope * weight.float().sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        scales.append(math.log2(optimizer.loss_scale))
    assert scales == [15, 15, 16]


@both
@pytest.mark.parametrize("loss_scale", ["dynamic", 64])
def test_two_optimizers_share_a_loss_only_under_equal_static_scales(build, loss_scale):
    weights = full(1.0), full(1.0)
    first, second = (build([weight], **MEMORYLESS, loss_scale=loss_scale) for weight in weights)
    first.scale(sum(weights).sum()).backward()
    first.step()
    if loss_scale == "dynamic":
        with pytest.raises(RuntimeError, match="Two optimizers"):
            second.step()
    else:
        second.step()
        assert (weights[1] == 0.5).all()
    assert (weights[0] == 0.5).all()


@both
def test_torchs_grad_scaler_works_too(device, build):
    weight, scaler = full(1.0, device, FP16), torch.amp.GradScaler(device)
    optimizer = build([weight], **MEMORYLESS)
    for _ in range(2):  # the first overflows
        scaler.scale(weight.float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert (weight == 0.5).all()


@pytest.mark.parametrize(
    "options", [{"loss_scale": 1024}, {"loss_scale": "dynamic", "max_norm": 8}]
)
def test_a_step_that_failed_can_be_retried(device, options):
    class Failing(SGD):
        failures = 1

        def step(self):
            self.failures -= 1
            if self.failures == 0:
                raise torch.OutOfMemoryError
            super().step()

    layer = zero_layer(device)
    optimizer = fw.MasterWeights(Failing(layer.parameters(), lr=1), **options)
    optimizer.scale(four_everywhere(layer)).backward()
    with pytest.raises(torch.OutOfMemoryError):
        optimizer.step()
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(32)
    assert (layer.weight == (-1 if "max_norm" in options else -4)).all()


@both
def test_a_layer_unfrozen_later_accumulates_in_fp32(device, build):
    layer = zero_layer(device).requires_grad_(False)
    optimizer = build(layer.parameters(), max_norm=1.0)
    layer.requires_grad_(True)
    for _ in range(300):
        four_everywhere(layer).backward()
    optimizer.step()
    assert optimizer.grad_norm == 300 * 32


@both
def test_a_layer_that_is_trainable_only_during_backward_trains(device, build):
    weight = full(1.0, device).requires_grad_(False)
    optimizer = build([weight], **MEMORYLESS)
    for _ in range(3):
        weight.requires_grad_(True).sum().backward()
        weight.requires_grad_(False)
        optimizer.step()
        optimizer.zero_grad()
    optimizer.step()
    assert (weight == -0.5).all()


EDITS = {
    "in place": lambda weight, new: weight.detach().copy_(new),
    "through .data": lambda weight, new: torch._foreach_copy_([weight.data], [new]),
    "by assignment": lambda weight, new: setattr(weight, "data", new),
}


@pytest.mark.sanitize
@both
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("how", EDITS)
def test_an_edit_of_a_weight_wins_and_the_rest_keeps_its_bits(device, build, dtype, how):
    weight = full(1.0, device, dtype, (9001,))
    optimizer = build([weight], **MEMORYLESS | {"lr": 2**-13})
    expected, edited = torch.full_like(weight, 1 - 2**-13, dtype=FP32), [0, 5000, 9000]
    for step in range(2):
        if step:
            new = weight.detach().clone()
            new[edited] = 0
            EDITS[how](weight, new)
        weight.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    expected[edited] = -(2**-14)
    assert_same(optimizer.master(weight), expected)


@both
def test_a_weight_edited_in_the_closure_keeps_the_edit(device, build):
    weight = full(1.0, device)
    optimizer = build([weight], **MEMORYLESS)
    loss = optimizer.step(lambda: (nn.init.constant_(weight, 8), weight.sum().backward(), 3)[-1])
    assert (weight == 7.5).all() and loss == 3


@pytest.mark.parametrize("on_inner", [False, True])
@pytest.mark.parametrize("when", ["pre", "post"])
def test_a_step_hooks_edit_of_a_weight_lasts(device, on_inner, when):
    weight = full(0.5, device)
    optimizer = fw.MasterWeights(inner := SGD([weight], lr=1))

    def double(*_):
        weight.data.mul_(2)

    getattr(inner if on_inner else optimizer, f"register_step_{when}_hook")(double)
    twin = full(0.5, device, FP32)
    for _ in range(2):
        weight.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        twin.data = twin * 2 - 1 if when == "pre" else (twin - 1) * 2
    assert_same(weight.float(), twin)


@both
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_memory_format_may_change(device, build, dtype, steps_before):
    layer = nn.Conv2d(4, 4, 3, bias=False, device=device, dtype=dtype)
    twin = nn.Parameter(layer.weight.detach().float().clone())
    fused = {} if build is fw.AdamW else {"fused": True}
    ours, theirs = build(layer.parameters(), lr=0.1, **fused), torch.optim.AdamW([twin], lr=0.1)
    for step, slope in enumerate(randn(3, *twin.shape, dtype=dtype, device=device)):
        if step == steps_before:
            layer.to(memory_format=torch.channels_last)
        for weight, optimizer in ((layer.weight, ours), (twin, theirs)):
            (weight * slope).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(ours.master(layer.weight), twin.detach())


@both
def test_the_model_may_be_cast_and_moved_later(device, build):
    layer = zero_layer("cpu", FP32)
    optimizer = build(layer.parameters(), **MEMORYLESS, loss_scale=2)
    for place in [(device, BF16), (device, FP16), ("cpu", BF16), (device, FP32)]:
        optimizer.scale(layer.to(*place).weight.sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (layer.weight == -2).all()
    assert set(optimizer.state[layer.weight]) == {"step", "exp_avg", "exp_avg_sq"}


@both
def test_parameters_may_be_swapped_in_the_groups_as_accelerate_does(build):
    optimizer, weight = build([full(9.0)], **MEMORYLESS), full(1.0)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.param_groups[0]["params"] = [weight]
    weight.sum().backward()
    optimizer.step()
    assert (weight == 0.5).all() and weight.grad_dtype == FP32


@both
def test_parameters_that_share_memory_are_refused(build):
    weight = full(1.0, shape=(4, 4))
    alias = nn.Parameter(weight.detach().t())
    with pytest.raises(ValueError, match="memory"):
        build([weight, alias])
    optimizer = build([weight, alias.requires_grad_(False)])
    (weight + alias.requires_grad_(True)).sum().backward()
    for _ in range(2):
        with pytest.raises(ValueError, match="memory"):
            optimizer.step()
    optimizer = build([weight])
    with pytest.raises(ValueError, match="memory"):
        optimizer.add_param_group({"params": [alias]})
    assert len(optimizer.param_groups) == 1


@both
def test_weights_stay_ordinary_tensors_after_a_step(device, build):
    weight = full(1.0, device)
    optimizer = build([weight])
    weight.sum().backward()
    optimizer.step()
    assert weight.data.resize_(64).fill_(1).sum() == 64


@both
def test_a_step_between_forward_and_backward_is_noticed_by_autograd(device, build):
    weight = full(1.0, device)
    optimizer = build([weight])
    weight.sum().backward()
    loss = weight.square().sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@both
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copy_of_model_and_optimizer_trains_alike(build, clone):
    model, inputs = network(), randn(4, 6, 8)
    optimizer = build(model.parameters(), max_norm=0.1, loss_scale="dynamic")
    train(model, optimizer, inputs[:2])
    copies = clone((model, optimizer))
    for pair in ((model, optimizer), copies):
        train(*pair, inputs[2:])
    assert_same(masters(*copies), masters(model, optimizer))


def test_misusing_master_weights_raises():
    optimizer = fw.MasterWeights(inner := SGD([full(1.0)]))
    with pytest.raises(RuntimeError, match="is wrapped"):
        inner.step()
    for taken in (inner, optimizer, fw.AdamW([full(1.0)])):
        with pytest.raises(ValueError, match="already in"):
            fw.MasterWeights(taken)
    with pytest.raises(TypeError, match="expected a torch optimizer"):
        fw.MasterWeights(SGD)
    with pytest.raises(ValueError, match="LBFGS"):
        fw.MasterWeights(torch.optim.LBFGS([full(1.0)]), loss_scale=2)


@both
@pytest.mark.parametrize("how", ["model", "optimizer", "in place"])
@pytest.mark.parametrize("attached", [False, True])
def test_every_way_of_zeroing_trains_alike(device, build, how, attached):
    model, inputs = network(device), randn(3, 6, 8, device=device)
    twin = copy.deepcopy(model)
    if attached:
        fw.attach_main_grads(model.parameters())
    optimizer, plain = build(model.parameters()), build(twin.parameters())
    (loss_of(model, inputs[0]) * math.nan).backward()  # a batch that is thrown away
    (model if how == "model" else optimizer).zero_grad(set_to_none=how != "in place")
    train(model, optimizer, inputs)
    train(twin, plain, inputs)
    torch.testing.assert_close(masters(model, optimizer), masters(twin, plain))


@both
def test_a_parameter_with_no_gradient_is_not_stepped(device, build):
    used, idle = full(1.0, device), full(1.0, device)
    optimizer = build([used, idle], lr=0.1)
    (used + idle).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    before = idle.clone()
    (used * 0).sum().backward()  # a gradient of zero is still a gradient
    optimizer.step()
    assert torch.equal(idle, before) and (used < before).all()


@both
def test_a_copy_keeps_a_parameter_that_has_only_a_master(build):
    model = nn.ParameterList([full(1.0), full(1.0)])
    optimizer = build(model.parameters())
    optimizer.load_master_state_dict(model, dict.fromkeys("01", torch.full((4,), 1 + 2**-12)))
    model[0].sum().backward()
    optimizer.step()
    copies = copy.deepcopy((model, optimizer))
    assert_same(masters(*copies), masters(model, optimizer))


@both
@pytest.mark.parametrize("steps_before", [0, 1])
def test_training_goes_on_after_an_interrupt_at_any_line(build, steps_before):
    for line in range(1, 10_000):
        weights, calls = [full(1.0), full(1.0, dtype=FP32)], []
        optimizer = build(weights, **MEMORYLESS)
        optimizer.register_step_post_hook(lambda *_, calls=calls: calls.append(1))
        sum(weights).sum().backward()
        for _ in range(steps_before):
            optimizer.step()
        if not interrupt(optimizer.step, line):
            break
        assert list(map(id, in_groups(optimizer))) == list(map(id, weights))
        before = [weight.detach().clone() for weight in weights]
        calls.clear()
        optimizer.step()
        assert_same([weight.detach() + 0.5 for weight in weights], before)
        assert calls == [1]
    assert 50 < line < 9_999


@both
def test_state_that_was_offloaded_and_brought_back_is_followed(device, build):
    weight = full(1.0, device)
    optimizer = build([weight], **MEMORYLESS | {"lr": 2**-12})
    weight.sum().backward()
    for through_data in (True, False, True):
        optimizer.step()
        for name, value in (state := optimizer.state[weight]).items():
            if through_data:
                value.data = value.data.clone()
            else:
                state[name] = value.clone()
    assert (optimizer.master(weight) == 1 - 3 * 2**-13).all()
