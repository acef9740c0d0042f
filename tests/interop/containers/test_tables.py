"""Polars and Arrow. Every expected value is written out, or comes from NumPy on the plain values."""

import math
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import actkit
from tests.interop.common import both, centred, run_python, softmax, summary

pa, pl = pytest.importorskip("pyarrow"), pytest.importorskip("polars")

MATRIX = np.array([[-1.0, 2, 0], [3, -4, 1]])
LONG = 1 << 18


class Polars:
    column = staticmethod(lambda values: pl.Series("level", pl.from_arrow(values, rechunk=False)))
    table = staticmethod(lambda columns: pl.from_arrow(pa.table(columns), rechunk=False))
    to_arrow = staticmethod(lambda x: x.to_arrow())


class Chunked:
    column = staticmethod(lambda values: values if isinstance(values, pa.ChunkedArray) else pa.chunked_array([values]))
    table = staticmethod(pa.table)
    to_arrow = staticmethod(lambda x: x)


class Contiguous(Chunked):
    column = staticmethod(lambda values: values)
    table = staticmethod(pa.record_batch)


@pytest.fixture(params=[Polars, Chunked, Contiguous])
def kind(request):
    return request.param


in_chunks = pytest.mark.parametrize("kind", [Polars, Chunked])


def matrix(kind, values=MATRIX, names="abc"):
    return kind.table(dict(zip(names, map(pa.array, values.T))))


def listed(kind, x):
    """A column as its type and values; a table as those of each column, by name."""
    x = kind.to_arrow(x)
    if hasattr(x, "column_names"):
        return {name: listed(Chunked, column) for name, column in zip(x.column_names, x.columns)}
    return str(x.type), ["nan" if value != value else value for value in x.to_pylist()]


def plain(kind, table):
    return np.transpose([values for _, values in listed(kind, table).values()])


@pytest.mark.parametrize("missing", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "uint16", "int64", "uint64", "bool"])
def test_a_column_comes_back_as_it_was_with_the_type_rules_of_an_array(kind, dtype, missing):
    values, mask = np.arange(12).astype(dtype), (np.arange(12) % 3 == 1) & missing
    x = kind.column(pa.array(values, mask=mask))[3:]  # an offset that is no whole byte of the validity bits
    assert actkit.backend_for(x).name == "numpy" and "backend: numpy" in actkit.relu.explain(x)
    for kernel in 2 * [actkit.abs, actkit.sigmoid, actkit.isnan]:
        y = kernel(x)
        assert listed(kind, y) == listed(Chunked, pa.array(kernel(values), mask=mask)[3:])
        assert isinstance(y, pa.Array if kind is Contiguous else type(x))
        assert kind is not Polars or y.name == "level"


def test_nulls_are_united_and_nan_is_not_one(kind):
    x, other = kind.column(pa.array([math.nan, None, -4, 9])), kind.column(pa.array([1, 1, 1, None], "int8"))
    assert listed(kind, actkit.sqrt(x)) == ("double", ["nan", None, "nan", 3])
    assert listed(kind, actkit.add(other, x)) == ("double", ["nan", None, -3, None])
    assert listed(kind, actkit.add(np.ma.array([1, 1, 1, 1], mask=[0, 0, 1, 0]), x)) == (
        "double",
        ["nan", None, None, 10],
    )
    assert listed(kind, actkit.clip(np.full(4, 5), max=other)) == ("int64", [1, 1, 1, None])
    assert [listed(kind, y) for y in both(other)] == [("float", [2, 2, 2, None]), ("bool", [True, True, True, None])]
    for kernel in (actkit.softmax, actkit.minmax):
        with pytest.raises(ValueError, match="fill_null"):
            kernel(x)
    assert actkit.minmax(other.fill_null(0))[0] in (0, pa.scalar(0, "int8"))


def test_empty_and_wholly_null_data(kind):
    for values in ([], [None, None]):
        assert listed(kind, actkit.exp(kind.column(pa.array(values, "float32")))) == ("float", values)
        assert listed(kind, actkit.exp(kind.table({"a": pa.array(values, "int8")}))) == {"a": ("float", values)}
    assert listed(kind, actkit.exp(kind.table({}))) == {}
    assert actkit.exp(pa.chunked_array([], "float32")).type == pa.float32()


def test_each_column_of_a_table_keeps_its_name_type_and_nulls(kind):
    x = kind.table(
        {"single": pa.array([-1, 2], "float32"), "id": [-(2**60) - 1, 3], "maybe": pa.array([None, -2], "int16")}
    )
    assert type(y := actkit.abs(x)) is type(x)
    assert listed(kind, y) == {
        "single": ("float", [1, 2]),
        "id": ("int64", [2**60 + 1, 3]),
        "maybe": ("int16", [None, 2]),
    }
    assert [type for type, _ in listed(kind, actkit.sigmoid(x)).values()] == ["float", "double", "float"]


def test_parameters_lie_along_a_table_as_along_a_matrix(kind):
    x, by_column, by_row = matrix(kind), np.array([1.0, 2, 3]), np.array([10.0, 20])
    for mean in (by_column, [1, 2, 3], kind.column(pa.array(by_column)), matrix(kind, by_column[None])):
        assert_array_equal(plain(kind, actkit.normalize(x, mean=mean, std=2)), (MATRIX - by_column) / 2)
    for mean in (by_row, kind.column(pa.array(by_row))):
        assert_array_equal(plain(kind, actkit.normalize(x, mean=mean, std=1, axis=0)), MATRIX - by_row[:, None])
    assert_array_equal(plain(kind, actkit.kernel(lambda x: x * by_column)(x)), MATRIX * by_column)
    assert_array_equal(plain(kind, actkit.add(MATRIX, x)), 2 * MATRIX)
    assert_array_equal(plain(kind, actkit.add(matrix(kind, MATRIX[:1]), x)), MATRIX[:1] + MATRIX)


def test_a_parameter_is_checked_and_traced_on_its_own_values(kind):
    x = kind.table({"a": [1.0, None], "b": [2.0, -1]})
    assert listed(kind, actkit.hardshrink(x, actkit.abs(x))) == {"a": ("double", [0, None]), "b": ("double", [0, 0])}
    with pytest.raises(ValueError, match="lambd"):
        actkit.hardshrink(x, x)
    times = actkit.kernel(lambda x, /, n: (x * n).astype(np.int64))
    small, factors = kind.table({name: pa.array([200], "uint8") for name in "ab"}), kind.table({"a": [2], "b": [2**40]})
    assert plain(kind, times(small, factors)).tolist() == [[400, 200 * 2**40]]


def test_row_functions_see_the_whole_table(kind):
    x = kind.table({"a": pa.array(MATRIX[:, 0], "float32"), "b": MATRIX[:, 1].astype(int), "c": MATRIX[:, 2]})
    for axis in (0, 1, None):
        assert_allclose(plain(kind, actkit.softmax(x, axis)), softmax(MATRIX, axis), rtol=1e-6)
    assert_allclose(plain(kind, centred(x)), MATRIX - MATRIX.mean())
    assert [type for type, _ in listed(kind, actkit.softmax(x, 0)).values()] == ["float", "double", "double"]


def test_returned_reductions(kind):
    x = matrix(kind)
    sums, positions, largest, full = summary(x)
    assert listed(kind, sums) == {"a": ("double", [2]), "b": ("double", [-2]), "c": ("double", [1])}
    assert listed(kind, positions) == ("int64", [1, 0])
    assert_array_equal(plain(kind, full), MATRIX - MATRIX.min(0))
    own_sum = (pl.Series if kind is Polars else pa.array)([1.0, 2]).sum()
    assert (type(largest), largest) == (type(own_sum), own_sum)
    assert listed(kind, actkit.kernel(lambda x: x.sum(1, keepdims=True))(x)) == {"0": ("double", [1, 0])}

    mean, variance = actkit.moments(x, 0)
    assert_array_equal(
        plain(kind, actkit.normalize(x, mean=mean, std=actkit.sqrt(variance))), np.sign(MATRIX - MATRIX[::-1])
    )
    ids = kind.table({"small": pa.array([1, 2], "int8"), "large": [2**60, 2**60 + 1]})
    assert listed(kind, actkit.minmax(ids, 0)[1]) == {"small": ("int8", [2]), "large": ("int64", [2**60 + 1])}
    column = kind.column(pa.array([1, 5, 3], "int16"))
    assert listed(kind, actkit.clip(column, actkit.minmax(column)[1])) == ("int16", [5, 5, 5])


def test_names_are_compared_and_axes_never_confused(kind):
    x, square = matrix(kind), matrix(kind, MATRIX[:, :2])
    for other in (matrix(kind, names="cba"), matrix(kind, MATRIX[:, :1])):
        with pytest.raises(ValueError, match="add: the tables' columns differ"):
            actkit.add(x, other)
    for a, b in [(x, np.ones((2, 2, 3))), (matrix(kind, MATRIX[:, :1]), MATRIX), (kind.column(pa.array([1])), MATRIX)]:
        with pytest.raises(ValueError, match="do not cover"):
            actkit.add(a, b)
    with pytest.raises(ValueError, match="keepdims=True"):
        actkit.kernel(lambda x: x - x.mean(1))(square)
    with pytest.raises(ValueError, match="either axis"):
        actkit.subtract(square, square["a"])
    assert plain(kind, actkit.subtract(square, square["a"].to_numpy()[:, None])).tolist() == [[0, 3], [0, -7]]


@in_chunks
@pytest.mark.parametrize("length", [12, LONG])
def test_chunks_that_end_at_different_rows(kind, length):
    rng = np.random.default_rng(0)
    a, b, c = rng.integers(-9, 9, (3, length)).astype(float)
    mask = rng.random(length) < 0.2
    first = pa.chunked_array([pa.array(a[part], mask=mask[part]) for part in np.split(np.arange(length), [3, 3, 7])])
    second = pa.chunked_array(np.split(b, [length // 2]))
    kernel = actkit.kernel(lambda a, b, c: a * b + c)
    assert listed(kind, kernel(kind.column(first), kind.column(second), c)) == listed(
        Chunked, pa.array(a * b + c, mask=mask)
    )
    wanted = pa.table({"a": pa.array(a * c + 1, mask=mask), "b": b * c + 2})
    y = kernel(kind.table({"a": first, "b": second}), c[:, None], kind.column(pa.chunked_array([[1], [2]])))
    assert listed(kind, y) == listed(Chunked, wanted)
    assert_allclose(kind.to_arrow(centred(kind.column(second))), b - b.mean())


@pytest.mark.parametrize(
    "make",
    [
        lambda v: pl.Series(v),
        lambda v: pl.DataFrame({"a": v[: LONG // 2], "b": v[LONG // 2 :]}),
        lambda v: pl.concat([*map(pl.Series, np.split(v, 2))], rechunk=False),
        lambda v: pa.array(v),
        lambda v: pa.array(v, mask=v > 0.5),
        lambda v: pa.chunked_array(np.split(v, 2)),
        lambda v: pa.table({"a": pa.chunked_array(np.split(v[: LONG // 2], 2)), "b": v[LONG // 2 :]}),
        lambda v: pytest.importorskip("pandas").Series(pa.array(v), dtype="double[pyarrow]"),
    ],
)
def test_the_loop_reads_the_inputs_own_memory_and_writes_the_results(make, monkeypatch):
    def columns(x):
        x = x.array.__arrow_array__() if hasattr(x, "iloc") else x
        if isinstance(x, pl.Series):
            return [chunk.to_arrow() for chunk in x.get_chunks()]
        if isinstance(x, pa.Array):
            return [x]
        return [each for part in (x.chunks if hasattr(x, "chunks") else x) for each in columns(part)]

    def addresses(x):
        return {chunk.buffers()[1].address + 8 * chunk.offset for chunk in columns(x)}

    class Spy:
        name = "spy"

        def run(self, call):
            read.add(call.inputs[0].ctypes.data)
            results.append(call.evaluate(np) if call.out is None else call.out)
            return results[-1]

    x, read, results = make(np.linspace(0, 1, LONG)), set(), []
    monkeypatch.setattr(actkit.backends.registry, "choose", lambda *_: Spy())
    y = actkit.kernel(lambda x: x + 1)(x)
    written = {result.ctypes.data for result in results}
    assert read == addresses(x) and addresses(y) <= written and sum(result.size for result in results) == LONG


def test_nothing_is_written(kind):
    x, out = kind.column(pa.array([-1.0, 2])), np.ones(2)
    for call in 2 * [
        lambda: actkit.relu(x, inplace=True),
        lambda: actkit.relu(x, out=out),
        lambda: actkit.relu(out, out=x),
    ]:
        with pytest.raises(TypeError, match=r"immutable.*take a new result"):
            call()
    assert listed(kind, x) == ("double", [-1, 2]) and out.tolist() == [1, 1]


@pytest.mark.parametrize(
    "column", [pa.array(["1"]), pa.array([1], pa.timestamp("s")), pa.array([1], pa.decimal128(5)), pa.nulls(1)]
)
def test_a_column_that_is_not_real_numbers_is_refused(kind, column):
    with pytest.raises(TypeError, match=r"relu: x holds .*cast\("):
        actkit.relu(kind.column(column))
    with pytest.raises(TypeError, match=r"relu: the column 'odd' of x holds .*cast\("):
        actkit.relu(kind.table({"fine": [1.0], "odd": column}))


@pytest.mark.parametrize(
    "x",
    [
        pa.array([2], pa.date32()),
        pa.array([2], pa.timestamp("s")),
        pa.array([2], pa.duration("s")),
        pa.array([2]).dictionary_encode(),
        pa.array([{"a": 2}]),
        pa.chunked_array([[[2]]]),
        pa.RunEndEncodedArray.from_arrays([1], [2]),
        pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([[2]])),
        pl.Series([2], dtype=pl.Date),
        pl.Series(["c"], dtype=pl.Enum(["a", "b", "c"])),
        pl.Series([[2]]),
        pl.Series([{"a": 2}]),
    ],
    ids=lambda x: str(x.dtype if isinstance(x, pl.Series) else x.type),
)
def test_the_conversion_that_a_refusal_names_works(x):
    pytest.importorskip("pyarrow.compute")
    with pytest.raises(TypeError, match="relu: x holds") as caught:
        actkit.relu(x)
    advice = re.search(r"[\w.]+\(\S*\)", str(caught.value).partition("; ")[2])[0]
    names = {"x": x, "cast": x.cast, "pa": pa, "pyarrow": pa, "pl": pl, "np": np}
    assert np.ravel(actkit.relu(eval(advice, names))).tolist() == [2]


def test_a_column_keeps_an_empty_name():
    table = pl.DataFrame({"": [-1, 2], "column_0": [3, -4]})
    assert actkit.relu(table).to_dict(as_series=False) == {"": [0, 2], "column_0": [3, 0]}


def test_what_would_lose_nulls_is_refused(kind):
    x = kind.column(pa.array([1.0, None]))
    with pytest.raises(TypeError, match="stack"):
        actkit.relu([x, x])
    with pytest.raises(TypeError, match=r"np\.asarray\(x\)"):
        actkit.kernel(lambda a: a + actkit.relu(x))(np.ones(2))
    with pytest.raises(actkit.TraceError):
        actkit.kernel(lambda a: a + x)(np.ones(2))
    with pytest.raises(TypeError, match="null"):
        actkit.add(x, pa.scalar(None, "float64"))
    with pytest.raises(TypeError, match="one library"):
        actkit.add(pl.Series([1]), pa.array([1]))
    for each in (x, x[:1]):
        with pytest.raises(TypeError, match=r"relu: .* has no bfloat16"):
            actkit.relu(each, dtype="bfloat16")


def test_a_column_without_nulls_is_checked_once(counts):
    for n in range(20, 40):
        assert actkit.tanh(pl.Series(np.zeros(n))).sum() == actkit.tanh(pa.array(np.zeros(n))).sum().as_py() == 0
    assert counts["checks"] <= 2  # one for each class


def test_lazy_polars_is_told_what_to_write():
    frame = pl.DataFrame({"a": [-1.0, None, 2]})
    with pytest.raises(TypeError, match=r"x\.collect\(\)"):
        actkit.relu(frame.lazy())
    with pytest.raises(TypeError, match=r"x\.map_batches\(kernel\)"):
        actkit.relu(pl.col("a"))
    assert frame.lazy().select(pl.col("a").map_batches(actkit.relu)).collect()["a"].to_list() == [0, None, 2]


def test_the_defaults_of_polars_are_refused():
    frame = matrix(Polars)
    with pytest.raises(actkit.TraceError, match="axis=0"):
        actkit.kernel(lambda t: t - t.mean())(frame)
    with pytest.raises(actkit.TraceError, match="ddof"):
        actkit.kernel(lambda t: t / t.std())(frame["a"])


def test_arrows_metadata_is_kept_where_it_is_still_true():
    schema = pa.schema([pa.field("a", "int8", False, {"unit": "m"})], {"source": "probe"})
    x = pa.table([[-1, 2]], schema=schema)
    assert actkit.abs(x).schema.equals(schema, check_metadata=True)
    assert actkit.add(x, pa.table({"a": [1, None]})).schema.field("a").nullable
    frame = pytest.importorskip("pandas").DataFrame({"a": [1, 4]}, index=range(5, 7), dtype="Int64")
    assert actkit.abs(pa.table(frame)).to_pandas().equals(frame)
    assert actkit.divide(pa.table(frame), 2).to_pandas()["a"].tolist() == [0.5, 2]


@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_a_changed_column_does_not_come_back_as_pandas_index(dtype):
    pd = pytest.importorskip("pandas")
    table = pa.table(pd.DataFrame({"a": [1, 2, 3]}, pd.Index([5, 9, 6], name="id"), dtype=dtype))
    for _ in range(2):
        assert actkit.negative(table).to_pandas().to_dict("list") == {"a": [-1, -2, -3], "id": [-5, -9, -6]}


def test_a_changed_column_does_not_come_back_as_a_later_level_of_pandas_index():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"a": [1.0, 2.0, 3.0], "id": [5.0, 9.0, 6.0]}).set_index("id", append=True)
    table = pa.table(frame)  # from pandas 3 on, the first level is a range, which takes no column
    for _ in range(2):
        assert actkit.negative(table).to_pandas()["id"].tolist() == [-5, -9, -6]


def test_arrow_backed_pandas_columns_stay_so():
    pd = pytest.importorskip("pandas")
    x = pd.Series(
        pd.arrays.ArrowExtensionArray(pa.chunked_array([[math.nan], [None, -4.0]])), list("abc"), name="level"
    )
    y = actkit.abs(x)
    assert (y.dtype, y.name, list(y.index), [*map(str, y)]) == (x.dtype, "level", list("abc"), ["nan", "<NA>", "4.0"])
    assert [str(each.dtype) for each in both(x)] == ["double[pyarrow]", "bool[pyarrow]"]
    assert actkit.abs(x, dtype="float16").dtype == "halffloat[pyarrow]"

    types = {"arrow": "int16[pyarrow]", "plain": "float32", "nullable": "Int16", "again": "int16[pyarrow]"}
    frame = pd.DataFrame([[-1, 2, 3, 4], [5, 6, -7, 8]], columns=[*types]).astype(types)
    pd.testing.assert_frame_equal(actkit.abs(frame), frame.abs())
    assert [*map(str, actkit.softmax(frame).dtypes)] == ["float[pyarrow]", "Float32", "Float32", "float[pyarrow]"]
    assert actkit.minmax(frame[["arrow", "again"]], 0)[0].equals(frame[["arrow", "again"]].min())
    assert actkit.add(frame["plain"], frame["arrow"]).dtype == "float[pyarrow]"

    for out in (x.astype("float[pyarrow]"), pd.Series(0, x.index, "Float32")):
        dtype = out.dtype
        assert [*map(str, actkit.abs(x, out=out))] == ["nan", "<NA>", "4.0"] and out.dtype == dtype
    shared, wanted = frame[:], frame.abs()
    pd.testing.assert_frame_equal(actkit.abs(frame, inplace=True), wanted)
    assert shared["arrow"].tolist() == [-1, 5]


@pytest.mark.slow
def test_each_library_needs_no_other(tmp_path):
    program = """
        import sys
        name = sys.argv[1]
        sys.modules.update(dict.fromkeys({"polars", "pyarrow", "pandas", "narwhals"} - {name}))
        import actkit
        if name == "polars":
            import polars
            print(actkit.abs(polars.DataFrame({"a": [-1, None]})).to_dicts())
        else:
            del sys.modules["pandas"]  # Arrow looks for it by itself
            import pyarrow
            print(actkit.abs(pyarrow.table({"a": [-1, None]})).to_pylist())
    """
    for name in ("polars", "pyarrow"):
        assert run_python(tmp_path, program, name) == "[{'a': 1}, {'a': None}]"


@pytest.mark.parametrize("dtype", ["float16", "float64", "uint8", "int64", "bool"])
def test_a_slice_of_a_short_table(kind, dtype):
    values = np.arange(36).reshape(12, 3).astype(dtype)
    x = matrix(kind, values)
    x = x if kind is Contiguous else (pl.concat if kind is Polars else pa.concat_tables)([x[:5], x[:0], x[5:]])
    for kernel in 2 * [actkit.abs, actkit.sigmoid, actkit.softmax]:
        assert listed(kind, kernel(x[3:9])) == listed(kind, matrix(kind, kernel(np.asfortranarray(values[3:9]))))


def test_a_column_of_an_extension_type_is_refused():
    periods = pa.table(pytest.importorskip("pandas").period_range("2020", periods=2, name="a").to_frame(index=False))
    for x in (periods, periods["a"]):
        with pytest.raises(TypeError, match="holds extension"):
            actkit.kernel(lambda x: x + 1)(x)


def test_a_short_table_of_one_type_is_checked_once(counts, kind):
    kernel = actkit.kernel(lambda x: x + 1)
    for rows in range(1, 6):
        values = np.arange(rows * 3.0).reshape(rows, 3)
        y = kernel(x := matrix(kind, values))
        assert type(y) is type(x)
        assert listed(kind, y) == listed(kind, matrix(kind, values + 1))
    assert counts["checks"] <= 2  # one row has a layout of its own
    others = {"a": [1.0, 2], "b": [None, 3.0]}, {"a": [1.0], "b": [-(2**60) - 1], "c": [2.0]}, {"a": [1.0], "b": [True]}
    for columns in others:  # each has the dispatch key of the tables above
        actkit.abs(x)
        wanted = {name: listed(Chunked, actkit.abs(pa.array(values))) for name, values in columns.items()}
        assert [*listed(kind, actkit.abs(kind.table(columns))).items()] == [*wanted.items()]
    assert listed(kind, actkit.isnan(x[:1])) == {name: ("bool", [False]) for name in "abc"}
