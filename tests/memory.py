"""The memory that a call allocates, as tracemalloc sees it."""

import tracemalloc
from contextlib import contextmanager


@contextmanager
def tracing():
    """Within this block, `held` and `peak` count what has been allocated since it began."""
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()


def held():
    assert tracemalloc.is_tracing()
    return tracemalloc.get_traced_memory()[0]


def peak():
    assert tracemalloc.is_tracing()
    return tracemalloc.get_traced_memory()[1]


def peak_and_result(function, *args):
    """The most memory that a call has had allocated, and its result."""
    with tracing():
        result = function(*args)
        return peak(), result


def peak_beyond_result(function, *args):
    function(*args)  # compiling is not measured
    most, result = peak_and_result(function, *args)
    return most - getattr(result, "nbytes", 0)
