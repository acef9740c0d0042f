"""An explicit float64 is obeyed, and stored data is compared with a number in its own type."""

import numpy as np
import pytest

import actkit
from tests.arrays import assert_same, assert_same_bits, noise
from tests.call.test_kernels import run

no_cupy = pytest.mark.no_cupy


def through_a_buffer(x):
    total = np.zeros_like(x, dtype=np.float64)
    total += x
    return total + 1e8 - 1e8


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: x.astype(np.float64) + 1e8 - 1e8,
        *(
            pytest.param(formula, marks=no_cupy)
            for formula in [
                lambda x: np.maximum(1e8 + x.astype(float), 0) - 1e8,
                lambda x: np.add(x, 1e8, dtype=np.float64) - 1e8,
                lambda x: actkit.add(x, 1e8, dtype="float64") - 1e8,
                lambda x: np.where(x > 0, x.astype("float64"), x) + 1e8 - 1e8,
                lambda x: np.full_like(x.astype(float) * 2, 1e8) + x - 1e8,
                lambda x: (x.astype(np.int16) * 0 + 10**8).astype(float) + x - 1e8,
                through_a_buffer,
            ]
        ),
    ],
)
def test_every_step_after_an_explicit_float64_is_in_float64(backend, formula):
    assert_same(run(backend, formula, np.float32([1.5])), np.float32([1.5]))


@no_cupy
def test_a_parameter_keeps_its_digits_on_the_way_to_float64(backend):
    def formula(x, /, p, q):
        return x.astype(np.float64) * (p.astype(np.float64) - 1) + (x.astype(float) * q - 1)

    result = run(backend, formula, np.float32([1]), p=np.float64([1 + 2**-40]), q=[1 + 2**-40])
    assert_same(result, np.float32([2**-39]))


@no_cupy
def test_converting_back_ends_it(backend):
    x = noise(50)
    formula = lambda x: (x.astype(np.float64) / 3).astype(np.float32) + 1e3 - 1e3  # noqa: E731
    assert_same_bits(run(backend, formula, x), formula(x))


@pytest.mark.parametrize(
    ("reduction", "true"),
    [
        (lambda x: x.sum(dtype=np.float64), 2),
        pytest.param(lambda x: np.sum(x, -1, float, keepdims=True), 2, marks=no_cupy),
        pytest.param(lambda x: x.mean(dtype="float64"), 0.5, marks=no_cupy),
        pytest.param(lambda x: x.astype(float).sum() + x.max() - x.max(), 2, marks=no_cupy),
        pytest.param(lambda x: np.var(x, dtype=float) - 5e15, 0.25, marks=no_cupy),
    ],
)
def test_a_reduction_in_float64(backend, reduction, true):
    result = run(backend, lambda x: x * 0 + reduction(x), np.float32([1e8, 1, -1e8, 1]))
    np.testing.assert_allclose(result, np.full(4, true, np.float32), atol=0.75 * (true == 0.25), strict=True)


@no_cupy
@pytest.mark.parametrize(("shape", "axis"), [((3, 2000), 1), ((40, 100), 1), ((100, 40), 0), ((70, 3), 1)])
def test_reductions_of_both_float_types_share_a_loop(backend, shape, axis):
    def formula(x):
        e = np.exp(x - x.max(axis, keepdims=True))
        d = np.tanh(e.astype(float))
        return e / e.sum(axis, keepdims=True) + d / d.sum(axis, keepdims=True)

    x = noise(shape)
    np.testing.assert_allclose(run(backend, formula, x), formula(x.astype(float)), rtol=3e-6)


@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=no_cupy)])
def test_a_sentinel_is_found(backend, dtype):
    x = np.array([-9999, 0.1, 5], dtype)
    assert run(backend, lambda x: x == -9999, x).tolist() == [True, False, False]
    assert run(backend, lambda x, /, fill: -fill != x, x, fill=9999).tolist() == [False, True, True]
    assert run(backend, lambda x: (x >= 0.1) & (x <= 0.1), x).tolist() == [False, True, False]
    assert run(backend, lambda x: x.astype(dtype) == 0.1, np.float32([0.1])).tolist() == [True]


@no_cupy
def test_dtype_does_not_change_a_comparison(backend):
    result = run(backend, lambda x: np.where(x == -3.4e38, np.nan, x), np.float32([-3.4e38, 1]), dtype="float64")
    assert_same(result, np.float64([np.nan, 1]))


@no_cupy
def test_a_float64_parameter_is_compared_in_float64(backend):
    result = run(backend, lambda x, /, p: x * (p > 1), np.float32([1, 1]), p=np.float64([1, 1 + 2**-40]))
    assert_same(result, np.float32([0, 1]))


def test_a_numpy_scalar_keeps_its_own_type_in_a_comparison():
    x, equal = np.float16([-9999]), actkit.kernel(lambda x, /, n: x == n)
    for n in (-9999, np.float64(-9999), -9999.0, np.float32(-9999), np.float16(-9999)):
        assert equal(x, n) == actkit.kernel(lambda x: x == n)(x) == (x == n)  # noqa: B023


@pytest.mark.parametrize("argument", [[1, 2], [1.5], 3], ids=repr)
def test_lists_and_numbers_have_the_type_that_they_are_computed_in(argument):
    assert actkit.kernel(lambda x: (x * 1.5).astype(x.dtype))(argument).dtype == np.float64


@pytest.mark.parametrize("number", [np.int8(3), np.float32(3)], ids=repr)
def test_a_numpy_scalar_has_its_own_type(number):
    def formula(x):
        return (x * 1.5).astype(x.dtype)

    assert_same(actkit.kernel(formula)(number), formula(number))
