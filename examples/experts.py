"""Trains a small mixture of experts with `GroupedLinear`, on data that no single expert can fit."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fused_wgrad as fw

EXPERTS, WIDTH, TOKENS, STEPS = 4, 32, 512, 200


class MixtureOfExperts(nn.Module):
    """Sends each token to one expert."""

    def __init__(self) -> None:
        super().__init__()
        self.router = fw.Linear(WIDTH, EXPERTS)
        self.up = fw.GroupedLinear(EXPERTS, WIDTH, 4 * WIDTH)
        self.down = fw.GroupedLinear(EXPERTS, 4 * WIDTH, WIDTH)

    def forward(self, tokens: Tensor) -> Tensor:
        weights, choices = self.router(tokens).softmax(-1).max(-1)
        order = choices.argsort()
        offs = F.one_hot(choices, EXPERTS).sum(0).cumsum(0)  # stays on the device
        by_expert = self.down(F.gelu(self.up(tokens[order], offs)), offs)
        return by_expert[order.argsort()] * weights[:, None]


def train(device: str) -> list[float]:
    torch.manual_seed(0)
    # Tokens gather around a few centres, and each centre has a linear map of its own.
    centres = 2 * torch.randn(EXPERTS, WIDTH, device=device)
    maps = torch.randn(EXPERTS, WIDTH, WIDTH, device=device) / WIDTH**0.5
    model = MixtureOfExperts().to(device, torch.bfloat16)
    optimizer = fw.AdamW(model.parameters(), lr=1e-2, max_norm=1.0)
    losses = []
    for _ in range(STEPS):
        kinds = torch.randint(EXPERTS, (TOKENS,), device=device)
        noise = torch.randn(TOKENS, WIDTH, device=device)
        targets = torch.einsum("ti,tio->to", noise, maps[kinds])
        loss = F.mse_loss(model((centres[kinds] + noise).bfloat16()).float(), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


if __name__ == "__main__":
    for step, loss in enumerate(train("cuda" if torch.cuda.is_available() else "cpu"), 1):
        if step == 1 or step % 25 == 0:
            print(f"step {step:3}   loss {loss:.4f}")
