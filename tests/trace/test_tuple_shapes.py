"""Each result of a tuple has the shape that the plain function gives it."""

import numpy as np
import pytest

import actkit
from tests.arrays import assert_same, sample


def scaled_and_mask(a, m):
    return a / 4, m > 0


FORMULAS = {
    "a mask": (scaled_and_mask, (4, 5, 3), (4, 5, 1)),
    "the smaller first": (lambda a, b: (b * 2, a + b, b), (4, 5), (5,)),
    "a row and a column": (lambda a, b: (a * 2, b * 2), (4, 1), (1, 5)),
    "shapes that do not broadcast": (lambda a, b: (a * 2, b * 2), (4, 3), (5,)),
    "equal shapes": (lambda a, b: (a * 2, b * 2), (4, 5), (4, 5)),
    "one is empty": (lambda a, b: (a + b, b * 2), (0, 5), (1, 5)),
    "a 0-d array": (lambda a, b: (a * b, b + 1), (4, 5), ()),
    "a number": (lambda a, b: (a * b, np.float32(2)), (4, 5), (5,)),
    "an ignored operand": (lambda a, b: (b * 2, b + 1), (4, 5), (5,)),
    "beside reductions": (lambda a, b: (a - a.max(1)[:, None], a.sum(1)[:, None] + b, a.sum()), (4, 5), (4, 1)),
}


@pytest.mark.also_on("jax", "dask", "cuda-tensors")
@pytest.mark.parametrize("name", FORMULAS)
def test_each_result_keeps_its_own_shape(backend, name):
    formula, *shapes = FORMULAS[name]
    kernel, arrays = actkit.kernel(formula), [sample(shape, seed=at) for at, shape in enumerate(shapes)]
    for _ in range(2):
        for result, true in zip(kernel(*map(backend.array, arrays)), formula(*arrays), strict=True):
            assert_same(backend.numpy(result), true)


def test_one_kernel_serves_equal_and_unequal_shapes():
    kernel = actkit.kernel(scaled_and_mask)
    for shapes in [((4, 5), (4, 5)), ((4, 5), (4, 1)), ((1, 5), (4, 5)), ((6, 7), (6, 7)), ((2, 3), (6, 7))] * 2:
        assert tuple(y.shape for y in kernel(*map(sample, shapes))) == shapes


@pytest.mark.parametrize("forced", ["numpy", "array-api"])
def test_outs_have_those_shapes_and_may_be_the_inputs(forced):
    a, b = sample((400, 500)), sample((1, 500), seed=1)
    kernel, true = actkit.kernel(lambda a, b: (a + b, b * 2)), (a + b, b * 2)
    with actkit.use_backend(forced):
        with pytest.raises(ValueError, match=r"the result's shape, \(1, 500\)"):
            kernel(a, b, out=(a, a.copy()))
        kernel(a, b, out=(a, b))
    assert_same(a, true[0])
    assert_same(b, true[1])


@pytest.mark.parametrize("shape", [(4, 5), (4, 3)])
def test_a_small_results_gradient_is_counted_once(backend, shape):
    a, b = backend.array(sample(shape)), backend.array(sample(5))
    by_a, by_b = actkit.vjp(actkit.kernel(lambda a, b: (a * 2, b * 3)), (0, 1))((1.0, 1.0), a, b)
    assert_same(backend.numpy(by_a), np.full(shape, 2, np.float32))
    assert_same(backend.numpy(by_b), np.full(5, 3, np.float32))


@pytest.mark.slow
def test_autograd_and_jax_count_it_once_too():
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    kernel = actkit.kernel(lambda a, b: (a + b, b * 3))
    b = torch.ones(5, requires_grad=True)
    sum(y.sum() for y in kernel(torch.ones(4, 5), b)).backward()
    assert b.grad.tolist() == [7] * 5
    assert jax.grad(lambda b: sum(y.sum() for y in kernel(jax.numpy.ones((4, 5)), b)))(np.ones(5)).tolist() == [7] * 5


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # or nothing is fused
def test_under_fuse():
    kernel, a, m = actkit.kernel(scaled_and_mask), sample((200, 200, 3)), sample((200, 200, 1), seed=1)
    for result, true in zip(actkit.fuse(lambda a, m: kernel(a + 1, m - 1))(a, m), scaled_and_mask(a + 1, m - 1)):
        assert_same(result, true)


@pytest.mark.parametrize("shape", [(4, 1), (4, 5)])
def test_each_result_has_the_masks_of_its_own_inputs(shape):
    a, m = np.ma.masked_less(sample((4, 5)), 0), np.ma.masked_greater(sample(shape, seed=1), 0)
    for given in (m, m.data):
        for result, true in zip(actkit.kernel(scaled_and_mask)(a, given), scaled_and_mask(a, given)):
            assert result.tolist() == true.tolist()


def test_pandas_labels_each_result():
    pd = pytest.importorskip("pandas")
    table = pd.DataFrame({"a": np.float32([1, 2, 3]), "b": [4.0, 5.0, 6.0]})
    scaled, mask, two = actkit.kernel(lambda t, s: (*scaled_and_mask(t, s), 2.0))(table, pd.Series({"a": 1, "b": -1}))
    assert scaled.to_dict() == (table / 4).to_dict() and mask.to_dict() == {"a": True, "b": False} and two == 2


def test_polars_keeps_a_table_of_one_row():
    pl = pytest.importorskip("polars")
    table = pl.concat([pl.DataFrame({"a": np.ones(40_000), "b": np.ones(40_000)})] * 2, rechunk=False)
    scaled, mask = actkit.kernel(scaled_and_mask)(table, pl.DataFrame({"a": [1], "b": [-1]}))
    assert scaled.equals(table / 4) and mask.rows() == [(True, False)]


def test_xarray_gives_each_result_its_own_dimensions():
    xr = pytest.importorskip("xarray")
    a = xr.DataArray(sample((4, 5)), {"y": range(4), "x": range(5)})
    for m in (a.isel(x=0, drop=True), a.isel(y=0, drop=True)):
        kernel, true = actkit.kernel(scaled_and_mask), scaled_and_mask(a, m)
        outs = tuple(map(xr.zeros_like, true))
        for results in (kernel(a, m), kernel(a, m, out=outs)):
            for result, each in zip(results, true):
                xr.testing.assert_identical(result, each)


def test_a_sparse_result_must_fill_the_pattern():
    sparse = pytest.importorskip("scipy.sparse")
    with pytest.raises(ValueError, match="toarray"):
        actkit.kernel(scaled_and_mask)(sparse.csr_array(np.eye(3)), np.zeros((1, 3)))
