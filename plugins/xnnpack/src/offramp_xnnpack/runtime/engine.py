"""What all the XNNPACK runtimes of one replica of a program share."""

import _thread
import ctypes
import threading
from collections.abc import Callable
from ctypes import c_void_p
from typing import TypeVar

from offramp_xnnpack import binding
from offramp_xnnpack.runtime.common import Common

# XNNPACK's graph rewrites stay off. They turn `maximum` into a clamp, which treats NaN differently,
# and would lose the link between operators and nodes. The serializer does those that pay.
_FLAGS = binding.NO_OPERATOR_FUSION

_T = TypeVar("_T")


class Engine:
    """A thread pool, a workspace for intermediate tensors, and the packed weights.

    Hold `lock` to run or delete a runtime: a build that was interrupted may still be going on.
    """

    def __init__(self, library: ctypes.CDLL, threads: int, common: Common | None = None) -> None:
        self.library = library
        self.users: set[object] = set()
        self.lock = threading.RLock()
        self._closed = False
        self._runtimes: dict[int | None, c_void_p] = {}
        self.common = common or Common(library, threads)
        self.weights, self._pool = self.common.weights, self.common.pool()
        self._workspace = binding.create(library.xnn_create_workspace)

    def uninterrupted(self, build: Callable[[], _T]) -> _T:
        """Call `build` on another thread, since Python handles signals only on the main one.

        A Ctrl-C there could abort a callback of the weights cache, or free what XNNPACK is reading.
        Here it only ends the wait: the thread owns all that it uses, and finishes under `lock`.
        """
        results: list[_T] = []
        errors: list[BaseException] = []
        common, done = self.common, threading.Lock()
        done.acquire()

        def work() -> None:
            try:
                with common.lock, self.lock:
                    if not self._closed:
                        results.append(build())
            except BaseException as error:
                errors.append(error)
            finally:
                done.release()

        _thread.start_new_thread(work, ())
        done.acquire()
        if errors:
            raise errors.pop()
        return results.pop()

    def create_runtime(self, subgraph: c_void_p, *, parallel: bool, timed: bool) -> c_void_p:
        """A new `xnn_runtime_t`. Call this within `uninterrupted`."""
        pool = self._pool.handle if parallel else None
        flags = _FLAGS | (binding.DONT_SPIN_WORKERS if pool else 0)
        flags |= binding.BASIC_PROFILING if timed else 0
        arguments = subgraph, self.weights.handle, self._workspace, pool, flags
        runtime = binding.create(self.library.xnn_create_runtime_v4, *arguments)
        self._runtimes[runtime.value] = runtime
        self.weights.settle()
        return runtime

    def delete_runtime(self, runtime: c_void_p) -> None:
        with self.lock:
            if self._runtimes.get(runtime.value) is runtime:
                del self._runtimes[runtime.value]
                self.library.xnn_delete_runtime(runtime)

    def close(self) -> None:
        """Also deletes the runtimes that an interrupt left without an owner."""
        with self.lock:
            if self._closed:
                return
            self._closed = True
            for runtime in list(self._runtimes.values()):
                self.delete_runtime(runtime)
            self.library.xnn_release_workspace(self._workspace)
            del self.common, self.weights, self._pool
