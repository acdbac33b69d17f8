"""Offramp inside other systems: `torch.compile`, ExecuTorch and `nn.Module`."""
