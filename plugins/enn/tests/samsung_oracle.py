"""Records what ExecuTorch's Samsung backend would send to the SDK for an exported program.

    python samsung_oracle.py MODEL.pt2 RECORD.json [int8]

With `int8`, that backend's quantizer first converts the model, and MODEL.pt2 is replaced.

Its wheel has the visitors but not the two native modules below them, so recorders take their
place. That changes `sys.modules`, which is why this runs in a process of its own.
"""

import importlib.metadata
import json
import sys
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

import torch

RECORDED = []


class Tensor:
    def __init__(self, name, shape, dtype, layout):
        self.record = {"dtype": dtype, "layout": layout, "dims": list(shape), "data": None}

    def AddData(self, array):
        self.record["data"] = array.tobytes().hex()

    def AddQuantizeParam(self, kind, scales, zero_points):
        assert kind == ("" if self.record["dtype"] == "FLOAT32" else "AINT8")
        self.record.update(scales=list(map(float, scales)), zero_points=zero_points)


class Parameter:
    def __init__(self, key):
        self.key = key

    def SetScalarValue(self, value):
        self.value = value

    SetVectorValue = SetStringValue = SetScalarValue


class Operation:
    def __init__(self, name, type, inputs, outputs):
        self.type, self.inputs, self.outputs, self.parameters = type, inputs, outputs, {}

    def AddOpParam(self, parameter):
        self.parameters[parameter.key] = parameter.value


class Graph:
    Init = SetGraphInputTensors = SetGraphOutputTensors = Serialize = MagicMock()

    def __init__(self):
        self.tensors, self.ops = [], []

    def DefineTensor(self, tensor):
        self.tensors.append(tensor.record)
        return len(self.tensors) - 1

    def DefineOpNode(self, op):
        ends = {
            side: [self.tensors[i] for i in getattr(op, side)] for side in ("inputs", "outputs")
        }
        self.ops.append({"type": op.type, "parameters": op.parameters, **ends})

    def FinishBuild(self):
        """The partitioner tries each node in a graph that it never finishes."""
        RECORDED.extend(self.ops)


class Compiler:
    Init = SetOptions = Destroy = MagicMock()
    IsNodeSupportedByBackend = MagicMock(return_value=False)
    Compile = MagicMock(return_value=b"model")


def install(name, **members):
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members)
    return module


def quantize(path):
    from executorch.backends.samsung.quantizer import Precision
    from executorch.backends.samsung.utils.export_utils import quantize_module

    exported = torch.export.load(path)
    args, _ = exported.example_inputs
    converted = quantize_module(exported.module(), args, [args], Precision.A8W8)
    torch.export.save(torch.export.export(converted, args), path)


def main(model, record, precision=None):
    import executorch.backends.samsung as samsung

    assert not importlib.metadata.version("executorch").startswith(("1.4.", "1.5."))

    package = "executorch.backends.samsung.python"
    samsung.python = install(
        package,
        PyEnnWrapperAdaptor=install(f"{package}.PyEnnWrapperAdaptor", EnnWrapper=Compiler),
        PyGraphWrapperAdaptor=install(
            f"{package}.PyGraphWrapperAdaptor",
            PyEnnGraphWrapper=Graph,
            PyEnnTensorWrapper=Tensor,
            PyEnnOpWrapper=Operation,
            OpParamWrapper=Parameter,
        ),
    )
    from executorch.backends.samsung.partition.enn_partitioner import EnnPartitioner
    from executorch.backends.samsung.serialization import compile_options
    from executorch.backends.samsung.utils.export_utils import get_edge_compile_config
    from executorch.exir import to_edge_transform_and_lower

    if precision == "int8":
        quantize(model)
    spec = compile_options.gen_samsung_backend_compile_spec("E9955")
    to_edge_transform_and_lower(
        torch.export.load(model),
        partitioner=[EnnPartitioner([spec])],
        compile_config=get_edge_compile_config(),
    )
    Path(record).write_text(json.dumps(RECORDED))


if __name__ == "__main__":
    main(*sys.argv[1:])
