"""The adapter: dynamic sizes, caches, threads and memory."""

import ctypes
import gc
import mmap
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import offramp
from cases import net
from lowering_checks import assert_close
from offramp_xnnpack import binding, selftest
from offramp_xnnpack.runtime import adapter, packing

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def lower(module, *args, **options):
    program = offramp.lower(module.eval(), args, backends=["xnnpack"], **options)
    assert [part.backend for part in program.plan.partitions] == ["xnnpack"], str(program.plan)
    return program


def resident_bytes():
    gc.collect()
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * mmap.PAGESIZE


@pytest.fixture(scope="module")
def vision():
    def forward(m, x):
        y = F.max_pool2d(m.stem(x).relu(), 3, 2, 1, ceil_mode=True)
        y = F.interpolate(m.norm(m.depthwise(y)), scale_factor=2)
        return m.head(y.mean((2, 3))), F.pad(y, (1, 1, 1, 0), "replicate")[..., ::2].flatten(1)

    torch.manual_seed(0)
    module = net(
        forward,
        stem=nn.Conv2d(3, 8, 3, padding=1),
        depthwise=nn.Conv2d(8, 8, 7, padding=3, groups=8),
        norm=nn.GroupNorm(2, 8),
        head=nn.Linear(8, 4),
    )
    shapes = ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)
    return module, lower(module, torch.randn(2, 3, 12, 16), dynamic_shapes=shapes, threads=2)


@pytest.mark.parametrize("size", [(2, 12, 16), (1, 7, 5), (3, 64, 49), (2, 12, 16)])
def test_dynamic_images(vision, size):
    module, program = vision
    x = torch.randn(size[0], 3, *size[1:])
    assert_close(program(x), module(x))


def test_winograd_at_odd_and_even_sizes():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(128, 130, 3, padding=1), nn.ReLU())
    shapes = ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)
    program = lower(module, torch.randn(2, 128, 6, 8), dynamic_shapes=shapes)
    for size in [(2, 128, 6, 8), (1, 128, 7, 2), (3, 128, 4, 5)]:
        x = torch.randn(size)
        x[0, 5, 1, 1] = torch.nan
        assert_close(program(x), module(x), 1e-5)
    x = torch.randn(1, 128, 12, 14)
    assert_close(lower(module, x)(x), module(x), 1e-5)


@pytest.mark.parametrize("length", [0, 1, 2, 5])
def test_dynamic_size_of_zero_or_one(length):
    def forward(m, past, x):
        return (
            torch.cat([m.fc(past), x]).softmax(0),
            F.pad(past, (0, 0, 1, 0), value=3),
            past.sum(0),
        )

    module, x = net(forward, fc=nn.Linear(4, 4)), torch.randn(3, 4)
    program = lower(module, torch.randn(6, 4), x, dynamic_shapes=({0: Dim("n", min=0)}, None))
    past = torch.randn(length, 4)
    assert_close(program(past, x), module(past, x))


def test_mean_of_nothing_is_a_clear_error():
    module = net(lambda m, x: m.fc(x).mean(0), fc=nn.Linear(4, 4))
    program = lower(module, torch.randn(6, 4), dynamic_shapes=({0: Dim("n", min=0)},))
    with pytest.raises(offramp.OfframpError, match="its input is empty"):
        program(torch.randn(0, 4))
    x = torch.randn(2, 4)
    assert_close(program(x), module(x))


def test_a_new_size_packs_nothing(vision, monkeypatch):
    _, program = vision
    program(torch.randn(2, 3, 12, 16))
    reserved = []
    allocate = packing.padded_bytes
    monkeypatch.setattr(packing, "padded_bytes", lambda n: reserved.append(n) or allocate(n))
    program(torch.randn(4, 3, 31, 17))
    assert not reserved


@linux
def test_memory_is_bounded_over_many_sizes():
    module = nn.Sequential(nn.Conv1d(2, 2, 9, padding=4), nn.ReLU())
    program = lower(module, torch.randn(1, 2, 50), dynamic_shapes=({2: Dim.DYNAMIC},))
    x = np.ones((1, 2, 2200), np.float32)
    for length in range(2200, 2200 - 2 * adapter.KEPT_NETWORKS, -1):
        program(x[..., :length])
    before = resident_bytes()
    for length in range(1000, 2000):
        program(x[..., :length])
    assert resident_bytes() - before < 8 << 20
    assert_close(program(torch.from_numpy(x)), module(torch.from_numpy(x)))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A file with 1 MB of weights, whose input and output are too large to be staged."""
    torch.manual_seed(0)
    module, x = nn.Linear(512, 512), torch.randn(72, 512)
    path = tmp_path_factory.mktemp("xnnpack") / "linear.offramp"
    lower(module, x).save(path)
    return path, x.numpy(), module(x).detach().numpy()


@linux
def test_calls_and_loads_leak_nothing(saved):
    path, x, _ = saved
    small = lower(nn.Linear(4, 4), torch.randn(1, 4))
    row = np.ones((1, 4), np.float32)

    def work(loads):
        for _ in range(loads):
            offramp.load(path, threads=2)(x)
            for _ in range(50):
                small(row)
        return resident_bytes(), len(os.listdir("/proc/self/task"))

    memory, threads = work(10)
    later_memory, later_threads = work(200)
    assert later_memory - memory < 16 << 20
    assert later_threads <= threads + 1


def test_results_are_the_callers_own(saved):
    path, x, expected = saved
    program = offramp.load(path)
    first = program(x)
    program(-x)
    np.testing.assert_allclose(first, expected, atol=1e-4)


@linux
def test_mapped_weights_are_released_once_packed(tmp_path):
    module, x, path = nn.Linear(1024, 1100), torch.randn(2, 1024), tmp_path / "large.offramp"
    lower(module, x).save(path)
    program = offramp.load(path)
    assert_close(program(x), module(x))
    with open("/proc/self/smaps") as smaps:
        mappings = smaps.read().split(str(path))[1:]
    assert mappings
    assert all(int(text.split("Rss:")[1].split()[0]) < 256 for text in mappings)


@pytest.mark.parametrize("count", [5, 20_005])
def test_input_that_ends_at_an_unreadable_page(count):
    program = lower(net(lambda _, x: x.tanh().sum()), torch.randn(count))
    size = (count * 4 // mmap.PAGESIZE + 1) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.float32)
    guard = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    x = memory[size // 4 - count : size // 4]
    x[:] = 1
    assert program(x) == pytest.approx(count * np.tanh(1), rel=1e-4)


def python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=120, env=os.environ | environment
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_new_process_imports_no_torch_and_forks(saved):
    python(
        """
import os, sys, numpy, offramp
program = offramp.load(sys.argv[1], threads=2)
x = numpy.ones((72, 512), "float32")
expected = program(x)
assert not {"torch", "executorch"} & set(sys.modules)
if (child := os.fork()) == 0:
    sys.exit(int((program(x) != expected).any()))
assert os.waitpid(child, 0)[1] == 0
assert (program(x) == expected).all()
""",
        saved[0],
    )


@linux
def test_idle_pool_sleeps(saved):
    path, x, _ = saved
    others = set(os.listdir("/proc/self/task"))
    program = offramp.load(path, threads=3)
    program(x)
    time.sleep(0.3)
    workers = set(os.listdir("/proc/self/task")) - others
    states = [Path(f"/proc/self/task/{n}/stat").read_text().rpartition(") ")[2][0] for n in workers]
    assert states == ["S", "S"]


def test_setting_names_another_library(tmp_path):
    other = tmp_path / "libXNNPACK.so"
    other.write_text("not a library")
    code = "import offramp; print([b for b in offramp.backends() if b.name == 'xnnpack'])"
    report = python(code, **{binding.LIBRARY_VARIABLE: str(other)})
    assert "can_run=False" in report
    assert f"{other} does not load as XNNPACK" in report


def test_self_test_notices_a_moved_enum(monkeypatch):
    monkeypatch.setitem(binding.UNARY, "tanh", binding.UNARY["square"])
    with pytest.raises(offramp.OfframpError, match=r"not a compatible build.*its tanh gives"):
        selftest.tested_library.__wrapped__()


@pytest.mark.parametrize(
    ("weight", "batch"),
    [((4, 6, 5), (4,)), ((4, 6, 5), ()), ((2, 1, 6, 5), (1, 3)), ((1, 6, 5), (3,))],
)
def test_a_batched_weight_is_packed_once(weight, batch):
    module = net(lambda m, x: x @ m.weight, weight=torch.randn(weight))
    program = lower(module, torch.randn(*batch, 7, 6), dynamic_shapes=({len(batch): Dim("n")},))
    for length in (7, 1, 40):
        x = torch.randn(*batch, length, 6)
        assert_close(program(x), module(x))
    assert "batch_matrix_multiply" not in {op.type for op in program.profile(x).operators}


@linux
def test_a_batched_weight_takes_no_more_memory_over_many_sizes():
    module = net(lambda m, x: x @ m.weight, weight=torch.randn(4, 256, 256))
    program = lower(module, torch.randn(4, 5, 256), dynamic_shapes=({1: Dim("n")},))
    program(torch.randn(4, 70, 256))
    before = resident_bytes()
    for length in range(2, 66):
        program(torch.randn(4, length, 256))
    assert resident_bytes() - before < 16 << 20


INTERRUPTED = """
import itertools, sys, numpy, offramp
from linecache import getline as lines
x = numpy.ones((9, 16), "float32")
expected = offramp.load(sys.argv[1])(x)

def interrupt(frame, event, _):
    global remaining
    if not frame.f_code.co_filename.endswith(("adapter.py", "engine.py", "network.py")):
        return None
    if event == "line" and "lock:" in lines(frame.f_code.co_filename, frame.f_lineno):
        return interrupt  # Python delivers no signal between a block and its __exit__.
    remaining -= 1
    if not remaining:
        raise KeyboardInterrupt
    return interrupt

for moment in itertools.count(1):
    program, remaining = offramp.load(sys.argv[1], threads=2), moment
    sys.settrace(interrupt)
    try:
        program(x[:3]), program(x)
    except KeyboardInterrupt:
        pass
    sys.settrace(None)
    assert (program(x) == expected).all() and numpy.allclose(program(x[:3]), expected[:3])
    if remaining > 0:
        break
print(moment)
"""


def test_an_interrupt_at_any_line_leaves_the_program_right(tmp_path):
    module = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16))
    path = tmp_path / "model.offramp"
    lower(module, torch.randn(4, 16), dynamic_shapes=({0: Dim("n")},)).save(path)
    assert int(python(INTERRUPTED, path)) > 100
