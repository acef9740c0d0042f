"""The interception of calls. rewriting.py puts these hooks around everything that a function does.

    np.exp(x)     becomes     call(np.exp, x)()
    x + 1         becomes     binary(operator.add, x, 1)()
    if y: ...     becomes     if used(y): ...

A hook that stands for a call does not make it. It gives a *thunk*, a function of no arguments, which the user's own
frame then calls. So tracebacks, warnings and `sys._getframe` see nothing in between. There are three cases:

    the table has a handler, and an operand is large     the step is recorded, and the thunk only gives its result
    a Python function that large arrays may reach        it is called with hooks too, and is given deferred arrays
    anything else                                        it is given real arrays, once whatever it may touch is finished
"""

import operator
import sys
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, MethodType
from typing import Any

from numpy import errstate, ndarray, ufunc

from actkit.call.kernel import Kernel
from actkit.fusion.capture import callees, effects
from actkit.fusion.capture.attributes import method_owner, owner, without_data
from actkit.fusion.lazy.deferred import FORMER_VARIABLE, STAND_INS, Deferred, Parts, held, pending, real
from actkit.fusion.lazy.metadata import LIBRARIES, Unfused
from actkit.fusion.lazy.recording import has_large
from actkit.fusion.numpy_ops import fast_path
from actkit.fusion.numpy_ops.indexing import rows_of
from actkit.fusion.numpy_ops.kernels import call_kernel
from actkit.fusion.numpy_ops.operands import ATOMS, CONTAINERS, arrays_in
from actkit.fusion.numpy_ops.table import HANDLERS, METHODS

__all__ = ["Deferred", "held", "method_owner", "owner", "real"]  # the rewritten code uses these too
type_, slice_, operators = type, slice, operator  # whatever the function's own module calls by such names

Thunk = Callable[[], Any]
_HOOKS = sys.modules[__name__]


def binary(function: Callable[[Any, Any], Any], a: Any, b: Any) -> Thunk:
    """An operator, or indexing."""
    if type(b) in ATOMS and (type(a) in ATOMS or (function is operator.getitem and type(a) in CONTAINERS)):
        return partial(function, a, b)
    if (result := fast_path.record(function, a, b)) is not None:
        return [result].pop
    return call(function, a, b)


def call(function: Any, /, *args: Any, **keywords: Any) -> Thunk:
    kind = type(function)
    if (
        kind is ufunc
        and 0 < len(args) < 3
        and not keywords
        and (result := fast_path.record(function, *args)) is not None
    ):
        return [result].pop
    handler, recorded = HANDLERS.get(id(function)), function
    if handler is None and (kind is BuiltinFunctionType or kind is MethodType):
        array = function.__self__
        if type(array) is Deferred or (
            type(array) in LIBRARIES and (kind is not MethodType or type(array) is not ndarray)
        ):
            args, (recorded, handler) = (array, *args), METHODS.get(function.__name__, (None, None))
            function = getattr(
                array.form.library.ndarray if type(array) is Deferred else type(array), function.__name__
            )
    elif handler is None and not callable(function):
        return function  # type: ignore[no-any-return]  # calling it raises Python's own error
    is_large = has_large(args) or (has_large(keywords.values()) if keywords else False)
    if not is_large and not pending.is_active:
        return effects.with_real_arguments(function, args, keywords)

    reason = "actkit does not know this function"
    handler = handler or (call_kernel if issubclass(kind, Kernel) else None)
    if handler is None:
        if thunk := without_data(function, args, keywords) or callees.hooked(
            function, args, keywords, is_large, _HOOKS
        ):
            return thunk
    elif is_large:
        try:
            return [handler(recorded, *args, **keywords)].pop
        except Unfused as refusal:
            reason = str(refusal)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # it came from inside, not from binding
                raise
            reason = "it has arguments that are not fused"
    thunk = effects.with_real_arguments(function, args, keywords)
    if is_large and pending.on_unfused and not effects.ignores_data(function):
        pending.on_unfused(reason)
    return thunk


def store(value: Any, target: Any, key: Any) -> Thunk:
    """Its arguments are in the order in which Python evaluates `target[key] = value`."""
    if type(target) in (list, dict) and type(key) in ATOMS:
        return partial(operator.setitem, target, key, real(value))
    return call(operator.setitem, target, key, value)


def used(value: Any) -> Any:
    """For a test of truth, or unpacking."""
    return value if type(value) in ATOMS or type(value) in CONTAINERS else foreign(value)


def foreign(value: Any) -> Any:
    """For any other use, which may read the value's arrays or run its own code."""
    value = real(value)
    if pending.is_active:
        if type(value) in ATOMS or arrays_in(value) is not None:
            pending.settle()
        else:
            pending.finish()
    return value


def finished(value: Any = None) -> Any:
    """Before anything at all may happen."""
    pending.finish()
    return real(value)


def iterated(iterable: Any) -> Any:
    """An iterator of unknown kind may run any code for each item: it may refill the array that it gave last."""
    if type(iterable) in ATOMS or type(iterable) in CONTAINERS:
        return iterable
    return finishing(iterable)


def unpacked(iterable: Any) -> Any:
    """For a loop that unpacks each item, which reads the item if it is an array."""
    return map(used, iterated(iterable))


def finishing(iterable: Any) -> Any:
    """Its items, with nothing pending as each is fetched."""
    return map(operator.itemgetter(1), zip(iter(finished, False), finished(iterable)))


def entered(manager: Any) -> Any:
    """Both before a `with` block is entered and before it is left."""
    if type(manager) is not errstate:
        return finished(manager)
    pending.forget_checks()
    return manager


def parts(items: list[Any] | tuple[Any, ...]) -> Any:
    return items if STAND_INS.isdisjoint(map(type, items)) else Parts(items)


def are_same(a: Any, b: Any) -> bool:
    return (
        a is b
        or (type(a) is Deferred and a.array is b is not None)
        or (type(b) is Deferred and b.array is a is not None)
    )


def real_items(items: Any) -> Any:
    """Of a function's *args or **keywords."""
    return {name: real(value) for name, value in items.items()} if type(items) is dict else (*map(real, items),)


def held_items(value: Any, count: int) -> Any:
    """It is being unpacked into this many local variables."""
    if type(value) is Parts:
        return [*map(held, value.items)]
    if type(value) is Deferred and (rows := rows_of(value, count)):
        return [*map(held, rows)]
    return used(value)


def given_up(array: Deferred, _: None) -> Deferred:
    """A variable is read for the last time, and cleared, so that its array need never be stored."""
    array.holder = FORMER_VARIABLE
    return array
