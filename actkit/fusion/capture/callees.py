"""Which Python functions are called with hooks."""

import sys
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from actkit.call.kernel import BoundMethod
from actkit.fusion.capture import source, trials
from actkit.fusion.lazy.deferred import STAND_INS, Deferred, held, pending
from actkit.fusion.lazy.metadata import LIBRARIES, Transparent
from actkit.fusion.lazy.recording import has_large, is_large
from actkit.fusion.numpy_ops.operands import DTYPES, class_attribute

_NEVER_HOOKED = frozenset({*sys.stdlib_module_names, "numpy", "cupy", "actkit"}) - {"__main__"}
_OPTIONS = frozenset({bool, str, type, *DTYPES})  # the arguments that usually choose what a function does


def hooked(
    function: Any, args: tuple[Any, ...], keywords: dict[str, Any], is_wanted: bool, hooks: ModuleType
) -> Callable[[], Any] | None:
    """A thunk of the call with hooks, or None. `is_wanted` if an argument is large, or the user has asked."""
    while type(function) is not FunctionType:
        if type(function) is MethodType:
            function, args = function.__func__, (function.__self__, *args)
        elif type(function) in (partial, BoundMethod):
            function, args, keywords = function.func, (*function.args, *args), function.keywords | keywords
        elif issubclass(type(function), Transparent):
            function, is_wanted = function.__wrapped__, True
        elif type(method := class_attribute(type(function), "__call__")) is FunctionType:
            function, args = method, (function, *args)
        else:
            return None
    code, package = function.__code__, str(function.__globals__.get("__name__")).partition(".")[0]
    # With no array of its own, a callee is hooked only to spare what is pending from being finished.
    if package in _NEVER_HOOKED or not (is_wanted or (len(code.co_code) < trials.SHORT_CODE and pending.has_work())):
        return None
    values, key = (*args, *keywords.values()) if keywords else args, None
    if is_wanted:
        key = id(code), *keywords, *map(_described, values)
    if (verdict := trials.verdicts.get(key)) is False or (twin := source.rewritten(function, hooks)) is None:
        return None
    if key and verdict is None and has_large(values):
        trials.begin(twin.__code__, key, len(code.co_code))
    elif pending.trials:
        trials.note_call(len(code.co_code))
    if STAND_INS.isdisjoint(map(type, values)):
        return partial(twin, *args, **keywords)
    return partial(twin, *map(held, args), **{name: held(value) for name, value in keywords.items()})


def _described(value: Any) -> Any:
    kind = type(value)
    if kind is Deferred:
        return value.form.dtype, True
    return (value.dtype, is_large(value)) if kind in LIBRARIES else value if kind in _OPTIONS else kind
