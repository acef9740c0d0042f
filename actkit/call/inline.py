"""A kernel that is called from another's formula becomes a part of it."""

from typing import Any

from actkit.call.arguments import Argument, Definition, classify, first_argument, invoke
from actkit.call.options import Options
from actkit.call.outputs import check_count
from actkit.ir import types
from actkit.lower.relax import with_fast_functions
from actkit.trace.array_classes import of_result
from actkit.trace.context import current
from actkit.trace.errors import misuse, untraceable
from actkit.trace.promotion import convert, with_precision
from actkit.trace.reductions import static_axis
from actkit.trace.tracer import Tracer, lift


def inline(definition: Definition, arguments: list[Argument], options: Options) -> Any:
    values = []
    for argument in arguments:
        if argument.name == "axis" and argument.name in definition.static:
            argument.given = static_axis(argument.given)
        value = argument.given
        if not isinstance(value, Tracer):
            classify(definition, argument)
            value = argument.value if argument.kind == "static" else lift(argument.value)
            if isinstance(value, Tracer) and not definition.built_in and type(argument.given) not in (int, float):
                value = value.but(array_class=type(argument.given))  # which its type tests and methods go by
        elif argument.name in definition.static:
            raise misuse(f"{argument.name} is static, but was given a traced value", "make it static here too")
        else:
            value = value.copy()  # a formula's in-place operators never reach its caller's array
        if argument.operand and isinstance(value, Tracer):
            value = with_precision(value, options.rounds_to)
            if options.dtype == types.float64 and value.is_surely_float:
                value = convert(value, types.float64).but(typed=False)
        values.append(value)
    active, given = current(), [value.real.node for value in values if isinstance(value, Tracer)]
    outer = active.stored, active.requested
    active.stored = (*active.stored, options.dtype, options.rounds_to)
    active.requested = options.dtype or (types.of(options.out.dtype) if isinstance(options.out, Tracer) else None)
    returned = invoke(definition, arguments, values)
    active.stored, active.requested = outer
    results = [lift(result) for result in (returned if isinstance(returned, tuple) else [returned])]
    # As from a call of its own, the results have the class of the operands, even if the formula converts them.
    operands = [value for value, each in zip(values, arguments) if each.operand and isinstance(value, Tracer)]
    results = [with_precision(result, options.rounds_to).but(array_class=of_result(operands)) for result in results]
    if definition.is_fast or options.precision == "fast":  # the caller's own operations keep their precision
        marked = with_fast_functions([result.node for result in results], given)
        results = [result.but(node=node) for result, node in zip(results, marked)]
    if options.dtype:
        results = [convert(result, options.dtype, rounds=True) for result in results]
    if (out := first_argument(arguments).given if options.inplace else options.out) is not None:
        outs = out if isinstance(out, tuple) else (out,)
        if not all(isinstance(out, Tracer) for out in outs):
            raise untraceable("a formula cannot write to an array outside it", "return the value and call with out=")
        check_count(outs, results)
        results = [out.become(result) for out, result in zip(outs, results)]
    return tuple(results) if isinstance(returned, tuple) else results[0]
