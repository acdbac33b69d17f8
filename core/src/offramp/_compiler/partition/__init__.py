"""Decides which backend runs each node, and groups the nodes into partitions."""
