"""One module for each family of ops. `tensor.py` is the notation that they are written in."""
