"""Polars' and Arrow's columns as NumPy arrays, and back. Each library is used through its own functions alone."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from actkit.ir import types
from actkit.support.libraries import is_masked

Pieces = Sequence[Any]  # the chunks of one column, as 1-D NumPy arrays that are masked where it has nulls

_POLARS_REMEDIES = {
    "array": "pass x.to_numpy()",
    "list": "pass np.stack(x.to_numpy()), which has a row for each list",
    "struct": "pass x.struct.unnest()",
    **dict.fromkeys(("categorical", "enum"), "pass its codes, x.to_physical(), or select others"),
}


class Columnar(ABC):
    title: str

    @abstractmethod
    def names(self, x: Any) -> list[str] | None:
        """Those of a table's columns; None for a lone column."""

    @abstractmethod
    def columns(self, table: Any) -> list[Any]: ...

    @abstractmethod
    def dtype(self, column: Any, name: str) -> np.dtype[Any]:
        """Raises for a column that does not hold real numbers."""

    @abstractmethod
    def chunk_lengths(self, column: Any) -> list[int]: ...

    @abstractmethod
    def values(self, column: Any) -> Any:
        """A 1-D array, which is masked if there are nulls. It is a view where the column's memory allows."""

    @abstractmethod
    def column(self, pieces: Pieces, inputs: Sequence[Any]) -> Any:
        """A lone column, of the class that suits the containers which the call was given."""

    @abstractmethod
    def table(self, names: Sequence[str], columns: Sequence[Pieces], inputs: Sequence[Any]) -> Any: ...

    @abstractmethod
    def scalar(self, value: Any) -> Any:
        """A 0-d array as what the library's own `sum` gives."""

    def _parts(self, values: Any) -> tuple[Any, Any]:
        """The data of a piece, and its mask or None."""
        if values.dtype.kind not in "biuf":
            raise TypeError(f"{self.title} has no {values.dtype}; pass dtype='float32'")
        has_nulls = is_masked(values) and values.mask.any()
        return np.ascontiguousarray(values), np.ascontiguousarray(values.mask) if has_nulls else None


class Polars(Columnar):
    title = "Polars"

    def names(self, x: Any) -> list[str] | None:
        return x.columns if isinstance(x, sys.modules["polars"].DataFrame) else None

    def columns(self, table: Any) -> list[Any]:
        return list(table.get_columns())

    def dtype(self, column: Any, name: str) -> np.dtype[Any]:
        held = type(column.dtype).__name__.lower().replace("boolean", "bool")
        if held not in types.BY_NAME:
            remedy = _POLARS_REMEDIES.get(held, "convert it with cast(pl.Float64), or select others")
            raise TypeError(f"{name} holds {column.dtype} data; {remedy}")
        return np.dtype(held)

    def chunk_lengths(self, column: Any) -> list[int]:
        return list(column.chunk_lengths())

    def values(self, column: Any) -> Any:
        if not column.null_count():
            return column.to_numpy()
        # Polars has no public view of the values under nulls. Its own `to_numpy` would turn integers into floats.
        return np.ma.MaskedArray(column.fill_null(strategy="zero").to_numpy(), column.is_null().to_numpy())

    def column(self, pieces: Pieces, inputs: Sequence[Any]) -> Any:
        return self._series(inputs[0].name if self.names(inputs[0]) is None else "", pieces)

    def table(self, names: Sequence[str], columns: Sequence[Pieces], inputs: Sequence[Any]) -> Any:
        # Given a list, Polars would rename a column named "", as the index in a CSV file from pandas is.
        return sys.modules["polars"].DataFrame(dict(zip(names, map(self._series, names, columns))))

    def scalar(self, value: Any) -> Any:
        return value.item()

    def _series(self, name: str, pieces: Pieces) -> Any:
        pl, chunks = sys.modules["polars"], []
        for data, mask in map(self._parts, pieces):
            chunk = pl.Series(name, data)
            chunks.append(chunk if mask is None else chunk.set(pl.Series(mask), None))
        return chunks[0] if len(chunks) == 1 else pl.concat(chunks, rechunk=False)


class Arrow(Columnar):
    title = "Arrow"

    def names(self, x: Any) -> list[str] | None:
        return getattr(x, "column_names", None)

    def columns(self, table: Any) -> list[Any]:
        return list(table.columns)

    def dtype(self, column: Any, name: str) -> np.dtype[Any]:
        pa, held = sys.modules["pyarrow"], column.type
        if pa.types.is_boolean(held):
            return np.dtype(bool)
        if not (pa.types.is_floating(held) or pa.types.is_integer(held)):
            raise TypeError(f"{name} holds {held} data; {self._remedy(held)}")
        kind = "f" if pa.types.is_floating(held) else "i" if pa.types.is_signed_integer(held) else "u"
        return np.dtype(f"{kind}{held.byte_width}")

    def _remedy(self, held: Any) -> str:
        pa = sys.modules["pyarrow"]
        if isinstance(held, pa.FixedShapeTensorType):
            return "pass x.to_numpy_ndarray()"
        if pa.types.is_run_end_encoded(held):
            return "pass pyarrow.compute.run_end_decode(x)"
        if pa.types.is_struct(held):
            return "pass pa.Table.from_struct_array(x)"
        if held.num_fields:
            return "pass np.stack(x.to_numpy(zero_copy_only=False)), which has a row for each list"
        # Arrow casts a date or a time only to the integer that stores it.
        is_stored_as_integer = pa.types.is_temporal(held) and not pa.types.is_interval(held)
        target = f"int{held.bit_width}" if is_stored_as_integer else "float64"
        return f"convert it with cast(pa.{target}()), or select others"

    def chunk_lengths(self, column: Any) -> list[int]:
        return [*map(len, getattr(column, "chunks", [column]))]

    def values(self, column: Any) -> Any:
        if hasattr(column, "chunks"):
            filled = [chunk for chunk in column.chunks if len(chunk)]
            column = filled[0] if len(filled) == 1 else column.combine_chunks()
        pa = sys.modules["pyarrow"]
        if not column.null_count:
            return column.to_numpy(zero_copy_only=False)  # only bools are copied, as Arrow packs them into bits
        whole = pa.Array.from_buffers(column.type, len(column), [None, column.buffers()[1]], offset=column.offset)
        return np.ma.MaskedArray(*(each.to_numpy(zero_copy_only=False) for each in (whole, column.is_null())))

    def column(self, pieces: Pieces, inputs: Sequence[Any]) -> Any:
        pa, chunks = sys.modules["pyarrow"], [*map(self.array, pieces)]
        return pa.chunked_array(chunks) if any(isinstance(x, pa.ChunkedArray | pa.Table) for x in inputs) else chunks[0]

    def table(self, names: Sequence[str], columns: Sequence[Pieces], inputs: Sequence[Any]) -> Any:
        pa, tables = sys.modules["pyarrow"], [x for x in inputs if self.names(x) is not None]
        like, made = tables[0], [self.column(pieces, tables) for pieces in columns]
        fields = [*like.schema] if like.column_names == [*names] else [pa.field(name, pa.null()) for name in names]
        fields = [
            field.with_type(column.type).with_nullable(field.nullable or column.null_count > 0)
            for field, column in zip(fields, made)
        ]
        metadata = dict(like.schema.metadata or {})
        if [field.type for field in fields] != like.schema.types or len(made[0]) != len(like):
            metadata.pop(b"pandas", None)  # `to_pandas` would restore the types and the index that it describes
        kind = pa.Table if isinstance(made[0], pa.ChunkedArray) else pa.RecordBatch
        return kind.from_arrays(made, schema=pa.schema(fields, metadata or None))

    def scalar(self, value: Any) -> Any:
        return self.array(value.reshape(1))[0]

    def array(self, values: Any) -> Any:
        data, mask = self._parts(values)
        return sys.modules["pyarrow"].array(data, mask=mask)


POLARS, ARROW = Polars(), Arrow()
