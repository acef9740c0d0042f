"""Deferred arrays and pending writes, and the rules for when each must be materialized.

An op gives a deferred array, or a pending write if its target is a concrete array. A leaf stands for what its memory
holds now, before any pending write. Three rules keep that true:

- Before a write reaches memory, each live deferred array that reads that memory is materialized.
- An op that reads a pending write's very target takes its value. Any other overlap flushes the writes first.
- Before code runs that might read or write anything, everything is flushed.
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import product
from typing import Any, NamedTuple
from weakref import ref

import numpy as np

from actkit.fusion.lazy import passes
from actkit.fusion.lazy.metadata import ArrayMeta, cuda_arrays, dense_meta, is_same_view
from actkit.fusion.lazy.values import LazyValue, ViewFunction, leaf, total_cost, viewed, walk
from actkit.schedule import memory

# Storing a value and loading it again takes about as long as one exp. Costlier work is not done twice, or else a
# loop that tests for convergence would repeat all its earlier rounds for each test.
_WORTH_STORING = 20
_MOST_OUTPUTS = 8  # of one pass; a core can follow only so many streams through memory

# What holds a deferred array, beside the expression that is being evaluated.
NOBODY, VARIABLE, FORMER_VARIABLE = range(3)  # the last has been cleared, but would hold it in the plain function


class Deferred:
    """Stands for an array whose data may not be computed yet. It lives only in the local variables of hooked code.

    Should other code find one, as a debugger can, it acts as its array.
    """

    # Defaults on the class make a new instance quicker to create.
    array: Any = None  # allocated when it is materialized, or before that for the sake of a view
    holder = NOBODY
    mask: LazyValue | None = None  # set in a selection, x[mask], whose `value` and `meta` are those for all of x
    viewed_size = 0  # how many of its elements its views have computed for themselves
    root: Deferred | None = None  # in a view, the array that owns the memory
    from_root: ViewFunction  # gives this array from the root's
    # When this view was last read: the root's value, the number of passes run by then, and the view's own value.
    last_read: tuple[LazyValue, int, LazyValue] | None = None

    def __init__(self, meta: ArrayMeta, value: LazyValue | None) -> None:
        self.meta = meta
        self.value = value  # None once it is materialized, and in a view

    @property
    def is_pending(self) -> bool:
        return (self if self.root is None else self.root).value is not None

    def materialize(self) -> Any:
        """Returns the concrete array. The live arrays that share costly work with it are materialized too."""
        root = self if self.root is None else self.root
        if root.value is not None:
            pending.materialize([root, *(each for each in pending.sharing_work(root.value) if each is not root)])
        return self.array

    def with_view(self, array: Any, view: ViewFunction) -> Deferred:
        """`array` must be that view of this root's array."""
        result = Deferred(ArrayMeta.of(array), None)
        result.array, result.root, result.from_root = array, self, view
        return result

    def __array__(self, *args: Any, **keywords: Any) -> Any:
        pending.flush()
        return self.array.__array__(*args, **keywords)


def _acting_as_array(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(*args: Any) -> Any:
        pending.flush()
        return function(*map(concrete, args[::-1] if reflected else args))

    return method


for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():  # noqa: SIM905
    setattr(Deferred, f"__r{_name}__", _acting_as_array(getattr(operator, f"__{_name}__"), reflected=True))
    for _each in (f"__{_name}__", f"__i{_name}__"):
        setattr(Deferred, _each, _acting_as_array(getattr(operator, _each)))
for _name in "lt le gt ge eq ne neg pos abs invert getitem setitem contains".split():  # noqa: SIM905
    setattr(Deferred, f"__{_name}__", _acting_as_array(getattr(operator, f"__{_name}__")))
for _name in dir(np.ndarray):  # a `__getattr__` would slow every attribute down
    if not _name.startswith("_"):
        setattr(Deferred, _name, property(_acting_as_array(operator.attrgetter(_name))))
for _function in (len, iter, bool, repr, str):
    setattr(Deferred, f"__{_function.__name__}__", _acting_as_array(_function))


class Parts(NamedTuple):
    """A list or tuple with deferred arrays, as in `np.stack([r, g])` or `return r, g`. No user's variable has one."""

    items: list[Any] | tuple[Any, ...]


STAND_INS = frozenset({Deferred, Parts})


def held(value: Any) -> Any:
    """Note that the value is being assigned to a local variable."""
    if type(value) is Deferred:
        value.holder = VARIABLE
    return concrete(value) if type(value) is Parts else value


def concrete(value: Any) -> Any:
    """What the plain function would have here."""
    if type(value) is Deferred:
        return value.materialize()
    return type(value.items)(map(concrete, value.items)) if type(value) is Parts else value


class Pending(threading.local):
    """All that the current thread has deferred."""

    def __init__(self) -> None:
        self.passes_run = 0
        self.new_passes = 0  # how many the current call has had compiled
        self.op_clock = 0  # advances when ops other than conversions are recorded, at least once after `forget_checks`
        self.on_pass: Callable[[Sequence[LazyValue], Sequence[Any]], None] | None = None  # set by `explain`
        self.on_unfused: Callable[[str], None] | None = None
        self.reset()

    def reset(self) -> None:
        self.arrays: list[ref[Deferred]] = []  # a deferred array that is dropped is never computed
        # The targets have one shape and do not overlap, so one pass can write them all.
        self.writes: list[tuple[Any, LazyValue]] = []
        self.is_active = False  # if not, there is nothing to flush or forget
        self.forget_checks()

    def forget_checks(self) -> None:
        self.ready: set[Any] = set()  # the libraries found fit for deferring, since other code last ran
        self.fast_arrays: list[ref[Deferred]] | None = None  # `arrays`, while the fast path may add to it unchecked

    def alive(self) -> list[Deferred]:
        found = [each for reference in self.arrays if (each := reference()) is not None and each.value is not None]
        self.arrays[:] = map(ref, found)
        return found

    def flush(self) -> None:
        """Leave nothing pending."""
        if self.is_active:
            self.flush_writes()
            self.materialize(self.alive())
            self.reset()

    def flush_writes(self) -> None:
        if self.writes:
            targets, values = zip(*self.writes)
            # The written values are about to become leaves of their targets, so reading them is no conflict.
            self.materialize(self._readers(targets, set(values)))
            self.writes = []
            self.run(values, targets)

    def before_library_reads(self, arrays: Sequence[Any]) -> None:
        if self.writes and _overlap(arrays, [target for target, _ in self.writes]):
            self.flush_writes()

    def before_library_writes(self, arrays: Sequence[Any]) -> None:
        if arrays:
            self.before_library_reads(arrays)
            if self.writes and _overlap(arrays, _leaves(value for _, value in self.writes)):
                self.flush_writes()
            self.materialize(self._readers(arrays))

    def before_op_reads(self, array: Any) -> None:
        if any(not is_same_view(array, target) and _overlap([array], [target]) for target, _ in self.writes):
            self.flush_writes()

    def before_op_writes(self, array: Any) -> None:
        if self.writes:
            first = self.writes[0][0]
            if first.shape != array.shape or type(first) is not type(array) or len(self.writes) >= _MOST_OUTPUTS:
                self.flush_writes()
            self.before_op_reads(array)

    def read(self, array: Any) -> LazyValue:
        """`before_op_reads` must have been called."""
        for target, value in self.writes:
            if is_same_view(array, target):
                return value
        return leaf(array)

    def write(self, array: Any, value: LazyValue) -> None:
        """`before_op_writes` must have been called, and before the value's operands were read."""
        self.fast_arrays = None
        self.writes = [*(write for write in self.writes if not is_same_view(array, write[0])), (array, value)]

    def write_parts(self, targets: Sequence[Any], values: Sequence[LazyValue]) -> None:
        """Write to views of a new array. The writes must have been flushed before the values' operands were read."""
        self.fast_arrays = None
        for target, value in zip(targets, values):
            if self.writes and self.writes[0][0].shape != target.shape:
                self.flush_writes()
            self.writes.append((target, value))

    def _readers(self, arrays: Sequence[Any], stop: Container[LazyValue] = ()) -> list[Deferred]:
        return [each for each in self.alive() if _overlap(arrays, _leaves((each.value, each.mask), stop))]

    def sharing_work(self, value: LazyValue) -> list[Deferred]:
        """Before a value is computed, flush any write that it is made from, and find the arrays worth storing too."""
        if self.writes and not walk([value]).keys().isdisjoint(written for _, written in self.writes):
            self.flush_writes()
        if value.weight < _WORTH_STORING:
            return []
        needed = walk([value]).keys()
        arrays = ((each, walk([each.value])) for each in self.alive() if each.value)
        return [each for each, own in arrays if total_cost(needed & own) >= _WORTH_STORING]

    def materialize(self, arrays: Sequence[Deferred]) -> None:
        groups: dict[tuple[Any, ...], list[Deferred]] = {}
        for each in arrays:
            if each.mask is not None:
                self._select(each)
            if each.value is not None:
                groups.setdefault((each.meta.shape, *each.meta.axes, each.meta.library), []).append(each)
        # A smaller value may be part of a larger one, which then only has to load it.
        for group in sorted(groups.values(), key=lambda group: group[0].meta.size):
            for start in range(0, len(group), _MOST_OUTPUTS):
                some = group[start : start + _MOST_OUTPUTS]
                for each in some:
                    if each.array is None:
                        each.array = each.meta.new_array()
                self.run([each.value for each in some if each.value], [each.array for each in some])
                for each in some:
                    each.value = None

    def _select(self, selection: Deferred) -> None:
        """x[mask] is needed after all. Select from the leaves, so that the ops run only on the selected elements."""
        value, mask, library, dtype = selection.value, selection.mask, selection.meta.library, selection.meta.dtype
        assert value is not None and mask is not None
        if mask.op:
            self.run([mask], [library.empty(mask.shape, bool)])
        value = self.view_of(value, lambda array: library.asarray(array)[mask.array], library)
        if value.op is None or 0 in value.shape:
            selection.array = library.empty(value.shape, dtype) if value.op else library.ascontiguousarray(value.array)
            selection.value = None
        else:
            selection.meta, selection.value = dense_meta(library, dtype, value.shape), value
        selection.mask = None

    def view_of(self, value: LazyValue, view: ViewFunction, library: Any) -> LazyValue:
        """A view does not commute with a reduction, so the value's reductions are computed first."""
        for each in walk([value]):
            if each.op and each.op.reductions:
                self.run([each], [library.empty(each.shape, each.type)])
        return viewed(value, view)

    def run(self, values: Sequence[LazyValue], outs: Sequence[Any]) -> None:
        """Run one pass, after which each value is a leaf of its array."""
        self.passes_run += 1
        if self.on_pass:
            self.on_pass(values, outs)
        if passes.run(values, outs):
            self.new_passes += 1
            self.forget_checks()
        for value, out in zip(values, outs):
            value.op, value.args, value.array, value.weight = None, (), out, 0


pending = Pending()


def _leaves(values: Iterable[LazyValue | None], stop: Container[LazyValue] = ()) -> list[Any]:
    return [value.array for value in walk(filter(None, values), stop) if value.op is None]


def _overlap(some: Sequence[Any], others: Sequence[Any]) -> bool:
    return any(memory.may_overlap(a, b) for a, b in product(map(_addresses, some), map(_addresses, others)))


def _addresses(array: Any) -> Any:
    """A NumPy array at the same addresses, for NumPy's tests of overlap."""
    return array if type(array) is np.ndarray else cuda_arrays().CuPyArrays.addresses(array)
