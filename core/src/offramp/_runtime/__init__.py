"""Runs lowered programs. It never imports torch."""
