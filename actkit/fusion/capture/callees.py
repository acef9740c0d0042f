"""Which Python functions are called with hooks.

Hooks make plain Python several times slower. That is nothing beside a pass over a large array, but a validator runs
hundreds of lines and has no op to fuse. So a function's first call on given types and options is a trial. If that runs
much code and records nothing but conversions, which are exact, such calls are made plainly from then on.
"""

import operator
import sys
import threading
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from actkit.call.kernel import BoundMethod
from actkit.fusion.capture import source
from actkit.fusion.capture.attributes import class_attribute
from actkit.fusion.lazy.deferred import STAND_INS, Deferred, held, pending
from actkit.fusion.lazy.metadata import CACHE_SIZE, LIBRARIES
from actkit.fusion.numpy_ops.operands import DTYPES, has_large, is_large
from actkit.support.caches import BoundedDict

_NEVER_HOOKED = frozenset({*sys.stdlib_module_names, "numpy", "cupy", "actkit"}) - {"__main__"}
_OPTIONS = frozenset({bool, str, type, *DTYPES})  # the arguments that usually choose what a function does
# In bytes of bytecode. This much, some twenty lines, takes about as long with hooks as a pass that might be saved.
_SHORT_CODE = 800
_is_worth_hooks = BoundedDict[Any, bool](CACHE_SIZE)


class _HookedCode(threading.local):
    size = 0  # the total bytecode of all the calls that this thread has made with hooks


_hooked_code = _HookedCode()


def hooked(function: Any, args: Any, keywords: Any, is_wanted: bool, hooks: ModuleType) -> Callable[[], Any] | None:
    """A thunk of the call with hooks, or None. It `is_wanted` if an argument is large, or if the user has asked."""
    while type(function) is not FunctionType:
        if type(function) is MethodType:
            function, args = function.__func__, (function.__self__, *args)
        elif type(function) in (partial, BoundMethod):
            function, args, keywords = function.func, (*function.args, *args), function.keywords | keywords
        elif class_attribute(type(function), "_actkit_looks_through"):
            function, is_wanted = function.__wrapped__, True
        elif type(method := class_attribute(type(function), "__call__")) is FunctionType:
            function, args = method, (function, *args)
        else:
            return None
    size, package = len(function.__code__.co_code), str(function.__globals__.get("__name__")).partition(".")[0]
    # With no large argument, a callee is hooked only to spare what is pending from being flushed.
    if package in _NEVER_HOOKED or not (is_wanted or (size < _SHORT_CODE and (pending.writes or pending.alive()))):
        return None
    values = (*args, *keywords.values()) if keywords else args
    # All the functions that a decorator wraps share its wrapper's code, so the name is needed to tell them apart.
    key = is_wanted and (id(function.__code__), function.__qualname__, *keywords, *map(_described, values))
    if (verdict := _is_worth_hooks.get(key)) is False or (twin := source.rewritten(function, hooks)) is None:
        return None
    if not STAND_INS.isdisjoint(map(type, values)):
        args, keywords = [*map(held, args)], {name: held(value) for name, value in keywords.items()}
    thunk = partial(twin, *args, **keywords)
    thunk = _on_trial(thunk, key) if key and verdict is None and has_large(values) else thunk
    _hooked_code.size += size
    return thunk


def _on_trial(thunk: Callable[[], Any], key: Any) -> partial[Any]:
    """A thunk that also gives the verdict. A call that is cut short by an exception proves nothing."""
    pending.forget_checks()
    clock, size = pending.op_clock, _hooked_code.size

    def judged(result: Any) -> Any:
        _is_worth_hooks.add(key, pending.op_clock != clock or _hooked_code.size - size < _SHORT_CODE)
        return result

    return partial(next, map(judged, map(operator.call, [thunk])))  # `judged(thunk())`, with no frame for tracebacks


def _described(value: Any) -> Any:
    kind = type(value)
    if kind is Deferred:
        return value.meta.dtype, True
    return (value.dtype, is_large(value)) if kind in LIBRARIES else value if kind in _OPTIONS else kind
