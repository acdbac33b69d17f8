"""Builds OpenVINO's model from a partition's operations."""

import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from offramp.sdk import Delegate, Dim, FormatError, Op, Refused, Subgraph, Sym, Value
from offramp_openvino import binding, hazards
from offramp_openvino.barriers import barriers
from offramp_openvino.binding import constant, is_nan, node, ov
from offramp_openvino.hazards import MODERATE, UNBOUNDED

# The operations of opset 13 that a payload may name. `Network` has a method for each other one.
OPERATIONS = frozenset(
    """Abs Acos Acosh Add Asin Asinh Atan Atanh AvgPool Broadcast Ceiling Clamp Concat Convert
    ConvolutionBackpropData Cos Cosh CumSum Divide Elu Equal Erf Exp Floor Gather GatherElements
    GatherND Gelu GroupConvolution GroupConvolutionBackpropData HSigmoid HSwish Interpolate
    Less LessEqual Log LogicalAnd LogicalNot LogicalOr LogicalXor LogSoftmax MatMul Maximum
    MaxPool Minimum Multiply MVN NotEqual Pad Power PRelu Range ReduceLogicalAnd ReduceLogicalOr
    ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape Round ScatterUpdate Select
    Sigmoid Sign Sin Sinh Softmax Sqrt Subtract Swish Tan Tanh Transpose""".split()  # noqa: SIM905
)
# What the library and this module raise for operands and attributes that make no sense.
_INVALID = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    Refused,
)
# In a set of unbounded inputs, these say that a `dynamic_depth` may be 0, and that a value inside
# the partition has failed its check.
EMPTY, OVERFLOW = -1, -2


def dynamic_depth(op: Op) -> Sym | None:
    """The length of a matmul's sums, if dynamic. At 0, OpenVINO leaves the result unwritten."""
    depth = op.inputs[0].shape[-1:] if op.type == "MatMul" and op.inputs else ()
    return depth[0] if depth and isinstance(depth[0], Sym) else None


def _shape(value: Value) -> Any:
    return ov.PartialShape([-1 if isinstance(size, Sym) else size for size in value.shape])


def _type(value: Value) -> Any:
    return ov.Type(np.dtype(value.dtype))


class Network:
    """A partition as OpenVINO's nodes. Raises `FormatError` if they do not fit together.

    `unbounded` has the positions of the inputs that may be huge or NaN. With `saturates`, no int8
    kernel gets a factor of more than 7 bits.
    Without `checks_attention`, the guards after an attention do not rely on `norms`.

    Attributes:
        sizes: The dynamic sizes that no input's shape gives, each with its int64 parameter.
        norms: The results are right only if each of these is below `hazards.MODERATE`.
        checks: Scalars that are finite only if the inputs of quantized layers are.
    """

    def __init__(
        self,
        graph: Subgraph,
        unbounded: Collection[int],
        saturates: bool,
        checks_attention: bool = True,
    ) -> None:
        self._graph = graph
        self._readers: hazards.Readers = {**graph.readers(), **dict.fromkeys(graph.outputs, ())}
        self._saturates = saturates
        self._bounds = {
            value: UNBOUNDED if position in unbounded else MODERATE * (value.dtype == "float32")
            for position, value in enumerate(graph.inputs)
        }
        self._may_be_empty = EMPTY in unbounded
        self._may_overflow = OVERFLOW in unbounded
        self._checks_attention = checks_attention
        self._varying = set(graph.inputs)
        self._attention_results: set[Value] = set()
        self._nodes: dict[Value, Any] = {}
        self._fake_quantized: dict[Value, Any] = {}
        self._slices: dict[Value, tuple[set[int], Any, tuple[Any, ...]]] = {}
        self._dims: dict[Dim, Any] = {}
        self.sizes: dict[Dim, Any] = {}
        self.norms: list[Any] = []
        self.checks: list[Any] = []
        where = "an input"
        try:
            self._barriers = set(barriers(graph, saturates))
            self._parameters = [ov.op.Parameter(_type(x), _shape(x)) for x in graph.inputs]
            for position, parameter in enumerate(self._parameters):
                parameter.output(0).set_names({f"input{position}"})
                self._nodes[graph.inputs[position]] = parameter.output(0)
            for number, op in enumerate(graph.ops):
                where = f"{op.type[:60]!r} of {op.origin[:60]!r}"
                self._add(op, f"{op.origin}#{number}")
        except _INVALID as error:
            raise FormatError(f"the OpenVINO payload is invalid at {where}: {error}") from error

    def model(self, results: Collection[Value], checks: bool = False) -> Any:
        outputs = [self[value] for value in results]
        if checks and (self.norms or self.checks):
            outputs.append(node("Concat", *self.norms, *self.checks, axis=0))
        model = ov.Model(outputs, [*self._parameters, *self.sizes.values()], "partition")
        # Default names count all the nodes of the process, and the compile cache hashes them.
        # A helper node takes the origin of a node that reads it.
        for number, each in enumerate(reversed(model.get_ordered_ops())):
            if "#" not in each.get_friendly_name():
                each.set_friendly_name(f"#-{number}")
            origin = each.get_friendly_name().partition("#")[0]
            for position, source in enumerate(each.input_values()):
                if "#" not in (helper := source.get_node()).get_friendly_name():
                    helper.set_friendly_name(f"{origin}#{number}.{position}")
        for number, output in enumerate(model.outputs):
            output.set_names({f"output{number}"})
        return model

    def __getitem__(self, value: Value) -> Any:
        if value not in self._nodes:
            self._bounds[value] = hazards.norm_of(value.data)
            self._nodes[value] = ov.op.Constant(binding.tensor(value.data), True).output(0)
        return self._nodes[value]

    def _add(self, op: Op, name: str) -> None:
        (output,), inputs = op.outputs, [self[value] for value in op.inputs]
        bounds = self._operand_bounds(op)
        attributes = {k: list(v) if isinstance(v, tuple) else v for k, v in op.attributes.items()}
        is_attention = attributes.pop("attention", False)
        for n, x in enumerate(inputs):
            if (op, n) in self._barriers:
                inputs[n] = node("Maximum", -np.inf, x)
                if bounds[n] == UNBOUNDED:
                    inputs[n] = node("Select", is_nan(x), x, inputs[n])
        if op.type in OPERATIONS:
            make = functools.partial(node, op.type, **attributes)
        else:
            make = functools.partial(getattr(self, f"_make_{op.type}"), op, **attributes)
        if UNBOUNDED in bounds:
            result = hazards.guarded(op, inputs, make, self._readers)
            # A row of -inf must give zeros. That guard stops the fusion, so wait for its NaN.
            if is_attention and self._may_overflow:
                is_empty = node("Equal", inputs[0], -np.inf)
                is_empty = node("ReduceLogicalAnd", is_empty, [-1], keep_dims=True)
                result = node("Select", is_empty, 0, result)
            elif is_attention and self._checks_attention:
                self._attention_results.add(hazards.attention_result(output, self._readers))
        else:
            result = make(*inputs)
        if self._may_be_empty and (depth := dynamic_depth(op)) is not None:
            result = node("Select", node("Equal", self._dim(depth), [0]), 0, result)
        fits = result.get_partial_shape().compatible(_shape(output))
        if not fits or result.get_element_type() != _type(output):
            raise ValueError(f"its result is not a {output}")
        if result not in inputs:
            result.get_node().set_friendly_name(name)
        self._nodes[output] = result
        self._bounds.setdefault(output, hazards.bound_of(op, bounds))
        if not self._varying.isdisjoint(op.inputs):
            self._varying.add(output)
        if output in self._attention_results:
            self._check(output)

    def _operand_bounds(self, op: Op) -> list[float]:
        """Checks the operands of a product that could overflow, as those are in memory anyway."""
        bounds = [self._bounds[value] for value in op.inputs]
        may_check = hazards.multiplies(op) and not self._may_overflow and UNBOUNDED not in bounds
        if may_check and hazards.bound_of(op, bounds) == UNBOUNDED:
            for value in op.inputs:
                if value in self._varying and self._bounds[value] > MODERATE:
                    self._check(value)
        return [self._bounds[value] for value in op.inputs]

    def _check(self, value: Value) -> None:
        x = self[value] if value.rank else node("Reshape", self[value], [1], special_zero=False)
        norm = node("ReduceL2", x, list(range(value.rank or 1)), keep_dims=True)
        self.norms.append(node("Reshape", norm, [1], special_zero=False))
        self._bounds[value] = MODERATE

    def _dim(self, size: Dim) -> Any:
        if not isinstance(size, Sym):
            return constant(np.array([size], np.int64))
        if size not in self._dims:
            if x := next((x for x in self._graph.inputs if size in x.shape), None):
                shape = node("ShapeOf", self[x], output_type="i64")
                self._dims[size] = node("Gather", shape, [x.shape.index(size)], [0])
            else:
                self.sizes[size] = ov.op.Parameter(ov.Type.i64, ov.Shape([1]))
                self._dims[size] = self.sizes[size].output(0)
                self._dims[size].set_names({size.to_text()})
        return self._dims[size]

    def _make_Sizes(self, op: Op, dims: list[Dim]) -> Any:
        return node("Concat", *map(self._dim, dims), axis=0)

    def _make_Indices(self, op: Op, x: Any, size: Dim, wraps: bool) -> Any:
        """The adapter checks the range, so these must be an input."""
        if op.inputs[0] not in self._graph.inputs or not isinstance(size, int | Sym):
            raise ValueError("indices must be an input of the partition, and have a limit")
        return node("Convert", x, destination_type="i32")

    def _make_Slice(self, op: Op, x: Any, *bounds: Any) -> Any:
        """A slice is a copy, so a slice of a slice on other axes reads the first one's input."""
        axes = set(op.inputs[4].data.tolist())
        if (first := self._slices.get(op.inputs[0])) and axes.isdisjoint(first[0]):
            axes, x = axes | first[0], first[1]
            bounds = tuple(
                node("Concat", *pair, axis=0) for pair in zip(first[2], bounds, strict=True)
            )
        self._slices[op.outputs[0]] = axes, x, bounds
        return node("Slice", x, *bounds)

    def _make_Convolution(self, op: Op, x: Any, weight: Any, **window: Any) -> Any:
        """OpenVINO moves the stride of a 1x1 kernel into earlier layers.

        That ignores the padding, and may insert a max pool, which loses NaN.
        """
        count, pads = len(window["strides"]), (window["pads_begin"], window["pads_end"])
        is_moved = set(op.inputs[1].shape[2:]) == {1} and set(window["strides"]) != {1}
        if is_moved and (any(map(any, pads)) or self._bounds[op.inputs[0]] == UNBOUNDED):
            x = node("Pad", x, [0, 0, *pads[0]], [0, 0, *pads[1]], pad_mode="constant")
            zeros, axes = [0] * count, list(range(2, 2 + count))
            x = node("Slice", x, zeros, [2**31 - 1] * count, window["strides"], axes)
            window |= {"strides": [1] * count, "pads_begin": zeros, "pads_end": zeros}
        return node("Convolution", x, weight, **window)

    def _make_RMS(self, op: Op, x: Any, axes: Any, eps: float) -> Any:
        mean = node("ReduceMean", node("Power", x, 2), axes, keep_dims=True)
        return node("Multiply", x, node("Power", node("Sqrt", node("Add", mean, eps)), -1))

    def _make_Int4(self, op: Op, packed: Any) -> Any:
        """The floats from 0 to 15 in a constant that has two to a byte."""
        data, shape = op.inputs[0].data, op.outputs[0].fixed_shape
        if 2 * data.nbytes != op.outputs[0].numel:
            raise ValueError("the packed weight has another size")
        nibbles = ov.Tensor(binding.tensor(data).data, ov.Shape(shape), ov.Type.u4)
        return node("Convert", ov.op.Constant(nibbles, True).output(0), destination_type="f32")

    def _make_Weight(self, op: Op, x: Any, scale: Any, on_integers: bool) -> Any:
        """An int8 weight, for an integer kernel if that is right, and otherwise as floats."""
        data = op.inputs[0].data
        if not on_integers or (self._saturates and (data.min() < -64 or data.max() > 64)):
            return constant(data.astype(np.float32) * op.inputs[1].data)
        return node("Multiply", node("Convert", x, destination_type="f32"), scale)

    def _make_Finite(self, op: Op, x: Any, dynamic: bool = False) -> Any:
        """An operand to quantize, with `dynamic` in its matmul. Integers hold no NaN."""
        if self._bounds[op.inputs[0]] == UNBOUNDED:
            flat = node("Reshape", x, [-1], special_zero=False)
            self.checks.append(node("ReduceSum", flat, [0], keep_dims=True))
            self._bounds[op.outputs[0]] = MODERATE
        return x

    def _make_Quantize(self, op: Op, integers: Any, x: Any, low: float, high: float) -> Any:
        """`integers` is computed only if it leaves the partition. Inside, `x` is fake-quantized."""
        fake = node("FakeQuantize", x, low, high, low, high, levels=256)
        self._fake_quantized[op.outputs[0]] = fake
        return integers

    def _make_Dequantize(self, op: Op, integers: Any, real: Any) -> Any:
        """OpenVINO runs a layer on integers if its input is a FakeQuantize."""
        return self._fake_quantized.get(op.inputs[0], real)


def write_ir(delegate: Delegate, stem: Path) -> list[Path]:
    graph = delegate.graph()
    model = Network(graph, (), False, checks_attention=False).model(graph.outputs)
    paths = [stem.with_name(f"{stem.name}.{suffix}") for suffix in ("xml", "bin")]
    try:
        ov.save_model(model, paths[0], compress_to_fp16=False)
    except RuntimeError as error:
        raise OSError(str(error)) from error
    return paths
