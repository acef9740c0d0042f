"""Trace and compile in the default floating-point mode.

A thread may be set to flush subnormal numbers to 0, as by `torch.set_flush_denormal`. Constants worked out in that
mode would stay wrong for all later calls, whatever theirs. So would those worked out inside a fused call that has given
`np.exp` actkit's last bits.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module

from actkit.support.lock import LOCK

_SMALLEST, _EPSILON = sys.float_info.min, sys.float_info.epsilon


class _Thread(threading.local):
    loops = memoryview(bytearray())  # which inner loop each ufunc runs, where 0 is its own; see fusion/lazy/choices.py


thread = _Thread()


@contextmanager
def numpys_own_loops() -> Iterator[None]:
    """What runs meanwhile neither follows a fused call's choices nor makes any."""
    loops = thread.loops
    saved, loops[:] = bytes(loops), bytes(len(loops))
    try:
        yield
    except GeneratorExit:  # Ctrl-C kept the block from being left, and its fused call may be long over
        saved = bytes(loops)
        raise
    finally:
        loops[:] = saved


@contextmanager
def default_float_mode() -> Iterator[None]:
    control, rounds_to_nearest = None, 1 + _EPSILON / 8 == 1 - _EPSILON / 8
    if _SMALLEST / 2 == 0 or not rounds_to_nearest:
        with LOCK, suppress(ImportError, OSError):  # without LLVM, Python has no way to the register
            control = import_module("actkit.backends.cpu.runtime.float_register").control()
    if control:
        mode = control.get()
        control.set(control.default)
    try:
        with numpys_own_loops():
            yield
    finally:
        if control:
            control.set(mode)
