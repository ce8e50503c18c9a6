"""What keeps gradients right inside DDP, FSDP2 and Megatron."""

from . import _fsdp as _fsdp  # it listens for fp32 gradients
