"""Runs lowered programs. Imports torch only for a `torch` partition or torch inputs."""
