import importlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from offramp._plugin import shared_memory
from offramp.sdk import ChildProcess, EngineError, FormatError

VENDOR = """
import ctypes, os, sys
from offramp.sdk import FormatError

def chatter():
    os.write(1, b"out")
    os.write(2, b"err")
    return "torch" in sys.modules

def crash():
    print("last words")
    ctypes.string_at(0)

def reject():
    raise FormatError("bad payload")

def hang(path):
    with open(path, "w") as file:
        file.write(str(os.getpid()))
    ctypes.PyDLL(None).sleep(60)  # PyDLL keeps the interpreter lock
"""


@pytest.fixture
def vendor(tmp_path, monkeypatch):
    (tmp_path / "noisy_vendor.py").write_text(VENDOR)
    monkeypatch.syspath_prepend(tmp_path)
    return importlib.import_module("noisy_vendor")


@pytest.fixture
def child():
    made = ChildProcess("the Acme compiler")
    yield made
    made.close()


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def test_one_quiet_child_serves_every_thread_and_survives_exceptions(vendor, child, capfd):
    pid = child.call(os.getpid)
    assert pid != os.getpid()
    assert child.call(vendor.chatter) is False
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: child.call(abs, -n), range(50))) == list(range(50))
    with pytest.raises(FormatError, match="bad payload"):
        child.call(vendor.reject)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        child.call(divmod, 1, 0)
    assert child.call(os.getpid) == pid
    assert capfd.readouterr() == ("", "")
    child.close()
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_arrays_cross_through_shared_memory(child, monkeypatch):
    def exchange(name, request, timeout):
        reply = real_exchange(name, request, timeout)
        assert len(request) + len(reply) < 4096
        return reply

    child.call(os.getpid)
    real_exchange = child._child.exchange
    monkeypatch.setattr(child._child, "exchange", exchange)
    monkeypatch.setattr(shared_memory, "_KEPT", 1 << 20)
    grid = np.arange(6000.0).reshape(60, 100)
    sent = [[grid, grid.T, grid[:0]], [np.arange(300_000), grid > 9], [grid.astype(np.float16)]]
    replies = [child.call(list, arrays) for arrays in sent]
    np.testing.assert_equal(replies, sent)
    assert replies[0][0].flags.writeable and replies[0][0].flags.aligned
    assert os.fstat(child._child.memory).st_size < 1 << 20


@pytest.mark.skipif(sys.platform != "linux", reason="it lists the open files in /proc")
def test_a_crash_frees_the_shared_memory(child):
    before, x = len(os.listdir("/proc/self/fd")), np.arange(9000)
    np.testing.assert_equal(child.call(np.negative, x), -x)
    with pytest.raises(EngineError):
        child.call(os.abort)
    assert len(os.listdir("/proc/self/fd")) <= before
    np.testing.assert_equal(child.call(np.negative, x), -x)


def test_a_crash_or_a_hang_is_an_error_and_the_next_call_works(vendor, child):
    with pytest.raises(EngineError, match=r"Acme compiler crashed with SIGSEGV.*last words"):
        child.call(vendor.crash)
    pid = child.call(os.getpid)
    with pytest.raises(EngineError, match=r"did not finish within 0\.1 seconds"):
        child.call(time.sleep, 60, timeout=0.1)
    assert child.call(os.getpid) != pid


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_gets_its_own_child(child):
    pid = child.call(os.getpid)
    fork = os.fork()
    if fork == 0:
        status = 1
        try:
            assert child.call(np.sum, np.ones(9000)) == 9000
            status = int(child.call(os.getppid) != os.getpid())
        finally:
            os._exit(status)
    assert os.waitpid(fork, 0)[1] == 0
    assert child.call(os.getpid) == pid


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a child that hangs")
def test_a_hung_child_ends_when_its_parent_is_killed(vendor, tmp_path):
    note, script = tmp_path / "pid", tmp_path / "unguarded.py"
    script.write_text(
        "import sys, noisy_vendor, offramp.sdk\n"
        "offramp.sdk.ChildProcess('acme').call(noisy_vendor.hang, sys.argv[1])\n"
    )
    with subprocess.Popen([sys.executable, script, note]) as parent:
        started = eventually(lambda: note.exists() and note.read_text())
        parent.send_signal(signal.SIGKILL)
    assert started
    assert eventually(lambda: not alive(int(started)))
