"""For torchrun. The first model and optimizer are made before there is a process group."""

import math
import sys

import accelerate
import lightning
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

import fused_wgrad as fw

import whole_numbers as exact
from helpers import exact_norm

RANKS, STEPS = 2, 3
ROWS = [
    {"ids": ids, "target": target}
    for replica in range(RANKS)
    for batch in exact.batches(replica)
    for ids, target in zip(*batch, strict=True)
]
NORM = exact_norm(exact.exact_gradients(RANKS).values()) / exact.MICRO_BATCHES


class WithLoss(exact.Model):
    def forward(self, ids, target):
        return {"loss": exact.loss_of(super().forward(ids), target)}


def checked_optimizer(kind, model):
    """Each step sees all the rows, and leaves the weights whole numbers."""
    optimizer = exact.new_optimizer(kind, model.parameters())
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.max_norm = math.inf  # so that the step leaves the gradients as they are
    optimizer.checked = []
    optimizer.register_step_post_hook(
        lambda *_: optimizer.checked.append(
            exact.assert_exact(model, RANKS, 1 / exact.MICRO_BATCHES)
        )
    )
    return optimizer


def under_the_trainer(kind, folder):
    model = fw.convert(WithLoss().bfloat16())
    optimizer = checked_optimizer(kind, model)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=exact.MICRO_BATCHES,
        max_grad_norm=2 * NORM,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        ddp_backend="gloo",
        report_to=[],
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=ROWS, optimizers=(optimizer, None)
    )
    trainer.train()
    assert isinstance(trainer.model_wrapped, DistributedDataParallel)
    assert abs(trainer.state.log_history[0]["grad_norm"] / NORM - 1) < 1e-5
    return optimizer


def under_lightning(kind, folder):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = fw.convert(WithLoss())

        def training_step(self, batch):
            assert isinstance(self.trainer.model, DistributedDataParallel)
            return self.model(**batch)

        def configure_optimizers(self):
            return checked_optimizer(kind, self.model)

    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy="ddp",
        precision="bf16-true",
        max_epochs=STEPS,
        accumulate_grad_batches=exact.MICRO_BATCHES,
        default_root_dir=folder,
        barebones=True,
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(ROWS, batch_size=2))
    return trainer.optimizers[0]


def under_accelerates_fsdp(kind, folder):
    """It shards after the optimizer is made, and swaps the parameters there."""
    accelerator = accelerate.Accelerator(cpu=True)
    state = accelerator.state  # by itself it offers FSDP2 only on an accelerator
    state.distributed_type = accelerate.DistributedType.FSDP
    state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=["Block"],
        cpu_ram_efficient_loading=False,
    )
    model = fw.convert(WithLoss().bfloat16())
    optimizer = checked_optimizer(kind, model)
    model, prepared = accelerator.prepare(model, optimizer)
    assert isinstance(model.blocks[0], FSDPModule)
    for _ in range(STEPS):
        for batch in exact.batches(dist.get_rank()):
            accelerator.backward(model(*batch)["loss"] / exact.MICRO_BATCHES)
        prepared.step()
        prepared.zero_grad()
    return optimizer


if __name__ == "__main__":
    for train in (under_the_trainer, under_lightning, under_accelerates_fsdp):
        for kind in exact.OPTIMIZERS:
            optimizer = train(kind, sys.argv[1])
            assert len(optimizer.checked) == STEPS
            assert abs(optimizer.grad_norm / NORM - 1) < 1e-5
            print(f"{train.__name__}, {kind}: gradients were exact", flush=True)
    dist.barrier()
    dist.destroy_process_group()
