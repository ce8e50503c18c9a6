"""The real Trainer, Lightning and accelerate, on two ranks."""

from pathlib import Path

from set_ups import torchrun


def test_frameworks_add_ddp_or_fsdp_themselves(tmp_path):
    script = Path(__file__).with_name("under_trainers.py")
    output = torchrun(2, script, tmp_path, needs=["transformers", "accelerate", "lightning"])
    assert output.count("gradients were exact") == 2 * 6
