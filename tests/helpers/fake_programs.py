"""Programs built by hand, and a backend to run them, for tests that need no export."""

import dataclasses
import struct
import zlib
from pathlib import Path

import numpy as np

from offramp._format import codec, container, oplist, schema
from offramp._ir.dims import apply, symbol
from offramp._ir.executable import Block, Control, Executable, Signature, Step, Symbol, Tree
from offramp._ir.graph import Named
from offramp._ir.summary import Crossing, Partition, PlanNode, QuantizationReport, Refusal, Summary
from offramp.sdk import (
    Availability,
    Backend,
    Compiled,
    Op,
    Quantization,
    RuntimeAdapter,
    Subgraph,
    Value,
    Weights,
    hookimpl,
)

LEAF = Tree("leaf")
NODE = PlanNode("add", "aten.add.Tensor", "block.0", "modèle.py:3", 6, "offramp-handmade")
CROSSING = Crossing(0, "float32[3]", 12)
SUMMARY = Summary(
    (Partition("handmade", (NODE,), (CROSSING,), (CROSSING,), ("a note",)),),
    (Refusal(NODE, "other", "a reason"),),
    QuantizationReport("int8", 2, ("add",), 0.0, None, (("add", 0.125, -3),)),
)


@dataclasses.dataclass
class Engine:
    """What the `handmade` backend does and has seen. A payload is a key of `functions`."""

    functions: dict = dataclasses.field(default_factory=dict)
    availability: Availability = dataclasses.field(default_factory=Availability)
    opened: list = dataclasses.field(default_factory=list)
    closed: int = 0


engine = Engine()


class Adapter(RuntimeAdapter):
    def __init__(self, delegate, settings):
        engine.opened.append(settings)
        self.engine = engine
        self.function = engine.functions[delegate.payload]

    def run(self, inputs, sizes):
        arrays = [array for array in inputs if isinstance(array, np.ndarray)]
        assert all(a.flags.c_contiguous and a.flags.aligned and a.dtype.isnative for a in arrays)
        return self.function(*inputs)

    def close(self):
        self.engine.closed += 1


@hookimpl
def offramp_backend():
    return Backend("handmade", availability=lambda: engine.availability)


@hookimpl
def offramp_runtime_adapter():
    return Adapter


@hookimpl
def offramp_export_native(delegate, stem):
    stem.with_suffix(".bin").write_bytes(delegate.payload)
    return [stem.with_suffix(".bin")]


def installed(monkeypatch):
    """The body of a fixture: installs the backend, and yields a new `Engine`."""
    from importlib_metadata import EntryPoint

    from offramp._plugin import discovery

    entries = [*discovery._entry_points(), EntryPoint("handmade", __name__, discovery.BACKENDS)]
    monkeypatch.setattr(discovery, "_entry_points", lambda: entries)
    monkeypatch.setitem(globals(), "engine", Engine())
    yield engine
    discovery.plugin.cache_clear()


def f32(*shape):
    return Value("float32", shape)


def step(function, inputs, outputs):
    """A partition that calls `function` on its arrays, for a list of results."""
    payload = b"function %d" % len(engine.functions)
    engine.functions[payload] = function
    return Step("handmade", "offramp-handmade", {}, tuple(inputs), tuple(outputs), payload, 1, 0)


def executable(inputs, outputs, steps=(), *, state=(), weights=None, **signature):
    """By default it takes x, y, z, ... and returns a tuple. `state` holds initial arrays."""
    names = tuple("xyzuvw"[: len(inputs) - len(state)])
    returned = len(outputs) - len(state) - len(signature.get("mutated", ()))
    defaults = {
        "arguments": Tree("dict", (LEAF,) * len(names), names),
        "positional": names,
        "results": Tree("tuple", (LEAF,) * returned),
    }
    return Executable(
        Signature(**defaults | signature),
        Block(tuple(inputs), tuple(outputs), tuple(steps)),
        {f"buffer{i}": Value.of(array) for i, array in enumerate(state)},
        weights or Weights(),
        SUMMARY,
    )


def one_step(function, inputs, outputs, **options):
    return executable(inputs, outputs, [step(function, inputs, outputs)], **options)


def rich_graph():
    """An op list that uses every field of the schema."""
    n = symbol("n")
    x, hidden, y = f32(n, 3), f32(apply("//", n + 1, 2), 3), f32(n, 3)
    quantization = Quantization(
        scale=np.float32([[0.5], [0.25]]), zero_point=np.int32([[1], [-1]]), bits=4, minimum=0
    )
    weight = Value("int8", (2, 3), np.int8([[1, 2, 3], [4, 5, 6]]), quantization=quantization)
    attributes = {
        "stride": (2, 1),
        "mixed": (None, True, 1, 1.5, "é", (n * 2, ()), 2**64 - 1, 1j, Named("dtype", "int8")),
    }
    ops = Op("FIRST", (x, weight), (hidden,), attributes, "add"), Op("SECOND", (hidden, x), (y,))
    return Subgraph((x,), (y,), ops)


def rich_executable():
    """A program that uses every field of the schema. It is for reading, not for calling."""
    graph, weights, n = rich_graph(), Weights(), symbol("n")
    (x,), (y,) = graph.inputs, graph.outputs
    count, total, picked, looped, stacked = Value("py_int", ()), f32(3), f32(3), f32(3), f32(n, 3)
    first = Step(
        "host",
        "offramp",
        {"level": 2, "soc": None},
        (x,),
        (y,),
        oplist.encode(graph, weights),
        1,
        0,
        Compiled(data=b"\0binary\xff", info={"sdk": "2.1"}),
        (1,),
        symbols := (Symbol("n", 1, 8, 4), Symbol("k")),
    )
    operand, never = f32(3), Value.of(np.array(False))
    carry, row, last = f32(3), f32(3), f32(3)
    same = Block((operand,), (operand,), ())
    controls = (
        Control("cond", (Value("py_bool", (), np.array(True)), total), (picked,), (same, same)),
        Control("while_loop", (picked,), (looped,), (Block((operand,), (never,), ()), same)),
        Control(
            "map", (looped, y), (last, stacked), (Block((carry, row), (row, carry), ()),), 1, 1
        ),
    )
    pair = Tree("namedtuple", (LEAF, Tree("literal")), ("a", "b"), "Pair")
    return executable(
        [x, count, total],
        [stacked, y, last],
        [first, *controls],
        state=[np.float32([1, 2, 3])],
        weights=weights,
        arguments=Tree(
            "dict", (Tree("list", (LEAF,)), LEAF, Tree("literal", literal=0.5)), ("x", "k", "gain")
        ),
        positional=("x", "k"),
        results=Tree("object", (pair,), ("pair",), "models.Output", '["pair"]'),
        mutated=(0,),
        symbols=symbols,
        guards=(apply("<", symbol("k"), n),),
        integers=((1, "k"),),
    )


def read_table(path):
    """A file's root table and its data section."""
    data = Path(path).read_bytes()
    (size,) = struct.unpack_from("<I", data, 8)
    return codec.decode(schema.Program, data[:size], container.IDENTIFIER), data[size:]


def edit(path, change):
    """Rewrite a file's root table as `change(table)`, with a correct checksum."""
    table, data = read_table(path)
    Path(path).write_bytes(container.frame(codec.encode(change(table), b"OFRP")) + data)


def with_checksum(data):
    """A file's bytes, with the metadata's checksum corrected."""
    size = int.from_bytes(data[8:12], "little")
    checksum = zlib.crc32(data[:12] + data[16:size])
    return data[:12] + checksum.to_bytes(4, "little") + data[16:]
