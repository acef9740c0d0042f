"""The class of array that a traced value stands for, and what NumPy's method names mean on that class.

Classes are known by their package and name, so that no library is imported.
"""

import sys
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from actkit.ir import types
from actkit.trace.errors import misuse

_PLAIN = np.ndarray, np.memmap
# The function of the traced namespace that each of these methods is, where a library skips NaN.
_SKIPPING_NAN = {name: f"nan{name}" for name in ("sum", "prod", "mean", "var", "std", "min", "max")}
_SKIPPING_NAN |= {name: f"_nan{name}" for name in ("argmin", "argmax")}
_SKIPPING_NAN |= {"amin": "nanmin", "amax": "nanmax"}
_METHODS: dict[str, dict[str, str]] = {
    "pandas": _SKIPPING_NAN | {"any": "_nanany", "clip": "_clip_as_pandas"},
    "xarray": _SKIPPING_NAN,
    "polars": {"min": "nanmin", "max": "nanmax", "clip": "_clip_ignoring_nan"},
}
# NumPy's functions that use their argument's own attribute, if it has that. The others convert it to an array.
_ATTRIBUTES = {name: name for name in (*_SKIPPING_NAN, "any", "all", "clip", "round", "real", "imag")}
_ATTRIBUTES |= {"amin": "min", "amax": "max", "around": "round"}


def _ancestors(kind: Any) -> dict[tuple[str, str], type]:
    return {(str(base.__module__).partition(".")[0], base.__name__): base for base in kind.__mro__}


def is_from(kind: type, *packages: str) -> bool:
    return any(package in packages for package, _ in _ancestors(kind))


def is_matrix(kind: type) -> bool:
    """Whether `*` is the matrix product."""
    return kind is not np.ndarray and (issubclass(kind, np.matrix) or ("scipy", "spmatrix") in _ancestors(kind))


def rebinds(kind: type) -> bool:
    """Whether `x += 1` makes a new array, as in JAX, Dask and Polars. Such a class has no views either."""
    return hasattr(kind, "__truediv__") and not hasattr(kind, "__itruediv__")


def of_result(operands: Sequence[Any]) -> Any:
    """The class of an operation's result. NumPy's array and a class with no arithmetic give way to any other."""
    others = [x for x in operands if x.array_class not in _PLAIN and hasattr(x.array_class, "__truediv__")]
    if any(x.ndim for x in operands):  # a total of a column is a number, and no column
        others = [x for x in others if x.ndim or not is_from(x.array_class, "pandas", "polars")]
    others = [x for x in others if not x.scalar]
    if not others:
        return np.ndarray
    kind = max(others, key=attrgetter("ndim")).array_class
    return _ancestors(kind)["torch", "Tensor"] if ("torch", "Parameter") in _ancestors(kind) else kind


def as_tested(kind: Any) -> Any:
    """The class to show `isinstance`. One of JAX's tracers counts as a `jax.Array`, although it is no subclass."""
    return sys.modules["jax"].Array if ("jax", "Tracer") in _ancestors(kind) else kind


def of_computed(kind: type, ndim: int, dtype: Any) -> type:
    """The class of a computed value, which may have fewer axes than its operands."""
    if not ndim and (issubclass(kind, np.ndarray) or is_from(kind, "pandas")):
        return types.numpy_dtype(types.name_of(dtype)).type
    if not ndim and is_from(kind, "polars", "pyarrow"):
        raise misuse("the class of this reduction's result is not known while tracing", "test the argument instead")
    if ndim == 1 and ("pandas", "DataFrame") in _ancestors(kind):
        return sys.modules["pandas"].Series  # type: ignore[no-any-return]
    return kind


def gives_pair(kind: type, name: str, axis: Any) -> bool:
    """Whether this method gives both the values and their indices, as torch's `max` does along one axis."""
    return name in ("min", "max") and axis is not None and is_from(kind, "torch") and np.ndim(axis) == 0


def orders_nan(kind: type) -> bool:
    """Whether NaN is equal to itself and greater than every number, as it is in Polars."""
    return kind is not np.ndarray and is_from(kind, "polars")


def is_converted(kind: type, function: str) -> bool:
    """Whether NumPy's function of this name gives a plain array for an argument of this class."""
    overrides = getattr(kind, "__array_function__", None) not in (None, np.ndarray.__array_function__)
    if function in ("clip", "round", "around") and is_from(kind, "polars"):  # whose methods refuse NumPy's `out`
        return True
    function = function.removeprefix("nan") if issubclass(kind, np.ndarray) else function
    return not overrides and not hasattr(kind, _ATTRIBUTES.get(function, ""))


def is_converted_by_ufuncs(kind: type) -> bool:
    """Whether a ufunc gives a plain array for this class, as for JAX's."""
    return not hasattr(kind, "__array_ufunc__") and not hasattr(kind, "__array_wrap__")


def function_for(kind: type, name: str, args: Sequence[Any], keywords: dict[str, Any]) -> str:
    """The function of the traced namespace that computes this class's method. It changes the keywords to suit that."""
    if kind is np.ndarray:
        return name
    is_reduction = name.removeprefix("nan") in (*_SKIPPING_NAN, "any", "all")
    if issubclass(kind, np.matrix) and is_reduction and next(iter(args[1:]), keywords.get("axis")) is not None:
        keywords["keepdims"] = True
    methods = next((methods for package, methods in _METHODS.items() if is_from(kind, package)), {})
    skips = keywords.pop("skipna", None) if methods else None
    return methods.get(name, name) if skips is None or skips else name


def check_defaults(kind: type, ndim: int, name: str, args: Sequence[Any], keywords: dict[str, Any]) -> None:
    """Refuse a reduction method whose default is another in its own library than in NumPy."""
    is_table = ndim == 2 and is_from(kind, "pandas", "polars")
    if is_table and not args and "axis" not in keywords:
        what = f".{name}() takes each column in pandas and Polars, but the whole array in NumPy"
        raise misuse(what, f"write .{name}(axis=0), or .{name}(axis=None)")
    has_ddof = "ddof" in keywords or "correction" in keywords
    if name in ("var", "std") and not has_ddof and is_from(kind, "pandas", "polars", "torch"):
        what = f".{name}() divides by n - 1 in pandas, Polars and torch, but by n in NumPy"
        raise misuse(what, "pass ddof=0 or ddof=1")
