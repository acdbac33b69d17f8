"""Values and literals to and from their tables. Programs and op lists share them."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from offramp._errors import FormatError
from offramp._format import schema
from offramp._ir import dims
from offramp._ir.dims import Dim, Sym
from offramp._ir.graph import Named
from offramp._ir.values import (
    BIT_DTYPES,
    NUMPY_DTYPES,
    SCALAR_DTYPES,
    Quantization,
    Value,
    storage_dtype,
)
from offramp._ir.weights import Weights

T = TypeVar("T")

MAX_RANK = 64
MAX_ELEMENTS = 1 << 48
# Over the distinct size expressions of one buffer. See `_parsing_work`.
MAX_EXPRESSION_WORK = 1 << 22

_LONG = range(-(1 << 63), 1 << 63)
_STORED_AS = {"py_bool": "bool", "py_float": "float64", "py_int": "int64"}


def pick(items: Sequence[T], positions: Iterable[int], what: str) -> tuple[T, ...]:
    """The items at positions that a file gives."""
    picked = []
    for position in positions:
        if not 0 <= position < len(items):
            raise FormatError(f"there is no {what} {position}")
        picked.append(items[position])
    return tuple(picked)


def pack_literal(item: Any) -> schema.Literal:
    match item:
        case None:
            return schema.Literal("none")
        case bool():
            return schema.Literal("bool", (int(item),))
        case int() if int(item) in _LONG:
            return schema.Literal("int", (item,))
        case int():
            return schema.Literal("bigint", texts=(hex(item),))
        case float():
            return schema.Literal("float", reals=(item,))
        case str():
            return schema.Literal("str", texts=(item,))
        case tuple() | list() if all(type(each) is int and each in _LONG for each in item):
            return schema.Literal("ints", tuple(item))
        case tuple() | list():
            return schema.Literal("tuple", items=tuple(map(pack_literal, item)))
        case Sym():
            return schema.Literal("size", texts=(dims.to_text(item),))
        case complex():
            return schema.Literal("complex", reals=(item.real, item.imag))
        case Named():
            return schema.Literal("named", texts=(item.kind, item.name))
        case np.bool_() | np.number():
            return pack_literal(item.item())
    raise TypeError(
        f"a {type(item).__name__} cannot be stored: "
        "use None, a bool, a number, a string, a Sym, or a tuple of those"
    )


def pack_attributes(attributes: Mapping[str, Any]) -> tuple[schema.Attribute, ...]:
    return tuple([schema.Attribute(name, pack_literal(item)) for name, item in attributes.items()])


class ValuePacker:
    """Numbers values as it meets them, and puts the data of constants in `weights`."""

    def __init__(self, weights: Weights) -> None:
        self.tables: list[schema.Value] = []
        self._weights = weights
        self._positions: dict[Value, int] = {}

    def positions(self, values: Sequence[Value]) -> tuple[int, ...]:
        for value in values:
            if value not in self._positions:
                self._positions[value] = len(self.tables)
                self.tables.append(self._table(value))
        return tuple([self._positions[value] for value in values])

    def _table(self, value: Value) -> schema.Value:
        return schema.Value(
            value.dtype,
            tuple([-1 if isinstance(size, Sym) else operator.index(size) for size in value.shape]),
            tuple([dims.to_text(size) for size in value.shape if isinstance(size, Sym)]),
            self._weight(value) if value.is_constant else -1,
            self._quantization(value.quantization) if value.quantization else None,
        )

    def _weight(self, value: Value) -> int:
        data = np.asarray(value.data, _STORED_AS.get(value.dtype))
        stored = storage_dtype(_STORED_AS.get(value.dtype, value.dtype))
        if data.dtype.newbyteorder("=") != stored or data.size != value.numel:
            raise ValueError(f"the data of a {value} is a {data.dtype}{list(data.shape)}")
        return self._weights.add(data)

    def _quantization(self, quantization: Quantization) -> schema.Quantization:
        bits = np.asarray(quantization.scale, np.float32).view(np.uint32)
        if bits.size > 1 and not (bits & 0xFFFF).any():
            scale = Value("bfloat16", bits.shape, (bits >> 16).astype(np.uint16))
        else:
            scale = Value.of(bits.view(np.float32))
        zero_point = Value.of(np.asarray(quantization.zero_point, np.int32))
        return schema.Quantization(
            self._table(scale),
            self._table(zero_point),
            quantization.bits,
            quantization.minimum,
            quantization.maximum,
        )


class Unpacker:
    """Checks and converts the values and literals of one buffer. Raises `FormatError`."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._sizes: dict[str, Dim] = {}
        self._work_left = MAX_EXPRESSION_WORK

    def size(self, text: str) -> Dim:
        if text not in self._sizes:
            self._work_left -= _parsing_work(text)
            if self._work_left < 0:
                raise FormatError("its size expressions exceed the limit on their complexity")
            self._sizes[text] = dims.from_text(text)
        return self._sizes[text]

    def literal(self, table: schema.Literal) -> Any:
        match table.kind, table.integers, table.reals, table.texts:
            case "ints", integers, _, _:
                return integers
            case "int", (integer,), _, _:
                return integer
            case "bool", (integer,), _, _:
                return bool(integer)
            case "float", _, (real,), _:
                return real
            case "str", _, _, (text,):
                return text
            case "none", _, _, _:
                return None
            case "tuple", _, _, _:
                return tuple(map(self.literal, table.items))
            case "size", _, _, (text,):
                return self.size(text)
            case "complex", _, (real, imaginary), _:
                return complex(real, imaginary)
            case "named", _, _, (kind, name):
                return Named(kind, name)
            case "bigint", _, _, (text,) if len(text) <= 1024:
                try:
                    return int(text, 16)
                except ValueError:
                    pass
        raise FormatError(f"a literal of kind {table.kind[:40]!r} is malformed")

    def attributes(self, tables: Sequence[schema.Attribute]) -> dict[str, Any]:
        return {table.name: self.literal(table.value) for table in tables}

    def value(self, table: schema.Value) -> Value:
        dtype = table.dtype
        if dtype not in NUMPY_DTYPES and dtype not in BIT_DTYPES and dtype not in SCALAR_DTYPES:
            raise FormatError(f"{dtype[:40]!r} is not a dtype")
        shape = self._shape(table)
        if dtype in SCALAR_DTYPES and shape:
            raise FormatError(f"a {dtype} has a shape")
        data = None
        if table.weight != -1:
            data = self._weights.get(table.weight, _STORED_AS.get(dtype, dtype), table.sizes)
        value = Value(dtype, shape, data)
        if table.quantization:
            value.quantization = self._quantization(table.quantization, value)
        return value

    def _shape(self, table: schema.Value) -> tuple[Dim, ...]:
        sizes = table.sizes
        if len(sizes) > MAX_RANK:
            raise FormatError(f"a rank of {len(sizes)} is over the limit of {MAX_RANK}")
        if min(sizes, default=0) < -1 or sizes.count(-1) != len(table.expressions):
            raise FormatError(f"{list(sizes)} is not a shape")
        if abs(math.prod(filter(None, sizes))) > MAX_ELEMENTS:
            raise FormatError(f"{list(sizes)} is over the limit of {MAX_ELEMENTS:,} elements")
        if not table.expressions:
            return sizes
        dynamic = [self.size(text) for text in reversed(table.expressions)]
        if not all(isinstance(size, Sym) for size in dynamic):
            raise FormatError("a dynamic size names no symbol")
        return tuple([dynamic.pop() if size == -1 else size for size in sizes])

    def _quantization(self, table: schema.Quantization, of: Value) -> Quantization:
        scale, zero_point = self.value(table.scale), self.value(table.zero_point)
        if scale.dtype == "bfloat16" and scale.is_constant:
            scale = Value.of(np.asarray(scale.data.astype(np.uint32) << 16).view(np.float32))
        for part, dtype in (scale, "float32"), (zero_point, "int32"):
            if not (
                part.is_constant
                and (part.dtype, part.rank) == (dtype, of.rank)
                and all(map(_divides, part.data.shape, of.shape))
            ):
                raise FormatError(f"a {part} cannot quantize a {of}")
        if not 1 <= table.bits <= 64:
            raise FormatError(f"a {of} cannot have {table.bits} bits")
        if (
            table.minimum is not None
            and table.maximum is not None
            and table.minimum > table.maximum
        ):
            raise FormatError(f"the range of a quantized {of} is empty")
        return Quantization(
            scale=scale.data,
            zero_point=zero_point.data,
            bits=table.bits,
            minimum=table.minimum,
            maximum=table.maximum,
        )


def _parsing_work(text: str) -> int:
    """Bounds the cost of `dims.from_text`, which rebuilds a polynomial at every operator."""
    stack: list[tuple[int, int]] = []
    work = 0
    for token in text.split(" ", dims.MAX_TOKENS):
        if token in ("+", "*", "//", "%", "max", "min", "==", "<") and len(stack) > 1:
            (terms_a, atoms_a), (terms_b, atoms_b) = stack.pop(), stack.pop()
            if token == "*":
                stack.append((terms_a * terms_b, atoms_a * terms_b + atoms_b * terms_a))
            else:
                terms = terms_a + terms_b if token == "+" else max(terms_a, terms_b)
                stack.append((terms, atoms_a + atoms_b + 1))
        else:
            stack.append((1, 1))
        work += 16 + sum(stack[-1])
    return work


def _divides(groups: int, size: Dim) -> bool:
    return groups in (1, size) or (groups > 0 and size % groups == 0)
