"""Make the dispatch cache entry of a call that has passed its checks, and run later calls by it."""

from collections.abc import Sequence
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from actkit.call import keys
from actkit.call.arguments import Argument, Definition, first_argument, is_self
from actkit.call.cache import Cache, Entry, Source
from actkit.call.conversion import Step, Steps, converted, requiring
from actkit.call.prepare import Prepared
from actkit.ir.node import Axes
from actkit.ir.program import layout_index
from actkit.schedule.launches import Launch
from actkit.support.dynamo import opaque
from actkit.support.libraries import NUMPY
from actkit.trace.captured import guards
from actkit.trace.captured.guards import Fetched


def run_cached(cache: Cache, roles: keys.Roles, /, *args: Any, **keywords: Any) -> Any:
    """The result; or, as from a launch, NotImplemented if no entry takes the call. native.py has this compiled."""
    try:
        described = keys.describe_all(roles, (*args, *keywords.values()), [*keywords])
        if not described or not (entry := cache.entries.get(keys.key_of(keys.context(), keywords, described))):
            return NotImplemented
        if (known := guards.fetch_all(entry.guards, [each[2] for each in described])) is None:
            return NotImplemented
        operands = [converted(constant if at is None else known[at], steps) for at, constant, steps in entry.sources]
    except Exception:  # the checks will raise it again if it is an error, with the kernel's name
        return NotImplemented
    for launch in entry.launches:
        if (result := launch(*operands)) is not NotImplemented:
            return result if entry.wrap is None else entry.wrap(result)
    return NotImplemented


def key_for(
    roles: keys.Roles, context: Any, args: Sequence[Any], keywords: dict[str, Any], prepared: Prepared
) -> tuple[Any, ...] | None:
    """The call's dispatch key, if it has one. It adds to `roles` what the call has shown about the arguments."""
    arguments, values, places = prepared.arguments, [*args, *keywords.values()], [*range(len(args)), *keywords]
    for asked, fact in prepared.traced.specializations:
        if fact == "value" and (at := arguments[asked].position) is not None:  # an axis, say
            roles.setdefault(places[at], keys.STATIC)
        is_read = asked in dict(prepared.positions())  # only then is it converted, which tests the facts
        if (fact == "class" and not _class_is_checked(arguments[asked], is_read)) or (fact == "device" and not is_read):
            return None
    # Lists are described as the checks saw them, since converting one again is slow and might give another type.
    lists = {each.position: each for each in arguments if _is_list(each) and each.position is not None}
    lists = {at: each for at, each in lists.items() if places[at] not in roles or each.name == "self"}
    described = keys.describe_all(roles, [None if at in lists else x for at, x in enumerate(values)], [*keywords])
    if described is None:
        return None
    for at, argument in lists.items():
        described[at] = keys.describe_list(argument.given, argument.value)
    if args and is_self(arguments[0]):
        roles.setdefault(type(args[0]), keys.SELF)
    return keys.key_of(context, keywords, described)


def entry_for(
    definition: Definition,
    args: Sequence[Any],
    keywords: dict[str, Any],
    prepared: Prepared,
    launches: Sequence[Launch],
) -> Entry | None:
    """None if the call writes to a default argument."""
    arguments, task, variant = prepared.arguments, prepared.task, prepared.variant

    def source(origin: Any, operand: Any, axes: Axes = (), part: str = "") -> Source:
        laying_out = (itemgetter(index),) if (index := layout_index(axes)) else ()
        if isinstance(origin, Fetched):
            is_numpy_scalar = type(operand) is float and type(prepared.known[origin.position]) is not float
            return Source(origin.position, None, (float,) if is_numpy_scalar else laying_out)
        if not isinstance(origin, int) or _is_constant(argument := arguments[origin]):
            return Source(None, operand)
        steps: Steps = (*prepared.conversions[origin].steps, *([attrgetter(part)] if part else []), *laying_out)
        if argument.name in definition.requires and argument.library in (None, NUMPY):
            steps = _requirement_check(definition, argument, task.library is NUMPY), *steps
        if argument.position is None:
            return Source(None, argument.given, tuple(map(opaque, (_rereading(argument), *steps))))
        return Source(argument.position, None, tuple(map(opaque, steps)))

    numbers = [at for at in prepared.number_positions() if at >= 0]
    captured = [each if isinstance(each, Fetched) else None for each in variant.numbers]
    sources = [*map(source, [*numbers, *captured], task.numbers)]
    inputs = zip(prepared.traced.arrays, prepared.traced.parts, task.arrays)
    sources += [source(origin, array, axes, part) for (origin, axes), part, array in inputs]
    if task.outs:
        out = keywords.get("out")
        position = first_argument(arguments).position if out is None else len(args) + [*keywords].index("out")
        if position is None:
            return None
        picks = [(itemgetter(at),) for at in range(len(out))] if isinstance(out, tuple) else [()]
        sources += [Source(position, None, pick) for pick in picks]
    checks = guards.moved(variant.guards or (), [x.position for x in arguments], [x.given for x in arguments])
    return Entry(tuple(sources), tuple(launches), prepared.to_scalars, checks, variant)


def _is_list(argument: Argument) -> bool:
    return argument.kind == "array" and type(argument.given) in (list, tuple, range)


def _class_is_checked(argument: Argument, is_read: bool) -> bool:
    """A key tells neither lists from tuples nor `np.memmap` from `np.ndarray`. A conversion tests the latter."""
    kind = type(argument.given)
    return is_read if kind is np.ndarray else kind not in (list, tuple, range, np.memmap)


def _is_constant(argument: Argument) -> bool:
    """Whether it is a default that cannot change, or a bool, whose value is in the key."""
    given = argument.given
    if argument.position is not None:
        return isinstance(given, bool | np.bool_)
    return argument.kind == "number" or (type(given) is tuple and all(isinstance(x, int | float) for x in given))


def _rereading(default: Argument) -> Step:
    """A default that is a list or an array may have changed, and is no part of the key."""
    given = default.given
    traced_for = keys.describe_list(given, default.value) if _is_list(default) else keys.describe(given, None)

    def reread(value: Any) -> Any:
        if not traced_for or not (found := keys.describe(value, None)) or found[:2] != traced_for[:2]:
            raise TypeError("the default has another type or rank now")
        return found[2]

    return reread


def _requirement_check(definition: Definition, argument: Argument, on_cpu: bool) -> Step:
    holds, remedy, kernel = definition.requires[argument.name]
    of_each_element = kernel if kernel and on_cpu else holds

    def check_array(array: Any) -> Any:
        if b"\0" in of_each_element(array).tobytes():  # far quicker than np.all
            raise ValueError(remedy)
        return array

    return requiring(holds) if argument.kind == "number" else check_array
