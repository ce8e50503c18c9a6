"""What the tests of several stacks share."""

import contextlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import fused_wgrad as fw

import whole_numbers as exact
from helpers import BF16, FP32

ROOT = Path(__file__).resolve().parents[2]


def wide_model(ranks, dtype=BF16, tied=False, **options):
    return fw.convert(exact.new_model(ranks.device, dtype, tied), grad_dtype=FP32, **options)


def shard(model, mesh, **options):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def accumulate(model, ranks, syncs_each=False, replica=None, autocast=False):
    """One step's backward passes, over this rank's data or that of `replica`."""
    batches = exact.batches(ranks.rank if replica is None else replica, ranks.device)
    for index, (ids, target) in enumerate(batches):
        syncs = syncs_each or index == len(batches) - 1
        if hasattr(model, "set_requires_gradient_sync"):
            model.set_requires_gradient_sync(syncs)
        with (
            contextlib.nullcontext()
            if syncs
            else getattr(model, "no_sync", contextlib.nullcontext)()
        ):
            with torch.autocast(ranks.device, BF16, enabled=autocast):
                output = model(ids)
            exact.loss_of(output, target).backward()


def assert_holds_the_gradients(flat, parameters):
    """The buffer of `attach_main_grads`, whose other elements must be zero."""
    used = [parameter for parameter in parameters if parameter.grad is not None]
    assert all(parameter.main_grad.equal(parameter.grad) for parameter in used)
    assert flat.count_nonzero() == sum(parameter.grad.count_nonzero() for parameter in used)


def torchrun(size, script, *arguments, needs):
    for name in needs:
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"needs {name}")
    launcher = sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}"
    local = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    settings = {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests"), *inherited]),
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    result = subprocess.run(
        [*launcher, *local, script, *map(str, arguments)],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=600,
    )
    if result.returncode:
        pytest.fail(result.stdout + result.stderr, pytrace=False)
    return result.stdout


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(4))

    def forward(self, x, index):
        return self.layers[index](x).sum()
