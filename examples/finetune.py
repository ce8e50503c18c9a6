"""Fine-tunes a pretrained Hugging Face language model, with bf16 weights and a fused loss.

python examples/finetune.py HuggingFaceTB/SmolLM2-135M-Instruct --text book.txt --compare

Stock PyTorch, for the comparison, keeps fp32 weights and runs under autocast. Few CPUs are fast in
bf16, so without a GPU both use fp32 unless you pass --bf16.
"""

import argparse
import contextlib
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fused_wgrad as fw

LEARNING_RATE, MAX_NORM = 5e-5, 1.0


def finetune(arguments: argparse.Namespace, fused: bool) -> list[float]:
    """The loss at each step."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    bf16 = arguments.bf16 or device == "cuda"
    # Casting afterwards would round buffers too, such as rotary frequencies.
    dtype = torch.bfloat16 if bf16 else torch.float32
    model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
    model.to(device).train()
    optimizer: torch.optim.Optimizer
    if fused:
        fw.convert(model, fuse_loss=True)
        optimizer = fw.AdamW(model.parameters(), lr=LEARNING_RATE, max_norm=MAX_NORM)
    else:
        model.float()  # from the same rounded weights
        optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)

    # Without a file, the model learns Python from a module of the standard library.
    text = (arguments.text or Path(contextlib.__file__)).read_text(encoding="utf-8")
    tokens = torch.tensor(
        AutoTokenizer.from_pretrained(arguments.model).encode(text, verbose=False)
    )
    if len(tokens) < arguments.length:
        raise SystemExit(f"The text has {len(tokens)} tokens: --length needs {arguments.length}.")
    windows = tokens.unfold(0, arguments.length, 1)

    losses = []
    for _ in range(arguments.steps):
        total = torch.zeros((), device=device)
        for starts in torch.randint(len(windows), (arguments.micro_batches, arguments.batch)):
            batch = windows[starts].to(device)
            with torch.autocast(device, torch.bfloat16, enabled=bf16 and not fused):
                loss = model(input_ids=batch, labels=batch).loss / arguments.micro_batches
            loss.backward()
            total += loss.detach()
        if not fused:
            torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(float(total))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2", help="name or folder")
    parser.add_argument("--text", type=Path, help="a text file to learn")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--micro-batches", type=int, default=4)
    parser.add_argument("--batch", type=int, default=2, help="sequences in a micro-batch")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    parser.add_argument("--bf16", action="store_true", help="use bf16 on a CPU too")
    parser.add_argument("--compare", action="store_true", help="also train with stock PyTorch")
    arguments = parser.parse_args()

    curves = {"fused": finetune(arguments, fused=True)}
    if arguments.compare:
        curves["stock"] = finetune(arguments, fused=False)
    print("step", *curves, sep="\t")
    for step, losses in enumerate(zip(*curves.values(), strict=True)):
        print(step, *(f"{loss:.4f}" for loss in losses), sep="\t")


if __name__ == "__main__":
    main()
