"""Trains a small Llama with FSDP2, compiled blocks and activation checkpointing.

    torchrun --nproc-per-node 4 examples/fsdp.py --checkpoint saved --steps 10
    torchrun --nproc-per-node 2 examples/fsdp.py --checkpoint saved --steps 20

The second run resumes the first. It takes a GPU for each rank if there are enough, and otherwise
the CPU. Needs transformers.
"""

import argparse
import contextlib
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fused_wgrad as fw

VOCABULARY, SEQUENCE = 256, 64
SEQUENCES_A_STEP = 8  # over all ranks, so that their number does not change the result


def build(arguments: argparse.Namespace, device: str) -> Any:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=arguments.width,
        intermediate_size=4 * arguments.width,
        num_hidden_layers=arguments.layers,
        num_attention_heads=4,
        use_cache=False,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    fw.convert(model, grad_dtype=torch.float32, fuse_loss=True)
    mesh, blocks = init_device_mesh(device, (dist.get_world_size(),)), model.model.layers
    for index, block in enumerate(blocks):
        block.compile(fullgraph=True, backend=arguments.backend)
        blocks[index] = fully_shard(checkpoint_wrapper(block), mesh=mesh)
    return fully_shard(model, mesh=mesh)


def micro_batches(step: int, device: str) -> torch.Tensor:
    """This rank's sequences, each of which counts upwards from a random token."""
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(VOCABULARY, (SEQUENCES_A_STEP, 1, 1), generator=generator)
    sequences = (starts + torch.arange(SEQUENCE)) % VOCABULARY
    return sequences[dist.get_rank() :: dist.get_world_size()].to(device)


def train_step(model: Any, optimizer: fw.AdamW, batches: torch.Tensor) -> float:
    total = torch.zeros((), device=batches.device)
    for index, batch in enumerate(batches):
        model.set_requires_gradient_sync(index == len(batches) - 1)
        loss = model(input_ids=batch, labels=batch).loss / len(batches)
        loss.backward()
        total += loss.detach()
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(total)
    return float(total) / dist.get_world_size()


def save(model: Any, optimizer: fw.AdamW, steps: int, folder: Path) -> None:
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state, "steps": steps}, checkpoint_id=folder)


def resume(model: Any, optimizer: fw.AdamW, folder: Path) -> int:
    """Returns the number of steps taken so far."""
    weights, state = get_state_dict(model, optimizer)
    saved: dict[str, Any] = {"model": weights, "optimizer": state, "steps": 0}
    dcp.load(saved, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    return saved["steps"]


def say(text: object) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from and to save in")
    parser.add_argument("--steps", type=int, default=10, help="in all, those resumed included")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--backend", default="inductor", help="of torch.compile")
    arguments = parser.parse_args()
    if "WORLD_SIZE" not in os.environ or SEQUENCES_A_STEP % int(os.environ["WORLD_SIZE"]):
        parser.error("start this with torchrun, on 1, 2, 4 or 8 ranks")
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = "cuda" if has_gpus else "cpu"
    if has_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_gpus else "gloo")

    model = build(arguments, device)
    optimizer = fw.AdamW(model.parameters(), lr=3e-3, max_norm=1.0)
    first = 0
    if arguments.checkpoint is not None and (arguments.checkpoint / ".metadata").exists():
        first = resume(model, optimizer, arguments.checkpoint)
        say(f"Resumed after step {first}, on {dist.get_world_size()} ranks")
    for step in range(first, arguments.steps):
        with fw.report(model) if step == first else contextlib.nullcontext() as report:
            loss = train_step(model, optimizer, micro_batches(step, device))
        if report is not None:
            say(report)
        say(f"step {step + 1}: loss {loss:.4f}, gradient norm {optimizer.grad_norm:.4f}")
    if arguments.checkpoint is not None:
        save(model, optimizer, max(first, arguments.steps), arguments.checkpoint)
        say(f"Saved in {arguments.checkpoint}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
