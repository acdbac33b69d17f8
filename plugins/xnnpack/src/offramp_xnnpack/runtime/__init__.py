"""Runs payloads on the XNNPACK library."""
