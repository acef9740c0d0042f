"""Polars' Series and DataFrames."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from actkit.call.adapters import NoView
from actkit.interop.containers.columnar import Chunks, Columnar, Names
from actkit.ir import types
from actkit.support.imports import late_import

pl = late_import("polars")  # An import statement would make PyInstaller bundle it with every application.

_REMEDIES = {
    "array": "pass x.to_numpy()",
    "list": "pass np.stack(x.to_numpy()), which has a row for each list",
    "struct": "pass x.struct.unnest()",
    **dict.fromkeys(("categorical", "enum"), "pass its codes, x.to_physical(), or select others"),
}


class Polars(Columnar):
    library, viewed_classes = "polars", (pl.Series,)

    def describe(self, x: Any) -> Any:
        return type(x.dtype)

    def view(self, x: Any) -> Any:
        if x.null_count() or x.n_chunks() > 1 or not x.dtype.is_float():
            raise NoView
        return x.to_numpy()

    def names(self, x: Any) -> Names:
        return x.columns if isinstance(x, pl.DataFrame) else None

    def columns(self, table: Any) -> list[Any]:
        return list(table.get_columns())

    def dtype(self, column: Any, name: str) -> np.dtype[Any]:
        held = type(column.dtype).__name__.lower().replace("boolean", "bool")
        if held not in types.BY_NAME:
            remedy = _REMEDIES.get(held, "convert it with cast(pl.Float64), or select others")
            raise TypeError(f"{name} holds {column.dtype} data; {remedy}")
        return np.dtype(held)

    def chunk_lengths(self, column: Any) -> list[int]:
        return list(column.chunk_lengths())

    def column_values(self, column: Any) -> Any:
        if not column.null_count():
            return column.to_numpy()
        # Polars has no public view of the values under nulls. Its own `to_numpy` would turn integers into floats.
        return np.ma.MaskedArray(column.fill_null(strategy="zero").to_numpy(), column.is_null().to_numpy())

    def new_column(self, chunks: Chunks, inputs: Sequence[Any]) -> Any:
        return self._series(inputs[0].name if self.names(inputs[0]) is None else "", chunks)

    def new_table(self, names: Sequence[str], columns: Sequence[Chunks], inputs: Sequence[Any]) -> Any:
        # Given a list, Polars would rename a column named "", as the index in a CSV file from pandas is.
        return pl.DataFrame(dict(zip(names, map(self._series, names, columns))))

    def new_scalar(self, value: Any) -> Any:
        return value.item()

    def _series(self, name: str, chunks: Chunks) -> Any:
        parts = []
        for data, mask in map(self.data_and_mask, chunks):
            parts.append(pl.Series(name, data) if mask is None else pl.Series(name, data).set(pl.Series(mask), None))
        return parts[0] if len(parts) == 1 else pl.concat(parts, rechunk=False)


ADAPTER = Polars()
