"""Draws a run's latencies on one thread as speed-ups over eager.

python -m benchmarks.chart build/benchmarks/results.json docs/images/speed.svg
"""

import html
import json
import math
from pathlib import Path
from typing import Any

import click

COLOURS = {
    "ExecuTorch": "#c4c9d0",
    "OpenVINO": "#949ba5",
    "ONNX Runtime": "#5f6772",
    "Offramp": "#1769c4",
    "ONNX Runtime int8": "#d9b98c",
    "Offramp int8": "#d9700f",
}
WIDTH, LEFT, RIGHT, TOP, BAR, GAP = 720, 130, 40, 70, 9, 12


def speed_ups(tables: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    """By model and engine. Integer runs are scaled by the fp32 run that they took turns with."""
    rows = {
        table["title"]: {row["model"]: row for row in table["rows"] if "model" in row}
        for table in tables
    }
    found = {}
    for model, row in rows.get("Latency on 1 thread", {}).items():
        if {"eager", "Offramp"} <= row.keys():
            gains = found[model] = {
                name: row["eager"] / row[name] for name in COLOURS if name in row
            }
            integer = rows.get("Quantized latency on 1 thread", {}).get(model, {})
            for name, column in {
                "ONNX Runtime int8": "ONNX Runtime int8",
                "Offramp int8": "int8",
            }.items():
                if column in integer:
                    gains[name] = gains["Offramp"] * integer["fp32"] / integer[column]
    return found


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{html.escape(text)}</text>'


def _bar(x: float, y: float, width: float, name: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.0f}" height="{BAR - 1}" fill="{COLOURS[name]}"/>'


def svg(gains: dict[str, dict[str, float]]) -> str:
    most = math.ceil(max(max(row.values()) for row in gains.values()))
    unit = (WIDTH - LEFT - RIGHT) / most
    parts = [_text(12, 22, "Speed-up over eager PyTorch, one thread, batch 1", 'font-size="15"')]
    x = 12
    for name in [name for name in COLOURS if any(name in row for row in gains.values())]:
        parts += [_bar(x, 38, 12, name), _text(x + 16, 46, name)]
        x += 34 + 7 * len(name)
    y = TOP
    for model, row in gains.items():
        parts.append(_text(LEFT - 8, y + BAR * len(row) / 2 + 4, model, 'text-anchor="end"'))
        for name, gain in row.items():
            label = _text(LEFT + gain * unit + 4, y + BAR - 1, f"{gain:.1f}", 'font-size="9"')
            parts += [_bar(LEFT, y, gain * unit, name), label]
            y += BAR
        y += GAP
    parts += [
        f'<path d="M{LEFT + unit:.0f} {TOP - 6}V{y - 6}" stroke="#222" stroke-dasharray="2 3"/>',
        _text(LEFT + unit, y + 6, "eager", 'text-anchor="middle"'),
    ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 16}" '
            'font-family="sans-serif" font-size="12" fill="#222">',
            '<rect width="100%" height="100%" fill="#fff"/>',
            *parts,
            "</svg>\n",
        ]
    )


@click.command()
@click.argument("results", type=click.File())
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
def main(results, output):
    """Draw the sections `latency` and `quantized` of the file RESULTS as an SVG."""
    gains = speed_ups(json.load(results)["tables"])
    if not gains:
        raise click.ClickException("the results have no latency of Offramp and eager on one thread")
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(svg(gains))


if __name__ == "__main__":
    main()
