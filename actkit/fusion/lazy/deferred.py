"""Deferred arrays and pending writes, and the rules for when each must be materialized.

An op gives a deferred array, or a pending write if its target is a concrete array. A leaf stands for what its memory
holds now, before any pending write. Three rules keep that true:

- Before a write reaches memory, each live deferred array that reads that memory is materialized.
- An op that reads a pending write's very target takes its value. Any other overlap flushes the writes first.
- Before code runs that might read or write anything, everything is flushed.

Leaves and pending writes keep their arrays alive. One that nothing else refers to is *dead*: the plain function would
have freed it. Before anything is allocated, dead arrays that add up to much are freed by running what uses them.
"""

from __future__ import annotations

import operator
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Container, Sequence
from functools import partial
from itertools import product
from math import prod
from typing import Any, NamedTuple
from weakref import getweakrefcount, ref

import numpy as np

from actkit.fusion.lazy import inexact, metadata, passes
from actkit.fusion.lazy.choices import PRODUCT, Choices
from actkit.fusion.lazy.metadata import (
    LIBRARIES,
    ArrayMeta,
    array_meta,
    dense_meta,
    is_external,
    is_same_view,
    kept_bytes,
)
from actkit.fusion.lazy.profile import Profile
from actkit.fusion.lazy.values import WORTH_STORING, LazyValue, ViewFunction, leaves, total_cost, viewed, walk
from actkit.ir.program import Shape
from actkit.schedule import memory

_MOST_OUTPUTS = 8  # of one pass; a core can follow only so many streams through memory
# A call that needs more kinds of pass than this has ops that do not repeat, and compiling would dominate its time.
MOST_PASSES = 48
_MOST_DEAD_BYTES = 1 << 23

# What holds a deferred array, beside the expression that is being evaluated.
NOBODY, VARIABLE, FORMER_VARIABLE = range(3)  # the last has been cleared, but would hold it in the plain function


class Deferred:
    """Stands for an array whose data may not be computed yet. It lives only in the local variables of hooked code.

    Should other code find one, as a debugger can, it acts as its array.
    """

    # Defaults on the class make a new instance quicker to create.
    array: Any = None  # allocated when it is materialized, or before that for the sake of a view
    holder = NOBODY
    mask: LazyValue | None = None  # set in a selection, x[mask], whose other attributes are those for all of x
    viewed_size = 0  # how many of its elements its views have computed for themselves
    root: Deferred | None = None  # in a view, the array that owns the memory
    from_root: ViewFunction  # gives this array from the root's
    # When this view was last read: the root's value, the number of passes run by then, and the view's own value.
    last_read: tuple[ref[LazyValue], int, ref[LazyValue]] | None = None

    def __init__(self, meta: ArrayMeta, lengths: Shape, value: LazyValue | None) -> None:
        self.meta, self.lengths = meta, lengths  # `shape`, like all of an array's attributes, would flush
        self.value = value  # None once it is materialized, and in a view

    @property
    def is_pending(self) -> bool:
        return (self if self.root is None else self.root).value is not None

    def materialize(self) -> Any:
        """Returns the concrete array. The live arrays that share costly work with it are materialized too."""
        root = self if self.root is None else self.root
        if root.value is not None:
            pending.materialize([root, *[each for each in pending.sharing_work(root.value) if each is not root]])
        return self.array

    def with_view(self, array: Any, view: ViewFunction) -> Deferred:
        """`array` must be that view of this root's array."""
        result = Deferred(array_meta(array), array.shape, None)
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

    specialization: Any = None  # that of the innermost fused call with hooks; see running.py

    def __init__(self) -> None:
        self.calls: list[Any] = []  # for each fused call, from the outermost on, the settings that it will restore
        self.scale = 1  # the size of the last one's largest argument
        self.is_exact_only = False  # whether only the ops that have NumPy's bits may be deferred
        self.is_fast = False  # whether one of the calls has `precision="fast"`
        self.profile: Profile | None = None
        self.choices = Choices()  # whose bits each inexact function has in this call
        self.passes = frozenset[passes.Pass]()  # those that this call has run
        self.passes_run = 0
        self.reset()

    def reset(self) -> None:
        self.arrays: list[ref[Deferred]] = []  # a deferred array that is dropped is never computed
        # The targets have one shape and do not overlap, so one pass can write them all.
        self.writes: list[tuple[Any, LazyValue]] = []
        self.ready: Any = None  # the library last found fit for deferring; None if there is nothing to flush or forget
        self.idle_statements = 0  # how many have run with hooks since an op was recorded
        self.leaf_bytes = 0  # an upper bound on the memory that leaves and writes keep alive

    def forget_checks(self) -> None:
        self.ready = self.ready and True  # which is no library

    def alive(self) -> list[Deferred]:
        found = [each for reference in self.arrays if (each := reference()) is not None and each.value is not None]
        self.arrays[:] = map(ref, found)
        return found

    def is_busy(self) -> bool:
        references = self.arrays
        while references and ((last := references[-1]()) is None or last.value is None):
            del references[-1]
        return bool(references or self.writes)

    def flush(self, wanted: list[Deferred] | None = None) -> None:
        """Leave nothing pending. If some arrays are `wanted`, all the others are dropped."""
        if self.ready:
            if wanted is not None:
                self.arrays = [*map(ref, wanted)]
            if self.writes:
                self.flush_writes()
            if self.arrays:
                self.materialize(wanted or self.alive())
            self.reset()

    def flush_early(self) -> None:
        """Flush only to spare the hooks of the code that follows."""
        if self.ready:
            values = [*(value for _, value in self.writes), *(v for x in self.alive() for v in (x.value, x.mask) if v)]
            self.before_early_pass(values)
            self.flush()

    def flush_writes(self) -> None:
        if self.writes:
            targets, values = zip(*self.writes)
            # The written values are about to become leaves of their targets, so reading them is no conflict.
            if self.arrays:
                self.materialize(self._readers(targets, set(values)))
            self.writes = []
            self.run(values, targets)

    def before_library_reads(self, arrays: Sequence[Any]) -> None:
        if self.writes and _overlap(arrays, [target for target, _ in self.writes]):
            self.flush_writes()

    def before_library_writes(self, arrays: Sequence[Any]) -> None:
        if arrays:
            self.before_library_reads(arrays)
            if self.writes and _overlap(arrays, leaves(value for _, value in self.writes)):
                self.flush_writes()
            self.materialize(self._readers(arrays))

    def before_op_reads(self, array: Any) -> None:
        if any(_overlap([array], [target]) and not is_same_view(array, target) for target, _ in self.writes):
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
        self.leaf_bytes += kept_bytes(array)
        return LazyValue(None, (), array.shape, array, 0)

    def write(self, array: Any, value: LazyValue) -> None:
        """`before_op_writes` must have been called, and before the value's operands were read."""
        self.leaf_bytes += kept_bytes(array)
        self.writes = [*(write for write in self.writes if not is_same_view(array, write[0])), (array, value)]

    def write_parts(self, targets: Sequence[Any], values: Sequence[LazyValue]) -> None:
        """Write to views of a new array. The writes must have been flushed before the values' operands were read."""
        for target, value in zip(targets, values):
            if self.writes and self.writes[0][0].shape != target.shape:
                self.flush_writes()
            self.leaf_bytes += target.nbytes
            self.writes.append((target, value))

    def _readers(self, arrays: Sequence[Any], stop: Container[LazyValue] = ()) -> list[Deferred]:
        return [each for each in self.alive() if _overlap(arrays, leaves((each.value, each.mask), stop))]

    def sharing_work(self, value: LazyValue) -> list[Deferred]:
        """Before a value is computed, flush any write that it is made from, and find the arrays worth storing too."""
        if self.writes and not walk([value]).keys().isdisjoint(written for _, written in self.writes):
            self.flush_writes()
        if value.weight < WORTH_STORING:
            return []
        needed = walk([value]).keys()
        arrays = ((each, walk([each.value])) for each in self.alive() if each.value)
        return [each for each, own in arrays if total_cost(needed & own) >= WORTH_STORING]

    def materialize(self, arrays: Sequence[Deferred]) -> None:
        if self.leaf_bytes > _MOST_DEAD_BYTES and arrays:
            self.free_dead(may_write=False)
        if len(arrays) == 1 and arrays[0].mask is None:
            return self._store(arrays)
        groups: dict[tuple[Any, ...], list[Deferred]] = {}
        for each in arrays:
            if each.mask is not None:
                self._select(each)
            if each.value is not None:
                key = prod(each.lengths), each.lengths, each.meta.axes, id(each.meta.library)
                groups.setdefault(key, []).append(each)
        for key in sorted(groups):  # a smaller value may be part of a larger one, which then only has to load it
            for start in range(0, len(groups[key]), _MOST_OUTPUTS):
                self._store(groups[key][start : start + _MOST_OUTPUTS])

    def _store(self, arrays: Sequence[Deferred]) -> None:
        values, outs = [], []
        for each in arrays:
            if each.value is not None:
                if each.array is None:
                    each.array = each.meta.new_array(each.lengths)
                values.append(each.value)
                outs.append(each.array)
        if values:
            self.run(values, outs)
        for each in arrays:
            each.value = None

    def free_dead(self, may_write: bool) -> None:
        """Each reader gets a pass of its own. It reuses a dead array if it can, as NumPy would a temporary."""
        dead = self._dead() if self.leaf_bytes > _MOST_DEAD_BYTES else {}
        if sum(dead.values()) <= _MOST_DEAD_BYTES:
            return
        leaf_bytes, self.leaf_bytes = self.leaf_bytes, 0  # so that this is not entered again
        # They are found anew after each pass, since a new array may take the identity of one that it has freed.
        if may_write and _includes(dead, self._kept(())):
            self.flush_writes()
            dead = self._dead()
        for each in self.alive():
            if _includes(dead, leaves((each.value, each.mask))):
                each.array = self._spare_array(each, dead) if each.array is None else each.array
                self.materialize([each])
                dead = self._dead()
        self.leaf_bytes = leaf_bytes

    def _kept(self, arrays: Sequence[Deferred]) -> list[Any]:
        """An array for each reference that these and the pending writes hold."""
        values = [*(value for _, value in self.writes), *(v for each in arrays for v in (each.value, each.mask))]
        return [*leaves(values), *(target for target, _ in self.writes)]

    def _dead(self) -> dict[int, int]:
        """The size of each, by identity. Only `_kept`, and dead views, refer to one."""
        arrays = self._kept(self.alive())
        holders, dead = Counter(map(id, arrays)), {}
        arrays = [*{id(each): each for each in _with_bases(arrays)}.values(), np.empty(0)]
        counts = [*map(sys.getrefcount, arrays)]  # the last is that of an array which nothing else holds
        for array, count in sorted(zip(arrays, counts), key=lambda pair: pair[0].base is None):
            if count - counts[-1] == holders[id(array)]:
                holders[id(array.base)] += 1
                if array.ndim and type(array.base) is not type(array):
                    dead[id(array)] = kept_bytes(array)
        return dead

    def _spare_array(self, reader: Deferred, dead: Container[int]) -> Any:
        """A dead array that is just like the reader's own array would be, and that nothing else will read. Or None."""
        for array in leaves([reader.value]) if reader.mask is None and not self.writes else ():
            is_alike = id(array) in dead and array.shape == reader.lengths and array_meta(array) is reader.meta
            is_free = is_alike and type(array) is np.ndarray and array.flags.owndata and not getweakrefcount(array)
            if is_free and array.flags.writeable and len(self._readers([array])) == 1:
                return array
        return None

    def _select(self, selection: Deferred) -> None:
        """x[mask] is needed after all. Select from the leaves, so that the ops run only on the selected elements."""
        value, mask, library, dtype = selection.value, selection.mask, selection.meta.library, selection.meta.dtype
        assert value is not None and mask is not None
        self.computed(library, mask)
        value = self.view_of(value, lambda array: library.asarray(array)[mask.array], library)
        if value.op is None or 0 in value.shape:
            selection.array = library.empty(value.shape, dtype) if value.op else library.ascontiguousarray(value.array)
            selection.value = None
        else:
            selection.meta, selection.value = dense_meta(library, dtype, value.shape), value
        selection.mask, selection.lengths = None, value.shape

    def view_of(self, value: LazyValue, view: ViewFunction, library: Any) -> LazyValue:
        """A view commutes only with element-wise ops, so the value's others are computed first."""
        for each in walk([value]):
            if each.op and each.op.expand:  # what comes after the view may round it
                inexact.delegate(each, {PRODUCT}, partial(self.computed, library))
            elif each.op and not each.op.is_elementwise:
                self.computed(library, each)
        return viewed(value, view)

    def computed(self, library: Any, value: LazyValue, meta: ArrayMeta | None = None) -> Any:
        """The value's array. If it has none yet, that is made in the order of `meta`, or else in C order."""
        if value.op:
            self.run([value], [meta.new_array(value.shape) if meta else library.empty(value.shape, value.type)])
        return value.array

    def run(self, values: Sequence[LazyValue], outs: Sequence[Any]) -> None:
        """Run one pass, after which each value is a leaf of its array."""
        found, arrays = passes.find(values, type(outs[0]), self.is_fast)
        if found.functions and self._choose_bits(found, values, outs):
            if values[0].array is outs[0] and len(values) == 1:
                return
            found, arrays = passes.find(values, type(outs[0]), self.is_fast)
        self.passes_run += 1
        self.passes |= {found}
        if len(self.passes) >= MOST_PASSES:
            self.forget_checks()
        if self.profile:
            self.profile.pass_(found, values, outs)
        found.launch(arrays, outs)
        for value, out in zip(values, outs):
            value.become_leaf(out)

    def before_rounding(self, value: LazyValue) -> None:
        for each in () if self.is_fast else walk([value]):
            if each.op and each.op.function:
                self.choices.before_rounding(each.op.function)

    def before_early_pass(self, values: Sequence[LazyValue]) -> None:
        """A pass that runs early for speed's sake must not choose actkit's bits, as its results may yet be rounded."""
        for each in () if self.is_fast else walk(values):
            if each.op and each.op.function and self.choices.before_rounding(each.op.function) and self.profile:
                self.profile.unpin(each)

    def _choose_bits(self, found: passes.Pass, values: Sequence[LazyValue], outs: Sequence[Any]) -> bool:
        """See choices.py. Returns whether the values have changed."""
        of_library = {each for each in found.functions if not self.choices.before_pass(each, self.is_fast)}
        if not (of_library or PRODUCT in found.functions):
            return False
        if of_library and self.profile:
            self.profile.unfused(f"{' and '.join(sorted(of_library))} must have the library's own last bits")
        computed, op = partial(self.computed, LIBRARIES[type(outs[0])]), values[0].op
        if op and op.expand and len(values) == 1 and not of_library:
            op.expand(values[0], outs[0])
        for value in values:
            inexact.delegate(value, of_library, computed)
        return True


pending = Pending()
if hasattr(os, "register_at_fork"):  # a worker process that is forked in a call never leaves that call
    os.register_at_fork(after_in_child=partial(Pending.__init__, pending))


def _includes(identities: Container[int], arrays: list[Any]) -> bool:
    return any(id(each) in identities for each in _with_bases(arrays))


def _with_bases(arrays: list[Any]) -> list[Any]:
    return [*arrays, *(each.base for each in arrays if type(each.base) is type(each))]


def _overlap(some: Sequence[Any], others: Sequence[Any]) -> bool:
    if any(map(is_external, some)) and any(map(is_external, others)):
        return True
    return any(memory.may_overlap(a, b) for a, b in product(map(_addresses, some), map(_addresses, others)))


def _addresses(array: Any) -> Any:
    """A NumPy array at the same addresses, for NumPy's tests of overlap."""
    return array if type(array) is np.ndarray else metadata.cuda_arrays().CuPyArrays.addresses(array)
