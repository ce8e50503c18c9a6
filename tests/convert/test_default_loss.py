"""A converted causal language model computes stock's loss from its logits, with no fp32 copy."""

import copy
import functools
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from small_models import batch, small_model, train_both
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import fused_wgrad as fw

from helpers import BF16, FP16, FP32, FP64, no_host_sync, randn

loss_utils = pytest.importorskip("transformers.loss.loss_utils")
STOCK = loss_utils.ForCausalLMLoss


@pytest.fixture(scope="module")
def ours():
    """It outlives its model."""
    return fw.convert(small_model("llama")).loss_function


def twins(name="llama", device="cpu"):
    stock = small_model(name, device)
    return stock, fw.convert(copy.deepcopy(stock))


def problem(device, dtype=BF16, classes=99):
    labels = torch.randint(classes, (3, 7), device=device)
    labels[0, :4] = -100
    return randn(3, 7, classes, dtype=dtype, device=device).requires_grad_(), labels


def is_ours(loss):
    return "LogitsLoss" in loss.grad_fn.name()


def loss_and_gradient(function, logits, labels, **options):
    loss = function(logits, labels, logits.shape[-1], **options)
    return loss, torch.autograd.grad(64 * loss, logits)[0]


def check(ours, logits, labels, **options):
    found, expected = (loss_and_gradient(f, logits, labels, **options) for f in (ours, STOCK))
    torch.testing.assert_close(found, expected, equal_nan=True)
    return found


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2", "mixtral"])
def test_a_model_keeps_its_class_its_logits_and_its_gradients(device, name):
    (stock, fused), inputs = twins(name, device), batch(device)
    train_both(stock, fused, inputs)
    assert type(fused) is type(stock)
    with torch.no_grad():
        expected, found = (model.eval()(**inputs) for model in (stock, fused))
    torch.testing.assert_close((found.loss, found.logits), (expected.loss, expected.logits))


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32, FP64], ids=str)
@pytest.mark.parametrize("classes", [64, 50257])
def test_each_dtype_and_vocabulary(ours, device, dtype, classes):
    loss, _ = check(ours, *problem(device, dtype, classes))
    assert is_ours(loss) == (dtype is not FP64)


def test_stocks_options(ours, device):
    logits, labels = problem(device)
    check(ours, logits, labels, num_items_in_batch=50)
    check(ours, logits, labels, num_items_in_batch=torch.tensor(50), unknown=True)
    check(ours, logits, None, shift_labels=labels)
    check(ours, logits, labels.clamp(min=5), ignore_index=5)
    check(ours, logits, labels.cpu())
    check(ours, logits, labels.T.contiguous().T)
    with torch.autocast(device, BF16):
        assert is_ours(check(ours, logits, labels)[0])


def test_no_token_counts(ours, device):
    logits, labels = problem(device)
    for length in (7, 1, 0):
        loss, gradient = check(ours, logits[:, :length], labels[:, :length].clamp(max=-100))
        assert loss.isnan() and not gradient.any()


def test_strided_logits(ours, device):
    logits, labels = problem(device)
    assert is_ours(check(ours, logits[:, 1:], labels[:, 1:])[0])
    assert is_ours(check(ours, logits[..., 3:53], labels.clamp(max=49))[0])
    assert is_ours(check(ours, logits[..., ::2], labels.clamp(max=49))[0])


def test_only_the_logits_are_saved(ours, device):
    (logits, labels), saved = problem(device), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, print):
        ours(logits, labels, 99)
    assert [each.data_ptr() for each in saved if each.numel() > 42] == [logits.data_ptr()]


def test_other_consumers_hooks_and_a_second_backward(ours, device):
    (leaf, labels), results = problem(device, FP32), []
    for function in (ours, STOCK):
        logits = leaf.clone()
        logits.register_hook(lambda gradient: 3 * gradient)
        loss = logits.logsumexp(-1).square().mean() + function(logits, labels, 99)
        results.append([torch.autograd.grad(loss, leaf, retain_graph=True) for _ in range(2)])
        assert torch.equal(logits, leaf)
    torch.testing.assert_close(*results)


def test_changed_logits_are_noticed_and_changed_labels_do_not_matter(ours, device):
    leaf, labels = problem(device)
    expected = loss_and_gradient(STOCK, leaf, labels)[1]
    loss = 64 * ours(logits := leaf.clone(), labels, 99)
    labels.zero_()
    torch.testing.assert_close(torch.autograd.grad(loss, leaf, retain_graph=True)[0], expected)
    logits.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def second_derivative(loss, logits):
    (gradient,) = torch.autograd.grad(loss(logits), logits, create_graph=True)
    return torch.autograd.grad(1e3 * gradient.square().sum(), logits)


def batched_backward(loss, logits):
    return torch.autograd.grad(loss(logits), logits, logits.new_ones(2), is_grads_batched=True)


def compiled_backward(loss, logits):
    value = loss(logits := logits.detach().requires_grad_())
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        value.backward()
    return logits.grad


WAYS = {
    "create_graph": second_derivative,
    "batched": batched_backward,
    "compiled autograd": compiled_backward,
    "torch.func": lambda loss, x: torch.func.vmap(torch.func.grad(loss))(x.expand(2, *x.shape)),
    "forward mode": lambda loss, x: torch.func.jvp(loss, (x,), (x,)),
    "checkpoint": lambda loss, x: torch.autograd.grad(checkpoint(loss, x, use_reentrant=False), x),
    "make_fx": lambda loss, x: make_fx(lambda each: loss(each))(x)(2 * x),
    "inference": lambda loss, x: torch.inference_mode()(lambda: loss(2 * x))(),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_differentiate(ours, device, way):
    logits, labels = problem(device, FP32)
    losses = (functools.partial(f, labels=labels, vocab_size=99) for f in (ours, STOCK))
    torch.testing.assert_close(*(WAYS[way](loss, logits) for loss in losses))


def test_wrong_labels_raise_as_in_stock(ours):
    logits, labels = problem("cpu")
    with pytest.raises(ValueError, match="batch_size"):
        ours(logits, labels[:2], 99)
    with pytest.raises(RuntimeError, match="Long"):
        ours(logits, labels.int(), 99)
    with pytest.raises(IndexError, match="out of bounds"):
        ours(logits, labels.clamp(min=99), 99)


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


PATCHES = {
    "loss_function": lambda patch, model: setattr(model, "loss_function", doubled(STOCK)),
    "loss_type": lambda patch, model: setattr(model, "loss_type", "ForMaskedLM"),
    "class": lambda patch, model: patch.setattr(
        type(model), "loss_function", staticmethod(doubled(STOCK))
    ),
    "registry": lambda patch, _: patch.setitem(
        loss_utils.LOSS_MAPPING, "ForCausalLM", doubled(STOCK)
    ),
    "transformers": lambda patch, _: patch.setattr(
        loss_utils, "fixed_cross_entropy", doubled(loss_utils.fixed_cross_entropy)
    ),
    "torch": lambda patch, _: patch.setattr(F, "cross_entropy", doubled(F.cross_entropy)),
}


@pytest.mark.parametrize("patched", PATCHES)
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("fuse_loss", [False, True])
def test_another_loss_is_left_alone(monkeypatch, patched, when, fuse_loss):
    stock, inputs = small_model("llama"), batch()
    fused, unpatched = copy.deepcopy(stock), stock(**inputs).loss
    if when == "after":
        fw.convert(fused, fuse_loss=fuse_loss)
    for model in (stock, fused):
        PATCHES[patched](monkeypatch, model)
    if when == "before":
        fw.convert(fused, fuse_loss=fuse_loss)
    assert abs(train_both(stock, fused, inputs).loss - unpatched) > 1e-3
    torch.testing.assert_close(fw.unconvert(fused)(**inputs).loss, stock(**inputs).loss)


def test_copies_keep_it_and_unconvert_removes_it():
    stock, fused = twins()
    for twin in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert is_ours(twin(**batch()).loss)
        twin.loss_type = "ForMaskedLM"
        assert not is_ours(twin(**batch()).loss) and is_ours(fused(**batch()).loss)
    assert fw.unconvert(fused).loss_function is STOCK and vars(fused).keys() == vars(stock).keys()


def test_it_does_not_keep_its_model_alive():
    fused = twins()[1]
    reference = weakref.ref(fused)
    gc.disable()
    try:
        del fused
        assert reference() is None
    finally:
        gc.enable()


def test_fuse_loss_falls_back_to_it():
    fused = fw.convert(small_model("llama"), fuse_loss=True)
    fused.lm_head.register_forward_hook(lambda *_: None)
    assert is_ours(fused(**batch()).loss)


def test_lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "lm_head"])
    stock = peft.get_peft_model(small_model("granite"), config)
    assert is_ours(train_both(stock, fw.convert(copy.deepcopy(stock)), batch()).loss)


@pytest.mark.parametrize("part", ["loss", "model"])
def test_compiles_into_one_graph(part):
    stock = small_model("llama", num_hidden_layers=1)
    fused, options = fw.convert(copy.deepcopy(stock)), {"fullgraph": True, "backend": "aot_eager"}
    torch.compiler.reset()
    if part == "loss":
        fused.loss_function = torch.compile(fused.loss_function, **options)
    else:
        fused.compile(**options)
    train_both(stock, fused, batch())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert train_both(stock, fused, batch()).logits.shape == (3, 10, 99)


@pytest.mark.gpu
@pytest.mark.parametrize("classes", [32000, 50257])
def test_extra_memory_is_the_gradient_and_nothing_waits(ours, classes):
    logits = randn(2, 512, classes, dtype=BF16, device="cuda").requires_grad_()
    labels = torch.randint(classes, (2, 512), device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with no_host_sync():
        loss_and_gradient(ours, logits, labels)
    assert torch.cuda.max_memory_allocated() - before < 1.1 * logits.nbytes
