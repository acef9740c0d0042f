"""Make the binding of a call that has passed its checks, and run later calls by it."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from actkit.call.arguments import Argument, Definition, Requirement
from actkit.call.cache import Binding, Source
from actkit.call.conversion import Convert, then
from actkit.call.keys import Description, describe, describe_list
from actkit.call.prepare import Prepared
from actkit.ir.node import Axes
from actkit.ir.program import layout_index
from actkit.support.dynamo import opaque
from actkit.support.libraries import NUMPY
from actkit.trace.captured.guards import Fetched, fetch_all
from actkit.trace.context import Question, unit_axes


def run_binding(binding: Binding, values: Sequence[Any]) -> Any:
    """The result, or NotImplemented for a call that must be checked in full. native.py has the same, compiled."""
    known, operands = fetch_all(binding.guards, values) if binding.guards else values, []
    if known is None:
        return NotImplemented
    for position, constant, convert in binding.sources:
        value = constant if position is None else known[position]
        try:
            operands.append(value if convert is None else convert(value))
        except Exception:  # the checks will raise it again, with the kernel's name
            return NotImplemented
    for launch in binding.launches:
        if (result := launch(*operands)) is not NotImplemented:
            return result if binding.finish is None else binding.finish(result)
    return NotImplemented


def input_sources(definition: Definition, arguments: list[Argument], prepared: Prepared) -> list[Source]:
    """Those of the task's numbers and arrays."""
    task = prepared.task

    def source(origin: Any, operand: Any, axes: Axes = ()) -> Source:
        laying_out = itemgetter(index) if (index := layout_index(axes)) else None
        if isinstance(origin, Fetched):
            is_numpy_scalar = type(operand) is float and type(prepared.known[origin.position]) is not float
            return Source(origin.position, None, float if is_numpy_scalar else laying_out)
        if not isinstance(at := origin, int) or _is_constant(argument := arguments[at]):
            return Source(None, operand, None)
        convert = then(prepared.conversions[at].convert, laying_out)
        if argument.name in definition.requires and argument.library in (None, NUMPY):
            convert = then(_checking(definition.requires[argument.name], argument, task.library is NUMPY), convert)
        if units := prepared.traced.answers.get(Question(at, "unit axes")):
            convert = then(_with_unit_axes(units), convert)
        if argument.position is None:
            convert = then(_rereading(argument), convert)
        return Source(
            argument.position, argument.given if argument.position is None else None, convert and opaque(convert)
        )

    numbers = [at for at in prepared.number_positions() if at >= 0]
    captured = [each if isinstance(each, Fetched) else None for each in prepared.variant.numbers]
    return [
        *(source(origin, number) for origin, number in zip([*numbers, *captured], task.numbers)),
        *(source(origin, array, axes) for (origin, axes), array in zip(prepared.traced.arrays, task.arrays)),
    ]


def output_sources(position: int, out: Any) -> list[Source]:
    """Those of the outs, from the call's value at this position."""
    if isinstance(out, tuple):
        return [Source(position, None, itemgetter(at)) for at in range(len(out))]
    return [Source(position, None, None)]


def description_of(argument: Argument) -> Description | None:
    """That of a list or an array as the checks saw it, whatever has become of it since."""
    return describe_list(argument.value) if is_list(argument) else describe(argument.given, None)


def is_list(argument: Argument) -> bool:
    return argument.kind == "array" and type(argument.given) in (list, tuple, range)


def finish_of(prepared: Prepared) -> Callable[[Any], Any] | None:
    """What puts NumPy scalars in place of a call's 0-d results, if it has such."""
    scalars = prepared.scalars
    if not any(scalars):
        return None
    if not prepared.task.formula.is_tuple:
        return itemgetter(())
    return opaque(lambda results: tuple(each[()] if is_scalar else each for each, is_scalar in zip(results, scalars)))


def _is_constant(argument: Argument) -> bool:
    """Whether it is a default that cannot change, or a bool, whose value is in the signature."""
    given = argument.given
    if argument.position is not None:
        return isinstance(given, bool | np.bool_)
    return argument.kind == "number" or (type(given) is tuple and all(isinstance(x, int | float) for x in given))


def _rereading(default: Argument) -> Convert:
    """A default that is a list or an array may have changed, and is no part of the signature."""
    traced_for = (description_of(default) or (None,))[:2]

    def reread(value: Any) -> Any:
        if (found := describe(value, None)) is None or found[:2] != traced_for:
            raise TypeError("the default has another type or rank now")
        return found[2]

    return reread


def _with_unit_axes(units: tuple[bool, ...]) -> Convert:
    has_any = any(units)

    def check(array: Any) -> Any:
        if unit_axes(array) != units if has_any else 1 in array.shape:
            raise ValueError("the trace is for arrays that broadcast along other axes")
        return array

    return check


def _checking(requirement: Requirement, argument: Argument, on_cpu: bool) -> Convert:
    holds, remedy, kernel = requirement

    def check_number(number: Any) -> Any:
        if not holds(number):
            raise ValueError(remedy)
        return number

    def check_array(array: Any) -> Any:
        if b"\0" in (kernel if kernel and on_cpu else holds)(array).tobytes():  # far quicker than np.all
            raise ValueError(remedy)
        return array

    return check_number if argument.kind == "number" else check_array
