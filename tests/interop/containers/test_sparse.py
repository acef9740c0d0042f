from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import actkit
from tests.interop.common import both

DENSE = np.float32([[0, -1, 0, 2], [3, 0, 0, -4]])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"])
def test_the_class_is_kept_and_the_input_left_alone(form, kind):
    x = getattr(sparse, f"{form}_{kind}")(DENSE)
    y = actkit.tanh(x)
    assert (type(y), y.dtype) == (type(x), np.float32)
    assert_allclose(y.toarray(), np.tanh(DENSE.astype(float)), rtol=4e-7)
    assert_array_equal(x.toarray(), DENSE)
    assert actkit.backend_for(x).name == "numpy" and "backend: numpy" in actkit.tanh.explain(x)


def test_repeated_entries_are_summed_first():
    x = sparse.coo_array(([3.0, -5, 1], ([0, 0, 1], [0, 0, 1])))
    assert actkit.relu(x).toarray().tolist() == [[0, 0], [0, 1]]
    assert x.nnz == 3
    assert actkit.relu(x, inplace=True).toarray().tolist() == [[0, 0], [0, 1]]


def test_an_array_too_large_to_be_dense():
    x = sparse.coo_array(([-1, 2], ([5, 10**7 - 1], [7, 10**7 - 1])), (10**7, 10**7))
    assert actkit.abs(x).data.tolist() == [1, 2]
    assert actkit.add(x, x.T).sum() == 2
    assert actkit.relu(x, inplace=True) is x and x.data.tolist() == [0, 2]


def test_other_arrays_meet_the_stored_values():
    x = sparse.csr_array(DENSE)
    assert_array_equal(actkit.maximum(x, sparse.csc_array(DENSE[::-1])).toarray(), np.maximum(DENSE, DENSE[::-1]))
    assert_array_equal(actkit.multiply(x, [1, 2, 3, 4]).toarray(), DENSE * [1, 2, 3, 4])
    assert_array_equal(actkit.normalize(x.tocsc(), mean=0, std=[2, 4], axis=0).toarray(), DENSE / [[2], [4]])
    assert_array_equal(actkit.relu(sparse.coo_array(DENSE[0])).toarray(), [0, 0, 0, 2])
    assert actkit.relu(sparse.csr_array((2, 3))).nnz == 0


def test_several_results_share_nothing():
    x = sparse.csr_array(DENSE)
    double, positive = both(x)
    positive.eliminate_zeros()
    assert_array_equal(positive.toarray(), DENSE > 0)
    assert_array_equal(double.toarray(), 2 * DENSE)
    assert_array_equal(x.toarray(), DENSE)


def test_what_cannot_stay_sparse_raises():
    x = sparse.csr_array(DENSE)
    calls = [actkit.sigmoid, actkit.softmax, lambda x: actkit.add(x, [0, 0, 1, 0]), lambda x: actkit.divide(x, x)]
    for call in (*calls, lambda x: actkit.multiply(x, x[:1]), lambda x: actkit.exp(x, inplace=True)):
        with pytest.raises(ValueError, match="toarray"):
            call(x)
    for keywords in ({"out": np.zeros(x.shape)}, {"out": x.copy()}, {"dtype": "float16"}):
        with pytest.raises(TypeError, match="tanh: "):
            actkit.tanh(x, **keywords)
    with pytest.raises(TypeError, match="int32"):
        actkit.tanh(x.astype("int32"), inplace=True)
    assert_array_equal(x.toarray(), DENSE)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr"])
def test_a_result_has_index_arrays_of_its_own(form):
    x = sparse.coo_array(DENSE).asformat(form)
    arrays = [x, *both(x), actkit.add(x, x)]
    indices = [part for y in arrays for part in (y.coords if form == "coo" else (y.indices, y.indptr))]
    assert not any(np.shares_memory(a, b) for a, b in combinations(indices, 2))


@pytest.mark.parametrize("n", [2**31, 2**32, 2**62])
def test_an_array_with_more_elements_than_numpy_can_count(n):
    def entries(y):
        return dict(zip(zip(*y.coords), y.data))

    x = sparse.coo_array(([-1.0, 2], ([5, n - 1], [7, n - 1])), (n, n))
    assert entries(actkit.abs(x)) == {(5, 7): 1, (n - 1, n - 1): 2} and actkit.abs(x).shape == (n, n)
    assert entries(actkit.subtract(x, x.T)) == {(5, 7): -1, (7, 5): 1, (n - 1, n - 1): 0}
    assert actkit.relu(x, inplace=True) is x and x.data.tolist() == [0, 2]
    tall = sparse.coo_array(([-1.0, 2], ([5, n - 1], [0, 2])), (n, 3))
    assert entries(actkit.multiply(tall, [2, 3, 4])) == {(5, 0): -2, (n - 1, 2): 8}
    for other in (tall, [1, 2, 3], np.ones((1, 1, 1))):
        with pytest.raises(ValueError, match="broadcast"):
            actkit.multiply(x, other)


@pytest.mark.parametrize("axis", [0, 1, None, ()])
@pytest.mark.parametrize("keepdims", [False, True])
def test_no_reduction_is_returned_from_the_stored_values_alone(axis, keepdims):
    for x in (sparse.csr_array(DENSE), sparse.coo_matrix(DENSE[:1])):
        with pytest.raises(ValueError, match="toarray"):
            actkit.kernel(lambda x: (-x, x.max(axis, keepdims=keepdims)))(x)


def test_a_parameter_may_get_a_new_axis():
    result = actkit.kernel(lambda x, /, w: x * w[:, None])(sparse.csr_array(DENSE), [1, 10])
    assert_array_equal(result.toarray(), DENSE * [[1], [10]])
