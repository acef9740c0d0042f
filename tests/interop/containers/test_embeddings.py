"""Columns of fixed-size lists. The truth is the same call on the plain array, or is written out."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import actkit
from tests.arrays import noise

pa, pl = pytest.importorskip("pyarrow"), pytest.importorskip("polars")


def lists(values, null_rows=None):
    items = pa.array(values.ravel()) if values.ndim == 2 else lists(values.reshape(-1, *values.shape[2:]))
    mask = None if null_rows is None else pa.array(null_rows)
    return pa.FixedSizeListArray.from_arrays(items, values.shape[1], mask=mask)


def halves(x):
    return pa.chunked_array([x[: len(x) // 3], x[:0], x[len(x) // 3 :]])


KINDS = {
    "arrow": lambda x: x,
    "one chunk": lambda x: pa.chunked_array([x]),
    "chunks": halves,
    "polars": lambda x: pl.Series("vector", pl.from_arrow(x)),
    "polars chunks": lambda x: pl.from_arrow(halves(x), rechunk=False),
    "null items in null rows": lambda x: pa.array(x.to_pylist(), x.type),
}


@pytest.fixture(params=KINDS)
def make(request):
    return KINDS[request.param]


def listed(x):
    return x.to_list() if isinstance(x, pl.Series) else x.to_pylist()


def without(values, null_rows):
    return [None if is_null else row for row, is_null in zip(values.tolist(), null_rows)]


norms = actkit.kernel(lambda x: np.sqrt((x * x).sum(-1)))


@pytest.mark.parametrize("has_nulls", [False, True])
@pytest.mark.parametrize(("dtype", "shape"), [("float32", (5,)), ("int8", (1,)), ("bool", (3,)), ("float64", (2, 3))])
def test_a_column_acts_as_its_array_and_keeps_its_null_rows(make, dtype, shape, has_nulls):
    values, nulls = noise((14, *shape), dtype), (np.arange(14) % 4 == 1) & has_nulls
    x, weight = make(lists(values, nulls))[3:13], noise(shape[-1], seed=1)
    calls = [actkit.l2_normalize, actkit.abs, actkit.isnan, norms, lambda x: actkit.layer_norm(x, weight=weight)]
    for call in 2 * [*calls, lambda x: actkit.moments(x, -1, keepdims=True)[1], lambda x: actkit.add(x, x)]:
        y, true = call(x), call(values[3:13])
        assert listed(y) == without(true, nulls[3:13])
        if isinstance(x, pl.Series):
            assert (y.name, y.dtype) == (x.name, pl.Series(true).dtype)
        else:
            assert isinstance(y, pa.ChunkedArray) == isinstance(x, pa.ChunkedArray)
            assert y.type == (lists(true) if true.ndim > 1 else pa.array(true)).type
            y.validate(full=True)


def test_null_rows_are_united_for_each_result(make):
    a, b = (
        make(pa.array(rows, pa.list_(pa.float32(), 2))) for rows in ([[3, 4], None, [1, 0]], [None, [0, 2], [2, 0]])
    )
    assert listed(actkit.add(a, b)) == [None, None, [3, 0]]
    assert listed(actkit.add(a, b[2:])) == [[5, 4], None, [3, 0]] and listed(actkit.add(a, b[:1])) == [None] * 3
    results = actkit.kernel(lambda a, b: (norms(a), norms(b), (a * b).sum(-1), a * 2))(a, b)
    assert [*map(listed, results)] == [[5, None, 1], [None, 2, 2], [None, None, 2], [[6, 8], None, [2, 0]]]
    assert listed(actkit.hardshrink(a, a)) == [[0, 0], None, [0, 0]]


def test_a_null_row_never_enters_a_reduction_down_the_column(make):
    whole, x = (make(lists(np.float32([[1, 2], [9, -9], [3, 6]]), nulls)) for nulls in (None, [False, True, False]))
    for call in 2 * [lambda x: actkit.standardize(x, 0), lambda x: actkit.softmax(x, None), actkit.minmax]:
        call(whole)
        with pytest.raises(ValueError, match="missing values"):
            call(x)
    assert listed(actkit.standardize(x, 0, skipna=True)) == [[-1, -1], None, [1, 1]]
    assert [*map(listed, actkit.moments(x, 0, skipna=True))] == [[2, 4], [1, 4]]
    assert listed(actkit.subtract(x, actkit.moments(x, 0, skipna=True)[0])) == [[-1, -2], None, [1, 2]]
    assert listed(actkit.minmax(x, 0, keepdims=True, skipna=True)[1]) == [[3, 6]]


def test_a_null_item_is_not_a_null_row(make):
    rows = [[1, None, 3], None, [None] * 3, [4, 4, 4]]
    x = make(pa.array(rows, pa.list_(pa.int16(), 3)))
    assert listed(actkit.abs(x)) == listed(actkit.abs(x)) == listed(x) == rows
    assert listed(actkit.standardize(x, skipna=True)) == [[-1, None, 1], None, [None] * 3, [0, 0, 0]]
    assert listed(actkit.minmax(x, 1, skipna=True)[0]) == [1, None, None, 4]
    with pytest.raises(ValueError, match="missing values"):
        actkit.l2_normalize(x)
    nested = make(pa.array([[[1], None], None, [[2], [3]]], pa.list_(pa.list_(pa.int8(), 1), 2)))
    assert listed(actkit.abs(nested)) == [[[1], [None]], None, [[2], [3]]]


@pytest.mark.parametrize(("rows", "size"), [([], 2), ([None], 2), ([[], None, []], 0)])
def test_empty_columns_and_rows(make, rows, size):
    for _ in range(2):
        assert listed(actkit.l2_normalize(make(pa.array(rows, pa.list_(pa.float32(), size))))) == rows


@pytest.mark.parametrize("name", [*KINDS][:-1])
@pytest.mark.parametrize("has_nulls", [False, True])
def test_a_large_column_is_not_copied(name, has_nulls):
    values, nulls = noise((3000, 256)), (np.arange(3000) % 7 == 1) & has_nulls
    x, by_row = KINDS[name](lists(values, nulls))[5:], noise((2995, 1), seed=1)
    kernel = actkit.kernel(lambda x, w: (x * w).max(-1))
    assert listed(kernel(x, by_row)) == without((values[5:] * by_row).max(-1), nulls[5:])
    assert listed(actkit.l2_normalize(x)[990:1010]) == without(actkit.l2_normalize(values[995:1015]), nulls[995:1015])

    class Spy:
        name = "spy"

        def run(self, call):
            read.append(call.inputs[0])
            return call.evaluate(np)

    read = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(actkit.backends.registry, "choose", lambda *_: Spy())
        norms(x)
    assert sum(map(len, read)) == len(x) and all(np.shares_memory(each, values) for each in read)


def test_a_column_in_one_chunk_is_checked_once(counts):
    for n in range(20, 30):
        for x in (lists(np.ones((n, 4)), np.arange(n) == 1), pl.Series(np.ones((n, 4)))):
            assert listed(actkit.l2_normalize(x))[0] == [0.5] * 4
    assert counts["checks"] <= 2  # one for each class


def test_arrow_keeps_the_field_of_its_lists():
    x = pa.array([[3, 4]], pa.list_(pa.field("element", pa.float32(), False), 2))
    assert actkit.l2_normalize(x).type.equals(x.type, check_metadata=True)
    assert str(actkit.quantize(x, 1, dtype="int8").type) == "fixed_size_list<element: int8 not null>[2]"


def test_what_is_unclear_is_refused(make):
    x = make(lists(np.float32([[3, 4], [0, 2]])))
    with pytest.raises(ValueError, match="either axis"):
        actkit.divide(x, norms(x))
    assert_allclose(listed(actkit.divide(x, norms(x).to_numpy()[:, None])), [[0.6, 0.8], [0, 1]])
    table = (pl.DataFrame if isinstance(x, pl.Series) else pa.table)({"vector": x})
    with pytest.raises(TypeError, match=r"pass x\['vector'\]"):
        actkit.l2_normalize(table)
    with pytest.raises(TypeError, match="immutable"):
        actkit.l2_normalize(x, inplace=True)
    with pytest.raises(TypeError, match="x holds"):
        actkit.relu(make(pa.array([["a"]], pa.list_(pa.string(), 1))))


def test_each_remedy_gives_the_vectors():
    rows, pd = [[0, 4], None], pytest.importorskip("pandas")
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.float32(rows[:1]))
    decimals = pa.array(rows, pa.list_(pa.decimal128(5, 1), 2))
    remedies = [
        (pa.array(rows), "x.cast(pa.list_(x.type.value_type, n))"),
        (pl.Series(rows), "x.list.to_array(n)"),
        (decimals, "cast(pa.list_(pa.float64(), 2))"),
        (pl.from_arrow(decimals), "cast(pl.Array(pl.Float64, (2,)))"),
        (tensors, "x.to_numpy_ndarray()"),
        (pa.chunked_array([tensors]), "x.combine_chunks().to_numpy_ndarray()"),
        (pd.Series([np.float32(rows[0])]), "np.stack(x.to_numpy())"),
        (pd.Series(pd.arrays.ArrowExtensionArray(lists(np.float32(rows[:1])))), "np.stack(x.to_numpy())"),
    ]
    for x, remedy in remedies:
        with pytest.raises(TypeError, match=re.escape(remedy)):
            actkit.l2_normalize(x)
        y = actkit.l2_normalize(eval("x." * remedy.startswith("cast") + remedy, globals() | {"x": x, "n": 2}))
        assert (y.tolist() if isinstance(y, np.ndarray) else listed(y)) == [[0, 1], None][: len(x)]


def test_a_lazy_query():
    frame = pl.LazyFrame({"v": pl.Series([[0, 2], None], dtype=pl.Array(pl.Float32, 2))})
    assert frame.select(pl.col("v").map_batches(actkit.l2_normalize)).collect()["v"].to_list() == [[0, 1], None]


def test_a_total_under_a_null_row_cannot_overflow(make):
    values, nulls = np.array([[1, 2], [2**62, 2**62], [-3, 4]]), [False, True, False]
    total = actkit.kernel(lambda x: x.sum(-1))
    spread = actkit.kernel(lambda x: np.where(x > 0, x.sum(-1, keepdims=True), x))
    both = actkit.kernel(lambda x, y: (x.sum(-1), y.sum(-1)))
    x, whole = make(lists(values, nulls)), make(lists(values))
    for _ in range(2):
        assert listed(total(x)) == [3, None, 1] and listed(spread(x)) == [[3, 3], None, [-3, 1]]
        for call in (lambda: total(whole), lambda: spread(whole), lambda: both(x, whole)):
            with pytest.raises(ValueError, match="no int64 value"):
                call()
