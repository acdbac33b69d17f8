"""`torch.compile(model, backend="offramp")`, which PyTorch finds through an entry point."""
