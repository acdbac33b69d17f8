"""The names of the operators that this process has registered."""

import torch


def registered_ops(prefix: str) -> list[str]:
    """Those that start with `prefix`, each in the form "aten.add.Tensor"."""
    namespace = f"{prefix.partition('.')[0]}::"
    listed = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith(namespace))
    names = (name.replace("::", ".") + ".default" * ("." not in name) for name in listed)
    return sorted(name for name in names if name.startswith(prefix))
