"""The stand-ins for apex's calls, against computed values and against apex itself."""

import importlib
import math
import sys
from types import SimpleNamespace

import pytest
import torch

import fused_wgrad as fw

from helpers import (
    BF16,
    FP16,
    FP32,
    assert_matches,
    assert_norm,
    no_host_sync,
    operands,
    product,
    randn,
)

EXTENSIONS = ("amp_C", "fused_weight_gradient_mlp_cuda")

# The sizes, repeats and chunk sizes of apex's own norm tests.
SIZE_PAIRS = [(7777 * 77, 555 * 555), (777, 555)]
SIZE_PAIRS += [pair for n in (65537, 65536, 33333) for pair in ((555, n), (n, 555))]
REPEATS = (1, 55)
CHUNK_SIZES = (65536, 333, 33333)

NORM_CALLS = ("l2norm", "l2norm_mp", "unscale_l2norm", "l2norm_scale")
WGRAD_CALLS = [
    ("fp32", FP32, FP32),
    ("fp32", FP16, FP32),
    ("fp32", BF16, FP32),
    ("fp16", FP16, FP16),
    ("fp16", BF16, BF16),
]


@pytest.fixture(scope="module")
def ours():
    """The modules that install() provides. sys.modules is put back as it was."""
    names = (*EXTENSIONS, "apex.multi_tensor_apply")
    with pytest.MonkeyPatch.context() as patch:
        for name in names:
            patch.setitem(sys.modules, name, None)  # hides a real one
        del sys.modules["apex.multi_tensor_apply"]
        fw.compat.install()
        amp_c, wgrad, applier = map(importlib.import_module, names)
    return SimpleNamespace(amp_C=amp_c, wgrad=wgrad, MultiTensorApply=applier.MultiTensorApply)


@pytest.fixture(scope="module")
def apex():
    reason = "needs apex's compiled extensions, to compare with"
    amp_c, wgrad = (pytest.importorskip(name, reason=reason) for name in EXTENSIONS)
    assert amp_c.__file__.endswith(".so") and wgrad.__file__.endswith(".so")
    return SimpleNamespace(amp_C=amp_c, wgrad=wgrad)


def dtypes_in_apex(name):
    return (FP32, FP16) if name == "l2norm_scale" else (FP32, FP16, BF16)


def new_flag(device):
    return torch.zeros(1, dtype=torch.int32, device=device)


def call(modules, name, chunk_size, tensors, per_tensor=True, written=FP32):
    """Runs one amp_C call, with a scale of 0.5. Returns its result, destinations and flag."""
    flag = new_flag(tensors[0].device)
    lists, arguments, destinations = [tensors], [], []
    if name == "unscale_l2norm":
        arguments = [torch.full((1,), 0.5, device=flag.device)]
    elif name.endswith("scale"):
        destinations = [torch.empty_like(tensor, dtype=written) for tensor in tensors]
        lists, arguments = [tensors, destinations], [0.5]
    if name != "scale":
        arguments.append(per_tensor)
    result = getattr(modules.amp_C, f"multi_tensor_{name}")(chunk_size, flag, lists, *arguments)
    return result, destinations, flag


def all_equal(tensors, value):
    return bool((torch.cat(tensors) == value).all())


@pytest.mark.parametrize("dtypes", [(FP32, FP32), (FP16, FP16), (FP32, FP16)], ids=str)
@pytest.mark.parametrize("name", [*NORM_CALLS, "scale"])
def test_amp_c_gives_the_computed_values_on_apexs_sizes(ours, device, name, dtypes):
    for index, sizes in enumerate(SIZE_PAIRS):
        pair = [
            torch.full((n,), 4.0, dtype=d, device=device)
            for n, d in zip(sizes, dtypes, strict=True)
        ]
        for repeat in REPEATS:
            per_tensor = (index + (repeat > 1)) % 2 == 0
            chunk_size = CHUNK_SIZES[index % 3]
            result, written, flag = call(ours, name, chunk_size, pair * repeat, per_tensor, FP16)
            assert flag == 0 and all_equal(pair, 4)
            assert not written or (all_equal(written[:2], 2) and all_equal(written[-2:], 2))
            if name == "scale":
                assert result is None
                continue
            value = 2 if name == "unscale_l2norm" else 4
            each = [value * math.sqrt(n) for n in sizes] * repeat
            assert_norm(result[0], [value * math.sqrt(sum(sizes) * repeat)])
            assert_norm(result[1], each if per_tensor else [])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for name in (*NORM_CALLS, "scale") for dtype in dtypes_in_apex(name)],
    ids=str,
)
def test_amp_c_agrees_with_apex(ours, apex, name, dtype):
    written_dtypes = (FP32, FP16, dtypes_in_apex(name)[-1])
    for sizes in SIZE_PAIRS:
        for repeat in REPEATS:
            tensors = [randn(n, dtype=dtype, device="cuda") for n in sizes] * repeat
            for index, chunk_size in enumerate(CHUNK_SIZES):
                options = (chunk_size, tensors, index != 2, written_dtypes[index])
                result, written, flag = call(ours, name, *options)
                expected, expected_written, expected_flag = call(apex, name, *options)
                assert torch.equal(flag, expected_flag)
                if written:
                    assert torch.equal(torch.cat(written), torch.cat(expected_written))
                if name == "scale":
                    assert result is expected is None
                else:  # apex adds its chunks in long fp32 chains
                    torch.testing.assert_close(result, expected, rtol=2e-5, atol=0)


@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize("name", [*NORM_CALLS, "scale"])
def test_a_non_finite_value_sets_the_flag(ours, device, name, bad):
    tensors = [randn(n, dtype=FP16, device=device) for n in (555, 65537)]
    tensors[-1][-1] = bad
    assert call(ours, name, 65536, tensors)[2] == 1


@pytest.mark.gpu
@pytest.mark.parametrize("bad", [math.inf, math.nan, 1e30])
@pytest.mark.parametrize("name", [*NORM_CALLS, "scale"])
def test_the_flag_agrees_with_apex(ours, apex, name, bad):
    tensors = [randn(n, device="cuda") for n in (555, 65537)]
    tensors[-1][-1] = bad
    assert torch.equal(call(ours, name, 65536, tensors)[2], call(apex, name, 65536, tensors)[2])


def test_a_set_flag_stays_set_and_skips_only_the_mp_norm(ours, device):
    flag, tensors = new_flag(device).fill_(1), [torch.ones(9, device=device)]
    total, each = ours.amp_C.multi_tensor_l2norm(65536, flag, [tensors], True)
    assert (total.tolist(), each.tolist()) == ([3], [3])
    total, each = ours.amp_C.multi_tensor_l2norm_mp(65536, flag, [tensors], True)
    assert (total.tolist(), each.tolist()) == ([0], [0])
    assert flag == 1


def test_l2norm_scale_in_place_gives_the_norm_from_before(ours, device):
    tensors = [torch.ones(9, device=device)]
    total, _ = ours.MultiTensorApply(333)(
        ours.amp_C.multi_tensor_l2norm_scale,
        new_flag(device),
        [tensors, tensors],
        torch.tensor([2.0], device=device),
        None,
    )
    assert total == 3 and all_equal(tensors, 2)


def test_an_empty_list_has_norm_zero_on_the_flags_device(ours, device):
    total, each = ours.amp_C.multi_tensor_l2norm(65536, new_flag(device), [[]], True)
    assert total.tolist() == [0] and each.shape == (0,) and total.device.type == device


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*NORM_CALLS, "scale"])
def test_amp_c_never_waits_for_the_gpu(ours, name):
    tensors = [randn(n, device="cuda") for n in (555, 65537)]
    with no_host_sync():
        _, _, flag = call(ours, name, 65536, tensors)
    assert flag == 0


@pytest.mark.parametrize("leading", [(48,), (12, 4), (2, 6, 4), (0,)], ids=str)
@pytest.mark.parametrize(("name", "dtype", "grad_dtype"), WGRAD_CALLS, ids=str)
def test_wgrad_adds_the_product(ours, device, name, dtype, grad_dtype, leading):
    input, d_output, d_weight = operands(math.prod(leading), 40, 72, device, dtype, grad_dtype)
    expected = product(input, d_output) + d_weight
    accumulate = getattr(ours.wgrad, f"wgrad_gemm_accum_{name}")
    assert accumulate(input.view(*leading, 72), d_output.view(*leading, 40), d_weight) is None
    assert_matches(d_weight, expected, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "dtype", "grad_dtype"), WGRAD_CALLS, ids=str)
def test_wgrad_agrees_with_apex(ours, apex, name, dtype, grad_dtype):
    input, d_output, d_weight = operands(512, 384, 256, "cuda", dtype, grad_dtype)
    results = d_weight.clone(), d_weight.clone()
    for modules, result in zip((ours, apex), results, strict=True):
        accumulate = getattr(modules.wgrad, f"wgrad_gemm_accum_{name}")
        assert accumulate(input.view(128, 4, -1), d_output.view(128, 4, -1), result) is None
    # A rounding or two of the largest sum. apex lets cuBLAS round fp32 inputs to 10 bits.
    share = 2e-3 if dtype is FP32 else max(2 * torch.finfo(grad_dtype).eps, 1e-5)
    atol = share * float(results[1].abs().max())
    torch.testing.assert_close(*results, rtol=0, atol=atol)


def test_bad_input_raises_before_anything_is_written(ours):
    x, flag = torch.full((4, 4), math.inf), new_flag("cpu")
    d_weight = torch.ones(4, 4)
    with pytest.raises(TypeError, match=r"d_weight has dtype torch\.float32"):
        ours.wgrad.wgrad_gemm_accum_fp16(x.half(), x.half(), d_weight)
    with pytest.raises(TypeError, match=r"d_weight has dtype torch\.float16"):
        ours.wgrad.wgrad_gemm_accum_fp32(x.half(), x.half(), d_weight.half())
    with pytest.raises(TypeError, match="tensor_lists holds a tensor"):
        ours.amp_C.multi_tensor_l2norm(65536, flag, [x], False)
    with pytest.raises(ValueError, match="holds 1 list"):
        ours.amp_C.multi_tensor_scale(65536, flag, [[d_weight]], 2.0)
    with pytest.raises(ValueError, match=r"scale has shape \(4,\)"):
        ours.amp_C.multi_tensor_scale(65536, flag, [[x], [d_weight]], x[0])
    with pytest.raises(ValueError, match="has 4 elements"):
        ours.amp_C.multi_tensor_l2norm_scale(65536, flag, [[x], [d_weight[0]]], 2.0, False)
    assert flag == 0 and (d_weight == 1).all()
