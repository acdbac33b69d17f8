"""Calls Qualcomm's validator and compiler in the child process."""

import functools
import json
from typing import Any

from offramp.sdk import (
    Compiled,
    Delegate,
    EngineError,
    FormatError,
    OfframpError,
    Op,
    Quantization,
    Value,
)
from offramp_qnn import indices, machine, worker
from offramp_qnn.binding.htp import GRAPH_NAME, ContextBinary, Port, declared_type
from offramp_qnn.installation import MachineError
from offramp_qnn.options import QnnOptions
from offramp_qnn.socs import SOCS

_Type = tuple[str, tuple[int, ...], Quantization | None, bool]


def validate(op: Op, options: QnnOptions) -> str | None:
    """The validator's reason to reject `op`. None too if there is no library to ask."""
    # Half of all ops are float copies, which it always accepts for a chip with fp16.
    has_fp16 = options.soc in SOCS and SOCS[options.soc].has_fp16
    if has_fp16 and op.type == "Reshape" and op.inputs[0].dtype == "float32":
        return None

    def types(values: tuple[Value, ...]) -> tuple[_Type, ...]:
        return tuple(
            (v.dtype, tuple(map(int, v.shape)), v.quantization, v.is_constant) for v in values
        )

    attributes = tuple(op.attributes.items())
    try:
        return _rejection(options, op.type, attributes, types(op.inputs), types(op.outputs))
    except EngineError as error:
        return str(error)
    except MachineError:
        raise
    except OfframpError:  # Planning works without it, and compiling says what is missing.
        return None


@functools.lru_cache(maxsize=4096)
def _rejection(
    options: QnnOptions,
    type: str,
    attributes: tuple[tuple[str, Any], ...],
    inputs: tuple[_Type, ...],
    outputs: tuple[_Type, ...],
) -> str | None:
    def values(types: tuple[_Type, ...]) -> tuple[Value, ...]:
        return tuple(Value(dtype, shape, quantization=q) for dtype, shape, q, _ in types)

    op = Op(type, values(inputs), values(outputs), dict(attributes))
    constant = [is_constant for *_, is_constant in inputs]
    reason = machine.call(worker.validate, options, op, constant)
    if reason and "support FP16" in reason:
        return f"{options.soc} has no fp16, so its NPU runs only what quantize= puts on integers"
    return reason and f"Qualcomm's validator rejects {type}: {reason}"


def compile_delegate(delegate: Delegate, name: str = GRAPH_NAME) -> ContextBinary:
    options, graph = delegate.options, delegate.graph()
    indices.input_ranges(graph)  # Rejects gathers whose indices cannot be checked.
    return machine.call(worker.compile_graph, options, graph, name)


def to_compiled(binary: ContextBinary, soc: str) -> Compiled:
    ports = [(port.id, port.name) for port in (*binary.inputs, *binary.outputs)]
    info = {"soc": soc, "sdk_version": binary.sdk_version, "ports": json.dumps(ports)}
    return Compiled(data=binary.data, info=info)


def stored_binary(delegate: Delegate) -> ContextBinary | None:
    """The context binary that was saved with the delegate, if there is one."""
    if delegate.compiled is None:
        return None
    info, values = delegate.compiled.info, (*delegate.inputs, *delegate.outputs)
    try:
        soc, sdk_version = info["soc"], info["sdk_version"]
        ports = tuple(
            Port(int(id), str(name), *declared_type(value), value.quantization)
            for (id, name), value in zip(json.loads(info["ports"]), values, strict=True)
        )
    except (KeyError, TypeError, ValueError) as error:
        raise FormatError(f"the description of a QNN context binary is damaged: {error}") from error
    # The emulator would load a binary for any chip.
    if soc != delegate.options.soc:
        raise FormatError(
            f"the QNN context binary was compiled for {soc}, but the program is for "
            f"{delegate.options.soc}; lower the model again"
        )
    count = len(delegate.inputs)
    return ContextBinary(delegate.compiled.data, sdk_version, ports[:count], ports[count:])
