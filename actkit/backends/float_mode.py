"""Trace and compile in the default floating-point mode.

A thread may be set to flush subnormal numbers to 0, as by `torch.set_flush_denormal`. Constants worked out in that
mode would stay wrong for all later calls, whatever theirs.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module

from actkit.support.lock import LOCK

_SMALLEST, _EPSILON = sys.float_info.min, sys.float_info.epsilon


@contextmanager
def default_float_mode() -> Iterator[None]:
    control, rounds_to_nearest = None, 1 + _EPSILON / 8 == 1 - _EPSILON / 8
    if _SMALLEST / 2 == 0 or not rounds_to_nearest:
        with LOCK, suppress(ImportError, OSError):  # without LLVM, Python has no way to the register
            control = import_module("actkit.backends.cpu.runtime.float_register").control()
    if control is None:
        yield
        return
    mode = control.get()
    control.set(control.default)
    try:
        yield
    finally:
        control.set(mode)
