"""The autograd Function: where gradients go, and that fusing never changes them."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fused_wgrad as fw

from helpers import BF16, FP32, FP64, assert_matches, product, randn


def twins(device, dtype=FP32):
    """A stock model and a converted copy."""
    stock = nn.Sequential(
        nn.Linear(8, 16), nn.ReLU(inplace=True), nn.LayerNorm(16), nn.Linear(16, 4, bias=False)
    )
    return stock.to(device, dtype), fw.convert(copy.deepcopy(stock))


def grads(model):
    return [parameter.grad for parameter in model.parameters()]


def main_grads(model):
    return [parameter.main_grad for parameter in model.parameters()]


@pytest.mark.parametrize("leading", [(), (0,), (5,), (2, 3)], ids=str)
@pytest.mark.parametrize("attached", [False, True])
def test_micro_batches_match_stock(device, leading, attached):
    stock, fused = twins(device)
    if attached:
        fw.attach_main_grads(fused.parameters())
    for _ in range(3):
        input = randn(*leading, 8, device=device)
        results = []
        for model in (stock, fused):
            leaf = input.clone().requires_grad_()
            output = model(leaf)
            output.sum().backward()
            results.append((output, leaf.grad))
        torch.testing.assert_close(*results)
    torch.testing.assert_close(
        main_grads(fused) if attached else grads(fused), grads(stock), rtol=1e-4, atol=1e-5
    )
    assert not attached or all(p.grad is p.main_grad for p in fused.parameters())


def test_grad_is_accumulated_in_place_and_not_through_autograd(device):
    layer = fw.Linear(8, 4, device=device)
    layer.weight.grad = buffer = torch.zeros_like(layer.weight)
    output, seen = layer(randn(5, 8, device=device)), []
    output.grad_fn.register_hook(lambda gradients, _: seen.extend(gradients))
    output.sum().backward()
    assert layer.weight.grad is buffer
    assert buffer.any()
    assert all(gradient is None for gradient in seen)


@pytest.mark.parametrize("mode", ["main_grad", "autocast", "autocast with a hook"])
def test_the_gradient_never_passes_through_16_bits(device, mode):
    layer = fw.Linear(64, 32, device=device, dtype=BF16 if mode == "main_grad" else FP32)
    if mode == "main_grad":
        fw.attach_main_grads(layer.parameters())
    if mode == "autocast with a hook":
        for parameter in layer.parameters():
            parameter.register_hook(lambda gradient: gradient)
    inputs, grad_outputs = (randn(4, 50, n, dtype=BF16, device=device) for n in (64, 32))
    for input, grad_output in zip(inputs, grad_outputs, strict=True):
        with torch.autocast(device, BF16, enabled=mode != "main_grad"):
            output = layer(input.to(layer.weight.dtype))
        output.backward(grad_output)
    weight_grad, bias_grad = main_grads(layer) if mode == "main_grad" else grads(layer)
    assert_matches(weight_grad, product(inputs, grad_outputs))
    assert_matches(bias_grad, grad_outputs.double().sum((0, 1)))


def test_autocast_gives_stocks_output_and_input_gradient(device):
    results, input = [], randn(5, 8, device=device)
    for model in twins(device):
        leaf = input.clone().requires_grad_()
        with torch.autocast(device, BF16):
            output = model(leaf)
        output.float().square().sum().backward()
        results.append((output, leaf.grad))
    torch.testing.assert_close(*results)


def saved_by(run):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        run()
    return saved


@pytest.mark.gpu
def test_autocast_casts_a_reused_weight_once():
    layer, input = fw.Linear(8, 8, device="cuda"), randn(5, 8, device="cuda").requires_grad_()
    with torch.autocast("cuda", BF16):
        saved = saved_by(lambda: layer(layer(input)))
    assert len({tensor.data_ptr() for tensor in saved if tensor.shape == (8, 8)}) == 1


def test_a_frozen_weight_gets_no_gradient_and_no_input_is_saved_for_it(device):
    layer, input = fw.Linear(8, 4, device=device), randn(5, 8, device=device).requires_grad_()
    layer.weight.requires_grad_(False)
    assert all(
        tensor.shape != input.shape for tensor in saved_by(lambda: layer(input).sum().backward())
    )
    assert layer.weight.grad is None
    assert (layer.bias.grad == 5).all()


def with_hook(model, input):
    model[0].weight.register_hook(lambda gradient: gradient * 2)
    model(input).square().sum().backward()


def with_node_hook(model, input):
    node = torch.autograd.graph.get_gradient_edge(model[0].weight).node
    with node.register_prehook(lambda gradients: (gradients[0].clamp(-0.1, 0.1),)):
        model(input).square().sum().backward()


def with_autograd_grad(model, input):
    return torch.autograd.grad(model(input).square().sum(), list(model.parameters()))


def with_autograd_grad_of_input(model, input):
    return torch.autograd.grad(model(input).square().sum(), input)


def with_some_inputs(model, input):
    model(input).square().sum().backward(inputs=[input, model[0].bias, model[3].weight])


def with_gradient_penalty(model, input):
    (slope,) = torch.autograd.grad(model(input).square().sum(), input, create_graph=True)
    slope.square().sum().backward()


def with_torch_func(model, input):
    def loss(parameters):
        return torch.func.functional_call(model, parameters, input).square().sum()

    return torch.func.grad(loss)(dict(model.named_parameters()))


def with_batched_gradients(model, input):
    output = model(input)
    basis = torch.eye(output.numel(), device=input.device).view(-1, *output.shape)
    return torch.autograd.grad(output, model[0].weight, basis, is_grads_batched=True)


def with_forward_mode(model, input):
    with torch.autograd.forward_ad.dual_level():
        output = model(torch.autograd.forward_ad.make_dual(input, torch.ones_like(input)))
        return torch.autograd.forward_ad.unpack_dual(output).tangent


def with_computed_weight(model, input):
    linear = fw.linear if isinstance(model[0], fw.Linear) else F.linear
    linear(input, model[0].weight * 2, model[0].bias + 1).square().sum().backward()


def with_computed_bias(model, input):
    linear = fw.linear if isinstance(model[0], fw.Linear) else F.linear
    linear(input, model[0].weight, model[0].bias * 3).square().sum().backward()


def with_sparse_gradient(model, input):
    index = torch.zeros(5, 1, dtype=torch.int64, device=input.device)
    model(input).gather(1, index, sparse_grad=True).sum().backward()


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize(
    "use",
    [
        with_hook,
        with_node_hook,
        with_autograd_grad,
        with_autograd_grad_of_input,
        with_some_inputs,
        with_gradient_penalty,
        with_torch_func,
        with_batched_gradients,
        with_forward_mode,
        with_computed_weight,
        with_computed_bias,
        with_sparse_gradient,
    ],
)
def test_fusing_never_changes_the_answer(device, use, attached):
    stock, fused = twins(device)
    if attached:
        fw.attach_main_grads(fused.parameters())
    input = randn(5, 8, device=device)
    results = [use(model, input.clone().requires_grad_()) for model in (stock, fused)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    expected = grads(stock)
    if attached:
        expected = [torch.zeros_like(p) if p.grad is None else p.grad for p in stock.parameters()]
    torch.testing.assert_close(
        main_grads(fused) if attached else grads(fused), expected, rtol=1e-4, atol=1e-4
    )


@pytest.mark.filterwarnings("ignore:Using backward")
def test_create_graph_leaves_a_differentiable_grad_and_main_grad_alone(device):
    stock, fused = twins(device)
    flat, input = fw.attach_main_grads(fused.parameters()), randn(5, 8, device=device)
    for model in (stock, fused):
        model(input).square().sum().backward(create_graph=True)
    torch.testing.assert_close(grads(fused), grads(stock))
    assert all(grad.requires_grad for grad in grads(fused))
    assert not flat.any()


def test_a_hook_that_was_removed_is_no_obstacle(device):
    layer = fw.Linear(8, 4, device=device)
    node = torch.autograd.graph.get_gradient_edge(layer.weight).node
    node.register_prehook(print).remove()
    layer.bias.register_hook(print).remove()
    with fw.report(layer) as report:
        layer(randn(5, 8, device=device)).sum().backward()
    assert report.fused_share == 1


def test_first_and_second_derivatives(device):
    arguments = [
        randn(*shape, dtype=FP64, device=device).requires_grad_()
        for shape in ((2, 3, 4), (5, 4), (5,))
    ]
    assert torch.autograd.gradcheck(fw.linear, arguments)
    assert torch.autograd.gradgradcheck(fw.linear, arguments)


def test_changing_the_weight_before_backward_raises(device):
    layer = fw.Linear(8, 4, device=device)
    output = layer(randn(5, 8, device=device).requires_grad_())
    with torch.no_grad():
        layer.weight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_parameters_can_be_swapped_while_a_spent_graph_is_alive(device):
    layer = fw.Linear(8, 4, device=device)
    loss = layer(randn(5, 8, device=device).requires_grad_()).square().sum()
    loss.backward()
    for parameter in layer.parameters():
        torch.utils.swap_tensors(parameter, nn.Parameter(torch.ones_like(parameter)))
        assert parameter.eq(1).all()


def test_a_bias_main_grad_of_the_wrong_shape_raises(device):
    layer = fw.Linear(8, 1, device=device)
    layer.bias.main_grad = torch.zeros(4, device=device)
    with pytest.raises(ValueError, match="bias_grad has shape"):
        layer(randn(5, 8, device=device)).sum().backward()


def test_a_main_grad_of_the_wrong_shape_raises(device):
    layer = fw.Linear(8, 4, device=device)
    layer.weight.main_grad = torch.zeros(8, 4, device=device)
    with pytest.raises(ValueError, match="main_grad has shape"):
        layer(randn(5, 8, device=device)).sum().backward()


def test_main_grads_are_views_that_take_over_existing_gradients(device):
    _, model = twins(device)
    model[2].bias.requires_grad_(False)
    model[0].weight.grad = torch.ones_like(model[0].weight)
    flat = fw.attach_main_grads([*model.parameters(), model[0].weight])
    assert (flat.dtype, flat.dim(), flat.sum().item()) == (FP32, 1, 8 * 16)
    assert model[0].weight.grad is model[0].weight.main_grad and model[0].bias.grad is None
    assert not hasattr(model[2].bias, "main_grad")
    assert all(p.main_grad._base is flat for p in model.parameters() if p.requires_grad)


def test_a_bare_optimizer_refuses_a_main_grad_set_by_hand(device):
    layer = fw.Linear(8, 4, bias=False, device=device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1.0)
    layer.weight.main_grad = torch.zeros_like(layer.weight)
    layer(torch.ones(1, 8, device=device)).sum().backward()
    with pytest.raises(RuntimeError, match="MasterWeights"):
        optimizer.step()
    expected = layer.weight.detach() - 1
    layer.weight.grad = layer.weight.main_grad  # handed over on purpose
    optimizer.step()
    torch.testing.assert_close(layer.weight.detach(), expected)


@pytest.mark.parametrize("wrapped", [False, True])
def test_our_optimizers_read_a_main_grad_set_by_hand(device, wrapped):
    layer = fw.Linear(8, 4, bias=False, device=device)
    layer.weight.main_grad = torch.zeros_like(layer.weight)
    inner = (torch.optim.AdamW if wrapped else fw.AdamW)(layer.parameters(), 0.5, weight_decay=0)
    optimizer, expected = fw.MasterWeights(inner) if wrapped else inner, layer.weight.detach() - 0.5
    layer(torch.ones(1, 8, device=device)).sum().backward()
    optimizer.step()
    torch.testing.assert_close(layer.weight.detach(), expected)


def test_a_bare_optimizer_refuses_a_gradient_split_between_the_two(device):
    layer = fw.Linear(8, 4, bias=False, device=device)
    layer.weight.main_grad = torch.zeros_like(layer.weight)
    (layer(torch.ones(1, 8, device=device)).sum() + layer.weight.sum()).backward()
    with pytest.raises(RuntimeError, match="in main_grad"):
        torch.optim.SGD(layer.parameters()).step()


class Initialised(nn.Linear):
    def reset_parameters(self):
        super().reset_parameters()
        nn.init.ones_(self.weight)


class Doubled(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


def test_convert_keeps_parameters_and_subclasses():
    model = nn.Sequential(
        nn.Linear(2, 2), nn.Sequential(Initialised(2, 2)), Doubled(2, 2), nn.LazyLinear(2)
    )
    parameters, names = list(model.parameters()), list(model.state_dict())
    assert fw.convert(fw.convert(model)) is model
    model(torch.ones(2))
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == names
    for variant in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(variant[0]) is type(variant[3]) is fw.Linear
        assert isinstance(variant[2], Doubled)
        assert isinstance(variant[1][0], fw.Linear)
        assert isinstance(variant[1][0], Initialised)


def test_zero_grad_leaves_a_main_grad_set_by_hand_to_its_owner(device):
    layer = fw.Linear(8, 4, bias=False, device=device)
    layer.weight.main_grad = torch.zeros_like(layer.weight)
    for _ in range(2):
        layer(torch.ones(1, 8, device=device)).sum().backward()
        layer.zero_grad()
    assert (layer.weight.main_grad == 2).all()
