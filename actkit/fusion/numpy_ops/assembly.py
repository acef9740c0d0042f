"""Record the functions that put a result together from parts. Each part is a pending write to a view of it."""

from collections.abc import Callable
from typing import Any

from actkit.fusion.lazy.deferred import pending, real
from actkit.fusion.lazy.metadata import LIBRARIES, Form, Unfused, dense_form, form_like, tried
from actkit.fusion.lazy.recording import (
    Options,
    Recipe,
    check_ready,
    converted,
    deferred,
    following,
    form_of,
    is_large,
    recipe,
    remembered,
    values_of,
    whole,
)
from actkit.fusion.lazy.values import leaf
from actkit.fusion.numpy_ops import graphs
from actkit.fusion.numpy_ops.elementwise import items_of
from actkit.fusion.numpy_ops.indexing import get_item
from actkit.ir import types
from actkit.ir.node import Node

_SHORT = 4  # as in RGBA, or a box's corners
_MOST_PARTS = 8


def join(function: Callable[..., Any], arrays: Any, /, *args: Any, **keywords: Any) -> Any:
    """`stack`, `concatenate` and their relatives."""
    parts = [*map(whole, items_of(arrays))]
    if len(parts) > _MOST_PARTS or "out" in keywords or len(args) > 1:
        raise Unfused("it has many parts, or an out=")
    form, axis, is_new_axis = remembered(_joined, function, Options(*args, **keywords), *map(form_of, parts))
    check_ready(form.library)
    pending.settle()
    result, before, start, targets, sources = form.new_array(), (slice(None),) * axis, 0, [], []
    for part in parts:
        width = 1 if is_new_axis else form_of(part).shape[axis]
        if width > 1 and form.shape[axis] <= _SHORT:  # in columns, the parts have one shape and so share a pass
            targets += [result[*before, start + at : start + at + 1] for at in range(width)]
            sources += [get_item(None, part, (*before, slice(at, at + 1))) for at in range(width)]
        else:
            targets.append(result[*before, start if is_new_axis else slice(start, start + width)])
            sources.append(part)
        start += width
    values = values_of(sources, [None] * len(sources))
    pending.write_parts(targets, [converted(value, form) for value in values])
    return result


def _joined(function: Callable[..., Any], options: Options, *forms: Form) -> tuple[Form, int, bool]:
    """The result's form, the axis along which the parts lie, and whether that is a new one."""
    sample, first = tried(function, [form.sample() for form in forms], *options.args, **options.keywords), forms[0]
    name, ndim = function.__name__, len(first.shape)
    if any(len(form.shape) != ndim or form.library is not LIBRARIES.get(type(sample)) for form in forms) or not ndim:
        raise Unfused("its parts differ in rank or library")
    given = next(iter(options.args), options.keywords.get("axis", 0))
    axis = {"hstack": min(1, ndim - 1), "vstack": 0, "column_stack": 1, "dstack": 2}.get(name, given)
    if axis is None or sample.ndim > ndim + 1:
        raise Unfused("it reshapes its parts")
    axis, is_new_axis = axis % sample.ndim, sample.ndim > ndim
    others = {form.shape if is_new_axis else form.shape[:axis] + form.shape[axis + 1 :] for form in forms}
    if len(others) > 1:
        raise Unfused("its parts differ in shape")
    (shape,), length = others, len(forms) if is_new_axis else sum(form.shape[axis] for form in forms)
    result = form_like(sample, (*shape[:axis], length, *shape[axis:]))
    return result, axis, is_new_axis


def matmul(function: Callable[..., Any], a: Any, b: Any, /) -> Any:
    """Of a large array and a vector or matrix of up to 4 by 4. Each column of the result is a sum of products."""
    a, b = whole(a), whole(b)
    is_on_left = not is_large(a)
    x, matrix = (b, a) if is_on_left else (a, b)
    if is_large(matrix):
        raise Unfused("both operands are large")
    form, found = remembered(_product, function, is_on_left, form_of(x), form_of(matrix))
    check_ready(form.library)
    matrix = real(matrix)
    pending.settle()
    rows = (matrix if is_on_left else matrix.T).astype(form.dtype).reshape(-1, matrix.shape[-1 if is_on_left else 0])
    indices = [at if is_on_left else (..., at) for at in range(_SHORT)]
    terms = values_of([get_item(None, x, index) for index in indices[: rows.shape[1]]], [None] * rows.shape[1])
    columns = [following(found, [*terms, *(leaf(row[at, ...]) for at in range(len(row)))]) for row in rows]
    if matrix.ndim == 1:
        return deferred(columns[0], form)
    result = form.new_array()
    pending.write_parts([result[index] for index in indices[: len(columns)]], columns)
    return result


def _product(function: Callable[..., Any], is_on_left: bool, x: Form, matrix: Form) -> tuple[Form, Recipe]:
    """The result's form, and the recipe of one of its columns."""
    if len(matrix.shape) not in (1, 2) or max(matrix.shape) > _SHORT or len(x.shape) < 2:
        raise Unfused(f"only a matrix of up to {_SHORT} by {_SHORT} is fused")
    if is_on_left:
        count, own, column, shape = matrix.shape[-1], x.shape[0], x.shape[1:], (*matrix.shape[:-1], *x.shape[1:])
    else:
        count, own, column, shape = matrix.shape[0], x.shape[-1], x.shape[:-1], (*x.shape[:-1], *matrix.shape[1:])
    if count != own or (is_on_left and len(x.shape) > 2):
        raise Unfused("its shapes do not match")
    result = form_like(tried(function, *(each.sample() for each in (x, matrix)[:: -1 if is_on_left else 1])), shape)
    if result.type == types.bool_ or x.library is not matrix.library:
        raise Unfused("it is of bools, or moves data between libraries")
    term, number = dense_form(x.library, x.dtype, column, range(len(column))), form_of(result.dtype.type(0))
    of_column = result if len(matrix.shape) == 1 else dense_form(x.library, result.dtype, column, range(len(column)))

    def build(*args: Node) -> Node:
        return graphs.dot(args[:count], args[count:])

    return result, recipe(build, [term] * count + [number] * count, [result.type] * 2 * count, of_column)
