"""Find the trace that serves a call, or make one, so that no call computes with a stale value.

A closed formula's trace is kept with its guards, and a guard that fails traces it again. An open one is traced on every
call. Either way equal graphs are one object, so only a new graph is compiled.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from actkit.call.arguments import Argument, Definition, is_self, static_key
from actkit.call.cache import Cache, Variant
from actkit.ir import types
from actkit.ir.node import rounded
from actkit.ir.types import DType
from actkit.support.dynamo import opaque
from actkit.support.lock import LOCK
from actkit.trace import type_tests
from actkit.trace.captured import guards
from actkit.trace.captured.guards import Fetched
from actkit.trace.captured.values import Captured, identity
from actkit.trace.context import CallTypes, Slot, range_of
from actkit.trace.errors import users_place, warn
from actkit.trace.trace import Trace
from actkit.trace.tracer import Tracer

if TYPE_CHECKING:
    from actkit.trace.captured.reads import Reads

T = TypeVar("T")
# A variant, and the values that its positions index: the arguments, and what its guards have fetched.
Found = tuple[Variant, Sequence[Any]]

_ADVICE = (
    "so the formula runs again on every call, which is slow; compute the value outside it, and pass it as an argument"
)
_in_this_call: ContextVar[dict[Any, Found] | None] = ContextVar("in this call", default=None)


@opaque
def as_one_call(function: Callable[..., T], *args: Any, is_nested: bool = False) -> T:
    """A call on a container may be checked several times. Within `function`, an open formula runs only once."""
    kept = _in_this_call.get()
    token = _in_this_call.set(None if is_nested else {} if kept is None else kept)
    try:
        return function(*args)
    finally:
        _in_this_call.reset(token)


def variant_for(
    definition: Definition,
    cache: Cache,
    arguments: list[Argument],
    slots: list[Slot],
    call_types: CallTypes,
    trace: Callable[[Captured], Trace],
) -> Found:
    values, static = [each.value for each in arguments], [each for each in arguments if each.kind == "static"]
    shared = (call_types, *slots, *(argument.name for argument in arguments))
    key = (*shared, *map(static_key, static))
    for variant in cache.variants(key):
        is_alike = all(asked.answer(values, call_types) == given for asked, given in variant.traced.answers.items())
        if is_alike and (known := guards.fetch_all(variant.guards or (), values)) is not None:
            return variant, known
    if definition.built_in:
        return cache.add_variant(key, Variant(trace(Captured()), ())), values
    kept = _in_this_call.get()
    if kept and (cache, key) in kept:
        return kept[cache, key]
    found = _traced_anew(definition, cache, arguments, key, shared, call_types.widest_integer, trace)
    if kept is not None and found[0].guards is None:
        kept[cache, key] = found
    return found


def _traced_anew(
    definition: Definition,
    cache: Cache,
    arguments: list[Argument],
    key: Any,
    shared: tuple[Any, ...],
    widest_integer: DType,
    trace: Callable[[Captured], Trace],
) -> Found:
    with LOCK:  # a built-in needs none of these
        from actkit.trace.captured import bytecode, reads, trusted

    # A number in an object's attribute is taken to have changed if it differs from that of another object too.
    static = [each for each in arguments if each.kind == "static"]
    past = cache.past_of(
        (*shared, *(static_key(x) if trusted.is_immutable(x.value) else type(x.value) for x in static))
    )
    values = [argument.value for argument in arguments]
    given = [(x.name if x.keyword else None, x.value if x.kind == "static" else bytecode.TRACED) for x in arguments]
    read = reads.Reads(definition.function, given)
    in_place = read.arrays_in_place(widest_integer)
    captured = Captured(in_place, past.numbers, partial(read.guard_fact, widest_integer))
    if read.guards and not read.cause:
        captured.guards_hold = lambda: guards.fetch_all(read.guards, values) is not None
    is_watched = read.cause or any(map(type_tests.may_see_stand_in, read.library_calls))
    with type_tests.refusing_wrong_answers(Tracer) if is_watched else nullcontext():
        traced = as_one_call(trace, captured, is_nested=True)  # the formula's own calls are not a part of this one
    past.keep(traced.formula)
    floats = read.complete(captured)
    numbers = [rounded(x, types.float64) if range_of(x, widest_integer) is None else int(x) for x in captured.changing]

    known = None if read.cause or captured.is_disturbed else guards.fetch_all(read.guards, values)
    is_repeated, past.is_unsettled = past.is_unsettled, known is None
    if known is None:
        # A formula may fill a cache when it first runs, and another thread may just have changed a guarded value.
        if not cache.has_warned and (is_repeated or (read.cause and reads.Reads(definition.function, given).cause)):
            cache.has_warned = True
            _warn(definition, read)
        return Variant(traced, None, tuple(numbers)), values

    def source(array: Any) -> Any:
        found = None if isinstance(array, int) else in_place.get(identity(array))
        return Fetched(found.position) if found and found.position else array

    traced = traced._replace(arrays=[(source(array), axes) for array, axes in traced.arrays])
    sources = [Fetched(floats[id(x)]) if id(x) in floats else number for x, number in zip(captured.changing, numbers)]
    owners = [*(each.value for each in arguments if is_self(each)), *read.copied_arrays()]
    watchers = [weakref.ref(each, cache.dropping(key, traced)) for each in owners if type(each).__weakrefoffset__]
    return cache.add_variant(key, Variant(traced, tuple(read.guards), tuple(sources), tuple(watchers))), known


def _warn(definition: Definition, read: "Reads") -> None:
    what, place = read.cause or ("changes a value that the formula reads", None)
    if place := place or users_place():
        warn(f"{definition.name}: this line {what}, {_ADVICE}", place)
