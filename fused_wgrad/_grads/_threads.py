"""What keeps backward passes on several threads from losing each other's gradients.

Autograd runs a GPU's nodes on one thread, so they cannot race. It runs a CPU's nodes, and with its
multithreading off a GPU's too, on whichever threads call backward.
"""

import threading
import weakref

from torch import Tensor

from .._torch_internals import has_device_threads

lock = threading.RLock()  # held over every write of ours to a gradient
_workers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def may_race_with_autograd(parameter: Tensor) -> bool:
    """Whether another thread may be adding to `.grad`, under a lock of autograd's that we lack.

    So only the main thread writes there, and only while no other runs our layers. Hold `lock`.
    """
    if parameter.is_cuda and has_device_threads():
        return False
    if (thread := threading.current_thread()) is not threading.main_thread():
        _workers.add(thread)
    return bool(_workers) and any(worker.is_alive() for worker in _workers)
