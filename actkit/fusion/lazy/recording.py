"""What recording any step involves: reading its operands, finding its recipe, and placing its result."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple
from weakref import ref

import numpy as np

from actkit.fusion.capture import trials
from actkit.fusion.lazy import passes
from actkit.fusion.lazy.deferred import Deferred, Parts, is_same_view, pending
from actkit.fusion.lazy.metadata import (
    LARGE,
    LARGE_FOR,
    LIBRARIES,
    MOST_REMEMBERED,
    NUMBER_FORMS,
    Form,
    Unfused,
    form_of_array,
    is_being_captured,
    is_read_only,
)
from actkit.fusion.lazy.values import Step, Value, applied, cost_of, expanded, type_of, walk
from actkit.fusion.numpy_ops import graphs
from actkit.fusion.numpy_ops.operands import ATOMS, DTYPES, is_constant
from actkit.ir.node import Node
from actkit.ir.program import Program, Shape, broadcast
from actkit.ir.types import DType
from actkit.schedule import layout
from actkit.trace.errors import ONLY_ACTKIT, users_place

# A pass of this cost compiles in some tens of milliseconds. A longer chain, or an endless one, is cut here.
HEAVIEST = 384
# A call that needs more new passes than this has steps that do not repeat, and compiling would take over.
_MOST_NEW_PASSES = 48
MOST_REFERENCES = 512  # to deferred arrays, most of which have been dropped
_MOST_VIEWED = 2  # times its size, that a root's views may compute for themselves before it is computed and stored
_EQUAL_ONLY_IF_ALIKE = frozenset({int, bool, str, type, type(None)})  # unlike 0.0 and -0.0, or (1,) and (True,)
_LARGEST_EXACT_FLOAT = 2**53  # up to here, float64 holds every integer


class Recipe(NamedTuple):
    """How to record one function on operands of given forms."""

    step: Step
    form: Form  # of the result
    number_types: tuple[Any, ...]  # for each operand, the dtype that it is converted to if it is a Python number
    is_expanded: bool  # whether the step's own shape is less than the result's


_recipes: dict[tuple[Any, ...], Any] = {}


def remembered(make: Callable[..., Any], *key: Any) -> Any:
    """`make(*key)`. A refusal is remembered too."""
    try:
        found = _recipes.get((make, *key))
    except TypeError:
        raise Unfused("an argument is of a kind that is not fused") from None
    if found is None:
        if any(type(each) is Form and is_being_captured(each) for each in key):
            raise Unfused("it was first met while a CUDA graph was being captured")
        try:
            found = make(*key)
        except Unfused as refusal:
            found = str(refusal)
        if len(_recipes) >= MOST_REMEMBERED:
            _recipes.clear()
        _recipes[make, *key] = found
    if type(found) is str:
        raise Unfused(found)
    return found


class Options:
    """A call's arguments beside its operands, as a key. It tells 1 from 1.0 and True."""

    def __init__(self, /, *args: Any, **keywords: Any) -> None:
        self.args, self.keywords = args, keywords
        self._key = *keywords, *map(_key_of, (*args, *keywords.values()))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Options) and self._key == other._key


def _key_of(option: Any) -> Any:
    kind = type(option)
    if kind in _EQUAL_ONLY_IF_ALIKE or (kind in DTYPES and option.isbuiltin == 1):
        return kind, option
    if not is_constant(option):
        raise Unfused("an argument is of a kind that is not fused")
    return repr(option)


def is_large(operand: Any) -> bool:
    kind = type(operand)
    if kind is Deferred:
        return bool(operand.is_pending or is_large(operand.array))
    return kind in LARGE_FOR and bool(operand.size >= LARGE_FOR[kind])


def has_large(operands: Iterable[Any]) -> bool:
    """A list of arrays counts by its first."""
    for each in operands:
        kind = type(each)
        if kind in ATOMS:
            continue
        if kind is np.ndarray:
            if each.size >= LARGE:
                return True
        elif kind is Parts or is_large(each[0] if (kind is list or kind is tuple) and each else each):
            return True
    return False


def operand(value: Any) -> Any:
    """A list of numbers becomes the array that NumPy would make of it."""
    if type(value) in (list, tuple) and is_constant(value):
        try:
            return np.asarray(value)
        except ValueError:
            raise Unfused("a list is ragged") from None
    return value


def form_of(operand: Any) -> Form:
    kind = type(operand)
    if kind is Deferred:
        return operand.form if operand.is_pending else form_of_array(operand.array)
    if kind in LIBRARIES:
        return form_of_array(operand)
    if kind not in NUMBER_FORMS:
        raise Unfused(f"an operand is a {kind.__name__}")
    return NUMBER_FORMS[kind]


def whole(operand: Any) -> Any:
    """For a step that needs the true shape, which x[mask] has only once it is computed."""
    return operand.computed() if type(operand) is Deferred and operand.mask is not None else operand


def shape_of(forms: Sequence[Form]) -> Shape:
    try:
        return broadcast(form.shape for form in forms)
    except ValueError:
        raise Unfused("its shapes do not broadcast") from None


def recipe(build: Callable[..., Node], forms: Sequence[Form], types: Sequence[DType], result: Form) -> Recipe:
    """`build` gets a node for each operand, converted to the type that is given for it."""
    stored = [type if form.is_weak else form.type for form, type in zip(forms, types)]
    nodes = [graphs.cast(node, type, result.library) for node, type in zip(graphs.inputs_of(stored), types)]
    program = Program.of([output := build(*nodes)])
    assert output.type == result.type
    shape = program.shapes([form.shape for form in forms])[output]
    return Recipe(
        Step(program, len(nodes) == 1 and output is nodes[0]),
        result,
        tuple(map(np.dtype, stored)),
        shape != result.shape,
    )


def check_ready(library: Any) -> None:
    """These can change only while other code runs, and `pending` forgets them then."""
    if pending.new_passes >= _MOST_NEW_PASSES:
        raise Unfused(f"this call has already compiled {_MOST_NEW_PASSES} passes")
    if library not in pending.ready:
        if not {"ignore", "warn"}.issuperset(np.geterr().values()):
            raise Unfused("np.errstate asks for floating-point errors")
        if not passes.compiles(library):
            raise Unfused("the backend in use does not compile")
        pending.ready.add(library)
        pending.is_active = True


def values_of(operands: Sequence[Any], number_types: Sequence[Any]) -> list[Value]:
    while writes := pending.writes:
        for each in operands:
            if type(each) in LIBRARIES or (type(each) is Deferred and not each.is_pending):
                pending.before_reading(each.array if type(each) is Deferred else each)
        if pending.writes is writes:
            break
    return [*map(value_of, operands, number_types)]


def value_of(operand: Any, number_type: Any) -> Value:
    kind = type(operand)
    if kind is Deferred:
        if operand.value is not None:
            found: Value = operand.value
            return found
        if operand.root is not None and (viewed := _viewed(operand, operand.root)):
            return viewed
        operand = operand.array
    elif kind not in LIBRARIES:
        if kind is int and abs(operand) > _LARGEST_EXACT_FLOAT and number_type.kind not in "iu":
            raise Unfused(f"NumPy's functions differ in how they convert so large an integer to {number_type}")
        try:
            return Value(None, (), (), np.array(operand, number_type), 0)
        except (OverflowError, ValueError):
            raise Unfused(f"the number {operand!r} does not fit {number_type}") from None
    return pending.read(operand) if pending.writes else Value(None, (), operand.shape, operand, 0)


def _viewed(view: Deferred, root: Deferred) -> Value | None:
    """None once the root is computed, as the view then has real data."""
    if root.value is None:
        return None
    if view.form.shape == root.form.shape and is_same_view(view.array, root.array):
        return root.value
    if view.pushed and view.pushed[:2] == (root.value, pending.passes_run):  # a pass makes leaves of some values
        return view.pushed[2]
    root.viewed_size += view.form.size
    if root.viewed_size > _MOST_VIEWED * root.form.size or (root.value.step and root.value.step.program.reductions):
        pending.compute_all([root])
        return None
    value = expanded(pending.view_of(root.value, view.from_root, root.form.library), view.form.shape)
    view.pushed = root.value, pending.passes_run, value
    return value


def recorded(recipe: Recipe, operands: Sequence[Any]) -> Value:
    check_ready(recipe.form.library)
    return following(recipe, values_of(operands, recipe.number_types))


def following(recipe: Recipe, values: Sequence[Value]) -> Value:
    step, form, _, is_expanded = recipe
    if is_expanded:
        shapes = step.program.shapes([value.shape for value in values])
        value = expanded(applied(step, values, shapes[step.program.outputs[0]]), form.shape)
    else:
        value = applied(step, values, form.shape)
    if pending.trials and not step.is_conversion:
        trials.note_step()
    if pending.on_pass:
        value.place = users_place(ONLY_ACTKIT)
    return value


def converted(value: Value, form: Form) -> Value:
    """To the type of an array that it is written to."""
    if type_of(value) == form.type:
        return value
    return applied(remembered(_conversion, type_of(value), form.type, form.library), [value], value.shape)


def _conversion(source: DType, type: DType, library: Any) -> Step:
    return Step(Program.of([graphs.cast(graphs.inputs_of([source])[0], type, library)]))


def deferred(value: Value, form: Form, mask: Value | None = None, array: Any = None) -> Deferred:
    result = Deferred(form, value)
    result.mask, result.array = mask, array
    references = pending.arrays
    references.append(ref(result))
    if len(references) > MOST_REFERENCES:
        pending.alive()
    if value.weight > HEAVIEST and _is_heavy(value):
        pending.compute_all([result])
    return result


def _is_heavy(value: Value) -> bool:
    value.weight = cost_of(walk([value]))
    return value.weight > HEAVIEST


def writable(out: Any) -> Any:
    """Get ready to write to an array. Call this before reading the operands, and give the result to `assign`."""
    if type(out) is Deferred:
        if out.value is not None:
            return out
        out = out.computed()
    if type(out) not in LIBRARIES:
        raise Unfused(f"it writes to a {type(out).__name__}")
    if is_read_only(out) or (not out.flags.forc and layout.overlaps_itself(out.shape, out.strides, out.itemsize)):
        raise Unfused("it writes to an array that is read-only or broadcast")
    if not out.ndim:
        raise Unfused("it writes to a 0-d array")
    pending.before_writing(out)
    return out


def assign(out: Any, value: Value) -> None:
    """The value has the array's type and shape."""
    if type(out) is Deferred and out.value is not None:
        out.value = value
        if value.weight > HEAVIEST and _is_heavy(value):
            pending.compute_all([out])
        return
    if type(out) is Deferred:  # reading the operands has computed it, so `writable` did not make room for this write
        _reader = deferred(value, out.form)  # while it lives, no pending write can change the value's leaves
        pending.before_writing(out := out.array)
    pending.write(out, value)
    if value.weight > HEAVIEST and _is_heavy(value):
        pending.settle()
