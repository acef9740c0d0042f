"""How many threads a call may use."""

import ctypes
import math
import operator
import os
import sys
import warnings
from contextvars import ContextVar
from functools import cache
from itertools import product

is_single_threaded = ContextVar("is_single_threaded", default=False)  # in a task of Dask, which fills every core
_chosen: int | None = None
_limit: int | None = None  # threadpoolctl's
was_one = ctypes.c_int64()  # whether the limit was 1 when it was last asked for; compiled code then does not ask again


def set_num_threads(n: int) -> None:
    """Let each call use up to `n` threads, the caller's included. Small arrays use one whatever it is."""
    global _chosen, _limit
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"set_num_threads: n is {n!r}; pass an integer")
    if n < 1:
        raise ValueError(f"set_num_threads: n is {n}; pass 1 or more")
    _chosen, _limit, was_one.value = operator.index(n), None, False


def get_num_threads() -> int:
    """The number set; else ACTKIT_NUM_THREADS, else OMP_NUM_THREADS, else the cores that this process may use.

    In a process that `multiprocessing` started, the last is 1, as its siblings want the other cores. It is never
    more than `threadpoolctl.threadpool_limits` allows.
    """
    return 1 if is_single_threaded.get() else get_limit()


def get_limit() -> int:
    settings, limit = (_chosen, _limit), min(_limit or sys.maxsize, _wanted())
    was_one.value = limit == 1 and settings == (_chosen, _limit)  # another thread may just have raised it
    return limit


def set_limit(n: int | None) -> None:
    """threadpoolctl ends a limit by setting the number that it read before. That must not pin the default."""
    global _limit
    _limit, was_one.value = None if n is None or n == _wanted() else max(n, 1), False


def _wanted() -> int:
    if _chosen is not None:
        return _chosen
    for name in ("ACTKIT_NUM_THREADS", "OMP_NUM_THREADS"):
        if (text := os.environ.get(name)) and (count := _parse(name, text)):
            return count
    if getattr(sys.modules.get("multiprocessing.process"), "parent_process", lambda: None)():
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(cores, _quota())))


@cache
def _parse(name: str, text: str) -> int | None:
    first = text.partition(",")[0].strip()  # OpenMP takes a count for each level of nesting
    if first.isdecimal() and int(first) > 0:
        return int(first)
    warnings.warn(f"actkit: ignoring {name}={text!r}; set it to 1 or more", RuntimeWarning, stacklevel=5)
    return None


@cache
def _quota(root: str = "") -> float:
    """The cores' worth of time that this process's control groups allow."""
    limits = [math.inf]
    for line in _read(f"{root}/proc/self/cgroup") if sys.platform == "linux" else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = group.rstrip("/").split("/")
        # Version 1 may list its controllers in another order than the mount's name does, or mount "cpu" by that name.
        mounts = {controllers, "cpu,cpuacct", "cpu"} if controllers else {""}
        for mount, depth in product(mounts, range(len(names))):  # a limit on any enclosing group holds too
            at = f"{root}/sys/fs/cgroup/{mount}{'/'.join(names[: depth + 1])}/cpu"
            words = " ".join(_read(f"{at}.max") or _read(f"{at}.cfs_quota_us") + _read(f"{at}.cfs_period_us"))
            quota, _, period = words.partition(" ")
            if quota.isdecimal() and period.isdecimal():
                limits.append(int(quota) / int(period))
    return min(limits)


def _read(path: str) -> list[str]:
    try:
        with open(path) as file:
            return file.read().splitlines()
    except OSError:
        return []
