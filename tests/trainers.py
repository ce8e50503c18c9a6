"""Short runs of Hugging Face's and TRL's trainers, with stock fp32 beside ours."""

import torch
import transformers
import trl
from datasets import Dataset

import fused_wgrad as fw

from helpers import BF16

STEPS = 4
PROMPTS = [f"{n} plus one is" for n in range(10, 42)]
ANSWERS = [f" {n + 1}." for n in range(10, 42)]


def llama(dtype=BF16):
    """The same values in every dtype."""
    torch.manual_seed(0)
    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.LlamaConfig(vocab_size=384, initializer_range=0.1, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.load_state_dict({name: value.bfloat16() for name, value in model.state_dict().items()})
    return model


def settings(folder, **changes):
    return {
        "output_dir": str(folder),
        "max_steps": STEPS,
        "save_steps": STEPS // 2,
        "logging_steps": 1,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "learning_rate": 3e-3,
        "max_grad_norm": 0.5,
        "bf16": False,
        "use_cpu": not torch.cuda.is_available(),
        "report_to": [],
        "disable_tqdm": True,
    } | changes


def sft(model, folder, **changes):
    return trl.SFTTrainer(
        model,
        trl.SFTConfig(**settings(folder, **changes)),
        train_dataset=Dataset.from_dict({"prompt": PROMPTS, "completion": ANSWERS}),
        processing_class=transformers.ByT5Tokenizer(),
    )


def dpo(model, folder, **changes):
    pairs = {"prompt": PROMPTS, "chosen": ANSWERS, "rejected": [" no"] * len(PROMPTS)}
    return trl.DPOTrainer(
        model,
        llama(model.dtype),
        trl.DPOConfig(**settings(folder, **changes)),
        train_dataset=Dataset.from_dict(pairs),
        processing_class=transformers.ByT5Tokenizer(),
    )


def grpo(model, folder, **changes):
    def low_ids(completion_ids, **_):
        return [-sum(ids) / 384 for ids in completion_ids]

    return trl.GRPOTrainer(
        model,
        low_ids,
        trl.GRPOConfig(**settings(folder, **changes), num_generations=4, max_completion_length=2),
        train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
        processing_class=transformers.ByT5Tokenizer(),
    )


def logged(trainer, name):
    return torch.tensor([entry[name] for entry in trainer.state.log_history if name in entry])


def masters(trainer):
    found = (trainer.optimizer.optimizer.master(p) for p in trained(trainer))
    return [getattr(master, "full_tensor", master.cpu)() for master in found]


def trained(trainer):
    return [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]


def check_follows_stock_and_resumes(make, folder, dtype=BF16, tolerance=0.03, state_bits=32):
    """`make(model, folder)` gives a trainer."""
    stock = make(llama(torch.float32), folder / "stock")
    stock.train()
    ours = fw.configure_trainer(make(llama(dtype), folder / "ours"), state_bits=state_bits)
    with fw.report(ours.model) as report:
        ours.train()
    assert report.fused_share > 0.6  # TRL multiplies by the head's weight itself
    assert logged(stock, "grad_norm").max() > stock.args.max_grad_norm
    for name in ("loss", "grad_norm", "learning_rate"):
        expected = logged(stock, name)
        torch.testing.assert_close(logged(ours, name), expected, rtol=tolerance, atol=1e-6)
    resumed = fw.configure_trainer(make(llama(dtype), folder / "resumed"), state_bits=state_bits)
    resumed.train(str(folder / "ours" / f"checkpoint-{STEPS // 2}"))
    torch.testing.assert_close(masters(resumed), masters(ours), rtol=0, atol=0)
    head = resumed.optimizer.optimizer.state[resumed.model.lm_head.weight]
    assert ("exp_avg_8bit" in head) == (state_bits == 8)
    return ours
