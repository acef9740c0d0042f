import numpy as np
import pytest
from numpy.testing import assert_allclose

import actkit
from tests.interop.common import both, centred, softmax, summary

pd = pytest.importorskip("pandas")
assert_frame_equal, assert_series_equal = pd.testing.assert_frame_equal, pd.testing.assert_series_equal


@pytest.fixture
def series():
    return pd.Series(np.float32([-1, 2, -3]), index=pd.Index(list("abc"), name="key"), name="level")


@pytest.fixture
def frame():
    return pd.DataFrame([[-1, 2, 0], [3, -4, 1]], index=["r", "s"], columns=list("abc"), dtype=float)


@pytest.fixture
def mixed():
    columns = {
        "single": np.float32([-1, 2]),
        "count": [2**60 + 1, -3],
        "double": [0.5, -0.5],
        "maybe": pd.array([None, -2], "Int16"),
        "again": np.float32([4, -4]),
    }
    return pd.DataFrame(columns, index=[10, 20])


def test_labels_name_and_attributes_are_kept(series, frame):
    series.attrs["unit"] = "m"
    assert_series_equal(actkit.relu(series), series.clip(lower=0))
    assert actkit.relu(series).attrs == {"unit": "m"}
    assert_frame_equal(actkit.tanh(frame), np.tanh(frame))
    assert_series_equal(actkit.add(np.float32([1, 2, 3]), series), series + np.float32([1, 2, 3]))
    assert actkit.add(series, series.rename("other")).name is None
    for x in (series, frame):
        assert actkit.backend_for(x).name == "numpy" and "backend: numpy" in actkit.relu.explain(x)


def test_empty_repeated_and_nested_labels(frame):
    nested = frame.set_axis(pd.MultiIndex.from_tuples([(1, "a"), (1, "a"), (2, "b")]), axis=1)
    for x in (frame.iloc[:0], frame.iloc[:, :0], frame.set_axis(["a", "a"]), nested):
        assert_frame_equal(actkit.negative(x), -x)


def test_each_column_keeps_its_own_type(mixed):
    assert_frame_equal(actkit.abs(mixed), mixed.abs(), check_exact=True)
    assert_frame_equal(actkit.abs(mixed[:0]), mixed[:0])
    assert list(map(str, actkit.sigmoid(mixed).dtypes)) == ["float32", "float64", "float64", "Float32", "float32"]


def test_the_columns_are_found_without_pandas_private_blocks(mixed, monkeypatch):
    monkeypatch.setattr("actkit.interop.containers.pandas._blocks", lambda x: ())
    for _ in range(2):
        assert_frame_equal(actkit.abs(mixed), mixed.abs(), check_exact=True)


def test_parameters_follow_the_columns_of_a_mixed_frame(mixed):
    offsets = np.arange(5.0)
    wanted = mixed.astype("Float64") - offsets
    shift = actkit.kernel(lambda x: x - offsets)
    labelled = pd.Series(offsets, mixed.columns)
    for y in (shift(mixed), actkit.normalize(mixed, mean=labelled, std=1), actkit.subtract(mixed, offsets)):
        assert_frame_equal(y.astype("Float64"), wanted)


def test_a_series_lies_where_a_vector_would(frame):
    assert_frame_equal(
        actkit.normalize(frame, mean=frame.mean(), std=frame.std()), (frame - frame.mean()) / frame.std()
    )
    by_row = frame.mean(axis=1)
    assert_frame_equal(actkit.normalize(frame, mean=by_row, std=1, axis=0), frame.sub(by_row, axis=0))


def test_labels_that_differ_are_never_aligned_or_ignored(series, frame):
    square = frame.iloc[:, :2]
    pairs = [(series, series[::-1]), (frame, frame[::-1]), (frame, series[::-1]), (square, square["a"])]
    pairs += [(series, series[:1]), (series, np.ones((2, 3))), (frame[:1], np.ones((2, 3)))]
    for a, b in pairs:
        with pytest.raises(ValueError, match=r"add: .*labels"):
            actkit.add(a, b)
    with pytest.raises(ValueError, match="labels of out"):
        actkit.relu(series, out=series[::-1].copy())


def test_missing_values_stay_missing():
    x = pd.Series([-1, None, 2], dtype="Int32")
    assert_series_equal(actkit.relu(x), pd.Series([0, None, 2], dtype="Int32"))
    assert_series_equal(
        actkit.add(x, pd.Series([None, 1, 0.5], dtype="Float32")), pd.Series([None, None, 2.5], dtype="Float32")
    )
    assert_series_equal(both(x)[1], pd.Series([False, None, True], dtype="boolean"))
    assert_series_equal(actkit.abs(x.astype("Float64")[::2]), x.astype("Float64")[::2].abs())
    assert actkit.add(pd.Series([1.0, 2]), np.ma.array([1, 1], mask=[1, 0])).isna().tolist() == [True, False]
    with pytest.raises(ValueError, match="skipna"):
        actkit.softmax(x)
    with pytest.raises(TypeError, match="nullable float16"):
        actkit.exp(x, dtype="float16")


def test_reductions_see_the_whole_frame(frame):
    for x in (frame, frame.astype({"a": "float32", "b": "int64"})):
        for axis in (0, 1):
            assert_allclose(actkit.softmax(x, axis), softmax(frame, axis), rtol=1e-6)
        assert_frame_equal(centred(x), frame - frame.to_numpy().mean())
    x = frame.astype({"a": "float32"})
    assert actkit.softmax(x, inplace=True) is x and x["a"].dtype == np.float32
    assert_allclose(x, softmax(frame), rtol=1e-6)


@pytest.mark.skipif(pd.__version__.startswith("2."), reason="in pandas 2 a slice is a view, and sees a write")
def test_writing_does_not_reach_what_shares_the_memory(series, frame, mixed):
    for x in (series, frame, mixed):
        original, wanted, other = x.copy(), x.abs(), x[:]
        assert actkit.abs(x, inplace=True) is x and x.equals(wanted)
        assert other.equals(original)
    outs = frame.astype("float32"), frame.astype(bool)
    assert both(-frame, out=outs)[1] is outs[1]
    assert_frame_equal(outs[0], -2 * frame.astype("float32"))
    assert actkit.negative(np.ones(3), out=series).tolist() == [-1] * 3


def test_a_refused_write_changes_no_column(mixed, series):
    before = mixed.copy()
    with pytest.raises(TypeError, match="cannot hold"):
        actkit.exp(mixed, inplace=True)
    assert_frame_equal(mixed, before)
    with pytest.raises(TypeError, match="out must be of pandas"):
        actkit.relu(series, out=np.zeros(3))
    with pytest.raises(TypeError, match="missing"):
        actkit.relu(pd.Series([1, None, 3], series.index, "Float64"), out=series)
    assert series.tolist() == [-1, 2, -3]


@pytest.mark.parametrize("column", [["a", "b"], pd.Categorical([1, 2]), pd.to_datetime([1, 2]), [1j, 2], [None, 1.0j]])
def test_a_column_that_is_not_real_numbers_is_refused(column):
    for x in (pd.Series(column), pd.DataFrame({"fine": [1.0, 2], "not": column})):
        with pytest.raises(TypeError, match="relu: x holds"):
            actkit.relu(x)


def test_a_parameter_is_checked_on_its_own_values(mixed):
    for x in (mixed, mixed["maybe"]):
        assert actkit.hardshrink(x, x.abs()).max(axis=None) == 0
        assert actkit.celu(x.abs(), x).isna().equals(x.isna())
        with pytest.raises(ValueError, match="lambd"):
            actkit.hardshrink(x, x)


def test_a_list_of_series_is_refused(series):
    with pytest.raises(TypeError, match="Series"):
        actkit.relu([series, series])


def test_a_read_only_column_is_refused_before_any_is_written():
    fixed = np.arange(3.0)
    fixed.flags.writeable = False
    frame = pd.DataFrame({"free": np.arange(3.0), "fixed": fixed}, copy=False)
    with pytest.raises(ValueError, match="read-only"):
        actkit.exp(frame, inplace=True)
    assert frame["free"].tolist() == [0, 1, 2]


def test_one_frame_cannot_take_two_results(frame):
    with pytest.raises(ValueError, match="overlap"):
        actkit.kernel(lambda x: (x + 1, x + 2))(frame, out=(frame, frame))


@pytest.mark.parametrize("kernel", [actkit.tanh, actkit.softmax])
def test_a_container_of_one_type_is_checked_once(counts, kernel):
    for n in range(20, 40):
        series, frame = pd.Series(np.ones(n)), pd.DataFrame(np.ones((n, n)))
        assert kernel(series).index.equals(series.index) and kernel(frame, inplace=True) is frame
        assert_allclose(frame, kernel(np.ones((n, n))))
    assert counts["checks"] <= 3


def test_a_frame_that_was_built_column_by_column(frame):
    built = pd.DataFrame(index=frame.index)
    for name in "cab":
        built[name] = frame[name]
    assert_frame_equal(actkit.abs(built), built.abs())
    assert actkit.abs(built, inplace=True) is built and frame["a"].tolist() == [-1, 3]
    assert_frame_equal(built, frame.abs()[list("cab")])


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("call", [both, lambda x: actkit.kernel(lambda a, b: (a + b, a - b))(x, x)], ids=["1", "2"])
def test_a_result_has_labels_and_attributes_of_its_own(series, frame, mixed, call, nested):
    for x in (series, series.astype("Float32"), frame, mixed):
        for axis, labels in enumerate(x.axes if nested else ()):
            x = x.set_axis(pd.MultiIndex.from_arrays([labels, labels], names=["outer", "inner"]), axis=axis)
        x.attrs["history"] = ["read"]
        names, (changed, other) = [list(labels.names) for labels in x.axes], call(x)
        for labels in changed.axes:
            labels.names = ["new", "newer"][: labels.nlevels]
        changed.attrs["history"].append("changed")
        for untouched in (x, other):
            assert [list(labels.names) for labels in untouched.axes] == names
            assert untouched.attrs == {"history": ["read"]}


def test_a_result_has_a_mask_of_its_own():
    x = pd.Series([1, None], dtype="Float64")
    changed, other = both(x)
    changed.iloc[0] = pd.NA
    assert x.isna().tolist() == other.isna().tolist() == [False, True]


def with_nan(dtype=np.float64, missing=True):
    """NaN, pd.NA and -4. The public constructors would make the first pd.NA too."""
    return pd.Series(pd.arrays.FloatingArray(np.array([np.nan, 1, -4], dtype), np.array([False, missing, False])))


def texts(x):
    return [texts(column) for _, column in x.items()] if x.ndim == 2 else [*map(str, x)]


def test_nan_in_a_nullable_column_is_not_missing():
    x, wanted = with_nan(), ["nan", "<NA>", "4.0"]
    assert texts(actkit.abs(x)) == wanted
    assert texts(actkit.sqrt(x)) == ["nan", "<NA>", "nan"]
    assert texts(actkit.isnan(x)) == ["True", "<NA>", "False"]
    assert texts(actkit.add(pd.Series([np.nan, 1, 3]), np.ma.array([1, 1, 1], mask=[0, 1, 0]))) == wanted
    for table in (pd.DataFrame({"a": x}), pd.DataFrame({"a": x, "b": with_nan(np.float32), "c": x})):
        assert texts(actkit.abs(table)) == [wanted] * table.shape[1]
        assert texts(actkit.abs(table, inplace=True)) == [wanted] * table.shape[1]
    assert texts(actkit.abs(x, inplace=True)) == wanted


@pytest.mark.parametrize("dtype", ["float16", "float64", "Float64"])
def test_nan_written_to_a_nullable_out_is_not_missing(dtype):
    x, out = pd.Series([-1, 4], dtype=dtype), pd.Series([0, None], dtype="Float32")
    assert texts(actkit.sqrt(x.to_frame(), out=out.to_frame())) == [["nan", "2.0"]]
    assert texts(actkit.sqrt(x, out=out)) == ["nan", "2.0"] and out.dtype == "Float32"


def test_nan_spreads_through_a_reduction_of_nullable_columns():
    table = pd.DataFrame({"nullable": with_nan(missing=False), "plain": [0, np.nan, -4]})
    assert texts(actkit.softmax(table)) == [["nan", "nan", "0.5"]] * 2


def test_a_returned_reduction_has_the_labels_of_the_axes_that_are_left(frame, series):
    sums, positions, largest, full = summary(frame)
    assert_series_equal(sums, frame.sum())
    assert_series_equal(positions, pd.Series([1, 0], frame.index))
    assert_frame_equal(full, frame - frame.min())
    assert (type(largest), largest, actkit.minmax(series)) == (np.float64, 3, (-3, 2))
    assert_frame_equal(actkit.kernel(lambda x: x.sum(1, keepdims=True))(frame), frame.sum(axis=1).to_frame())
    assert_frame_equal(actkit.kernel(lambda x: x.sum(0, keepdims=True))(frame), frame.sum().to_frame().T)


def test_a_series_meets_a_reduction_along_the_axis_that_is_left(frame):
    kernel, square = actkit.kernel(lambda x, w: x.sum(1) * w), frame[["a", "b"]]
    assert_series_equal(kernel(square, square["a"]), square.sum(axis=1) * square["a"])
    with pytest.raises(ValueError, match="labels of w"):
        kernel(square, square.loc["r"])


@pytest.mark.parametrize("formula", [lambda x: x - x.mean(1), lambda x: (x[..., None] * np.eye(2)).sum(1)])
def test_a_result_of_the_frames_shape_does_not_take_labels_that_are_not_its_own(frame, formula):
    kernel = actkit.kernel(formula)
    for _ in range(2):
        with pytest.raises(ValueError, match="labels"):
            kernel(frame[["a", "b"]])


def test_each_column_is_reduced_in_its_own_type():
    frame = pd.DataFrame({"a": np.float32([0.1, 0]), "id": [2**60, 2**60 + 1], "b": np.float32([0.1, 0.1])})
    kernel = actkit.kernel(lambda x, /, by: ((x == 0.1).sum(0), x.argmax(0), x.max(0) * by, -x))
    found, positions, largest, full = kernel(frame, [1, 0, 2])
    assert (found.to_dict(), positions.tolist()) == ({"a": 1, "id": 0, "b": 2}, [0, 1, 0])
    assert_series_equal(largest, frame.max() * [1, 0, 2])
    assert full.dtypes.tolist() == [np.float32, np.float64, np.float32]


def test_reductions_of_mixed_and_nullable_columns(mixed):
    with pytest.raises(ValueError, match="missing values"):
        summary(mixed)
    filled = mixed.fillna(1).assign(count=[7, -3])
    plain = filled.to_numpy(float)
    for formula in (lambda x: x.sum(0), lambda x: x.sum(1), lambda x: abs(x[:, None] - x).sum(0)):
        result = actkit.kernel(formula)(filled)
        assert_allclose(result.to_numpy(float), formula(plain))
    assert actkit.kernel(lambda x: x.sum(0))(filled).dtype == "Float64"


def test_the_out_of_a_reduction_has_the_labels_that_are_left(frame):
    frame, kernel = frame.astype({"b": "int16"}), actkit.kernel(lambda x: (x.sum(0), -x))
    outs = pd.Series(0.0, frame.columns), frame * 0.0
    assert all(result is out for result, out in zip(kernel(frame, out=outs), outs))
    assert outs[0].tolist() == [2, -2, 1] and outs[1].equals(-1.0 * frame)
    with pytest.raises(ValueError, match="labels of out"):
        kernel(frame, out=(outs[0][::-1], outs[1]))


def test_a_short_integer_parameter_is_traced_on_its_own_values():
    times = actkit.kernel(lambda x, /, n: (x * n).astype(np.int64))
    for n in (3, 2**40):
        assert times(pd.Series(np.uint8([200, 100])), pd.Series([n, 2])).tolist() == [200 * n, 200]


def test_each_column_of_an_out_must_hold_a_result_that_mixes_the_columns(frame):
    kernel = actkit.kernel(lambda x: (x / 2, x.sum(1)))
    outs = (0 * frame).astype({"b": "int64"}), pd.Series(0.0, frame.index)
    with pytest.raises(TypeError, match="cannot hold"):
        kernel(frame + 1, out=outs)
    assert not outs[0].any(axis=None) and not outs[1].any()


def test_a_float8_column_does_not_round_the_integers_beside_it():
    float8 = pytest.importorskip("ml_dtypes").float8_e4m3fn
    x = pd.DataFrame({"a": np.array([1], float8), "b": np.int8([101])})
    assert actkit.kernel(lambda x: x.sum(1))(x).tolist() == [102]
