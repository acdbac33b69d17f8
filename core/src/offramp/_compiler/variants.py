"""`sizes=`: a static variant of a method for each combination of sizes."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

from offramp._compiler.importer.model import Model
from offramp._compiler.importer.substitute import with_fixed_sizes
from offramp._compiler.options import Options
from offramp._errors import OfframpError
from offramp._ir import dims

MAX_VARIANTS = 64


def checked_sizes(given: Any, models: Sequence[Model]) -> dict[str, tuple[int, ...]]:
    """The user's `sizes`, each name with its distinct sizes in ascending order."""
    form = 'write sizes={"length": (32, 64, 128)}'
    if not isinstance(given, Mapping):
        raise OfframpError(f"sizes takes a dict, not a {type(given).__name__}: {form}")
    known = sorted({symbol.name for model in models for symbol in model.signature.symbols})
    sizes = {}
    for key, choices in given.items():
        name = getattr(key, "__name__", key)  # The `Dim` itself will do.
        if name not in known:
            raise OfframpError(
                f"sizes: the model has no dynamic size named {name!r}; it has "
                f"{', '.join(known) or 'none'}. Name one with torch.export.Dim({name!r}) in "
                "dynamic_shapes. A derived size, such as 2*n, goes by its root. Dim.AUTO, "
                "Dim.DYNAMIC and a saved .pt2 have only PyTorch's own names"
            )
        listed = choices if isinstance(choices, Iterable) else [choices]
        # An iterator may be endless, so only a list is read past the limit.
        is_list = isinstance(listed, Sized) and not isinstance(listed, range)
        values = list(listed if is_list else itertools.islice(listed, MAX_VARIANTS + 1))
        if not is_list and len(values) > MAX_VARIANTS:
            raise OfframpError(
                f"sizes[{name!r}] has more than {MAX_VARIANTS} entries, which is the limit on "
                "variants. Each is compiled on its own: list fewer"
            )
        if not values or not all(hasattr(n, "__index__") and n >= 1 for n in values):
            raise OfframpError(f"sizes[{name!r}] must hold whole numbers from 1 up: {form}")
        sizes[name] = tuple(sorted(set(map(int, values))))
    for model in models:
        count = math.prod(len(sizes.get(s.name, [0])) for s in model.signature.symbols)
        if count > MAX_VARIANTS:
            raise OfframpError(
                f"sizes asks for more than {MAX_VARIANTS} variants of {model.method!r}, which is "
                "the limit. Each combination of sizes is compiled on its own: list fewer"
            )
    return sizes


def variants_of(models: Sequence[Model], options: Options) -> Iterator[tuple[Model, Options]]:
    """Every variant with the options to partition it with. A method's static ones come first."""
    for _, group in itertools.groupby(models, lambda model: model.method):
        general, *branches = group
        names = [s.name for s in general.signature.symbols if s.name in options.sizes]
        if not names:
            yield from ((model, options) for model in (general, *branches))
            continue
        for choice in itertools.product(*(options.sizes[name] for name in names)):
            static = _static(general, branches, dict(zip(names, choice, strict=True)))
            yield from ((model, options) for model in static)
        # Other sizes run on the backends that take dynamic shapes, if there are any.
        vendors = [target for target in options.vendors if target.plugin.backend.dynamic_shapes]
        if vendors or options.builtins_requested:
            place = [pair for pair in options.place if pair[1].plugin.backend.dynamic_shapes]
            dynamic = dataclasses.replace(options, vendors=vendors, place=place)
            yield from ((model, dynamic) for model in (general, *branches))


def _static(general: Model, branches: Sequence[Model], sizes: Mapping[str, int]) -> list[Model]:
    """The variant for these sizes, and one for each branch on a size that stays dynamic."""
    found: dict[frozenset[tuple[str, int]], Model] = {}
    for model in (general, *branches):
        fixed = model.fixed_sizes
        remaining = {name: size for name, size in sizes.items() if name not in fixed}
        key = frozenset({**fixed, **sizes}.items())
        if key >= fixed.items() and key not in found and _admits(model, remaining):
            found[key] = with_fixed_sizes(model, remaining)
    if found:
        return list(found.values())
    ranges = ", ".join(
        f"{s.name} from {s.minimum}" + ("" if s.maximum is None else f" to {s.maximum}")
        for s in general.signature.symbols
        if s.name in sizes
    )
    guards = [g for g in general.signature.guards if dims.replace_symbols(g, sizes) == 0]
    raise OfframpError(
        f"sizes: {general.method!r} was not exported for {dict(sizes)}. It takes {ranges}"
        + "".join(f", on the condition {guard}" for guard in guards[:1])
    )


def _admits(model: Model, sizes: Mapping[str, int]) -> bool:
    ranges = {s.name: s for s in model.signature.symbols}
    return all(
        name in ranges and ranges[name].minimum <= size <= (ranges[name].maximum or size)
        for name, size in sizes.items()
    ) and all(dims.replace_symbols(guard, sizes) != 0 for guard in model.signature.guards)
