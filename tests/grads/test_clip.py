"""clip_grad_norm_ against torch's, in fp64."""

import math

import pytest
import torch
from torch import nn

import fused_wgrad as fw

from helpers import (
    BF16,
    FP16,
    FP32,
    FP64,
    LAYOUTS,
    assert_guards_intact,
    assert_norm,
    laid_out,
    randn,
)


def parameters_with(gradients):
    parameters = [nn.Parameter(torch.zeros_like(gradient)) for gradient in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    return parameters


def check_against_torch(gradients, max_norm, norm_type=2.0):
    wide = parameters_with([gradient.to("cpu", FP64, copy=True) for gradient in gradients])
    expected = nn.utils.clip_grad_norm_(wide, max_norm, norm_type)
    assert_norm(fw.clip_grad_norm_(parameters_with(gradients), max_norm, norm_type), expected, 5e-6)
    for gradient, parameter in zip(gradients, wide, strict=True):
        limits = torch.finfo(gradient.dtype)
        torch.testing.assert_close(
            gradient.double().cpu(), parameter.grad, rtol=max(limits.eps, 1e-5), atol=limits.tiny
        )


@pytest.mark.parametrize("norm_type", [2.0, math.inf, 1.0, 3.5, 0.0, -math.inf])
@pytest.mark.parametrize("max_norm", [0.5, 1e9])
def test_matches_torch(device, norm_type, max_norm):
    kinds = [(5, FP32), (9001, BF16), (300, FP16), (20_000, FP32), (7, FP64)]
    check_against_torch(
        [randn(n, dtype=dtype, device=device) for n, dtype in kinds], max_norm, norm_type
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=str)
def test_any_layout_and_nothing_around_it(device, dtype):
    values = randn(129, 131, dtype=dtype, device=device)
    gradients = [laid_out(values, layout, step) for layout in LAYOUTS for step in (1, 5)]
    check_against_torch(gradients, 100.0)
    for gradient in gradients:
        assert_guards_intact(gradient)


def test_thousands_of_gradients(device):
    check_against_torch(list(randn(2500, 9, device=device)), 1.0)


@pytest.mark.gpu
def test_gradients_on_several_devices():
    check_against_torch([randn(50, device=device) for device in ("cuda", "cpu", "cuda")], 1.0)
    check_against_torch([randn(50, device=device) for device in ("cpu", "cuda")], 1.0)


def test_main_grad_and_grad_are_summed_and_a_tied_parameter_counts_once(device):
    both, without = nn.Parameter(torch.zeros(4, device=device)), nn.Parameter(torch.zeros(1))
    both.main_grad, both.grad = torch.ones_like(both), torch.full_like(both, 2)
    assert fw.clip_grad_norm_(iter([both, without, both]), 3.0) == 6
    assert both.grad is None
    torch.testing.assert_close(both.main_grad, torch.full_like(both, 1.5))


def test_a_grad_that_is_the_main_grad_counts_once(device):
    parameter = nn.Parameter(torch.zeros(4, device=device))
    parameter.main_grad = parameter.grad = torch.ones_like(parameter)
    assert fw.clip_grad_norm_(parameter, 10.0) == 2


def test_inv_scale_clips_the_unscaled_norm_and_keeps_the_scale(device):
    (parameter,) = parameters_with([torch.full((4,), 1024.0, device=device)])
    assert fw.clip_grad_norm_(parameter, 1.0, inv_scale=1 / 1024) == 2
    torch.testing.assert_close(parameter.grad, torch.full_like(parameter, 512))


@pytest.mark.parametrize("norm_type", [2.0, math.inf])
def test_a_nan_norm_raises_if_asked_and_else_spreads_as_in_torch(device, norm_type):
    gradients = [torch.ones(10_000, device=device), torch.ones(3, device=device)]
    gradients[0][77] = math.nan
    parameters = parameters_with(gradients)
    with pytest.raises(RuntimeError, match="non-finite"):
        fw.clip_grad_norm_(parameters, 1.0, norm_type, error_if_nonfinite=True)
    assert (gradients[1] == 1).all()
    assert fw.clip_grad_norm_(parameters, 1.0, norm_type).isnan()
    assert gradients[1].isnan().all()


def test_an_infinite_max_norm_only_measures(device):
    gradient = torch.full((4,), 2.0**100, device=device)
    assert fw.clip_grad_norm_(parameters_with([gradient]), math.inf) == math.inf
    assert (gradient == 2.0**100).all()


def test_no_gradients():
    assert fw.clip_grad_norm_([], 1.0) == 0
    assert fw.clip_grad_norm_([nn.Parameter(torch.ones(2))], 1.0) == 0


@pytest.mark.parametrize("max_norm", [-1.0, math.nan])
def test_bad_max_norm_raises(max_norm):
    with pytest.raises(ValueError, match="max_norm is"):
        fw.clip_grad_norm_([], max_norm)
