"""Masked arrays, other subclasses of NumPy's array, and lists of them."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import actkit
from tests.interop.common import both, centred, softmax, summary

array_api_strict = pytest.importorskip("array_api_strict")


@pytest.fixture
def x():
    return np.ma.array(np.float32([[-1, 2, 3], [4, -5, 6]]), mask=[[0, 1, 0], [0, 0, 0]], fill_value=-9)


def test_the_mask_and_fill_value_are_kept_and_not_shared(x):
    actkit.relu(x.data)  # a plain call of the same layout must not be replayed for the masked one
    y = actkit.relu(x)
    assert (y.tolist(), y.dtype, y.fill_value) == ([[0, None, 3], [4, 0, 6]], np.float32, -9)
    assert not np.shares_memory(y.mask, x.mask)
    assert actkit.backend_for(x).name == "numpy"
    assert "backend: numpy" in actkit.relu.explain(x)


def test_masks_are_united_as_their_arrays_broadcast(x):
    row = np.ma.array([1, 1, 1], mask=[1, 0, 0])
    assert actkit.add(x, row).tolist() == [[None, None, 4], [None, -4, 7]]
    assert actkit.add(x.data, row).tolist() == [[None, 3, 4], [None, -4, 7]]
    down = actkit.normalize(x, mean=np.ma.array([1, 2], mask=[0, 1]), std=2, axis=0)
    assert down.tolist() == [[-1, None, 1], [None] * 3]
    assert actkit.add(x, np.ma.masked).mask.all()


@pytest.mark.parametrize("values", [np.float32(-2), np.zeros((0, 2)), np.ones(3, ml_dtypes.bfloat16), np.int8([-3, 3])])
@pytest.mark.parametrize("mask", [np.ma.nomask, False, True])
def test_any_shape_type_and_form_of_mask(values, mask):
    given = np.ma.array(values, mask=mask)
    y = actkit.abs(given)
    assert type(y) is np.ma.MaskedArray and y.dtype == values.dtype
    assert_array_equal(y.data, abs(values))
    assert_array_equal(np.ma.getmaskarray(y), np.ma.getmaskarray(given))


def test_each_of_several_results_has_its_own_mask(x):
    double, positive = both(x)
    assert positive.tolist() == [[False, None, True], [True, False, True]]
    double[0, 0] = np.ma.masked
    assert not positive.mask[0, 0]
    outs = np.ma.zeros(x.shape), np.ma.zeros(x.shape, bool)
    assert all(a is b for a, b in zip(both(x, out=outs), outs))
    assert outs[0].tolist() == [[-2, None, 6], [8, -10, 12]]


def test_out_takes_the_mask_of_the_result(x):
    out = np.ma.masked_all(x.shape)
    assert actkit.relu(x, out=out) is out
    assert out.tolist() == [[0, None, 3], [4, 0, 6]]
    assert actkit.relu(x.data, out=out).tolist() == [[0, 2, 3], [4, 0, 6]]
    memory = x.data
    assert actkit.add(x, np.ma.array([1, 1, 1], mask=[0, 0, 1]), inplace=True) is x
    assert x.tolist() == [[0, None, None], [5, -4, None]] and memory[1, 0] == 5


def test_an_out_that_cannot_take_the_mask_is_left_alone(x):
    out = np.zeros(x.shape)
    with pytest.raises(TypeError, match=r"relu: out .*mask"):
        actkit.relu(x, out=out)
    mask = np.zeros(x.shape, bool)
    mask.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        actkit.relu(x, out=np.ma.array(out, mask=mask))
    assert not out.any()


def test_a_masked_value_never_enters_a_reduction(x):
    for kernel in (actkit.softmax, centred):
        with pytest.raises(ValueError, match="filled"):
            kernel(x)
    assert_allclose(actkit.softmax(x[1]).filled(), softmax(x.data[1]), rtol=1e-6)


def test_whatever_else_would_lose_a_mask_raises(x):
    calls = [
        lambda: actkit.relu([x[0], x[1]]),
        lambda: actkit.relu([[1.0, np.ma.masked]]),
        lambda: actkit.clip(array_api_strict.ones(3), x[0]),
        lambda: actkit.kernel(lambda a: a + x)(x.data),
        lambda: actkit.kernel(lambda a: a + [x[0], x[1]])(x.data),  # noqa: RUF005
        lambda: actkit.kernel(lambda a: actkit.add(a, x))(x.data),
    ]
    for call in calls:
        with pytest.raises(TypeError):
            call()
    assert actkit.relu([x.data[0], x.data[1]]).shape == (2, 3)


def test_a_subclass_wraps_the_result_as_it_does_for_a_ufunc():
    class Tagged(np.ndarray):
        def __array_finalize__(self, source):
            self.tag = getattr(source, "tag", None)

    x = np.float32([-1, 2]).view(Tagged)
    x.tag = "kept"
    y = actkit.relu(x)
    assert (type(y), y.tag, y.tolist()) == (Tagged, "kept", [0, 2])
    assert actkit.relu(x, inplace=True) is x and x.tolist() == [0, 2]


def test_a_subclass_with_arithmetic_of_its_own_is_refused():
    class Metres(np.ndarray):
        def __array_ufunc__(self, *args, **keywords):
            return NotImplemented

    length = np.ones(2).view(Metres)
    captures = actkit.kernel(lambda x: x * length)
    for call in (lambda: actkit.exp(length), lambda: actkit.exp(np.zeros(2), out=length), lambda: captures([1, 2])):
        with pytest.raises(TypeError, match="Metres"):
            call()


def test_results_share_no_mask_or_fill_value(x):
    for changed, other in (both(x), actkit.kernel(lambda a, b: (a + b, a - b))(x, x)):
        changed[0, 0], changed.fill_value = np.ma.masked, 5
        assert not x.mask[0, 0] and not other.mask[0, 0] and 5 not in (x.fill_value, other.fill_value)


@pytest.mark.parametrize("mask", [np.ma.nomask, False])
def test_reductions_are_returned_if_nothing_is_masked(x, mask):
    results = summary(np.ma.array(x.data, mask=mask))
    assert [type(each) for each in results] == [np.ma.MaskedArray, np.ma.MaskedArray, np.float32, np.ma.MaskedArray]
    assert [each.tolist() for each in results] == [each.tolist() for each in summary(x.data)]


def test_a_masked_value_never_enters_a_returned_reduction(x):
    for kernel in (summary, actkit.minmax, actkit.logsumexp, actkit.kernel(lambda x: x.sum(0, keepdims=True))):
        for masked in (x[:1], x):  # one row is as large as its sum, so that could take the row's mask
            with pytest.raises(ValueError, match="missing values"):
                kernel(masked)


def test_a_reduction_unmasks_its_out(x):
    out = np.ma.masked_all(3, np.float32)
    assert actkit.kernel(lambda x: x.sum(0))(x.data, out=out).tolist() == [3, -3, 9]


def test_a_mask_follows_its_array_to_a_new_axis(x):
    assert actkit.kernel(lambda x: x[:, None] * x)(x[0]).tolist() == [[1, None, -3], [None] * 3, [-3, None, 9]]


def test_a_subclass_wraps_each_reduction_that_has_axes(x):
    class Tagged(np.ndarray):
        pass

    assert [type(each) for each in summary(x.data.view(Tagged))] == [Tagged, Tagged, np.float32, Tagged]


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_matrix_does_not_turn_the_sums_of_its_rows_into_a_row(x):
    kernel = actkit.kernel(lambda x: (actkit.minmax(x, 1)[1], x.sum(1), x.sum()))
    dropped, kept, total = kernel(np.matrix(x.data))
    assert (dropped.tolist(), kept.tolist(), total.tolist()) == ([3, 6], [[4], [5]], 9) and type(kept) is np.matrix


def test_a_hard_mask_stays_hard():
    x = np.ma.array([1.0, -2.0], mask=[True, False], hard_mask=True)
    for y in actkit.relu(x), actkit.add(x, x):
        y[:] = 5
        assert y.tolist() == [None, 5]
