"""Record a call of a kernel. Its own checks and type rules give its formula, which becomes an op for each result."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple, cast

import numpy as np

from actkit.call.arguments import bind, first_argument
from actkit.call.kernel import Kernel
from actkit.call.options import options_in
from actkit.call.prepare import prepare
from actkit.fusion.lazy.deferred import concrete, pending
from actkit.fusion.lazy.metadata import Unfused, array_meta, dense_meta
from actkit.fusion.lazy.recording import assign, deferred, writable
from actkit.fusion.lazy.values import LazyOp, expanded
from actkit.fusion.numpy_ops import graphs
from actkit.fusion.numpy_ops.operands import is_array, is_constant, is_large, meta_of, shape_of, unmasked
from actkit.fusion.numpy_ops.templates import OpTemplate, key_of, or_refusal, shaped_op
from actkit.ir import types
from actkit.ir.node import Axes
from actkit.ir.program import Shape, laid_out, last_axes
from actkit.schedule import layout
from actkit.trace.captured import guards
from actkit.trace.captured.values import identity


class _KernelOps(NamedTuple):
    templates: list[OpTemplate]
    # For each, the shapes of the op's output and of the result. If they come from broadcasting, any lengths will do.
    shapes: list[tuple[Shape, Shape]] | None
    # For each input of their ops: a position among the call's values; that of a captured array among the guards'
    # values, with its axes, so that it is not kept alive; or an array of its own.
    sources: list[Any]
    out: int | None  # the position of the array that the call writes to
    is_tuple: bool
    guards: tuple[guards.Guard, ...] | None  # on what the kernel captures; None if it must be traced on every call
    fetched: dict[int, Any]  # by position, the `_stamp` of each captured input that `sources` depends on

    def fetch(self, values: list[Any]) -> list[Any] | None:
        """The call's values and those of the guards. None if these ops are stale."""
        known = None if self.guards is None else guards.fetch_all(self.guards, values)
        return known if known and all(_stamp(known[at]) == stamp for at, stamp in self.fetched.items()) else None


def _stamp(value: Any) -> Any:
    return float(value).hex() if isinstance(value, float | np.floating) else (identity(value), value.shape)


def _is_tiny(x: Any) -> bool:
    """The kernel's checks are given the data of a tiny array, so that data is part of the call's key."""
    return (meta := meta_of(x)).library is np and prod(shape_of(x)) * meta.dtype.itemsize <= 1 << 12


def _described(x: Any) -> Any:
    return (meta_of(x), _is_tiny(x) and (x.shape, x.tobytes())) if is_array(x) else key_of(x)


def call_kernel(kernel: Kernel[...], /, *args: Any, **keywords: Any) -> Any:
    pending.flush_writes()  # the checks read tiny arrays, and a formula that is traced now may read any
    given = [*args, *keywords.values()]
    values = [x if is_large(x) and not _is_tiny(x) else concrete(x) for x in map(unmasked, given)]
    cache, key = kernel._dispatcher.cache.fused, (tuple(keywords), *map(_described, values))
    found, known = cache.get(key) or cache.get((key, *map(shape_of, values))), cast(Any, ())
    if found is None or (isinstance(found, _KernelOps) and found.guards != () and not (known := found.fetch(values))):
        made, with_shapes = or_refusal(_ops_of, kernel, values, [*keywords]), (key, *map(shape_of, values))
        found, known = (made, ()) if isinstance(made, str) else made
        cache.pop(key, None)
        cache.add(with_shapes if isinstance(found, str) or found.shapes else key, found)
    if isinstance(found, str):  # the reason for not fusing
        raise Unfused(found)
    target = None if found.out is None else writable(values[found.out])
    operands = [values[x] if type(x) is int else _captured(known, *x) if type(x) is tuple else x for x in found.sources]
    recorded = [template.record(operands) for template in found.templates]
    for at, (own, shape) in enumerate(found.shapes or ()):
        recorded[at].shape = own
        recorded[at] = expanded(recorded[at], shape)
    if found.out is not None:
        if recorded[0].shape != shape_of(target):
            raise Unfused("the kernel refuses these arguments")
        assign(target, recorded[0])
        return given[found.out]
    results = [deferred(value, template.meta) for value, template in zip(recorded, found.templates)]
    if not found.is_tuple:
        return results[0]
    pending.materialize(results)  # a tuple holds only concrete arrays
    return tuple(each.array for each in results)


def _captured(known: Sequence[Any], at: int, axes: Axes) -> Any:
    return laid_out(np.asarray(known[at]) if type(known[at]) is np.memmap else known[at], axes)


def _ops_of(kernel: Kernel[...], values: list[Any], names: list[str]) -> tuple[_KernelOps, Sequence[Any]]:
    """The values are the call's positional arguments, and then those of the keywords with these names.

    It also gives the values of the guards.
    """
    definition, count, values = kernel._definition, len(values) - len(names), values.copy()
    metas = {at: meta_of(value) for at, value in enumerate(values) if is_array(value)}
    unread = {at for at in metas if not _is_tiny(values[at])}  # the checks get empty arrays in place of these
    for at, meta in metas.items():
        values[at] = meta.new_array(shape_of(values[at])) if at in unread else values[at].copy("K")
    keywords = dict(zip(names, values[count:]))
    try:
        options, arguments = options_in(keywords), bind(definition, tuple(values[:count]), keywords)
        if any(each.name in definition.requires and each.position in unread for each in arguments):
            raise Unfused("the kernel must check a large argument")
        prepared = prepare(definition, kernel._dispatcher.cache, arguments, options)
    except (TypeError, ValueError):
        raise Unfused("the kernel refuses these arguments") from None
    task, formula = prepared.task, prepared.task.formula
    if task.may_overflow:
        raise Unfused("the kernel must check its integer total")
    out = count + names.index("out") if options.out is not None else None
    out = first_argument(arguments).position if options.inplace else out
    shapes = formula.shapes([array.shape for array in task.arrays])
    if shapes.results != shapes.in_graph or not all(shapes.results) or (task.outs and out not in metas):
        raise Unfused("the kernel drops axes, or writes several results")

    sources: list[Any] = list(task.scalars)
    for (origin, axes), array in zip(prepared.traced.arrays, task.arrays):
        at = origin if isinstance(origin, int) else -1
        position = arguments[at].position if at >= 0 else None
        if at >= 0 and position is None and not is_constant(arguments[at].given):
            raise Unfused("the kernel has an array as a default")
        if position in unread and (array is not arguments[at].given or axes != last_axes(len(axes))):
            raise Unfused("the kernel converts or reshapes a large argument")
        is_fetched = isinstance(origin, guards.Fetched)
        sources.append((origin.position, axes) if is_fetched else position if position in unread else array)
    operands = *task.scalars, *task.arrays
    inputs = graphs.inputs_of([types.of(each.dtype) for each in operands])
    library = next(meta.library for meta in metas.values() if task.library.name == meta.library.__name__)
    templates, own_shapes, of_operands = [], [], [*map(array_meta, operands)]
    takes_any_lengths = formula.is_elementwise and not formula.shapes_may_differ
    for at, (type, shape) in enumerate(zip(task.dtypes, task.shapes)):
        output = graphs.output_of(formula, inputs, at)
        op = shaped_op(output, inputs, of_operands) if takes_any_lengths else LazyOp(output)
        result = dense_meta(library, types.numpy_dtype(type), shape, layout.axis_order(shape, task.order, task.arrays))
        templates.append(OpTemplate(op, of_operands, result))
        own_shapes.append((op.program.shapes([each.shape for each in operands])[op.program.outputs[0]], shape))
    checks, fetched = prepared.variant.guards, {}
    if checks:
        checks = guards.moved(checks, [each.position for each in arguments], [each.given for each in arguments])
        origins = [*prepared.variant.numbers, *(origin for origin, _ in prepared.traced.arrays)]
        fetched = {x.position: _stamp(prepared.known[x.position]) for x in origins if isinstance(x, guards.Fetched)}
    fixed_shapes = None if takes_any_lengths else own_shapes
    return _KernelOps(templates, fixed_shapes, sources, out, formula.is_tuple, checks, fetched), prepared.known
