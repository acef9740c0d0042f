"""What recording any op involves: reading its operands as values, and giving its result to an array."""

import warnings
from collections.abc import Sequence
from math import prod
from typing import Any
from weakref import ref

import numpy as np

from actkit.fusion.lazy import passes
from actkit.fusion.lazy.deferred import MOST_PASSES, Deferred, pending
from actkit.fusion.lazy.metadata import LIBRARIES, ArrayMeta, Unfused, is_external, is_same_view
from actkit.fusion.lazy.values import LazyValue, expanded, total_cost, walk
from actkit.schedule import layout

# A pass of this cost compiles in some tens of milliseconds. A longer chain, or an endless one, is cut here.
HEAVIEST = 384
MOST_REFERENCES = 512  # at this length, the list of deferred arrays is cleared of those that have been dropped
_MOST_VIEWED = 2  # an array is stored once its views have computed this many times its size for themselves
# NumPy's flags for an array that may be written, and for one that warns if it is, or if `flags.writeable` is read.
_WRITEABLE, _WARNS = 1 << 10, 1 << 31
_QUIET = frozenset({"ignore", "warn"})


def float_errors() -> str | None:
    """Why NumPy must run every op, if it would raise or report floating-point errors, which a pass cannot detect."""
    modes = np.geterr().values()
    if not _QUIET.issuperset(modes):
        return "np.errstate asks for floating-point errors"
    return "the warnings filter makes a RuntimeWarning an error" if raises_warnings() and "warn" in modes else None


def raises_warnings() -> bool:
    filters = _get_filters()
    if filters != _last_filters[0][0]:
        _last_filters[0] = [*filters], _has_error(filters)
    return _last_filters[0][1]


def _has_error(filters: Sequence[Any]) -> bool:
    for action, message, category, module, line in filters:
        if issubclass(RuntimeWarning, category) and (action == "error" or not (message or module or line)):
            return bool(action == "error")
    return False


_get_filters = getattr(warnings, "_get_filters", lambda: warnings.filters)  # Python 3.14 may keep them by context
_last_filters: list[tuple[list[Any], bool]] = [([], False)]


def check_ready(library: Any, is_exact: bool = True) -> None:
    """Check that ops may be deferred now. The settings can change only while other code runs, after a flush."""
    if not is_exact and pending.is_exact_only:
        raise Unfused("calls like this one may also run plainly, so it must have NumPy's bits")
    if pending.ready is not library:
        if len(pending.passes) >= MOST_PASSES:
            raise Unfused(f"this call has already needed {MOST_PASSES} different passes")
        if reason := float_errors() or (not passes.compiles(library) and "the backend in use does not compile"):
            if pending.profile:
                pending.profile.pins += 1  # the next call may have other settings
            raise Unfused(reason)
        pending.ready = library


def prepare_reads(operands: Sequence[Any]) -> None:
    """Flush the writes that the operands partly overlap. Call this before `value_of`."""
    while writes := pending.writes:  # a flush may materialize an operand that has been passed over
        for each in operands:
            if type(each) in LIBRARIES or (type(each) is Deferred and not each.is_pending):
                pending.before_op_reads(each.array if type(each) is Deferred else each)
        if pending.writes is writes:
            break


def value_of(operand: Any) -> LazyValue:
    """Read an array, which may be deferred."""
    if type(operand) is Deferred:
        if found := operand.value or (operand.root is not None and _value_of_view(operand, operand.root)):
            return found
        operand = operand.array
    return pending.read(operand)


def values_of(arrays: Sequence[Any]) -> list[LazyValue]:
    prepare_reads(arrays)
    return [*map(value_of, arrays)]


def _value_of_view(view: Deferred, root: Deferred) -> LazyValue | None:
    """None once the root is materialized, as the view then has concrete data."""
    if root.value is None or (view.lengths == root.lengths and is_same_view(view.array, root.array)):
        return root.value
    now = ref(root.value), pending.passes_run  # a pass makes leaves of some values
    if view.last_read and view.last_read[:2] == now and (value := view.last_read[2]()):
        return value
    root.viewed_size += prod(view.lengths)
    if root.viewed_size > _MOST_VIEWED * prod(root.lengths) or (root.value.op and root.value.op.program.reductions):
        pending.materialize([root])
        return None
    value = expanded(pending.view_of(root.value, view.from_root, root.meta.library), view.lengths)
    view.last_read = ref(root.value), pending.passes_run, ref(value)
    return value


def deferred(value: LazyValue, meta: ArrayMeta, mask: LazyValue | None = None, array: Any = None) -> Deferred:
    result, references = Deferred(meta, value.shape, value), pending.arrays
    result.mask, result.array = mask, array
    references.append(ref(result))
    if len(references) > MOST_REFERENCES:
        pending.alive()
    if value.weight > HEAVIEST and _is_heavy(value):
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
    if is_external(out):
        raise Unfused("it writes to memory that NumPy does not own, and that may be mapped twice")
    pending.before_op_writes(out)
    return out


def is_read_only(array: Any) -> bool:
    return type(array) is np.ndarray and array.flags.num & (_WRITEABLE | _WARNS) != _WRITEABLE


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
