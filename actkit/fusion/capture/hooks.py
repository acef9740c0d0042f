"""The hooks that statements.py and expressions.py put around everything that a function does.

    np.exp(x)     becomes     call(np.exp, x)()
    x + 1         becomes     binary(operator.add, x, 1)()
    if y: ...     becomes     if used(y): ...

A hook that stands for a call does not make it. It gives a thunk, which the user's own frame then calls, so tracebacks,
warnings and `sys._getframe` see nothing in between. There are three cases:

    the table has a handler, and an operand is large     the op is recorded, and the thunk only gives its result
    a Python function that large arrays may reach        it is called with hooks too, and is given deferred arrays
    anything else                                        what it may touch is flushed, and it is given concrete arrays
"""

import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import BuiltinFunctionType, MethodType
from typing import Any

from numpy import errstate, ndarray, ufunc

from actkit.backends.float_mode import numpys_own_loops
from actkit.call.kernel import Kernel
from actkit.fusion.capture.attributes import IGNORING_DATA, method_owner, owner, without_data
from actkit.fusion.capture.callees import Moved, hooked
from actkit.fusion.capture.effects import unfused_call
from actkit.fusion.lazy import greenlets
from actkit.fusion.lazy.deferred import FORMER_VARIABLE, STAND_INS, Deferred, Parts, concrete, held, pending
from actkit.fusion.lazy.metadata import LIBRARIES, Unfused
from actkit.fusion.numpy_ops.fast_path import record as record_fast
from actkit.fusion.numpy_ops.indexing import BASIC_INDICES, rows_of
from actkit.fusion.numpy_ops.kernels import call_kernel
from actkit.fusion.numpy_ops.operands import ATOMS, CONTAINERS, arrays_in, has_large, is_array
from actkit.fusion.numpy_ops.table import HANDLERS, METHODS, add_loaded_libraries

__all__ = ["Deferred", "Moved", "concrete", "held", "method_owner", "owner"]  # the rewritten code uses these too
# The function's own module may give these names other meanings.
type_, slice_, operators, Unbound = type, slice, operator, NameError

Thunk = Callable[[], Any]
_HOOKS = sys.modules[__name__]


def binary(function: Callable[[Any, Any], Any], a: Any, b: Any) -> Thunk:
    """Stands for a binary operator, or for indexing."""
    if function is operator.getitem:
        is_basic = BASIC_INDICES.issuperset(map(type, b)) if type(b) is tuple else type(b) in BASIC_INDICES
        if (type(a) is ndarray and is_basic and not pending.writes) or (type(a) in CONTAINERS and type(b) in ATOMS):
            return partial(function, a, b)
    elif type(a) in ATOMS and type(b) in ATOMS:
        return partial(function, a, b)
    elif (result := record_fast(function, a, b)) is not None:
        return [result].pop
    return call(function, a, b)


def call(function: Any, /, *args: Any, **keywords: Any) -> Thunk:
    if (kind := type(function)) is ufunc:
        if 0 < len(args) < 3 and not keywords and (result := record_fast(function, *args)) is not None:
            return [result].pop
        add_loaded_libraries()
    handler, recorded = HANDLERS.get(id(function)), function
    if handler is None and (kind is BuiltinFunctionType or kind is MethodType) and is_array(array := function.__self__):
        if kind is not MethodType or type(array) is not ndarray:  # that would be a user's function, bound to an array
            args, (recorded, handler) = (array, *args), METHODS.get(name := function.__name__, (None, None))
            function = getattr(type(array) if type(array) in LIBRARIES else array.meta.library.ndarray, name)
    elif handler is None and not callable(function):
        return function  # type: ignore[no-any-return]  # calling it raises Python's own error
    is_large = has_large((*args, *keywords.values()) if keywords else args)
    reason = "actkit does not know this function"
    handler = handler or (call_kernel if issubclass(kind, Kernel) else None)
    try:
        if handler is None:
            if thunk := without_data(function, args, keywords) or hooked(function, args, keywords, is_large, _HOOKS):
                return thunk
        elif is_large:
            return [handler(recorded, *args, **keywords)].pop
    except Unfused as refusal:
        reason = str(refusal)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # it came from inside, not from binding
            raise
        reason = "it has arguments that are not fused"
    return _unfused(function, args, keywords, reason if is_large else "")


def _unfused(function: Any, args: tuple[Any, ...], keywords: dict[str, Any], reason: str) -> Thunk:
    thunk = unfused_call(function, args, keywords)
    if reason and pending.profile and id(function) not in IGNORING_DATA:
        pending.profile.unfused(f"{reason} ({getattr(function, '__name__', type(function).__name__)})")
    return thunk


def finished(result: Any) -> Any:
    """The fused function is returning, so of its deferred arrays, only those in the result are of any more use."""
    if pending.ready:
        pending.flush(_roots_in(result))
    return result.array if type(result) is Deferred else concrete(result)


def _roots_in(value: Any) -> list[Deferred]:
    if type(value) is Parts:
        return [*{id(root): root for item in value.items for root in _roots_in(item)}.values()]
    return [value if value.root is None else value.root] if type(value) is Deferred else []


@contextmanager
def importing() -> Iterator[None]:
    """A module's code runs once and its results stay, so they have NumPy's bits, and choose none for this call."""
    pending.flush()
    with numpys_own_loops():
        yield
        add_loaded_libraries()
    greenlets.follow()


def store(value: Any, target: Any, key: Any) -> Thunk:
    """The arguments are in the order in which Python evaluates `target[key] = value`."""
    if type(target) in (list, dict) and type(key) in ATOMS:
        return partial(operator.setitem, target, key, concrete(value))
    return call(operator.setitem, target, key, value)


def used(value: Any) -> Any:
    """The value is about to be tested for truth, or unpacked."""
    return value if type(value) in ATOMS or type(value) in CONTAINERS else escaping(value)


def escaping(value: Any) -> Any:
    """The value is about to be used in any other way, which may read its arrays or run its own code."""
    value = concrete(value)
    if pending.ready:
        if type(value) in ATOMS or arrays_in(value) is not None:
            pending.flush_writes()
        else:
            pending.flush()
    return value


def flushed(value: Any = None) -> Any:
    """Anything at all may be about to happen."""
    pending.flush()
    return concrete(value)


def before_loop() -> None:
    """A site can leave its hooks only if it starts with nothing pending. For a long loop, that is worth a pass."""
    pending.specialization.has_loop = True
    pending.flush_early()


def after_comprehension(value: Any, trial: Any, _: None) -> Any:
    """The last argument clears the trial's variable, so that the trial is not left again."""
    if trial:
        trial.complete()
        trial.leave()
    return value


def iterated(iterable: Any) -> Any:
    """An iterator of unknown kind may run any code for each item: it may refill the array that it gave last."""
    return iterable if type(iterable) in ATOMS or type(iterable) in CONTAINERS else flushing(iterable)


def unpacked(iterable: Any) -> Any:
    """The loop unpacks each item, which reads the item if it is an array."""
    return map(used, iterated(iterable))


def flushing(iterable: Any) -> Any:
    """The same items, with a flush before each is fetched."""
    return map(operator.itemgetter(1), zip(iter(flushed, False), flushed(iterable)))


def entered(manager: Any) -> Any:
    """It is called both before a `with` block is entered and before it is left."""
    if type(manager) is not errstate:
        return flushed(manager)
    pending.forget_checks()
    return manager


def parts(items: list[Any] | tuple[Any, ...]) -> Any:
    return items if STAND_INS.isdisjoint(map(type, items)) else Parts(items)


def are_same(a: Any, b: Any) -> bool:
    """Stands for `a is b`. A deferred array is the same object as its concrete array, once it has one."""
    x, y = (each.array if type(each) is Deferred and each.array is not None else each for each in (a, b))
    return x is y


def concrete_items(items: Any) -> Any:
    """Materialize a function's *args or **keywords."""
    return {name: concrete(x) for name, x in items.items()} if type(items) is dict else (*map(concrete, items),)


def held_items(value: Any, count: int) -> Any:
    """The value is being unpacked into this many local variables."""
    items = value.items if type(value) is Parts else type(value) is Deferred and rows_of(value, count)
    return [*map(held, items)] if items else used(value)


def given_up(array: Deferred, _: None) -> Deferred:
    """A variable is read for the last time, and cleared, so that its array need never be stored."""
    array.holder = FORMER_VARIABLE
    return array
