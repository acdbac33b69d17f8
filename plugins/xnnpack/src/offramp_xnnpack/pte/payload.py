"""Writes operations in the schema of ExecuTorch's XNNPACK delegate. Constants are named data."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema
from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import (
    serialize_xnnpack_binary,
)

from offramp.sdk import Array, Op, PteDelegate, Value, evaluate
from offramp_xnnpack import binding
from offramp_xnnpack.pte.compose import PLAIN
from offramp_xnnpack.validation.dtypes import channel_scales, is_packed, kind_of, parameter_kind
from offramp_xnnpack.validation.shapes import BIASED, PACKING

_NO_VALUE, _NO_OFFSET = 2**32 - 1, 2**64 - 1
_INPUT, _OUTPUT = 1, 2
# These flags go to the XNNPACK that is inside ExecuTorch's runtime.
_TRANSPOSE_B, _ALIGN_CORNERS, _KEEP_DIMS = 0x1, 0x8, 0x40
_DATATYPES = {
    "f32": "fp32",
    "f16": "fp16",
    "qs8": "qint8",
    "qu8": "quint8",
    "qd8": "qdint8",
    "qc8": "qcint8",
    "qc4": "qcint4",
    "qb4": "qbint4",
    "qc32": "qcint32",
}


def _real(number: float) -> float | str:
    """The schema's values pass through JSON, which has no infinity."""
    return float(number) if math.isfinite(number) else str(float(number))


class Payload:
    """One delegate. Dynamic values are declared at `sizes`; the runtime reshapes on each call."""

    def __init__(
        self, inputs: Sequence[Value], outputs: Sequence[Value], sizes: Mapping[str, int]
    ) -> None:
        self._sizes = sizes
        self._nodes: list[Any] = []
        self._values: list[Any] = []
        self._constants = [schema.ConstantDataOffset(0, 0)]  # Index 0 means "no data".
        self._named_data: dict[str, bytes] = {}
        self._ids: dict[Value, int] = {}
        self._quantized: dict[tuple[Value, int], int] = {}
        self._inputs = [self._activation(value, _INPUT) for value in inputs]
        self._outputs = [self._activation(value, _OUTPUT) for value in outputs]

    def add(self, op: Op) -> None:
        packs = op.type in PACKING
        ids = [
            self._parameter(value, op)
            if packs and i and value.is_constant
            else self._activation(value)
            for i, value in enumerate(op.inputs)
        ]
        if op.attributes.get("dynamic"):
            ids[0] = self._dynamic(op.inputs[0], 1 if op.type == "fully_connected" else 3)
        if op.type in BIASED:
            ids = [*ids, _NO_VALUE][:3]
        limits = None
        if "output_min" in op.attributes:
            low, high = op.attributes["output_min"], op.attributes["output_max"]
            limits = schema.OutputMinMax(_real(low), _real(high))
        node = _node(op, ids, self._activation(op.outputs[0]))
        self._nodes.append(schema.XNode(node, len(self._nodes), limits))

    def finish(self) -> PteDelegate:
        graph = schema.XNNGraph(
            version="0",
            xnodes=self._nodes,
            xvalues=self._values,
            num_externs=len(self._inputs) + len(self._outputs),
            input_ids=self._inputs,
            output_ids=self._outputs,
            constant_data=self._constants,
        )
        payload = serialize_xnnpack_binary(graph, bytearray())
        return PteDelegate(
            backend_id="XnnpackBackend", payload=payload, named_data=self._named_data
        )

    def _activation(self, value: Value, flags: int = 0) -> int:
        if value not in self._ids:
            qparams = value.quantization
            encoding = qparams and schema.PerTensorQuant(
                qparams.scale.item(), qparams.zero_point.item()
            )
            data = self._store(value.data) if value.is_constant else 0
            self._ids[value] = self._define(
                kind_of(value), self._shape(value), encoding, data, flags
            )
        return self._ids[value]

    def _dynamic(self, value: Value, axes: int) -> int:
        """`value`, dynamically quantized to int8 with one range over its last `axes` axes."""
        if (value, axes) not in self._quantized:
            result = self._define("qd8", self._shape(value), schema.PerTokenDynamicQuant(axes))
            convert = schema.XNNConvert(self._activation(value), result, 0)
            self._nodes.append(schema.XNode(convert, len(self._nodes)))
            self._quantized[value, axes] = result
        return self._quantized[value, axes]

    def _parameter(self, value: Value, op: Op) -> int:
        """A weight or a bias, which XNNPACK repacks."""
        kind, shape, encoding = parameter_kind(value), self._shape(value), None
        if is_packed(value):
            shape[1] *= 2
        if value.quantization:
            scale = channel_scales(value.quantization, shape[0], kind)
            if kind == "qb4":
                block, index = shape[1] // scale.shape[1], self._store(scale)
                encoding = schema.PerChannelGroupQuant([], 0, block, None, index, scale.size)
            else:
                encoding = schema.PerChannelQuant([], 0, self._store(scale), scale.size)
        return self._define(kind, shape, encoding, self._store(value.data, _use_of(op)))

    def _shape(self, value: Value) -> list[int]:
        return [evaluate(dim, self._sizes) for dim in value.shape]

    def _define(
        self, kind: str | None, shape: list[int], encoding: Any, data: int = 0, flags: int = 0
    ) -> int:
        """A new value. Inputs and outputs come first, so their ids are their places in the call."""
        number = len(self._values)
        datatype = schema.XNNDatatype[f"xnn_datatype_{_DATATYPES[str(kind)]}"]
        external = number if flags else _NO_VALUE
        tensor = schema.XNNTensorValue(datatype, len(shape), shape, data, external, flags, number)
        quantized = encoding and schema.XNNQuantizedTensorValue(tensor, encoding)
        self._values.append(schema.XValue(quantized or tensor))
        return number

    def _store(self, array: Array, use: bytes = b"") -> int:
        """The runtime caches packed weights by their key alone, and across files. So the data ends
        in a digest of their `use`, which is also the room that vector kernels read past the end.

        Data inside the payload would not do: the runtime frees that once it has loaded.
        """
        tail = hashlib.sha512(use).digest() * 2
        data = b"".join([np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, tail])
        key = hashlib.sha256(data).hexdigest()
        self._named_data.setdefault(key, data)
        self._constants.append(schema.ConstantDataOffset(_NO_OFFSET, len(data), key))
        return len(self._constants) - 1


def _use_of(op: Op) -> bytes:
    """All that the packed form of an operation's weights depends on, apart from their data."""
    shapes = [value.shape for value in op.inputs[1:]]
    encoding = (value.quantization for value in (*op.inputs, *op.outputs))
    numbers = [
        part.tobytes()
        for qparams in encoding
        if qparams
        for part in (qparams.scale, qparams.zero_point)
    ]
    kernel = f"{op.type}_fp16" if op.inputs[0].dtype == "float16" else op.type
    return b"".join([repr((kernel, shapes, op.attributes)).encode(), *numbers])


def _node(op: Op, ids: list[int], output: int) -> Any:
    """The schema's dataclasses take their fields in the order of XNNPACK's own functions."""
    given, ends = op.attributes, (*ids, output)
    if op.type in PLAIN:
        return getattr(schema, f"XNN{PLAIN[op.type]}")(*ends, 0)
    match op.type:
        case "elu":
            return schema.XNNELU(given["alpha"], *ends, 0)
        case "leaky_relu":
            return schema.XNNLeakyReLU(given["negative_slope"], *ends, 0)
        case "fully_connected":
            return schema.XNNFullyConnected(*ends, 0)
        case "batch_matrix_multiply":
            return schema.XNNBatchMatrixMultiply(*ends, _TRANSPOSE_B * given["transpose_b"])
        case "convolution_2d" | "deconvolution_2d":
            outputs, height, width, inputs = map(int, op.inputs[1].shape)
            window = *given["padding"], height, width, *given["stride"], *given["dilation"]
            channels = inputs, outputs // given["groups"], given["groups"]
            kind = schema.XNNConv2d if op.type == "convolution_2d" else schema.XNNConvTranspose2d
            return kind(*window, *channels, *given.get("adjustment", (0, 0)), *ends, 0)
        case "average_pooling_2d" | "max_pooling_2d":
            window = *given["padding"], *given["kernel"], *given["stride"]
            kind = schema.XNNMaxPooling2d if "dilation" in given else schema.XNNAvgPooling2d
            return kind(*window, *given.get("dilation", (1, 1)), *ends, 0)
        case "global_average_pooling_2d":
            return schema.XNNGlobalAvgPooling2d(*ends, _KEEP_DIMS)
        case "static_resize_bilinear_2d":
            flags = _ALIGN_CORNERS * given["align_corners"]
            return schema.XNNStaticResizeBilinear2D(*given["size"], *ends, flags)
        case "static_reshape":
            return schema.XNNStaticReshape(len(given["shape"]), list(given["shape"]), *ends, 0)
        case "static_transpose":
            return schema.XNNStaticTranspose(len(given["perm"]), list(given["perm"]), *ends, 0)
        case "static_slice":
            offsets, sizes = list(given["offsets"]), list(given["sizes"])
            return schema.XNNStaticSlice(len(sizes), offsets, sizes, *ends, 0)
        case "static_constant_pad":
            before, after = list(given["before"]), list(given["after"])
            return schema.XNNStaticConstantPad(before, after, _real(given["value"]), *ends, 0)
    *four, fifth = [*ids, *[_NO_VALUE] * (binding.MAX_CONCATENATED)][:5]
    return getattr(schema, f"XNNConcatenate{len(ids)}")(given["axis"], *four, output, 0, fifth)
