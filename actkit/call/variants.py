"""Find the trace that serves a call, or make one, so that no call computes with a stale value.

A user's formula is *closed* if guards can check all the state that it captures. Its trace is then kept with those
guards, and a guard that fails traces it again. The guards are checked during a trace too, as another thread may change
the state. An *open* formula is traced on every call. Either way equal graphs are one object, so only a new graph is
compiled.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from actkit.call.arguments import Argument, Definition, is_self, static_key
from actkit.call.cache import Cache, TraceHistory, Variant
from actkit.ir import types
from actkit.ir.node import rounded
from actkit.ir.types import DType
from actkit.support.lock import LOCK
from actkit.trace import type_tests
from actkit.trace.captured import guards
from actkit.trace.captured.guards import Fetched
from actkit.trace.captured.values import Captured, identity
from actkit.trace.context import CallTypes, Slot, range_of
from actkit.trace.errors import users_place, warn
from actkit.trace.trace import Trace
from actkit.trace.tracer import Tracer

# A variant, and the values that its positions index: the arguments, and what its guards have fetched.
Found = tuple[Variant, Sequence[Any]]
# The traces of an open formula within one call, which an adapter may check several times.
OpenTraces = dict[Any, Found]

_ADVICE = (
    "so the formula runs again on every call, which is slow; compute the value outside it, and pass it as an argument"
)


def variant_for(
    definition: Definition,
    cache: Cache,
    arguments: list[Argument],
    slots: list[Slot],
    call_types: CallTypes,
    trace: Callable[[Captured], Trace],
    open_traces: OpenTraces | None,
) -> Found:
    values, static = [each.value for each in arguments], [each for each in arguments if each.kind == "static"]
    shared = (call_types, *slots, *(argument.name for argument in arguments))
    key = (*shared, *map(static_key, static))
    for variant in cache.variants(key):
        is_alike = all(
            asked.evaluate(values, call_types) == given for asked, given in variant.traced.specializations.items()
        )
        if is_alike and (known := guards.fetch_all(variant.guards or (), values)) is not None:
            return variant, known
    if definition.built_in:
        return cache.add_variant(key, Variant(trace(Captured()), ())), values
    if open_traces and key in open_traces:
        return open_traces[key]
    found = _trace_with_guards(definition, cache, arguments, key, shared, call_types.widest_integer, trace)
    if open_traces is not None and found[0].guards is None:
        open_traces[key] = found
    return found


def _trace_with_guards(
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
    alike = (*shared, *(static_key(x) if trusted.is_immutable(x.value) else type(x.value) for x in static))
    history = cache.histories.get(alike) or cache.histories.add(alike, TraceHistory())
    values = [argument.value for argument in arguments]
    given = [(x.name if x.keyword else None, x.value if x.kind == "static" else bytecode.TRACED) for x in arguments]
    read = reads.reads_of(definition.function, given)
    in_place = read.arrays_in_place(widest_integer)
    captured = Captured(in_place, history.numbers, partial(read.guard_fact, widest_integer), read.showing())
    if read.guards and not read.cause:
        captured.guards_hold = lambda: guards.fetch_all(read.guards, values) is not None
    is_watched = read.cause or any(map(type_tests.may_see_stand_in, read.library_calls))
    with type_tests.watching(Tracer) if is_watched else nullcontext():
        traced = trace(captured)
    history.keep(traced.formula)
    floats = read.complete(captured)
    numbers = [rounded(x, types.float64) if range_of(x, widest_integer) is None else int(x) for x in captured.changing]

    known = None if read.cause or captured.is_disturbed else guards.fetch_all(read.guards, values)
    is_repeated, history.was_open = history.was_open, known is None
    if known is None:
        if captured.error_if_open:
            raise captured.error_if_open
        # A formula may fill a cache when it first runs, and another thread may just have changed a guarded value.
        if not cache.has_warned and (is_repeated or (read.cause and reads.reads_of(definition.function, given).cause)):
            cache.has_warned = True
            what, place = read.cause or ("changes a value that the formula reads", None)
            if place := place or users_place():
                warn(f"{definition.name}: this line {what}, {_ADVICE}", place)
        return Variant(traced, None, tuple(numbers)), values

    def source(array: Any) -> Any:
        found = None if isinstance(array, int) else in_place.get(identity(array))
        return Fetched(found.position) if found and found.position else array

    traced = traced._replace(arrays=[(source(array), axes) for array, axes in traced.arrays])
    sources = [Fetched(floats[id(x)]) if id(x) in floats else number for x, number in zip(captured.changing, numbers)]
    owners = [*(each.value for each in arguments if is_self(each)), *read.copied_arrays()]
    watchers = [weakref.ref(each, cache.dropping(key, traced)) for each in owners if type(each).__weakrefoffset__]
    return cache.add_variant(key, Variant(traced, tuple(read.guards), tuple(sources), tuple(watchers))), known
