"""From a call's arguments to a checked task for a backend."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from actkit.backends.float_mode import default_float_mode
from actkit.backends.task import Task
from actkit.call import outputs
from actkit.call.arguments import Argument, Definition, classify, common_library, invoke
from actkit.call.cache import Cache, Variant
from actkit.call.conversion import Conversion, conversions_for, converted, fitted_to
from actkit.call.options import Options
from actkit.call.promotion import promote
from actkit.call.variants import OpenTraces, variant_for
from actkit.ir import types
from actkit.ir.formula import EmptyReduction
from actkit.ir.node import Axes
from actkit.ir.program import laid_out
from actkit.support.dynamo import opaque
from actkit.support.libraries import NUMPY, library_of
from actkit.trace.captured.guards import Fetched
from actkit.trace.captured.values import Captured
from actkit.trace.context import CallTypes, current
from actkit.trace.errors import TraceError, broadcast_remedy
from actkit.trace.trace import Trace, trace


class Prepared(NamedTuple):
    task: Task
    arguments: list[Argument]
    variant: Variant
    known: Sequence[Any]  # what the positions in its guards index
    call_types: CallTypes
    conversions: list[Conversion]  # one for each argument
    to_scalars: Callable[[Any], Any] | None  # puts NumPy scalars in place of 0-d results, if the call has such

    @property
    def traced(self) -> Trace:
        return self.variant.traced

    def with_scalars(self, result: Any) -> Any:
        return self.to_scalars(result) if self.to_scalars else result

    def positions(self) -> list[tuple[int, Axes]]:
        """For each of the task's arrays, its position among the arguments (-1 if captured), and where its axes lie."""
        return [(source if isinstance(source, int) else -1, axes) for source, axes in self.traced.arrays]

    def number_positions(self) -> list[int]:
        """For each of the task's numbers, its position among the arguments (-1 if captured)."""
        given = [at for at, conversion in enumerate(self.conversions) if conversion.slot.kind == "number"]
        return given + [-1] * len(self.variant.numbers)

    def arrays_with(self, others: dict[int, Any]) -> list[Any]:
        """The task's arrays, with `others` in place of the arguments at those positions."""
        inputs = zip(self.positions(), self.traced.parts, self.task.arrays)
        return [laid_out(part_of(others[at], part), axes) if at in others else x for (at, axes), part, x in inputs]


def part_of(array: Any, part: str) -> Any:
    """A view of the "real" or "imag" part of any library's array. With no part, it is the array itself."""
    return getattr(library.xp, part)(array) if part and (library := library_of(array)) else array


@contextmanager
def errors_naming(name: str) -> Iterator[None]:
    """Open the message of each of the checks' errors with the kernel's name."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if (type(error) in (TypeError, ValueError) or isinstance(error, TraceError)) and len(error.args) == 1:
            error.args = (f"{name}: {error.args[0]}",)
        raise


def prepare(
    definition: Definition, cache: Cache, arguments: list[Argument], options: Options, traces: OpenTraces | None = None
) -> Prepared:
    for argument in arguments:
        classify(definition, argument)
    library = common_library(arguments)
    outs = outputs.writable_outs(arguments, library, options)
    call_types = promote(definition, arguments, library, options, tuple(types.of(out.dtype) for out in outs))
    conversions = conversions_for(arguments, call_types)
    given, slots = [argument.value for argument in arguments], [each.slot for each in conversions]

    def run_formula(captured: Captured) -> Trace:
        def formula(tracers: list[Any]) -> Any:
            current().captured = captured
            return invoke(definition, arguments, tracers)

        captured.outermost = sys._getframe().f_code
        with default_float_mode():
            return trace(formula, slots, given, call_types)

    variant, known = variant_for(definition, cache, arguments, slots, call_types, run_formula, traces)
    traced = variant.traced
    conversions = fitted_to(traced, conversions, given, call_types)
    values = [converted(value, each.steps) for value, each in zip(given, conversions)]

    arrays, names = [], []
    for (source, axes), part in zip(traced.arrays, traced.parts):
        array = values[source] if isinstance(source, int) else source
        array = known[source.position] if isinstance(source, Fetched) else array
        array = np.asarray(array) if type(array) is np.memmap else array
        if not isinstance(source, int) and library_of(array) not in (NUMPY, library):
            raise TypeError(f"the formula captured an array that is not of {library.name}; capture a NumPy array")
        arrays.append(laid_out(part_of(array, part), axes))
        names.append(arguments[source].name if isinstance(source, int) else "a captured array")
    numbers = [value for value, each in zip(values, conversions) if each.slot.kind == "number"]
    numbers += [float(known[each.position]) if isinstance(each, Fetched) else each for each in variant.numbers]
    try:
        task = Task(definition.name, traced.formula, numbers, arrays, library, outs, options.order, traced.may_overflow)
    except EmptyReduction as error:
        raise ValueError(*error.args) from None
    except ValueError:
        shapes = ", ".join(f"{name} {tuple(array.shape)}" for name, array in zip(names, arrays))
        takes_axis = definition.built_in and "axis" in definition.static and traced.formula.is_elementwise
        remedy = broadcast_remedy([getattr(value, "shape", ()) for value in values], takes_axis)
        raise ValueError(f"these shapes do not broadcast: {shapes}; {remedy}") from None
    outputs.check_results(traced, task.shapes, outs, options)
    outputs.check_small_types(library, [*task.dtypes, *(x.type for x in arguments if x.type and x.library is library)])
    outputs.check_devices(library, [*arrays, *outs])
    only_numbers, is_new = not any(argument.kind == "array" for argument in arguments), library is NUMPY and not outs
    scalars = tuple(is_new and not axes and (only_numbers or is_reduced) for axes, is_reduced in traced.formula.results)
    return Prepared(task, arguments, variant, known, call_types, conversions, _to_scalars(scalars, task))


def _to_scalars(scalars: tuple[bool, ...], task: Task) -> Callable[[Any], Any] | None:
    if not any(scalars):
        return None
    if not task.formula.is_tuple:
        return itemgetter(())
    return opaque(lambda results: tuple(each[()] if is_scalar else each for each, is_scalar in zip(results, scalars)))
