"""The experts' Triton kernels without a GPU: run in the interpreter, and compiled for each GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from packaging.version import Version

import fused_wgrad as fw
from fused_wgrad._kernels import _portable

from helpers import BF16, FP16, FP32

triton = pytest.importorskip("triton")

# Triton's target, and the shared memory that a block may have.
TARGETS = {
    "sm_80": (("cuda", 80, 32), 163 * 1024),
    "sm_100": (("cuda", 100, 32), 227 * 1024),
    "sm_120": (("cuda", 120, 32), 99 * 1024),
    "gfx942": (("hip", "gfx942", 64), 64 * 1024),
    "gfx1100": (("hip", "gfx1100", 32), 64 * 1024),
}


def test_the_experts_tests_pass_in_the_interpreter():
    """Triton chooses between compiling and interpreting when it is imported."""
    numpy = pytest.importorskip("numpy")
    if triton.__version__.startswith("3.6.") and Version(numpy.__version__) >= Version("2.4"):
        pytest.skip("Triton 3.6's interpreter needs a numpy before 2.4")
    tests = Path(__file__).parents[1]
    files = tests / "kernels/test_grouped.py", tests / "layers/test_grouped_linear.py"
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", *files]
    command += ["-k", "not (test_extreme_routing and many)"]  # it would take a minute
    settings = {"TRITON_INTERPRET": "1", "FUSED_WGRAD_BACKEND": "portable"}
    subprocess.run(command, env=os.environ | settings, check=True)


@pytest.fixture
def compiled(monkeypatch, target):
    """Makes each launch compile its kernel for `target`, and adds it to this list."""
    from triton.backends.compiler import GPUTarget

    (vendor, architecture, lanes), kernels = TARGETS[target][0], []

    class Driver:
        def get_current_device(self):
            return target

        def get_current_stream(self, device):
            return 0

        def get_current_target(self):
            return GPUTarget(vendor, architecture, lanes)

    def compile_only(kernel, *arguments, warmup, **options):
        kernels.append(run(kernel, *arguments, warmup=True, **options))

    run, generation = triton.JITFunction.run, architecture // 10 if vendor == "cuda" else None
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    monkeypatch.setattr(triton.runtime.driver, "_active", Driver())
    monkeypatch.setattr(_portable, "takes", lambda *_: True)
    monkeypatch.setattr(_portable, "cuda_generation", lambda _: generation)
    return kernels


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("target", TARGETS)
def test_compiles_and_fits(compiled, target, dtype):
    input, weight = torch.ones(4096, 2048, dtype=dtype), torch.ones(2, 2048, 2048, dtype=dtype)
    main_grad, offs = weight.float(), torch.tensor([7, 4096])
    if dtype is BF16:  # the plain calls. The other dtypes take every option
        fw.grouped_linear(input, weight, offs)
        fw.grouped_wgrad_accumulate(input, input, main_grad, offs, backend="portable")
    else:
        fw.grouped_linear(input, weight, offs, weight[:, 0], transposed=True)
        options = {"sq_norm": torch.ones(2), "backend": "portable"}
        fw.grouped_wgrad_accumulate(input, input, list(weight), offs, **options)
    assert [kernel.name for kernel in compiled] == ["grouped_multiply", "grouped_wgrad"]
    for kernel in compiled:
        assert kernel.metadata.shared <= TARGETS[target][1]
        code = kernel.asm["ptx" if target.startswith("sm") else "amdgcn"]
        assert "hidden_hostcall_buffer" not in code
        if dtype is not FP32:
            assert any(name in code for name in ("mma.sync", "tcgen05.mma", "v_mfma", "v_wmma"))
