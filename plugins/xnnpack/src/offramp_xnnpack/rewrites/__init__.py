"""Turns a partition into a faster one with the same results."""
