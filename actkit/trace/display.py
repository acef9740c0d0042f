"""What a formula may show or pass on, but not branch on: the text of a traced value, and its device."""

import sys
from itertools import dropwhile, takewhile
from traceback import walk_stack
from typing import Any, NoReturn

from actkit.trace.context import active_context
from actkit.trace.errors import is_users, misuse, package_of
from actkit.trace.frames import is_for_display


def for_display(text: str) -> str:
    """The result of a stand-in's `__repr__`. As a key or in a comparison it would take the wrong branch."""
    frames = (frame for frame, _ in walk_stack(sys._getframe(1)))
    frames_outside = dropwhile(lambda frame: frame.f_code.co_name in ("__repr__", "__format__"), frames)
    callers = [*takewhile(lambda frame: package_of(frame) != "actkit", frames_outside)]
    if active_context.get(None) and any(map(is_users, callers)) and not any(map(is_for_display, callers)):
        remedy = "only print it or put it in an error's message; or name a number in @actkit.kernel(static=[...])"
        raise misuse("the text of a traced value is not known while tracing", remedy)
    return text


class Device:
    """The device of an array that is not NumPy's. One trace serves them all."""

    def __init__(self, array_class: type) -> None:
        self._class = array_class

    def _refuse(self, *args: Any) -> NoReturn:
        raise misuse("the device is not known while tracing", "test it before the call, and pass the answer as a bool")

    def __eq__(self, other: object) -> bool:
        """A call's arrays of one library are on one device. Their classes may differ, as torch's `Parameter` does."""
        if type(other) is Device and (issubclass(self._class, other._class) or issubclass(other._class, self._class)):
            return True
        return other is not None and self._refuse()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    __hash__ = _refuse

    def __repr__(self) -> str:
        return for_display("<traced device>")
