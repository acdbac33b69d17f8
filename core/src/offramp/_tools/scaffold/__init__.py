"""Writes the package of a new backend, from the files in `template/`."""
