"""The node visitors, by family. They record the operations that `validation.shapes` defines."""
