"""What a training loop may do to an optimizer, its weights and its gradients."""

import copy
import math
import pickle
import sys
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grads_with_norm_
from torch.optim import SGD

import fused_wgrad as fw

from helpers import BF16, FP16, FP32, randn
from optimizers import (
    MEMORYLESS,
    all_three,
    assert_same,
    both_new,
    full,
    loss_of,
    masters,
    network,
    train,
)

wrappers = pytest.mark.parametrize("wrap", [fw.MasterWeights, fw.MixedPrecisionOptimizer])


def zero_layer(device="cpu", dtype=BF16):
    layer = fw.Linear(8, 8, bias=False, device=device, dtype=dtype)
    nn.init.zeros_(layer.weight)
    return layer


def four_everywhere(layer):
    """A loss whose gradient is 4 in every element, with a norm of 32."""
    return layer(layer.weight.new_ones(4, 8)).float().sum()


def in_groups(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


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


@both_new
@pytest.mark.parametrize("how", QUARTERINGS)
def test_outside_code_can_scale_the_gradient(device, build, how):
    layer = zero_layer(device)
    optimizer = build(layer.parameters(), **MEMORYLESS)
    four_everywhere(layer).backward()
    QUARTERINGS[how](layer, optimizer)
    optimizer.step()
    assert (layer.weight == -0.5).all()


@both_new
def test_setting_grad_to_none_clears_it(device, build):
    layer = zero_layer(device)
    optimizer = build(layer.parameters(), max_norm=math.inf)
    four_everywhere(layer).backward()
    layer.weight.grad = None
    four_everywhere(layer).backward()
    optimizer.step()
    assert optimizer.grad_norm == 32


@both_new
def test_state_and_groups_are_keyed_by_the_models_parameters(device, build):
    model = network(device)
    optimizer = build(model.parameters())
    train(model, optimizer, randn(1, 6, 8, device=device))
    assert list(map(id, in_groups(optimizer))) == list(map(id, model.parameters()))
    assert set(optimizer.state) == set(model.parameters())
    assert optimizer.state[model[0].weight]["exp_avg"].dtype == FP32


@both_new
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


@wrappers
def test_the_inner_optimizers_own_methods_move_the_masters(device, wrap):
    class Averaging(SGD):  # as schedule-free optimizers do
        mode = "train"

        def eval(self, shift):
            self.mode = "eval"
            for parameter in in_groups(self):
                parameter.data.add_(shift)

    weight = full(1.0, device)
    optimizer = wrap(Averaging([weight]))
    for _ in range(128):
        optimizer.eval(shift=2**-10)
    assert (weight == 1.125).all() and optimizer.mode == "eval"
    assert not hasattr(optimizer, "train")


@all_three
def test_a_loss_that_was_never_scaled_is_refused(build):
    layer = zero_layer(dtype=FP16)
    optimizer = build(layer.parameters(), loss_scale="dynamic")
    optimizer.step()  # with no gradient, there is nothing to refuse
    four_everywhere(layer).backward()
    with pytest.raises(RuntimeError, match=r"optimizer\.scale"):
        optimizer.step()
    assert not layer.weight.any()


@all_three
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


@both_new
def test_torchs_grad_scaler_works_too(device, build):
    weight, scaler = full(1.0, device, FP16), torch.amp.GradScaler(device)
    optimizer = build([weight], **MEMORYLESS)
    for _ in range(2):  # the first overflows
        scaler.scale(weight.float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert (weight == 0.5).all()


@wrappers
@pytest.mark.parametrize(
    "options", [{"loss_scale": 1024}, {"loss_scale": "dynamic", "max_norm": 8}]
)
def test_a_step_that_failed_can_be_retried(device, wrap, options):
    class Failing(SGD):
        failures = 1

        def step(self):
            self.failures -= 1
            if self.failures == 0:
                raise torch.OutOfMemoryError
            super().step()

    layer = zero_layer(device)
    optimizer = wrap(Failing(layer.parameters(), lr=1), **options)
    optimizer.scale(four_everywhere(layer)).backward()
    with pytest.raises(torch.OutOfMemoryError):
        optimizer.step()
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(32)
    assert (layer.weight == (-1 if "max_norm" in options else -4)).all()


@all_three
def test_a_layer_unfrozen_later_accumulates_in_fp32(device, build):
    layer = zero_layer(device).requires_grad_(False)
    optimizer = build(layer.parameters(), max_norm=1.0)
    layer.requires_grad_(True)
    for _ in range(300):
        four_everywhere(layer).backward()
    optimizer.step()
    assert optimizer.grad_norm == 300 * 32


@all_three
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
@all_three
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


@all_three
def test_a_weight_edited_in_the_closure_keeps_the_edit(device, build):
    weight = full(1.0, device)
    optimizer = build([weight], **MEMORYLESS)
    loss = optimizer.step(lambda: (nn.init.constant_(weight, 8), weight.sum().backward(), 3)[-1])
    assert (weight == 7.5).all() and loss == 3


@wrappers
@pytest.mark.parametrize("on_inner", [False, True])
@pytest.mark.parametrize("when", ["pre", "post"])
def test_a_step_hooks_edit_of_a_weight_lasts(device, wrap, on_inner, when):
    weight = full(0.5, device)
    optimizer = wrap(inner := SGD([weight], lr=1))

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


def test_an_inner_hook_sees_and_may_edit_the_masters_of_a_mixed_precision_optimizer(device):
    weight, seen = full(1.0, device), []
    optimizer = fw.MixedPrecisionOptimizer(inner := SGD([weight], lr=1))
    inner.register_step_pre_hook(lambda o, *_: seen.append(in_groups(o)[0].grad.sum().item()))
    inner.register_step_post_hook(lambda o, *_: in_groups(o)[0].data.add_(5))
    weight.sum().backward()
    optimizer.step()
    assert seen == [4] and (weight == 5).all()


@all_three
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


@both_new
def test_the_model_may_be_cast_and_moved_later(device, build):
    layer = zero_layer("cpu", FP32)
    optimizer = build(layer.parameters(), **MEMORYLESS, loss_scale=2)
    for place in [(device, BF16), (device, FP16), ("cpu", BF16), (device, FP32)]:
        optimizer.scale(layer.to(*place).weight.sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (layer.weight == -2).all()
    assert set(optimizer.state[layer.weight]) == {"step", "exp_avg", "exp_avg_sq"}


@both_new
def test_parameters_may_be_swapped_in_the_groups_as_accelerate_does(build):
    optimizer, weight = build([full(9.0)], **MEMORYLESS), full(1.0)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.param_groups[0]["params"] = [weight]
    weight.sum().backward()
    optimizer.step()
    assert (weight == 0.5).all() and weight.grad_dtype == FP32


@all_three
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


@all_three
def test_weights_stay_ordinary_tensors_after_a_step(device, build):
    weight = full(1.0, device)
    optimizer = build([weight])
    weight.sum().backward()
    optimizer.step()
    assert weight.data.resize_(64).fill_(1).sum() == 64


@both_new
def test_a_step_between_forward_and_backward_is_noticed_by_autograd(device, build):
    weight = full(1.0, device)
    optimizer = build([weight])
    weight.sum().backward()
    loss = weight.square().sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@both_new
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


@pytest.mark.parametrize(
    ("loaded", "max_norm", "count"),
    [
        (None, None, 0),
        ("accelerate", None, 1),
        ("lightning", None, 1),
        ("accelerate", 1.0, 0),
        ("torch.distributed.pipelining", 1.0, 1),
    ],
)
def test_mixed_precision_optimizer_warns_once_where_it_may_be_misread(
    monkeypatch, loaded, max_norm, count
):
    trainers = ("accelerate", "lightning", "pytorch_lightning", "lightning_fabric")
    for name in (*trainers, "torch.distributed.pipelining"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    if loaded:
        monkeypatch.setitem(sys.modules, loaded, sys)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer = fw.MixedPrecisionOptimizer(SGD([full(1.0)]), max_norm=max_norm)
        optimizer.step()
        optimizer.step()
    assert sum("MasterWeights" in str(warning.message) for warning in caught) == count
