"""How numbers, lists and NumPy parameters are brought to the types that a call computes in.

A conversion is a sequence of functions, so that the first call and all later ones apply the very same. A trace's
specialization guards are among them: they raise for a value that it does not serve, and the call is checked in full.
"""

from collections.abc import Callable
from contextvars import Context
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from actkit.call.arguments import Argument
from actkit.ir import types
from actkit.ir.types import DType
from actkit.support.libraries import NUMPY
from actkit.trace.context import FACTS, CallTypes, Slot, range_of, unit_axes
from actkit.trace.trace import Trace

Step = Callable[[Any], Any]
Steps = tuple[Step, ...]

# NumPy keeps its warnings' settings in a context variable. `np.errstate` takes ten times as long to enter as this.
_QUIET = Context()
_QUIET.run(np.seterr, all="ignore")


class Conversion(NamedTuple):
    slot: Slot  # what the formula is then given
    steps: Steps = ()


def converted(value: Any, steps: Steps) -> Any:
    for step in steps:
        value = step(value)
    return value


def to_float32(array: Any) -> Any:
    """Of a list's array, with no warning of an overflow. native.py has this compiled for the usual lists."""
    return _QUIET.copy().run(array.astype, np.float32)  # only one thread at a time may be in a context


def conversions_for(arguments: list[Argument], call_types: CallTypes) -> list[Conversion]:
    found = [_conversion(argument, call_types) for argument in arguments]
    operands = [at for at, argument in enumerate(arguments) if argument.operand and argument.kind != "static"]
    if operands and not any(arguments[at].kind == "array" for at in operands):  # the first stands in for the array
        found[operands[0]] = _as_array(found[operands[0]], arguments[operands[0]].value)
    return found


def fitted_to(
    traced: Trace, conversions: list[Conversion], values: list[Any], call_types: CallTypes
) -> list[Conversion]:
    """The conversions, with what a trace adds: its specialization guards, and its types for lists."""
    kept = list(conversions)
    for (at, fact), answer in traced.specializations.items():
        kept[at] = Conversion(kept[at].slot, _guarded(kept[at], fact, answer, values[at], call_types.widest_integer))
    to_work = to_float32 if call_types.work == types.float32 else methodcaller("astype", np.float64)
    for at in traced.lists_in_work:
        slot, steps = kept[at]
        kept[at] = Conversion(slot, (*steps, to_work))
    return kept


def _guarded(conversion: Conversion, fact: str, answer: Any, example: Any, widest: DType) -> Steps:
    """The dispatch key covers the facts that have no test here."""
    slot, steps = conversion
    if fact == "range" and slot.kind == "number":
        return _in_range(example, answer, widest, steps)
    if fact == "range" and answer:
        return *steps, requiring(lambda array: range_of(array, widest))
    if fact == "negative":
        return *steps, requiring(lambda number: (number < 0) == answer)
    if fact == "device":
        return requiring(lambda array: FACTS["device"](array, widest) == answer), *steps
    if fact == "unit axes" and answer:
        return _with_unit_axes(answer), *steps
    if fact == "class" and slot.kind == "array" and slot.origin != "number" and slot.array_class is np.ndarray:
        return requiring(lambda array: not isinstance(array, np.memmap)), *steps  # which has the same key
    return steps


def requiring(holds: Callable[[Any], Any]) -> Step:
    def guard(value: Any) -> Any:
        if holds(value):
            return value
        raise ValueError("the trace is for other values")

    return guard


def _with_unit_axes(units: tuple[bool, ...]) -> Step:
    """The second frame that `requiring` takes would add a seventh to a small call of a backward kernel."""
    has_any = any(units)

    def guard(array: Any) -> Any:
        if unit_axes(array) != units if has_any else 1 in array.shape:
            raise ValueError("the trace is for arrays that broadcast along other axes")
        return array

    return guard


def _as_array(conversion: Conversion, number: Any) -> Conversion:
    (slot, steps), bounds = conversion, range_of(number, types.int64)
    if slot.type.is_float:
        slot = slot._replace(type=slot.type if bounds is None else types.int64 if bounds[0] else types.uint64)
        steps = _in_range(number, bounds and slot.type.range, types.int64, steps)
    as_array = partial(np.array, dtype=np.dtype(slot.type))
    return Conversion(slot._replace(kind="array", origin="number"), (*steps, as_array))


def _in_range(example: Any, bounds: tuple[int, int] | None, widest: DType, to_float: Steps) -> Steps:
    """For numbers of the example's class. A wide range takes the integers of a narrower one too."""
    low, high = bounds or (0, 0)

    def within(number: Any) -> int:
        if low <= (value := int(number)) <= high:
            return value
        raise ValueError("the trace is for smaller integers")

    if bounds or not isinstance(example, int | np.integer):
        return (within,) if bounds else to_float
    return requiring(lambda number: range_of(number, widest) is None), *to_float  # no machine integer holds it


def _conversion(argument: Argument, call_types: CallTypes) -> Conversion:
    work, name, operand = call_types.work, argument.name, argument.operand
    if argument.kind == "static":
        return Conversion(Slot("static", operand))
    if argument.kind == "number" and work.is_integer:
        return Conversion(Slot("number", operand, work), (_integer_conversion(name, work),))
    if argument.kind == "number":
        try:
            float(argument.value)
        except OverflowError:
            raise ValueError(f"{name} is too large for a float; pass a smaller number") from None
        return Conversion(Slot("number", operand, types.float64), () if type(argument.value) is float else (float,))

    origin = "list" if not argument.library else "parameter" if argument.library is NUMPY and not operand else ""
    kind = (argument.unwrapped_from or type(argument.given)) if call_types.is_users else np.ndarray
    assert argument.type, "an array has one"
    as_given = Slot("array", operand, argument.type, argument.value.ndim, origin, kind)
    if argument.is_complex:
        return Conversion(as_given._replace(complex_name=name))
    as_work = as_given._replace(type=work)
    if work.is_integer and not types.holds(work, *as_given.type.range):
        # The library lacks 64-bit integers, or this is one of JAX's traced Python numbers.
        if isinstance(argument.value, np.ndarray):
            return Conversion(as_work, (partial(_to_integers, _integer_conversion(name, work), work),))
    elif origin and (holder := types.holder_of(argument.value, call_types.widest_integer)) != argument.type:
        return Conversion(as_given._replace(type=holder), (methodcaller("astype", holder),))
    return Conversion(as_given)


def _integer_conversion(name: str, type: DType) -> Step:
    low, high = type.range

    def convert(number: Any) -> int:
        value = int(number)
        if low <= value <= high:
            return value
        if (name == "min" and value < low) or (name == "max" and value > high):
            return min(max(value, low), high)  # a bound that cannot bind
        raise ValueError(f"{name} is {value}, which {type} cannot hold; widen the array or pass a float dtype")

    return convert


def _to_integers(convert: Step, type: DType, array: Any) -> Any:
    return np.array([*map(convert, array.flat)], type).reshape(array.shape)
