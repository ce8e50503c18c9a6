"""Runs jobs in a process each: all prepare side by side, and then take the GPU in turns."""

import fcntl
import multiprocessing
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

SECONDS_TO_PREPARE = 600  # may include building the extension
SECONDS_FOR_A_TURN = 180

Key = TypeVar("Key")
Lock = Callable[[], AbstractContextManager[None]]
# Prepares, and returns what to run in its turn. It is given a lock that all jobs share.
Job = Callable[[Lock], Callable[[], Any]]


class Failure(NamedTuple):
    reason: str


@contextmanager
def _locked(path: str) -> Iterator[None]:
    """Unlike multiprocessing's locks, a file's is released when its holder dies."""
    with open(path) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)


def _work(job: Job, lock: Lock, parent: Connection) -> None:
    # Under "spawn", libraries' locks are named semaphores, which a killed process leaves behind.
    multiprocessing.set_start_method("fork", force=True)
    try:
        turn = job(lock)
        parent.send(None)
        parent.recv()
        parent.send(turn())
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        parent.send(Failure(f"{type(error).__name__}: {first_line[:200]}"))


class _Worker:
    def __init__(self, job: Job, lock: Lock) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_work, args=(job, lock, theirs))
        self._process.start()
        theirs.close()

    def answer(self, seconds: float, to_turn: bool = False) -> Any:
        try:
            if to_turn:
                self._pipe.send(None)
            if self._pipe.poll(max(seconds, 0)):
                return self._pipe.recv()
        except (EOFError, ConnectionError):
            self.end()
            return Failure(f"its process ended with code {self._process.exitcode}")
        return Failure("it ran out of time")

    def end(self) -> None:
        """Frees its GPU memory, seconds sooner than Python's own exit would."""
        self._process.kill()
        self._process.join()


def run_in_turns(jobs: Mapping[Key, Job]) -> Iterator[tuple[Key, Any]]:
    """Each job's result, or its `Failure`. No turn begins while any job still prepares."""
    workers: dict[Key, _Worker] = {}
    with tempfile.NamedTemporaryFile() as file:
        try:
            for key, job in jobs.items():
                workers[key] = _Worker(job, partial(_locked, file.name))
            deadline, ready = time.monotonic() + SECONDS_TO_PREPARE, []
            for key, worker in workers.items():
                if (failure := worker.answer(deadline - time.monotonic())) is None:
                    ready.append(key)
                else:
                    worker.end()
                    yield key, failure
            for key in ready:
                result = workers[key].answer(SECONDS_FOR_A_TURN, to_turn=True)
                workers[key].end()
                yield key, result
        finally:
            for worker in workers.values():
                worker.end()
