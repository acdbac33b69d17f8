"""The node visitors, by family. They record the operations that `runtime.nodes` defines."""
