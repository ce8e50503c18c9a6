"""For torchrun: `convert` alone under each stage of ZeRO gives stock's gradients."""

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_grad

import fused_wgrad as fw

import whole_numbers as exact


def gradients(model, stage, new_optimizer=torch.optim.AdamW):
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": exact.MICRO_BATCHES,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage},
        "zero_allow_untested_optimizer": True,
    }
    optimizer = new_optimizer(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for ids, target in exact.batches(dist.get_rank()):
        engine.backward(exact.loss_of(engine(ids), target))
        if engine.is_gradient_accumulation_boundary():
            found = [safe_get_full_grad(parameter).clone() for parameter in model.parameters()]
        engine.step()
    return found


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for stage in (1, 2, 3):
        expected = gradients(exact.Model().bfloat16(), stage)
        model = fw.convert(exact.Model().bfloat16())
        with fw.report(model) as report:
            found = gradients(model, stage)
        for ours, stock in zip(found, expected, strict=True):
            assert stock.any()
            torch.testing.assert_close(ours, stock, rtol=0, atol=2**-6 * stock.abs().max())
        assert report.fused_share > 0.98
        with pytest.raises(ValueError, match="Set gradient_clipping"):
            gradients(exact.Model().bfloat16(), stage, lambda p: fw.AdamW(p, max_norm=1.0))
        print(f"stage {stage} matched, and fused {report.fused_share:.0%}", flush=True)
    dist.barrier()
    dist.destroy_process_group()
