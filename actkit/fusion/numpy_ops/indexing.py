"""Record views, masks, look-ups in tables, and assignments to items."""

from collections.abc import Callable
from math import prod
from operator import getitem, itemgetter
from types import EllipsisType, NoneType
from typing import Any

import numpy as np

from actkit.fusion.lazy.deferred import Deferred, concrete, pending
from actkit.fusion.lazy.metadata import LARGE, LIBRARIES, NUMPY_SCALARS, ArrayMeta, Unfused, is_same_view
from actkit.fusion.lazy.recording import check_ready, deferred, is_read_only, values_of, writable
from actkit.fusion.lazy.values import (
    LazyValue,
    ViewFunction,
    are_equal,
    leaves,
    look_up_op,
    table_address,
    total_cost,
    walk,
)
from actkit.fusion.numpy_ops.elementwise import store
from actkit.fusion.numpy_ops.operands import as_operand, is_array, is_constant, is_large, meta_of, shape_of, unmasked
from actkit.fusion.numpy_ops.templates import OpTemplate, cached, result_meta, tried
from actkit.ir import types

_INTEGERS = frozenset({int, *(kind for kind in NUMPY_SCALARS if issubclass(kind, np.integer))})
BASIC_INDICES = _INTEGERS | {slice, NoneType, EllipsisType}
# In an op's cost times its type's bits: what selecting an element takes, and what repays a pass for the mask alone.
_SELECTING, _LEAST_WORK = 48_000, 1024

# Views


def view(function: Callable[..., Any], x: Any, /, *args: Any, **keywords: Any) -> Any:
    """Record any function that gives a view of its first argument, without reading it."""
    if not is_array(x) or not is_constant([*args, *keywords.values()]):
        raise Unfused("an argument is of a kind that is not fused")
    args = tuple(tuple(arg) if type(arg) is list else arg for arg in args)  # a list might change before it is used
    keywords = {name: tuple(value) if type(value) is list else value for name, value in keywords.items()}
    return _view(unmasked(x), lambda array: function(array, *args, **keywords))


def _view(x: Any, take: ViewFunction) -> Any:
    if type(x) is Deferred and x.array is None:
        pending.free_dead(may_write=False)  # which may materialize it
        x.array = x.meta.new_array(x.lengths) if x.array is None else x.array
    array = x.array if type(x) is Deferred else x
    try:
        part = take(array)
    except (TypeError, ValueError, IndexError, OverflowError):
        raise Unfused("the library refuses these arguments") from None
    if type(part) is not type(array):
        raise Unfused("its result is not an array")
    if part is array or x is array or not x.is_pending:
        return x if part is array else part
    root = x if x.root is None else x.root
    if part.size < LARGE <= prod(root.lengths) or not part.ndim or not part.size:
        x.materialize()
        return part
    if x is root:
        return root.with_view(part, take)
    first = x.from_root
    return root.with_view(part, lambda array: take(first(array)))


def rows_of(x: Deferred, count: int) -> list[Any] | None:
    """The views that unpacking gives, if the array is pending and has this many rows."""
    if not x.is_pending or x.mask is not None or len(x.lengths) < 2 or x.lengths[0] != count:
        return None
    return [_view(x, itemgetter(at)) for at in range(count)]


def reshape(function: Callable[..., Any], x: Any, /, *args: Any, **keywords: Any) -> Any:
    """Other than in C order, a reshape might copy. It would also copy a leaf that is broadcast or strided."""
    meta = meta_of(x := unmasked(x))
    if meta.library is None or not meta.is_c_contiguous or keywords.keys() - {"shape"} or str in map(type, args):
        raise Unfused("it may have to copy")
    if type(x) is Deferred and (root := x if x.root is None else x.root).value and prod(root.lengths) >= LARGE:
        arrays = [each for each in leaves([root.value]) if each.shape]
        if not all(each.shape == root.lengths and each.flags.c_contiguous for each in arrays):
            x = x.materialize()
    return view(function, x, *args, **keywords)


def _gives_view(index: Any, ndim: int) -> bool:
    parts = index if type(index) is tuple else (index,)
    if not BASIC_INDICES.issuperset(map(type, parts)) or not is_constant(parts):
        return False
    return len(parts) != ndim or not _INTEGERS.issuperset(map(type, parts))


# Items


def get_item(function: Any, x: Any, index: Any) -> Any:
    if not is_array(x := unmasked(x)):
        raise Unfused(f"it indexes a {type(x).__name__}")
    if _gives_view(index, len(shape_of(x))):
        return _view(x, itemgetter(index))
    x, index = _mask_last(x, unmasked(index))
    if _is_mask(index, x):
        check_ready(meta_of(x).library)
        value, mask = values_of([x, index])
        return deferred(value, meta_of(x), mask)
    if is_large(index) and meta_of(index).type != types.bool_:
        return look_up(getitem, x, index)
    raise _unfused_index(index, "reads")


def _unfused_index(index: Any, verb: str) -> Unfused:
    kinds = {*map(type, parts := index if type(index) is tuple else (index,))}
    if any(is_array(part) and meta_of(part).type == types.bool_ for part in parts):
        return Unfused("its mask is small, or covers neither all the axes nor the first ones of an array in C order")
    if not kinds.isdisjoint((list, tuple, range, Deferred, *LIBRARIES)):
        return Unfused(f"it {verb} by a sequence of indices")
    return Unfused(f"it {verb} single elements" if kinds <= _INTEGERS else "its index is of a kind that is not fused")


def _mask_last(x: Any, index: Any) -> tuple[Any, Any]:
    """Rewrite x[mask, 0] as x[..., 0][mask]."""
    if type(index) is not tuple or len(index) < 2 or type(mask := index[0]) not in LIBRARIES or mask.dtype != bool:
        return x, index
    if not _INTEGERS.issuperset(map(type, index[1:])) or not mask.ndim:
        return x, index
    return _view(x, itemgetter((*[slice(None)] * mask.ndim, *index[1:], ...))), mask


def _is_mask(index: Any, x: Any) -> bool:
    """A mask covers all the axes; or the first ones, if the rest are in C order, as they then are in the selection."""
    if not is_array(index) or not (is_large(index) or is_large(x)):
        return False
    mask, meta, own, shape = meta_of(index), meta_of(x), shape_of(index), shape_of(x)
    fits = own == shape or (own == shape[: len(own)] and meta.is_c_contiguous)
    return fits and bool(own) and mask.type == types.bool_ and mask.library is meta.library


def set_item(function: Any, x: Any, index: Any, new: Any) -> None:
    if not is_array(x := unmasked(x)):
        raise Unfused(f"it writes to a {type(x).__name__}")
    meta = meta_of(x)
    if type(new) in (list, tuple) and meta.dtype.kind != "f":
        raise Unfused("it assigns a list to integers")
    # NumPy may refuse a scalar that does not fit an integer type, as it does a Python number, but never an array.
    new = new.item() if type(new) in NUMPY_SCALARS and meta.dtype.kind in "iu" else as_operand(new)
    x, index = _mask_last(x, unmasked(index))
    if _is_mask(index, x):
        return _set_masked(x, index, new)
    if not _gives_view(index, len(meta.shape)):
        raise _unfused_index(index, "writes")
    is_all = index is Ellipsis or (index == slice(None) and meta.shape)
    target, new = x if is_all else _view(concrete(x), itemgetter(index)), unmasked(new)
    if _is_same_array(target, new):  # as at the end of x[..., 0] += 1
        return
    if not is_large(target):
        raise Unfused("it writes to a small array")
    store(target, new)


def _is_same_array(a: Any, b: Any) -> bool:
    a, b = (each.array if type(each) is Deferred and not each.is_pending else each for each in (a, b))
    return type(a) in LIBRARIES and type(a) is type(b) and is_same_view(a, b) and not is_read_only(a)


def _set_masked(x: Any, mask: Any, new: Any) -> None:
    shape, trailing = shape_of(x), len(shape_of(x)) - len(shape_of(mask))
    target = writable(x)  # this and reading the mask may materialize a selection, so both come before it is examined
    if type(new) is Deferred and new.mask is not None:
        (own,) = values_of([mask])
        if new.value is None or new.mask is None or new.lengths != shape or not are_equal(new.mask, own):
            raise Unfused("it assigns from a selection by another mask")
        if _is_sparse(own, meta_of(mask), new.value, target):
            new.mask = own
            pending.before_early_pass([new.value])
            raise Unfused("its mask selects few elements")
        new = deferred(new.value, new.meta)
    elif len(shape_of(new)) > trailing:
        raise Unfused("it assigns an array through a mask")
    store(target, new, _view(mask, itemgetter((..., *[None] * trailing))) if trailing else mask)


def _is_sparse(mask: LazyValue, meta: ArrayMeta, value: LazyValue, target: Any) -> bool:
    """Whether selecting the elements is quicker than computing the value for all. To tell, it may compute the mask."""
    whole = [target.value] if type(target) is Deferred else [each for _, each in pending.writes]
    work = total_cost(walk([value], walk(filter(None, whole)))) * value.type.bits  # the rest is computed in any case
    if work < _LEAST_WORK or meta.library is not np or any(x.op and x.op.function for x in walk([mask])):
        return False
    return bool(np.count_nonzero(pending.computed(np, mask, meta)) * _SELECTING < prod(mask.shape) * work)


# Tables


def look_up(function: Callable[..., Any], table: Any, index: Any, /) -> Any:
    table, index = concrete(table), unmasked(index)
    template: OpTemplate = cached(_look_up_template, function, meta_of(table), index_meta := meta_of(index))
    pending.flush_writes()
    if len(table) <= index_meta.type.range[1]:
        index = concrete(index)
        if not -len(table) <= int(index.min()) <= int(index.max()) < len(table):
            raise Unfused("an index is out of range")
    return template.defer([table_address(table, index_meta.type), index])


def _look_up_template(function: Callable[..., Any], table: ArrayMeta, index: ArrayMeta) -> OpTemplate:
    if not index.type.is_integer or index.type.bits > 16 or len(table.shape) != 1:
        raise Unfused("only a 1-D table with an index of 8 or 16 bits is fused")
    result = result_meta(tried(function, table.library.ones(2, table.dtype), index), [table, index])
    return OpTemplate(look_up_op(table.type, index.type), [meta_of(np.uint64(0)), index], result)
