"""Record a call of a kernel. Its own checks and type rules give its formula, which becomes an op for each result."""

from typing import Any, NamedTuple

import numpy as np

from actkit.call.arguments import bind, first_argument
from actkit.call.kernel import Kernel
from actkit.call.options import options_in
from actkit.call.prepare import prepare
from actkit.fusion.lazy.deferred import concrete, pending
from actkit.fusion.lazy.metadata import CACHE_SIZE, ArrayMeta, Unfused, dense_meta
from actkit.fusion.lazy.recording import assign, check_ready, deferred, values_of, writable
from actkit.fusion.numpy_ops import graphs
from actkit.fusion.numpy_ops.operands import is_array, is_constant, is_large, meta_of, unmasked
from actkit.fusion.numpy_ops.templates import OpTemplate, key_of, or_refusal
from actkit.ir import types
from actkit.ir.program import Program, last_axes
from actkit.schedule import layout
from actkit.support.caches import BoundedDict
from actkit.trace.captured import guards
from actkit.trace.captured.values import identity


class _KernelOps(NamedTuple):
    templates: list[OpTemplate]
    sources: list[Any]  # for each input of their ops, a position among the call's values, or an array of its own
    out: int | None  # the position of the array that the call writes to
    is_tuple: bool
    guards: tuple[guards.Guard, ...] | None  # on what the kernel captures; None if it must be traced on every call
    fetched: dict[int, Any]  # by position, the `_stamp` of each captured input that `sources` depends on

    def is_current(self, values: list[Any]) -> bool:
        known = None if self.guards is None else guards.fetch_all(self.guards, values)
        return known is not None and all(_stamp(known[at]) == stamp for at, stamp in self.fetched.items())


_known = BoundedDict[tuple[Any, ...], _KernelOps | str](CACHE_SIZE)  # a string is the reason for not fusing


def _stamp(value: Any) -> Any:
    return float(value).hex() if isinstance(value, float | np.floating) else (identity(value), value.shape)


def _is_tiny(meta: ArrayMeta) -> bool:
    """The kernel's checks are given the data of a tiny array, so that data is part of the call's key."""
    return meta.library is np and meta.size * meta.dtype.itemsize <= 1 << 12


def _described(value: Any) -> Any:
    return (meta := meta_of(value), _is_tiny(meta) and value.tobytes()) if is_array(value) else key_of(value)


def call_kernel(kernel: Kernel[...], /, *args: Any, **keywords: Any) -> Any:
    pending.flush_writes()  # the checks read tiny arrays, and a formula that is traced now may read any
    given = [*args, *keywords.values()]
    values = [x if is_large(x) and not _is_tiny(meta_of(x)) else concrete(x) for x in map(unmasked, given)]
    found = _known.get(key := (kernel, tuple(keywords), *map(_described, values)))
    if found is None or (isinstance(found, _KernelOps) and found.guards != () and not found.is_current(values)):
        found = _known.add(key, or_refusal(_ops_of, kernel, values, [*keywords]))
    if isinstance(found, str):
        raise Unfused(found)
    check_ready(found.templates[0].meta.library)
    target = None if found.out is None else writable(values[found.out])
    inputs = values_of([values[source] if type(source) is int else source for source in found.sources])
    if found.out is not None:
        assign(target, found.templates[0].apply(inputs))
        return given[found.out]
    results = [deferred(template.apply(inputs), template.meta) for template in found.templates]
    if not found.is_tuple:
        return results[0]
    pending.materialize(results)  # a tuple holds only concrete arrays
    return tuple(each.array for each in results)


def _ops_of(kernel: Kernel[...], values: list[Any], names: list[str]) -> _KernelOps:
    """The values are the call's positional arguments, and then those of the keywords with these names."""
    definition, count, values = kernel._definition, len(values) - len(names), values.copy()
    metas = {at: meta_of(value) for at, value in enumerate(values) if is_array(value)}
    unread = {at for at, meta in metas.items() if not _is_tiny(meta)}  # the checks get empty arrays in place of these
    for at, meta in metas.items():
        values[at] = meta.new_array() if at in unread else values[at].copy("K")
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
    layouts = []
    for (at, axes), array in zip(prepared.positions(), task.arrays):
        position = arguments[at].position if at >= 0 else None
        if at >= 0 and position is None and not is_constant(arguments[at].given):
            raise Unfused("the kernel has an array as a default")
        if position in unread and (array is not arguments[at].given or axes != last_axes(len(axes))):
            raise Unfused("the kernel converts or reshapes a large argument")
        sources.append(position if position in unread else array)
        layouts.append(metas[position] if position in metas and array is arguments[at].given else array)
    operands = *task.scalars, *task.arrays
    inputs = graphs.inputs_of([types.of(each.dtype) for each in operands])
    if any(node.type == types.bfloat16 for node in inputs):
        raise Unfused("its data is bfloat16")
    library = next(meta.library for meta in metas.values() if task.library.name == meta.library.__name__)
    templates = []
    for at, (type, shape) in enumerate(zip(task.dtypes, task.shapes)):
        op = Program.of([output := graphs.output_of(formula, inputs, at)])
        result = dense_meta(library, types.numpy_dtype(type), shape, layout.axis_order(shape, task.order, layouts))
        templates.append(OpTemplate(op, op.shapes([each.shape for each in operands])[output], result))
    checks, fetched = prepared.variant.guards, {}
    if checks:
        checks = guards.moved(checks, [each.position for each in arguments], [each.given for each in arguments])
        origins = [*prepared.variant.numbers, *(origin for origin, _ in prepared.traced.arrays)]
        fetched = {x.position: _stamp(prepared.known[x.position]) for x in origins if isinstance(x, guards.Fetched)}
    return _KernelOps(templates, sources, out, formula.is_tuple, checks, fetched)
