"""Converted Hugging Face models, PEFT and the Trainer."""

import copy
import pickle
import runpy
import sys
from pathlib import Path

import pytest
import torch

import fused_wgrad as fw

from helpers import BF16, assert_matches, assert_norm, exact_norm, product, randn

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def build(name):
    if name == "llama":
        config = transformers.LlamaConfig(**SIZES, intermediate_size=48, use_cache=False)
        return transformers.LlamaForCausalLM(config)
    if name == "bert":
        return transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, intermediate_size=48))
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, use_cache=False))


def assert_like_stock(stock, fused, device, attached):
    if attached:
        fw.attach_main_grads(fused.parameters())
    first, last = torch.randint(99, (2, 3, 10), device=device)
    for model in (stock, fused):
        torch.manual_seed(1)  # for dropout
        model(input_ids=first, labels=first).loss.backward()
        with fw.track_norm(model.parameters()) as norm:
            model(input_ids=last, labels=last).loss.backward()
    expected = [parameter.grad for parameter in stock.parameters()]
    found = [getattr(parameter, "main_grad", parameter.grad) for parameter in fused.parameters()]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
    assert_norm(norm.total, exact_norm(g for g in expected if g is not None), rtol=1e-5)


@pytest.mark.parametrize("name", ["llama", "bert", "gpt2"])
@pytest.mark.parametrize("mode", ["grad", "main_grad, checkpointed"])
def test_models_have_stocks_gradients(device, name, mode, capsys):
    stock = build(name).to(device)
    fused = fw.convert(copy.deepcopy(stock), verbose=True)
    report = capsys.readouterr().out.splitlines()
    assert len(report) == {"llama": 17, "bert": 17, "gpt2": 12}[name]
    assert all(line.endswith(": converted") for line in report)
    if mode != "grad":
        fused.gradient_checkpointing_enable()
    assert_like_stock(stock, fused, device, attached=mode != "grad")


@pytest.mark.parametrize("fuse_compiled", [False, True])
def test_a_compiled_llama_has_stocks_gradients(device, fuse_compiled):
    stock = build("llama").to(device)
    fused = fw.convert(copy.deepcopy(stock), fuse_compiled=fuse_compiled)
    torch.compiler.reset()
    fused.compile(fullgraph=True, backend="aot_eager")
    assert_like_stock(stock, fused, device, attached=fuse_compiled)


@pytest.mark.parametrize("mode", ["eager", "hooked", "compiled"])
def test_conv1d_accumulates_in_fp32(device, mode):
    layer = fw.convert(transformers.Conv1D(32, 64).to(device))
    layer = pickle.loads(pickle.dumps(layer))
    assert isinstance(layer, transformers.Conv1D)
    fw.attach_main_grads(layer.parameters())
    if mode == "hooked":
        layer.weight.register_hook(lambda gradient: gradient)
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if mode == "compiled" else layer
    inputs, grad_outputs = (randn(2, 3, 20, n, dtype=BF16, device=device) for n in (64, 32))
    for input, grad_output in zip(inputs, grad_outputs, strict=True):
        with torch.autocast(device, BF16):
            output = run(input)
        output.backward(grad_output)
    assert_matches(layer.weight.main_grad, product(inputs, grad_outputs).T)
    assert_matches(layer.bias.main_grad, grad_outputs.double().sum((0, 1, 2)))


@pytest.mark.parametrize(("name", "convert_first"), [("llama", False), ("gpt2", True)])
def test_lora(device, name, convert_first):
    peft = pytest.importorskip("peft")
    stock, models = build(name), []
    for model in (stock, copy.deepcopy(stock)):
        if convert_first and model is not stock:
            fw.convert(model)
        torch.manual_seed(2)
        config = peft.LoraConfig(init_lora_weights=False, fan_in_fan_out=name == "gpt2")
        models.append(peft.get_peft_model(model, config).to(device))
    assert_like_stock(models[0], fw.convert(models[1]), device, attached=convert_first)


@pytest.mark.parametrize("master_weights", [False, True])
def test_the_trainer_reaches_stocks_weights(device, master_weights, tmp_path):
    pytest.importorskip("accelerate").state.AcceleratorState._reset_state(True)
    stock = build("llama").to(device)
    fused, initial = fw.convert(copy.deepcopy(stock)), stock.lm_head.weight.detach().clone()
    data = [{"input_ids": row, "labels": row} for row in torch.randint(99, (12, 10))]
    for model in (stock, fused):
        optimizer, max_grad_norm = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9), 0.5
        if master_weights and model is fused:
            fw.attach_main_grads(model.parameters())
            optimizer = fw.MasterWeights(optimizer)
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            num_train_epochs=1,
            max_grad_norm=max_grad_norm,
            use_cpu=device == "cpu",
            report_to=[],
            disable_tqdm=True,
        )
        transformers.Trainer(
            model, arguments, train_dataset=data, optimizers=(optimizer, None)
        ).train()
    torch.testing.assert_close(fused.state_dict(), stock.state_dict(), rtol=1e-4, atol=1e-5)
    assert not torch.allclose(fused.lm_head.weight, initial, atol=1e-3)


@pytest.mark.skipif(
    torch.cuda.is_available(), reason="downloads distilgpt2, so is left to CPU runs"
)
@pytest.mark.parametrize(("precision", "tolerance"), [("", 1e-3), ("--bf16", 0.1)])
def test_the_example_follows_stocks_loss(monkeypatch, capsys, precision, tolerance):
    options = f"--compare --steps 3 --micro-batches 2 --batch 1 --length 16 {precision}"
    monkeypatch.setattr(sys, "argv", ["finetune.py", *options.split()])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "finetune.py"), run_name="__main__")
    rows = [line.split("\t") for line in capsys.readouterr().out.splitlines()[-3:]]
    fused, stock = ([float(row[column]) for row in rows] for column in (1, 2))
    assert fused == pytest.approx(stock, abs=tolerance)
