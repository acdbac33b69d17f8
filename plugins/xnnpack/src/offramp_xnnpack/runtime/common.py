"""What the XNNPACK runtimes share across the replicas and copies of a program."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from ctypes import c_size_t, c_void_p

from offramp_xnnpack.runtime.packing import WeightsCache

# `executorch::extension::threadpool::get_pthreadpool()`
_PROCESS_POOL = "_ZN10executorch9extension10threadpool15get_pthreadpoolEv"


class ThreadPool:
    """`handle` is a `pthreadpool_t`, or None for one thread. Callers take turns by operator."""

    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        self.handle: c_void_p | None = None
        if threads > 1 and hasattr(library, "pthreadpool_create"):
            library.pthreadpool_create.restype = c_void_p
            self.handle = handle = c_void_p(library.pthreadpool_create(c_size_t(threads)))
            _release_with(self, lambda: library.pthreadpool_destroy(handle))
        elif threads > 1 and hasattr(library, _PROCESS_POOL):
            # The macOS wheel hides pthreadpool, and offers only this pool of a fixed size.
            get_pool = library[_PROCESS_POOL]
            get_pool.restype = c_void_p
            self.handle = c_void_p(get_pool())


class Common:
    """It is released with the last reference to it.

    Hold `lock` to use `weights` or to create a runtime. Running one needs no lock: a packed weight
    is never moved or changed.
    """

    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        self._library, self._threads = library, threads
        self.lock = threading.RLock()
        self.weights = WeightsCache(library)
        _release_with(self, self.weights.close)
        # Beside a pool that fills every CPU, a second one would only compete with it.
        cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self._pool = ThreadPool(library, threads) if threads >= (cpus or 1) else None

    def pool(self) -> ThreadPool:
        """For one more replica."""
        return self._pool or ThreadPool(self._library, self._threads)


def _release_with(owner: object, release: Callable[[], object]) -> None:
    """Not at exit, when a daemon thread may be in a call, nor in a forked child."""
    process = os.getpid()
    weakref.finalize(owner, lambda: os.getpid() == process and release()).atexit = False
