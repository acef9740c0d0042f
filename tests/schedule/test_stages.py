"""How formulas with several reductions are cut into stages."""

import numpy as np
import pytest

import actkit
from tests.arrays import assert_same, noise, sample


def stages(formula, *arrays, **keywords):
    """The graph of each loop that the call would run."""
    return actkit.kernel(formula).explain(*arrays, **keywords).split("\nloop: ")[1:]


def alternating(steps):
    def formula(x):
        for step in range(steps):
            x = np.tanh(x - x.mean(step % 2, keepdims=True))
        return x

    return formula


def test_a_reduction_over_another_axis_does_not_unfuse_the_rest():
    first, mean, last = stages(lambda x: actkit.softmax(x - x.mean(0, keepdims=True)), noise((50, 60)))
    assert first.count("= sum(") == 1 and last.count("= sum(") == last.count("= max") == 1
    assert "over 1 x 60" in mean and mean.count("= divide(") == 1  # once for each column, not for each element


@pytest.mark.parametrize("precision", [None, "fast"])
@pytest.mark.parametrize("function", [np.exp, np.expm1, lambda d: np.log1p(np.exp(d))], ids=["exp", "expm1", "log1p"])
def test_a_function_has_the_same_bits_when_a_maximum_comes_from_an_earlier_stage(function, precision):
    def formula(x):
        return function(x - x.max())

    short = np.linspace(-9, 1, 1000, dtype=np.float32)
    long, kernel = np.tile(short, 3000), actkit.kernel(formula)
    assert len(stages(formula, short)) == 1 < len(stages(formula, long))
    assert_same(kernel(long, precision=precision)[:1000], kernel(short, precision=precision))


def test_reductions_over_one_axis_share_a_stage():
    def formula(x):
        return actkit.softmax((x - x.mean(0, keepdims=True)) / x.std(0, keepdims=True) + x.max(0, keepdims=True))

    assert sum("= sum(" in stage for stage in stages(formula, noise((50, 60)))) == 2


@pytest.mark.parametrize("shape", [(50, 60), (1500, 1500)])
def test_the_work_of_a_long_chain_is_linear_in_its_length(shape):
    x = np.empty(shape, np.float32)
    short, long = ("".join(stages(alternating(steps), x)).count("= tanh(") for steps in (10, 40))
    assert short >= 10 and long <= 4.5 * short


@pytest.mark.skip_on("jax", "dask", reason="they are immutable", when=lambda keywords, **_: "inplace" in keywords)
@pytest.mark.parametrize("keywords", [{}, {"inplace": True}, {"dtype": "float64"}])
@pytest.mark.parametrize("shape", [(5, 7), (600, 500)])
def test_a_long_chain_is_right_wherever_its_values_are_stored(backend, shape, keywords):
    x, formula = noise(shape), alternating(5)
    result = actkit.kernel(formula)(backend.array(x), **keywords)
    np.testing.assert_allclose(backend.numpy(result), formula(x.astype(float)), atol=1e-5)


@pytest.mark.parametrize("axis", [0, 1])
def test_more_reductions_than_one_pass_takes(backend, axis):
    def formula(x):
        return sum((x * (at % 7) + at).max(axis) for at in range(70))

    x = sample((40, 300))
    assert_same(backend.numpy(actkit.kernel(formula)(backend.array(x))), formula(x))


def test_a_stage_may_be_empty_when_the_result_is_not(backend):
    @actkit.kernel
    def shifted(x, /, w):
        e = np.exp(w)
        return x + (e / e.sum()).sum()

    result = shifted(backend.array(np.ones(5, np.float32)), np.empty((0, 1_000_000), np.float32))
    assert backend.numpy(result).tolist() == [1] * 5


@pytest.mark.parametrize("precision", [None, "fast"])
def test_a_costly_value_of_small_operands_is_computed_once_with_the_same_bits(precision):
    def formula(x, variance):
        return np.expm1(np.clip(x, -1, 1) - np.sqrt(abs(variance)))

    x, variance, kernel = noise((8, 64, 5, 5)), noise((64, 1, 1), seed=1), actkit.kernel(formula)
    first, last = stages(formula, x, variance)
    assert "= sqrt(" in first and "= sqrt(" not in last and len(stages(formula, x[:1], variance)) == 1
    result = kernel(x, variance, precision=precision)
    assert_same(result[:1], kernel(x[:1], variance, precision=precision))
    np.testing.assert_allclose(result, formula(x.astype(float), variance.astype(float)), atol=1e-5)


@pytest.mark.parametrize("use", [lambda x, w: (x * w).sum(-1), lambda x, w: actkit.layer_norm(x) * w])
def test_a_row_has_the_same_bits_alone_as_in_a_batch_that_repeats_a_costly_value(use):
    kernel = actkit.kernel(lambda x, w: use(x, np.tanh(w)))
    for length in (100, 300, 1000):
        x, w = noise((64, length)), noise(length, seed=1)
        assert_same(kernel(x, w), np.stack([kernel(row, w) for row in x]))


def test_float64_parameters_are_narrowed_once_with_the_same_bits():
    def formula(x, /, mean, std):
        return (x - mean) / std

    x, (mean, std) = noise((200, 40)), np.random.default_rng(0).uniform(1, 2, (2, 40))
    assert (len(stages(formula, x, mean, std)), len(stages(formula, x[:9], mean, std))) == (3, 1)
    assert_same(actkit.kernel(formula)(x, mean, std), formula(x, np.float32(mean), np.float32(std)))


def test_a_float64_parameter_is_narrowed_once_even_in_a_cheap_formula():
    x, w = noise((200, 40)), noise(40, seed=1).astype(float)
    first, last = stages(lambda x, /, w: x * w.astype(x.dtype), x, w)
    assert "float64" in first and "float64" not in last


def test_stored_values_never_add_up_to_a_full_size_temporary():
    def formula(x, w):
        return x * np.tanh(w) + np.exp(w)

    x, w = np.empty((16, 400_000), np.float32), np.empty(400_000, np.float32)
    assert (len(stages(formula, x, w)), len(stages(formula, x[:8], w))) == (3, 1)


def test_small_values_beside_results_of_unrelated_shapes():
    def formula(x, scale, other):
        return x / np.sqrt(scale), np.sqrt(scale), np.sqrt(other)

    arrays = sample((100, 64)), np.full(64, 4, np.float32), np.full(7, 9, np.float32)
    for actual, expected in zip(actkit.kernel(formula)(*arrays), formula(*arrays), strict=True):
        assert_same(actual, expected)
