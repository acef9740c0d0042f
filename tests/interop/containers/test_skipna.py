"""`skipna=True` on missing values. The truth is written out, or is that of `np.ma` in float64."""

import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose

import actkit

pd, pl, pa = (pytest.importorskip(name) for name in ("pandas", "polars", "pyarrow"))


def to_arrow(x):
    return pa.array(x.data, mask=np.ma.getmaskarray(x))


def to_pandas(x):
    return pd.Series({"f": pd.arrays.FloatingArray}.get(x.dtype.kind, pd.arrays.IntegerArray)(x.data, x.mask))


COLUMNS = {
    "masked": lambda x: x,
    "arrow": to_arrow,
    "polars": lambda x: pl.Series(to_arrow(x)),
    "pandas": to_pandas,
    "pandas on arrow": lambda x: pd.Series(pd.arrays.ArrowExtensionArray(to_arrow(x))),
}
TABLES = {
    "masked": lambda x: x,
    "arrow": lambda x: pa.table(dict(zip("abc", map(to_arrow, x.T)))),
    "polars": lambda x: pl.from_arrow(TABLES["arrow"](x)),
    "pandas": lambda x: pd.concat([to_pandas(each.copy()) for each in x.T], axis=1),
}


def flat(x):
    """Its values row by row, with None for a missing one."""
    if isinstance(x, pa.Table):
        return [value for row in x.to_pylist() for value in row.values()]
    if isinstance(x, pl.DataFrame | pd.DataFrame):
        values = [value for row in (x.rows() if hasattr(x, "rows") else x.itertuples(False)) for value in row]
    elif isinstance(x, pa.Array | pa.ChunkedArray | pa.Scalar):
        values = [x.as_py()] if isinstance(x, pa.Scalar) else x.to_pylist()
    else:
        values = np.ma.ravel(x).tolist() if isinstance(x, np.ndarray) else [*x] if hasattr(x, "__len__") else [x]
    return [None if value is pd.NA else value for value in values]


def assert_values(x, true):
    assert [value is None for value in flat(x)] == np.ma.getmaskarray(true).ravel().tolist()
    assert_allclose([value for value in flat(x) if value is not None], np.ma.compressed(true), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "int64"])
@pytest.mark.parametrize("kind", COLUMNS)
def test_a_column(kind, dtype):
    x = COLUMNS[kind](np.ma.masked_equal(np.array([1, 99, 3], dtype), 99))
    for _ in range(2):
        assert flat(y := actkit.standardize(x, skipna=True)) == [-1, None, 1]
        assert [*map(flat, actkit.moments(x, skipna=True))] == [[2], [1]]
        assert [*map(flat, actkit.minmax(x, skipna=True))] == [[1], [3]]
        assert [*map(flat, (*actkit.minmax(x[1:2], skipna=True), *actkit.moments(x[1:2], skipna=True)))] == [[None]] * 4
        with pytest.raises(ValueError, match="skipna=True"):
            actkit.standardize(x)
    assert kind != "masked" or y.dtype == actkit.standardize(x.data).dtype


@pytest.mark.parametrize("kind", COLUMNS)
def test_nan_is_skipped_too_but_stays_nan(kind):
    y = flat(actkit.standardize(COLUMNS[kind](np.ma.array([1, math.nan, 9, 3], mask=[0, 0, 1, 0])), skipna=True))
    assert math.isnan(y.pop(1)) and y == [-1, None, 1]


@pytest.mark.parametrize("kind", COLUMNS)
def test_the_extremes_of_ids_are_exact(kind):
    x = COLUMNS[kind](np.ma.masked_equal([2**60 + 1, 0, 2**60 + 3], 0))
    assert [*map(flat, actkit.minmax(x, skipna=True))] == [[2**60 + 1], [2**60 + 3]]


@pytest.mark.parametrize("dtype", ["float32", "int16"])
@pytest.mark.parametrize("axis", [0, 1, None])
@pytest.mark.parametrize("kind", TABLES)
def test_a_table(kind, axis, dtype):
    values = np.ma.masked_equal(np.array([[1, 0, -7], [0, 0, 0], [3, 0, 2], [0, 0, 5], [4, 0, -1]], dtype), 0)
    x, wide = TABLES[kind](values), values.astype(float)
    mean, spread = wide.mean(axis, keepdims=True), wide.std(axis, keepdims=True)
    assert_values(actkit.standardize(x, axis, eps=1, skipna=True), (wide - mean) / np.ma.sqrt(spread**2 + 1))
    results = *actkit.moments(x, axis, skipna=True), *actkit.minmax(x, axis, keepdims=axis == 1, skipna=True)
    for result, true in zip(results, (mean, spread**2, wide.min(axis), wide.max(axis))):
        assert_values(result, true)


def test_columns_of_several_types():
    x = {"id": pa.array([2**60 + 1, None, 5]), "level": pa.array([None, 1, 3], "float32"), "whole": [1, 1, 1]}
    for table in (pa.table(x), pl.DataFrame(x), pa.table(x).to_pandas(types_mapper=pd.ArrowDtype)):
        assert flat(actkit.standardize(table, 0, skipna=True)) == [1, None, 0, None, -1, 0, -1, 1, 0]
    assert flat(actkit.minmax(pa.table(x), 0, skipna=True)[1]) == [2**60 + 1, 3, 1]


@pytest.mark.parametrize(
    "dtype", ["float16", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4, ">f4", "uint8", "bool"]
)
def test_masked_arrays_of_any_type_are_left_as_they_are(dtype):
    x = np.ma.array(np.array([0, 1, 1], dtype), mask=[0, 0, 1])
    assert actkit.standardize(x, skipna=True).astype(float).filled(9).tolist() == [-1, 1, 9]
    assert [float(each) for each in actkit.minmax(x, skipna=True)] == [0, 1]
    assert x.data.tolist() == [0, 1, 1] and x.mask.tolist() == [False, False, True]
    assert actkit.minmax(x[2:].reshape(()), skipna=True)[0] is np.ma.masked


def test_in_place():
    for x in (np.ma.masked_equal([1.0, 9, 3], 9), pd.Series([1, None, 3], dtype="Float32")):
        assert actkit.standardize(x, skipna=True, inplace=True) is x and flat(x) == [-1, None, 1]


def test_a_gradient_never_reads_what_is_missing():
    x, cotangent = np.ma.masked_equal([1.0, 9, 3, 4], 9), np.array([1.0, 2, 4, 8])
    for function, seed in [(actkit.standardize, cotangent), (actkit.moments, (1, 1)), (actkit.minmax, (1, 1))]:
        for make in COLUMNS.values():
            with pytest.raises(ValueError, match="with vjp and on Dask, make them NaN first"):
                actkit.vjp(function)(seed, make(x), skipna=True)
    true = np.insert(actkit.vjp(actkit.standardize)(cotangent[~x.mask], x.compressed()), 1, 0)
    assert_allclose(actkit.vjp(actkit.standardize)(cotangent, x.filled(np.nan), skipna=True), true)


@pytest.mark.parametrize(("dtypes", "result"), [(("int16", "uint16"), "float64"), (("int8", "float16"), "float16")])
def test_skipping_does_not_change_the_common_type_of_columns(dtypes, result):
    x = pd.DataFrame({"a": np.array([1], dtypes[0]), "b": np.array([3], dtypes[1])})
    for skipna in (False, True):
        assert actkit.standardize(x, 1, skipna=skipna).equals(pd.DataFrame({"a": [-1], "b": [1]}, dtype=result))
