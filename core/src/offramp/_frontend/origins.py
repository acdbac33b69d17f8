"""Where an exported node stands in the user's model."""

import functools
import os
import re

from torch import fx

from offramp._ir.graph import Origin

_FRAME = re.compile(r'File "([^\n]+)", line (\d+), in [^\n]*(?:\n {4}([^\n]*))?')


@functools.lru_cache(maxsize=4096)
def _source(trace: str, directory: str) -> str:
    """The innermost frame outside PyTorch, with its path relative to its package or to here."""
    frames = [
        (path.rpartition(f"site-packages{os.sep}")[2].removeprefix(directory + os.sep), line, code)
        for path, line, code in _FRAME.findall(trace)
    ]
    own = [frame for frame in frames if not frame[0].startswith((f"torch{os.sep}", "<eval_with"))]
    if not frames:
        return ""
    path, line, code = (own or frames)[-1]
    return f"{path}:{line}: {code.strip()[:200]}".removesuffix(": ")


def origin_of(node: fx.Node, prefix: str) -> Origin:
    stack = [
        (path, kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__qualname__}")
        for path, kind in (node.meta.get("nn_module_stack") or {}).values()
        if not path.startswith("_empty_nn_module_stack")
    ]
    return Origin(
        name=prefix + node.name,
        op=str(node.target) if hasattr(node.target, "_schema") else "",
        module=stack[-1][0] if stack else "",
        source=_source(node.meta.get("stack_trace") or "", os.getcwd()),
        classes=tuple(kind for _, kind in stack),
    )
