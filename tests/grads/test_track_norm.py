"""track_norm gives the norm of the gradients as they stand when its block ends."""

import contextlib
import copy
import json

import pytest
import torch
from torch import nn

import fused_wgrad as fw
from fused_wgrad._grads import _epilogue_sums, _gradients
from fused_wgrad._kernels import _norm

from helpers import BF16, FP64, assert_norm, exact_norm, forced_tiling, no_host_sync


class Model(nn.Module):
    """A head tied to the embedding, a layer used twice, a penalised one, and one never used."""

    def __init__(self, width):
        super().__init__()
        self.embedding = nn.Embedding(width, width)
        self.plain, self.reused, self.penalised, self.unused, self.head = (
            nn.Linear(width, width) for _ in range(5)
        )
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        hidden = self.reused(self.reused(self.plain(self.embedding(tokens))).tanh())
        logits = self.head(self.penalised(hidden))
        return logits.square().mean() + self.penalised.weight.square().sum()


@pytest.fixture(params=["grad", "main_grad", "main_grad by hand"])
def training(request, device):
    """A converted model, large enough on the GPU for the Hopper kernel, and its backward pass."""
    width, count = (4096, 256) if device == "cuda" else (16, 12)
    with torch.device(device):
        model = fw.convert(Model(width))
    if request.param == "main_grad":
        fw.attach_main_grads(model.parameters())
    elif request.param == "main_grad by hand":
        for parameter in model.parameters():
            parameter.main_grad = torch.zeros_like(parameter)
    tokens = torch.randint(width, (count,), device=device)

    def backward():
        with torch.autocast(device, BF16):
            loss = model(tokens)
        loss.backward()

    return model, backward


def norms_of(model):
    found = [_gradients.whole_gradient(parameter) for parameter in model.parameters()]
    return torch.tensor([0.0 if g is None else exact_norm([g]) for g in found], dtype=FP64)


def check(norm, model):
    assert_norm(norm.per_parameter, norms_of(model))
    assert_norm(norm.total, norms_of(model).norm())


def test_tied_and_reused_weights(training):
    model, backward = training
    backward()
    with fw.track_norm(model.parameters(), reread=False) as norm:
        backward()
    check(norm, model)


def test_equals_an_fp64_models_norm(device):
    model, tokens = Model(32).to(device), torch.randint(32, (20,), device=device)
    exact = copy.deepcopy(model).double()
    exact(tokens).backward()
    fw.attach_main_grads(fw.convert(model).parameters())
    with fw.track_norm(model.parameters()) as norm:
        model(tokens).backward()
    assert_norm(norm.per_parameter, norms_of(exact), rtol=1e-5)


def test_later_contributions_in_the_block(training):
    model, backward = training
    with fw.track_norm(model.parameters(), reread=False) as norm:
        backward()
        model.plain.weight.sum().backward()
        model.reused(model.embedding.weight[:3].detach()).sum().backward()
    check(norm, model)


def test_nested_blocks(training):
    model, backward = training
    with fw.track_norm(model.parameters(), reread=False) as outer:
        backward()
        with fw.track_norm(model.parameters(), reread=False) as inner:
            backward()
    check(inner, model)
    check(outer, model)


def test_a_row_edited_through_data_is_seen(training):
    model, backward = training
    with fw.track_norm(model.parameters()) as norm:
        backward()
        _gradients.whole_gradient(model.plain.weight).data[1].mul_(100)
    check(norm, model)


def unscale(gradients):
    found_inf, half = gradients[0].new_zeros(1), gradients[0].new_full((1,), 0.5)
    torch._amp_foreach_non_finite_check_and_unscale_(gradients, found_inf, half)


WRITES = {
    "foreach zero": torch._foreach_zero_,
    "foreach zero of data": lambda gradients: torch._foreach_zero_([g.data for g in gradients]),
    "foreach add": lambda gradients: torch._foreach_add_(gradients, 1),
    "unscale": unscale,
    "data": lambda gradients: gradients[0].data.mul_(3),
    "one element": lambda gradients: gradients[0][0, 1].fill_(100),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("then_backward", [False, True])
def test_a_write_inside_the_block_is_seen(training, device, write, then_backward):
    model, backward = training
    tiling = forced_tiling() if device == "cuda" else contextlib.nullcontext()
    with tiling, fw.track_norm(model.parameters()) as norm:
        backward()
        layers = model.plain, model.reused
        WRITES[write]([_gradients.whole_gradient(layer.weight) for layer in layers])
        if then_backward:
            model.reused(model.embedding.weight[:3].detach()).sum().backward()
    check(norm, model)


def test_a_sparse_gradient_that_is_zeroed_unseen(device):
    layer, input = fw.Linear(2048, 2048, bias=False, device=device), torch.zeros(64, 2048)
    input[:, 1] = 1
    with fw.track_norm(layer.parameters()) as norm:
        with torch.autocast(device, BF16):
            layer(input.to(device))[:, 0].sum().backward()
        layer.weight.grad.data.zero_()
    assert norm.total == 0


@pytest.mark.parametrize("device", ["cpu"])
def test_the_cpu_takes_sums_as_the_gpu_does(training, monkeypatch):
    model, backward = training
    used, norm_of = [], _epilogue_sums.EpilogueSums.norm_of

    def spy(sums, parameter, gradient):
        if (found := norm_of(sums, parameter, gradient)) is not None:
            used.append(parameter)
        return found

    monkeypatch.setattr(_epilogue_sums.EpilogueSums, "norm_of", spy)
    with fw.track_norm(model.parameters(), reread=False) as norm:
        backward()
    assert list(map(id, used)) == [id(model.plain.weight), id(model.reused.weight)]
    check(norm, model)


def test_clip_uses_the_norm_once(training):
    model, backward = training
    with fw.track_norm(model.parameters()) as norm:
        backward()
        with pytest.raises(RuntimeError, match="after the track_norm block"):
            norm.clip_(0.1)
    norm.clip_(0.1)
    assert norms_of(model).norm() == pytest.approx(0.1, rel=1e-5)
    with pytest.raises(RuntimeError, match="called already"):
        norm.clip_(0.1)


def test_inv_scale_and_found_inf(training, device):
    model, backward = training
    found_inf = torch.zeros(1, device=device)
    with fw.track_norm(model.parameters(), inv_scale=0.25, found_inf=found_inf) as norm:
        backward()
    assert_norm(norm.total, norms_of(model).norm() / 4)
    assert found_inf == 0
    model.plain.weight.data[0, 0] = torch.inf
    with fw.track_norm(model.parameters(), found_inf=found_inf):
        backward()
    assert found_inf == 1


def test_a_parameter_listed_twice_has_two_entries_and_counts_once(device):
    parameter = nn.Parameter(torch.zeros(4, device=device))
    with fw.track_norm([parameter, parameter]) as norm:
        parameter.sum().backward()
    assert (norm.total.item(), norm.per_parameter.tolist()) == (2, [2, 2])


def test_no_parameters():
    with fw.track_norm([]) as norm:
        pass
    assert (norm.clip_(1.0).item(), norm.per_parameter.shape) == (0, (0,))


@pytest.mark.hopper
@pytest.mark.parametrize("device", ["cuda"])
@forced_tiling()
def test_sums_from_the_epilogue_spare_the_second_read(training, monkeypatch):
    model, backward = training
    backward()
    sizes, list_norms = [], _norm.list_norms

    def spy(tensors, *arguments):
        sizes.extend(tensor.numel() for tensor in tensors)
        return list_norms(tensors, *arguments)

    monkeypatch.setattr(_norm, "list_norms", spy)
    with no_host_sync(), fw.track_norm(model.parameters(), reread=False) as norm:
        backward()
    read = dict(zip(dict(model.named_parameters()), sizes, strict=True))
    assert read["plain.weight"] == read["reused.weight"] == 1
    assert read["embedding.weight"] == read["penalised.weight"] == 4096 * 4096
    check(norm, model)


@pytest.mark.hopper
@forced_tiling()
def test_a_trace_shows_that_summed_gradients_are_not_read_again(tmp_path):
    model = nn.Sequential(*(fw.Linear(4096, 4096, device="cuda") for _ in range(3)))
    input = torch.randn(256, 4096, device="cuda")

    def traced(reread):
        with torch.autocast("cuda", BF16):
            loss = model(input).square().mean()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            with fw.track_norm(model.parameters(), reread=reread) as norm:
                loss.backward()
            torch.cuda.synchronize()
        check(norm, model)
        profile.export_chrome_trace(str(tmp_path / "trace.json"))
        events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        kernels = [event for event in events if event.get("cat") == "kernel"]
        blocks = sum(k["args"]["grid"][0] for k in kernels if "reduce_chunks" in k["name"])
        return blocks * 64 * 1024, sum("add_strip_squares" in k["name"] for k in kernels)

    most_bytes_read, sums_taken = traced(reread=True)
    assert most_bytes_read > 3 * model[0].weight.nbytes and sums_taken == 0
    most_bytes_read, sums_taken = traced(reread=False)
    assert most_bytes_read <= 128 * 1024 and sums_taken == 3  # the biases, and the three sums
