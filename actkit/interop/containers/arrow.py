"""Arrow's arrays, chunked arrays, record batches and tables."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from actkit.call.adapters import NoView
from actkit.interop.containers.columnar import Columnar, Names
from actkit.interop.containers.tables import SHORTEST_RUN, with_null_rows
from actkit.ir.program import Shape
from actkit.support.imports import late_import

pa = late_import("pyarrow")  # An import statement would make PyInstaller bundle it with every application.

_TABLES, _LIST = (pa.RecordBatch, pa.Table), pa.list_(pa.int8(), 1).id
_DTYPES = {pa.from_numpy_dtype(code).id: np.dtype(np.dtype(code).name) for code in "?bBhHiIqQefd"}
_NUMBERS = _DTYPES.keys() - {pa.bool_().id}


class Arrow(Columnar):
    library = "pyarrow"
    viewed_classes = pa.FloatArray, pa.DoubleArray, pa.FixedSizeListArray, pa.ChunkedArray, pa.RecordBatch, pa.Table

    def describe(self, x: Any) -> Any:
        """A table has a view only if all its columns are like the first. A type itself may not be hashable."""
        if type(x) in _TABLES:
            return x.num_columns and x.schema.field(0).type.id
        return str(held) if (held := x.type).id == _LIST else held.id

    def view(self, x: Any) -> Any:
        if type(x) in _TABLES:
            held = x.schema.types if 0 < len(x) < SHORTEST_RUN else []
            if not held or held.count(held[0]) < len(held) or held[0].id not in _NUMBERS:
                raise NoView
            batch = x.combine_chunks().to_batches()[0] if type(x) is pa.Table else x
            try:
                return batch.to_tensor(row_major=False).to_numpy()
            except pa.ArrowTypeError:  # it has nulls
                raise NoView from None
        if type(x) is pa.ChunkedArray and x.num_chunks != 1:
            raise NoView
        if (kind := x.type.id) == _LIST and not (items := self.items(x)).null_count:
            return self.view(items).reshape(len(x), *self.row_shape(x))
        if x.null_count or kind not in _NUMBERS:
            raise NoView
        return _joined(x).to_numpy()

    def names(self, x: Any) -> Names:
        return getattr(x, "column_names", None)

    def columns(self, table: Any) -> list[Any]:
        return list(table.columns)

    def dtype(self, column: Any, name: str) -> np.dtype[Any]:
        held = column.type
        while held.id == _LIST:
            held = held.value_type
        if held.id not in _DTYPES:
            raise TypeError(f"{name} holds {column.type} data; {_remedy(column, held)}")
        return _DTYPES[held.id]

    def row_shape(self, column: Any) -> Shape:
        return _row_shape(column.type)

    def items(self, column: Any) -> Any:
        lists, size = _joined(column), column.type.list_size
        return lists.values.slice(lists.offset * size, len(lists) * size)

    def nulls(self, column: Any) -> Any:
        if not column.null_count:
            return None
        valid = _joined(column.is_valid())  # NumPy unpacks its bits twenty times as fast as Arrow does
        bits = np.unpackbits(np.frombuffer(valid.buffers()[1], np.uint8), bitorder="little")
        return bits[valid.offset :][: len(valid)] == 0

    def chunk_lengths(self, column: Any) -> list[int]:
        return [*map(len, getattr(column, "chunks", [column]))]

    def numbers(self, column: Any) -> Any:
        if (array := _joined(column)).null_count:
            array = pa.Array.from_buffers(array.type, len(array), [None, array.buffers()[1]], offset=array.offset)
        return array.to_numpy(zero_copy_only=False)  # only bools are copied, as Arrow packs them into bits

    def new_column(self, values: Any, inputs: Sequence[Any], null_rows: Any = None) -> Any:
        like = next((x.type for x in inputs if type(x) not in _TABLES and x.type.id == _LIST), None)
        array = self._array(values, null_rows, like)
        return pa.chunked_array([array]) if any(isinstance(x, pa.ChunkedArray | pa.Table) for x in inputs) else array

    def _array(self, values: Any, null_rows: Any = None, like: Any = None) -> Any:
        """Lists take the name of their field, and whether it is nullable, from the type `like` if that is a list."""
        if values.ndim == 1:
            data, mask = self.data_and_mask(with_null_rows(values, null_rows))
            return pa.array(data, mask=mask)
        length, size, *rest = values.shape
        field = getattr(like, "value_field", pa.field("item", pa.null()))
        items = self._array(values.reshape(length * size, *rest), None, field.type)
        validity = None if null_rows is None else pa.array(~null_rows).buffers()[1]
        return pa.Array.from_buffers(pa.list_(_field_for(items, field), size), length, [validity], children=[items])

    def new_table(self, names: Sequence[str], columns: Sequence[Any], inputs: Sequence[Any]) -> Any:
        tables = [x for x in inputs if isinstance(x, _TABLES)]
        like, kind = tables[0], pa.Table if any(isinstance(x, pa.Table) for x in tables) else pa.RecordBatch
        made = [*map(self._array, columns)]
        fields = [*like.schema] if like.column_names == [*names] else [pa.field(name, pa.null()) for name in names]
        fields = [*map(_field_for, made, fields)]
        metadata = dict(like.schema.metadata or {})
        if [field.type for field in fields] != like.schema.types or len(made[0]) != len(like) or _holds_index(like):
            metadata.pop(b"pandas", None)  # `to_pandas` would restore the types and the index that it describes
        return kind.from_arrays(made, schema=pa.schema(fields, metadata or None))

    def wrap(self, x: Any, values: Any) -> Any:
        """A table of one type that is unchanged keeps its schema, which takes longer to build than its columns."""
        if type(x) not in _TABLES or values.dtype != _DTYPES[self.describe(x)] or _holds_index(x):
            return super().wrap(x, values)
        whole, length = pa.array(values.ravel("F")), len(x)
        return type(x).from_arrays([whole.slice(at, length) for at in range(0, values.size, length)], schema=x.schema)

    def new_scalar(self, value: Any) -> Any:
        return self._array(value.reshape(1))[0]


def _joined(column: Any) -> Any:
    """A column as one array, which is a copy only if several chunks have rows."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    filled = [chunk for chunk in column.chunks if len(chunk)]
    return filled[0] if len(filled) == 1 else column.combine_chunks()


def _holds_index(table: Any) -> bool:
    """Whether it came from pandas with an index that is stored as a column, which a kernel changes like any other.

    Such a level is listed by name, and a range by its bounds. Parsing all the JSON would add a half to a short call.
    """
    rest = (table.schema.metadata or {}).get(b"pandas", b"").partition(b'"index_columns":')[2].lstrip()
    return bool(rest) and str in map(type, json.JSONDecoder().raw_decode(rest.decode())[0])


def _row_shape(held: Any) -> Shape:
    return (held.list_size, *_row_shape(held.value_type)) if held.id == _LIST else ()


def _field_for(column: Any, like: Any) -> Any:
    return like.with_type(column.type).with_nullable(like.nullable or column.null_count > 0)


def _remedy(column: Any, held: Any) -> str:
    """`held` is the type within its fixed-size lists, if it has any."""
    if isinstance(held, pa.FixedShapeTensorType):
        return f"pass x{'.combine_chunks()' * isinstance(column, pa.ChunkedArray)}.to_numpy_ndarray()"
    if pa.types.is_run_end_encoded(held):
        return "pass pyarrow.compute.run_end_decode(x)"
    if pa.types.is_struct(held):
        return "pass pa.Table.from_struct_array(x)"
    if held.num_fields:
        fixed = "x.cast(pa.list_(x.type.value_type, n)), where n is the lists' length"
        return f"pass np.stack(x.to_numpy(zero_copy_only=False)), or to keep nulls {fixed}"
    # Arrow casts a date or a time only to the integer that stores it.
    is_stored_as_integer = pa.types.is_temporal(held) and not pa.types.is_interval(held)
    target = f"pa.int{held.bit_width}()" if is_stored_as_integer else "pa.float64()"
    for size in reversed(_row_shape(column.type)):
        target = f"pa.list_({target}, {size})"
    return f"convert it with cast({target}), or select others"


ADAPTER = Arrow()
