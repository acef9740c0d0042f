"""Arrow's arrays, chunked arrays, record batches and tables."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from actkit.call.adapters import NoView
from actkit.interop.containers.columnar import Chunks, Columnar, Names
from actkit.support.imports import late_import

pa = late_import("pyarrow")  # An import statement would make PyInstaller bundle it with every application.


class Arrow(Columnar):
    library, viewed_classes = "pyarrow", (pa.FloatArray, pa.DoubleArray)

    def describe(self, x: Any) -> None:
        """The class tells the type."""

    def view(self, x: Any) -> Any:
        if x.null_count:
            raise NoView
        return x.to_numpy()

    def names(self, x: Any) -> Names:
        return getattr(x, "column_names", None)

    def columns(self, table: Any) -> list[Any]:
        return list(table.columns)

    def dtype(self, column: Any, name: str) -> np.dtype[Any]:
        if pa.types.is_boolean(held := column.type):
            return np.dtype(bool)
        if not (pa.types.is_floating(held) or pa.types.is_integer(held)):
            raise TypeError(f"{name} holds {held} data; {_remedy(held)}")
        kind = "f" if pa.types.is_floating(held) else "i" if pa.types.is_signed_integer(held) else "u"
        return np.dtype(f"{kind}{held.byte_width}")

    def chunk_lengths(self, column: Any) -> list[int]:
        return [*map(len, getattr(column, "chunks", [column]))]

    def column_values(self, column: Any) -> Any:
        if hasattr(column, "chunks"):
            filled = [chunk for chunk in column.chunks if len(chunk)]
            column = filled[0] if len(filled) == 1 else column.combine_chunks()
        if not column.null_count:
            return column.to_numpy(zero_copy_only=False)  # only bools are copied, as Arrow packs them into bits
        whole = pa.Array.from_buffers(column.type, len(column), [None, column.buffers()[1]], offset=column.offset)
        return np.ma.MaskedArray(*(each.to_numpy(zero_copy_only=False) for each in (whole, column.is_null())))

    def new_column(self, chunks: Chunks, inputs: Sequence[Any]) -> Any:
        parts = [pa.array(data, mask=mask) for data, mask in map(self.data_and_mask, chunks)]
        return pa.chunked_array(parts) if any(isinstance(x, pa.ChunkedArray | pa.Table) for x in inputs) else parts[0]

    def new_table(self, names: Sequence[str], columns: Sequence[Chunks], inputs: Sequence[Any]) -> Any:
        tables = [x for x in inputs if self.names(x) is not None]
        like, made = tables[0], [self.new_column(chunks, tables) for chunks in columns]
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

    def new_scalar(self, value: Any) -> Any:
        return self.new_column([value.reshape(1)], ())[0]


def _remedy(held: Any) -> str:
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


ADAPTER = Arrow()
