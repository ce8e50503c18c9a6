"""For torchrun: TRL's SFT with `configure_trainer`, under DDP and FSDP2."""

import functools
import sys
from pathlib import Path

import accelerate
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

import trainers

under_ddp = functools.partial(trainers.sft, ddp_backend="gloo")


def under_fsdp(model, folder):
    """By itself, accelerate offers FSDP2 only on an accelerator."""
    accelerate.state.AcceleratorState._reset_state()
    trainer = under_ddp(model, folder)
    trainer.is_fsdp_enabled, state = True, trainer.accelerator.state
    state.distributed_type = accelerate.DistributedType.FSDP
    state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        cpu_ram_efficient_loading=False,
        state_dict_type="SHARDED_STATE_DICT",
    )
    return trainer


if __name__ == "__main__":
    for make, wrapper, bits in (
        (under_ddp, DistributedDataParallel, 32),
        (under_fsdp, FSDPModule, 32),
        (under_fsdp, FSDPModule, 8),
    ):
        folder = Path(sys.argv[1], f"{wrapper.__name__}-{bits}")
        trainer = trainers.check_follows_stock_and_resumes(make, folder, state_bits=bits)
        assert isinstance(trainer.model_wrapped, wrapper)
        print(f"{wrapper.__name__}: followed stock", flush=True)
    dist.barrier()
    dist.destroy_process_group()
