"""Random sequences of what a script does between steps, against torch's AdamW in fp64.

The gradients are sums of small integers and do not depend on the weights, so the two stay in step.
"""

import io
import math
import tempfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import fused_wgrad as fw

from helpers import BF16, FP16, FP32, exact_norm
from optimizers import assert_same, both, in_groups, interrupt

pytest.importorskip("hypothesis")
from hypothesis import settings, stateful
from hypothesis import strategies as st

WIDTH, MAX_NORM, LOSS_SCALE = 4, 6.0, 8
DTYPES = (BF16, FP16, FP32, BF16)
LAYERS = st.integers(0, len(DTYPES) - 1)


class Training(stateful.RuleBasedStateMachine):
    """The last layer joins the optimizers later."""

    def __init__(self, device, build):
        super().__init__()
        self.device, self.build, self.count = device, build, len(DTYPES) - 1
        self.dtypes = list(DTYPES)
        torch.manual_seed(0)
        self.random = torch.Generator().manual_seed(0)
        self.ours = self.new_model()
        self.ours[0].requires_grad_(False)
        self.stock = [nn.Parameter(layer.weight.detach().double()) for layer in self.ours]
        self.optimizer = self.new_optimizer()
        self.reference = torch.optim.AdamW(self.stock[: self.count], lr=0.01)

    def new_model(self):
        layers = (fw.Linear(WIDTH, WIDTH, False, self.device, dtype) for dtype in self.dtypes)
        return nn.ModuleList(layers)

    def new_optimizer(self):
        groups = [list(self.ours[start:end].parameters()) for start, end in ((0, 3), (3, 4))]
        groups = [{"params": group} for group in groups[: self.count - 2]]
        return self.build(groups, lr=0.01, max_norm=MAX_NORM, loss_scale=LOSS_SCALE)

    def integers(self):
        return torch.randint(-1, 2, (WIDTH, WIDTH), generator=self.random).to(self.device)

    @stateful.rule(used=st.sets(LAYERS, min_size=1), factor=st.sampled_from([1, 1, 1, math.inf]))
    def backward(self, used, factor):
        for index in sorted(used):
            layer, twin = self.ours[index], self.stock[index]
            if index < self.count and layer.weight.requires_grad:
                input, slopes = self.integers(), self.integers() * factor
                self.optimizer.scale(
                    (layer(input.to(layer.weight.dtype)) * slopes).sum()
                ).backward()
                ((input.double() @ twin.T) * slopes).sum().backward()

    @stateful.rule(
        to_none=st.booleans(),
        by_model=st.booleans(),
        closure_uses=st.sets(LAYERS),
        lr=st.sampled_from([1e-4, 0.01]),
    )
    def step(self, to_none, by_model, closure_uses, lr):
        for group in self.optimizer.param_groups + self.reference.param_groups:
            group["lr"] = lr
        self.optimizer.step(lambda: self.backward(closure_uses, 1))
        norm = exact_norm(twin.grad for twin in self.stock if twin.grad is not None)
        if math.isfinite(norm):
            assert self.optimizer.grad_norm.item() == pytest.approx(norm, rel=1e-6)
            nn.utils.clip_grad_norm_(self.stock, MAX_NORM)
            self.reference.step()
        self.zero(to_none, by_model)

    @stateful.rule(to_none=st.booleans(), by_model=st.booleans())
    def zero(self, to_none, by_model):
        (self.ours if by_model else self.optimizer).zero_grad(to_none)
        self.reference.zero_grad(to_none)

    @stateful.rule(index=LAYERS)
    def freeze_or_thaw(self, index):
        self.ours[index].requires_grad_(not self.ours[index].weight.requires_grad)

    @stateful.precondition(lambda self: self.count < len(DTYPES))
    @stateful.rule()
    def add_a_group(self):
        self.optimizer.add_param_group({"params": [self.ours[-1].weight]})
        self.reference.add_param_group({"params": self.stock[-1:]})
        self.count += 1

    @stateful.rule(index=LAYERS, row=st.integers(0, WIDTH - 1), value=st.sampled_from([0.0, -2.0]))
    def edit_a_weight(self, index, row, value):
        weight = self.ours[index].weight
        weight.data[row] = value
        # Bits below the weight's last may be left over from the old value.
        known = self.optimizer.master(weight) if index < self.count else weight.detach()
        assert (known[row].to(DTYPES[index]) == value).all()
        self.stock[index].data[row] = known[row]

    @stateful.rule(index=LAYERS)
    def change_a_layout(self, index):
        weight = self.ours[index].weight
        old = weight.detach()
        weight.data = old.T.contiguous().T if old.is_contiguous() else old.contiguous()

    @stateful.rule(model_first=st.booleans())
    def save_and_resume(self, model_first):
        self.zero(True, False)
        torch.save([self.ours.state_dict(), self.optimizer.state_dict()], file := io.BytesIO())
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        self.ours = self.new_model()
        self.optimizer = self.new_optimizer()
        pairs = list(zip((self.ours, self.optimizer), saved, strict=True))
        for target, state in pairs if model_first else reversed(pairs):
            target.load_state_dict(state)

    @stateful.rule(index=LAYERS)
    def cast(self, index):
        """To fp32, which keeps the master, or back, where the masters carry the bits."""
        self.zero(True, False)
        layer, whole = self.ours[index], self.optimizer.master_state_dict(self.ours)
        if layer.weight.dtype is not FP32:
            self.dtypes[index] = layer.float().weight.dtype
        elif index < self.count:
            self.dtypes[index] = layer.to(DTYPES[index]).weight.dtype
            self.optimizer.load_master_state_dict(self.ours, whole)
        if index < self.count:  # as the next step would
            layer.weight.grad_dtype = FP32

    @stateful.rule()
    def load_in_place(self):
        """Into tensors that have all been spoilt since."""
        with tempfile.TemporaryDirectory() as folder:
            state = {"model": self.ours.state_dict(), "state": self.optimizer.state_dict()["state"]}
            dcp.save(state, checkpoint_id=folder)
            for entry in (state["model"], *state["state"].values()):
                for tensor in entry.values():
                    tensor.fill_(1)
            dcp.load(state, checkpoint_id=folder)

    @stateful.rule(line=st.integers(1, 400))
    def interrupt_a_step(self, line):
        """With no gradients, it must leave everything as it was, wherever it stops."""
        self.zero(True, False)
        interrupt(self.optimizer.step, line)
        assert list(map(id, in_groups(self.optimizer))) == [
            id(layer.weight) for layer in self.ours[: self.count]
        ]

    @stateful.invariant()
    def masters_are_stocks_weights(self):
        for layer, twin in zip(self.ours[: self.count], self.stock, strict=False):
            master = self.optimizer.master(layer.weight)
            torch.testing.assert_close(master.double(), twin.detach(), rtol=1e-6, atol=1e-6)
            if layer.weight.dtype is not FP32:  # one that was cast takes its bits at its next step
                assert_same(master.to(layer.weight.dtype), layer.weight.detach())


@both
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_any_sequence_leaves_stocks_weights(device, build):
    count = 15 if device == "cpu" else 5  # each check waits for a GPU
    seeded = settings(
        max_examples=count, stateful_step_count=25, deadline=None, derandomize=True, database=None
    )
    stateful.run_state_machine_as_test(lambda: Training(device, build), settings=seeded)
