"""Record the functions that put a result together from parts. Each part is a pending write to a view of the result."""

from collections.abc import Callable
from typing import Any

from actkit.fusion.lazy.deferred import concrete, pending
from actkit.fusion.lazy.metadata import ArrayMeta, Unfused, dense_meta
from actkit.fusion.lazy.recording import check_ready, deferred, values_of
from actkit.fusion.lazy.values import leaf
from actkit.fusion.numpy_ops import graphs
from actkit.fusion.numpy_ops.elementwise import convert
from actkit.fusion.numpy_ops.indexing import get_item
from actkit.fusion.numpy_ops.operands import is_large, items_of, meta_of, unmasked
from actkit.fusion.numpy_ops.samples import result_meta, sample, tried
from actkit.fusion.numpy_ops.templates import OpTemplate, StaticArgs, cached, template_of
from actkit.ir import types

_SHORT = 4  # the longest axis that is unrolled, as in RGBA or a box's corners
_MOST_PARTS = 8


def join(function: Callable[..., Any], arrays: Any, /, *args: Any, **keywords: Any) -> Any:
    """Record `stack`, `concatenate` and their relatives."""
    parts = [*map(unmasked, items_of(arrays))]
    if len(parts) > _MOST_PARTS or "out" in keywords or len(args) > 1:
        raise Unfused("it has many parts, or an out=")
    metas = [*map(meta_of, parts)]
    meta, axis, is_new_axis = cached(_joined, function, StaticArgs(*args, **keywords), *metas)
    check_ready(meta.library)
    pending.flush_writes()
    result, before, start, targets, sources = meta.new_array(), (slice(None),) * axis, 0, [], []
    for part, own in zip(parts, metas):
        part = part if own.dtype is meta.dtype else convert(meta.library.asarray, part, meta.dtype)
        width = 1 if is_new_axis else own.shape[axis]
        if width > 1 and meta.shape[axis] <= _SHORT:  # cut into columns, the parts have one shape and so share a pass
            targets += [result[*before, start + at : start + at + 1] for at in range(width)]
            sources += [get_item(None, part, (*before, slice(at, at + 1))) for at in range(width)]
        else:
            targets.append(result[*before, start if is_new_axis else slice(start, start + width)])
            sources.append(part)
        start += width
    pending.write_parts(targets, values_of(sources))
    return result


def _joined(function: Callable[..., Any], static: StaticArgs, *metas: ArrayMeta) -> tuple[ArrayMeta, int, bool]:
    """The result's metadata, the axis along which the parts lie, and whether that is a new one."""
    result, ndim = tried(function, [*map(sample, metas)], *static.args, **static.keywords), len(metas[0].shape)
    given = next(iter(static.args), static.keywords.get("axis", 0))
    axis = {"hstack": min(1, ndim - 1), "vstack": 0, "column_stack": 1, "dstack": 2}.get(function.__name__, given)
    if not ndim or any(len(meta.shape) != ndim for meta in metas) or axis is None or result.ndim > ndim + 1:
        raise Unfused("it reshapes its parts")
    axis, is_new_axis = axis % result.ndim, result.ndim > ndim
    others = {meta.shape if is_new_axis else meta.shape[:axis] + meta.shape[axis + 1 :] for meta in metas}
    if len(others) > 1:
        raise Unfused("its parts differ in shape")
    (shape,), length = others, len(metas) if is_new_axis else sum(meta.shape[axis] for meta in metas)
    return result_meta(result, metas, (*shape[:axis], length, *shape[axis:])), axis, is_new_axis


def matmul(function: Callable[..., Any], a: Any, b: Any, /) -> Any:
    """Record the product of a large array and a small vector or matrix. Each column of it is a sum of products."""
    a, b = unmasked(a), unmasked(b)
    is_on_left = not is_large(a)
    x, matrix = (b, a) if is_on_left else (a, b)
    if is_large(matrix):
        raise Unfused("both operands are large")
    meta, template = cached(_product, function, is_on_left, meta_of(x), meta_of(matrix))
    check_ready(meta.library)
    matrix = concrete(matrix)
    pending.flush_writes()
    rows = (matrix if is_on_left else matrix.T).astype(meta.dtype).reshape(-1, matrix.shape[-1 if is_on_left else 0])
    indices = [at if is_on_left else (..., at) for at in range(_SHORT)]
    terms = values_of([get_item(None, x, index) for index in indices[: rows.shape[1]]])
    columns = [template.apply([*terms, *(leaf(row[at, ...]) for at in range(len(row)))]) for row in rows]
    if matrix.ndim == 1:
        return deferred(columns[0], meta)
    result = meta.new_array()
    pending.write_parts([result[index] for index in indices[: len(columns)]], columns)
    return result


def _product(function: Any, is_on_left: bool, x: ArrayMeta, matrix: ArrayMeta) -> tuple[ArrayMeta, OpTemplate]:
    """The result's metadata, and the template of one of its columns."""
    if len(matrix.shape) not in (1, 2) or max(matrix.shape) > _SHORT or len(x.shape) < 2:
        raise Unfused(f"only a matrix of up to {_SHORT} by {_SHORT} is fused")
    if is_on_left:
        count, own, column, shape = matrix.shape[-1], x.shape[0], x.shape[1:], (*matrix.shape[:-1], *x.shape[1:])
    else:
        count, own, column, shape = matrix.shape[0], x.shape[-1], x.shape[:-1], (*x.shape[:-1], *matrix.shape[1:])
    if count != own or (is_on_left and len(x.shape) > 2):
        raise Unfused("its shapes do not match")
    metas = (matrix, x) if is_on_left else (x, matrix)
    result = result_meta(tried(function, *map(sample, metas)), metas, shape)
    if result.type == types.bool_:
        raise Unfused("it multiplies bools")
    operands = [dense_meta(x.library, x.dtype, column)] * count + [meta_of(result.dtype.type(0))] * count
    of_column = dense_meta(x.library, result.dtype, column)
    return result, template_of(graphs.dot, operands, [result.type] * 2 * count, of_column)
