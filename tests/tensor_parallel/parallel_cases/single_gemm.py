"""overlap="single_gemm" against the unsharded model."""

import datetime
import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fused_wgrad as fw
from fused_wgrad.tensor_parallel import _streams

from . import layers
from .ordering import DELAY_CYCLES, delayed
from .setting import Twins
from .simulation import Timeline
from helpers import BF16, FP16, FP32, assert_norm

OPTIONS = {"sequence_parallel": True, "overlap": "single_gemm", "inner": 96, "outputs": 8}


def twins_of(setting, dtype=BF16, **options):
    twins = Twins(setting, dtype, **OPTIONS, **options)
    if dtype is not FP32:
        fw.attach_main_grads(twins.model.parameters())
    return twins


def a_single_gemm_matches_in_outputs_gradients_and_norm(setting):
    results = []
    for dtype, bias in itertools.product((BF16, FP16, FP32), (True, False)):
        twins = twins_of(setting, dtype, bias=bias)
        forward = torch.autocast(setting.device, BF16, dtype is FP32)(twins.model.forward)
        twins.microbatch(forward=forward)
        twins.microbatch((0, 3), forward=forward)
        twins.microbatch((12,), input_grad=False, forward=forward)
        with fw.track_norm(twins.model.parameters()) as norm:
            twins.microbatch((600, 2), forward=forward)
        results.append((twins, norm))
    for twins, norm in results:
        twins.check()
        assert_norm(norm.total, twins.total_norm())


def a_single_gemm_never_races_with_its_transfers(setting):
    twins = twins_of(setting)
    mine, _ = twins.inputs()
    with Timeline().recording() as timeline:
        twins.model(mine).sum().backward()
    assert timeline.races == []


def a_single_gemm_waits_for_late_chunks_that_are_nan_until_they_land(setting):
    def new_nan(tensor, *shape, **options):
        return torch.full_like(new_empty(tensor, *shape, **options), torch.nan)

    new_empty, twins = torch.Tensor.new_empty, twins_of(setting)
    twins.microbatch((600, 2))
    delays = (DELAY_CYCLES // 100, DELAY_CYCLES)
    for stream, cycles, late in itertools.product(
        ("compute", "communication"), delays, range(setting.size)
    ):
        late_cycles = cycles if late == setting.group.rank() else 0
        with delayed(stream, late_cycles), mock.patch.object(torch.Tensor, "new_empty", new_nan):
            twins.microbatch((600, 2))
    twins.check()


def a_captured_single_gemm_replays_on_new_inputs(setting):
    layers.a_captured_step_replays_on_new_inputs(setting, **OPTIONS)


def a_gpu_that_cannot_run_a_single_gemm_names_the_other_choices(setting):
    twins = Twins(setting, FP32, **OPTIONS)
    tokens, _ = twins.inputs()
    features = tokens.new_ones(12, twins.model[2].weight.to_local().shape[1])
    with mock.patch.object(_streams, "_fork", side_effect=AssertionError("a transfer started")):
        for layer, input in zip(twins.model[::2], (tokens, features), strict=True):
            with pytest.raises(RuntimeError, match="overlap=True and overlap=False run"):
                layer(input)


def a_peer_that_never_arrives_ends_in_the_groups_timeout(setting):
    group = dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=5))
    twins = twins_of(replace(setting, group=group))
    tokens, _ = twins.inputs()
    try:
        if group.rank() == 0:
            with pytest.raises(RuntimeError, match="Timed out"):
                twins.model(tokens)
    finally:
        dist.barrier(setting.group)
