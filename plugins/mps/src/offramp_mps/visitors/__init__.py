"""One module for each family of ops. They are written with the `Tensor` in `tensor.py`."""
