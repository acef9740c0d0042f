"""Record the usual step with as little Python as can be: each call or look-up here is a twentieth of its time.

That step is an operator or a ufunc, on Python numbers and whole NumPy arrays, which elementwise.py has recorded before
on the same forms. Anything else gives None, and goes the general way.
"""

from typing import Any
from weakref import ref

import numpy as np
from numpy import array, ndarray  # Python is slow to find an attribute of a module that has a __getattr__

from actkit.fusion.lazy.deferred import Deferred, pending
from actkit.fusion.lazy.metadata import MOST_REMEMBERED, NUMBER_FORMS, Form, Unfused, known_forms
from actkit.fusion.lazy.recording import HEAVIEST, MOST_REFERENCES, Recipe, check_ready
from actkit.fusion.lazy.values import Value

_ABSENT, _UNKNOWN, _new = object(), object(), object.__new__
_recipes: dict[tuple[Any, ...], tuple[Any, ...]] = {}


def remember(function: Any, forms: list[Form], recipe: Recipe, in_place: bool = False) -> None:
    """`in_place` says that the result replaces the first operand, whose form it has."""
    if len(forms) <= 2 and not recipe.is_expanded and recipe.form.library is np:
        if len(_recipes) >= MOST_REMEMBERED:
            _recipes.clear()
        _recipes[function, *forms, *[None] * (2 - len(forms))] = recipe.step, recipe.form, recipe.number_types, in_place


def record(function: Any, a: Any, b: Any = _ABSENT) -> Any:
    first: Any
    second: Any
    if type(a) is Deferred:
        if (x := a.value) is None or a.mask is not None:
            return None
        first = a.form
    elif type(a) is ndarray:
        x, first = None, known_forms.get((np, id(a.dtype), a.shape, a.strides))
    else:
        x, first = None, NUMBER_FORMS.get(type(a))
    if type(b) is Deferred:
        if (y := b.value) is None or b.mask is not None:
            return None
        second = b.form
    elif type(b) is ndarray:
        y, second = None, known_forms.get((np, id(b.dtype), b.shape, b.strides)) or _UNKNOWN
    else:
        y, second = None, None if b is _ABSENT else NUMBER_FORMS.get(type(b)) or _UNKNOWN
    if (found := _recipes.get((function, first, second))) is None or (
        references := pending.quick_arrays or _ready()
    ) is None:
        return None

    step, form, number_types, in_place = found
    try:
        args = (
            (x or _leaf(a, first.shape, number_types[0]),)
            if second is None
            else (x or _leaf(a, first.shape, number_types[0]), y or _leaf(b, second.shape, number_types[1]))
        )
    except (OverflowError, ValueError):
        return None
    value = _new(Value)  # twice as fast as a call of the class
    value.step, value.args, value.shape, value.array = step, args, form.shape, None
    value.weight = step.cost + (x.weight if x else 0) + (y.weight if y else 0)
    if value.weight > HEAVIEST or len(references) >= MOST_REFERENCES or (in_place and x is None):
        return None
    if in_place:
        a.value = value
        return a
    result = _new(Deferred)
    result.form, result.value = form, value
    references.append(ref(result))
    return result


def _leaf(x: Any, shape: tuple[int, ...], number_type: Any) -> Value:
    leaf = _new(Value)
    leaf.array = x if type(x) is ndarray else array(x, number_type)
    leaf.step, leaf.args, leaf.shape, leaf.weight = None, (), shape, 0
    return leaf


def _ready() -> list[Any] | None:
    """A real operand might be the target of a pending write, and trials and `explain` must see each step."""
    if pending.writes or pending.trials or pending.on_pass:
        return None
    try:
        check_ready(np)
    except Unfused:
        return None
    pending.quick_arrays = pending.arrays
    return pending.arrays
