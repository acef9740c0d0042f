"""Record the functions that put a result together from parts: stacks, and products with a small matrix."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

from actkit.fusion.lazy.choices import PRODUCT
from actkit.fusion.lazy.deferred import concrete, pending
from actkit.fusion.lazy.metadata import ArrayMeta, Unfused, dense_meta
from actkit.fusion.lazy.recording import check_ready, deferred, values_of
from actkit.fusion.lazy.values import WORTH_STORING, LazyOp, LazyValue, applied, leaf
from actkit.fusion.numpy_ops import graphs
from actkit.fusion.numpy_ops.elementwise import convert
from actkit.fusion.numpy_ops.operands import is_large, items_of, meta_of, shape_of, unmasked
from actkit.fusion.numpy_ops.templates import StaticArgs, cached, result_meta, template_of, tried
from actkit.ir import types

_SHORT = 4  # the longest axis that is unrolled, as in RGBA or a box's corners
_MOST_PARTS = 8


def join(function: Callable[..., Any], arrays: Any, /, *args: Any, **keywords: Any) -> Any:
    """Record `stack`, `concatenate` and their relatives. Each part is a pending write to a view of the result."""
    parts = [*map(unmasked, items_of(arrays))]
    if len(parts) > _MOST_PARTS or "out" in keywords or len(args) > 1:
        raise Unfused("it has many parts, or an out=")
    metas, shapes = [*map(meta_of, parts)], [*map(shape_of, parts)]
    meta, axis, is_new_axis = cached(_joined, function, StaticArgs(*args, **keywords), *metas)
    others = {shape if is_new_axis else shape[:axis] + shape[axis + 1 :] for shape in shapes}
    if len(others) > 1:
        raise Unfused("its parts differ in shape")
    check_ready(meta.library)
    pending.flush_writes()
    pending.free_dead(may_write=False)
    (shape,), widths = others, [1 if is_new_axis else shape[axis] for shape in shapes]
    result, before = meta.new_array((*shape[:axis], sum(widths), *shape[axis:])), (slice(None),) * axis
    start, targets, sources = 0, [], []
    for part, own, width in zip(parts, metas, widths):
        targets.append(result[*before, start if is_new_axis else slice(start, start + width)])
        sources.append(part if own.dtype is meta.dtype else convert(meta.library.asarray, part, meta.dtype))
        start += width
    pending.write_parts(targets, values_of(sources))
    return result


def _joined(function: Callable[..., Any], static: StaticArgs, *metas: ArrayMeta) -> tuple[ArrayMeta, int, bool]:
    """The result's metadata, the axis along which the parts lie, and whether that is a new one."""
    result = tried(function, [meta.sample() for meta in metas], *static.args, **static.keywords)
    ndim = len(metas[0].shape)
    given = next(iter(static.args), static.keywords.get("axis", 0))
    axis = {"hstack": min(1, ndim - 1), "vstack": 0, "column_stack": 1, "dstack": 2}.get(function.__name__, given)
    if not ndim or any(len(meta.shape) != ndim for meta in metas) or axis is None or result.ndim > ndim + 1:
        raise Unfused("it reshapes its parts")
    return result_meta(result, metas), axis % result.ndim, result.ndim > ndim


def matmul(function: Callable[..., Any], a: Any, b: Any, /) -> Any:
    """Record the product of a large array and a small vector or matrix. Each column of it is a sum of products."""
    a, b = unmasked(a), unmasked(b)
    is_on_left = not is_large(a)
    x, matrix = (b, a) if is_on_left else (a, b)
    own, small = shape_of(x), shape_of(matrix)
    if len(small) not in (1, 2) or max(small) > _SHORT or len(own) < 2 or (is_on_left and len(own) > 2):
        raise Unfused(f"only a matrix of up to {_SHORT} by {_SHORT} is fused")
    if (count := own[0] if is_on_left else own[-1]) != small[-1 if is_on_left else 0]:
        raise Unfused("its shapes do not match")
    op, meta = cached(_product, function, is_on_left, count, meta_of(x), meta_of(matrix))
    check_ready(meta.library, is_exact=False)
    matrix = concrete(matrix)
    pending.flush_writes()
    shape = (*small[:-1], *own[1:]) if is_on_left else (*own[:-1], *small[1:])
    value = applied(op, values_of([x, matrix]), shape)
    if pending.profile:
        pending.profile.op(value, is_exact=False)
    return deferred(value, meta)


def _product(function: Any, is_on_left: bool, count: int, x: ArrayMeta, matrix: ArrayMeta) -> tuple[LazyOp, ArrayMeta]:
    """The op stands in for the columns until a pass needs it, since the library may then have to compute it."""
    metas, library = (matrix, x) if is_on_left else (x, matrix), x.library
    if (result := result_meta(tried(function, *metas), metas)).type == types.bool_:
        raise Unfused("it multiplies bools")
    operands = [dense_meta(library, x.dtype, ())] * count + [meta_of(result.dtype.type(0))] * count
    column = template_of(graphs.dot, operands, [result.type] * 2 * count, result).op
    views = [itemgetter(at if is_on_left else (..., at)) for at in range(_SHORT)]

    def expand(value: LazyValue, out: Any) -> None:
        if value.args[0].weight >= WORTH_STORING:  # costly work is far quicker on whole vectors than on each column
            pending.computed(library, value.args[0], x)
        terms = [pending.view_of(value.args[0], view, library) for view in views[:count]]
        weights = pending.computed(library, value.args[1])
        rows = (weights if is_on_left else weights.T).astype(result.dtype).reshape(-1, count)
        columns = [[*terms, *(leaf(row[at, ...]) for at in range(count))] for row in rows]
        if weights.ndim == 1:
            value.op, value.args = column, columns[0]
        else:
            outs = [view(out := result.new_array(value.shape) if out is None else out) for view in views[: len(rows)]]
            pending.run([applied(column, args, outs[0].shape) for args in columns], outs)
            value.become_leaf(out)

    def by_library(large: LazyValue, small: LazyValue) -> Any:
        arrays = pending.computed(library, large, x), pending.computed(library, small)
        return function(*(arrays[::-1] if is_on_left else arrays))

    op = LazyOp(column.program.outputs[0])
    op.function, op.is_elementwise, op.expand, op.by_library = PRODUCT, False, expand, by_library
    return op, result
