"""From a call's arguments to a checked task for a backend."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from actkit.backends.libraries import NUMPY, library_of
from actkit.backends.protocol import Task
from actkit.call import outputs
from actkit.call.arguments import Argument, Definition, classify, common_library, invoke
from actkit.call.options import Options
from actkit.call.promotion import number_for, settle_types
from actkit.graph import types
from actkit.graph.errors import TraceError, untraceable
from actkit.graph.lock import LOCK
from actkit.graph.trace import Slot, Trace, Types, converted, trace, with_precision
from actkit.graph.tracer import Tracer, current, lift

_MAX_VARIANTS = 256


class Prepared(NamedTuple):
    task: Task
    traced: Trace
    kinds: Types
    all_scalars: bool

    def positions(self) -> list[tuple[int, int]]:
        """For each of the task's arrays, its position among the arguments (-1 if captured), and its new axes."""
        return [(source if isinstance(source, int) else -1, new_axes) for source, new_axes in self.traced.arrays]

    def arrays_with(self, others: dict[int, Any]) -> list[Any]:
        """The task's arrays, with `others` in place of the arguments at those positions."""
        pairs = zip(self.positions(), self.task.arrays)
        return [with_new_axes(others[at], new_axes) if at in others else array for (at, new_axes), array in pairs]


@contextmanager
def errors_naming(name: str) -> Iterator[None]:
    """Open the message of each of the checks' errors with the kernel's name."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if (type(error) in (TypeError, ValueError) or isinstance(error, TraceError)) and len(error.args) == 1:
            error.args = (f"{name}: {error.args[0]}",)
        raise


def prepare(definition: Definition, traces: dict[Any, Trace], arguments: list[Argument], options: Options) -> Prepared:
    for argument in arguments:
        classify(definition, argument)
    library = common_library(arguments)
    outs = outputs.writable_outs(arguments, library, options)
    kinds = settle_types(definition, arguments, library, options, tuple(types.name_of(out.dtype) for out in outs))
    all_scalars = not any(argument.kind == "array" for argument in arguments)
    _convert_host_values(arguments, kinds)

    traced = _traced(definition, traces, arguments, kinds)
    arrays, names = [], []
    for source, new_axes in traced.arrays:
        array = arguments[source].value if isinstance(source, int) else source
        if not isinstance(source, int) and library_of(array) not in (NUMPY, library):
            raise TypeError(f"the formula captured an array that is not of {library.name}; capture a NumPy array")
        arrays.append(with_new_axes(array, new_axes))
        names.append(arguments[source].name if isinstance(source, int) else "a captured array")
    try:
        shape = traced.formula.shape([tuple(array.shape) for array in arrays])
    except ValueError:
        shapes = ", ".join(f"{name} {tuple(array.shape)}" for name, array in zip(names, arrays))
        raise ValueError(f"these shapes do not broadcast: {shapes}; reshape so that the last axes agree") from None
    outputs.check_results(traced, shape, outs, options)
    outputs.check_devices(library, [*arrays, *outs])
    numbers = [argument.value for argument in arguments if argument.kind == "number"]
    task = Task(definition.name, traced.formula, numbers, arrays, library, shape, outs, options.order)
    return Prepared(task, traced, kinds, all_scalars and not outs)


def with_new_axes(array: Any, count: int) -> Any:
    return array[(..., *[None] * count)] if count else array


def _convert_host_values(arguments: list[Argument], kinds: Types) -> None:
    no_array_operand = not any(argument.operand and argument.kind == "array" for argument in arguments)
    for argument in arguments:
        if argument.kind == "number":
            argument.value = number_for(argument, kinds.work)
            argument.type = kinds.work if kinds.work in types.INTEGERS else "float64"
            if argument.operand and no_array_operand:  # the first such stands in for the array
                argument.kind, argument.value = "array", np.array(argument.value, argument.type)
                no_array_operand = False
        elif argument.kind == "array" and kinds.work in types.INTEGERS and not types.holds(kinds.work, argument.type):
            # The library lacks 64-bit integers, or this is one of JAX's traced Python numbers.
            if isinstance(argument.value, np.ndarray):
                fitted = [number_for(replace(argument, value=value), kinds.work) for value in argument.value.flat]
                argument.value, argument.type = np.array(fitted, kinds.work).reshape(argument.value.shape), kinds.work
        elif argument.kind == "array" and not argument.library and argument.type != "bool" and not kinds.precision:
            with np.errstate(all="ignore"):
                argument.value, argument.type = argument.value.astype(kinds.work), kinds.work


def _traced(definition: Definition, traces: dict[Any, Trace], arguments: list[Argument], kinds: Types) -> Trace:
    slots = [Slot(a.kind, a.operand, a.type, a.value.ndim if a.kind == "array" else 0) for a in arguments]
    # repr tells 1 from 1.0 and True, and 0.0 from -0.0.
    statics = [(a.value, repr(a.value)) for a in arguments if a.kind == "static"]
    key = (kinds, *slots, *statics, *(argument.name for argument in arguments))
    if (traced := traces.get(key)) is None:
        values = [argument.value for argument in arguments]
        traced = trace(lambda tracers: invoke(definition, arguments, tracers), slots, values, kinds)
        with LOCK:
            if len(traces) >= _MAX_VARIANTS:
                del traces[next(iter(traces))]
            traced = traces.setdefault(key, traced)
    return traced


def inline(definition: Definition, arguments: list[Argument], options: Options) -> Any:
    """A kernel called from another's formula becomes a part of it."""
    values = []
    for argument in arguments:
        value = argument.given
        if not isinstance(value, Tracer):
            classify(definition, argument)
            value = argument.value if argument.kind == "static" else lift(argument.value)
        elif argument.name in definition.static:
            raise untraceable(f"{argument.name} is static, but was given a traced value", "make it static here too")
        else:
            value = value.copy()  # a formula's in-place operators never reach its caller's array
        values.append(
            with_precision(value, options.precision) if argument.operand and isinstance(value, Tracer) else value
        )
    active = current()
    outer, active.stored = active.stored, (*active.stored, options.dtype, options.precision)
    returned = invoke(definition, arguments, values)
    active.stored = outer
    results = [lift(result) for result in (returned if isinstance(returned, tuple) else [returned])]
    results = [with_precision(result, options.precision) for result in results]
    if options.dtype:
        nodes = [result.node if result.node.type == "bool" else result.as_number() for result in results]
        results = [result.like(converted(node, options.dtype), typed=True) for result, node in zip(results, nodes)]
    if (out := arguments[0].given if options.inplace else options.out) is not None:
        outs = out if isinstance(out, tuple) else (out,)
        if not all(isinstance(out, Tracer) for out in outs):
            raise untraceable("a formula cannot write to an array outside it", "return the value and call with out=")
        results = [out.become(result) for out, result in zip(outs, results, strict=True)]
    return tuple(results) if isinstance(returned, tuple) else results[0]
