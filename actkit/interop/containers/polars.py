"""Polars' Series and DataFrames."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from actkit.call.adapters import NoView
from actkit.interop.containers.columnar import Columnar, Names
from actkit.interop.containers.tables import SHORTEST_RUN
from actkit.ir import types
from actkit.ir.program import Shape
from actkit.support.imports import late_import

pl = late_import("polars")  # An import statement would make PyInstaller bundle it with every application.

_DTYPES = {
    kind: np.dtype(name)
    for kind in vars(pl).values()
    if isinstance(kind, type) and (name := kind.__name__.lower().replace("boolean", "bool")) in types.BY_NAME
}
_REMEDIES = {
    "List": "pass np.stack(x.to_numpy()), or to keep nulls x.list.to_array(n), where n is the lists' length",
    "Struct": "pass x.struct.unnest()",
    **dict.fromkeys(("Categorical", "Enum"), "pass its codes, x.to_physical(), or select others"),
}


class Polars(Columnar):
    library, viewed_classes = "polars", (pl.Series, pl.DataFrame)

    def describe(self, x: Any) -> Any:
        return x.dtype if type(x) is pl.Series else tuple(x.dtypes[:1])

    def view(self, x: Any) -> Any:
        if type(x) is pl.DataFrame:
            held = {*map(type, x.dtypes)}
            is_plain = len(x) < SHORTEST_RUN and len(held) == 1 and not any(x.null_count().row(0))
        else:
            held, is_plain = {type(x.dtype)}, x.n_chunks() == 1
            if is_plain and pl.Array in held and not (items := self.items(x)).null_count():
                return self.view(items).reshape(len(x), *x.dtype.shape)
            is_plain &= not x.null_count()
        if not is_plain or held.pop() not in _DTYPES:
            raise NoView
        return x.to_numpy()

    def names(self, x: Any) -> Names:
        return x.columns if isinstance(x, pl.DataFrame) else None

    def columns(self, table: Any) -> list[Any]:
        return list(table.get_columns())

    def dtype(self, column: Any, name: str) -> np.dtype[Any]:
        held = column.dtype
        while type(held) is pl.Array:
            held = held.inner
        if type(held) not in _DTYPES:
            target = f"pl.Array(pl.Float64, {shape})" if (shape := self.row_shape(column)) else "pl.Float64"
            remedy = f"convert it with cast({target}), or select others"
            remedy = remedy if shape else _REMEDIES.get(type(held).__name__, remedy)
            raise TypeError(f"{name} holds {column.dtype} data; {remedy}")
        return _DTYPES[type(held)]

    def row_shape(self, column: Any) -> Shape:
        return dtype.shape if type(dtype := column.dtype) is pl.Array else ()

    def items(self, column: Any) -> Any:
        size, *rest = column.dtype.shape
        items = column.reshape((len(column) * size, *rest))
        if rest or not (column.null_count() and items.null_count()):
            return items
        # The items of a null row are null too. If no others are, they need no mask, which would be slow to unpack.
        of_null_rows = items.is_not_null().reshape((len(column), size)).filter(column.is_null()).reshape((-1,))
        return items if len(of_null_rows) - of_null_rows.sum() < items.null_count() else pl.Series(self.numbers(items))

    def nulls(self, column: Any) -> Any:
        return column.is_null().to_numpy(writable=True) if column.null_count() else None

    def chunk_lengths(self, column: Any) -> list[int]:
        return list(column.chunk_lengths())

    def numbers(self, column: Any) -> Any:
        """`to_numpy` would turn integers into floats to mark nulls. Only a private method views the values alone."""
        if not column.null_count():
            return column.to_numpy()
        with suppress(AttributeError):
            if column.n_chunks() == 1 and (values := column._s.to_numpy_view()) is not None:
                return values
        return column.fill_null(strategy="zero").to_numpy()

    def new_column(self, values: Any, inputs: Sequence[Any], null_rows: Any = None) -> Any:
        return _with_nulls(self._series(inputs[0].name if self.names(inputs[0]) is None else "", values), null_rows)

    def new_table(self, names: Sequence[str], columns: Sequence[Any], inputs: Sequence[Any]) -> Any:
        table = pl.DataFrame([self._series(str(at), values) for at, values in enumerate(columns)])
        table.columns = names  # The constructor would rename "", which is the index in a CSV file from pandas.
        return table

    def new_scalar(self, value: Any) -> Any:
        return np.ma.asarray(value).tolist()

    def _series(self, name: str, values: Any) -> Any:
        data, mask = self.data_and_mask(values)
        series = _with_nulls(pl.Series(name, data), mask)
        return series.reshape(values.shape) if values.ndim > 1 else series


def _with_nulls(series: Any, mask: Any) -> Any:
    return series if mask is None else series.set(pl.Series(mask), None)


ADAPTER = Polars()
