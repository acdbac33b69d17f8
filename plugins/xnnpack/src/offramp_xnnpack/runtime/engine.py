"""What all the XNNPACK runtimes of one program share."""

import _thread
import ctypes
import threading
from collections.abc import Callable
from ctypes import c_size_t, c_void_p
from typing import TypeVar

from offramp_xnnpack import binding
from offramp_xnnpack.runtime.packing import WeightsCache

# XNNPACK's graph rewrites stay off. They turn `maximum` into a clamp, which treats NaN differently,
# and would lose the link between operators and nodes. The serializer does those that pay.
_FLAGS = binding.NO_OPERATOR_FUSION
# `executorch::extension::threadpool::get_pthreadpool()`
_PROCESS_POOL = "_ZN10executorch9extension10threadpool15get_pthreadpoolEv"

_T = TypeVar("_T")


class Engine:
    """A thread pool, a workspace for intermediate tensors, and the packed weights.

    Hold `lock` to run or delete a runtime: a build that was interrupted may still be going on.
    """

    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        self.library = library
        self.users: set[object] = set()
        self.lock = threading.RLock()
        self._closed = False
        self._runtimes: dict[int | None, c_void_p] = {}
        self.weights = WeightsCache(library)
        self._workspace = binding.create(library.xnn_create_workspace)
        self._pool: c_void_p | None = None
        self._owns_pool = threads > 1 and hasattr(library, "pthreadpool_create")
        if self._owns_pool:
            library.pthreadpool_create.restype = c_void_p
            self._pool = c_void_p(library.pthreadpool_create(c_size_t(threads)))
        elif threads > 1 and hasattr(library, _PROCESS_POOL):
            # The macOS wheel hides pthreadpool, and offers only this pool of a fixed size.
            get_pool = library[_PROCESS_POOL]
            get_pool.restype = c_void_p
            self._pool = c_void_p(get_pool())

    def uninterrupted(self, build: Callable[[], _T]) -> _T:
        """Call `build` on another thread, since Python handles signals only on the main one.

        A Ctrl-C there could abort a callback of the weights cache, or free what XNNPACK is reading.
        Here it only ends the wait: the thread owns all that it uses, and finishes under `lock`.
        """
        results: list[_T] = []
        errors: list[BaseException] = []
        done = threading.Lock()
        done.acquire()

        def work() -> None:
            try:
                with self.lock:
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
        pool = self._pool if parallel else None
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
            self.weights.close()
            if self._owns_pool:
                self.library.pthreadpool_destroy(self._pool)
