"""Runs a payload in an ONNX Runtime session."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as status

from offramp.sdk import (
    Array,
    Delegate,
    EngineError,
    InputError,
    RunSettings,
    RuntimeAdapter,
    Sym,
    evaluate,
)

from .payload import decode

# ONNX Runtime's exceptions share no base class.
FAILURES = (
    status.Fail,
    status.InvalidArgument,
    status.InvalidGraph,
    status.NotImplemented,
    status.RuntimeException,
)


class OnnxRuntime(RuntimeAdapter):
    def __init__(self, delegate: Delegate, settings: RunSettings) -> None:
        super().__init__(delegate, settings)
        model, arrays = decode(delegate)
        names = [value.name for value in model.graph.input]
        self.tensors = names[: len(delegate.inputs)]
        self.sizes = {name: Sym.from_text(name) for name in names[len(delegate.inputs) :]}

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = settings.threads
        options.log_severity_level = 4  # Each error is also an exception.
        # Threads that spin after a call would slow down the program's next partition.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        weights = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in arrays.values()]
        options.add_external_initializers(list(arrays), weights)
        try:
            self.session = onnxruntime.InferenceSession(
                delegate.payload, options, providers=["CPUExecutionProvider"]
            )
        except FAILURES as error:
            # A node's name is its operation's origin and a number, and messages quote it.
            quoted = set(re.findall(r"[\w.]+", str(error)))
            origins = [n.name.rpartition(".")[0] for n in model.graph.node if n.name in quoted]
            message = f"ONNX Runtime rejected the partition: {error}"
            raise EngineError(message, origins=origins) from error

    def run(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> Sequence[Array]:
        feed = dict(zip(self.tensors, inputs, strict=True))
        for name, size in self.sizes.items():
            feed[name] = np.array([evaluate(size, sizes)], np.int64)
        try:
            return list(self.session.run(None, feed))
        except status.InvalidArgument as error:  # Such as an index out of range.
            raise InputError(f"ONNX Runtime refused the inputs: {error}") from error
        except FAILURES as error:
            raise EngineError(f"ONNX Runtime failed: {error}") from error

    def close(self) -> None:
        del self.session
