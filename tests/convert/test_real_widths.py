"""One layer of each family, at the widths of its released model."""

import pytest
import torch
from small_models import batch

import fused_wgrad as fw

from helpers import BF16, FP32

transformers = pytest.importorskip("transformers")


REAL_WIDTHS = {
    "llama": {},
    "gemma": {},
    "falcon": {},
    "qwen3_moe": {},
    "mixtral": {},
    "gpt_oss": {"num_local_experts": 32},
}


@pytest.mark.huge
@pytest.mark.parametrize("name", REAL_WIDTHS)
def test_the_share_at_real_widths(name):
    config = transformers.AutoConfig.for_model(name, num_hidden_layers=1, **REAL_WIDTHS[name])
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=BF16)
    fw.convert(model, grad_dtype=FP32, fuse_loss=True)
    with fw.report(model) as report:
        model(**batch("cuda")).loss.backward()
    assert report.fused_share > 0.99
