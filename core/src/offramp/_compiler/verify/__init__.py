"""Compares partitions with PyTorch, and finds the nodes that an engine gets wrong."""
