"""A float product is right whenever its true value is in range, whatever order a backend multiplies in."""

import mpmath
import numpy as np
import pytest

import actkit
from tests.arrays import assert_same

product = actkit.kernel(lambda x, /, axis=None: np.prod(x, axis))


def true_product(x):
    with mpmath.workprec(200):
        return float(mpmath.fprod(map(mpmath.mpf, map(float, x))))


def balanced(dtype, pairs, seed=0):
    """Factors from the whole range of the type, with the large ones first, whose product is near 1."""
    rng = np.random.default_rng(seed)
    large = 2 ** rng.uniform(0, np.finfo(dtype).maxexp - 3, pairs) * rng.choice([-1, 1], pairs)
    return np.concatenate([large, rng.uniform(0.99, 1.01, pairs) / large]).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.no_cupy)])
def test_a_product_does_not_leave_the_range_on_the_way(backend, dtype):
    huge, tiny = [1.5] * 20_000, [0.5] * 20_000
    for factors, true in [
        ([2, 0.5] * 256, 1),
        ([2, 0.5] * 50_000, 1),
        ([0, *huge], 0),
        ([*huge, 0], 0),
        ([*tiny, np.inf], np.inf),
        ([-1, *huge], -np.inf),
        (tiny, 0),
        ([0, *huge, np.inf], np.nan),
        ([np.nan, *huge], np.nan),
        ([2, 3, -7], -42),
        ([], 1),
    ]:
        assert_same(backend.numpy(product(backend.array(np.array(factors, dtype)))), np.array(true, dtype))


@pytest.mark.parametrize(
    "formula", [lambda x: x.prod(), lambda x: (x * 1.0).prod(), lambda x: x.prod(dtype=np.float64)]
)
def test_a_zero_among_integers_outweighs_an_overflow(backend, formula):
    for factors, true in [([0, *[100] * 4000], 0), ([*[100] * 4000, 0], 0), ([-1, *[100] * 4000], -np.inf)]:
        assert backend.numpy(actkit.kernel(formula)(backend.array(np.int32(factors)))) == true


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("axis", [0, 1])
def test_rows_are_accurate_and_do_not_depend_on_each_other(backend, dtype, axis):
    rows = np.stack([balanced(dtype, 100), np.linspace(0.5, 1.5, 200, dtype=dtype), balanced(dtype, 100, 1)[::-1]])
    ordinary = np.stack([rows[1]] * 3)
    mixed, alone = (backend.numpy(product(backend.array(x if axis else x.T.copy()), axis)) for x in (rows, ordinary))
    np.testing.assert_allclose(mixed, [*map(true_product, rows)], rtol=1e-7 if dtype == "float32" else 200 * 2.0**-53)
    assert mixed[1] == alone[1]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_ends_of_the_range_are_reached(dtype):
    info, there_and_back = np.finfo(dtype), [2.0**15] * 100 + [2.0**-15] * 100
    for end in (info.max * 0.999, info.smallest_normal, info.smallest_subnormal):
        np.testing.assert_allclose(product(np.array([*there_and_back, -end], dtype)), -end, rtol=4 * info.eps)


def test_the_options_of_a_product_hold():
    x = np.float32([2, np.nan, 0.5] * 2000)
    assert actkit.kernel(lambda x: np.nanprod(x, initial=3))(x) == 3
    assert actkit.kernel(lambda x: x.prod(where=x > 0))(x) == 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # or nothing is fused
def test_under_fuse(dtype):
    fused, x = actkit.fuse(lambda x, axis: np.prod(x * 1, axis)), np.array([2, 0.5] * 40_000, dtype)
    assert "pass 1:" in fused.explain(x, None)
    assert fused(x, None) == 1
    assert_same(fused(x.reshape(2, -1), 1), np.ones(2, dtype))
    assert fused(np.array([0] + [1.5] * 20_000, dtype), None) == 0


@pytest.mark.no_cupy
@pytest.mark.parametrize(("dtype", "far"), [("float32", 2.0**100), ("float64", 2.0**700)])
def test_the_gradient_stays_in_range_too(backend, dtype, far):
    for factors, true in [
        ([2, 0.5] * 4096, [0.5, 2] * 4096),
        ([far, -far], [-far, far]),
        ([1 / far, 1 / far], [1 / far, 1 / far]),
        ([0, far, far, far], [np.inf, 0, 0, 0]),
    ]:
        gradient = backend.numpy(actkit.vjp(product)(1.0, backend.array(np.array(factors, dtype))))
        assert_same(gradient, np.array(true, dtype))


@pytest.mark.slow
def test_jax_without_float64():
    jnp = pytest.importorskip("jax.numpy")
    x = balanced("float32", 100)
    assert product(jnp.float32([2, 0.5] * 256)) == 1
    np.testing.assert_allclose(product(jnp.asarray(x)), true_product(x), rtol=200 * 2.0**-24)
