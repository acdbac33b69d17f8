"""What `offramp explain` says of a saved program's methods and metadata."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from offramp._ir.executable import Executable, Tree
from offramp._ir.summary import variant_label
from offramp._ir.values import Value
from offramp._tools.cli import names
from offramp._tools.report.text import one_line

_MAX_ROWS = 8


def signatures(executables: Sequence[Executable]) -> dict[str, list[dict[str, Any]]]:
    """Each method's variants, in the order that calls try them."""

    def specs(tree: Tree, values: Sequence[Value], root: str) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "dtype": value.dtype.removeprefix("py_"),
                "shape": [size if isinstance(size, int) else str(size) for size in value.shape],
            }
            for name, value in zip(names.leaf_paths(tree, root), values, strict=True)
        ]

    methods: dict[str, list[dict[str, Any]]] = {}
    for each in executables:
        variant = {
            "sizes": dict(each.sizes),
            "inputs": specs(each.signature.arguments, each.arguments, ""),
            "outputs": specs(each.signature.results, each.results, "output"),
            "ranges": {s.name: [s.minimum, s.maximum] for s in each.signature.symbols},
            "state": list(each.state),
        }
        methods.setdefault(each.method, []).append(variant)
    return methods


def signatures_text(methods: Mapping[str, Any], metadata: Mapping[str, Any]) -> str:
    lines = [line for name, variants in methods.items() for line in _method(name, variants)]
    if metadata:
        entries = [f"{k}: {json.dumps(v, ensure_ascii=False)}" for k, v in metadata.items()]
        lines += ["Metadata:", *(f"  {entry}" for entry in _first(entries))]
    return "\n".join(map(one_line, lines))


def _method(name: str, variants: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    shown = next((variant for variant in variants if not variant["sizes"]), variants[0])
    yield f"Method {variant_label(name, shown['sizes'])}:"
    rows = {
        side: [f"{x['name']}: {x['dtype']}[{', '.join(map(str, x['shape']))}]" for x in shown[side]]
        for side in ("inputs", "outputs")
    }
    rows["sizes"] = [
        f"{size} from {low}" + ("" if high is None else f" to {high}")
        for size, (low, high) in shown["ranges"].items()
    ]
    rows["state"] = [", ".join(shown["state"])] if shown["state"] else []
    if len(variants) > 1:
        rows["variants"] = [variant_label(name, variant["sizes"]) for variant in variants]
    for title, entries in rows.items():
        for position, entry in enumerate(_first(entries)):
            yield f"  {'' if position else title:<10}{entry}"


def _first(entries: Sequence[str]) -> list[str]:
    rest = len(entries) - _MAX_ROWS
    return [*entries[:_MAX_ROWS], f"... and {rest:,} more"] if rest > 1 else list(entries)
