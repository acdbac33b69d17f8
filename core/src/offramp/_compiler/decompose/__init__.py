"""Rewrites a node that a backend refuses as simpler ops."""
