"""Records what ExecuTorch's Samsung backend would send to the SDK for an exported program.

    python samsung_oracle.py MODEL.pt2 RECORD.json

Its wheel has the visitors but not the two native modules below them, so recorders take their
place. That changes `sys.modules`, which is why this runs in a process of its own.
"""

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
        # The float ends of a quantized graph get no kind, and a scale of 1.
        if (kind, scales, zero_points) != ("", [1], [0]):
            assert kind == "AINT8"
            self.record.update(scales=scales, zero_points=zero_points)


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
    Init = SetGraphInputTensors = SetGraphOutputTensors = FinishBuild = Serialize = MagicMock()

    def __init__(self):
        self.tensors = []

    def DefineTensor(self, tensor):
        self.tensors.append(tensor.record)
        return len(self.tensors) - 1

    def DefineOpNode(self, op):
        ends = {
            side: [self.tensors[i] for i in getattr(op, side)] for side in ("inputs", "outputs")
        }
        RECORDED.append({"type": op.type, "parameters": op.parameters, **ends})


class Compiler:
    Init = Destroy = MagicMock()
    IsNodeSupportedByBackend = MagicMock(return_value=False)
    Compile = MagicMock(return_value=b"model")


def install(name, **members):
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members)
    return module


def main(model, record):
    import executorch.backends.samsung as samsung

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

    spec = compile_options.gen_samsung_backend_compile_spec("E9955")
    to_edge_transform_and_lower(
        torch.export.load(model),
        partitioner=[EnnPartitioner([spec])],
        compile_config=get_edge_compile_config(),
    )
    Path(record).write_text(json.dumps(RECORDED))


if __name__ == "__main__":
    main(*sys.argv[1:])
