"""The real Trainer, Lightning and accelerate, on two ranks."""

from pathlib import Path

from set_ups import torchrun


def test_frameworks_add_ddp_or_fsdp_themselves(tmp_path):
    script = Path(__file__).with_name("under_trainers.py")
    output = torchrun(2, script, tmp_path, needs=["transformers", "accelerate", "lightning"])
    assert output.count("gradients were exact") == 2 * 6


def test_configured_sft_follows_stock_fp32_and_resumes(tmp_path):
    script = Path(__file__).with_name("sft_on_ranks.py")
    assert torchrun(2, script, tmp_path, needs=["trl"]).count("followed stock") == 2 * 3


def test_convert_alone_gives_stocks_gradients_under_zero():
    output = torchrun(2, Path(__file__).with_name("under_deepspeed.py"), needs=["deepspeed"])
    assert output.count("matched, and fused") == 2 * 3
