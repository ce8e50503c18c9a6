"""Ranks that outlive a test, since starting them takes longer than most tests do."""

import contextlib
import gc
import tempfile
import traceback
from multiprocessing.connection import wait
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.device_mesh import init_device_mesh

from fused_wgrad._build import _extension

from ranks import _rank_main

ON_TWO = pytest.mark.only_on("2-gloo", "2-nccl")  # for what more ranks would not change

_TIMEOUT = 300
_meshes = {}


class Rank(NamedTuple):
    rank: int
    size: int
    device: str

    def mesh(self, **sizes):
        """Its dimensions' names and sizes, of which one may be -1."""
        shape = torch.empty(self.size).view(*sizes.values()).shape
        key = tuple(sizes), shape
        if key not in _meshes:
            _meshes[key] = init_device_mesh(self.device, shape, mesh_dim_names=tuple(sizes))
        return _meshes[key]


class Pool:
    def __init__(self, size, device):
        self._size, self._device = size, device
        self._pipes, self._processes = [], []
        self._stack = contextlib.ExitStack()

    def run(self, test, arguments):
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((test, arguments))
        try:
            self._collect()
        except BaseException:
            self.close()  # the others may be waiting in a collective
            raise

    def _collect(self):
        busy = list(self._pipes)
        while busy:
            ready = wait(busy, _TIMEOUT)
            assert ready, f"the ranks gave no answer in {_TIMEOUT} s"
            for pipe in ready:
                busy.remove(pipe)
                if (failure := pipe.recv()) is not None:
                    pytest.fail(f"on rank {self._pipes.index(pipe)}:\n{failure}", pytrace=False)

    def _start(self):
        if self._device == "cuda":
            _extension.load()  # so that the ranks do not wait for each other's build
        store = f"file://{self._stack.enter_context(tempfile.TemporaryDirectory())}/store"
        # Distributed checkpoints send objects, and the tests compare on the CPU.
        backend = "cpu:gloo,cuda:nccl" if self._device == "cuda" else "gloo"
        context = mp.get_context("forkserver")
        for rank in range(self._size):
            ours, theirs = context.Pipe()
            arguments = rank, self._size, store, backend, _serve, (theirs, self._device)
            self._processes.append(context.Process(target=_rank_main, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._pipes, self._processes = [], []
        self._stack.close()


def _serve(rank, pipe, device):
    if device == "cuda":
        torch.cuda.set_device(0)  # or a mesh would choose one for each rank
        torch.cuda.init()
        _extension.load()
    while True:
        test, arguments = pipe.recv()
        torch.manual_seed(0)
        try:
            test(ranks=Rank(rank, dist.get_world_size(), device), **arguments)
        except BaseException:
            pipe.send(traceback.format_exc())
        else:
            gc.collect()  # an old DDP wrapper's hooks must not outlive its test
            gc.freeze()  # which keeps the next collection short
            pipe.send(None)
