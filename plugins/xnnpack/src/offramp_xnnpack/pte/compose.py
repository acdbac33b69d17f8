"""Rewrites one of the plugin's operations as those that ExecuTorch has a node for."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from offramp.sdk import Dim, Op, Refused, Sym, Value, broadcast_shapes
from offramp_xnnpack.rewrites.sums import in_stages
from offramp_xnnpack.rewrites.writer import scalar_of

# The nodes that take one or two operands and nothing else, by their names in ExecuTorch's schema.
PLAIN = {
    "abs": "Abs",
    "add": "Add",
    "ceiling": "Ceiling",
    "clamp": "Clamp",
    "convert": "Convert",
    "copy": "Copy",
    "divide": "Div",
    "exp": "Exp",
    "floor": "Floor",
    "gelu": "Gelu",
    "hardswish": "Hardswish",
    "log": "Log",
    "maximum": "Maximum",
    "minimum": "Minimum",
    "multiply": "Multiply",
    "negate": "Negate",
    "prelu": "PReLU",
    "sigmoid": "Sigmoid",
    "sine": "Sin",
    "softmax": "Softmax",
    "square": "Square",
    "square_root": "SquareRoot",
    "subtract": "Subtract",
    "tanh": "Tanh",
}
_WITH_ATTRIBUTES = {
    *("elu", "leaky_relu", "fully_connected", "batch_matrix_multiply", "concatenate"),
    *("convolution_2d", "deconvolution_2d", "average_pooling_2d", "max_pooling_2d"),
    *("static_resize_bilinear_2d", "static_transpose", "static_constant_pad"),
    "global_average_pooling_2d",
}
# XNNPACK cuts a slice short at the end of its axis, so this size follows a dynamic one.
_TO_THE_END = 2**30
# A sum here is a matmul or a pooling, which adds in sequence. With more terms it must go in stages.
_MAX_TERMS = 1024
_MAX_UNSTAGED_TERMS = 8192
# A dynamic axis is summed in stages, each over blocks of 9. A mean then pools what is left, and a
# sum has enough stages to reduce any size to 1.
_BLOCK, _MEAN_STAGES, _SUM_STAGES = 9, 5, 10


def _refuse(what: str) -> NoReturn:
    raise Refused(f"ExecuTorch's XNNPACK delegate {what}")


def composed(op: Op) -> list[Op]:
    """Equivalent operations that ExecuTorch has. Raises `Refused` if there are none."""
    if any(value.dtype == "bool" for value in (*op.inputs, *op.outputs)):
        _refuse("has no bools")
    if stages := in_stages(op, [value.shape for value in op.inputs], _MAX_TERMS):
        try:
            return [piece for stage in stages for piece in composed(stage)]
        except Refused:
            if _terms(op) > _MAX_UNSTAGED_TERMS:
                raise
    if op.type in PLAIN or op.type in _WITH_ATTRIBUTES:
        items = (x if isinstance(x, tuple) else (x,) for x in op.attributes.values())
        if any(isinstance(number, Sym) for item in items for number in item):
            _refuse(f"takes only fixed amounts in {op.type}")
        return [op]
    pieces, x = _Pieces(op), op.inputs[0]
    if op.type == "static_reshape":
        pieces.reshape(x, op.outputs[0].shape)
    elif op.type == "wrap_angle":
        pass
    elif op.type == "static_slice":
        pieces.slice(x, op.attributes["offsets"], op.attributes["sizes"])
    elif op.type.startswith("reduce_"):
        name = op.type.removeprefix("reduce_")
        pieces.reshape(pieces.reduce(name, x, op.attributes["axes"]), op.outputs[0].shape)
    elif op.type == "approxgelu" and x.quantization is None:
        pieces.tanh_gelu(x)
    elif op.type == "pow" and (exponent := scalar_of(op.inputs[1])) in (0.5, -0.5):
        root = pieces.square_root(x)
        pieces.reshape(
            root if exponent == 0.5 else pieces.apply("divide", 1, root), op.outputs[0].shape
        )
    else:
        _refuse(f"has no {op.type} node")
    *first, last = pieces.ops or [Op("copy", (x,), (), {}, op.origin)]
    return [*first, replace(last, outputs=op.outputs)]


def _terms(op: Op) -> int:
    return int(math.prod(op.inputs[0].shape[axis] for axis in op.attributes.get("axes", [-1])))


class _Pieces:
    """Records the operations that replace `op`. Integer results get the qparams of its output."""

    def __init__(self, op: Op) -> None:
        self.ops: list[Op] = []
        self._op = op

    def emit(
        self, name: str, inputs: Sequence[Value], shape: Sequence[Dim], /, **attributes: Any
    ) -> Value:
        like = inputs[0] if name.startswith("static_") else self._op.outputs[0]
        result = Value(like.dtype, tuple(shape), quantization=like.quantization)
        self.ops.append(Op(name, tuple(inputs), (result,), attributes, self._op.origin))
        return result

    def apply(self, name: str, *operands: Value | float, **attributes: Any) -> Value:
        """An elementwise operation."""
        inputs = [x if isinstance(x, Value) else Value.of(np.array(x, "f")) for x in operands]
        return self.emit(
            name, inputs, broadcast_shapes(inputs[0].shape, inputs[-1].shape), **attributes
        )

    def clamp(self, x: Value, low: float = -math.inf, high: float = math.inf) -> Value:
        return self.apply("clamp", x, output_min=low, output_max=high)

    def reshape(self, x: Value, shape: Sequence[Dim]) -> Value:
        if tuple(shape) == x.shape:
            return x
        if sum(isinstance(size, Sym) for size in shape) > 1:
            _refuse("reshapes with at most one dynamic size")
        inferred = tuple(0 if isinstance(size, Sym) else size for size in shape)
        return self.emit("static_reshape", [x], shape, shape=inferred)

    def transpose(self, x: Value, order: tuple[int, ...]) -> Value:
        return self.emit("static_transpose", [x], [x.shape[axis] for axis in order], perm=order)

    def slice(self, x: Value, offsets: Sequence[Dim], shape: Sequence[Dim]) -> Value:
        sizes = []
        for start, size, whole in zip(offsets, shape, x.shape, strict=True):
            if isinstance(start, Sym) or (isinstance(size, Sym) and size != whole - start):
                _refuse("slices only at fixed positions")
            sizes.append(_TO_THE_END if isinstance(size, Sym) else size)
        return self.emit("static_slice", [x], shape, offsets=tuple(offsets), sizes=tuple(sizes))

    def tanh_gelu(self, x: Value) -> Value:
        """`(1 + tanh(u)) / 2` is `sigmoid(2 * u)`, which XNNPACK gets right only for moderate u."""
        scale = 2 * math.sqrt(2 / math.pi)
        cubic = self.apply("multiply", self.apply("square", x), scale * 0.044715)
        inner = self.apply("multiply", self.apply("add", cubic, scale), x)
        return self.apply("multiply", self.apply("sigmoid", self.clamp(inner, -128, 128)), x)

    def square_root(self, x: Value) -> Value:
        """XNNPACK's is wrong above 8e37, and NaN for infinity. So take the root of two factors."""
        huge = 2.0**100
        rest = self.apply("multiply", x, 1 / huge)
        factors = self.clamp(x, high=huge), self.clamp(rest, 1, huge)
        root = self.apply("multiply", *(self.apply("square_root", factor) for factor in factors))
        one_or_infinity = self.clamp(self.apply("multiply", rest, 1 / huge), 1)
        return self.apply("multiply", root, one_or_infinity)

    def reduce(self, name: str, x: Value, axes: Sequence[int]) -> Value:
        """The caller must reshape the result."""
        if x.quantization and name != "mean":
            _refuse(f"has no {name} of integers")
        if name.endswith("_squared"):
            name, x = name.removesuffix("_squared"), self.apply("square", x)
        if name == "min":
            return self.apply("negate", self.reduce("max", self.apply("negate", x), axes))
        if name == "mean" and list(axes) == [x.rank - 3, x.rank - 2]:
            return self._average(x)
        count = math.prod(x.shape[axis] for axis in axes)
        if count == 1 and not x.quantization:
            return x
        if name == "max" and isinstance(count, Sym):
            _refuse("has no max over a dynamic axis")
        others = [axis for axis in range(x.rank) if axis not in axes]
        if name == "mean" and isinstance(count, Sym) and len(axes) == 2 and others:
            return self._average(self.transpose(x, (*others[:-1], *axes, others[-1])))
        start, end = axes[0], axes[-1] + 1
        if end - start > len(axes) or (name == "sum" and end < x.rank and isinstance(count, int)):
            x, start, end = self.transpose(x, (*others, *axes)), len(others), x.rank
        if name != "max" and end == x.rank and isinstance(count, int) and not x.quantization:
            weight = 1 / count if name == "mean" else 1
            row = Value("float32", (1, count), lambda: np.full((1, count), weight, np.float32))
            x = self.reshape(x, (*x.shape[:start], count))
            return self.emit("fully_connected", [x, row], (*x.shape[:start], 1))
        before, after = math.prod(x.shape[:start]), math.prod(x.shape[end:])
        x = self.reshape(x, (before, count, 1, after))
        if name == "mean":
            return self._average(x)
        if isinstance(after, Sym):
            _refuse(f"has no {name} before a dynamic axis")
        if name == "sum":
            return self._pooled(self._block_sums(x, _SUM_STAGES))
        window = {"kernel": (count, 1), "stride": (1, 1), "dilation": (1, 1), "padding": (0,) * 4}
        return self.emit("max_pooling_2d", [x], (before, 1, 1, after), **window)

    def _average(self, x: Value) -> Value:
        """Over the two axes before the last."""
        if x.quantization or not any(isinstance(size, Sym) for size in x.shape[-3:-1]):
            return self._pooled(x)
        # No reshape can make blocks of a dynamic size. A convolution can, by padding the last one,
        # and the same sum of ones gives the count to divide by.
        if isinstance(x.shape[-1], Sym):
            _refuse("has no mean over dynamic sizes beside a dynamic last axis")
        x = self.reshape(x, (math.prod(x.shape[:-3]), *x.shape[-3:]))
        first = self.slice(x, (0, 0, 0, 0), (*x.shape[:3], 1))
        ones = self.clamp(first, 1, 1)
        # A NaN in the first channel must not reach the others. XNNPACK's exp of NaN is 0.
        ones = self.clamp(self.apply("exp", ones), 1, 1)
        total, count = (self._pooled(self._block_sums(cells, _MEAN_STAGES)) for cells in (x, ones))
        return self.apply("divide", total, count)

    def _block_sums(self, x: Value, stages: int) -> Value:
        channels = int(x.shape[3])
        long = [isinstance(size, Sym) or size > 1 for size in x.shape[1:3]]
        kernel = (3, 3) if all(long) else tuple(_BLOCK if flag else 1 for flag in long)
        weight = Value.of(np.ones((channels, *kernel, 1), np.float32))
        window = {"padding": (0, kernel[1] - 1, kernel[0] - 1, 0), "stride": kernel}
        for _ in range(stages):
            size = [(n + k - 1) // k for n, k in zip(x.shape[1:3], kernel, strict=True)]
            shape = x.shape[0], *size, channels
            x = self.emit(
                "convolution_2d", [x, weight], shape, **window, dilation=(1, 1), groups=channels
            )
        return x

    def _pooled(self, x: Value) -> Value:
        return self.emit("global_average_pooling_2d", [x], (*x.shape[:-3], 1, 1, x.shape[-1]))
