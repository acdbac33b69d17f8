"""What `forward` changes besides tensors in place: `torch.export` drops all of it silently."""
