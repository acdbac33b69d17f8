"""The public `Plan` and `Program`, and `load`."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from offramp._errors import OfframpError
from offramp._extras import require_torch
from offramp._format import container
from offramp._format.container import PathLike
from offramp._ir.executable import Executable
from offramp._plugin import discovery
from offramp._runtime.instance import Instance
from offramp._runtime.steps import delegate_for

if TYPE_CHECKING:
    import torch

    from offramp._compiler.importer.weights import WeightChecksums
    from offramp._compiler.pipeline import Partitioned
    from offramp._ir.summary import Partition, QuantizationReport, Refusal, Summary
    from offramp._tools.report.profile import Profile


def load(
    path: PathLike,
    *,
    threads: int | None = None,
    simulate: bool = False,
    check_weights: bool = True,
) -> Program:
    """Open a saved program. Its plugins must be installed; only calling it needs their engines.

    Args:
        path: A file that `Program.save` wrote. A large one is mapped into memory: if it is then
            overwritten in place, calls raise `FormatError`. Renaming over it is safe.
        threads: How many threads an engine may use. None means one per usable CPU, up to 8.
        simulate: Let a backend whose engine is not here run on its simulator or emulator.
        check_weights: Compare the weights with their checksums. All else is always checked.
    """
    return Program(container.read(path, check_weights), threads=threads, simulate=simulate)


class Program:
    """A lowered model, which `lower` and `load` make. Call it as you would the model.

    Torch tensors in give torch tensors out, and NumPy arrays give NumPy arrays. Results share
    memory with nothing. Calls from several threads run one at a time.
    """

    def __init__(
        self, executable: Executable, *, threads: int | None = None, simulate: bool = False
    ) -> None:
        self._executable, self._threads, self._simulate = executable, threads, simulate
        self._instance = Instance(executable, threads, simulate)
        self._convention = self._instance.convention

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._instance.call(args, kwargs)

    @property
    def _state(self) -> list[Any]:
        return self._instance.state

    @functools.cached_property
    def plan(self) -> Plan:
        """What runs where, and why."""
        return Plan(self._executable.summary)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Time this call by partition and, where the engine reports it, by operator and module.

        It is the median of a few calls after a first one. The state and inputs stay as they are.
        """
        from offramp._tools.report.timing import profile_call

        arrays, sizes, _ = self._convention.arrays(self._convention.leaves(args, kwargs))
        session = self._instance.session
        with session.lock, self._executable.weights._unchanged():
            return profile_call(self._executable, session, [*arrays, *self._state], sizes)

    def save(self, path: PathLike) -> None:
        """Write the program, with its initial state, to one file. A failure keeps the old file.

        Another format's suffix, such as ".pte", is an error. So is replacing another kind of file.
        """
        container.write(self._executable, path)

    def reset(self) -> None:
        """Put the buffers that the model mutates back to their values at export."""
        self._instance.reset()

    def module(self) -> torch.nn.Module:
        """An `nn.Module` that calls this program, for inference."""
        require_torch("Program.module()")
        from offramp._integrations.module import ProgramModule

        return ProgramModule(self)

    def export_native(self, directory: PathLike) -> list[Path]:
        """Write each partition as its vendor's own files, where the plugin can, and list them."""
        written: list[Path] = []
        try:
            Path(directory).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise OfframpError(
                f"cannot make the directory {directory}: {error.strerror}"
            ) from error
        for step in self._executable.main.partitions():
            plugin = discovery.plugin(step.backend)
            delegate = delegate_for(step, self._executable.weights)
            stem = Path(directory, f"partition{step.partition}-{plugin.name}")
            with (
                self._executable.weights._unchanged(),
                discovery.blame(plugin.package, f"exporting partition {step.partition}"),
            ):
                try:
                    written += plugin.hook.offramp_export_native(delegate=delegate, stem=stem) or ()
                except OSError as error:
                    raise OfframpError(f"cannot write to {directory}: {error}") from error
        return written

    def __copy__(self) -> Program:
        """A program with the same weights, and adapters and state of its own."""
        twin = Program(self._executable, threads=self._threads, simulate=self._simulate)
        twin._instance.state = self._instance.copy_state()
        return twin

    def __deepcopy__(self, memo: object) -> Program:
        return self.__copy__()

    def __reduce__(self) -> NoReturn:
        raise OfframpError("a Program cannot be pickled: save it, and load the file")

    def __repr__(self) -> str:
        backends = [step.backend for step in self._executable.main.partitions()]
        takes = ", ".join(map(str, self._executable.signature.arguments.keys))
        return f"<offramp.Program({takes}) on {', '.join(dict.fromkeys(backends)) or 'no backend'}>"


class Plan:
    """What runs where, and why. `print` it for a summary that fits a screen.

    `partition` and `to_pte` return one, and each `Program` has its own.
    """

    def __init__(
        self,
        summary: Summary,
        partitioned: Partitioned | None = None,
        checksums: WeightChecksums | None = None,
    ) -> None:
        self._summary, self._partitioned, self._checksums = summary, partitioned, checksums

    @property
    def partitions(self) -> list[Partition]:
        """In the order of execution, each with `.backend`, `.nodes` and `.notes`.

        Both branches of a `cond` are listed, and a loop's body once.
        """
        return list(self._summary.partitions)

    @property
    def refusals(self) -> list[Refusal]:
        """Each with `.node`, `.backend` and `.reason`."""
        return list(self._summary.refusals)

    @property
    def quantization(self) -> QuantizationReport | None:
        """What `quantize=` did: `.scheme`, `.layers`, `.float_layers`, `.error`, `.max_error`."""
        return self._summary.quantization

    def lower(
        self, *, threads: int | None = None, simulate: bool = False, verify: bool | None = None
    ) -> Program:
        """Serialize and compile the partitions. The program takes its own copy of the weights.

        Args:
            threads: For the engines' thread pools. None means one per usable CPU, up to 8.
            simulate: Let calls run on a backend's simulator or emulator where its engine is absent.
            verify: Compare each partition with PyTorch on the example inputs, and move nodes that
                are wrong to the next backend. None leaves it to each backend.
        """
        if self._partitioned is None or self._checksums is None:
            raise OfframpError(
                "this plan is a program's, and is lowered already; lower the model again"
            )
        from offramp._compiler.pipeline import build_program

        self._checksums.require_unchanged()
        _, executable = build_program(self._partitioned, verify)
        return Program(executable, threads=threads, simulate=simulate)

    def to_dict(self) -> dict[str, Any]:
        """The whole plan as plain data, for JSON."""
        from offramp._tools.report.data import plan_data

        return plan_data(self._summary)

    def to_html(self, path: PathLike | None = None, *, profile: Profile | None = None) -> str:
        """The plan as one page that needs no network, which is also written to `path`.

        With what `program.profile(...)` gave, the page sizes and ranks by time as well.
        """
        from offramp._format.kinds import PAGE
        from offramp._tools.report.files import write_text
        from offramp._tools.report.page import page

        text = page(self._summary, profile)
        if path is not None:
            write_text(path, text, PAGE)
        return text

    def _repr_html_(self) -> str:
        from offramp._tools.report.page import framed

        return framed(self.to_html())

    def __str__(self) -> str:
        from offramp._tools.report.text import render

        return render(self._summary)

    __repr__ = __str__
