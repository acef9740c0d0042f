"""Record reductions. One that gives a single number runs at once. Any other is deferred, so a row's passes fuse."""

from collections.abc import Callable
from math import prod
from operator import methodcaller
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from actkit.backends.task import evaluate_scalars
from actkit.fusion.lazy.deferred import Deferred, pending, real
from actkit.fusion.lazy.metadata import LARGE, NUMBER_FORMS, Form, Unfused, dense_form, form_like, tried
from actkit.fusion.lazy.recording import Options, Recipe, deferred, form_of, recorded, remembered, shape_of, whole
from actkit.fusion.lazy.values import Step
from actkit.fusion.numpy_ops import graphs
from actkit.ir import types
from actkit.ir.program import Program
from actkit.ir.types import DType
from actkit.trace.errors import TraceError
from actkit.trace.namespace import xp

_TOTALS = ("sum", "prod", "mean", "var", "std")
_SEARCHES = ("any", "all", "count_nonzero", "argmin", "argmax")
NAMES = (
    *_TOTALS,
    "min",
    "max",
    *(f"nan{name}" for name in (*_TOTALS, "min", "max")),
    "amin",
    "amax",
    "ptp",
    *_SEARCHES,
)
_KEYWORDS = frozenset({"axis", "dtype", "keepdims", "ddof", "initial", "ord"})
# On data that is already in memory, the library's own are as fast, and may stop early.
_FAST_IN_LIBRARY = ("sum", "mean", "min", "max", "amin", "amax", *_SEARCHES)


def reduce(name: str, function: Callable[..., Any], x: Any, /, *args: Any, where: Any = True, **keywords: Any) -> Any:
    positional = ("ord", "axis", "keepdims") if name == "norm" else ("axis",)
    if keywords.get("out", True) is None:
        del keywords["out"]
    if len(args) > len(positional) or keywords.keys() - _KEYWORDS or keywords.keys() & positional[: len(args)]:
        raise Unfused("it has arguments that are not fused")
    keywords |= zip(positional, args)
    operands = [whole(x), *([] if where is True else [whole(where)])]
    if form_of(operands[0]).size < LARGE:
        raise Unfused("it reduces a small array")
    if name in _FAST_IN_LIBRARY and where is True and _is_flat_and_real(operands[0], keywords):
        raise Unfused("there is nothing to fuse it with")
    found, counts, result, is_scalar = remembered(_recipe, name, function, Options(**keywords), *map(form_of, operands))
    value = recorded(found, [*operands, *counts])
    if result is found.form:
        return deferred(value, result)
    array = result.new_array()
    if result.shape:
        # It is a view of the result that keeps its axes, to which `[:, None]` then leads back.
        root = deferred(value, found.form, array=array.reshape(found.form.shape))
        return root.with_view(array, methodcaller("reshape", result.shape))
    pending.compute_reduction(value, array.reshape(found.form.shape), operands[0])
    return is_scalar(array[()]) if is_scalar else array


def _is_flat_and_real(x: Any, keywords: dict[str, Any]) -> bool:
    if (type(x) is Deferred and x.is_pending) or pending.writes or keywords.get("dtype") is not None:
        return False
    form = form_of(x)
    return (
        (keywords.get("axis") is None or len(form.shape) == 1) and form.is_c_contiguous and form.type != types.float16
    )


def average(function: Any, x: Any, /, axis: Any = None, weights: Any = None, **keywords: Any) -> Any:
    if weights is not None or keywords.keys() - {"keepdims"}:
        raise Unfused("it has weights")
    return reduce("mean", function, x, axis, **keywords)


def built_in(function: Any, x: Any, /) -> Any:
    """Python's own `min`, `max`, `any` or `all`, which would make an object of each element."""
    name, form = function.__name__, form_of(x := whole(x))
    if form.library is not np or len(form.shape) != 1:
        raise Unfused("it is given something other than a 1-D NumPy array")
    try:
        result = reduce(name, getattr(np, name), x)
    except Unfused:
        x = real(x)
        pending.before_library_reads([x])
        result = getattr(x, name)()
    if name in _SEARCHES:
        return bool(result)
    if form.dtype.kind == "f" and not abs(result) > 0:
        raise Unfused("Python's choice among NaNs and zeros depends on their order")
    return result


def _recipe(name: str, function: Any, options: Options, *forms: Form) -> tuple[Recipe, list[Any], Form, Any]:
    """Also the lengths that it divides by, the form of its result, and that result's class if it is a scalar."""
    form, keywords = forms[0], options.keywords
    if shape_of(forms) != form.shape or not form.shape or any(each.library is not form.library for each in forms):
        raise Unfused("its operands differ in shape or library")
    axis, ndim = keywords.get("axis"), len(form.shape)
    axes = tried(normalize_axis_tuple, range(ndim) if axis is None else axis, ndim)
    if not axes or keywords.get("ddof", 0) not in range(min(2, prod(form.shape[axis] for axis in axes))):
        raise Unfused("it has no axis, or too few degrees of freedom")
    x, *masks = (each.sample() for each in forms)
    sample = tried(function, x, **dict(zip(["where"], masks)), **keywords)
    kept = tuple(1 if axis in axes else length for axis, length in enumerate(form.shape))
    shape = kept if keywords.get("keepdims") else tuple(n for axis, n in enumerate(form.shape) if axis not in axes)
    scalar = None if type(sample) is form.library.ndarray else type(sample)
    result = form_like(form.library.asarray(sample), shape)

    of_terms, work = _types(name, form.type, result.type, keywords.get("dtype"))
    given = {key: value for key, value in keywords.items() if key != "dtype"} | {"keepdims": True}
    if "initial" in given:
        if type(given["initial"]) not in NUMBER_FORMS:
            raise Unfused("its initial value is not a number")
        given["initial"] = tried(np.array, given["initial"], result.dtype).item()
    try:
        formula = graphs.traced(
            lambda x, *masks: getattr(xp, name)(x, **dict(zip(["where"], masks)), **given),
            [(of_terms, ndim), *((types.bool_, len(each.shape)) for each in forms[1:])],
            work,
            result.type,
        )
    except (TraceError, TypeError, ValueError):
        raise Unfused("it has arguments that are not fused") from None
    counts = [each[()] for each in evaluate_scalars(formula, formula.counts([each.shape for each in forms]), [])]
    names = [*(each.type for each in forms), *(count.dtype.name for count in counts)]
    x, *others = graphs.inputs_of(names)
    arrays = [graphs.cast(x, of_terms, form.library), *others[: len(masks)]]
    program = Program.of([graphs.output_of(formula, others[len(masks) :], arrays)])
    in_graph = result if keywords.get("keepdims") else dense_form(form.library, result.dtype, kept, range(ndim))
    return Recipe(Step(program), in_graph, tuple(map(np.dtype, names)), False), counts, result, scalar


def _types(name: str, source: DType, result: DType, dtype: Any) -> tuple[DType, DType]:
    """That which the terms are converted to, and the working type."""
    if name in _SEARCHES:
        return source, source if source == types.float64 else types.float32
    if result == types.bool_ or (result.is_integer and name.removeprefix("nan") in ("mean", "var", "std")):
        if dtype is not None or name.removeprefix("nan") not in ("min", "max", "amin", "amax"):
            raise Unfused(f"it is not fused in {result}")
        return source, types.float32
    if result.is_integer and source.is_float:
        raise Unfused("it converts floats to integers")
    return result, graphs.working_type(result)
