"""Writes programs for ExecuTorch's runtime, with the `executorch` package as a library."""
