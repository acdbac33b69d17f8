"""Locks that a forked child can take, even if another thread of the parent held them."""

import os
import sys
import threading
import weakref
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def fork_safe_lock() -> "threading.RLock":
    """For data that stays valid if the lock's holder stops at any point."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def _release_all() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # As `logging` does for its handlers.


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_release_all)
