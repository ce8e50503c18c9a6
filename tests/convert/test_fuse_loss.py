"""`fuse_loss` gives the model's own loss, or leaves that loss alone and says so."""

import copy
import gc
import inspect
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from small_models import batch, small_model, train_both
from torch import nn
from torch.utils.checkpoint import checkpoint

import fused_wgrad as fw

transformers = pytest.importorskip("transformers")


def twins(name="llama"):
    stock = small_model(name)
    return stock, fw.convert(copy.deepcopy(stock), fuse_loss=True)


def test_logits_are_there_unless_it_trains_with_labels():
    (stock, fused), inputs = twins("gemma2"), batch()
    expected = stock(**inputs).logits
    torch.testing.assert_close(fused(inputs["input_ids"]).logits, expected)
    with torch.no_grad():
        torch.testing.assert_close(fused(**inputs).logits, expected)
    with fw.report(fused) as report:
        torch.testing.assert_close(fused.eval()(**inputs).logits, expected)
    assert "kept its own loss: it is in evaluation mode" in str(report)
    assert list(fused.train()(**inputs)) == ["loss"]
    assert train_both(stock, fused, inputs | {"return_dict": False})[1] is None
    torch.testing.assert_close(fw.convert(fused)(**inputs).logits, expected)
    assert inspect.signature(twins("gemma2")[1].forward) == inspect.signature(stock.forward)


def flat_loss(logits, labels, **options):
    return F.cross_entropy(logits.view(-1, logits.size(-1)), labels.view(-1), **options)


LOSSES = {
    "fused its loss.": lambda x, y: flat_loss(-2 * (x / 3).tanh(), y, label_smoothing=0.1),
    "also made logits for": lambda x, y: flat_loss(x, y) + x.logsumexp(-1).square().mean(),
    "go to torch.Tensor.clamp": lambda x, y: flat_loss(x.clamp(max=1), y),
    "go to torch.Tensor.mul_": lambda x, y: (x.mul_(2), flat_loss(x, y))[1],
    "go to torch.Tensor.tanh": lambda x, y: flat_loss(x.tanh().tanh(), y),
    "go to torch.nn.functional.cross_entropy": lambda x, y: flat_loss(x, y, weight=torch.rand(99)),
}


@pytest.mark.parametrize("remark", LOSSES)
def test_any_loss_is_the_models_own(remark):
    stock, fused = twins()
    for model in (stock, fused):
        model.loss_function = lambda logits, labels, **_: LOSSES[remark](logits, labels)
    with fw.report(fused) as report:
        output = train_both(stock, fused, batch())
    assert remark in str(report)
    assert type(output.logits) is (type(None) if remark == "fused its loss." else torch.Tensor)


def test_a_hooked_head_keeps_the_models_loss():
    stock, fused = twins()
    for model in (stock, fused):
        model.lm_head.register_forward_hook(lambda _, __, logits: logits.flip(-1))
    with fw.report(fused) as report:
        train_both(stock, fused, batch())
    assert "kept its own loss: its head has a hook" in str(report)


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
def test_global_hooks_run_on_the_head(kind):
    def halve(module, inputs, *output):
        return (output or inputs)[0] / 2 if getattr(module, "out_features", 0) == 99 else None

    with getattr(nn.modules.module, f"register_module_{kind}")(halve):
        train_both(*twins(), batch())


def twins_ending_in(tail):
    """`tail(head, hidden, labels)` gives their loss."""

    class Model(transformers.LlamaForCausalLM):
        def forward(self, input_ids=None, labels=None):
            return (tail(self.lm_head, self.model(input_ids).last_hidden_state, labels),)

    stock = Model(small_model("llama", tie_word_embeddings=False).config)
    return stock, fw.convert(copy.deepcopy(stock), fuse_loss=True)


def with_a_borrowed_weight(head, hidden, labels):
    return flat_loss(torch.func.functional_call(head, {"weight": 2 * head.weight}, hidden), labels)


def with_a_frozen_heads_input_changed(head, hidden, labels):
    logits = head.requires_grad_(False)(hidden := hidden.clone())
    return hidden.mul_(3).square().mean() + flat_loss(logits, labels)


def with_dropout_for_one_call(head, hidden, labels):
    with head.register_forward_pre_hook(lambda _, inputs: F.dropout(inputs[0])):
        logits = head(hidden)
    return flat_loss(logits, labels) + logits.logsumexp(-1).square().mean()


def with_autocast_at_the_head_alone(head, hidden, labels):
    with torch.autocast("cpu", torch.bfloat16):
        logits = head.requires_grad_(False)(hidden)
    return flat_loss(logits.clone().float(), labels)


def checkpointed(head, hidden, labels, reentrant):
    return checkpoint(lambda x: flat_loss(head(x), labels), hidden, use_reentrant=reentrant)


def with_the_loss_checkpointed(head, hidden, labels):
    return checkpoint(lambda x: flat_loss(x.tanh(), labels), head(hidden), use_reentrant=False)


@pytest.mark.parametrize(
    "tail",
    [
        with_a_borrowed_weight,
        with_a_frozen_heads_input_changed,
        with_dropout_for_one_call,
        with_autocast_at_the_head_alone,
        partial(checkpointed, reentrant=False),
        partial(checkpointed, reentrant=True),
        with_the_loss_checkpointed,
    ],
)
def test_the_head_acts_as_it_would_have_when_it_was_called(tail):
    train_both(*twins_ending_in(tail), batch())


def test_a_weight_that_changes_before_the_loss_raises():
    def tail(head, hidden, labels):
        logits = head(hidden)
        head.weight.detach().mul_(2)
        return flat_loss(logits, labels)

    with pytest.raises(RuntimeError, match="must not be changed in place"):
        twins_ending_in(tail)[1](**batch())


def test_a_checkpoint_around_the_whole_model_stays_fused():
    stock, fused = twins()

    def run(**inputs):
        return checkpoint(fused, **inputs, use_reentrant=False)

    run.named_parameters = fused.named_parameters
    assert train_both(stock, run, batch()).logits is None


def test_a_compiled_loss_function_gets_real_logits():
    stock, fused = twins()
    torch.compiler.reset()
    fused.loss_function = torch.compile(fused.loss_function, fullgraph=True, backend="aot_eager")
    with fw.report(fused) as report:
        train_both(stock, fused, batch())
    assert "kept its own loss: its loss_function is compiled" in str(report)


def test_logits_that_go_into_another_librarys_function_raise():
    class Squares(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits):
            ctx.gradient = 2 * logits
            return logits.square().sum()

        @staticmethod
        def backward(ctx, grad_output):
            return ctx.gradient * grad_output

    fused = twins()[1]
    fused.loss_function = lambda logits, **_: Squares.apply(logits)
    with pytest.raises(RuntimeError, match="Convert without fuse_loss"):
        fused(**batch()).loss.backward()


def test_logits_that_were_put_aside_raise_when_used_later():
    fused, aside = twins()[1], []
    fused.loss_function = lambda logits, labels, **_: (
        aside.append(logits) or flat_loss(logits, labels)
    )
    fused(**batch())
    with pytest.raises(RuntimeError, match="no logits after its forward"):
        aside[0].float()


def test_models_that_are_not_causal_keep_their_loss():
    config = small_model("llama").config
    stock = transformers.LlamaForSequenceClassification(config)
    fused = fw.convert(copy.deepcopy(stock), fuse_loss=True)
    with fw.report(fused) as report:
        assert (
            train_both(stock, fused, batch() | {"labels": torch.ones(3).long()}).logits.dim() == 2
        )
    with pytest.warns(UserWarning, match="fuse_loss=True does nothing"):
        fw.convert(nn.Linear(2, 2), fuse_loss=True)
    assert "keeps its own loss" in str(report)


@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "lm_head"]], ids=str)
def test_lora(targets):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
    stock = peft.get_peft_model(small_model("granite"), config)
    output = train_both(stock, fw.convert(copy.deepcopy(stock), fuse_loss=True), batch())
    assert (output.logits is None) == ("lm_head" not in targets)


def test_a_pass_leaves_nothing_for_the_garbage_collector():
    fused, inputs = twins("gemma2")[1], []
    fused.model.norm.register_forward_hook(lambda _, __, output: inputs.append(weakref.ref(output)))
    gc.disable()
    try:
        fused(**batch())
        assert inputs[0]() is None
    finally:
        gc.enable()


def test_the_trainer_reaches_stocks_weights(tmp_path):
    pytest.importorskip("accelerate").state.AcceleratorState._reset_state(True)
    models, ids = twins("mixtral"), batch(sequences=8)["input_ids"]
    # Micro-batches with unequal numbers of labels, which num_items_in_batch weighs.
    data = [{"input_ids": row, "labels": row.masked_fill(row > 50, -100)} for row in ids]
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        save_strategy="no",
    )
    for model in models:
        optimizers = torch.optim.SGD(model.parameters(), 0.5), None
        transformers.Trainer(model, arguments, train_dataset=data, optimizers=optimizers).train()
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=1e-4, atol=1e-5)
