"""A model that computes in whole numbers, so that it can be held to fp64 exactly.

Its activations are small enough for bf16, however they are split or summed. Its gradients are not,
so one that is rounded to 16 bits anywhere on its way is caught.
"""

import functools

import torch
from torch import nn
from torch.distributed.tensor import DTensor

import fused_wgrad as fw

from helpers import BF16, FP32, FP64

WIDTH, HIDDEN, VOCABULARY, BLOCKS = 8, 16, 11, 4
MICRO_BATCHES = 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(BLOCKS)))
        self.head = Head()
        generator = torch.Generator().manual_seed(0)
        with torch.no_grad():
            for parameter in self.parameters():
                signs = torch.randint(2, parameter.shape, generator=generator) * 2 - 1
                share = 0.1 if parameter.numel() == WIDTH * HIDDEN else 0.5
                parameter.copy_(signs * (torch.rand(parameter.shape, generator=generator) < share))

    def forward(self, ids):
        return self.head(self.blocks(self.embedding(ids)))


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.shift = nn.Parameter(torch.empty(VOCABULARY))  # no layer of ours makes its gradient

    def forward(self, x):
        return self.linear(x) + self.shift


def new_model(device, dtype=BF16, tied=False):
    model = Model().to(device, dtype)
    if tied:
        model.head.linear.weight = model.embedding.weight
    return model


def batches(replica, device="cpu"):
    """One replica's micro-batches: the ids, and each output's weight in the loss."""
    generator = torch.Generator().manual_seed(replica + 1)
    ids = torch.randint(VOCABULARY, (MICRO_BATCHES, 2, 32), generator=generator)
    targets = torch.randint(4, (*ids.shape, VOCABULARY), generator=generator)
    return list(zip(ids.to(device), targets.to(device), strict=True))


def loss_of(output, target):
    return (output.double() * target).sum()


def _check_that_bf16_holds_it(layer, inputs, output):
    def check(tensor):
        assert tensor.abs().max() <= 128

    check(output)
    output.register_hook(check)


@functools.cache
def exact_gradients(replicas, tied=False):
    """By name: summed over the micro-batches and averaged over the replicas, in one process."""
    model = new_model("cpu", FP64, tied)
    for block in model.blocks:
        for layer in block.children():
            layer.register_forward_hook(_check_that_bf16_holds_it)
    for replica in range(replicas):
        for ids, target in batches(replica):
            loss_of(model(ids), target).backward()
    gradients = {name: p.grad / replicas for name, p in model.named_parameters()}
    rounded = [name for name, grad in gradients.items() if grad.bfloat16().ne(grad).any()]
    assert len(rounded) > len(gradients) * 0.8
    return gradients


def whole(tensor):
    tensor = tensor.detach()
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).cpu()


def named(model):
    """Under the names that the model had before it was wrapped."""
    wrappers = "_checkpoint_wrapped_module", "_orig_mod", "module"
    for name, parameter in model.named_parameters():
        yield ".".join(part for part in name.split(".") if part not in wrappers), parameter


def assert_exact(model, replicas, times=1, tied=False):
    expected = exact_gradients(replicas, tied)
    for name, parameter in named(model):
        if parameter.requires_grad:
            assert parameter.grad.dtype is FP32, name
            error = (whole(parameter.grad).double() - expected[name] * times).abs().max()
            assert error == 0, f"{name} is off by {error}"


SETTINGS = {"lr": 1e-2, "weight_decay": 0.1}
MAX_NORM = 100.0
OPTIMIZERS = ("AdamW", "MasterWeights")


def new_optimizer(kind, parameters, **options):
    if kind == "AdamW":
        return fw.AdamW(parameters, **SETTINGS, max_norm=MAX_NORM, **options)
    return fw.MasterWeights(torch.optim.AdamW(parameters, **SETTINGS), max_norm=MAX_NORM, **options)


def assert_steps_follow_fp64(model, optimizer, accumulate, replicas, tied=False, steps=3):
    """The first step is on the exact gradients. After it the weights are not whole numbers."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    exact = [nn.Parameter(whole(parameter).double()) for parameter in parameters]
    exact_optimizer = torch.optim.AdamW(exact, **SETTINGS)
    for step in range(steps):
        accumulate()
        if step == 0:
            assert_exact(model, replicas, tied=tied)
        for copy, parameter in zip(exact, parameters, strict=True):
            copy.grad = whole(parameter.grad).double()
        norm = nn.utils.clip_grad_norm_(exact, MAX_NORM)
        assert norm > MAX_NORM
        exact_optimizer.step()
        optimizer.step()
        optimizer.zero_grad()
        torch.testing.assert_close(optimizer.grad_norm.double().cpu(), norm, rtol=1e-6, atol=0)
    for copy, parameter in zip(exact, parameters, strict=True):
        master = whole(optimizer.master(parameter))
        torch.testing.assert_close(master.double(), copy.detach(), rtol=1e-6, atol=1e-7)
        torch.testing.assert_close(whole(parameter).float(), master, rtol=2**-8, atol=1e-7)
