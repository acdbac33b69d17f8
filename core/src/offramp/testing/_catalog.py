"""The operators and their samples: PyTorch's OpInfo database, the kit's own, and probes."""

import dataclasses
import functools
import re
from typing import Any

import torch
from torch import Tensor, nn

from offramp._errors import OfframpError
from offramp._plugin import discovery
from offramp._torch_internals import pytree
from offramp._torch_internals.conformance import opinfo_database
from offramp.testing._grids import GRIDS, groups
from offramp.testing._results import AFTER_CONV, GRID, MODEL, PROBE, QUANTIZED, SCENARIO
from offramp.testing._sample import Sample, is_image, seeded
from offramp.testing._scenarios import SCENARIOS
from offramp.testing._scenarios.models import MODELS

# A model holds these operators' further tensors as weights, so their samples do too.
_LAYERS = re.compile(
    r"nn\.functional\.(conv.*|linear|bilinear|prelu)|.*(batch|group|instance|layer|rms)_norm.*"
)


@functools.cache
def opinfos() -> dict[str, Any]:
    """The entries that support float32 on the CPU. Importing them changes torch's global state."""
    try:
        op_db = opinfo_database()
    except ModuleNotFoundError as error:
        raise OfframpError(
            f"PyTorch's OpInfo database needs the package {error.name}: "
            "run pip install '.[testing]' in a clone of Offramp"
        ) from error
    return {op.full_name: op for op in op_db if torch.float32 in op.supported_dtypes("cpu")}


def operator_names(with_opinfo: bool) -> list[str]:
    ours = [*(GRID + name for name in GRIDS), *(QUANTIZED + name for name in groups.GRIDS)]
    ours += [SCENARIO + name for name in SCENARIOS]
    ours += [MODEL + name for name in MODELS]
    return [*ours, *(sorted(opinfos()) if with_opinfo else ())]


def samples_of(operator: str) -> dict[str, Sample]:
    """The operator's samples by name, the same in every process."""
    kind, _, name = operator.partition(".")
    if operator.startswith(PROBE):
        return _probes(name)
    if operator.startswith((QUANTIZED, SCENARIO, MODEL)):
        grid = {QUANTIZED: groups.GRIDS, SCENARIO: SCENARIOS, MODEL: MODELS}[f"{kind}."][name]
        return {str(number): sample for number, sample in enumerate(seeded(list, grid()))}
    is_grid = operator.startswith(GRID)
    source = GRIDS[operator.removeprefix(GRID)]() if is_grid else _opinfo_samples(operator)
    samples = {}
    for number, sample in enumerate(seeded(list, source)):
        samples[str(number)] = sample
        first = next(iter(sample.inputs(lambda x: x)), None)
        if is_image(first, ranks=(3, 4, 5) if is_grid else (4,)):
            samples[f"{number}{AFTER_CONV}"] = dataclasses.replace(sample, after_conv=True)
    return samples


def _probes(backend: str) -> dict[str, Sample]:
    plugin = discovery.plugin(backend)
    with discovery.blame(plugin.package, "making its probes"):
        probes = seeded(lambda: plugin.hook.offramp_probes(torch=torch)) or {}
        return {name: Sample(function, tuple(args)) for name, (function, *args) in probes.items()}


def _opinfo_samples(operator: str) -> Any:
    op = opinfos()[operator]
    for sample in op.sample_inputs("cpu", torch.float32):
        rest = (tuple(sample.args), dict(sample.kwargs))
        if _LAYERS.fullmatch(operator):
            rest = pytree.tree_map_only(Tensor, lambda x: nn.Parameter(x, False), rest)
        yield Sample(
            op, (sample.input, *rest[0]), rest[1], undefined=op.has_nondeterministic_output
        )
