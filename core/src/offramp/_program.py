"""The public `Plan`, `Program` and `Method`, and `load`.

They refer to each other, so they share this file. The work is done in `_runtime` and `_tools`.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from offramp._errors import OfframpError
from offramp._extras import require_torch
from offramp._format import container
from offramp._format.container import PathLike
from offramp._format.program import metadata_text
from offramp._ir.executable import FORWARD, Executable
from offramp._ir.merge import merged
from offramp._ir.summary import variant_label
from offramp._plugin import run_options
from offramp._plugin.discovery import checked_run_options
from offramp._runtime.instance import Instance, Methods
from offramp._runtime.native import export_native
from offramp._runtime.specs import TensorSpec as TensorSpec
from offramp._runtime.specs import input_specs, output_specs
from offramp._runtime.steps import check_threads

if TYPE_CHECKING:
    import torch

    from offramp._compiler.importer.weights import WeightChecksums
    from offramp._compiler.pipeline import Planned
    from offramp._ir.summary import Partition, QuantizationReport, Refusal, Summary, TuningReport
    from offramp._ir.values import Array
    from offramp._tools.report.profile import Profile

    # A method, the sizes that one variant of it has fixed, and that variant's plan.
    _VariantPlan = tuple[str, Mapping[str, int], Summary]


def load(
    path: PathLike,
    *,
    threads: int | None = None,
    simulate: bool = False,
    check_weights: bool = True,
    options: Mapping[str, Mapping[str, Any]] | None = None,
) -> Program:
    """Open a saved program. Its plugins must be installed; only calling it needs their engines.

    Args:
        path: A file that `Program.save` wrote. A large one is mapped into memory: if it is then
            overwritten in place, calls raise `FormatError`. Renaming over it is safe.
        threads: How many threads an engine may use. None means one per usable CPU, up to 8.
        simulate: Let a backend whose engine is not here run on its simulator or emulator.
        check_weights: Compare the weights with their checksums. All else is always checked.
        options: Run options by backend, such as a device or a cache folder. They are settings of
            this machine, and are never saved. `offramp backends` lists them.
    """
    options = checked_run_options(options)
    executables, metadata = container.read(path, check_weights)
    return Program(
        *executables, threads=threads, simulate=simulate, metadata=metadata, options=options
    )


class Method:
    """One of `program.methods`. Call it as you would that method of the model."""

    def __init__(self, instance: Instance, name: str) -> None:
        self._instance, self._dispatcher = instance, instance.methods[name]
        self._call, self._executable = self._dispatcher.call, self._dispatcher.general.executable

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs)

    @property
    def name(self) -> str:
        """Its key in `program.methods`."""
        return self._executable.method

    @property
    def inputs(self) -> list[TensorSpec]:
        """The tensors and dynamic ints that a call takes, flattened in order."""
        return input_specs(self._described())

    @property
    def outputs(self) -> list[TensorSpec]:
        """The tensors and numbers that a call computes, flattened in order."""
        return output_specs(self._described())

    @property
    def variants(self) -> list[dict[str, int]]:
        """The sizes that each variant has fixed, in the order that calls try them."""
        return [dict(variant.executable.sizes) for variant in self._dispatcher.variants]

    @property
    def ranges(self) -> dict[str, tuple[int, int | None]]:
        """The smallest and the largest value of each dynamic size. None means no limit."""
        return {s.name: (s.minimum, s.maximum) for s in self._executable.signature.symbols}

    @functools.cached_property
    def plan(self) -> Plan:
        """What runs where in this method, and why."""
        executables = [variant.executable for variant in self._dispatcher.variants]
        with run_options.using(self._instance.session.options):
            return Plan._of_executables(executables)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Time this call by partition and, where the engine reports it, by operator and module.

        It is the median of a few calls after a first one. The state and inputs stay as they are.
        """
        from offramp._tools.report.timing import profile_call

        leaves = self._dispatcher.general.convention.leaves(args, kwargs)
        variant, session = self._dispatcher.choose(leaves), self._instance.session
        arrays, sizes, _ = variant.convention.arrays(leaves)
        weights = self._instance.weights
        with session.reserved(), weights._unchanged(), run_options.using(session.options):
            return profile_call(variant, arrays, sizes)

    def _described(self) -> list[Executable]:
        """The variant for any sizes, or else all the static ones."""
        static = [variant.executable for variant in self._dispatcher.variants]
        return static if self._executable.sizes else [self._executable]

    def __repr__(self) -> str:
        takes = ", ".join(map(str, self._executable.signature.arguments.keys))
        return f"<offramp.Method {self.name}({takes})>"


class Program:
    """A lowered model, which `lower` and `load` make. Call it as you would the model.

    Torch tensors in give torch tensors out, and NumPy arrays give NumPy arrays. Results share
    memory with nothing. Calls from several threads run at the same time, unless they use state.

    Attributes:
        methods: Each `Method` by name. Calling the program calls "forward".
        metadata: Your own JSON data, such as labels. `save` writes it as it is then.
    """

    def __init__(
        self,
        *executables: Executable,
        threads: int | None = None,
        simulate: bool = False,
        metadata: Mapping[str, Any] | None = None,
        options: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        self._executables, self._threads, self._simulate = executables, threads, simulate
        self._options = checked_run_options(options)
        with run_options.using(self._options):
            self._instance = instance = Instance(executables, threads, simulate)
        self.methods: Mapping[str, Method] = Methods(
            {n: Method(instance, n) for n in instance.methods}
        )
        self.metadata: dict[str, Any] = copy.deepcopy(dict(metadata or {}))
        self._call = instance.methods[FORWARD].call if FORWARD in instance.methods else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self._call or self._forward._call)(args, kwargs)

    @property
    def _forward(self) -> Method:
        return self.methods[FORWARD]

    @property
    def inputs(self) -> list[TensorSpec]:
        """Those of the method "forward"."""
        return self._forward.inputs

    @property
    def outputs(self) -> list[TensorSpec]:
        """Those of the method "forward"."""
        return self._forward.outputs

    @functools.cached_property
    def plan(self) -> Plan:
        """What runs where, and why, in all the methods."""
        with run_options.using(self._options):
            return Plan._of_executables(self._executables)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """`Method.profile` of the method "forward"."""
        return self._forward.profile(*args, **kwargs)

    def save(self, path: PathLike) -> None:
        """Write the program, with its initial state, to one file. A failure keeps the old file.

        Another format's suffix, such as ".pte", is an error. So is replacing another kind of file.
        """
        container.write(container.Contents(self._executables, self.metadata), path)

    def reset(self) -> None:
        """Put the buffers that the model mutates back to their values at export."""
        self._instance.reset()

    def get_state(self) -> dict[str, Array]:
        """A copy of each buffer that the model mutates, by name, as a NumPy array.

        A dtype that NumPy lacks, such as bfloat16, comes as its bits in unsigned integers.
        """
        return self._instance.get_state()

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replace some or all of the state with copies of these arrays or tensors."""
        self._instance.set_state(state)

    def module(self) -> torch.nn.Module:
        """An `nn.Module` that calls this program, for inference."""
        require_torch("Program.module()")
        from offramp._integrations.module import ProgramModule

        return ProgramModule(self)

    def export_native(self, directory: PathLike) -> list[Path]:
        """Write each partition as its vendor's own files, where the plugin can, and list them."""
        return export_native(self._executables, Path(directory))

    def __copy__(self) -> Program:
        """A program with state of its own. It shares the weights, and the engines' packed ones."""
        twin = Program(
            *self._executables,
            threads=self._threads,
            simulate=self._simulate,
            metadata=self.metadata,
            options=self._options,
        )
        twin._instance.session.common = self._instance.session.common
        twin._instance.state.update(self.get_state())
        return twin

    def __deepcopy__(self, memo: object) -> Program:
        return self.__copy__()

    def __reduce__(self) -> NoReturn:
        raise OfframpError("a Program cannot be pickled: save it, and load the file")

    def __repr__(self) -> str:
        steps = (step for each in self._executables for step in each.main.partitions())
        backends = ", ".join(dict.fromkeys(step.backend for step in steps)) or "no backend"
        if list(self.methods) != [FORWARD]:
            return f"<offramp.Program with {', '.join(self.methods)} on {backends}>"
        takes = ", ".join(map(str, self._forward._executable.signature.arguments.keys))
        return f"<offramp.Program({takes}) on {backends}>"


class Plan:
    """What runs where, and why. `print` it for a summary that fits a screen.

    `partition` and `to_pte` return one, and each `Program` has its own.
    """

    def __init__(self, summary: Summary, variants: Sequence[_VariantPlan] = ()) -> None:
        self._summary, self._variants = summary, variants
        self._options = run_options.current()  # Reports say what can run here with these.
        self._planned: tuple[Planned, WeightChecksums] | None = None

    @classmethod
    def _of_variants(cls, variants: Sequence[_VariantPlan]) -> Plan:
        by_label = {variant_label(method, sizes): summary for method, sizes, summary in variants}
        return cls(merged(by_label), variants)

    @classmethod
    def _of_executables(cls, executables: Sequence[Executable]) -> Plan:
        return cls._of_variants([(each.method, each.sizes, each.summary) for each in executables])

    @classmethod
    def _of(cls, planned: Planned, checksums: WeightChecksums) -> Plan:
        plan = cls._of_variants(
            [
                (
                    v.model.method,
                    v.model.fixed_sizes,
                    planned.with_report(v.summary(), v.model.method),
                )
                for v in planned.variants
            ]
        )
        plan._planned = planned, checksums
        return plan

    @property
    def methods(self) -> dict[str, Plan]:
        """The part of the plan for each method."""
        names = dict.fromkeys(method for method, _, _ in self._variants)
        with run_options.using(self._options):
            return {n: Plan._of_variants([v for v in self._variants if v[0] == n]) for n in names}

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

    @property
    def tuning(self) -> TuningReport | None:
        """What `tune` measured: `.candidates`, and the `.cpu` and `.threads` that they ran on."""
        return self._summary.tuning

    def lower(
        self,
        *,
        threads: int | None = None,
        simulate: bool = False,
        verify: bool | None = None,
        metadata: Mapping[str, Any] | None = None,
        options: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> Program:
        """Serialize and compile the partitions. The program takes its own copy of the weights.

        Args:
            threads: For the engines' thread pools. None means one per usable CPU, up to 8.
            simulate: Let calls run on a backend's simulator or emulator where its engine is absent.
            verify: Compare each partition with PyTorch on the example inputs, and move nodes that
                are wrong to the next backend. None leaves it to each backend.
            metadata: Your own JSON data, such as labels, which is saved with the program.
            options: Run options by backend, as for `load`. Verification uses them too.
        """
        if self._planned is None:
            raise OfframpError(
                "this plan is a program's, and is lowered already; lower the model again"
            )
        from offramp._compiler.pipeline import build_program

        planned, checksums = self._planned
        checksums.require_unchanged()
        check_threads(threads)
        metadata_text(metadata or {})
        with run_options.using(checked_run_options(options)):
            planned, executables = build_program(planned, verify)
            if planned.quantizer:
                # The quantizer may now keep more in float, and the partitions must match it.
                self._planned = planned, checksums
            return Program(*executables, threads=threads, simulate=simulate, metadata=metadata)

    def to_dict(self) -> dict[str, Any]:
        """The whole plan as plain data, for JSON."""
        from offramp._tools.report.data import plan_data

        with run_options.using(self._options):
            return plan_data(self._summary)

    def to_html(self, path: PathLike | None = None, *, profile: Profile | None = None) -> str:
        """The plan as one page that needs no network, which is also written to `path`.

        With what `program.profile(...)` gave, the page sizes and ranks by time as well.
        """
        from offramp._format.kinds import PAGE
        from offramp._tools.report.files import write_text
        from offramp._tools.report.page import page

        with run_options.using(self._options):
            text = page(self._summary, profile)
        if path is not None:
            write_text(path, text, PAGE)
        return text

    def _repr_html_(self) -> str:
        from offramp._tools.report.page import framed

        return framed(self.to_html())

    def __str__(self) -> str:
        from offramp._tools.report.text import render

        with run_options.using(self._options):
            return render(self._summary)

    __repr__ = __str__
