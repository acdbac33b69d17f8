"""Checks an operation against the vocabulary, before the simulator or a vendor library sees it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from offramp.sdk import FormatError, Op, Refused
from offramp_enn.validation import dtypes
from offramp_enn.validation.shapes import dims, expect
from offramp_enn.vocabulary import OPERATORS, Kind, Operator


@contextmanager
def reporting(position: int, op: Op) -> Iterator[None]:
    """Raises `FormatError` if `op` lacks what the block reads, or fails `check`."""
    try:
        yield
    except (ValueError, LookupError, TypeError, Refused) as reason:
        raise FormatError(
            f"the ENN payload is invalid at operation {position}, {op.type!r} on "
            f"{list(op.inputs)}: {reason}. Lower the model again."
        ) from None


def check(op: Op) -> None:
    """Raises `ValueError` if something in `op` is outside the vocabulary."""
    expect(op.type in OPERATORS, "ENN has no such operator")
    operator = OPERATORS[op.type]
    expect(len(op.inputs) in operator.operands, f"it does not take {len(op.inputs)} operands")
    for tensor in (*op.inputs, *op.outputs):
        expect(tensor.dtype in dtypes.DTYPES, f"ENN has no {tensor.dtype}")
        expect(
            all(_is(size, int) and size > 0 for size in tensor.shape), f"{tensor} has a bad size"
        )
    _check_parameters(op, operator)
    results = [shape or (1,) for shape in operator.shapes(op.attributes, *map(dims, op.inputs))]
    expect(results == list(map(dims, op.outputs)), f"it gives {results}, not {list(op.outputs)}")
    reason = dtypes.unsupported(op)
    expect(not reason, str(reason))
    _check_scales(op)

    constants = [position for position, tensor in enumerate(op.inputs) if tensor.is_constant]
    if operator.weighted:
        expect({*range(1, len(op.inputs))} <= {*constants}, "its weights are not constants")
    if op.type == "CONCAT":
        expect(len(constants) <= 1, "it has several constant inputs")
        marked = op.attributes.get("constant_index")
        expect(constants == ([] if marked is None else [marked]), "wrong constant_index")
    if op.type == "CAST":
        expect(op.attributes["out_dtype"] == op.outputs[0].dtype.upper(), "wrong out_dtype")
    if op.type == "ReverseV2":
        axes = sorted(op.inputs[1].data.tolist())
        expect(axes == sorted({*axes} & {*range(len(dims(op.inputs[0])))}), "wrong axes")
    if op.type == "GATHER":
        expect(op.inputs[1].dtype == "int32", "its indices are not int32")
    if op.type == "TopK":
        kinds = {"value": [False], "index": [True], "both": [False, True]}[op.attributes["output"]]
        expect([x.dtype in dtypes.INDICES for x in op.outputs] == kinds, "wrong output")
    if op.type == "GATHER" and 1 in constants:
        size, indices = dims(op.inputs[0])[op.attributes["axis"]], op.inputs[1].data
        expect(indices.min() >= 0 and indices.max() < size, "a constant index is out of range")


def _check_scales(op: Op) -> None:
    source, results = dtypes.qparams(op.inputs[0]), list(map(dtypes.qparams, op.outputs))
    if op.type in dtypes.KEEP_SCALE:
        expect(all(result == source for result in results), "it cannot change the scale")
    if op.type.endswith("QUANTIZE"):
        given = list(op.attributes["scales"]), list(op.attributes["zero_points"])
        expect(given in (source, *results) and given[0], "its parameters are not its tensor's")


def _check_parameters(op: Op, operator: Operator) -> None:
    required = dict(operator.required)
    if op.type in dtypes.TAKE_QUANT_DTYPE and op.inputs[0].quantization:
        required["quant_dtype"] = (dtypes.QUANT_DTYPE,)
    kinds = {**required, **operator.optional}
    for name in required:
        expect(name in op.attributes, f"the parameter {name} is missing")
    for name, item in op.attributes.items():
        expect(name in kinds, f"it has no parameter {name!r}")
        expect(_is(item, kinds[name]), f"{name} cannot be {item!r}")


def _is(item: Any, kind: Kind) -> bool:
    if isinstance(kind, list):
        return isinstance(item, tuple) and all(_is(entry, kind[0]) for entry in item)
    if isinstance(kind, tuple):
        return type(item) is type(kind[0]) and item in kind
    fits = not isinstance(item, int) or -(2**31) <= item < 2**31
    return fits and type(item) is kind
