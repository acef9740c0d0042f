"""Record a call of a kernel. Its own checks and type rules give its formula, which becomes a step for each result."""

from typing import Any, NamedTuple

import numpy as np

from actkit.call.arguments import bind, first_argument
from actkit.call.kernel import Kernel
from actkit.call.options import options_in
from actkit.call.prepare import prepare
from actkit.fusion.lazy.deferred import Deferred, pending, real
from actkit.fusion.lazy.metadata import LIBRARIES, Form, Unfused, dense_form
from actkit.fusion.lazy.recording import (
    Recipe,
    assign,
    check_ready,
    deferred,
    following,
    form_of,
    is_large,
    remembered,
    values_of,
    whole,
    writable,
)
from actkit.fusion.lazy.values import Step
from actkit.fusion.numpy_ops import graphs
from actkit.fusion.numpy_ops.operands import is_constant
from actkit.ir import types
from actkit.ir.program import Program, last_axes
from actkit.schedule import layout
from actkit.trace.captured import guards
from actkit.trace.captured.values import identity

_MOST_BYTES_IN_A_KEY = 1 << 12


class _Call:
    """As a key, it has the form of each array, and the data too of a small one, which the checks may read."""

    def __init__(self, args: list[Any], keywords: dict[str, Any]) -> None:
        self.count, self.names, self.values = len(args), tuple(keywords), [*args, *keywords.values()]
        self._key = self.names, *map(_described, self.values)
        self.is_new = False  # its steps have just been made

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Call) and self._key == other._key


def _is_read(value: Any) -> bool:
    """Whether it is so small that the kernel's checks are given its data."""
    if type(value) is Deferred:
        return value.form.library is np and value.form.size * value.form.dtype.itemsize <= _MOST_BYTES_IN_A_KEY
    return type(value) is np.ndarray and value.nbytes <= _MOST_BYTES_IN_A_KEY


def _placeholder(form: Form) -> Any:
    """An array of this type, shape and order, which nothing will read or write."""
    return dense_form(form.library, form.dtype, form.shape, form.axes).new_array()


def _described(value: Any) -> Any:
    if type(value) is Deferred or type(value) in LIBRARIES:
        return form_of(value), value.tobytes() if _is_read(value) else None
    if not is_constant(value):
        raise Unfused(f"an argument is a {type(value).__name__}")
    return repr(value)


class _KernelSteps(NamedTuple):
    recipes: list[Recipe]
    sources: list[Any]  # for each input of their steps, a position among the call's values, or an array of its own
    out: int | None  # the position of the array that it writes to
    is_tuple: bool
    guards: tuple[guards.Guard, ...] | None  # on what the kernel captures; None if it must be traced on every call
    fetched: dict[int, Any]  # by position, the `_stamp` of each captured input that `sources` depends on

    def is_current(self, values: list[Any]) -> bool:
        known = None if self.guards is None else guards.fetch_all(self.guards, values)
        return known is not None and all(_stamp(known[at]) == stamp for at, stamp in self.fetched.items())


def _stamp(value: Any) -> Any:
    return float(value).hex() if isinstance(value, float | np.floating) else (identity(value), value.shape)


def _kept_steps(kernel: Kernel[...], call: _Call) -> list[_KernelSteps]:
    """A list, so that its item can be replaced when the captured state has changed."""
    call.is_new = True
    return [_steps_of(kernel, call)]


def call_kernel(kernel: Kernel[...], /, *args: Any, **keywords: Any) -> Any:
    pending.settle()  # the checks read small arrays, and a formula that is traced now may read any
    given = [*args, *keywords.values()]
    values = [value if is_large(value) and not _is_read(value) else real(value) for value in map(whole, given)]
    call = _Call(values[: len(args)], dict(zip(keywords, values[len(args) :])))
    try:
        kept = remembered(_kept_steps, kernel, call)
        steps = kept[0]
        if steps.guards != () and not call.is_new and not steps.is_current(call.values):
            steps = kept[0] = _steps_of(kernel, call)
    finally:
        call.values = []  # the key must not keep the arrays alive
    check_ready(steps.recipes[0].form.library)
    target = None if steps.out is None else writable(values[steps.out])
    operands = [values[source] if type(source) is int else source for source in steps.sources]
    inputs = values_of(operands, [None] * len(operands))
    if target is not None:
        assign(target, following(steps.recipes[0], inputs))
        return given[steps.out]
    results = [deferred(following(each, inputs), each.form) for each in steps.recipes]
    if not steps.is_tuple:
        return results[0]
    pending.compute_all(results)  # a tuple holds only real arrays
    return tuple(each.array for each in results)


def _steps_of(kernel: Kernel[...], call: _Call) -> _KernelSteps:
    definition, forms = kernel._definition, {}
    values = list(call.values)
    for at, value in enumerate(values):
        if type(value) is Deferred or type(value) in LIBRARIES:
            forms[at] = form_of(value)
            values[at] = value.copy("K") if _is_read(value) else _placeholder(forms[at])
    keywords = dict(zip(call.names, values[call.count :]))
    try:
        options, arguments = options_in(keywords), bind(definition, tuple(values[: call.count]), keywords)
        if any(
            each.name in definition.requires and each.position in forms
            for each in arguments
            if not _is_read(each.given)
        ):
            raise Unfused("the kernel must check a large argument")
        prepared = prepare(definition, kernel._dispatcher.cache, arguments, options)
    except (TypeError, ValueError):
        raise Unfused("the kernel refuses these arguments") from None
    task, formula = prepared.task, prepared.task.formula
    if task.may_overflow:
        raise Unfused("the kernel must check its integer total")
    out = call.count + call.names.index("out") if options.out is not None else None
    out = first_argument(arguments).position if options.inplace else out
    shapes = formula.shapes([array.shape for array in task.arrays])
    if shapes.results != shapes.in_graph or not all(shapes.results) or (task.outs and out not in forms):
        raise Unfused("the kernel drops axes, or writes several results")

    sources: list[Any] = list(task.scalars)
    layouts = []
    for (at, axes), array in zip(prepared.positions(), task.arrays):
        position = arguments[at].position if at >= 0 else None
        if at >= 0 and position is None and not is_constant(arguments[at].given):
            raise Unfused("the kernel has an array as a default")
        is_deferrable = position in forms and not _is_read(arguments[at].given)
        if is_deferrable and (array is not arguments[at].given or axes != last_axes(len(axes))):
            raise Unfused("the kernel converts or reshapes a large argument")
        sources.append(position if is_deferrable else array)
        layouts.append(forms[position] if position in forms and array is arguments[at].given else array)
    inputs = graphs.inputs_of([types.of(each.dtype) for each in (*task.scalars, *task.arrays)])
    if any(node.type == types.bfloat16 for node in inputs):
        raise Unfused("its data is bfloat16")
    library = next(form.library for form in forms.values() if task.library.name == form.library.__name__)
    recipes = []
    for at, (type_name, shape) in enumerate(zip(task.dtypes, task.shapes)):
        output = graphs.output_of(formula, inputs[: len(task.scalars)], inputs[len(task.scalars) :], at)
        program, dtype = Program.of([output]), types.numpy_dtype(type_name)
        form: Form = dense_form(library, dtype, shape, layout.axis_order(shape, task.order, layouts))
        own = program.shapes([each.shape for each in (*task.scalars, *task.arrays)])[output]
        recipes.append(Recipe(Step(program), form, (), own != shape))
    checks, fetched = prepared.variant.guards, {}
    if checks:
        checks = guards.moved(checks, [each.position for each in arguments], [each.given for each in arguments])
        origins = [*prepared.variant.numbers, *(origin for origin, _ in prepared.traced.arrays)]
        fetched = {x.position: _stamp(prepared.known[x.position]) for x in origins if isinstance(x, guards.Fetched)}
    return _KernelSteps(recipes, sources, out, formula.is_tuple, checks, fetched)
