"""Clocks, memory readings and worker processes. Memory is read from Linux's /proc."""

import gc
import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def megabytes(field: str) -> float:
    """This process's resident memory ("VmRSS"), or its peak ("VmHWM")."""
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024


def cpu_seconds() -> float:
    """Of this process and its finished children, since ExecuTorch runs flatc."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


@contextmanager
def cost() -> Iterator[dict[str, float]]:
    """Fills the dict that it yields with what the block took."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    record = {"start_mb": megabytes("VmRSS")}
    wall, cpu = time.perf_counter(), cpu_seconds()
    yield record
    record["cpu_s"] = cpu_seconds() - cpu
    record["wall_s"] = time.perf_counter() - wall
    record["peak_mb"] = megabytes("VmHWM")


def one_round(call: Callable[[], Any], seconds: float) -> float:
    """The median seconds of a call, over as many as fit in `seconds`, and at least one."""
    times = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def worker() -> ProcessPoolExecutor:
    """One new Python process. What a job leaves in its modules is there for the next."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_new_process(job: Callable[..., Any], *args: Any) -> Any:
    with worker() as process:
        return process.submit(job, *args).result()
