"""QNN's C interface through ctypes. Only the child process calls into it."""
