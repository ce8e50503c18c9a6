"""The real Trainer and Lightning, on two ranks."""

from pathlib import Path

from set_ups import torchrun


def test_the_trainer_and_lightning_add_ddp_themselves(tmp_path):
    script = Path(__file__).with_name("under_trainers.py")
    output = torchrun(2, script, tmp_path, needs=["transformers", "accelerate", "lightning"])
    assert output.count("gradients were exact") == 2 * 4
