"""The FlatBuffers codec and the op list: round trips, real flatc, and hostile buffers."""

import json
import math
import re
import struct
import subprocess
import sys
import typing
from pathlib import Path

import flatbuffers
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fake_programs
from fake_programs import f32
from offramp._format import codec, container, oplist, schema
from offramp._ir.dims import apply, symbol
from offramp._ir.graph import Named
from offramp._ir.values import BIT_DTYPES, NUMPY_DTYPES, storage_dtype
from offramp.sdk import FormatError, Op, Subgraph, Value, Weights

SCHEMAS = Path(schema.__file__).parent
# The executorch wheel, which the tests need anyway, installs it.
FLATC = Path(sys.executable).with_name("flatc")


def round_trip(graph):
    weights = Weights()
    return oplist.decode(oplist.encode(graph, weights), weights, graph.inputs, graph.outputs)


def with_attribute(item):
    (op,) = round_trip(Subgraph((), (), (Op("OP", (), (), {"item": item}),))).ops
    return op.attributes["item"]


ATTRIBUTES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.complex_numbers()
    | st.text("aé\0"),
    lambda items: st.lists(items).map(tuple),
    max_leaves=10,
)


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(ATTRIBUTES)
def test_any_attribute_round_trips(item):
    assert repr(with_attribute(item)) == repr(item)


def test_attributes_that_compare_equal_stay_apart():
    item = (
        *(0, False, 0.0, -0.0, 0j, (), "", None, (0,), (False,), (0.0,), (-0.0,)),
        *(math.inf, -math.inf, math.nan, -(2**63), 2**63 - 1, 2**64 - 1, (1, 2**63)),
        *("\udcff\0é", Named("dtype", "float16"), apply("max", symbol("n") * 2 - 1, 3)),
    )
    assert repr(with_attribute(item)) == repr(item)


def test_an_attribute_of_another_type_is_named():
    with pytest.raises(TypeError, match="ndarray cannot be stored"):
        with_attribute(np.ones(2))


def test_a_graph_round_trips():
    graph = fake_programs.rich_graph()
    decoded = round_trip(graph)
    assert repr(decoded) == repr(graph)
    first, second = decoded.ops
    assert second.inputs == (first.outputs[0], decoded.inputs[0])
    weight, original = first.inputs[1], graph.ops[0].inputs[1]
    np.testing.assert_array_equal(weight.data, original.data, strict=True)
    assert repr(weight.quantization) == repr(original.quantization)


@pytest.mark.parametrize("dtype", sorted({*NUMPY_DTYPES, *BIT_DTYPES}))
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_constants_round_trip(dtype, shape):
    data = np.arange(math.prod(shape)).astype(storage_dtype(dtype)).reshape(shape[::-1]).T
    (op,) = round_trip(Subgraph((), (), (Op("OP", (Value(dtype, shape, data),), ()),))).ops
    assert op.inputs[0].dtype == dtype
    np.testing.assert_array_equal(op.inputs[0].data, data, strict=True)


def test_a_derived_constant_is_computed_once():
    calls = []
    big = Value("int8", (1 << 17,), lambda: calls.append(1) or np.ones(1 << 17, np.int8))
    round_trip(Subgraph((), (), (Op("A", (big, big), ()), Op("B", (big,), ()))))
    assert calls == [1]


def test_a_constant_must_have_its_declared_type():
    with pytest.raises(ValueError, match="float64"):
        round_trip(Subgraph((), (), (Op("OP", (Value("float32", (2,), np.ones(2)),), ()),)))


def test_a_long_chain_round_trips():
    values = [f32(1, 8) for _ in range(2001)]
    wide = {"table": tuple(range(100)), "stride": (1, 1)}
    ops = tuple(Op("OP", (values[i],), (values[i + 1],), wide, f"n{i}") for i in range(2000))
    decoded = round_trip(Subgraph((values[0],), (values[-1],), ops))
    assert [(op.origin, op.attributes) for op in decoded.ops] == [(op.origin, wide) for op in ops]


VECTOR = schema.Value("float32", (3,))
GOOD = schema.OpList((VECTOR, VECTOR), (0,), (1,), (schema.Op("OP", (0,), (1,)),))
SCALE = schema.Value("float32", (2,), weight=0)


def with_value(*fields, **more):
    return GOOD._replace(values=(*GOOD.values, schema.Value(*fields, **more)))


def with_literal(*fields, **more):
    attribute = schema.Attribute("a", schema.Literal(*fields, **more))
    return GOOD._replace(ops=(schema.Op("OP", (0,), (1,), (attribute,)),))


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        (GOOD._replace(inputs=(2,)), "no value 2"),
        (GOOD._replace(outputs=(-1,)), "no value -1"),
        (GOOD._replace(inputs=(0, 0)), "input is repeated"),
        (GOOD._replace(outputs=(0,)), "never written"),
        (GOOD._replace(outputs=(1, 1)), "output is repeated"),
        (GOOD._replace(ops=GOOD.ops * 2), "overwrites"),
        (GOOD._replace(ops=(schema.Op("OP", (1,), (1,)),)), "nothing has written"),
        (GOOD._replace(values=(VECTOR, schema.Value("float32", (4,)))), "its outputs are"),
        (with_value("object"), "not a dtype"),
        (with_value("py_int", (2,)), "has a shape"),
        (with_value("float32", (-2,)), "not a shape"),
        (with_value("float32", (-1,)), "not a shape"),
        (with_value("float32", (-1,), ("-5",)), "names no symbol"),
        (with_value("float32", (-1,), ("__import__('os')",)), "not a size expression"),
        (with_value("float32", (1,) * 65), "limit of 64"),
        (with_value("float32", (0, 2**62, 2**62)), "elements"),
        (with_value("float32", (3,), weight=0), "does not hold"),
        (with_value("float32", (2,), weight=1), "does not hold"),
        (with_value("int8", (3,), quantization=schema.Quantization(SCALE, SCALE)), "quantize"),
        (with_literal("pickle"), "malformed"),
        (with_literal("int"), "malformed"),
        (with_literal("bigint", texts=("xyz",)), "malformed"),
    ],
)
def test_an_inconsistent_op_list_is_refused(table, problem):
    weights = Weights()
    weights.add(np.float32([1, 2]))
    with pytest.raises(FormatError, match=problem):
        oplist.decode(codec.encode(table, b"OFOP"), weights, [f32(3)], [f32(3)])


def test_a_truncated_op_list_is_refused():
    graph, weights = fake_programs.rich_graph(), Weights()
    payload = oplist.encode(graph, weights)
    for size in range(len(payload.rstrip(b"\0")) + 1):
        with pytest.raises(FormatError):
            oplist.decode(payload[:size], weights, graph.inputs, graph.outputs)


def nested_literals(depth, width):
    """Each level lists the one below `width` times, but stores it once."""
    builder = flatbuffers.Builder()
    kind, below = builder.CreateString("tuple"), None
    for _ in range(depth):
        builder.StartVector(4, width if below else 0, 4)
        for _ in range(width if below else 0):
            builder.PrependUOffsetTRelative(below)
        items = builder.EndVector()
        builder.StartObject(5)
        builder.PrependUOffsetTRelativeSlot(0, kind, 0)
        builder.PrependUOffsetTRelativeSlot(4, items, 0)
        below = builder.EndObject()
    builder.Finish(below, b"TEST")
    return bytes(builder.Output())


def test_nesting_is_limited():
    assert codec.decode(schema.Literal, nested_literals(100, 1), b"TEST").kind == "tuple"
    with pytest.raises(FormatError, match="deeper than the limit of 100"):
        codec.decode(schema.Literal, nested_literals(101, 1), b"TEST")


def test_a_small_buffer_cannot_stand_for_a_huge_one():
    with pytest.raises(FormatError, match="overlap"):
        codec.decode(schema.Literal, nested_literals(40, 10), b"TEST")


def test_a_length_is_checked_before_anything_is_allocated():
    data = codec.encode(schema.Literal("ints", (7, 8)), b"TEST")
    data = data.replace(struct.pack("<Iq", 2, 7), struct.pack("<Iq", 2**32 - 1, 7))
    with pytest.raises(FormatError, match="longer than the buffer"):
        codec.decode(schema.Literal, data, b"TEST")


def test_fields_of_a_later_schema_are_ignored():
    class Later(typing.NamedTuple):
        name: str
        value: int = 0
        added: tuple[str, ...] = ()

    data = codec.encode(Later("cache", 3, ("new",)), b"TEST")
    assert codec.decode(schema.State, data, b"TEST") == ("cache", 3)
    data = codec.encode(schema.State("cache", 3), b"TEST")
    assert codec.decode(Later, data, b"TEST") == ("cache", 3, ())


def as_json(item):
    """A table as flatc prints it."""
    if hasattr(item, "_fields"):
        kept = (n for n in item._fields if getattr(item, n) != item._field_defaults.get(n, ...))
        return {name: as_json(getattr(item, name)) for name in kept}
    return [*map(as_json, item)] if isinstance(item, tuple) else item


@pytest.mark.parametrize("name", ["oplist", "program"])
def test_flatc_and_the_codec_read_each_other(name, tmp_path):
    ours, executable = tmp_path / "ours.bin", fake_programs.rich_executable()
    if name == "program":
        container.write(container.Contents([executable]), ours)
    else:
        ours.write_bytes(executable.main.steps[0].payload)
    root, identifier = (schema.Program, b"OFRP") if name == "program" else (schema.OpList, b"OFOP")
    table = codec.decode(root, ours.read_bytes(), identifier)

    def flatc(*arguments):
        command = [FLATC, "--strict-json", "-o", tmp_path, *arguments]
        subprocess.run(command, check=True, capture_output=True)

    flatc("--json", SCHEMAS / f"{name}.fbs", "--", ours)
    assert json.loads((tmp_path / "ours.json").read_text()) == as_json(table)
    flatc("--binary", SCHEMAS / f"{name}.fbs", (tmp_path / "ours.json").rename(tmp_path / "b.json"))
    assert codec.decode(root, (tmp_path / "b.bin").read_bytes(), identifier) == table


def test_the_schemas_have_the_same_fields_as_the_tables():
    text = "".join(path.read_text() for path in SCHEMAS.glob("*.fbs"))
    declared = {
        name: re.findall(r"^  (\w+): [\[\]\w]+(?: = (-?\d+))?", body, re.MULTILINE)
        for name, body in re.findall(r"^table (\w+) \{(.*?)^\}", text, re.MULTILINE | re.DOTALL)
    }
    tables = {
        name: [(field, str(table._field_defaults.get(field) or "")) for field in table._fields]
        for name, table in vars(schema).items()
        if hasattr(table, "_fields") and name != "Header"
    }
    assert declared == tables
