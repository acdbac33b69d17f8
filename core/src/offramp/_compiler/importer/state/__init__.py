"""Handles the side effects of `forward` that `torch.export` drops. Start at `tracing`."""
