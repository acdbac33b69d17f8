"""Quantization: the groups that backends claim, and the schemes that `quantize=` applies."""
