"""torch's and JAX's gradients of the row functions, against their derivatives in a wider type."""

import numpy as np
import pytest

from reference import rows
from reference.rows import BY_NAME
from tests.interop.test_gradients import by_jax, by_torch, each_library

pytestmark = [
    pytest.mark.slow,  # the libraries take seconds to load
    pytest.mark.skipif(not rows.IS_WIDE_ENOUGH, reason="longdouble is no wider than float64 here"),
]

WEIGHT = np.array([1, -2, 4, 0.5])
SHAPES = np.array([[1, 2, -3, 0.5], [2, 2, 1, -1], [1, 1, 1, 1], [0, 0, 0, 0], [1, 0, 0, 0], [1025, 1024, 1026, 1024]])
COUNT = 126  # rows in every test, so that JAX compiles each operation once
EPS = {"layer_norm": 1e-5, "standardize": 0, "rms_norm": 1e-6, "l2_normalize": 1e-12}


def repeated(some_rows):
    return np.resize(some_rows, (COUNT, len(WEIGHT)))


def mean(x):
    return x.mean(-1, keepdims=True)


@np.errstate(all="ignore")
def true_slope(name, x, where=True):
    """The gradient of `weighted`, and the size of the terms that it is made of."""
    x = x.astype(rows.WIDE)
    y, n = BY_NAME[name].true(x), x.shape[-1]
    weight = WEIGHT[:n] * where
    if name in ("softmax", "log_softmax", "logsumexp"):
        p = rows.softmax(x, where)
        derivatives = {"softmax": p * (weight - n * mean(p * weight)), "log_softmax": weight - p * n * mean(weight)}
        return derivatives.get(name, p), 1
    if name == "mean":
        return np.ones_like(x) / n, 1
    if name == "variance":
        return 2 * (x - mean(x)) / n, np.sqrt(rows.variance(x))
    if name == "l2_normalize":
        norm = np.sqrt(n * mean(x * x))
        factor = 1 / np.maximum(norm, EPS[name])
        return factor * (weight - (norm > EPS[name]) * y * n * mean(y * weight)), factor
    centred = name != "rms_norm"
    total = (rows.variance(x) if centred else mean(x * x)) + EPS[name]
    factor = np.where(total > 0, total**-0.5, 0)
    return factor * (weight - centred * mean(weight) - y * mean(y * weight)), factor


def weighted(name, x, **keywords):
    function = BY_NAME[name]
    y = function.pick(function.kernel(x, axis=-1, **keywords))
    return y if function.reduces else sum(y[:, place] * float(weight) for place, weight in enumerate(WEIGHT))


def wrong_rows(name, derivative, x, where=True):
    true, size = true_slope(name, x, where)
    info = np.finfo(x.dtype)
    right = abs(derivative - true) <= 256 * info.eps * size + 256 * info.smallest_normal  # JAX flushes subnormals
    return [(row.tolist(), found.tolist()) for row, found in zip(x[~right.all(-1)], derivative[~right.all(-1)])]


@pytest.mark.parametrize(("gradient", "dtype"), [(by_torch, "float32"), (by_torch, "float64"), (by_jax, "float32")])
@pytest.mark.parametrize("name", [name for name in BY_NAME if BY_NAME[name].ulp])
def test_at_any_scale(gradient, name, dtype):
    exponents = np.array([0, 10, 20, 31, 40, 48, 60, 70, 90, 100, 116]) * (np.finfo(dtype).maxexp // 128)
    x = np.concatenate([np.ldexp(SHAPES, exponent) for exponent in {*exponents, *-exponents}]).astype(dtype)
    if name == "variance":  # only where it neither overflows nor underflows
        true = BY_NAME[name].true(x)[:, 0]
        x[(true > 0) & ((true < np.finfo(dtype).smallest_subnormal) | (true > np.finfo(dtype).max))] = 0
    (derivative,) = gradient(lambda x: weighted(name, x), x)
    assert wrong_rows(name, derivative, x) == []


@each_library
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_masked_positions_and_rows_have_no_gradient(gradient, name):
    where = repeated(np.array([[1, 1, 1, 1], [1, 0, 1, 0], [0, 0, 1, 0], [0, 0, 0, 0]], bool))
    for hidden in (3, np.inf, -np.inf, np.nan):
        x = np.float32(np.where(where, SHAPES[0], hidden))
        (derivative,) = gradient(lambda x: weighted(name, x, where=where), x)
        assert wrong_rows(name, derivative, x, where) == []
        assert not derivative[~where].any()


@each_library
@pytest.mark.parametrize("name", ["standardize", "mean", "variance"])
def test_a_skipped_nan_has_no_gradient(gradient, name):
    x = repeated(np.float32(SHAPES))
    x[:, -1] = np.nan
    (derivative,) = gradient(lambda x: weighted(name, x, skipna=True), x)
    assert wrong_rows(name, derivative[:, :-1], x[:, :-1]) == []
    assert not derivative[:, -1].any()


@each_library
@pytest.mark.parametrize(("name", "true"), [("min", [0, 0, 1, 0]), ("max", [0, 1, 0, 0])])
def test_an_extreme_has_all_the_gradient(gradient, name, true):
    (derivative,) = gradient(lambda x: weighted(name, x), repeated(np.float32(SHAPES[0])))
    assert (derivative == true).all()
