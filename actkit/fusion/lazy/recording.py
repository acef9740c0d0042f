"""What recording any op involves: reading its operands as values, and giving its result to an array."""

from collections.abc import Sequence
from typing import Any
from weakref import ref

import numpy as np

from actkit.fusion.lazy import passes
from actkit.fusion.lazy.deferred import Deferred, pending
from actkit.fusion.lazy.metadata import LIBRARIES, ArrayMeta, Unfused, is_same_view
from actkit.fusion.lazy.values import LazyValue, expanded, leaf, total_cost, walk
from actkit.schedule import layout

# A pass of this cost compiles in some tens of milliseconds. A longer chain, or an endless one, is cut here.
HEAVIEST = 384
# A call that needs more new passes than this has ops that do not repeat, and compiling would dominate its time.
_MOST_NEW_PASSES = 48
MOST_REFERENCES = 512  # at this length, the list of deferred arrays is cleared of those that have been dropped
_MOST_VIEWED = 2  # an array is stored once its views have computed this many times its size for themselves
_LARGEST_EXACT_FLOAT = 2**53  # up to here, float64 holds every integer


def check_ready(library: Any) -> None:
    """Check that ops may be deferred now. The settings can change only while other code runs, after a flush."""
    if pending.new_passes >= _MOST_NEW_PASSES:
        raise Unfused(f"this call has already compiled {_MOST_NEW_PASSES} passes")
    if library not in pending.ready:
        if not {"ignore", "warn"}.issuperset(np.geterr().values()):
            raise Unfused("np.errstate asks for floating-point errors")
        if not passes.compiles(library):
            raise Unfused("the backend in use does not compile")
        pending.ready.add(library)
        pending.is_active = True


def values_of(operands: Sequence[Any], number_types: Sequence[Any] = ()) -> list[LazyValue]:
    """Read an op's operands. Each that is a number is converted to the dtype given for it."""
    while writes := pending.writes:  # a flush may materialize an operand that has been passed over
        for each in operands:
            if type(each) in LIBRARIES or (type(each) is Deferred and not each.is_pending):
                pending.before_op_reads(each.array if type(each) is Deferred else each)
        if pending.writes is writes:
            break
    return [*map(_value_of, operands, number_types or [None] * len(operands))]


def _value_of(operand: Any, number_type: Any) -> LazyValue:
    kind = type(operand)
    if kind is Deferred:
        if found := operand.value or (operand.root is not None and _value_of_view(operand, operand.root)):
            return found
        operand = operand.array
    elif kind not in LIBRARIES:
        if kind is int and abs(operand) > _LARGEST_EXACT_FLOAT and number_type.kind not in "iu":
            raise Unfused(f"NumPy's functions differ in how they convert so large an integer to {number_type}")
        try:
            return leaf(np.array(operand, number_type))
        except (OverflowError, ValueError):
            raise Unfused(f"the number {operand!r} does not fit {number_type}") from None
    return pending.read(operand)


def _value_of_view(view: Deferred, root: Deferred) -> LazyValue | None:
    """None once the root is materialized, as the view then has concrete data."""
    if root.value is None or (view.meta.shape == root.meta.shape and is_same_view(view.array, root.array)):
        return root.value
    if view.last_read and view.last_read[:2] == (root.value, pending.passes_run):  # a pass makes leaves of some values
        return view.last_read[2]
    root.viewed_size += view.meta.size
    if root.viewed_size > _MOST_VIEWED * root.meta.size or (root.value.op and root.value.op.reductions):
        pending.materialize([root])
        return None
    value = expanded(pending.view_of(root.value, view.from_root, root.meta.library), view.meta.shape)
    view.last_read = root.value, pending.passes_run, value
    return value


def deferred(value: LazyValue, meta: ArrayMeta, mask: LazyValue | None = None, array: Any = None) -> Deferred:
    result = Deferred(meta, value)
    result.mask, result.array = mask, array
    pending.arrays.append(ref(result))
    if len(pending.arrays) > MOST_REFERENCES:
        pending.alive()
    if _is_heavy(value):
        pending.materialize([result])
    return result


def _is_heavy(value: LazyValue) -> bool:
    if value.weight > HEAVIEST:
        value.weight = total_cost(walk([value]))
    return value.weight > HEAVIEST


def writable(out: Any) -> Any:
    """Get ready to write to an array. Call this before reading the operands, and give the result to `assign`."""
    if type(out) is Deferred:
        if out.value is not None:
            return out
        out = out.materialize()
    if type(out) not in LIBRARIES:
        raise Unfused(f"it writes to a {type(out).__name__}")
    if is_read_only(out) or (not out.flags.forc and layout.overlaps_itself(out.shape, out.strides, out.itemsize)):
        raise Unfused("it writes to an array that is read-only or broadcast")
    if not out.ndim:
        raise Unfused("it writes to a 0-d array")
    pending.before_op_writes(out)
    return out


def is_read_only(array: Any) -> bool:
    return type(array) is np.ndarray and not array.flags.writeable


def assign(out: Any, value: LazyValue) -> None:
    """The value must have the array's type and shape."""
    if type(out) is Deferred and out.value is not None:
        out.value = value
        if _is_heavy(value):
            pending.materialize([out])
        return
    if type(out) is Deferred:  # reading the operands has materialized it, so `writable` made no room for this write
        _reader = deferred(value, out.meta)  # while this lives, no pending write can change the value's leaves
        pending.before_op_writes(out := out.array)
    pending.write(out, value)
    if _is_heavy(value):
        pending.flush_writes()
