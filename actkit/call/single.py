"""The quick way for the commonest call: one container, as the first argument, beside plain values.

There are then no labels to compare and no masks to unite. So the kernel is simply called on the container's values,
as fast as on any array, and the result is wrapped. Whatever does not fit that is left to `containers`.
"""

import sys
from collections.abc import Callable
from copy import deepcopy
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from actkit.call.columns import ARROW, POLARS, Columnar
from actkit.call.options import HAS_MISSING_VALUES, UNWRAPPED_FROM

_PLAIN = frozenset({float, int, bool, str, type(None), type, list, tuple, np.ndarray})


class Container(NamedTuple):
    # Its values as a plain array, or None if it is not that simple. To be written to, they must be its very memory.
    values: Callable[[Any, bool], Any]
    wrap: Callable[[Any, Any], Any]  # a new one like the first argument, around the second; None if it cannot be


@lru_cache(maxsize=64)
def container_for(kind: Any) -> Container | None:
    """Subclasses are left out. It imports nothing: a class that the user has not loaded has no instances."""
    found = (each for module, name, each in _CONTAINERS if kind is getattr(sys.modules.get(module), name, None))
    return next(found, None)


def run_on_values(
    container: Container, call: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any], built_in: bool
) -> Any:
    """The result of `call(*args, **keywords)`, or NotImplemented with nothing written."""
    x, others, out = args[0], args[1:], keywords.get("out")
    if out is not None and out is not x:
        return NotImplemented
    for value in (*others, *(keywords if out is None else {**keywords, "out": None}).values()):
        if type(value) not in _PLAIN and not isinstance(value, np.generic | np.dtype):
            return NotImplemented
    in_place = out is x or keywords.get("inplace", False) is not False
    if (values := container.values(x, in_place)) is None:
        return NotImplemented
    if out is x:
        keywords = {**keywords, "out": values}
    if container is _MASKED and x._mask is not np.ma.nomask:
        keywords = {**keywords, HAS_MISSING_VALUES: True}
    if not built_in:  # a user's formula may test the container's class, or call its methods
        keywords = {**keywords, UNWRAPPED_FROM: type(x)}

    result = call(values, *others, **keywords)
    if result is values and in_place:
        return x
    results = result if type(result) is tuple else (result,)
    if any(type(each) is not np.ndarray or each.shape != values.shape for each in results):
        return NotImplemented
    if type(result) is not tuple:
        return NotImplemented if (wrapped := container.wrap(x, result)) is None else wrapped
    every = tuple(container.wrap(x, each) for each in result)
    return NotImplemented if any(each is None for each in every) else every


def _masked_values(x: Any, in_place: bool) -> Any:
    return None if in_place and x._mask.ndim and not x._mask.flags.writeable else np.asarray(x)


def _masked_like(x: Any, values: Any) -> Any:
    """NumPy's own ufuncs set these private fields too. The constructor alone takes longer than `np.tanh(x)`."""
    result = values.view(np.ma.MaskedArray)
    if x._mask is not np.ma.nomask:
        result._mask, result._sharedmask = np.array(x._mask, order="K"), True
    if x._fill_value is not None and values.dtype == x.dtype:
        result._fill_value = x._fill_value.copy()
    return result


def _pandas_values(x: Any, in_place: bool) -> Any:
    try:
        return _from_blocks(x, in_place)
    except AttributeError:  # a pandas with other private names takes the full path, which uses its public ones
        return None


def _from_blocks(x: Any, in_place: bool) -> Any:
    """Only the private blocks tell quickly whether all columns have one type, and whether another frame shares them."""
    blocks = x._mgr.blocks
    dtypes = {block.values.dtype if type(block.values) is np.ndarray else None for block in blocks}
    if len(dtypes) != 1 or (dtype := dtypes.pop()) is None or dtype.kind not in "biuf":
        return None
    if not in_place:
        return blocks[0].values.T if len(blocks) == 1 else x.to_numpy()
    return blocks[0].values.T if len(blocks) == 1 and not blocks[0].refs.has_reference() else None


def _series_like(x: Any, values: Any) -> Any:
    return with_attrs_of(x, type(x)(values, x.index.view(), name=x.name, copy=False))


def _frame_like(x: Any, values: Any) -> Any:
    return with_attrs_of(x, type(x)(values, x.index.view(), x.columns.view(), copy=False))


def with_attrs_of(x: Any, result: Any) -> Any:
    """pandas' own functions copy them deeply too, so that changing a list in them does not reach the input."""
    if x.attrs:
        result.attrs = deepcopy(x.attrs)
    return result


def _xarray_values(x: Any, in_place: bool) -> Any:
    if in_place and x.chunks is None:
        x.variable.load()  # one that is still in its file would give a copy to write to
    values = x.data
    return values if type(values) is np.ndarray else None


def _xarray_like(x: Any, values: Any) -> Any:
    result = x.copy(deep=False, data=values)
    result.encoding = {}  # how the input was packed in its file need not suit the result
    return result


def _polars_values(x: Any, in_place: bool) -> Any:
    return None if in_place or x.null_count() or x.n_chunks() > 1 or not x.dtype.is_float() else x.to_numpy()


def _arrow_values(x: Any, in_place: bool) -> Any:
    return None if in_place or x.null_count else x.to_numpy()


def _column_like(library: Columnar, x: Any, values: Any) -> Any:
    return None if values.dtype.kind not in "biuf" else library.column([values], [x])


_ARROW = Container(_arrow_values, partial(_column_like, ARROW))
_MASKED = Container(_masked_values, _masked_like)
_CONTAINERS = (
    ("numpy.ma", "MaskedArray", _MASKED),
    ("pandas", "Series", Container(_pandas_values, _series_like)),
    ("pandas", "DataFrame", Container(_pandas_values, _frame_like)),
    ("xarray", "DataArray", Container(_xarray_values, _xarray_like)),
    ("polars", "Series", Container(_polars_values, partial(_column_like, POLARS))),
    ("pyarrow", "FloatArray", _ARROW),
    ("pyarrow", "DoubleArray", _ARROW),
)
