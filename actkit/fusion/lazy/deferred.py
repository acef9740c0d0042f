"""Deferred arrays and pending writes, and the rules for when each must be computed.

A leaf stands for what its memory holds now, before any pending write. Three rules keep that true:

- Before a write reaches memory, each live deferred array that reads that memory is computed.
- A step that reads a pending write's very target takes its value. Any other overlap first settles the writes.
- Before code runs that might read or write anything, everything is finished.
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
from actkit.fusion.lazy.metadata import LARGE, Form, address_of, addresses, dense_form, form_of_array
from actkit.fusion.lazy.values import Value, View, cost_of, leaf, viewed, walk
from actkit.schedule import memory
from actkit.schedule.layout import broadcast_strides

# Storing a value and loading it again takes about as long as one exp. Costlier work is not done twice.
_WORTH_STORING = 20
_MOST_BYTES_IN_CACHE, _WORTH_A_TEMPORARY = 1 << 23, 128  # a larger array costs page faults and memory too
_MOST_OUTPUTS = 8  # of one pass; a core can follow only so many streams through memory

# What holds a deferred array, beside the expression that is being evaluated.
NOBODY, VARIABLE, FORMER_VARIABLE = range(3)  # the last has been cleared, but would hold it in the plain function


class Deferred:
    """Stands for an array whose data may not be computed yet. It lives only in the local variables of hooked code.

    Should other code find one, as a debugger can, it acts as its array.
    """

    # These defaults are the class's, which makes a new one quicker.
    array: Any = None  # allocated when it is computed, or before that for the sake of a view
    holder = NOBODY
    mask: Value | None = None  # in x[mask]; `value` and `form` are then those for all of x
    viewed_size = 0  # how many of its elements its views have computed for themselves
    root: Deferred | None = None  # in a view, the array that owns the memory
    from_root: View  # from the root's array to this one
    # From when this view was last read: the root's value, the number of passes run by then, and the view's own value.
    pushed: tuple[Value, int, Value] | None = None

    def __init__(self, form: Form, value: Value | None) -> None:
        self.form = form
        self.value = value  # None once it is computed, and in a view

    @property
    def is_pending(self) -> bool:
        return (self if self.root is None else self.root).value is not None

    def computed(self) -> Any:
        """The real array."""
        root = self if self.root is None else self.root
        if root.value is not None:
            pending.compute(root)
        return self.array

    def with_view(self, array: Any, view: View) -> Deferred:
        """`array` is that view of this root's array."""
        result = Deferred(form_of_array(array), None)
        result.array, result.root, result.from_root = array, self, view
        return result

    def _for_other_code(self) -> Any:
        pending.finish()
        return self.array

    def __array__(self, *args: Any, **keywords: Any) -> Any:
        return self._for_other_code().__array__(*args, **keywords)


def _acting_as_array(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Deferred, *args: Any) -> Any:
        operands = [self._for_other_code(), *map(real, args)]
        return function(*(operands[::-1] if reflected else operands))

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


class Parts:
    """A list or tuple with deferred arrays, as in `np.stack([r, g])` or `return r, g`. No user's variable has one."""

    def __init__(self, items: list[Any] | tuple[Any, ...]) -> None:
        self.items = items


STAND_INS = frozenset({Deferred, Parts})


def held(value: Any) -> Any:
    """It is being assigned to a local variable."""
    if type(value) is Deferred:
        value.holder = VARIABLE
    return real(value) if type(value) is Parts else value


def real(value: Any) -> Any:
    """What the plain function would have here."""
    if type(value) is Deferred:
        return value.computed()
    return type(value.items)(map(real, value.items)) if type(value) is Parts else value


class Write(NamedTuple):
    target: Any
    value: Value


class Pending:
    """All that one thread has put off."""

    def __init__(self) -> None:
        self.arrays: list[ref[Deferred]] = []  # a deferred array that is dropped is never computed
        self.writes: list[Write] = []  # to arrays of one shape that do not overlap, so one pass can do them all
        self.is_active = False  # if not, there is nothing to finish or forget
        self.ready: set[Any] = set()  # the libraries found fit for deferring, since other code last ran
        self.quick_arrays: list[ref[Deferred]] | None = None  # the same list, while quick.py may add to it
        self.trials: dict[int, dict[Any, Any]] = {}  # see trials.py
        self.kept: list[Any] = []  # the latest unfused call's arguments that NumPy must not take for temporaries
        self.passes_run = 0
        self.new_passes = 0  # that this call has had compiled
        self.on_pass: Callable[[Sequence[Value], Sequence[Any]], None] | None = None  # set by `explain`
        self.on_unfused: Callable[[str], None] | None = None

    def alive(self) -> list[Deferred]:
        found = [each for reference in self.arrays if (each := reference()) is not None and each.value is not None]
        self.arrays[:] = map(ref, found)
        return found

    def finish(self) -> None:
        """Leave nothing pending."""
        if self.is_active:
            self.settle()
            if alive := self.alive():
                self.compute_all(alive)
            self.arrays, self.is_active = [], False
            self.forget_checks()

    def abandon(self) -> None:
        """Finishing has failed. A later call must not do the rest, as the arrays may have other uses by then."""
        self.arrays, self.writes, self.is_active = [], [], False
        self.forget_checks()

    def forget_checks(self) -> None:
        self.ready.clear()
        self.quick_arrays = None

    def has_work(self) -> bool:
        return bool(self.writes or self.alive())

    def before_library_reads(self, arrays: Sequence[Any]) -> None:
        if self.writes and _overlap(arrays, [write.target for write in self.writes]):
            self.settle()

    def before_library_writes(self, arrays: Sequence[Any]) -> None:
        if not arrays:
            return
        self.before_library_reads(arrays)
        if self.writes and _overlap(arrays, _leaves(write.value for write in self.writes)):
            self.settle()
        self.compute_all(self._readers(arrays))

    def settle(self) -> None:
        """Do the pending writes."""
        if not self.writes:
            return
        targets, values = zip(*self.writes)
        if readers := self._readers(targets, values):
            self.compute_all(readers)
        self.writes = []
        self._run(values, targets)

    def compute(self, wanted: Deferred) -> None:
        """With it go the live arrays that share costly work with it."""
        assert wanted.value is not None
        needed = walk([wanted.value])
        if any(write.value in needed for write in self.writes):
            self.settle()
        together = self.sharing_work(needed)
        if wanted.form.size < LARGE:  # other reductions of this shape are likely to read the same data
            together += [each for each in self.alive() if each.form.shape == wanted.form.shape]
        together = [each for each in dict(zip(map(id, together), together)).values() if each is not wanted]
        self.compute_all([wanted, *together] if wanted.value is not None else together)

    def sharing_work(self, needed: dict[Value, None]) -> list[Deferred]:
        if cost_of(needed) < _WORTH_STORING:
            return []
        return [
            each
            for each in self.alive()
            if each.value and cost_of(filter(needed.__contains__, walk([each.value]))) >= _worth_storing(each.form)
        ]

    def compute_reduction(self, value: Value, out: Any, operand: Any) -> None:
        """One that is needed at once. Its operand is still alive, but is of no more use unless a variable holds it."""
        needed = walk([value])
        if any(write.value in needed for write in self.writes):
            self.settle()
        spent = (operand, operand.root) if type(operand) is Deferred and operand.holder != VARIABLE else ()
        sharing = self.sharing_work(walk([value]))
        self.compute_all([each for each in sharing if each.holder == VARIABLE or not any(each is x for x in spent)])
        self._run([value], [out])

    def compute_apart(self, value: Value, library: Any) -> None:
        """Into memory that only other values can read."""
        assert value.step is not None
        self._run([value], [library.empty(value.shape, value.step.type)])

    def before_reading(self, array: Any) -> None:
        for write in self.writes:
            if not is_same_view(array, write.target) and _overlap([array], [write.target]):
                return self.settle()

    def before_writing(self, array: Any) -> None:
        if (
            self.writes
            and (self.writes[0].target.shape != array.shape or type(self.writes[0].target) is not type(array))
        ) or len(self.writes) >= _MOST_OUTPUTS:
            self.settle()
        self.before_reading(array)

    def read(self, array: Any) -> Value:
        """`before_reading` must have been called."""
        for write in self.writes:
            if is_same_view(array, write.target):
                return write.value
        return leaf(array)

    def write(self, array: Any, value: Value) -> None:
        """`before_writing` must have been called, and before the value's operands were read."""
        self.quick_arrays = None
        self.writes = [*(write for write in self.writes if not is_same_view(array, write.target)), Write(array, value)]

    def write_parts(self, targets: Sequence[Any], values: Sequence[Value]) -> None:
        """To views of a new array. The writes must have been settled before the values' operands were read."""
        self.quick_arrays = None
        for target, value in zip(targets, values):
            if self.writes and self.writes[0].target.shape != target.shape:
                self.settle()
            self.writes.append(Write(target, value))

    def _readers(self, arrays: Sequence[Any], written: Iterable[Value] = ()) -> list[Deferred]:
        """The written values do not count: they are about to become leaves of their targets."""
        stop = set(written)
        return [each for each in self.alive() if _overlap(arrays, _leaves((each.value, each.mask), stop))]

    def compute_all(self, arrays: Sequence[Deferred]) -> None:
        groups: dict[tuple[Any, ...], list[Deferred]] = {}
        for each in arrays:
            if each.mask is not None:
                self._select(each)
            if each.value is not None:
                groups.setdefault((each.form.size, each.form.shape, *each.form.axes, each.form.library), []).append(
                    each
                )
        # A smaller value may be part of a larger one, which then only has to load it.
        for _, group in sorted(groups.items(), key=lambda item: item[0][0]):
            for start in range(0, len(group), _MOST_OUTPUTS):
                some = group[start : start + _MOST_OUTPUTS]
                for each in some:
                    if each.array is None:
                        each.array = each.form.new_array()
                self._run([each.value for each in some if each.value], [each.array for each in some])
                for each in some:
                    each.value = None

    def _select(self, selection: Deferred) -> None:
        """x[mask] is needed after all: select from the leaves, and leave the steps for the selected elements."""
        value, mask, library = selection.value, selection.mask, selection.form.library
        assert value is not None and mask is not None
        if mask.step:
            self.compute_apart(mask, library)
        is_leaf, chosen = value.step is None, mask.array
        value = self.view_of(value, lambda array: library.asarray(array)[chosen], library)
        if is_leaf or 0 in value.shape:
            selection.array = (
                library.ascontiguousarray(value.array) if is_leaf else library.empty(value.shape, selection.form.dtype)
            )
            selection.value = selection.mask = None
            return
        selection.form = dense_form(library, selection.form.dtype, value.shape, range(len(value.shape)))
        selection.value, selection.mask = value, None

    def view_of(self, value: Value, view: View, library: Any) -> Value:
        for each in walk([value]):
            if each.step and each.step.program.reductions:
                self.compute_apart(each, library)
        return viewed(value, view)

    def _run(self, values: Sequence[Value], outs: Sequence[Any]) -> None:
        if self.on_pass:
            self.on_pass(values, outs)
        self.passes_run += 1
        if passes.run(values, outs):
            self.new_passes += 1
            self.forget_checks()
        for value, out in zip(values, outs):
            value.become_leaf(out)


class _OfEachThread(threading.local, Pending):
    pass


pending = _OfEachThread()


def _worth_storing(form: Form) -> int:
    return _WORTH_STORING if form.size * form.dtype.itemsize <= _MOST_BYTES_IN_CACHE else _WORTH_A_TEMPORARY


def _leaves(values: Iterable[Value | None], stop: Container[Value] = ()) -> list[Any]:
    return [value.array for value in walk(filter(None, values), stop) if value.step is None]


def _overlap(some: Sequence[Any], others: Sequence[Any]) -> bool:
    return any(memory.may_overlap(a, b) for a, b in product(map(addresses, some), map(addresses, others)))


def is_same_view(a: Any, b: Any) -> bool:
    return a is b or (
        (a.shape, a.dtype, type(a)) == (b.shape, b.dtype, type(b))
        and (a.strides == b.strides or broadcast_strides(a, a.ndim) == broadcast_strides(b, b.ndim))
        and address_of(a) == address_of(b)
    )
