"""Objects that belong to no array library, but that `np.asarray` reads: images, buffers, datasets in files."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from actkit.support.libraries import adapter_module, container_of, is_array_like, refuse_palette

# No protocol tells what `np.asarray` would drop, so this goes by the attributes that libraries commonly have.
_CARRIED_BY = {
    "mask": "mask",
    "null_count": "nulls",
    "columns": "labels",
    "coords": "labels",
    "index": "labels",
    "unit": "unit",
    "units": "unit",
    "requires_grad": "gradient",
}
_CONVERSIONS = {
    ("builtins", "bytes"): "pass np.frombuffer(x, dtype)",
    ("decimal", "Decimal"): "pass float(x)",
    ("fractions", "Fraction"): "pass float(x)",
    ("pandas", "BaseGroupBy"): "write x.transform(kernel)",
    ("pandas", "NAType"): "pass a number, or np.nan for one that is missing",
    ("torch", "Proxy"): "trace the model with torch.export, or mark the caller with torch.fx.wrap",
    ("polars", "Expr"): "write x.map_batches(kernel)",
    ("polars", "LazyFrame"): "pass x.collect()",
    ("pyarrow", "RecordBatchReader"): "pass x.read_all()",
    ("xarray", "Dataset"): "write x.map(kernel)",
    ("xarray", "Variable"): "pass xarray.DataArray(x)",
    ("dask", "FrameBase"): "write x.map_partitions(kernel)",
}


def conversion_for(value: Any) -> str | None:
    """What to write instead of passing this value, if its class is a well-known one."""
    names = ((base.__module__.partition(".")[0], base.__name__) for base in type(value).__mro__)
    return next((_CONVERSIONS[name] for name in names if name in _CONVERSIONS), None)


def read(name: str, value: Any, can_be_static: bool = False) -> Any:
    """The NumPy array, NumPy scalar or list that a value stands for. It shares the value's memory if NumPy can."""
    what = f"{name} is of type {type(value).__name__}"
    if conversion := conversion_for(value):
        raise TypeError(f"{what}; {conversion}")
    if (pa := sys.modules.get("pyarrow")) and isinstance(value, pa.Scalar):
        if not value.is_valid:
            raise TypeError(f"{name} is a null; pass a number, or np.nan for one that is missing")
        arrow, column = adapter_module("pyarrow").ADAPTER, pa.repeat(value, 1)
        return arrow.dtype(column, name).type(arrow.column_values(column)[0])
    if (pd := sys.modules.get("pandas")) and isinstance(value, pd.Index | pd.api.extensions.ExtensionArray):
        return _pandas_values(what, value)
    if lost := _would_lose(value):
        raise TypeError(f"{what}, whose {lost} would be lost; pass np.asarray(x) to compute on its values alone")
    if is_array_like(value):
        refuse_palette(name, value)
        array = np.asanyarray(value)
        if container_of(array):
            raise TypeError(f"{what}, which reads as a {type(array).__name__}; pass np.asanyarray(x)")
        return array
    if hasattr(type(value), "keys"):  # a mapping; a group of Zarr's is not registered as one
        raise TypeError(f"{what}; pass one of its values, or list(x.values())")
    if hasattr(type(value), "__len__") and hasattr(type(value), "__getitem__") and not isinstance(value, np.dtype):
        with suppress(TypeError, LookupError):  # it is no sequence after all
            return [value[at] for at in range(len(value))]
    if isinstance(value, Iterable):
        raise TypeError(f"{what}; pass a list or an array, such as list(x)")
    raise TypeError(f"{what}; pass a real number, a list or an array{', or name it in static' * can_be_static}")


def _would_lose(value: Any) -> str | None:
    if isinstance(value, np.flatiter):  # its `coords` and `index` only tell how far it has got
        return None
    for attribute, lost in _CARRIED_BY.items():
        held = getattr(value, attribute, None)
        if held is not None and held is not False and not callable(held):  # every sequence has a method named `index`
            return lost
    # As for a subclass of NumPy's array, a class that handles ufuncs itself gives them a meaning of its own.
    return "meaning" if getattr(type(value), "__array_ufunc__", None) else None


def _pandas_values(what: str, value: Any) -> Any:
    dtype = value.dtype
    if dtype.kind not in "biuf":
        raise TypeError(f"{what} and holds {dtype} data; convert it to numbers, as x.astype(float) does")
    if getattr(dtype, "na_value", None) is sys.modules["pandas"].NA and value.isna().any():
        raise TypeError(f"{what}, whose missing values would be lost; pass pandas.Series(x), which keeps them")
    return np.asarray(value, getattr(dtype, "numpy_dtype", None))
