"""MasterWeights round optimizers that are not torch's, against the same ones on fp32 weights."""

import copy
import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import set_state_dict
from torch.optim import SGD, Optimizer

import fused_wgrad as fw

from helpers import BF16, FP32
from optimizers import (
    assert_same,
    checkpoint_of,
    full,
    give_gradients,
    in_groups,
    masters,
    network,
    step_on,
    through_a_file,
)


class Assigning(SGD):
    factor = 0.01

    def step(self, closure=None):
        for parameter in in_groups(self):
            parameter.data = parameter.data - self.factor * parameter.grad


class Lean(SGD):
    """Keeps its momentum in bf16."""

    @torch.no_grad()
    def step(self):
        for parameter in in_groups(self):
            zeros = torch.zeros_like(parameter, dtype=BF16)
            momentum = self.state[parameter].setdefault("momentum", zeros)
            parameter.sub_(momentum.mul_(0.9).add_(parameter.grad).float(), alpha=0.1)

    def load_state_dict(self, state):
        super().load_state_dict(state)
        for entry in self.state.values():
            entry["momentum"] = entry["momentum"].bfloat16()


class Delegating(Optimizer):
    def __init__(self, parameters):
        self.base = SGD(parameters, lr=0.01, momentum=0.9)
        super().__init__(self.base.param_groups, self.base.defaults)

    def step(self):
        self.base.step()

    def state_dict(self):
        return self.base.state_dict()

    def load_state_dict(self, state):
        self.base.load_state_dict(state)
        self.param_groups = self.base.param_groups


class SharpnessAware(Delegating):
    """Climbs along the gradient, and steps from where it was by the gradient that it finds."""

    @torch.no_grad()
    def climb(self):
        for parameter in in_groups(self):
            self.state[parameter]["start"] = parameter.data.clone()
            parameter.add_(parameter.grad, alpha=0.5)
        self.zero_grad()

    def descend(self):
        for parameter in in_groups(self):
            parameter.data = self.state[parameter]["start"]
        self.base.step()

    def step(self, closure=None):
        self.climb()
        closure()
        self.descend()


def mixed_and_fp32(device):
    model = network(device)
    model[1].float()
    return model, copy.deepcopy(model).float()


@pytest.mark.parametrize("inner", [Assigning, Lean, Delegating])
def test_it_trains_and_resumes_as_on_fp32_weights(device, inner):
    model, stock = mixed_and_fp32(device)
    ours, theirs = fw.MasterWeights(inner(model.parameters())), inner(stock.parameters())
    for seeds in (range(2), range(2, 4)):
        step_on(model, ours, seeds)
        step_on(stock, theirs, seeds)
        saved = through_a_file(ours.state_dict())
        ours = fw.MasterWeights(inner(model.parameters()))
        ours.load_state_dict(saved)
    assert_same(masters(model, ours), [parameter.detach() for parameter in stock.parameters()])


@pytest.mark.parametrize("by_closure", [False, True])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_its_own_methods_see_and_clear_the_gradients(device, by_closure, dtype):
    weight = full(2.0, device, dtype)
    optimizer = fw.MasterWeights(SharpnessAware([weight]))

    def backward():
        (weight.float().square().sum() / 2).backward()

    backward()
    if by_closure:
        optimizer.step(backward)
    else:
        optimizer.climb()
        assert weight.grad is None and (weight == 3).all()
        backward()
        optimizer.descend()
    assert optimizer.master(weight).tolist() == pytest.approx([2 - 0.01 * 3] * 4)


def test_an_attribute_is_set_on_the_inner_optimizer():
    weight = full(1.0)
    optimizer = fw.MasterWeights(inner := Assigning([weight]))
    optimizer.factor = 0.5
    weight.sum().backward()
    optimizer.step()
    assert (weight == 0.5).all() and inner.factor == optimizer.factor == 0.5


@pytest.mark.parametrize(
    "keep", [list, lambda ps: {"groups": [tuple(ps)]}, dict.fromkeys, SGD], ids=range(4)
)
def test_one_that_keeps_its_own_parameters_is_refused_untouched(keep):
    inner = SGD([weight := full(1.0)], lr=0.5)
    inner.own = keep([weight])
    with pytest.raises(TypeError, match=r"MasterWeights cannot wrap.*'own'"):
        fw.MasterWeights(inner)
    weight.sum().backward()
    inner.step()
    assert weight.grad.dtype == BF16 and (weight == 0.5).all()


def test_loading_into_the_inner_optimizer_is_refused():
    optimizer = fw.MasterWeights(inner := torch.optim.AdamW([full(1.0)]))
    with pytest.raises(RuntimeError, match="load the MasterWeights"):
        inner.load_state_dict(optimizer.state_dict())


def test_a_closures_gradient_that_is_not_finite_ends_the_step():
    weight = full(1.0)
    optimizer = fw.MasterWeights(torch.optim.LBFGS([weight]), max_norm=1.0)
    optimizer.step(lambda: ((loss := weight.sum() * math.nan).backward(), loss)[1])
    assert (weight == 1).all() and optimizer.grad_norm.isnan()


def _adafactor(parameters):
    return pytest.importorskip("transformers.optimization").Adafactor(parameters)  # it has no lr


@pytest.mark.parametrize("inner", [SGD, _adafactor])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_keeps_the_masters(inner, tmp_path):
    model, resumed = network(), network()
    first, second = (fw.MasterWeights(inner(m.parameters())) for m in (model, resumed))
    step_on(model, first, range(3))
    expected = masters(model, first)
    dcp.save(checkpoint_of(model, first), checkpoint_id=tmp_path)
    dcp.load(state := checkpoint_of(resumed, second), checkpoint_id=tmp_path)
    set_state_dict(
        resumed, second, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    assert_same(masters(resumed, second), expected)
    assert_same(masters(model, first), expected)


def test_torchaos_8_bit_adamw_resumes_bit_for_bit(device):
    inner = pytest.importorskip("torchao.optim").AdamW8bit
    model = torch.nn.Linear(64, 64, device=device, dtype=BF16)
    first = fw.MasterWeights(inner(model.parameters()))
    with torch.compiler.set_stance("force_eager"):
        step_on(model, first, range(2))
        resumed = copy.deepcopy(model)
        second = fw.MasterWeights(inner(resumed.parameters()))
        second.load_state_dict(through_a_file(first.state_dict()))
        for layer, optimizer in ((model, first), (resumed, second)):
            give_gradients(layer, 2)
            optimizer.step()
    assert second.state[resumed.weight]["exp_avg"].codes.dtype == torch.uint8
    assert_same(masters(resumed, second), masters(model, first))
