"""Finds the module and the source line that an exported node came from."""

import functools
import os
import re

import torch
from torch import fx

from offramp._ir.graph import Origin
from offramp._ir.sources import short_path
from offramp._torch_internals import schema_of

# A line of source text, which may look like a frame, is indented by 4.
_FRAME = re.compile(r'^ {0,3}File "(.+)", line (\d+), in ', re.MULTILINE)
_TORCH = os.path.dirname(torch.__file__) + os.sep


@functools.lru_cache(maxsize=4096)
def _source(trace: str) -> str:
    """`file:line` of the innermost frame outside PyTorch. Files store it, so the path is cut."""
    frames = _FRAME.findall(trace)
    own = [
        (path, line)
        for path, line in frames
        if not (path.startswith((_TORCH, "<eval_with")) or short_path(path).startswith("torch/"))
    ]
    if not frames:
        return ""
    path, line = (own or frames)[-1]
    # FX names generated code "<eval_with_key>.3 from /path/of/its/maker.py:12 in trace".
    return f"{short_path(path.partition(' from ')[0] if path[0] == '<' else path)}:{line}"


def origin_of(node: fx.Node, prefix: str) -> Origin:
    stack = [
        (path, kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__qualname__}")
        for path, kind in (node.meta.get("nn_module_stack") or {}).values()
        if not path.startswith("_empty_nn_module_stack")
    ]
    return Origin(
        name=prefix + node.name,
        op=str(node.target) if schema_of(node.target) else "",
        module=stack[-1][0] if stack else "",
        source=_source(node.meta.get("stack_trace") or ""),
        classes=tuple(kind for _, kind in stack),
    )
