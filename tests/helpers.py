"""References in fp64, tolerances, and tensors in awkward layouts."""

import contextlib
import math

import pytest
import torch

import fused_wgrad as fw

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64

IS_HOPPER = (
    torch.cuda.is_available() and torch.version.cuda and torch.cuda.get_device_capability()[0] == 9
)

# (inputs, main_grad): rtol, and atol as a share of the expected values' root mean square. Products
# of 16-bit values are exact in fp32, so an fp32 result differs only by how it was summed.
TOLERANCES = {
    (BF16, FP32): (2e-5, 2e-5),
    (FP16, FP32): (2e-5, 2e-5),
    (FP32, FP32): (2e-5, 2e-5),
    (BF16, BF16): (2**-8, 2e-5),  # one rounding
    (FP16, FP16): (2**-11, 2e-5),
}
NORM_RTOL = 1e-6

# (device, backend) for each way that a weight gradient can run.
ENGINES = [
    pytest.param(("cpu", "auto"), id="cpu"),
    pytest.param(("cuda", "reference"), id="reference", marks=pytest.mark.gpu),
    pytest.param(("cuda", "auto"), id="auto", marks=pytest.mark.gpu),
    pytest.param(("cuda", "blaslt"), id="blaslt", marks=pytest.mark.gpu),
]
PORTABLE = pytest.param(("cuda", "portable"), id="portable", marks=pytest.mark.gpu)
SM90 = pytest.param(("cuda", "sm90"), id="sm90", marks=pytest.mark.hopper)


def on_both_gpu_backends(test):
    """For a test of experts that takes `experts_device`, and needs a GPU."""
    backends = pytest.mark.parametrize("experts_device", ["cuda", "portable"], indirect=True)
    return pytest.mark.gpu(backends(test))


def randn(*shape, dtype=FP32, device="cpu"):
    return torch.randn(shape, device=device).to(dtype)


def operands(tokens, out_features, in_features, device, dtype=BF16, grad_dtype=FP32):
    """A random input, grad_output and main_grad."""
    return (
        randn(tokens, in_features, dtype=dtype, device=device),
        randn(tokens, out_features, dtype=dtype, device=device),
        randn(out_features, in_features, dtype=grad_dtype, device=device),
    )


def product(input, grad_output):
    tokens = math.prod(input.shape[:-1])
    rows = [t.double().reshape(tokens, t.shape[-1]) for t in (input, grad_output)]
    return rows[1].T @ rows[0]


def exact_norm(tensors):
    return math.sqrt(sum(float(t.detach().double().square().sum()) for t in tensors))


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def assert_matches(actual, expected, input_dtype=BF16):
    rtol, share = TOLERANCES[input_dtype, actual.dtype]
    scale = float(expected.square().mean().sqrt()) if expected.numel() else 0.0
    torch.testing.assert_close(actual.double(), expected, rtol=rtol, atol=share * scale)


def assert_norm(actual, expected, rtol=NORM_RTOL):
    assert actual.dtype == FP32
    expected = torch.as_tensor(expected, dtype=FP64)
    torch.testing.assert_close(actual.double().cpu(), expected.cpu(), rtol=rtol, atol=0)


def run_and_check(
    input, grad_output, main_grad, backend, overwrite=False, run=fw.wgrad_accumulate, **options
):
    """Calls wgrad_accumulate with a bias_grad and an sq_norm, and checks all three results."""
    bias_grad = randn(main_grad.shape[0], dtype=main_grad.dtype, device=main_grad.device)
    sq_norm = torch.full((1,), torch.nan, device=main_grad.device)
    expected = product(input, grad_output)
    expected_bias = product(torch.ones_like(input[..., :1]), grad_output)[:, 0]
    if overwrite:
        main_grad.fill_(torch.nan)
        bias_grad.fill_(torch.nan)
    else:
        expected += main_grad
        expected_bias += bias_grad
    run(
        input,
        grad_output,
        main_grad,
        overwrite=overwrite,
        bias_grad=bias_grad,
        sq_norm=sq_norm,
        backend=backend,
        **options,
    )
    assert_matches(main_grad, expected, input.dtype)
    assert_matches(bias_grad, expected_bias, input.dtype)
    assert_norm(sq_norm[0], main_grad.double().square().sum())


LAYOUTS = ("contiguous", "transposed", "row_strided", "offset", "every_other")
GUARD = 12288.0  # exact in every dtype


def laid_out(values, layout, step=1):
    """A copy of a matrix inside a larger buffer of GUARD, which is its `_base`."""
    rows, columns = values.shape
    strides, offset = {
        "contiguous": ((columns, 1), 64),
        "transposed": ((1, rows), 64),
        "row_strided": ((columns + step, 1), 64),
        "offset": ((columns, 1), 64 + step),
        "every_other": ((2 * columns + step, 2), 64),
    }[layout]
    size = offset + rows * strides[0] + columns * strides[1] + 64
    view = values.new_full((size,), GUARD).as_strided(values.shape, strides, offset)
    return view.copy_(values)


def assert_guards_intact(view):
    buffer = view._base.clone()
    buffer.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(GUARD)
    assert (buffer == GUARD).all()


@contextlib.contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def forced_tiling():
    """No race decides the test: the Hopper kernel takes every sizeable call that wants a sum."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def kernels_launched(run):
    """The names of the GPU kernels that `run` launches."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    return [e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
