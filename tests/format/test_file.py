"""The .offramp file: saving it, and opening it whatever it holds."""

import dataclasses
import os
import random
import resource
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fake_programs
import fuzz_reader
import offramp
from offramp import OfframpError
from offramp._format import codec, container, schema
from offramp._ir.executable import Tree
from offramp.sdk import FormatError, Value, Weights


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "mon modèle.offramp"
    container.write(container.Contents([fake_programs.rich_executable()]), path)
    return path


def returning(*arrays):
    return fake_programs.executable([], [Value.of(array) for array in arrays])


def test_a_program_round_trips(path):
    original, loaded = fake_programs.rich_executable(), container.read(path).executables[0]
    for part in "signature", "main", "state", "summary":
        assert repr(getattr(loaded, part)) == repr(getattr(original, part))
    assert loaded.state["buffer0"].data.tolist() == [1, 2, 3]


def test_saving_again_gives_the_same_bytes(path):
    before = path.read_bytes()
    loaded = container.read(path).executables[0]
    container.write(container.Contents([loaded]), path)
    assert path.read_bytes() == before
    assert loaded.state["buffer0"].data.tolist() == [1, 2, 3]


def test_small_weights_lie_together(path):
    arrays = [np.full(size, size, np.int32) for size in (3, 5000, 0, 2, 900)]
    container.write(container.Contents([returning(*arrays)]), path)
    loaded = [value.data for value in container.read(path).executables[0].main.outputs]
    np.testing.assert_equal(loaded, arrays)
    stored = sorted((array.ctypes.data, array.size) for array in loaded if array.size)
    assert [size for _, size in stored] == [2, 3, 900, 5000]


def test_weights_are_stored_once_aligned_padded_and_read_only(path):
    big = np.arange(1001, dtype=np.int32)
    container.write(container.Contents([returning(np.int8([1]), big, big.copy())]), path)
    assert big.nbytes + 128 < path.stat().st_size < 2 * big.nbytes
    assert path.read_bytes().endswith(bytes(128))
    for value in container.read(path).executables[0].main.outputs:
        assert value.data.ctypes.data % 64 == 0
        assert not value.data.flags.writeable


def test_a_loaded_program_survives_the_replacement_of_its_file(path):
    container.write(container.Contents([returning(np.arange(100_000))]), path)
    program = offramp.load(path)
    container.write(container.Contents([returning(np.arange(2))]), path)
    assert program()[0].sum() == sum(range(100_000))


def test_a_failed_save_leaves_the_old_file_whole(path):
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OfframpError, match=r"cannot save .*File too large"):
            container.write(container.Contents([returning(np.arange(100_000))]), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_program_that_would_not_load_is_not_saved(path):
    before, deep = path.read_bytes(), Tree("literal")
    for _ in range(120):
        deep = Tree("list", (deep,))
    with pytest.raises(FormatError, match=r"cannot save .* nested deeper"):
        container.write(container.Contents([fake_programs.executable([], [], results=deep)]), path)
    assert path.read_bytes() == before


def test_saving_keeps_links_and_permissions(path):
    link = path.with_name("link")
    link.symlink_to(path)
    path.chmod(0o600)
    container.write(container.Contents([returning(np.int8([7]))]), link)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert offramp.load(path)()[0].tolist() == [7]


@pytest.mark.parametrize(
    "act", [offramp.load, lambda path: container.write(container.Contents([returning()]), path)]
)
def test_a_bad_path_is_named(act, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for bad, problem in [
        (tmp_path / "no" / "such", "such: No such file"),
        (tmp_path, "not a regular file"),
        (tmp_path / "pipe", "not a regular file"),
        (3, "expected the path"),
        ("a\0b", "expected the path"),
    ]:
        with pytest.raises(OfframpError, match=problem):
            act(bad)


@pytest.mark.parametrize(
    ("data", "problem"),
    [(b"", "not an Offramp program"), (b"PK\3\4" + bytes(99), "convert it with `offramp lower`")],
)
def test_a_file_that_is_not_ours_is_refused(path, data, problem):
    path.write_bytes(data)
    with pytest.raises(FormatError, match=problem):
        offramp.load(path)


def test_every_truncation_is_refused(path):
    size = path.stat().st_size
    for kept in [*range(size - 1, 20, -23), *range(20, -1, -1)]:
        os.truncate(path, kept)
        with pytest.raises(FormatError, match="cut short" if kept >= 8 else "not an Offramp"):
            container.read(path, check_weights=False).executables[0]


def test_a_flipped_bit_is_refused_unless_it_is_padding(path):
    data = path.read_bytes()
    table, section = fake_programs.read_table(path)
    start = len(data) - len(section)
    places = [*range(16), *range(16, start, 7)]
    for extent in table.weights + table.blobs:
        places += [start + extent.offset, start + extent.offset + extent.size - 1]
    for place in places:
        path.write_bytes(data[:place] + bytes([data[place] ^ 1 << place % 8]) + data[place + 1 :])
        with pytest.raises(FormatError):
            container.read(path).executables[0]


def test_the_check_of_weights_can_be_turned_off(path):
    container.write(container.Contents([returning(np.uint8([1, 2, 3, 4, 5]))]), path)
    path.write_bytes(path.read_bytes().replace(bytes([1, 2, 3, 4, 5]), bytes([1, 2, 3, 4, 6])))
    assert offramp.load(path, check_weights=False)()[0].tolist() == [1, 2, 3, 4, 6]
    with pytest.raises(FormatError, match="weight 0 does not match its checksum"):
        offramp.load(path)


def test_a_newer_version_is_named_whatever_else_it_holds(path):
    fake_programs.edit(path, lambda table: schema.Header(3))
    with pytest.raises(FormatError, match=r"format version 3.*upgrade Offramp"):
        offramp.load(path)


def changed(item, route, new):
    """`item` with `new` at a route such as "main.steps.0.inputs"."""
    if not route:
        return new
    first, _, rest = route.partition(".")
    if first.isdigit():
        index = int(first)
        return (*item[:index], changed(item[index], rest, new), *item[index + 1 :])
    return item._replace(**{first: changed(getattr(item, first), rest, new)})


@pytest.mark.parametrize(
    ("route", "new", "problem"),
    [
        ("version", 0, "no format version 0"),
        ("weights.1.offset", 0, "overlap"),
        ("weights.0.offset", -64, "overlap"),
        ("weights.0.offset", 8, "not aligned"),
        ("weights.0.size", -1, "overlap"),
        ("blobs.1.size", 2**62, "cut short"),
        ("weights", (), "does not hold"),
        ("main.inputs.0", 99, "no value 99"),
        ("main.inputs", (), "inputs do not fit"),
        ("main.outputs", (), "outputs do not fit"),
        ("main.steps", (), "read before it is written"),
        ("main.steps.0.outputs", (0,), "written twice"),
        ("main.steps.0.delegate", None, "either a delegate or control"),
        ("main.steps.0.delegate.compiled", 0, "used twice"),
        ("main.steps.0.delegate.partition", 1, "missing from the plan"),
        ("main.steps.1.control.kind", "exec", "does not fit its bodies"),
        ("main.steps.1.control.bodies", (), "does not fit its bodies"),
        ("main.steps.2.control.bodies.1.outputs", (), "does not fit its bodies"),
        ("main.steps.3.control.mapped", 2, "does not fit its bodies"),
        ("main.steps.3.control.carried", -1, "does not fit its bodies"),
        ("state.0.value", 0, "no initial value"),
        ("signature.mutated", (2,), "mutated input does not exist"),
        ("signature.symbols", (), "does not exist"),
        ("signature.guards", ("other",), "undeclared symbol"),
        ("signature.guards", ("1 0 //",), "not a size expression"),
        ("signature.integers.0.position", 0, "dynamic int does not exist"),
        ("signature.results.kind", "pickle", "malformed"),
        ("signature.results.keys", (), "malformed"),
        ("signature.arguments.kind", "list", "no names"),
        ("summary.refusals.0.node", 5, "no node 5"),
    ],
)
def test_an_edited_file_with_a_correct_checksum_is_refused(path, route, new, problem):
    fake_programs.edit(path, lambda table: changed(table, route, new))
    with pytest.raises(FormatError, match=f"is damaged: .*{problem}"):
        offramp.load(path)


METHODS = Path(__file__).parents[1] / "golden" / "v2-enn-methods.offramp"


@pytest.mark.parametrize(
    ("route", "new", "problem"),
    [
        ("variants.0.method", "../encode", "no valid name"),
        ("variants.0.sizes.0.name", "a/b", "no valid name"),
        ("variants.0.state", (), "inputs do not fit"),
        ("variants.1.signature.symbols", (), "undeclared symbol"),
        ("variants.3.state.0.value", 10**6, "value"),
        ("metadata", "[1]", "not a JSON object"),
        ("metadata", "{", "not a JSON object"),
    ],
)
def test_a_file_with_a_damaged_variant_is_refused(tmp_path, route, new, problem):
    (path := tmp_path / "m.offramp").write_bytes(METHODS.read_bytes())
    fake_programs.edit(path, lambda table: changed(table, route, new))
    with pytest.raises(FormatError, match=f"is damaged: .*{problem}"):
        offramp.load(path)


def test_random_edits_of_a_file_with_variants_raise_only_our_errors(tmp_path):
    generator = random.Random(0)
    for _ in range(60):
        fuzz_reader.read(fuzz_reader.edited(METHODS.read_bytes(), generator), tmp_path / "sample")


def test_a_missing_plugin_is_named(path):
    absent = schema.Delegate("acme", "offramp-acme")
    fake_programs.edit(path, lambda table: changed(table, "main.steps.0.delegate", absent))
    with pytest.raises(OfframpError, match=r"backend 'acme'.*'offramp-acme'.*pip install"):
        offramp.load(path)


def test_random_edits_raise_only_our_errors(tmp_path):
    file, step, _ = fuzz_reader.seeds()
    samples = []
    generator = random.Random(0)
    for seed in [file, step.payload] * 100:
        data = bytearray(seed)
        data[generator.randrange(16, len(data))] = generator.choice([0, 1, 2, 4, 8, 127, 255])
        samples += [bytes(data), fuzz_reader.edited(seed, generator)]
    for sample in samples:
        fuzz_reader.read(sample, tmp_path / "sample")


def under_caps(script, *arguments, megabytes, seconds):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (megabytes << 20,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (seconds,) * 2)

    return subprocess.run(
        [sys.executable, "-c", script, *arguments],
        preexec_fn=cap,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        check=True,
        stdout=subprocess.PIPE,
        text=True,
    ).stdout.splitlines()


LOAD_EACH = """
import sys, offramp
for path in sys.argv[1:]:
    try:
        print(offramp.load(path))
    except offramp.OfframpError as error:
        print(error)
"""


def test_files_past_the_limits_are_refused_under_caps_on_memory_and_time(path):
    data, deep = path.read_bytes(), schema.Tree("leaf")
    for _ in range(150):
        deep = schema.Tree("list", (deep,))
    # The slowest kind to parse: every token rebuilds a long polynomial.
    product = " ".join(["1", *(f"s{i} 1 + *" for i in range(6))])
    slow = tuple(f"{product} {i} +" + " 1 +" * 240 for i in range(1000))
    wordy = schema.PlanNode(source="x" * 10**6)
    edits = {
        "nested deeper": ("signature.results", deep),
        "8,388,608 items": ("signature.mutated", (0,) * (codec.MAX_ITEMS + 1)),
        "size expressions exceed": ("signature.guards", slow),
        "not a size expression": ("signature.guards", ("1 " * 100_000 + "+",)),
        "plan is over": ("summary", schema.Summary((wordy,), (), (schema.Refusal(),) * 1000)),
        "limit of 64": ("values.0", schema.Value("float32", (1,) * 100_000)),
    }
    files = {problem: path.with_name(str(i)) for i, problem in enumerate([*edits, "128 MiB"])}
    for problem, edit in edits.items():
        files[problem].write_bytes(data)
        fake_programs.edit(files[problem], lambda table, edit=edit: changed(table, *edit))
    files["128 MiB"].write_bytes(data[:8] + b"\xc0\xff\xff\xff" + data[12:])
    os.truncate(files["128 MiB"], 1 << 32)
    lines = under_caps(LOAD_EACH, *files.values(), megabytes=512, seconds=20)
    for problem, line in zip(files, lines, strict=True):
        assert problem in line


@pytest.mark.slow
def test_a_file_just_under_the_item_limit_loads_under_caps(path):
    many = (schema.Tree("literal"),) * (codec.MAX_ITEMS // 2 - 1000)
    container.write(container.Contents([returning()]), path)
    fake_programs.edit(path, lambda table: changed(table, "signature.results.children", many))
    (line,) = under_caps(LOAD_EACH, path, megabytes=2048, seconds=120)
    assert line.startswith("<offramp.Program")


@pytest.mark.slow
def test_over_two_gibibytes_of_weights_round_trip(path):
    weights, size = Weights(), (1 << 31) + 3
    weights.add(np.broadcast_to(np.uint8(5), size))
    container.write(
        container.Contents([dataclasses.replace(returning(np.arange(9)), weights=weights)]), path
    )
    del weights
    try:
        assert path.stat().st_size > size
        loaded = container.read(path).executables[0]
        assert loaded.weights.get(0, "uint8", [size])[-4:].tolist() == [5] * 4
        assert offramp.Program(loaded)()[0].tolist() == list(range(9))
    finally:
        path.unlink()
