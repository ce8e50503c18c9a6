"""What `check` tries: a small problem for each kernel.

Expected values are computed on the CPU, so that they do not depend on the GPU's libraries.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from .._build import _extension
from .._build._cuda import HOPPER
from .._build._toolchain import visible_architectures
from .._convert import convert
from .._kernels import _fp8
from .._kernels._chunked import chunked_gemm
from .._kernels._cross_entropy import Formula
from .._kernels._grouped import grouped_wgrad_accumulate
from .._kernels._norm import l2_norm, list_norms, segment_l2_norm
from .._kernels._wgrad import wgrad_accumulate
from .._layers._grouped_linear import grouped_linear
from .._layers._loss import linear_cross_entropy, logits_loss
from .._norms._clip import clip_grad_norm_
from .._optim import AdamW

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PAIRS = [("bf16", "fp32"), ("fp16", "fp32"), ("fp32", "fp32"), ("bf16", "bf16"), ("fp16", "fp16")]

Results = list[tuple[Tensor, Tensor]]  # what the kernels gave, and its value in fp64
Case = Callable[[str], Results]


def _exact(tensor: Tensor) -> Tensor:
    return tensor.cpu().double()


def _random(device: str, dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape).to(device, dtype)


def _gemm(
    device: str,
    shape: tuple[int, int, int] = (520, 384, 264),
    dtypes: tuple[str, str] = ("bf16", "fp32"),
    backend: str = "blaslt",
    arrange: Callable[[Tensor], Tensor] = Tensor.contiguous,
    overwrite: bool = False,
) -> Results:
    tokens, out_features, in_features = shape
    dtype, grad_dtype = (DTYPES[name] for name in dtypes)
    input = arrange(_random(device, dtype, tokens, in_features))
    grad_output = arrange(_random(device, dtype, tokens, out_features))
    main_grad = arrange(_random(device, grad_dtype, out_features, in_features))
    bias_grad, sq_norm = (torch.zeros(size, device=device) for size in (out_features, 1))
    expected = _exact(grad_output).T @ _exact(input) + (0 if overwrite else _exact(main_grad))
    if overwrite:
        main_grad.fill_(torch.nan)
    add = partial(
        wgrad_accumulate,
        *(input, grad_output, main_grad),
        overwrite=overwrite,
        bias_grad=bias_grad,
        sq_norm=sq_norm,
    )
    try:
        add(backend=backend if input.is_cuda else "auto")
    except RuntimeError as error:
        if "backend='blaslt' cannot run" not in str(error):
            raise
        warnings.warn("no algorithm: ran on torch's GEMM", stacklevel=1)
        add(backend="reference")
    return [
        (main_grad, expected),
        (bias_grad, _exact(grad_output).sum(0)),
        (sq_norm, _exact(main_grad).square().sum()),
    ]


def _transposed(matrix: Tensor) -> Tensor:
    return matrix.T.contiguous().T


def _shifted(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)


def _every_token(device: str) -> Results:
    """With operands of ones, a gradient counts the tokens. Libraries have lost the last few."""
    grains = range(2, 200, 9) if device != "cpu" else (1, 4)
    counts = [64 * each + extra for each in grains for extra in (1, 16, 63)]
    miscounts = []
    for shape in ((16, 4096), (768, 768), (17, 1027)):
        ones = [torch.ones(max(counts), size, device=device).bfloat16() for size in shape[::-1]]
        for tokens in counts:
            main_grad = torch.zeros(shape, device=device)
            wgrad_accumulate(ones[0][:tokens], ones[1][:tokens], main_grad)
            miscounts.append((main_grad - tokens).abs().max())
    return [(1 + torch.stack(miscounts), torch.ones(len(miscounts)))]


def _grouped(device: str, ends: Sequence[int] = (100, 100, 357, 600)) -> Results:
    """The rows past the last group are NaN, and must not be read."""
    input, grad_output = (
        _random(device, torch.bfloat16, ends[-1] + 40, size) for size in (136, 264)
    )
    input[ends[-1] :] = grad_output[ends[-1] :] = torch.nan
    main_grad = _random(device, torch.float32, len(ends), 264, 136)
    products = [_exact(grad_output[a:b]).T @ _exact(input[a:b]) for a, b in pairwise([0, *ends])]
    expected = _exact(main_grad) + torch.stack(products)
    offs = torch.tensor(ends, dtype=torch.int32, device=device)
    grouped_wgrad_accumulate(input, grad_output, main_grad, offs)
    return [(main_grad, expected)]


def _experts(device: str, dtype: str) -> Results:
    """Odd sizes, which take the portable kernels on every GPU."""
    ends, shapes = (100, 100, 357), ((357, 137), (3, 75, 137), (3, 75))
    ours = [_random(device, DTYPES[dtype], *shape).requires_grad_() for shape in shapes]
    wide = input, weight, bias = [_exact(each.detach()).requires_grad_() for each in ours]
    output = grouped_linear(ours[0], ours[1], torch.tensor(ends, device=device), ours[2])
    expected = torch.cat(list(map(F.linear, input.tensor_split(ends), weight, bias)))
    grad_output = _random(device, output.dtype, *output.shape)
    torch.autograd.backward([output, expected], [grad_output, _exact(grad_output)])
    gradients = zip(map(_gradient, ours), map(_gradient, wide), strict=True)
    return [(output.detach(), expected.detach()), *gradients]


def _mixed_list(
    device: str, sizes: Sequence[int] = (0, 1, 31, 33, 4099, 65537, 10**6)
) -> list[Tensor]:
    return [_shifted(_random(device, dtype, size)) for size in sizes for dtype in DTYPES.values()]


def _exact_norms(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack([_exact(tensor).norm() for tensor in tensors])


def _norm(device: str, many: bool = False) -> Results:
    tensors = _mixed_list(device, range(1000)) if many else _mixed_list(device)
    norms, expected = l2_norm(tensors, per_tensor=True, inv_scale=0.5), _exact_norms(tensors) / 2
    assert norms.per_tensor is not None
    totals = [(total, expected.norm()) for total in (norms.total, l2_norm(tensors).total / 2)]
    return [(norms.per_tensor, expected), *totals]


def _largest(device: str) -> Results:
    tensors = _mixed_list(device, (5, 70001))
    expected = torch.cat([_exact(tensor) for tensor in tensors]).abs().max()
    return [(list_norms(tensors, torch.inf)[0], expected)]


def _non_finite(device: str) -> Results:
    tensors, flags = _mixed_list(device), torch.zeros(2, device=device)
    l2_norm(tensors, found_inf=flags[:1])
    tensors[-1][-1] = torch.inf
    l2_norm(tensors, found_inf=flags[1:])
    return [(flags, torch.tensor([0.0, 1.0]))]


def _segments(device: str, on_device: bool) -> Results:
    flat, offsets = _random(device, torch.bfloat16, 300001), [0, 7, 7, 100, 70001, 300001]
    expected = _exact_norms([flat[a:b] for a, b in pairwise(offsets)])
    norms = segment_l2_norm(flat, torch.tensor(offsets, device=device if on_device else "cpu"))
    assert norms.per_tensor is not None
    return [(norms.per_tensor, expected), (norms.total, expected.norm())]


def _clip(device: str) -> Results:
    gradients = _mixed_list(device, (33, 4099, 65537))
    parameters = [torch.nn.Parameter(torch.empty_like(gradient)) for gradient in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    norm = _exact_norms(gradients).norm()
    clipped = [_exact(gradient) * 100 / norm for gradient in gradients]
    return [(clip_grad_norm_(parameters, 100.0), norm), *zip(gradients, clipped, strict=True)]


def _scale(device: str) -> Results:
    sources = _mixed_list(device, (33, 65537))
    scaled = [torch.zeros_like(source, dtype=torch.float32) for source in sources]
    _extension.load().scale(sources, scaled, sources[0].device, 0.25, None)
    return [(result, _exact(source) / 4) for source, result in zip(sources, scaled, strict=True)]


def _graph(device: str) -> Results:
    input, grad_output = (_random(device, torch.bfloat16, 256, size) for size in (72, 136))
    main_grad, graph = torch.zeros(136, 72, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        wgrad_accumulate(input, grad_output, main_grad)
        norm = l2_norm([main_grad]).total
    graph.replay()
    graph.replay()
    expected = 2 * _exact(grad_output).T @ _exact(input)
    return [(main_grad, expected), (norm, expected.norm())]


def _embedding(device: str) -> Results:
    layer = convert(torch.nn.Embedding(50, 136, device=device).bfloat16(), grad_dtype=torch.float32)
    tokens, grad_output = torch.randint(40, (3000,)), _random(device, torch.bfloat16, 3000, 136)
    layer(tokens.to(device)).backward(grad_output)
    expected = torch.zeros(50, 136, dtype=torch.float64).index_add_(0, tokens, _exact(grad_output))
    return [(_gradient(layer.weight), expected)]


def _gradient(tensor: Tensor) -> Tensor:
    assert tensor.grad is not None
    return tensor.grad


def _loss(device: str) -> Results:
    """Of a head, and of given logits, whose rows are not aligned."""
    shapes = (70, 24), (5003, 24), (70, 5003)
    operands = [_random(device, torch.float32, *shape).requires_grad_() for shape in shapes]
    wide = [_exact(operand.detach()).requires_grad_() for operand in operands]
    target = torch.randint(5003, (70,))
    target[::9] = -100
    loss = linear_cross_entropy(operands[0], operands[1], target.to(device))
    loss = loss + logits_loss(operands[2], target.to(device), "mean", Formula())
    expected = 2 * F.cross_entropy(torch.cat([wide[0] @ wide[1].T, wide[2]]), target.repeat(2))
    torch.autograd.backward([loss, expected])
    gradients = zip(map(_gradient, operands), map(_gradient, wide), strict=True)
    return [(loss.detach(), expected.detach()), *gradients]


def _update(device: str) -> Results:
    weights = [torch.nn.Parameter(weight) for weight in _mixed_list(device, (33, 65537))]
    wide = [torch.nn.Parameter(_exact(weight.detach())) for weight in weights]
    ours, stock = AdamW(weights, lr=0.1, max_norm=1.0), torch.optim.AdamW(wide, lr=0.1)
    for _ in range(3):
        for weight, twin in zip(weights, wide, strict=True):
            weight.grad = _random(device, torch.float32, len(weight))
            twin.grad = _exact(weight.grad)
        ours.step()
        torch.nn.utils.clip_grad_norm_(wide, 1.0)
        stock.step()
    return [(ours.master(a).detach(), b.detach()) for a, b in zip(weights, wide, strict=True)]


def _update_in_8_bits(device: str) -> Results:
    """A steady gradient of one size loses nothing to the codes, but for their noise."""
    shapes = {torch.bfloat16: (70, 256), torch.float16: (129, 45), torch.float32: (2**16 + 5,)}
    weights = [torch.nn.Parameter(_random(device, d, *shape)) for d, shape in shapes.items()]
    optimizer = AdamW(weights, lr=2**-9, weight_decay=0, max_norm=1.0, state_bits=8)
    expected = []
    for weight in weights:
        weight.grad = _random(device, torch.float32, *weight.shape).sign()
        expected.append(_exact(weight.detach()) - 3 * 2**-9 * _exact(weight.grad))
    for _ in range(3):
        optimizer.step()
    return list(zip(map(optimizer.master, weights), expected, strict=True))


def _chunks(device: str) -> Results:
    rows, matrix = (_random(device, torch.bfloat16, size, 264) for size in (600, 328))
    product = rows.new_empty(600, 328)
    gemm = chunked_gemm(rows, matrix.T, None, product, 2, 0, 0, sm_margin=0)
    assert gemm is not None
    gemm.multiply_all()
    return [(product, _exact(rows) @ _exact(matrix).T)]


def _fp8_products(device: str) -> Results:
    """Signs are exact in FP8, and so are their sums, so this can ask as much as the others."""
    shapes = (301, 1552), (1568, 1552), (301, 1568)
    input, weight, grad_output = (_random(device, torch.bfloat16, *s).sign() for s in shapes)
    layer = torch.nn.Linear(1552, 1568, device=device, dtype=torch.bfloat16)
    layer.weight.data = weight
    convert(layer, grad_dtype=torch.float32, fp8=True)
    for _ in range(2):
        input.grad = None
        output = layer(input.requires_grad_())
        output.backward(grad_output)
    x, w, b, dy = (_exact(each.detach()) for each in (input, weight, layer.bias, grad_output))
    gradients = (_gradient(input), dy @ w), (_gradient(layer.weight), 2 * dy.T @ x)
    return [(output.detach(), x @ w.T + b), *gradients]


def cases(device: str) -> Iterator[tuple[str, Case]]:
    for pair in PAIRS:
        yield "GEMM, {} into {}".format(*pair), partial(_gemm, dtypes=pair)
    long = (8192, 64, 64)  # too few tiles to fill a GPU, unless the tokens are split
    yield "GEMM, long, into bf16", partial(_gemm, shape=long, dtypes=("bf16", "bf16"))
    yield "GEMM, overwrite", partial(_gemm, overwrite=True)
    yield "GEMM, transposed", partial(_gemm, arrange=_transposed)
    yield "GEMM, odd addresses", partial(_gemm, arrange=_shifted)
    yield "GEMM, odd sizes", partial(_gemm, shape=(601, 1001, 1003))
    yield "GEMM, tuned", partial(_gemm, shape=(1024, 1024, 1024))
    if device != "cpu" and visible_architectures() == [HOPPER]:
        for name in ("bf16", "fp16"):
            yield f"Hopper GEMM, {name}", partial(_gemm, dtypes=(name, "fp32"), backend="sm90")
        yield "Hopper GEMM, long", partial(_gemm, shape=long, backend="sm90")
        yield "Hopper GEMM, in chunks", _chunks
    yield "GEMM, every token", _every_token
    if _fp8.find_dtype(torch.device(device)) is not None:
        yield "FP8 layer", _fp8_products
    yield "grouped GEMM", _grouped
    # On Hopper a group's last step starts before its tensor map, by each distance from 0 to 31.
    yield "grouped GEMM, every end", partial(_grouped, ends=list(accumulate(range(1, 66))))
    yield "grouped GEMM, one long", partial(_grouped, ends=(7, 9000))
    for name in DTYPES:
        yield f"experts, {name}", partial(_experts, dtype=name)
    yield "norm, mixed dtypes", _norm
    yield "norm, 3000 tensors", partial(_norm, many=True)
    yield "norm, largest value", _largest
    yield "norm, found_inf", _non_finite
    yield "segments, host offsets", partial(_segments, on_device=False)
    yield "segments, device offsets", partial(_segments, on_device=True)
    yield "clip", _clip
    yield "embedding", _embedding
    yield "head and loss", _loss
    yield "AdamW", _update
    yield "AdamW, state_bits=8", _update_in_8_bits
    if device != "cpu":
        yield "scale", _scale
        yield "graph capture and replay", _graph
