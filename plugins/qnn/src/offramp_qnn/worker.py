"""The functions that run in the child process, and the state that they keep there."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from offramp.sdk import Array, EngineError, Op, Quantization, Subgraph, Value
from offramp_qnn.binding.htp import GRAPH_NAME, Chip, Context, ContextBinary, Htp, Library
from offramp_qnn.binding.power import Power
from offramp_qnn.installation import MachineError, skeleton_folders
from offramp_qnn.socs import soc_name

# The library's path, whether it drives an NPU and not the emulator, and QNN's number for the SoC.
Device = tuple[Path, bool, int]

_FASTRPC = "libcdsprpc.so"
_contexts: dict[int, tuple[Context, Power]] = {}
_power = functools.cache(Power)


@contextlib.contextmanager
def _starting(path: Path, has_npu: bool, doing: str) -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        advice = _npu_advice(path) if has_npu else ""
        raise MachineError(f"Qualcomm's library cannot {doing}: {error}{advice}") from error


def _npu_advice(path: Path) -> str:
    """QNN reports each of these as "Failed to load skel"."""
    try:
        ctypes.CDLL(_FASTRPC)
    except OSError as error:
        return (
            f". It needs the system's FastRPC library, which does not load ({error}). Install "
            f"the distribution's fastrpc package, with the link {_FASTRPC}"
        )
    if not skeleton_folders(path):
        return f". The NPU's own libraries (libQnnHtpV*Skel.so) were not found near {path}"
    return ". Check that the NPU's firmware runs, and that FastRPC's DSP files are installed"


def _prepend(variable: str, folders: Sequence[Path]) -> None:
    if folders:
        os.environ[variable] = ";".join(filter(None, [*map(str, folders), os.getenv(variable)]))


@functools.cache
def _library(path: Path, has_npu: bool) -> Library:
    if has_npu:
        # FastRPC loads the NPU's half of QNN from these folders. It must be of the same release as
        # the library, so ours come first. The second variable, if set, replaces the first.
        _prepend("ADSP_LIBRARY_PATH", skeleton_folders(path))
        if "DSP_LIBRARY_PATH" in os.environ:
            _prepend("DSP_LIBRARY_PATH", skeleton_folders(path))
    with _starting(path, has_npu, "start"):
        return Library(path)


@functools.cache
def _chip(path: Path, has_npu: bool) -> Chip:
    with _starting(path, has_npu, "identify this machine's chip"):
        return _library(path, has_npu).chip()


# The validator answers for the SoC that was opened last, so a change of SoC opens it again.
@functools.lru_cache(maxsize=1)
def _htp(device: Device) -> Htp:
    path, has_npu, soc = device
    is_local = has_npu and soc == _chip(path, has_npu).number
    doing = "open the NPU" if is_local else f"target {soc_name(soc)}"
    with _starting(path, has_npu, doing):
        return Htp(_library(path, has_npu), None if is_local else soc)


def start(path: Path, has_npu: bool) -> tuple[str, Chip]:
    chip = _chip(path, has_npu)
    return _htp((path, has_npu, chip.number)).library.version, chip


def _known_good() -> Subgraph:
    """An addition on integers, which every chip has."""
    unit = Quantization(scale=np.ones((1, 1), np.float32), zero_point=np.zeros((1, 1), np.int32))
    x, y = (Value("uint8", (1, 8), quantization=unit) for _ in range(2))
    return Subgraph((x,), (y,), (Op("ElementWiseAdd", (x, x), (y,), {}),))


def self_test(device: Device, run: bool) -> None:
    binary = _htp(device).compile(_known_good())
    if run:
        with contextlib.closing(Context(_htp(device), binary)) as context:
            context.execute([np.ones((1, 8), np.uint8)])


def validate(device: Device, op: Op, constant: Sequence[bool]) -> str | None:
    htp = _htp(device)
    reason = htp.validate(op, constant)
    if reason and htp.validate(_known_good().ops[0], (False, False)):
        raise EngineError(f"QNN's validator rejects every op: {reason}")
    return reason


def compile_graph(device: Device, graph: Subgraph, name: str = GRAPH_NAME) -> ContextBinary:
    return _htp(device).compile(graph, name)


def load(device: Device, key: int, binary: ContextBinary) -> None:
    htp = _htp(device)
    _contexts[key] = Context(htp, binary), _power(htp.library)


def execute(
    key: int, inputs: Sequence[Array], performance: str = "system"
) -> tuple[list[Array], str | None] | None:
    """The outputs, and why the performance vote failed if it did. None if `key` is not loaded."""
    if key not in _contexts:
        return None
    context, power = _contexts[key]
    with power.voting(performance) as failure:
        return context.execute(inputs), failure


def release(key: int) -> None:
    if key in _contexts:
        _contexts.pop(key)[0].close()
