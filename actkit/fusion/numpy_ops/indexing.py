"""Record views, masks, look-ups in tables, and assignments to items."""

import operator
from collections.abc import Callable
from functools import partial
from types import EllipsisType, NoneType
from typing import Any

import numpy as np

from actkit.fusion.lazy.deferred import Deferred, is_same_view, pending, real
from actkit.fusion.lazy.metadata import (
    LARGE,
    LIBRARIES,
    NUMPY_SCALARS,
    Form,
    Unfused,
    address_of,
    form_like,
    is_read_only,
    tried,
)
from actkit.fusion.lazy.recording import (
    Recipe,
    check_ready,
    deferred,
    form_of,
    is_large,
    operand,
    recipe,
    recorded,
    remembered,
    shape_of,
    values_of,
    whole,
    writable,
)
from actkit.fusion.lazy.values import View, are_equal, walk
from actkit.fusion.numpy_ops import graphs
from actkit.fusion.numpy_ops.elementwise import copy_to, write_where
from actkit.fusion.numpy_ops.operands import is_constant
from actkit.ir import ops, types
from actkit.ir.node import Node, make, wrapped
from actkit.ir.types import DType

_WHOLE_NUMBERS = frozenset({int, *(kind for kind in NUMPY_SCALARS if issubclass(kind, np.integer))})
_BASIC_INDICES = _WHOLE_NUMBERS | {slice, NoneType, EllipsisType}

# Views


def view(function: Callable[..., Any], x: Any, /, *args: Any, **keywords: Any) -> Any:
    """Any function that gives a view of its first argument, without reading it."""
    if not is_constant([*args, *keywords.values()]) or (type(x) is not Deferred and type(x) not in LIBRARIES):
        raise Unfused("an argument is of a kind that is not fused")
    args = tuple(tuple(arg) if type(arg) is list else arg for arg in args)  # a list might change before it is used
    keywords = {name: tuple(value) if type(value) is list else value for name, value in keywords.items()}
    return _view(whole(x), lambda array: function(array, *args, **keywords))


def _view(x: Any, take: View) -> Any:
    if type(x) is not Deferred or not x.is_pending:
        array = x.array if type(x) is Deferred else x
        return x if (part := _taken(take, array)) is array else part
    if x.array is None:
        x.array = x.form.new_array()
    if (part := _taken(take, x.array)) is x.array:
        return x
    root = x if x.root is None else x.root
    if part.size < LARGE <= root.form.size or not part.ndim or not part.size:
        x.computed()
        return part
    return root.with_view(part, take if x is root else partial(_composed, x.from_root, take))


def rows_of(x: Deferred, count: int) -> list[Any] | None:
    """The views that unpacking gives, if the array is pending and has this many rows."""
    if not x.is_pending or x.mask is not None or len(x.form.shape) < 2 or x.form.shape[0] != count:
        return None
    return [_view(x, operator.itemgetter(at)) for at in range(count)]


def _taken(take: View, array: Any) -> Any:
    try:
        part = take(array)
    except (TypeError, ValueError, IndexError, OverflowError):
        raise Unfused("the library refuses these arguments") from None
    if type(part) is not type(array):
        raise Unfused("its result is not an array")
    return part


def _composed(first: View, second: View, array: Any) -> Any:
    return second(first(array))


def reshape(function: Callable[..., Any], x: Any, /, *args: Any, **keywords: Any) -> Any:
    """Other than in C order, it might copy. It would also copy a leaf that is broadcast or strided."""
    form = form_of(x := whole(x))
    if form.library is None or not form.is_c_contiguous or keywords.keys() - {"shape"} or str in map(type, args):
        raise Unfused("it may have to copy")
    if type(x) is Deferred and x.is_pending and not _has_dense_leaves(x if x.root is None else x.root):
        x = x.computed()
    return view(function, x, *args, **keywords)


def _has_dense_leaves(root: Deferred) -> bool:
    assert root.value is not None
    leaves = [value.array for value in walk([root.value]) if value.shape and value.step is None]
    return root.form.size < LARGE or all(each.shape == root.form.shape and each.flags.c_contiguous for each in leaves)


def _gives_view(index: Any, ndim: int) -> bool:
    parts = index if type(index) is tuple else (index,)
    if not _BASIC_INDICES.issuperset(map(type, parts)) or not is_constant(parts):
        return False
    return len(parts) != ndim or not _WHOLE_NUMBERS.issuperset(map(type, parts))


# Items


def get_item(function: Any, x: Any, index: Any) -> Any:
    if type(x) is not Deferred and type(x) not in LIBRARIES:
        raise Unfused(f"it indexes a {type(x).__name__}")
    x = whole(x)
    if _gives_view(index, len(form_of(x).shape) if type(x) is Deferred else x.ndim):
        return _view(x, operator.itemgetter(index))
    x, index = _mask_last(x, index)
    if _is_mask(index := whole(index), x):
        check_ready(form_of(x).library)
        value, mask = values_of([x, index], [None, None])
        return deferred(value, form_of(x), mask)
    if is_large(index):
        return look_up(operator.getitem, x, index)
    raise Unfused("it takes single elements")


def _mask_last(x: Any, index: Any) -> tuple[Any, Any]:
    """x[mask, 0] is x[..., 0][mask]."""
    if type(index) is not tuple or len(index) < 2 or type(mask := index[0]) not in LIBRARIES or mask.dtype != bool:
        return x, index
    if not _WHOLE_NUMBERS.issuperset(map(type, index[1:])) or not mask.ndim:
        return x, index
    return _view(x, operator.itemgetter((*[slice(None)] * mask.ndim, *index[1:], ...))), mask


def _is_mask(index: Any, x: Any) -> bool:
    """For all the axes; or for the first ones, if the rest are in C order, as they then are in the selection."""
    if not is_large(index) and not (is_large(x) and type(index) in (Deferred, *LIBRARIES)):
        return False
    mask, form = form_of(index), form_of(x)
    fits = mask.shape == form.shape or (mask.shape == form.shape[: len(mask.shape)] and form.is_c_contiguous)
    return fits and bool(mask.shape) and mask.type == types.bool_ and mask.library is form.library


def set_item(function: Any, x: Any, index: Any, new: Any) -> None:
    if type(x) is not Deferred and type(x) not in LIBRARIES:
        raise Unfused(f"it writes to a {type(x).__name__}")
    x, form = whole(x), form_of(whole(x))
    # Unlike an array, a scalar that does not fit an integer type may be refused.
    new = new.item() if type(new) in NUMPY_SCALARS and form.dtype.kind in "iu" else new
    if type(new) in (list, tuple) and form.dtype.kind != "f":
        raise Unfused("it assigns a list to integers")
    new = operand(new)
    if form_of(new).library not in (None, form.library):
        raise Unfused("it moves data between libraries")
    x, index = _mask_last(x, index)
    if _is_mask(index := whole(index), x):
        return _set_masked(x, index, new)
    if not _gives_view(index, len(form.shape)):
        raise Unfused("it writes single elements")
    is_all = index is Ellipsis or (type(index) is slice and index == slice(None) and form.shape)
    target = x if is_all else _taken(operator.itemgetter(index), real(x))
    if _is_same_array(target, new := whole(new)):  # as at the end of x[..., 0] += 1
        return
    if not is_large(target) or shape_of([form_of(target), form_of(new)]) != form_of(target).shape:
        raise Unfused("it writes to a small array, or its shapes differ")
    copy_to(target, new)


def _is_same_array(a: Any, b: Any) -> bool:
    a, b = (each.array if type(each) is Deferred and not each.is_pending else each for each in (a, b))
    return type(a) in LIBRARIES and type(a) is type(b) and is_same_view(a, b) and not is_read_only(a)


def _set_masked(x: Any, mask: Any, new: Any) -> None:
    form, trailing = form_of(x), len(form_of(x).shape) - len(form_of(mask).shape)
    target = writable(x)
    if type(new) is Deferred and new.mask is not None:
        (own,) = values_of([mask], [None])
        if new.mask is None or new.form.shape != form.shape or not are_equal(new.mask, own):
            raise Unfused("it assigns from a selection by another mask")
        assert new.value is not None
        new = deferred(new.value, new.form)
    elif len(form_of(new).shape) > trailing or shape_of([form_of(new), form]) != form.shape:
        raise Unfused("it assigns an array through a mask")
    if trailing:
        mask = _view(mask, operator.itemgetter((..., *[None] * trailing)))
    write_where(target, mask, new)


# Tables


def look_up(function: Callable[..., Any], table: Any, index: Any, /) -> Any:
    """The step's inputs are the index, and the address of a copy of the table with an entry for every index."""
    table, index = real(table), whole(index)
    form, index_form = form_of(table), form_of(index)
    if not index_form.type.is_integer or index_form.type.bits > 16 or len(form.shape) != 1:
        raise Unfused("only a 1-D table with an index of 8 or 16 bits is fused")
    found, library = remembered(_look_up_recipe, function, form, index_form), form.library
    low, high = index_form.type.range
    if len(table) <= high:
        index = real(index)
        pending.settle()
        if not -len(table) <= int(index.min()) <= int(index.max()) < len(table):
            raise Unfused("an index is out of range")
    pending.settle()
    wide = _entry_type(form.type)
    memory = library.zeros(high - low + 1 + 8 // np.dtype(wide).itemsize, wide)
    entries, positive, negative = memory[8 // memory.itemsize :], min(len(table), high + 1), min(len(table), -low)
    entries[:positive], entries[len(entries) - negative :] = table[:positive], table[len(table) - negative :]
    address = memory.view(np.uint64)[0:1].reshape(())  # as a view, it keeps the entries alive
    address[...] = address_of(entries)
    return deferred(recorded(found, [address, index]), found.form)


def _entry_type(type: DType) -> DType:
    """Vector units gather only 32 and 64 bits at a time."""
    return type if type.bits >= 32 else types.float32 if type == types.float16 else types.int32


def _look_up_recipe(function: Callable[..., Any], table: Form, index: Form) -> Recipe:
    if table.library is not index.library:
        raise Unfused("it moves data between libraries")
    sample = table.library.ones(2, table.dtype)
    result = form_like(tried(function, sample, index.sample()), index.shape)

    def build(address: Node, at: Node) -> Node:
        unsigned = wrapped(wrapped(at, types.unsigned(at.type.bits)), types.int32)
        return graphs.cast(make(ops.look_up, _entry_type(table.type), address, unsigned), table.type, np)

    return recipe(build, [form_of(np.uint64(0)), index], [types.uint64, index.type], result)
