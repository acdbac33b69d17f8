"""The host's visitors. It has none for layers, softmax, or ops where NumPy differs from PyTorch."""
