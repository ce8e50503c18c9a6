"""A test that takes `ranks` runs on every rank of a pool, and is given that rank's `Rank`."""

import inspect

import pytest

from rank_pool import Pool

_POOLS = [
    pytest.param((2, "cpu"), id="2-gloo"),
    pytest.param((4, "cpu"), id="4-gloo"),
    pytest.param((2, "cuda"), id="2-nccl", marks=pytest.mark.gpu),
]


@pytest.fixture(scope="session")
def pools():
    """Each starts at its first test, and serves all the rest."""
    started = {}
    yield lambda kind: started.get(kind) or started.setdefault(kind, Pool(*kind))
    for pool in started.values():
        pool.close()


@pytest.fixture
def ranks(request, pools):
    return pools(request.param)


def pytest_generate_tests(metafunc):
    if "ranks" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("only_on")
        chosen = [pool for pool in _POOLS if only is None or pool.id in only.args]
        metafunc.parametrize("ranks", chosen, indirect=True)


def pytest_pyfunc_call(pyfuncitem):
    names = inspect.signature(pyfuncitem.function).parameters
    if "ranks" not in names:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    arguments.pop("ranks").run(pyfuncitem.function, arguments)
    return True
