"""The memory that a call allocates, as tracemalloc sees it."""

import tracemalloc


def peak_and_result(function, *args):
    """The most memory that a call has had allocated, and its result."""
    tracemalloc.start()
    try:
        result = function(*args)
        return tracemalloc.get_traced_memory()[1], result
    finally:
        tracemalloc.stop()


def peak_beyond_result(function, *args):
    function(*args)  # compiling is not measured
    most, result = peak_and_result(function, *args)
    return most - getattr(result, "nbytes", 0)
