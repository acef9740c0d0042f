"""Whose bits an inexact function has: actkit's or the library's, which may differ in the last place.

Each function of each type has one set of bits in a call, so that `f(x) / f(x.max())` is 1 at the maximum. The choice is
made once, and a wrapper around the function's inner loop holds all code to it, with hooks or without (see loops.py).

    the library's loop runs first, as for a small operand      the library's
    an op that rounds is recorded on a result                  the library's, or a last bit could become a whole level
    a pass runs early, as before a long loop                   the library's, as its result may be rounded afterwards
    a pass comes first                                         actkit's

A function with no wrapper, such as CuPy's, always has the library's bits. Products need not agree among themselves.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from actkit.backends import float_mode

PRODUCT = "a matrix product"  # the `function` of every one
EXACT_EXPONENTS = (-1, 0.5, 1, 2)
FIRST_LOOP, MOST_SLOTS = 2, 192  # each wrapped loop has a slot among a thread's choices
LIBRARY, UNDECIDED = range(2)  # any other choice is the address of actkit's loop

slots = {PRODUCT: 1}  # by an op's `function`; the others share slot 0, which is always the library's
compilers: dict[str, Callable[[bool], int]] = {}  # each gives the address of actkit's loop, at the fast level or not
in_calls: dict["Choices", None] = {}  # while this is empty, a wrapper need not look for its thread's choices
_ALL_LIBRARY = bytes(8 * MOST_SLOTS)
_ALL_UNDECIDED = np.array([LIBRARY, *[UNDECIDED] * (MOST_SLOTS - 1)], np.uint64).tobytes()


def _api(name: str, *types: Any) -> Any:
    return ctypes.PYFUNCTYPE(*types)((name, ctypes.pythonapi))


# A wrapper may run without the GIL, so it finds the choices in C's thread-specific storage.
THREAD_KEY = _api("PyThread_tss_alloc", ctypes.POINTER(ctypes.c_char))()
_api("PyThread_tss_create", ctypes.c_int, ctypes.c_void_p)(THREAD_KEY)
_set_for_thread = _api("PyThread_tss_set", ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
_thread_identifier = _api("PyThread_get_thread_ident", ctypes.c_ulong)  # gevent patches `threading.get_ident`
_allocate = _api("PyMem_RawMalloc", ctypes.c_void_p, ctypes.c_size_t)
# A wrapper may run until a thread's very end, so its memory is never freed.
# A later thread with the same identifier reuses it.
_addresses: dict[int, int] = {}


def name_of(library: Any, ufunc: Any, type: str) -> str:
    owner = library.__name__ if getattr(np, ufunc.__name__, None) is ufunc else "scipy"
    return f"{owner}'s {ufunc.__name__} of {type}"


class Choices:
    """Those of the thread that makes it. Outside a fused call, they are all the library's."""

    def __init__(self) -> None:
        thread = _thread_identifier()
        at = _addresses[thread] = _addresses.get(thread) or _allocate(len(_ALL_LIBRARY))
        self._bytes = memoryview((ctypes.c_char * len(_ALL_LIBRARY)).from_address(at)).cast("B")
        self._bytes[:], float_mode.thread.loops = _ALL_LIBRARY, self._bytes
        self.by_slot = self._bytes.cast("Q")
        self._first: dict[str, bool] = {}
        _set_for_thread(THREAD_KEY, at)

    def begin(self, first: dict[str, bool], is_open: bool) -> None:
        """Start afresh. Unless the choices are open, they are all the library's.

        `first` says, for all calls of this kind, whether each function was recorded when it first met a large array,
        and whether its first pass computed it. If not, that never happens: the call may have used the function to fill
        a cache, which an equal call would not. The two are apart, since a sum's bits depend on what was recorded.
        """
        self._first, self._bytes[:], in_calls[self] = first, _ALL_UNDECIDED if is_open else _ALL_LIBRARY, None

    def saved(self) -> tuple[dict[str, bool], bytes, bool]:
        return self._first, bytes(self._bytes), self in in_calls

    def restore(self, saved: tuple[dict[str, bool], bytes, bool]) -> None:
        self._first, self._bytes[:], was_in_call = saved
        if was_in_call:  # as when a greenlet resumes
            in_calls[self] = None
        else:
            in_calls.pop(self, None)

    def may_record(self, function: str, is_worth_it: bool = True) -> bool:
        self._first.setdefault(function, is_worth_it and self.by_slot[slots.get(function, 0)] != LIBRARY)
        return self.records(function)

    def records(self, function: str) -> bool:
        """Until `may_record` has been asked, it does not."""
        return self._first.get(function, False) and self.by_slot[slots.get(function, 0)] != LIBRARY

    def before_rounding(self, function: str) -> bool:
        """Whether it has the library's bits."""
        if self.by_slot[slot := slots[function]] == UNDECIDED:
            self.by_slot[slot] = LIBRARY
        return self.by_slot[slot] == LIBRARY

    def before_pass(self, function: str, is_fast: bool) -> bool:
        """Whether the pass is to compute it."""
        choice = self.by_slot[slot := slots[function]]
        if function != PRODUCT and not self._first.setdefault(f"pass of {function}", choice != LIBRARY):
            self.before_rounding(function)
        elif function != PRODUCT and choice == UNDECIDED:
            self.by_slot[slot] = compilers[function](is_fast)
        return self.by_slot[slot] != LIBRARY
