"""What all the XNNPACK runtimes of one program share."""

import _thread
import ctypes
import threading
from ctypes import c_size_t, c_void_p

from offramp_xnnpack import binding
from offramp_xnnpack.runtime.packing import WeightsCache

# XNNPACK's graph rewrites stay off. They turn `maximum` into a clamp, which treats NaN differently,
# and would lose the link between operators and nodes. The serializer does those that pay.
_FLAGS = binding.NO_OPERATOR_FUSION
# `executorch::extension::threadpool::get_pthreadpool()`
_PROCESS_POOL = "_ZN10executorch9extension10threadpool15get_pthreadpoolEv"


class Engine:
    """A thread pool, a workspace for intermediate tensors, and the packed weights."""

    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        self.library = library
        self.users = 0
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

    def create_runtime(self, subgraph: c_void_p, *, parallel: bool, timed: bool) -> c_void_p:
        """A new `xnn_runtime_t`.

        It is made on another thread because the weights cache calls back into Python. On the main
        thread a Ctrl-C could abort a callback, and XNNPACK would go on with a wild pointer.
        """
        pool = self._pool if parallel else None
        flags = _FLAGS | (binding.DONT_SPIN_WORKERS if pool else 0)
        flags |= binding.BASIC_PROFILING if timed else 0
        arguments = subgraph, self.weights.handle, self._workspace, pool, flags
        outcome: list[c_void_p | Exception] = []
        done = threading.Event()

        def work() -> None:
            try:
                outcome.append(binding.create(self.library.xnn_create_runtime_v4, *arguments))
            except Exception as error:
                outcome.append(error)
            done.set()

        _thread.start_new_thread(work, ())
        interruption = None
        while not done.is_set():
            try:
                done.wait()
            except BaseException as error:  # The caller must not free what the thread still reads.
                interruption = error
        (result,) = outcome
        self.weights.settle()
        if isinstance(result, Exception):
            raise interruption or result
        if interruption:
            self.library.xnn_delete_runtime(result)
            raise interruption
        return result

    def close(self) -> None:
        """Call this after every runtime has been deleted."""
        self.library.xnn_release_workspace(self._workspace)
        self.weights.close()
        if self._owns_pool:
            self.library.pthreadpool_destroy(self._pool)
