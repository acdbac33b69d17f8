"""Turns each partition's claims into one payload, and the payloads into a program."""
