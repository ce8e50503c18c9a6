"""The commands of `python -m fused_wgrad`."""
