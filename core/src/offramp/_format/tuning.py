"""What `tune` measured, to and from its tables."""

import json
import math

from offramp._errors import FormatError
from offramp._format import schema
from offramp._ir.summary import Candidate, TuningReport


def pack_tuning(report: TuningReport | None) -> schema.TuningReport | None:
    if report is None:
        return None
    candidates = tuple(
        schema.Candidate(**vars(each))._replace(
            options=json.dumps(dict(each.options)), scheme=each.scheme or "", exact=int(each.exact)
        )
        for each in report.candidates
    )
    return schema.TuningReport(**vars(report))._replace(candidates=candidates)


def unpack_tuning(table: schema.TuningReport | None) -> TuningReport | None:
    if table is None:
        return None
    fields = table._asdict()
    fields["candidates"] = tuple(map(_unpack, table.candidates))
    return TuningReport(**fields)


def _unpack(table: schema.Candidate) -> Candidate:
    try:
        options = json.loads(table.options or "{}")
    except (ValueError, RecursionError):
        options = None
    if not isinstance(options, dict) or any(isinstance(x, list | dict) for x in options.values()):
        raise FormatError("the options of a tuning candidate are not a JSON object of plain values")
    if table.seconds is not None and not 0 <= table.seconds < math.inf:
        raise FormatError(f"a tuning candidate has the time {table.seconds}")
    fields = table._asdict()
    fields.update(options=options, scheme=table.scheme or None, exact=bool(table.exact))
    return Candidate(**fields)
