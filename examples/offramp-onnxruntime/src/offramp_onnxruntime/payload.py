"""The payload: an ONNX model whose external data are blocks of Offramp's `Weights`.

Its inputs are the partition's, then one int64 for each dynamic size that an operator needs. Such
an input is named by the size's expression.
"""

from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from offramp.sdk import Array, Delegate, FormatError, Serializer, Subgraph, Value, Weights

OPSET = helper.make_opsetid("", 23)
# ONNX Runtime infers shapes before it reads external data, so shapes and axes must be inline.
INLINE_BYTES = 512


class OnnxSerializer(Serializer):
    def serialize(self, graph: Subgraph, weights: Weights) -> bytes:
        names = {value: f"input.{i}" for i, value in enumerate(graph.inputs)}
        names |= {value: f"output.{i}" for i, value in enumerate(graph.outputs)}
        sizes: dict[str, Value] = {}
        nodes: list[onnx.NodeProto] = []
        constants: list[onnx.TensorProto] = []
        for op in graph.ops:
            if op.type == "DynamicSize":
                names[op.outputs[0]] = size = op.attributes["size"].to_text()
                sizes[size] = op.outputs[0]
                continue
            for value in (*op.inputs, *op.outputs):
                if value not in names:
                    names[value] = f"value.{len(names)}"
                    if value.is_constant:
                        constants.append(initializer(names[value], value.data, weights))
            attributes = dict(op.attributes)
            if op.type == "Cast":
                attributes["to"] = element_type(op.outputs[0].dtype)
            inputs, outputs = [names[v] for v in op.inputs], [names[v] for v in op.outputs]
            name = f"{op.origin}.{len(nodes)}"
            nodes.append(helper.make_node(op.type, inputs, outputs, name, **attributes))

        takes = [declaration(names[value], value) for value in (*graph.inputs, *sizes.values())]
        gives = [declaration(names[value], value) for value in graph.outputs]
        body = helper.make_graph(nodes, "partition", takes, gives, constants)
        model = helper.make_model_gen_version(body, opset_imports=[OPSET])
        return bytes(model.SerializeToString())


def element_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def declaration(name: str, value: Value) -> onnx.ValueInfoProto:
    shape = [dim if isinstance(dim, int) else dim.to_text() for dim in value.shape]
    return helper.make_tensor_value_info(name, element_type(value.dtype), shape)


def initializer(name: str, data: Array, weights: Weights) -> onnx.TensorProto:
    if data.nbytes <= INLINE_BYTES:
        return numpy_helper.from_array(data, name)
    tensor = onnx.TensorProto(name=name, data_type=element_type(data.dtype.name), dims=data.shape)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=str(weights.add(data)))
    return tensor


def decode(delegate: Delegate) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """The model, and its external initializers by name, as views of the program's weights."""
    arrays = {}
    try:
        model = onnx.load_model_from_string(delegate.payload)
        for tensor in model.graph.initializer:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                (location,) = tensor.external_data
                dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type).name
                arrays[tensor.name] = delegate.weights.get(int(location.value), dtype, tensor.dims)
    except (DecodeError, KeyError, ValueError) as error:
        raise FormatError(f"The payload is not an ONNX model of this backend: {error}") from error
    return model, arrays


def export(delegate: Delegate, stem: Path) -> Path:
    """Write the partition as one `.onnx` file, with its weights inside."""
    model, arrays = decode(delegate)
    for tensor in model.graph.initializer:
        if tensor.name in arrays:
            tensor.CopyFrom(numpy_helper.from_array(arrays[tensor.name], tensor.name))
    path = stem.with_name(f"{stem.name}.onnx")
    onnx.save_model(model, path)
    return path
