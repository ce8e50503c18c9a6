"""The recipes for torchrun."""

import os

import pytest
import torch

from ranks import run_on_ranks
from recipes import ON_GPU, check, skip_without_frameworks

pytestmark = [pytest.mark.gpu] if ON_GPU else []


def check_each(rank, titles):
    os.environ["WORLD_SIZE"] = str(torch.distributed.get_world_size())
    for title in titles:
        check(title)


@pytest.mark.parametrize("titles", [["FSDP2", "DDP"], ["Megatron"]], ids=" and ".join)
def test_on_ranks(titles):
    skip_without_frameworks(titles[0])
    size, backend = (1, "nccl") if ON_GPU else (2, "gloo")
    run_on_ranks(size, check_each, titles, backend=backend)
