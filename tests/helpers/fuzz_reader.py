"""Fuzzes the readers of programs and op lists with atheris.

    python tests/helpers/fuzz_reader.py CORPUS -max_total_time=1200 -max_len=8192 -timeout=60

Anything but an `OfframpError` is a finding. The tests run a short, seeded sample of the same.
"""

import contextlib
import functools
import random
import sys
import tempfile
from pathlib import Path

WORDS = ["", "class", "tuple", "bigint", "bfloat16", "py_float", "n 0 //", "n n *", "0 n -1 * +"]


@functools.cache
def seeds():
    """A program's file and an op list, with what the op list is decoded against."""
    import fake_programs
    from offramp._format import container

    executable = fake_programs.rich_executable()
    with tempfile.TemporaryDirectory() as directory:
        container.write(container.Contents([executable]), Path(directory, "seed"))
        file = Path(directory, "seed").read_bytes()
    return file, executable.main.steps[0], executable.weights


def read(data, scratch):
    """Open `data` as a file, or as an op list if it has that identifier."""
    import numpy as np

    import fake_programs
    from offramp import OfframpError, Program
    from offramp._format import container, oplist
    from offramp._runtime.blocks import runner_for
    from offramp._runtime.trees import unflatten

    _, step, weights = seeds()
    with contextlib.suppress(OfframpError):
        if data[4:8] == oplist.IDENTIFIER:
            oplist.decode(data, weights, step.inputs, step.outputs)
            return
        scratch.write_bytes(fake_programs.with_checksum(data))
        executable = container.read(scratch, check_weights=False).executables[0]
        # All of a call but its steps, since a valid program may loop for ever.
        runner_for(executable.main, lambda step: None)
        unflatten(executable.signature.results, iter(executable.main.outputs))
        convention = Program(executable)._forward._dispatcher.general.convention
        convention.arrays(convention.leaves(([np.ones((4, 3), "f")], 2), {"gain": 0.5}))


def edited(data, generator):
    """`data` with one field changed, so that it passes the codec and reaches the later checks."""
    from offramp._format import codec, container, oplist, schema

    def parts(item):
        yield item
        for part in item if isinstance(item, tuple) else ():
            yield from parts(part)

    def change(item):
        if hasattr(item, "_fields"):
            field = generator.choice(item._fields)
            return item._replace(**{field: change(getattr(item, field))})
        if isinstance(item, tuple) and item:
            at = generator.randrange(len(item))
            new = generator.choices([(), (item[at],) * 2, (change(item[at]),)], [1, 1, 8])[0]
            return (*item[:at], *new, *item[at + 1 :])
        if isinstance(item, int):
            return generator.choice([item // 2, *range(-2, 12), 2**31, 2**63 - 1, -(2**63)])
        if isinstance(item, float):
            return generator.choice([-1.0, float("inf"), float("nan")])
        if isinstance(item, str):
            return generator.choice(
                [part for part in parts(table) if isinstance(part, str)] + WORDS
            )
        return item

    if data[4:8] == oplist.IDENTIFIER:
        table = codec.decode(schema.OpList, data, oplist.IDENTIFIER)
        return codec.encode(change(table), oplist.IDENTIFIER)
    size = int.from_bytes(data[8:12], "little")
    table = codec.decode(schema.Program, data[:size], container.IDENTIFIER)
    return container.frame(codec.encode(change(table), container.IDENTIFIER)) + data[size:]


def main():
    import atheris

    with atheris.instrument_imports(include=["offramp"]):
        import offramp._program

    def mutate(data, max_size, seed):
        if seed % 4 == 0:
            with contextlib.suppress(offramp.OfframpError):
                return edited(data, random.Random(seed))[:max_size]
        return atheris.Mutate(data, max_size)

    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    file, step, _ = seeds()
    (corpus / "program").write_bytes(file)
    (corpus / "oplist").write_bytes(step.payload)
    with tempfile.TemporaryDirectory() as directory:
        target = functools.partial(read, scratch=Path(directory, "input"))
        atheris.Setup(sys.argv, target, custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
