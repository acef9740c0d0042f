"""Objects that `np.asarray` reads, and that have nothing to lose by it."""

import array
import collections
import ctypes
import decimal
import fractions
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import actkit
from tests import memory
from tests.arrays import assert_same
from tests.interop.common import summary

VALUES = np.float32([[-1, 2, -3], [4, -5, 6]])


class Readable:
    """It counts how often it is read, as that may mean decoding a file."""

    def __init__(self, values, **attributes):
        vars(self).update(attributes, values=values, reads=0)

    def __array__(self, dtype=None, copy=None):
        self.reads += 1
        return self.values


def assert_acts_as(x, values):
    """In each place of a call, the first time and when the call is repeated."""
    assert actkit.backend_for(x).name == "numpy" and "backend: numpy" in actkit.relu.explain(x)
    ones = np.ones(values.shape, np.float32)
    calls = [
        actkit.abs,
        actkit.sigmoid,
        lambda x: actkit.add(ones, x),
        lambda x: actkit.add(x, x),
        lambda x: actkit.clip(ones, max=x),
        lambda x: actkit.minmax(x, 0, keepdims=True)[1],
        lambda x: actkit.negative(x, dtype="float32", out=np.empty_like(ones)),
        lambda x: actkit.kernel(lambda a: a * actkit.sigmoid(x))(ones),
    ]
    for call in 2 * calls:
        result = call(x)
        assert type(result) is np.ndarray
        assert_same(result, call(values))


@pytest.mark.filterwarnings("ignore::actkit.TraceWarning")
@pytest.mark.parametrize("mode", ["RGB", "L", "1", "I", "I;16", "I;16B", "F"])
def test_an_image(mode):
    image = pytest.importorskip("PIL.Image")
    pixels = np.random.default_rng(0).integers(0, 256, (5, 40), np.uint8)
    picture = (
        image.fromarray(pixels).convert("I").convert(mode) if ";" in mode else image.fromarray(pixels).convert(mode)
    )
    values = np.asarray(picture)
    assert_acts_as(picture, values != 0 if mode == "1" else values)  # Pillow stores True as 255


def test_an_image_is_checked_once(counts):
    image = pytest.importorskip("PIL.Image")
    for size in range(20, 40):
        y = actkit.normalize(image.new("RGB", (size, 9), (10, 20, 30)), mean=[10, 10, 10], std=10)
        assert_same(y, np.broadcast_to(np.float32([0, 1, 2]), (9, size, 3)))
    assert counts["checks"] <= 3


@pytest.fixture(params=["h5py", "zarr"])
def stored(request, tmp_path):
    library = pytest.importorskip(request.param)
    if request.param == "zarr":
        yield library.create_array(tmp_path / "x.zarr", data=VALUES, chunks=(1, 2))
    else:
        with library.File(tmp_path / "x.h5", "w") as file:
            yield file.create_dataset("x", data=VALUES, chunks=(1, 2))


@pytest.mark.filterwarnings("ignore::actkit.TraceWarning")
def test_an_array_in_a_file(stored):
    assert_acts_as(stored, VALUES)
    for result, true in zip(summary(stored), summary(VALUES)):
        assert_same(result, true)


def test_a_copy_is_never_written_in_place_of_the_file(stored):
    for _ in range(2):
        for keywords in ({"inplace": True}, {"out": stored}):
            with pytest.raises(TypeError, match=r"relu: .*x\[\.\.\.\] = kernel\(x\)"):
                actkit.relu(stored, **keywords)
    assert_array_equal(stored[...], VALUES)
    stored[...] = actkit.relu(stored, inplace=False)
    assert_array_equal(stored[...], VALUES.clip(0))


@pytest.mark.filterwarnings("ignore::actkit.TraceWarning")
@pytest.mark.parametrize(
    ("x", "values"),
    [
        (array.array("h", [-1, 2]), np.int16([-1, 2])),
        (bytearray([1, 200]), np.uint8([1, 200])),
        (memoryview(VALUES[:, ::2]), VALUES[:, ::2]),
        (memoryview(b"ab"), np.uint8([97, 98])),
        ((ctypes.c_double * 2)(-1, 2), np.float64([-1, 2])),
        (SimpleNamespace(__array_interface__=VALUES.__array_interface__), VALUES),
        (Readable(VALUES), VALUES),
    ],
    ids=lambda x: type(x).__name__,
)
def test_buffers_and_numpys_protocols(x, values):
    assert_acts_as(x, values)


def test_a_buffer_is_neither_copied_nor_held():
    x, out = array.array("f", [-1]) * (1 << 20), np.empty(1 << 20, np.float32)
    actkit.abs(out, out=np.empty_like(out))
    with memory.tracing():
        actkit.abs(x, out=out)
        peak = memory.peak()
    assert peak < out.nbytes / 8 and (out == 1).all()
    x.append(0)  # raises while a view of it lives
    with pytest.raises(TypeError, match=r"np\.asarray\(x\)"):
        actkit.abs(x, inplace=True)
    actkit.abs(np.asarray(x), inplace=True)
    assert x[0] == 1


def test_each_call_reads_once():
    x, kernel = Readable(VALUES), actkit.kernel(lambda a, b: a + b)
    for count in (1, 2):
        kernel(x, 1), kernel(1, x)
        assert x.reads == 2 * count


def test_any_sequence_acts_as_a_list():
    assert_same(actkit.add(np.float32([1, 2]), collections.deque([0.5, 1])), np.float32([1.5, 3]))
    with pytest.raises(TypeError, match="MaskedArray"):
        actkit.relu(collections.deque([np.ma.array([1.0], mask=True)]))


@pytest.mark.filterwarnings("ignore::actkit.TraceWarning")
def test_an_index():
    pd = pytest.importorskip("pandas")
    assert_acts_as(pd.RangeIndex(3), np.arange(3))
    assert_acts_as(pd.Index(np.float32([-1, np.nan]), name="depth"), np.float32([-1, np.nan]))
    for whole in (pd.Index([-1, 2], "Int16"), pd.array([-1, 2], "Int16")):
        assert_acts_as(whole, np.int16([-1, 2]))
    series = pd.Series([1.0, 2], [10, 20])
    pd.testing.assert_series_equal(actkit.add(series, series.index), series + series.index)

    for missing in (pd.Index([-1, None], "Int16"), pd.array([-1, None], "Int16")):
        with pytest.raises(TypeError, match=r"relu: .*missing.*pandas\.Series\(x\)"):
            actkit.relu(missing)
        assert actkit.relu(pd.Series(missing)).tolist() == [0, pd.NA]
    for other in (pd.Index(["1"]), pd.CategoricalIndex([1]), pd.to_datetime([1]), pd.MultiIndex.from_tuples([(1, 2)])):
        with pytest.raises(TypeError, match=r"relu: .*convert it to numbers"):
            actkit.relu(other)


@pytest.mark.filterwarnings("ignore::actkit.TraceWarning")
@pytest.mark.parametrize(("attribute", "lost"), [("mask", "mask"), ("columns", "labels"), ("units", "unit")])
def test_what_would_lose_something_is_refused(attribute, lost):
    x = Readable(VALUES, **{attribute: ["something"]})
    for call in (actkit.relu, lambda x: actkit.add(VALUES, x)):
        with pytest.raises(TypeError, match=rf"Readable, whose {lost} would be lost; pass np\.asarray\(x\)"):
            call(x)
    assert x.reads == 0
    assert_acts_as(Readable(VALUES, **{attribute: None}), VALUES)


def test_a_flat_iterator():
    assert actkit.relu(np.array([[-1, 2], [3, -4]]).T.flat).tolist() == [0, 3, 2, 0]


@pytest.mark.slow  # importing torch takes seconds
def test_what_only_resembles_data_is_told_what_to_write():
    pd, zarr, torch = map(pytest.importorskip, ("pandas", "zarr", "torch"))
    with pytest.raises(TypeError, match="Group; pass one of its values"):
        actkit.relu(zarr.group())
    groups = pd.Series([-1.0, 2]).groupby([0, 1])
    with pytest.raises(TypeError, match=r"x\.transform\(kernel\)"):
        actkit.relu(groups)
    assert groups.transform(actkit.relu).tolist() == [0, 2]
    with pytest.raises(TypeError, match=r"Proxy; .*torch\.export"):
        torch.fx.symbolic_trace(lambda x: actkit.relu(x))


def test_what_reads_as_a_masked_array_is_refused():
    x = Readable(np.ma.array([1.0, 2], mask=[1, 0]))  # as a variable of a netCDF file does
    with pytest.raises(TypeError, match=r"np\.asanyarray\(x\)"):
        actkit.relu(x)
    assert actkit.relu(np.asanyarray(x)).mask.tolist() == [True, False]


def xarray():
    return pytest.importorskip("xarray")


@pytest.mark.parametrize(
    ("make", "advice", "convert"),
    [
        (lambda: b"\2", "np.frombuffer(x, dtype)", lambda x: np.frombuffer(x, "uint8")),
        (lambda: decimal.Decimal(2), "float(x)", float),
        (lambda: fractions.Fraction(2), "float(x)", float),
        (lambda: [fractions.Fraction(2)], "np.asarray(x, float)", lambda x: np.asarray(x, float)),
        (lambda: np.array([2j]), "abs(x)", abs),
        (lambda: {2}, "list(x)", list),
        (lambda: iter([2]), "list(x)", list),
        (lambda: {"a": 2}, "list(x.values())", lambda x: list(x.values())),
        (lambda: xarray().Variable("time", [2]), "xarray.DataArray(x)", lambda x: xarray().DataArray(x)),
    ],
)
def test_a_refusal_names_a_conversion_that_works(make, advice, convert):
    with pytest.raises(TypeError, match="relu: x ") as caught:
        actkit.relu(make())
    assert advice in str(caught.value)
    assert np.ravel(actkit.relu(convert(make()))).tolist() == [2]


@pytest.mark.parametrize("value", [np.dtype("float32"), np.ndarray, object(), len], ids=lambda x: type(x).__name__)
def test_what_holds_no_data_is_refused(value):
    with pytest.raises(TypeError, match=r"relu: x is of type .*pass a real number"):
        actkit.relu(value)


@pytest.mark.filterwarnings("ignore::actkit.TraceWarning")
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float64", "int64"])
def test_a_list_of_arrays_acts_as_their_stack(dtype):
    values = abs(VALUES).astype(dtype)
    for items in (values.tolist(), [*values], tuple(values), [Readable(row) for row in values]):
        if isinstance(items[0], list):  # which leaves a dispatch cache entry that the others must not take
            assert actkit.add(np.ones((2, 3), np.float32), items).dtype == np.float32
        else:
            assert_acts_as(items, values)
    assert_acts_as([[*values]] * 2, np.stack([values] * 2))


def test_a_list_of_images_gives_float32_and_is_checked_once(counts):
    image = pytest.importorskip("PIL.Image")
    for size in range(20, 30):
        photos = [image.new("RGB", (size, 9), (10, 20, 30))] * 2
        for items in (photos, [*map(np.asarray, photos)]):
            y = actkit.normalize(items, mean=[10, 10, 10], std=10)
            assert_same(y, np.broadcast_to(np.float32([0, 1, 2]), (2, 9, size, 3)))
    assert counts["checks"] <= 3
    with pytest.raises(ValueError, match="ragged"):
        actkit.relu([VALUES, VALUES[:1]])
