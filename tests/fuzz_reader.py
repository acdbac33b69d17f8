"""Fuzzes the readers of programs and op lists with atheris.

    python tests/fuzz_reader.py CORPUS_DIRECTORY -max_total_time=1200 -timeout=10

Anything but an `OfframpError` is a finding. The tests replay those kept in tests/fuzz_findings/.
"""

import contextlib
import functools
import sys
import tempfile
from pathlib import Path


@functools.cache
def seeds():
    """A program's file and an op list, with what the op list is decoded against."""
    import handmade
    from offramp._format import container

    executable = handmade.rich_executable()
    with tempfile.TemporaryDirectory() as directory:
        container.write(executable, Path(directory, "seed"))
        file = Path(directory, "seed").read_bytes()
    return file, executable.main.steps[0], executable.weights


def read(data, scratch):
    """Open `data` as a file, or as an op list if it has that identifier."""
    import numpy as np

    import handmade
    from offramp import OfframpError, Program
    from offramp._format import container, oplist
    from offramp._runtime.blocks import runner_for
    from offramp._runtime.trees import unflatten

    _, step, weights = seeds()
    with contextlib.suppress(OfframpError):
        if data[4:8] == oplist.IDENTIFIER:
            oplist.decode(data, weights, step.inputs, step.outputs)
            return
        scratch.write_bytes(handmade.with_checksum(data))
        executable = container.read(scratch, check_weights=False)
        # All of a call but its steps, since a valid program may loop for ever.
        runner_for(executable.main, lambda step: None)
        unflatten(executable.signature.results, iter(executable.main.outputs))
        convention = Program(executable)._convention
        convention.arrays(convention.leaves(([np.ones((4, 3), "f")], 2), {"gain": 0.5}))


def main():
    import atheris

    with atheris.instrument_imports(include=["offramp"]):
        import offramp._runtime.program  # noqa: F401

    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    file, step, _ = seeds()
    (corpus / "program").write_bytes(file)
    (corpus / "oplist").write_bytes(step.payload)
    with tempfile.TemporaryDirectory() as directory:
        atheris.Setup(sys.argv, functools.partial(read, scratch=Path(directory, "input")))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
