"""Loads and self-tests the library. XNNPACK has no stable ABI: enums change between commits."""

import ctypes
import functools
import math
from contextlib import closing
from typing import Any

import numpy as np

from offramp.sdk import EngineError, Op, Quantization, Subgraph, Value
from offramp_xnnpack import binding, installation
from offramp_xnnpack.runtime.engine import Engine
from offramp_xnnpack.runtime.network import Network
from offramp_xnnpack.sizing import with_sizes

_A, _B = -1.75, 0.5
# An operation, its operands (each of one row), its attributes, and the expected result.
_PROBES: list[tuple[str, list[list[float]], dict[str, Any], list[float]]] = [
    ("abs", [[_A, _B]], {}, [-_A, _B]),
    ("clamp", [[_A, _B]], {"output_min": -1.0, "output_max": 0.25}, [-1, 0.25]),
    ("exp", [[_A]], {}, [math.exp(_A)]),
    ("gelu", [[_A]], {}, [_A / 2 * (1 + math.erf(_A / math.sqrt(2)))]),
    ("sigmoid", [[_A]], {}, [1 / (1 + math.exp(-_A))]),
    ("tanh", [[_A]], {}, [math.tanh(_A)]),
    ("sign", [[_A, math.nan]], {}, [-1, 0]),
    ("subtract", [[_A], [_B]], {}, [_A - _B]),
    ("copysign", [[_B], [_A]], {}, [-_B]),
    ("pow", [[-_A], [_B]], {}, [(-_A) ** _B]),
    ("reduce_mean", [[_A, _B]], {"axes": (1,), "keep_dims": True}, [(_A + _B) / 2]),
    ("reduce_min", [[_A, _B]], {"axes": (1,), "keep_dims": True}, [_A]),
    ("fully_connected", [[_A, _B], [2, 3]], {}, [2 * _A + 3 * _B]),
]


@functools.cache
def tested_library() -> ctypes.CDLL:
    """The library. Raises `EngineError` if it is missing, or fails the self-test."""
    path = installation.locate()
    library = binding.load(path)
    try:
        _probe(library)
    except EngineError as error:
        raise EngineError(
            f"{path} is not a compatible build of XNNPACK ({error}): {binding.REMEDY}"
        ) from None
    return library


@functools.cache
def has_fp16_kernels() -> bool:
    """Whether the library runs an fp16 layer as such on this CPU."""
    x, weight = (Value.of(np.ones(16, np.float16)[:1].reshape(1, 1)) for _ in range(2))
    op = Op("fully_connected", (x, weight), (Value("float16", (1, 1)),), {})
    graph = Subgraph((), op.outputs, (op,))
    with closing(Engine(tested_library(), threads=1)) as engine:
        try:
            with closing(Network(engine, graph, with_sizes(graph, {}), timed=True)) as network:
                network.run(())
                return network.times()[0].type == "fully_connected_fp16"
        except EngineError:
            return False


def _probe(library: ctypes.CDLL) -> None:
    def row(numbers: list[float]) -> Value:
        with_tail = np.array([numbers + [0] * binding.EXTRA_BYTES], np.float32)
        return Value.of(with_tail[:, : len(numbers)])

    ops = tuple(
        Op(name, tuple(map(row, operands)), (Value("float32", (1, len(expected))),), attributes)
        for name, operands, attributes, expected in _PROBES
    )
    outputs = tuple(op.outputs[0] for op in ops)
    checks = [(name, expected) for name, _, _, expected in _PROBES]
    # Each dtype clamps these numbers to its own range.
    halves = Quantization(
        scale=np.full((1, 1), 0.5, np.float32), zero_point=np.zeros((1, 1), np.int32)
    )
    for dtype, expected in ("int8", [-64.0, 63.5]), ("uint8", [0.0, 100.0]):
        integers, floats = Value(dtype, (1, 2), quantization=halves), Value("float32", (1, 2))
        ops += (
            Op("convert", (row([-64, 100]),), (integers,), {}),
            Op("convert", (integers,), (floats,), {}),
        )
        outputs += (floats,)
        checks.append((f"rounding to {dtype}", expected))
    graph = Subgraph((), outputs, ops)
    with (
        closing(Engine(library, threads=1)) as engine,
        closing(Network(engine, graph, with_sizes(graph, {}))) as network,
    ):
        results = network.run(())
    for (name, expected), result in zip(checks, results, strict=True):
        if not all(abs(a - b) < 1e-5 for a, b in zip(result.flat, expected, strict=True)):
            raise EngineError(f"its {name} gives {result[0].tolist()}, not {expected}")
