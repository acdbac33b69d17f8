"""A backend for `tune`, whose options give a call's time on a fake clock, and its faults."""

import os
import signal
import time
from dataclasses import dataclass

import numpy as np

import toy_backend
from offramp.sdk import Availability, Backend, Compiled, EngineError, Scheme, hookimpl, visitors_in

# Tests replace these. `declared` holds further arguments of the `Backend`.
now = [0.0]
declared = {}
opened = set()
load = [lambda: 1.0]


@dataclass(frozen=True)
class Options(toy_backend.Options):
    seconds: float = 0.01
    fault: str = ""
    half: bool = False


class Runtime(toy_backend.Runtime):
    def __init__(self, delegate, settings):
        super().__init__(delegate, settings)
        opened.add(id(self))

    def run(self, inputs, sizes):
        options = self.delegate.options
        now[0] += options.seconds * load[0]()
        if options.fault == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if options.fault == "error":
            raise EngineError("cannot open /home/someone/lib/<b>engine.so")
        if options.fault == "bug":
            raise KeyError("oops")
        if options.fault == "interrupt" and declared:  # Not in the child, which has none.
            raise KeyboardInterrupt
        results = super().run(inputs, sizes)
        if options.fault == "nan":
            results[0].flat[0] = np.nan
        return results

    def close(self):
        opened.discard(id(self))


@hookimpl
def offramp_backend():
    defaults = {
        "tolerance": lambda options: 1e-2 if options.half else 1e-4,
        "schemes": {"w8": Scheme()},
        "availability": Availability,
    }
    return Backend("timed", options=Options, dynamic_shapes=True, **defaults | declared)


@hookimpl
def offramp_node_visitors():
    return visitors_in("toy_backend")


@hookimpl
def offramp_compile(delegate):
    fault = delegate.options.fault
    if fault == "compiler crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    if fault == "compiler hang":
        time.sleep(600)
    if fault == "compiler bug":
        raise KeyError("oops")
    constants = [v.data for op in delegate.graph().ops for v in op.inputs if v.is_constant]
    return Compiled(data=b"".join(constant.tobytes() for constant in constants))


@hookimpl
def offramp_runtime_adapter():
    return Runtime
