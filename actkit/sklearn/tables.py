"""Arrays and DataFrames as NumPy arrays and back, and the samples that show what a step makes of them.

scikit-learn's rules for a result's type, container, names and memory order are many, and differ between steps. None is
repeated here: each step transforms a sample of two rows, and a pass gives its result the form of the last one's.
"""

import sys
from collections.abc import Hashable
from typing import Any

import numpy as np

FLOATS = np.dtype(np.float32), np.dtype(np.float64)
SAMPLE_INDEX = [7, 9]  # a result that has it has kept the input's index
_POLARS_NUMBERS = {"Float32", "Float64", *(f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64))}


def is_frame(X: Any, library: str) -> bool:
    return type(X) is getattr(sys.modules.get(library), "DataFrame", None)


def unwrap(X: Any) -> tuple[Any, Hashable]:
    """A dense table as an array, or else None; and a key that holds all else that a step may look at."""
    labels: Any = None
    if type(X) is np.ndarray:
        values = X
    elif is_frame(X, "pandas") and all(isinstance(x, np.dtype) and x.kind in "iuf" for x in set(X.dtypes.tolist())):
        values, names = X.to_numpy(), X.columns
        labels = (*names.tolist(),), type(names), names.dtype, (*names.names,), is_uniform(X)
    elif is_frame(X, "polars") and all(type(x).__name__ in _POLARS_NUMBERS for x in X.dtypes):
        values, labels = X.to_numpy(), ((*X.columns,), is_uniform(X))
    else:
        return None, None
    if values.ndim != 2 or not values.size:
        return None, None
    return values, (labels, values.dtype, values.shape[1], order_of(values))


def is_uniform(X: Any) -> bool:
    """Whether a function would see no more in a table than in its sample, whose columns have one type."""
    if is_frame(X, "pandas") and (X.attrs or not X.flags.allows_duplicate_labels):
        return False
    return type(X) is np.ndarray or len({*X.dtypes}) == 1


def is_large_copy(values: Any, X: Any) -> bool:
    """Whether `unwrap` had to gather a large frame's columns. A view is read-only, except in pandas 2."""
    if values is X or values.size < 1 << 16 or not values.flags.writeable:
        return False
    return not (is_frame(X, "pandas") and np.may_share_memory(values, X.iloc[:, 0]))


def order_of(values: Any) -> Any:
    row, column = values.strides
    return "F" if abs(row) < abs(column) else "C"


def wrap(values: Any, like: Any, index: Any) -> Any:
    """The values in a container of this one's class, with its columns."""
    if type(like) is np.ndarray:
        return values
    if is_frame(like, "polars"):
        return type(like)(values, schema=like.columns, orient="row")
    return type(like)(values, index=index, columns=like.columns.copy(), copy=False)


def sample(like: Any, values: Any, index: Any, fill: Any = 1, dtype: Any = None) -> Any:
    """Two rows in the form of a table that has these values. Every known step accepts ones."""
    return wrap(np.full((2, values.shape[1]), fill, dtype or values.dtype, order_of(values)), like, index)
