"""`offramp bench`."""

import copy
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from offramp._errors import InputError
from offramp._format import kinds
from offramp._ir.executable import FORWARD
from offramp._ir.summary import variant_label
from offramp._ir.values import SCALAR_DTYPES
from offramp._program import Method, Program, load
from offramp._runtime.steps import default_threads
from offramp._tools.cli import names, options
from offramp._tools.cli.imports import import_modules
from offramp._tools.cli.inputs import gather, inputs_of, source_of
from offramp._tools.cli.made_up import made_up_inputs
from offramp._tools.cli.progress import working
from offramp._tools.methods import method_name, variant_for, variants_of
from offramp._tools.report.data import engines_here
from offramp._tools.report.text import counted, one_line, stand_ins
from offramp._tools.report.units import duration

_SECONDS = 1.0
_MIN_CALLS = 3


@click.command()
@click.argument("file", type=options.EXISTING_FILE)
@click.argument("inputs", nargs=-1)
@click.option(
    "--calls",
    type=click.IntRange(1),
    metavar="N",
    help="How many calls to time. The default is as many as fit in a second, and at least 3.",
)
@click.option("--profile", is_flag=True, help="Show the time by partition, module and operator.")
@click.option("--trace", type=options.NEW_FILE, help="Write the profile as a trace for Perfetto.")
@click.option("--html", type=options.NEW_FILE, help="Write the report, with the profile's times.")
@options.method_option
@options.threads_option
@options.simulate_option
@options.run_option
@options.import_option
@options.json_option
def bench(
    file: Path,
    inputs: tuple[str, ...],
    calls: int | None,
    profile: bool,
    trace: Path | None,
    html: Path | None,
    method: str | None,
    threads: int | None,
    simulate: bool,
    modules: tuple[str, ...],
    as_json: bool,
) -> None:
    """Time an .offramp file, and show where the time goes.

    INPUTS are as for `run`. Without any, they are made up: floats from 0 to 1, integers that are
    1, and dynamic sizes near 16, or those of the first static variant. Every call starts from the
    initial state.

    \b
      offramp bench model.offramp --threads 1
      offramp bench model.offramp image.npy --profile --trace trace.json
    """
    sources = [source_of(text) for text in inputs]
    outputs = (trace, kinds.TRACE), (html, kinds.PAGE)
    options.check_outputs(outputs, [file, *(path for _, path in sources)])
    with working(f"Timing {file}"):
        import_modules(modules)
        start = time.perf_counter()
        program = load(file, threads=threads, simulate=simulate)
        loading = time.perf_counter() - start
        call = program.methods[method_name(method, program.methods)]
        executable = call._executable if sources else variants_of(call)[0]
        signature, takes = executable.signature, inputs_of(executable)
        leaves = gather(sources, takes) if sources else made_up_inputs(signature, takes)

        def arguments() -> Any:
            own = map(copy.copy, leaves) if signature.mutated else iter(leaves)
            return names.nest(signature.arguments, own)

        try:
            first = _time(program, call, arguments())
        except InputError as error:
            if sources:
                raise
            raise InputError(f"{error}\nThe inputs were made up; give real ones.") from error
        times = sorted(_repeat(lambda: _time(program, call, arguments()), calls))
        variant = variant_for(call, (), arguments())
        detail = call.profile(**arguments()) if profile or trace or html else None
        if detail and trace:
            detail.to_trace(trace)
        if html:
            program.plan.to_html(html, profile=detail)

    result = {
        "method": variant.method,
        "sizes": dict(variant.sizes),
        "inputs": {
            name: {
                "dtype": value.dtype,
                "shape": [] if value.dtype in SCALAR_DTYPES else list(leaf.shape),
            }
            for (name, value), leaf in zip(takes.items(), leaves, strict=True)
        },
        "made_up": bool(takes) and not sources,
        "threads": threads or default_threads(),
        "engines": engines_here(variant.summary),
        "calls": len(times),
        "seconds": {
            "load": loading,
            "first": first,
            "fastest": times[0],
            "median": statistics.median(times),
            "p90": times[math.ceil(0.9 * len(times)) - 1],
        },
    }
    if as_json:
        options.echo_json(result | {"profile": detail and detail.to_dict()})
        return
    click.echo(_text(result) + (f"\n\n{detail}" if profile else ""))
    for output in filter(None, (trace, html)):
        click.echo(f"Wrote {click.format_filename(output)}")


def _time(program: Program, method: Method, arguments: dict[str, Any]) -> float:
    program.reset()
    start = time.perf_counter()
    method(**arguments)
    return time.perf_counter() - start


def _repeat(call: Callable[[], float], calls: int | None) -> list[float]:
    times = [call() for _ in range(calls or _MIN_CALLS)]
    deadline = time.perf_counter() + _SECONDS - sum(times)
    while calls is None and time.perf_counter() < deadline:
        times.append(call())
    return times


def _text(result: dict[str, Any]) -> str:
    took = {name: duration(seconds) for name, seconds in result["seconds"].items()}
    inputs = [f"{name}: {x['dtype']}{x['shape']}" for name, x in result["inputs"].items()]
    threads = counted(result["threads"], "thread")
    label = variant_label(result["method"], result["sizes"])
    of = "" if label == FORWARD else f" of {label}"
    lines = [
        f"{took['median']} a call{of}: the median of {result['calls']:,} on {threads}",
        f"  fastest {took['fastest']}, 90th percentile {took['p90']}",
        f"  loading {took['load']}, first call {took['first']}",
        f"  {'made-up ' * result['made_up']}inputs: {', '.join(inputs) or 'none'}",
        *stand_ins(result["engines"], timed=True),
    ]
    return "\n".join(map(one_line, lines))
