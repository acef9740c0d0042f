"""How numbers, lists and NumPy parameters are brought to the types that a call computes in.

Each conversion is a function, so that the first call and all later ones apply the very same.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from actkit.backends.quiet import quietly
from actkit.call.arguments import Argument
from actkit.graph import types
from actkit.graph.trace import CallTypes, Slot

Convert = Callable[[Any], Any]


class Conversion(NamedTuple):
    slot: Slot  # what the formula is then given
    convert: Convert | None = None


def conversions_for(arguments: list[Argument], call_types: CallTypes) -> list[Conversion]:
    found = [_conversion(argument, call_types) for argument in arguments]
    operands = [at for at, argument in enumerate(arguments) if argument.operand and argument.kind != "static"]
    if operands and not any(arguments[at].kind == "array" for at in operands):  # the first stands in for the array
        slot, convert = found[operands[0]]
        found[operands[0]] = Conversion(slot._replace(kind="array"), then(convert, partial(np.array, dtype=slot.type)))
    return found


def then(first: Convert | None, second: Convert | None) -> Convert | None:
    if first is None or second is None:
        return first or second
    return lambda value: second(first(value))


def _conversion(argument: Argument, call_types: CallTypes) -> Conversion:
    work, name, operand = call_types.work, argument.name, argument.operand
    if argument.kind == "static":
        return Conversion(Slot("static", operand))
    if argument.kind == "number" and work in types.INTEGERS:
        return Conversion(Slot("number", operand, work), _integer_conversion(name, work))
    if argument.kind == "number":
        convert = None if type(argument.value) is float else partial(_to_float, name)
        return Conversion(Slot("number", operand, "float64"), convert)

    as_given, as_work = (Slot("array", operand, type, argument.value.ndim) for type in (argument.type, work))
    if work in types.INTEGERS and not types.holds(work, argument.type):
        # The library lacks 64-bit integers, or this is one of JAX's traced Python numbers.
        if isinstance(argument.value, np.ndarray):
            return Conversion(as_work, partial(_to_integers, _integer_conversion(name, work), work))
    elif not argument.library and argument.type not in ("bool", work) and not call_types.precision:  # a list
        return Conversion(as_work, lambda array: quietly(array.astype, work))
    return Conversion(as_given)


def _to_float(name: str, number: Any) -> float:
    try:
        return float(number)
    except OverflowError:
        raise ValueError(f"{name} is too large for a float; pass a smaller number") from None


def _integer_conversion(name: str, type: str) -> Convert:
    low, high = types.integer_range(type)

    def convert(number: Any) -> int:
        value = int(number)
        if low <= value <= high:
            return value
        if (name == "min" and value < low) or (name == "max" and value > high):
            return min(max(value, low), high)  # a bound that cannot bind
        raise ValueError(f"{name} is {value}, which {type} cannot hold; widen the array or pass a float dtype")

    return convert


def _to_integers(convert: Convert, type: str, array: Any) -> Any:
    return np.array([*map(convert, array.flat)], type).reshape(array.shape)
