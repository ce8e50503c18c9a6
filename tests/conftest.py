import pytest
import torch

from fused_wgrad._build import _autograd, _extension
from fused_wgrad._kernels import _fp8

from helpers import IS_HOPPER


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("hopper") or item.get_closest_marker("huge"):
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif item.get_closest_marker("hopper") and not IS_HOPPER:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture(autouse=True, scope="session")
def autograd_extension():
    """Built before any rank waits for it. Without it, layers would quietly stop fusing."""
    assert _autograd.load() is not None


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(
    params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "portable"))]
)
def experts_device(request, monkeypatch):
    """`device`, and a GPU on the back end that all but Hopper get."""
    if request.param == "portable":
        monkeypatch.setenv("FUSED_WGRAD_BACKEND", "portable")
    return "cpu" if request.param == "cpu" else "cuda"


@pytest.fixture(autouse=True)
def seeded_and_exact(request):
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("highest")  # TF32 off
    if request.node.get_closest_marker("gpu"):
        _extension.load()
        if "fp8" in request.node.nodeid and _fp8.find_dtype(torch.device("cuda")) is None:
            pytest.skip("needs a GPU with FP8")
    if request.node.get_closest_marker("huge"):
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 30 * 2**30:
            pytest.skip("needs a GPU with 30 GB free")
        request.addfinalizer(torch.cuda.empty_cache)
