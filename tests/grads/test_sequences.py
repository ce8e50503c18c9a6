"""Random sequences of what a training script does to gradients, against stock torch in fp64.

Weights, inputs and output gradients are small integers, so that every layer's gradient is exact
in bf16 while their sums are not. A sum that is rounded, lost or counted twice stands out.
"""

import contextlib
import copy
import io

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fused_wgrad as fw
from fused_wgrad._grads import _gradients

from helpers import BF16, FP32, FP64, exact_norm

pytest.importorskip("hypothesis")
from hypothesis import settings, stateful
from hypothesis import strategies as st

WIDTH, TOKENS = 8, 4
NAMES = st.sampled_from(["first.weight", "first.bias", "second.weight", "table.weight", "scale"])


class Model(nn.Module):
    """A layer used twice, a head tied to the embedding, and a parameter of no layer."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(WIDTH, WIDTH)
        self.first, self.second, self.head = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.head.weight = self.table.weight
        self.scale = nn.Parameter(torch.ones(WIDTH))

    def forward(self, tokens, input):
        hidden = self.table(tokens)
        twice = self.second(input) + self.second(hidden)
        return self.first(input) + twice + self.head(input) + self.scale * input


class MidwayError(Exception):
    pass


def interrupt(_):
    raise MidwayError


class Training(stateful.RuleBasedStateMachine):
    def __init__(self, device, mode):
        super().__init__()
        self.device, self.mode, self.hooks = device, mode, []
        self.random = torch.Generator().manual_seed(0)
        self.stock = Model().to(device, FP64)
        for parameter in self.stock.parameters():
            parameter.data.copy_(self.integers(*parameter.shape))
        self.ours = copy.deepcopy(self.stock).to(FP32 if mode == "autocast" else BF16)
        fw.convert(self.ours, grad_dtype=FP32 if mode == "grad_dtype" else None)
        if mode == "main_grad":
            fw.attach_main_grads(self.ours.parameters())

    def integers(self, *shape):
        return torch.randint(-1, 2, shape, generator=self.random).to(self.device)

    def pairs(self):
        return zip(self.ours.parameters(), self.stock.parameters(), strict=True)

    def both(self, name):
        return self.ours.get_parameter(name), self.stock.get_parameter(name)

    def losses(self, checkpointed=False):
        """Ours, then stock's."""
        tokens, input = self.integers(TOKENS) + 1, self.integers(TOKENS, WIDTH)
        # Micro-batches of very different sizes, whose sum does not fit in bf16.
        weights = self.integers(TOKENS, WIDTH) * 32.0 ** self.integers()
        for model in (self.ours, self.stock):
            leaf = input.to(model.scale.dtype).requires_grad_()
            with torch.autocast(self.device, BF16, enabled=leaf.dtype is FP32):
                if checkpointed:
                    output = checkpoint(model, tokens, leaf, use_reentrant=False)
                else:
                    output = model(tokens, leaf)
            yield (output * weights).sum()

    @stateful.rule(checkpointed=st.booleans(), times=st.integers(1, 2))
    def backward(self, checkpointed, times):
        for loss in self.losses(checkpointed):
            for left in reversed(range(times)):
                loss.backward(retain_graph=left > 0)
        if self.mode == "main_grad" and any(p.requires_grad for p in self.ours.parameters()):
            assert all(p.grad is not None or not p.main_grad.any() for p in self.ours.parameters())

    @stateful.rule(name=NAMES, returned=st.booleans())
    def backward_for_one_parameter(self, name, returned):
        losses, parameters = list(self.losses()), self.both(name)
        if parameters[0].requires_grad and returned:
            ours, theirs = map(torch.autograd.grad, losses, parameters)
            torch.testing.assert_close(ours, theirs, check_dtype=False)
        elif parameters[0].requires_grad:
            for loss, parameter in zip(losses, parameters, strict=True):
                loss.backward(inputs=[parameter])

    @stateful.rule(tracked=st.booleans())
    def backward_that_raises_midway(self, tracked):
        """The second layer has its gradient by then, and the first has not."""
        input = self.integers(TOKENS, WIDTH)
        for model in (self.ours, self.stock):
            hidden = model.first(input.to(model.scale.dtype).requires_grad_()) * 1
            hidden.register_hook(interrupt)
            block = fw.track_norm(model.parameters()) if tracked else contextlib.nullcontext()
            with pytest.raises(MidwayError), block:
                model.second(hidden).sum().backward()

    @stateful.rule(then=st.sampled_from(["nothing", "zero", "halve", "backward", "one element"]))
    def backward_with_its_norm(self, then):
        with fw.track_norm(
            self.ours.parameters(), reread=then not in ("nothing", "backward")
        ) as norm:
            self.backward(False, 1)
            if then == "zero":
                self.zero("in place")
            elif then == "backward":
                self.backward_for_one_parameter("first.weight", False)
            elif then != "nothing":
                for gradient in map(_gradients.whole_gradient, self.both("second.weight")):
                    if gradient is not None:
                        (gradient.data if then == "halve" else gradient[0, 1]).mul_(0.5)
        assert norm.total.item() == pytest.approx(self.stock_norm(), rel=1e-5, abs=1e-3)

    def stock_norm(self):
        return exact_norm(p.grad for p in self.stock.parameters() if p.grad is not None)

    @stateful.rule(max_norm=st.sampled_from([100.0, 1e6]))
    def clip(self, max_norm):
        norm = fw.clip_grad_norm_(self.ours.parameters(), max_norm)
        assert norm.item() == pytest.approx(self.stock_norm(), rel=1e-5, abs=1e-3)
        nn.utils.clip_grad_norm_(self.stock.parameters(), max_norm)

    @stateful.rule(wrapped=st.booleans())
    def step(self, wrapped):
        """At a rate of 0, so that the weights stay integers. Only a wrapper clips in place."""
        parameters = self.ours.parameters()
        if wrapped:
            optimizer = fw.MasterWeights(torch.optim.SGD(parameters, lr=0), max_norm=100)
        else:
            optimizer = fw.AdamW(parameters, lr=0, max_norm=100)
        optimizer.step()
        assert optimizer.grad_norm.item() == pytest.approx(self.stock_norm(), rel=1e-5, abs=1e-3)
        if wrapped:
            nn.utils.clip_grad_norm_(self.stock.parameters(), 100)

    @stateful.rule(how=st.sampled_from(["to none", "in place", "by our optimizer"]))
    def zero(self, how):
        self.stock.zero_grad(how != "in place")
        if how == "by our optimizer":
            fw.AdamW(self.ours.parameters()).zero_grad()
        else:
            self.ours.zero_grad(how != "in place")

    @stateful.rule(name=NAMES)
    def freeze_or_thaw(self, name):
        for parameter in self.both(name):
            parameter.requires_grad_(not parameter.requires_grad)

    @stateful.rule(name=NAMES)
    def hook(self, name):
        for parameter in self.both(name):
            if parameter.requires_grad:
                self.hooks.append(parameter.register_hook(torch.neg))

    @stateful.rule()
    def unhook(self):
        while self.hooks:
            self.hooks.pop().remove()

    @stateful.rule(how=st.sampled_from(["copy", "save and load", "cast"]))
    def duplicate(self, how):
        self.unhook()
        if how == "cast":
            self.ours.to(self.ours.scale.dtype)
            return
        self.zero("to none")  # neither keeps a .grad
        if how == "copy":
            self.ours = copy.deepcopy(self.ours)
        else:
            torch.save(self.ours, file := io.BytesIO())
            self.ours = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        if self.mode == "main_grad":
            trained = [parameter.requires_grad for parameter in self.ours.parameters()]
            fw.attach_main_grads(self.ours.requires_grad_().parameters())
            for parameter, is_trained in zip(self.ours.parameters(), trained, strict=True):
                parameter.requires_grad_(is_trained)

    @stateful.invariant()
    def gradients_are_stocks(self):
        for ours, theirs in self.pairs():
            torch.testing.assert_close(
                ours.grad, theirs.grad, rtol=1e-5, atol=1e-3, check_dtype=False
            )
            assert ours.grad is None or ours.grad.dtype is FP32
            assert ours.grad is None or ours.grad is getattr(ours, "main_grad", ours.grad)


@pytest.mark.parametrize("mode", ["autocast", "grad_dtype", "main_grad"])
def test_any_sequence_leaves_stocks_gradients(device, mode):
    seeded = settings(
        max_examples=20, stateful_step_count=20, deadline=None, derandomize=True, database=None
    )
    stateful.run_state_machine_as_test(lambda: Training(device, mode), settings=seeded)
