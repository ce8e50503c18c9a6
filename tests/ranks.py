"""Runs a function on several ranks of this machine."""

import datetime
import os
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

# Ranks fork from a server that has torch imported and has never touched the GPU.
mp.set_forkserver_preload(["torch", "torch._dynamo", "pytest"])


def run_on_ranks(world_size, body, *arguments, backend="gloo"):
    """Calls body(rank, *arguments) in each rank, and raises what any of them raises."""
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(
            _rank_main,
            (world_size, f"file://{folder}/store", backend, body, arguments),
            world_size,
            start_method="forkserver",
        )


def _rank_main(rank, world_size, store, backend, body, arguments):
    # NCCL puts two ranks on one card only if it takes them for two hosts.
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
        NCCL_IB_DISABLE="1",
        NCCL_HOSTID=f"rank-{rank}",
    )
    torch.set_num_threads(1)
    torch.manual_seed(0)
    timeout = datetime.timedelta(seconds=90)
    dist.init_process_group(backend, store, timeout, world_size, rank)
    body(rank, *arguments)
    dist.barrier()
    dist.destroy_process_group()
