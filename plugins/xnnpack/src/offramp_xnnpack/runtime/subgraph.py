"""Defines a partition's values and nodes in an `xnn_subgraph_t`."""

import ctypes
from ctypes import c_uint32, c_void_p
from typing import Any

from offramp.sdk import Array, Value
from offramp_xnnpack import binding
from offramp_xnnpack.binding import DATATYPE
from offramp_xnnpack.runtime.engine import Engine
from offramp_xnnpack.sizing import SizedGraph
from offramp_xnnpack.validation.dtypes import channel_scales, kind_of, parameter_kind
from offramp_xnnpack.validation.shapes import BIASED, PACKING, Shape


class Definer:
    """Defines values in a subgraph. Keep it until the runtime exists: it holds their scales."""

    def __init__(self, library: ctypes.CDLL, subgraph: c_void_p) -> None:
        self._library = library
        self._subgraph = subgraph
        self._scales: list[Array] = []

    def activation(
        self, value: Value, shape: Shape, external: int = binding.NO_VALUE, flags: int = 0
    ) -> int:
        qparams, kind = value.quantization, str(kind_of(value))
        address = value.data.ctypes.data if value.is_constant else None
        tensor = len(shape), binding.size_array(shape), address, external, flags
        if kind in ("f32", "f16"):
            return self._define("tensor_value", DATATYPE[kind], *tensor)
        encoding = (
            (0, 1.0) if qparams is None else (qparams.zero_point.item(), qparams.scale.item())
        )
        return self._define("quantized_tensor_value", DATATYPE[kind], *encoding, *tensor)

    def parameter(self, value: Value, shape: Shape, data: Array) -> int:
        qparams, kind = value.quantization, str(parameter_kind(value))
        rest = binding.size_array(shape), data.ctypes.data, binding.NO_VALUE, 0
        if qparams is None:
            return self._define("tensor_value", DATATYPE[kind], len(shape), *rest)
        scale = channel_scales(qparams, shape[0], kind)
        self._scales.append(scale)
        first = DATATYPE[kind], qparams.zero_point.item(0), scale.ctypes.data, len(shape), 0
        if kind == "qb4":
            block = shape[1] // scale.shape[1]
            return self._define("blockwise_quantized_tensor_value", *first, block, *rest)
        return self._define("channelwise_quantized_tensor_value_v2", *first, *rest)

    def dynamic(self, source: int, shape: Shape, axes: int) -> int:
        """`source`, dynamically quantized to int8 with one range over its last `axes` axes."""
        tensor = len(shape), axes, binding.size_array(shape), binding.NO_VALUE, 0
        result = self._define("dynamically_quantized_tensor_value", DATATYPE["qd8"], *tensor)
        convert = binding.UNARY["convert"]
        self._library.xnn_define_unary(self._subgraph, convert, None, source, result, 0)
        return result

    def _define(self, function: str, *arguments: object) -> int:
        new_id = ctypes.c_uint32()
        define = getattr(self._library, f"xnn_define_{function}")
        define(self._subgraph, *arguments, ctypes.byref(new_id))
        return new_id.value


def define_subgraph(
    engine: Engine,
    subgraph: c_void_p,
    sized: SizedGraph,
    externals: list[Value],
    inputs: set[Value],
) -> Definer:
    """Put the values and the nodes into an empty subgraph."""
    values, shapes = Definer(engine.library, subgraph), sized.shapes
    ids: dict[Value, int] = {}
    for number, value in enumerate(externals):
        role = binding.EXTERNAL_INPUT if value in inputs else binding.EXTERNAL_OUTPUT
        ids[value] = values.activation(value, shapes[value], number, role)

    def id_of(value: Value) -> int:
        if value not in ids:
            ids[value] = values.activation(value, shapes[value])
        return ids[value]

    for op, node in sized.nodes:
        x, *others = op.inputs
        operands: list[Any] = [id_of(x)]
        if node.dynamic_axes:
            operands = [values.dynamic(ids[x], shapes[x], node.dynamic_axes)]
        if op.type in PACKING and others[0].is_constant:
            arrays = [engine.weights.weight_of(op), *(bias.data for bias in others[1:])]
            operands += map(values.parameter, others, map(shapes.__getitem__, others), arrays)
        else:
            operands += map(id_of, others)
        if op.type == "concatenate":
            operands = [len(operands), (c_uint32 * len(operands))(*operands)]
        elif op.type in BIASED and len(operands) == 2:
            operands.append(binding.NO_VALUE)
        define = getattr(engine.library, f"xnn_define_{node.function}")
        define(subgraph, *node.parameters, *operands, id_of(op.outputs[0]), node.flags)
    return values
