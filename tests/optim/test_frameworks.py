"""The real Trainer, accelerate and Lightning, with their own clipping and logging."""

import copy

import pytest
import torch
from torch.utils.data import DataLoader

import fused_wgrad as fw

from helpers import exact_norm, randn
from optimizers import assert_same, both, loss_of, masters, network


def record_norms(optimizer, model):
    """The norm of the gradients that each step is given, measured as the step ends."""
    norms = []
    optimizer.register_step_post_hook(
        lambda *_: norms.append(exact_norm(p.grad for p in model.parameters()))
    )
    return norms


def llama(transformers):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.2,  # so that the gradients are long enough to be clipped
    )
    return fw.convert(transformers.LlamaForCausalLM(config).bfloat16())


@both
def test_the_trainer_clips_logs_and_resumes(device, build, tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (32, 12))]

    def run(checkpoint=None):
        model = llama(transformers)  # on the CPU: the Trainer moves it after we have seen it
        optimizer = build(model.parameters(), lr=0.01)
        norms = record_norms(optimizer, model)
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=4,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            save_steps=2,
            logging_steps=1,
            use_cpu=device == "cpu",
            report_to=[],
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=rows, optimizers=(optimizer, None)
        )
        trainer.train(checkpoint)
        return masters(model, optimizer), norms, trainer.state.log_history[:4]

    weights, norms, log = run()
    assert norms == pytest.approx([1.0] * 4)
    assert all(entry["grad_norm"] > 1.01 for entry in log)
    resumed, norms, _ = run(str(tmp_path / "checkpoint-2"))
    assert len(norms) == 2
    assert_same(resumed, weights)


@both
def test_accelerate_accumulates_clips_and_resumes(device, build, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    start, inputs = network(), randn(8, 6, 8, device=device)

    def run(first):
        accelerator = accelerate.Accelerator(cpu=device == "cpu", gradient_accumulation_steps=2)
        model = copy.deepcopy(start)
        ours = build(model.parameters(), lr=0.01)
        norms = record_norms(ours, model)
        model, optimizer = accelerator.prepare(model, ours)
        if first:
            accelerator.load_state(tmp_path)
        for index in range(first, len(inputs)):
            if index == 4 and not first:
                accelerator.save_state(tmp_path)
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, inputs[index]))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        return masters(model, ours), norms

    weights, norms = run(first=0)
    assert norms == pytest.approx([0.1] * 4, rel=1e-4)
    assert_same(run(first=4)[0], weights)


@pytest.fixture(autouse=True)
def accelerate_forgets_its_device():
    state = pytest.importorskip("accelerate.state")
    state.AcceleratorState._reset_state(reset_partial_state=True)
    yield
    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()


@both
@pytest.mark.filterwarnings("ignore:.*(num_workers|GPU available|LeafSpec|tensorboardX|dirpath)")
def test_lightning_clips_and_resumes(device, build, tmp_path):
    lightning = pytest.importorskip("lightning")
    start, data = network(dtype=torch.float32), DataLoader(randn(24, 8), batch_size=6)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = copy.deepcopy(start)

        def training_step(self, batch, _):
            self.log("loss", loss := loss_of(self.model, batch))
            return loss

        def configure_optimizers(self):
            self.ours = build(self.parameters(), lr=0.01)
            self.norms = record_norms(self.ours, self)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(self.ours, 0.5)
            return [self.ours], [scheduler]

    def run(epochs, checkpoint=None):
        trainer = lightning.Trainer(
            accelerator=device,
            devices=1,
            precision="bf16-true",
            max_epochs=epochs,
            accumulate_grad_batches=2,
            gradient_clip_val=0.1,
            default_root_dir=tmp_path,
            log_every_n_steps=1,
        )
        trainer.fit(module := Module(), data, ckpt_path=checkpoint)
        return module, trainer.checkpoint_callback.best_model_path

    whole, _ = run(2)
    assert whole.norms == pytest.approx([0.1] * 4, rel=1e-4)
    resumed, _ = run(2, checkpoint=run(1)[1])
    assert len(resumed.norms) == 2
    assert_same(masters(resumed, resumed.ours), masters(whole, whole.ours))
