"""Tensor-parallel layers. Ranks start once for each world, and run all of its cases in turn."""

import contextlib
import faulthandler
import functools
import os
import tempfile
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from parallel_cases import checkpoints, layers, ordering, replicas, single_gemm
from parallel_cases.setting import Setting
from parallel_cases.simulation import simulate_symmetric_memory

from fused_wgrad._build import _extension
from fused_wgrad.tensor_parallel import _symmetric

from helpers import IS_HOPPER
from ranks import run_on_ranks

RESULTS = [
    ordering.every_algorithm_matches,
    layers.every_schedule_matches_in_outputs_gradients_and_norm,
    layers.real_valued_inputs_match,
    layers.no_bias_no_tokens_and_no_input_gradient,
    layers.inference_then_checkpointed_training,
    layers.clipping_uses_the_whole_models_norm,
]
AUTOGRAD = [
    layers.frozen_parameters_leave_the_others_right,
    layers.autograd_grad_and_double_backward_match,
]
MODULES = [
    layers.shards_are_known_after_their_parameters_are_replaced,
    layers.torchs_clipping_uses_the_whole_models_norm,
    layers.torchs_optimizers_step_split_and_plain_parameters_together,
    layers.a_weight_that_changes_before_backward_raises,
    layers.a_main_grad_set_by_hand_gets_the_gradient,
    layers.fp32_gradients_survive_a_move,
    layers.overlap_takes_any_truth_value,
    layers.new_layers_have_distinct_shards_and_one_bias,
]
CHECKPOINTS = [
    checkpoints.a_checkpoint_holds_the_whole_model_by_every_route,
    checkpoints.whole_tensors_load_and_are_gathered,
    checkpoints.saved_dtensors_and_plain_shards_load,
    checkpoints.optimizers_resume_from_plain_shards,
    checkpoints.a_checkpoint_with_keys_for_each_rank_takes_local_shards,
    checkpoints.pruned_and_parametrized_shards_are_saved_whole,
]
RESHARDING = [
    checkpoints.training_resumes_on_another_number_of_ranks,
    checkpoints.eight_bit_state_steps_and_reshards,
    checkpoints.shards_that_fsdp_shards_again_are_saved_whole,
]
GUARDS = [
    layers.wrong_arguments_raise_before_any_transfer,
    layers.symmetric_memory_says_when_it_is_unavailable,
    layers.sm_margin_reaches_the_gemm_beside_a_transfer,
]
SIMULATED_STREAMS = [
    ordering.transfers_come_before_their_gemms_and_never_race,
    ordering.the_layers_hide_every_transfer_and_never_race,
    ordering.removing_a_wait_makes_a_race,
]
REAL_STREAMS = [
    layers.large_layers_use_the_gemms_own_sums,
    layers.a_step_on_another_stream_never_waits_for_the_host,
    ordering.results_hold_when_either_stream_is_delayed,
    ordering.removing_a_wait_gives_wrong_results,
    ordering.a_trace_shows_each_transfer_on_its_own_stream_before_its_gemm,
    layers.a_captured_step_replays_on_new_inputs,
]
KERNEL_CHOICES = [
    replicas.a_row_layers_bias_is_the_same_on_different_back_ends,
    replicas.only_shards_are_tuned,
]
SINGLE_GEMM = [
    single_gemm.a_single_gemm_matches_in_outputs_gradients_and_norm,
    single_gemm.a_single_gemm_never_races_with_its_transfers,
]
ON_HOPPER = [
    SINGLE_GEMM[0],
    single_gemm.a_single_gemm_waits_for_late_chunks_that_are_nan_until_they_land,
    single_gemm.a_captured_single_gemm_replays_on_new_inputs,
]
SUBGROUPS = [layers.subgroups_work_beside_data_and_pipeline_parallelism]
UNDER_DDP = [layers.ddp_averages_shards_and_plain_parameters]
SHARED_FILES = [
    *RESULTS[:2],
    layers.inference_then_checkpointed_training,
    *SIMULATED_STREAMS,
    *SINGLE_GEMM,
    ordering.a_slow_peer_is_safe_only_with_both_barriers,
]
ON_GLOO = RESULTS + AUTOGRAD + MODULES + GUARDS + SIMULATED_STREAMS + SINGLE_GEMM

GROUP, SYMMETRIC = "process_group", "symmetric_memory"
# For each (device, backend, ranks), the cases of each transport.
WORLDS = {
    ("cpu", "gloo", 1): {GROUP: RESULTS + AUTOGRAD + MODULES + CHECKPOINTS[:4]},
    ("cpu", "gloo", 2): {
        GROUP: [
            *ON_GLOO,
            *CHECKPOINTS,
            replicas.a_row_layers_bias_does_not_depend_on_the_gemm,
            layers.func_grad_and_compile_match,
            layers.the_example_learns,
            layers.the_gemms_own_sums_give_the_whole_norm,
            single_gemm.a_peer_that_never_arrives_ends_in_the_groups_timeout,
        ],
        SYMMETRIC: SHARED_FILES,
    },
    ("cpu", "gloo", 3): {GROUP: SINGLE_GEMM, SYMMETRIC: SINGLE_GEMM},
    ("cpu", "gloo", 4): {
        GROUP: ON_GLOO + SUBGROUPS + UNDER_DDP + RESHARDING,
        SYMMETRIC: SHARED_FILES + SUBGROUPS,
    },
    ("cuda", "nccl", 2): {
        GROUP: RESULTS
        + AUTOGRAD
        + MODULES[:4]
        + CHECKPOINTS[:1]
        + REAL_STREAMS
        + KERNEL_CHOICES
        + ON_HOPPER,
        SYMMETRIC: RESULTS[:1],
    },
    ("cuda", "gloo", 2): {
        SYMMETRIC: RESULTS + REAL_STREAMS + ON_HOPPER,
        GROUP: [
            RESULTS[0],
            single_gemm.a_gpu_that_cannot_run_a_single_gemm_names_the_other_choices,
        ],
    },
}


def cases_of(world):
    return {
        f"{transport}-{case.__name__}": (transport, case)
        for transport, cases in WORLDS[world].items()
        for case in cases
    }


def needs_another_gpu(world, case):
    return world[0] == "cuda" and case in ON_HOPPER and not IS_HOPPER


def run_cases(rank, world, folder):
    """Leaves a file for each case that ends: empty, or the traceback of its failure."""
    device = world[0]
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    _symmetric.TIMEOUT_MS = 8_000
    for name, (transport, case) in cases_of(world).items():
        if needs_another_gpu(world, case):
            continue
        faulthandler.dump_traceback_later(20 if device == "cuda" else 80, exit=True)
        torch.manual_seed(0)
        report = ""
        with contextlib.ExitStack() as stack:
            if (device, transport) == ("cpu", SYMMETRIC):
                stack.enter_context(simulate_symmetric_memory(folder))
            try:
                case(Setting(dist.group.WORLD, device, transport, Path(folder, name)))
            except (Exception, pytest.fail.Exception):
                report = f"rank {rank}: {traceback.format_exc()}"
        Path(folder, f"{name}.{rank}").write_text(report)


@functools.cache
def outcomes(world):
    device, backend, size = world
    if device == "cuda":
        _extension.load()  # a first build would outlast a case's time limit
    with tempfile.TemporaryDirectory() as folder:
        ending = ""
        try:
            run_on_ranks(size, run_cases, world, folder, backend=backend)
        except Exception as error:
            ending = str(error)
        reports = {"exit": ending}
        for name in cases_of(world):
            files = [Path(folder, f"{name}.{rank}") for rank in range(size)]
            reports[name] = "".join(
                file.read_text() if file.exists() else f"did not end: {ending}\n" for file in files
            )
    return reports


@pytest.mark.parametrize(
    ("world", "name"),
    [
        pytest.param(
            world,
            name,
            id="-".join(map(str, (*world, name))),
            marks=[pytest.mark.gpu] if world[0] == "cuda" else [],
        )
        for world in WORLDS
        for name in (*cases_of(world), "exit")
    ],
)
def test_on_ranks(world, name):
    if name != "exit" and needs_another_gpu(world, cases_of(world)[name][1]):
        pytest.skip("needs a Hopper GPU")
    if report := outcomes(world)[name]:
        pytest.fail(report, pytrace=False)
