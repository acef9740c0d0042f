"""Record reductions. One that gives a single number runs at once. Any other is deferred, so a row's passes fuse."""

import sys
from collections.abc import Callable
from math import prod
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from actkit.fusion.lazy.deferred import VARIABLE, Deferred, concrete, pending
from actkit.fusion.lazy.metadata import LARGE, NUMBER_METAS, ArrayMeta, Unfused, dense_meta
from actkit.fusion.lazy.passes import inlined
from actkit.fusion.lazy.profile import SITES
from actkit.fusion.lazy.recording import deferred, raises_warnings
from actkit.fusion.lazy.values import LazyOp, walk
from actkit.fusion.numpy_ops import graphs
from actkit.fusion.numpy_ops.operands import meta_of, shape_of, unmasked
from actkit.fusion.numpy_ops.templates import OpTemplate, StaticArgs, broadcast_shape, cached, result_meta, tried
from actkit.ir import types
from actkit.ir.types import DType
from actkit.trace.errors import TraceError
from actkit.trace.namespace import xp

_WITH_NAN_VARIANT = ("sum", "prod", "mean", "var", "std", "min", "max")
_COMPARING = ("any", "all", "count_nonzero", "argmin", "argmax")  # their terms are not converted to the result's type
NAMES = (*_WITH_NAN_VARIANT, *(f"nan{name}" for name in _WITH_NAN_VARIANT), "amin", "amax", "ptp", *_COMPARING)
_KEYWORDS = frozenset({"axis", "dtype", "keepdims", "ddof", "initial", "ord"})
# On contiguous data that is already in memory, the library's own are as fast, and may stop early.
_ONE_LOOP = ("sum", "mean", "min", "max", "amin", "amax", "nanmin", "nanmax")
_FAST_IN_LIBRARY = (*_ONE_LOOP, "norm", *_COMPARING)
_PRODUCTS = ("prod", "nanprod")
_QUICK_ON_FLOATS = (*_ONE_LOOP, *_PRODUCTS, "var", "std")
SHORT_ROW = 32  # NumPy starts a loop for each row, which takes longer than summing this many
LONG_ROW = 512  # from this length on, it combines whole rows at the speed of memory
_FEWEST_REDUCED = 1 << 16  # times 4 for the fused function, and for each hooked callee on the stack


class _Reduction(NamedTuple):
    template: OpTemplate  # its result keeps the reduced axes, and its last operand is the number of terms
    axes: tuple[int, ...]
    result: ArrayMeta
    scalar: Any  # the result's class, if that is not an array


def reduce(name: str, function: Callable[..., Any], x: Any, /, *args: Any, where: Any = True, **keywords: Any) -> Any:
    positional = ("ord", "axis", "keepdims") if name == "norm" else ("axis",)
    if keywords.get("out", True) is None:
        del keywords["out"]
    if len(args) > len(positional) or keywords.keys() - _KEYWORDS or keywords.keys() & positional[: len(args)]:
        raise Unfused("it has arguments that are not fused")
    keywords |= zip(positional, args)
    operands = [x := unmasked(x), *([] if where is True else [unmasked(where)])]
    meta, shape = meta_of(x), shape_of(x)
    if prod(shape) < LARGE:
        raise Unfused("it reduces a small array")
    is_in_memory = not (type(x) is Deferred and x.is_pending) and not pending.writes
    if is_in_memory and name in _FAST_IN_LIBRARY and where is True and _is_flat(name, concrete(x), keywords):
        raise Unfused("there is nothing to fuse it with")
    if name.startswith("nan") and raises_warnings():
        raise Unfused("the warnings filter makes a RuntimeWarning an error")
    template, axes, result, scalar = cached(_reduction, name, function, StaticArgs(**keywords), *map(meta_of, operands))
    is_quick = name in _QUICK_ON_FLOATS and where is True and template.meta.dtype is meta.dtype
    if is_quick and not _is_worth_its_bits(name, x, axes, is_in_memory):
        raise Unfused("NumPy is quick to reduce an array of this size")
    if where is not True and broadcast_shape(shape, shape_of(operands[1])) != shape:
        raise Unfused("its shapes do not broadcast")
    value = template.record([*operands, prod([shape[axis] for axis in axes])])
    value.shape = (*[1 if axis in axes else length for axis, length in enumerate(shape)],)
    if result is template.meta:
        return deferred(value, result)
    array = result.new_array((*[length for axis, length in enumerate(shape) if axis not in axes],))
    if result.shape:
        # The result is a view of an array that keeps the reduced axes, to which `[:, None]` then leads back.
        root = deferred(value, template.meta, array=array.reshape(value.shape))
        return root.with_view(array, methodcaller("reshape", array.shape))
    # The operand is still alive, but it is of no more use unless a variable holds it.
    pending.materialize([each for each in pending.sharing_work(value) if each.holder == VARIABLE])
    pending.run([value], [array.reshape(value.shape)])
    return scalar(array[()]) if scalar else array


def _is_worth_its_bits(name: str, x: Any, axes: tuple[int, ...], is_in_memory: bool) -> bool:
    """A fused float reduction has bits of its own, so it pins its function and all the callers to their hooks.

    So it must save more, the deeper it is called. No race can decide that, or equal calls would give unequal bits.
    """
    meta, shape = meta_of(x), shape_of(x)
    inner = [axis for axis in meta.axes if shape[axis] > 1][-1]
    if meta.library is not np or meta.dtype.char not in "fd" or shape[inner] < SHORT_ROW:
        return True
    if name in _PRODUCTS:  # so many factors often leave the range, and a pass then takes the logarithm of each
        return False
    if is_in_memory and name in _ONE_LOOP and inner not in axes and shape[inner] >= LONG_ROW:
        return False
    if type(x) is Deferred and x.value and any([each.op.function for each in walk([x.value]) if each.op]):
        return True
    frame: Any = sys._getframe()
    depth, outermost = 1, pending.specialization.clone.code
    while frame and frame.f_code is not outermost:
        depth, frame = depth + (SITES in frame.f_code.co_varnames), frame.f_back
    return prod(shape) >= _FEWEST_REDUCED << 2 * (depth + (inner not in axes))  # NumPy adds whole rows faster


def _is_flat(name: str, x: Any, keywords: dict[str, Any]) -> bool:
    """Whether the library would reduce the array in one contiguous loop, with no conversion."""
    is_whole = keywords.get("axis") is None or x.ndim == 1
    if not is_whole or x.dtype == np.float16 or keywords.get("dtype") is not None:
        return False
    if type(x) is not np.ndarray:  # CuPy has quick code for fewer of them
        return bool(x.flags.c_contiguous and not name.startswith(("nan", "norm")))
    if name == "norm" and (x.dtype.kind != "f" or keywords.get("ord") is not None):  # only the default is a `dot`
        return False
    return bool(x.flags.c_contiguous or (x.flags.f_contiguous and not name.startswith("arg")))


def average(function: Any, x: Any, /, axis: Any = None, weights: Any = None, **keywords: Any) -> Any:
    if weights is not None or keywords.keys() - {"keepdims"}:
        raise Unfused("it has weights")
    return reduce("mean", function, x, axis, **keywords)


def built_in(function: Any, x: Any, /) -> Any:
    """Record Python's own `min`, `max`, `any` or `all`, which would make an object of each element."""
    name, meta = function.__name__, meta_of(x := unmasked(x))
    if meta.library is not np or len(meta.shape) != 1:
        raise Unfused("it is given something other than a 1-D NumPy array")
    if pending.profile:
        pending.profile.ops += 1  # its site is not idle, even if the array's own method does the work
    try:
        result = reduce(name, getattr(np, name), x)
    except Unfused:
        pending.before_library_reads([x := concrete(x)])
        result = getattr(x, name)()
    if name in _COMPARING:
        return bool(result)
    if meta.dtype.kind == "f" and not abs(result) > 0:
        raise Unfused("Python's choice among NaNs and zeros depends on their order")
    return result


def _reduction(name: str, function: Any, static: StaticArgs, *metas: ArrayMeta) -> _Reduction:
    (meta, *masks), keywords = metas, static.keywords
    axis, ndim = keywords.get("axis"), len(meta.shape)
    axes = tried(normalize_axis_tuple, range(ndim) if axis is None else axis, ndim)
    if not axes or keywords.get("ddof", 0) not in range(min(2, prod(meta.shape[axis] for axis in axes))):
        raise Unfused("it has no axis, or too few degrees of freedom")
    if not all(each.library for each in metas):
        raise Unfused("its where= is a number")
    reduced = tried(function, meta, **dict(zip(["where"], masks)), **keywords)
    scalar = None if type(reduced) is meta.library.ndarray else type(reduced)
    result = result_meta(meta.library.asarray(reduced), metas)

    of_terms, work = _types(name, meta.type, result.type, keywords.get("dtype"))
    given = {key: value for key, value in keywords.items() if key != "dtype"} | {"keepdims": True}
    if "initial" in given:
        if type(initial := given["initial"]) not in NUMBER_METAS or str(initial) == "-0.0":
            raise Unfused("its initial value is -0.0, or no number")  # a pass would add -0.0 to a sum that began at 0.0
        given["initial"] = tried(np.array, given["initial"], result.dtype).item()
    slots = [(of_terms, ndim), *((types.bool_, len(each.shape)) for each in metas[1:])]
    try:
        formula = graphs.traced(
            lambda x, *masks: getattr(xp, name)(x, **dict(zip(["where"], masks)), **given), slots, work, result.type
        )
    except (TraceError, TypeError, ValueError):
        raise Unfused("it has arguments that are not fused") from None
    if any({*counted} != {axis - ndim for axis in axes} for counted in formula.counted_axes):
        raise Unfused("it has arguments that are not fused")
    x, *others, count = graphs.inputs_of([*(each.type for each in metas), types.float64])
    scalars = inlined(formula.scalars, [count] * len(formula.scalar_inputs))
    op = LazyOp(graphs.output_of(formula, [*scalars, graphs.cast(x, of_terms, meta.library), *others]))
    kept = tuple(1 if axis in axes else length for axis, length in enumerate(meta.shape))
    in_graph = result if keywords.get("keepdims") else dense_meta(meta.library, result.dtype, kept)
    return _Reduction(OpTemplate(op, metas, in_graph, [np.dtype(float)] * (len(metas) + 1)), axes, result, scalar)


def _types(name: str, source: DType, result: DType, dtype: Any) -> tuple[DType, DType]:
    """The type that the terms are converted to, and the working type."""
    if name in _COMPARING:
        return source, source if source == types.float64 else types.float32
    if result == types.bool_ or (result.is_integer and name.removeprefix("nan") in ("mean", "var", "std")):
        if dtype is not None or name.removeprefix("nan") not in ("min", "max", "amin", "amax"):
            raise Unfused(f"it is not fused in {result}")
        return source, types.float32
    if result.is_integer and source.is_float:
        raise Unfused("it converts floats to integers")
    return result, graphs.working_type(result)
