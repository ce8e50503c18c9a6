"""`configure_trainer`, on Hugging Face's Trainer and on TRL's."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import fused_wgrad as fw

from helpers import BF16, FP32

transformers = pytest.importorskip("transformers")
state = pytest.importorskip("accelerate.state")

IDS = torch.arange(32 * 6).view(32, 6) * 7 % 61


@pytest.fixture(autouse=True)
def accelerate_forgets_its_settings():
    yield
    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()


def llama(dtype=BF16):
    torch.manual_seed(0)
    sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.LlamaConfig(vocab_size=64, initializer_range=0.3, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def trainer_of(model, folder, device="cpu", kind=transformers.Trainer, given=None, **changes):
    settings = dict(max_steps=4, save_steps=2, logging_steps=1, per_device_train_batch_size=2)
    settings |= dict(gradient_accumulation_steps=2, learning_rate=0.01, use_cpu=device == "cpu")
    arguments = transformers.TrainingArguments(str(folder), report_to=[], **settings | changes)
    rows = [{"input_ids": row, "labels": row} for row in IDS]
    return kind(model, arguments, train_dataset=rows, **given or {})


def norms(trainer):
    return [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]


@pytest.mark.parametrize("max_grad_norm", [0.1, 0.0])
def test_it_trains_as_stock_does_with_the_trainers_settings(device, max_grad_norm, tmp_path):
    # With so large an epsilon, the update depends on the clipping.
    settings = dict(adam_beta1=0.7, adam_beta2=0.8, adam_epsilon=0.01, weight_decay=0.5)
    stock, ours = (
        trainer_of(llama(FP32), tmp_path, device, max_grad_norm=max_grad_norm, **settings)
        for _ in range(2)
    )
    assert fw.configure_trainer(ours) is ours
    ours.accelerator.clip_grad_norm_ = None  # the only norm is the optimizer's
    stock.train()
    ours.train()
    assert type(ours.optimizer.optimizer) is fw.AdamW
    assert min(norms(stock)) > 0.1
    assert norms(ours) == pytest.approx(norms(stock), rel=1e-4)
    assert_close(ours.model.state_dict(), stock.model.state_dict(), rtol=1e-4, atol=1e-5)


def test_it_unscales_before_it_clips_and_logs(tmp_path):
    plain, scaled = (fw.configure_trainer(trainer_of(llama(FP32), tmp_path)) for _ in range(2))
    scaled.accelerator.scaler = torch.amp.GradScaler("cpu", 256.0)  # as fp16=True on a GPU
    plain.train()
    scaled.train()
    assert norms(scaled) == pytest.approx(norms(plain), rel=1e-5)


def test_a_step_that_the_scaler_skips_logs_no_finite_norm(tmp_path):
    trainer = fw.configure_trainer(trainer_of(llama(FP32), tmp_path, max_steps=2))
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 3e38, backoff_factor=1e-36)
    trainer.train()
    assert list(map(math.isfinite, norms(trainer))) == [False, True]


def test_each_model_of_model_init_is_converted(tmp_path):
    trainer = trainer_of(None, tmp_path, given={"model_init": lambda: llama()})
    fw.configure_trainer(trainer, fuse_compiled=False)
    for _ in range(2):
        trainer.train()
        assert type(trainer.model.lm_head) is fw.Linear
        assert not trainer.model.lm_head._fuses_compiled
        assert trainer.model.lm_head.weight in trainer.optimizer.state


def test_a_subclass_keeps_its_groups(tmp_path):
    class HeadOnly(transformers.Trainer):
        def create_optimizer(self):
            head, rest = self.model.lm_head.parameters(), self.model.model.parameters()
            self.optimizer = torch.optim.AdamW([{"params": head}, {"params": rest, "lr": 0.0}], 0.1)

    trainer = fw.configure_trainer(trainer_of(llama(), tmp_path, kind=HeadOnly))
    trainer.train()
    assert_close(trainer.model.model.state_dict(), llama().model.state_dict(), rtol=0, atol=0)
    assert not torch.equal(trainer.model.lm_head.weight, llama().lm_head.weight)


def test_a_subclass_may_train_a_parameter_outside_the_model(tmp_path):
    class WithTemperature(transformers.Trainer):
        def create_optimizer(self):
            if self.optimizer is None:
                temperature = torch.nn.Parameter(torch.ones(()))
                super().create_optimizer().add_param_group({"params": [temperature]})

    stock, ours = (
        trainer_of(llama(FP32), tmp_path, kind=WithTemperature, adam_epsilon=0.01) for _ in range(2)
    )
    for trainer in (stock, fw.configure_trainer(ours)):
        trainer.create_optimizer()
        trainer.lr_scheduler = torch.optim.lr_scheduler.StepLR(trainer.optimizer, 1)
        trainer.train()
    assert_close(ours.model.state_dict(), stock.model.state_dict(), rtol=1e-4, atol=1e-5)


def test_the_options_of_an_earlier_convert_stay_unless_they_are_given(tmp_path):
    model = fw.convert(llama(), fuse_loss=True)
    mlp = fw.convert(model.model.layers[0].mlp, fp8=True)
    fw.configure_trainer(trainer_of(model, tmp_path)).train()
    assert model(input_ids=IDS, labels=IDS).logits is None
    assert [m for m in model.modules() if vars(m).get("_fp8")] == list(mlp.children())[:3]
    fw.configure_trainer(trainer_of(model, tmp_path), fuse_loss=False, fp8=False)
    assert model(input_ids=IDS, labels=IDS).logits is not None and not mlp.up_proj._fp8
    fw.configure_trainer(trainer_of(fw.convert(model, fuse_compiled=False), tmp_path))
    assert not mlp.up_proj._fuses_compiled


@pytest.mark.parametrize("in_the_same_trainer", [False, True])
def test_16_bit_adapters_still_train_after_a_resume(in_the_same_trainer, tmp_path):
    peft = pytest.importorskip("peft")

    def new_trainer():
        config = peft.LoraConfig(target_modules=["q_proj"])
        model = peft.get_peft_model(llama(), config, autocast_adapter_dtype=False)
        return fw.configure_trainer(trainer_of(model, tmp_path))

    def adapters(trainer):
        return [p.detach().float().clone() for p in trainer.model.parameters() if p.requires_grad]

    (first := new_trainer()).train()
    expected = adapters(first)
    resumed = first if in_the_same_trainer else new_trainer()
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert_close(adapters(resumed), expected, rtol=0.02, atol=1e-3)


def refused(trainer, message, **options):
    with pytest.raises(ValueError, match=message):
        fw.configure_trainer(trainer, **options)
    assert type(trainer) is transformers.Trainer
    assert type(trainer.model.lm_head) is torch.nn.Linear


def test_what_cannot_be_served_is_refused_before_anything_changes(tmp_path):
    model = llama()
    refused(trainer_of(model, tmp_path, optim="adafactor"), "optim is 'adafactor'")
    refused(trainer_of(model, tmp_path), "state_bits is 4", state_bits=4)
    refused(trainer_of(model, tmp_path), "grad_dtype", grad_dtype=BF16)
    for given in (
        {"optimizers": (torch.optim.AdamW(model.parameters()), None)},
        {"optimizer_cls_and_kwargs": (fw.AdamW, {})},
    ):
        refused(trainer_of(model, tmp_path, given=given), "has an optimizer already")
    trainer = trainer_of(model, tmp_path)
    trainer.is_fsdp_enabled = True
    trainer.accelerator.state.fsdp_plugin = SimpleNamespace(fsdp_version=1)
    refused(trainer, "FSDP1. Use FSDP2")
    trainer.is_deepspeed_enabled = True
    refused(trainer, "DeepSpeed")
    with pytest.raises(TypeError, match=r"expected a transformers\.Trainer"):
        fw.configure_trainer(model)


def test_an_optimizer_that_turns_up_later_is_refused(tmp_path):
    class WithSGD(transformers.Trainer):
        def create_optimizer(self):
            self.optimizer = torch.optim.SGD(self.model.parameters())

    with pytest.raises(ValueError, match="made a SGD"):
        fw.configure_trainer(trainer_of(llama(), tmp_path, kind=WithSGD)).train()
    trainer = fw.configure_trainer(trainer_of(llama(), tmp_path))
    trainer.optimizer = torch.optim.AdamW(trainer.model.parameters())
    with pytest.raises(ValueError, match="has an optimizer already"):
        trainer.train()


@pytest.mark.parametrize("addition", ["scheduler", "hook"])
def test_what_a_subclass_ties_to_torchs_optimizer_is_refused_there(addition, tmp_path):
    def add(trainer, optimizer):
        if addition == "hook":
            optimizer.register_step_post_hook(lambda *_: steps.append(None))
        else:
            trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0)

    class Early(transformers.Trainer):
        def create_optimizer(self):
            add(self, super().create_optimizer())

    class Late(transformers.Trainer):
        def create_scheduler(self, num_training_steps):
            add(self, self.optimizer.optimizer)
            return super().create_scheduler(num_training_steps)

    with pytest.raises(ValueError, match="Add those in create_scheduler"):
        fw.configure_trainer(trainer_of(llama(), tmp_path, kind=Early)).train()
    steps, trainer = [], fw.configure_trainer(trainer_of(llama(), tmp_path, kind=Late))
    trainer.train()
    has_moved = not torch.equal(trainer.model.lm_head.weight, llama().lm_head.weight)
    assert (len(steps), has_moved) == ((4, True) if addition == "hook" else (0, False))


def test_a_subclass_that_clips_in_its_own_way_is_refused(tmp_path):
    class ByValue(transformers.Trainer):
        def _clip_grad_norm(self, model):
            torch.nn.utils.clip_grad_value_(model.parameters(), 0.01)

    with pytest.raises(ValueError, match="ByValue has its own _clip_grad_norm"):
        fw.configure_trainer(trainer_of(llama(), tmp_path, kind=ByValue))


@pytest.mark.parametrize("name, bits", [("sft", 32), ("sft", 8), ("dpo", 32), ("grpo", 32)])
def test_trl_follows_stock_fp32_and_resumes(name, bits, tmp_path):
    pytest.importorskip("trl")
    import trainers

    # In bf16, GRPO would sample other completions than stock.
    options = {"dtype": FP32, "tolerance": 1e-3} if name == "grpo" else {"state_bits": bits}
    trainers.check_follows_stock_and_resumes(getattr(trainers, name), tmp_path, **options)
