"""Forks while another thread is in the middle of a call."""

import os
import pkgutil
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock


def assert_in_child_forked_during(check, method):
    """`check()` is true in a child, forked while a thread's `check()` is stopped at `method`."""
    original, inside, forked = pkgutil.resolve_name(method), threading.Event(), threading.Event()

    def stop_once(*arguments):
        if not inside.is_set():
            inside.set()
            forked.wait(60)
        return original(*arguments)

    with mock.patch(method, stop_once), ThreadPoolExecutor(1) as pool, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        parents = pool.submit(check)
        assert inside.wait(60)
        if not (child := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(30)
                os._exit(not check())
            finally:
                os._exit(2)
        forked.set()
        assert os.waitpid(child, 0)[1] == 0
        assert parents.result()
