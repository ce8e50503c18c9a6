"""grouped_wgrad_accumulate and GroupedLinear against fp64."""

import os
import random
import sys
from itertools import accumulate, pairwise

import pytest
import torch

import fused_wgrad as fw
from fused_wgrad._kernels import _grouped, _portable

from helpers import (
    BF16,
    ENGINES,
    FP16,
    FP32,
    FP64,
    LAYOUTS,
    PORTABLE,
    SM90,
    assert_guards_intact,
    assert_matches,
    assert_norm,
    exact_norm,
    kernels_launched,
    laid_out,
    no_host_sync,
    on_both_gpu_backends,
    operands,
    product,
    randn,
    relative_error,
)

any_engine = pytest.mark.parametrize("engine", [*ENGINES, PORTABLE, SM90])


@pytest.fixture
def device(experts_device):
    return experts_device


@pytest.fixture
def no_loop(monkeypatch, device):
    """On a GPU, and in Triton's interpreter, the offsets must not be read on the host."""
    if device == "cuda" or os.environ.get("TRITON_INTERPRET") == "1":
        monkeypatch.delattr(_grouped, "group_rows")


def products(input, grad_output, ends):
    return torch.stack([product(input[a:b], grad_output[a:b]) for a, b in pairwise([0, *ends])])


def problem(counts, out_features, in_features, device, dtype=BF16):
    """Nine rows of NaN follow the last group."""
    ends = list(accumulate(counts))
    input, grad_output, _ = operands(ends[-1] + 9, out_features, in_features, device, dtype)
    input[ends[-1] :] = grad_output[ends[-1] :] = torch.nan
    return input, grad_output, randn(len(counts), out_features, in_features, device=device), ends


def check(input, grad_output, main_grad, ends, offs, overwrite=False, with_norm=True, **options):
    expected = products(input, grad_output, ends) + (
        0 if overwrite else torch.stack(list(main_grad))
    )
    for gradient in main_grad if overwrite else ():
        gradient.fill_(torch.nan)
    sq_norm = torch.full((len(ends),), torch.nan, device=input.device) if with_norm else None
    fw.grouped_wgrad_accumulate(
        input, grad_output, main_grad, offs, overwrite=overwrite, sq_norm=sq_norm, **options
    )
    for gradient, exact in zip(main_grad, expected, strict=True):
        assert_matches(gradient, exact)
    if with_norm:
        assert_norm(sq_norm, [exact_norm([gradient]) ** 2 for gradient in main_grad])


@any_engine
@pytest.mark.parametrize("seed", range(16))
def test_random_routing(engine, seed):
    device, backend = engine
    draw = random.Random(seed)
    most = 600 if device == "cuda" else 40
    counts = [
        draw.choice([0, 1, draw.randint(0, 70), draw.randint(0, most)])
        for _ in range(draw.randint(1, 20))
    ]
    if seed % 4 == 0:  # long enough to be split
        counts[draw.randrange(len(counts))] = 8 * most + seed
        counts[draw.randrange(len(counts))] = 5 * most + seed
    features = [8 * draw.randint(1, most // 8) for _ in range(2)]
    input, grad_output, main_grad, ends = problem(
        counts, *features, device, draw.choice([BF16, FP16])
    )
    if seed % 2:
        main_grad = [laid_out(gradient, "row_strided", 4) for gradient in main_grad]
        draw.shuffle(main_grad)
    offs = torch.tensor(
        ends, dtype=draw.choice([torch.int32, torch.int64]), device=draw.choice(["cpu", device])
    )
    check(input, grad_output, main_grad, ends, offs, seed % 3 == 0, seed % 5 != 0, backend=backend)
    for gradient in main_grad if seed % 2 else ():
        assert_guards_intact(gradient)


@any_engine
@pytest.mark.parametrize("counts", [[0, 0, 0], [3] * 1024], ids=["empty", "many"])
def test_extreme_routing(engine, counts):
    device, backend = engine
    input, grad_output, main_grad, ends = problem(counts, 8, 8, device)
    offs = torch.tensor(ends, device=device)
    check(input, grad_output, main_grad, ends, offs, backend=backend)
    check(input[: ends[-1]], grad_output[: ends[-1]], main_grad, ends, offs, True, backend=backend)


@any_engine
def test_a_nan_stays_in_its_own_group(engine):
    device, backend = engine
    input, grad_output, main_grad, ends = problem([5, 3, 70], 16, 8, device)
    input[5:8] = grad_output[5:8] = torch.nan
    fw.grouped_wgrad_accumulate(input, grad_output, main_grad, ends, backend=backend)
    assert main_grad.isnan().flatten(1).any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_odd_sizes_and_a_strided_sq_norm(device, no_loop, dtype):
    input, grad_output, main_grad, ends = problem([5, 0, 33], 13, 7, device, dtype)
    check(input, grad_output, main_grad, ends, torch.tensor(ends, device=device))
    sq_norm = torch.zeros(3, 2, device=device)
    fw.grouped_wgrad_accumulate(input, grad_output, main_grad, ends, sq_norm=sq_norm[:, 0])
    assert_norm(sq_norm[:, 0], main_grad.double().square().sum((1, 2)))
    assert not sq_norm[:, 1].any()


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_any_layout(device, no_loop, layout):
    input, grad_output, main_grad, ends = problem([70, 0, 3], 24, 72, device)
    input, grad_output = laid_out(input, layout), laid_out(grad_output, layout)
    gradients = [laid_out(gradient, layout) for gradient in main_grad]
    check(input, grad_output, gradients, ends, ends)
    for gradient in gradients:
        assert_guards_intact(gradient)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_list_may_mix_layouts_and_dtypes(device, no_loop, overwrite):
    input, grad_output, main_grad, ends = problem([70, 9, 0, 3], 16, 32, device)
    gradients = [main_grad[0], main_grad[1].bfloat16(), main_grad[2].T.contiguous().T, main_grad[3]]
    version = gradients[1]._version
    check(input, grad_output, gradients, ends, ends, overwrite)
    assert gradients[1]._version > version


def test_a_transposed_stack_of_many_tiles(device, no_loop):
    """Nine rows of tiles are more than one band."""
    input, grad_output, main_grad, ends = problem([5, 2], 136, 1040, device)
    check(input, grad_output, main_grad.mT.contiguous().mT, ends, ends)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_long_groups_are_summed_in_parts_and_rounded_once(device, no_loop, dtype, overwrite):
    input, grad_output, main_grad, ends = problem([3072, 0, 6145], 16, 32, device)
    check(input, grad_output, main_grad.to(dtype), ends, ends, overwrite)


def test_a_torch_without_triton_takes_the_loop(device, monkeypatch):
    input, grad_output, main_grad, ends = problem([5, 20], 16, 32, device, FP32)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(_portable, "_has_triton", _portable._has_triton.__wrapped__)
    monkeypatch.setattr(_portable, "_INTERPRETED", device == "cpu")  # or the CPU would not ask
    monkeypatch.setenv("FUSED_WGRAD_BACKEND", "portable")
    monkeypatch.delattr(_portable, "wgrad")
    check(input, grad_output, main_grad, ends, ends)
    with pytest.raises(RuntimeError, match="Triton"):
        fw.grouped_wgrad_accumulate(input, grad_output, main_grad, ends, backend="portable")


def test_lazy_signs_and_zeros(device, no_loop):
    input, grad_output, main_grad, ends = problem([5, 20], 16, 32, device)
    check(torch._neg_view(input), grad_output, main_grad, ends, ends)
    zeros = torch._efficientzerotensor(grad_output.shape, dtype=BF16, device=device)
    fw.grouped_wgrad_accumulate(input, zeros, main_grad, ends, overwrite=True)
    assert not main_grad.any()


def test_the_portable_back_end_runs_or_raises(device):
    input, grad_output, main_grad, ends = problem([4, 4], 16, 8, device, FP64)
    with pytest.raises(RuntimeError, match="backend='portable' cannot run"):
        fw.grouped_wgrad_accumulate(input, grad_output, main_grad, ends, backend="portable")


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("offs\\[1\\] is 2", lambda g: {"offs": [4, 2]}),
        ("offs\\[0\\] is -1", lambda g: {"offs": [-1, 2]}),
        ("offs\\[1\\] is 99", lambda g: {"offs": [4, 99]}),
        ("main_grad has shape", lambda g: {"offs": [1, 2, 3]}),
        ("main_grad has 1 items", lambda g: {"main_grad": [g[0]]}),
        ("main_grad\\[1\\] has shape", lambda g: {"main_grad": [g[0], g[1].T]}),
        ("main_grad\\[0\\] overlaps main_grad\\[1\\]", lambda g: {"main_grad": [g[0], g[0]]}),
        ("sq_norm has shape", lambda g: {"sq_norm": g.new_zeros(1)}),
    ],
)
def test_wrong_argument_raises_before_writing(device, message, change):
    input, grad_output, main_grad, ends = problem([4, 4], 16, 8, device)
    before = main_grad.clone()
    with pytest.raises(ValueError, match=message):
        fw.grouped_wgrad_accumulate(
            input, grad_output, **{"main_grad": main_grad, "offs": ends} | change(main_grad)
        )
    assert torch.equal(main_grad, before)


def sanitized(engine):
    return pytest.param(*engine.values, marks=[*engine.marks, pytest.mark.sanitize], id=engine.id)


# racecheck crashes in the cuBLAS kernel for this shape, as it does under a bare torch.addmm.
@pytest.mark.parametrize("engine", [ENGINES[3], sanitized(PORTABLE), sanitized(SM90)])
def test_bad_device_offsets_are_clamped(engine):
    device, backend = engine
    input, grad_output, _ = operands(2300, 72, 136, device)
    offs = torch.tensor([-5, 2101, 7, 2200, 2**40, 3], device=device)
    ends = [0, 2101, 2101, 2200, 2300, 2300]
    check(input, grad_output, randn(6, 72, 136, device=device), ends, offs, backend=backend)


def test_an_offset_clamps_those_that_come_hundreds_later(device, no_loop):
    """Below the checks, which refuse such offsets on the host."""
    input, grad_output, _ = operands(30, 8, 8, device)
    offs = torch.tensor([-5, 20, *[7] * 260, 2**40, 3], device=device)
    main_grad = torch.zeros(len(offs), 8, 8, device=device)
    _grouped._run(input, grad_output, main_grad, offs, False, None)
    assert_matches(main_grad, products(input, grad_output, [0, *[20] * 261, 30, 30]))


@pytest.mark.parametrize("engine", [PORTABLE, SM90])
def test_one_gemm_whose_graph_follows_new_routing_with_the_same_bits(engine):
    input, grad_output, _ = operands(6000, 520, 264, "cuda")
    main_grad, sq_norm = torch.zeros(4, 520, 264, device="cuda"), torch.zeros(4, device="cuda")
    offs = torch.zeros(4, dtype=torch.int32, device="cuda")

    def run():
        fw.grouped_wgrad_accumulate(
            input, grad_output, main_grad, offs, overwrite=True, sq_norm=sq_norm, backend=engine[1]
        )

    kernel = "sm90::gemm" if engine[1] == "sm90" else "grouped_wgrad"
    assert sum(kernel in name for name in kernels_launched(run)) == 1
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    for ends in ([1500, 3000, 4500, 6000], [0, 5903, 5903, 5999]):
        offs.copy_(torch.tensor(ends))
        graph.replay()
        assert_matches(main_grad, products(input, grad_output, ends))
        first = main_grad.clone(), sq_norm.clone()
        for _ in range(100):
            graph.replay()
            assert torch.equal(main_grad, first[0])
            assert torch.equal(sq_norm, first[1])


@on_both_gpu_backends
def test_a_graph_keeps_a_list_and_offsets_from_the_host(device):
    input, grad_output, main_grad, ends = problem([70, 0, 3], 16, 32, device)
    expected = main_grad + 2 * products(input, grad_output, ends)
    gradients, graph = list(main_grad), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fw.grouped_wgrad_accumulate(input, grad_output, gradients, ends)
    graph.replay()
    graph.replay()
    assert_matches(main_grad, expected)


@pytest.mark.huge
def test_past_two_billion_elements():
    """In the gradients, the weights and the rows. Only the last group has tokens that count."""
    groups, tokens, width = 130, 2**19 + 64, 4096
    input = torch.zeros(tokens, width, dtype=BF16, device="cuda")
    last = input[-70:].normal_()
    offs = torch.linspace(0, tokens - 70, groups - 1, dtype=FP64).long().tolist()
    offs = torch.tensor([*offs, tokens], device="cuda")
    main_grad = input.new_empty(groups, width, width)
    fw.grouped_wgrad_accumulate(input, input, main_grad, offs, overwrite=True, backend="portable")
    assert_matches(main_grad[-1], product(last, last))
    output = fw.grouped_linear(input, main_grad, offs, input[:groups])
    assert relative_error(output[-70:], last.double() @ main_grad[-1].double().T) < 2**-8
    assert not main_grad[:-1].any() and not output[:-70].any()


@pytest.mark.gpu
def test_reading_device_offsets_raises_under_capture():
    input, grad_output, main_grad, ends = problem([4, 4], 16, 8, "cuda")
    offs = torch.tensor(ends, device="cuda")
    fw.grouped_wgrad_accumulate(input, grad_output, main_grad, offs, backend="blaslt")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="capture"):
        fw.grouped_wgrad_accumulate(input, grad_output, main_grad.zero_(), offs, backend="blaslt")


@pytest.mark.parametrize("mode", ["main_grad", "autocast", "hook", "fp32"])
def test_layer_matches_fp64(device, no_loop, mode):
    layer = fw.GroupedLinear(4, 72, 40, device, BF16 if mode == "main_grad" else FP32)
    if mode == "main_grad":
        fw.attach_main_grads(layer.parameters())
    if mode == "hook":
        layer.weight.register_hook(lambda gradient: gradient)
    input, grad_output, _, ends = problem(
        [13, 0, 130, 1], 40, 72, device, FP32 if mode == "fp32" else BF16
    )
    input.requires_grad_()
    for _ in range(2):
        input.grad = None
        with fw.track_norm(layer.parameters()) as norm:
            with torch.autocast(device, BF16, enabled=mode in ("autocast", "hook")):
                output = layer(input, torch.tensor(ends, dtype=torch.int32, device=device))
            output.backward(grad_output)

    gradient = layer.weight.main_grad if mode == "main_grad" else layer.weight.grad
    assert_matches(gradient, 2 * products(input.detach(), grad_output, ends))
    assert_norm(norm.total, exact_norm([gradient]))
    for result, rows, matrices in (
        (output, input, layer.weight.mT),
        (input.grad, grad_output, layer.weight),
    ):
        ranges = zip(pairwise([0, *ends]), matrices.detach().double(), strict=True)
        expected = torch.cat([rows[a:b].detach().double() @ matrix for (a, b), matrix in ranges])
        assert (
            relative_error(result[: ends[-1]].detach(), expected) < torch.finfo(input.dtype).eps * 3
        )
        assert not result[ends[-1] :].any()


def test_layer_has_first_and_second_derivatives(device):
    layer, offs = fw.GroupedLinear(3, 4, 2, device, FP64), torch.tensor([2, 2, 5], device=device)

    def run(input, weight):
        return torch.func.functional_call(layer, {"weight": weight}, (input, offs))

    arguments = randn(6, 4, dtype=FP64, device=device).requires_grad_(), layer.weight
    assert torch.autograd.gradcheck(run, arguments)
    assert torch.autograd.gradgradcheck(run, arguments)
    assert layer.weight.grad is None
    expected = torch.autograd.grad(run(*arguments).sum(), layer.weight)[0]
    torch.testing.assert_close(
        torch.func.grad(lambda w: run(arguments[0], w).sum())(layer.weight), expected
    )


@pytest.mark.parametrize("as_list", [False, True])
def test_compiles_into_one_graph(device, as_list):
    input, grad_output, main_grad, ends = problem([5, 0, 33], 16, 8, device)
    expected = main_grad + products(input, grad_output, ends)
    target = [gradient.clone() for gradient in main_grad] if as_list else main_grad
    compiled = torch.compile(fw.grouped_wgrad_accumulate, fullgraph=True, backend="aot_eager")
    compiled(input, grad_output, target, torch.tensor(ends, device=device))
    assert_matches(torch.stack(list(target)), expected)


def test_layer_in_a_compiled_model_and_frozen(device):
    layer, offs = fw.GroupedLinear(2, 8, 8, device), torch.tensor([2, 5], device=device)
    input = randn(5, 8, device=device).requires_grad_()
    torch.compile(layer, backend="aot_eager")(input, offs).sum().backward()
    assert_matches(layer.weight.grad, products(input.detach(), torch.ones_like(input), [2, 5]))
    output = layer.requires_grad_(False)(input, offs)
    assert output.grad_fn.saved_tensors[0] is None


@on_both_gpu_backends
def test_layer_trains_without_a_host_sync(device):
    layer = fw.GroupedLinear(3, 64, 128, "cuda", BF16)
    fw.attach_main_grads(layer.parameters())
    input, offs = randn(50, 64, dtype=BF16, device="cuda"), torch.tensor([7, 7, 50], device="cuda")
    with no_host_sync(), fw.track_norm(layer.parameters()) as norm:
        layer(input.requires_grad_(), offs).sum().backward()
    assert_norm(norm.total, exact_norm([layer.weight.main_grad]))
