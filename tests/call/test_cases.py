"""Small inputs on which well-known libraries go wrong, each with its right value."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import actkit
from reference import samples
from tests.machines import machine_of


@pytest.fixture
def run(backend):
    return machine_of(backend).run


@pytest.fixture
def tolerance(backend):
    return 1e-6 if backend.compiled else 3e-5


@pytest.mark.parametrize("name", ["gelu", "silu", "mish", "hardswish", "quick_gelu"])
def test_a_closed_gate_wins_over_infinity(run, name):
    assert_array_equal(run(getattr(actkit, name), np.float32([-np.inf, np.inf])), [0, np.inf])


def test_softsign_reaches_its_limits(run):
    assert_array_equal(run(actkit.softsign, np.float32([-np.inf, np.inf])), [-1, 1])


@pytest.mark.also_on("jax")
@pytest.mark.parametrize(
    ("name", "x", "true"), [("gelu", -6, -5.919526e-9), ("sigmoid", -18, 1.522998e-8), ("elu", -1e-8, -1e-8)]
)
def test_tails_do_not_cancel(run, tolerance, name, x, true):
    assert_allclose(run(getattr(actkit, name), np.float32([x])), true, rtol=tolerance)


@pytest.mark.parametrize(("name", "low", "high"), [("sigmoid", 17, 18), ("tanh", 7, 10), ("fast_tanh", 2.9, 10)])
def test_no_float32_near_saturation_gives_more_than_one(run, name, low, high):
    x = samples.from_bits(np.arange(*np.float32([low, high]).view(np.int32) + np.array([0, 1])), np.float32)
    assert max(run(getattr(actkit, name), part).max() for part in np.array_split(x, 16)) <= 1


@pytest.mark.parametrize("x", [np.float16([11648]), np.float16([65504]), np.float32([1e38])], ids=str)
def test_hardswish_does_not_overflow_on_the_way(run, x):
    assert_array_equal(run(actkit.hardswish, x), x)


def test_float16_sigmoid_does_not_overflow_on_the_way(run):
    assert run(actkit.sigmoid, np.float16([-12])) == np.float16(6.139e-6)


def test_softplus_takes_no_shortcut_for_large_inputs(run):
    assert_allclose(run(actkit.softplus, np.float64([21])), 21.000000000758256, rtol=1e-15)


@pytest.mark.also_on("jax")
@pytest.mark.parametrize(
    ("name", "x", "keywords"),
    [
        ("relu", np.nan, {}),
        ("sign", np.nan, {}),
        ("clip", np.nan, {"min": 0.0, "max": 1.0}),
        ("clip", 1, {"min": 0.0, "max": np.nan}),
        ("clip", 1, {"min": np.nan, "max": 2.0}),
        pytest.param("clip", 1, {"max": np.nan}, marks=pytest.mark.no_cupy),
        pytest.param("clamp_min", 1, {"min": np.nan}, marks=pytest.mark.no_cupy),
        pytest.param("clamp_max", 1, {"max": np.nan}, marks=pytest.mark.no_cupy),
        pytest.param("hardtanh", 0, {"max_val": np.nan}, marks=pytest.mark.no_cupy),
    ],
)
def test_nan_is_not_swallowed(run, name, x, keywords):
    assert np.isnan(run(getattr(actkit, name), np.float32([x]), **keywords)).all()


@pytest.mark.filterwarnings("error")
def test_no_floating_point_warnings(run):
    x = np.float32([-100, -1, 0, 100])
    with np.errstate(all="raise"):
        sigmoid, sqrt, exp, log = (run(kernel, x) for kernel in (actkit.sigmoid, actkit.sqrt, actkit.exp, actkit.log))
    assert 0 <= sigmoid[0] < 4e-44
    assert_array_equal([sqrt[1], log[2], exp[3]], [np.nan, -np.inf, np.inf])


def test_the_cpu_keeps_subnormals():
    assert actkit.sqrt(np.float32([1e-40])) == np.float32(np.sqrt(float(np.float32(1e-40))))
    assert actkit.exp(np.float32([-100])) == np.float32(3.8e-44)
    assert actkit.sigmoid(np.float32([-100])) == np.float32(3.8e-44)


@pytest.mark.skip_on("jax", reason="XLA rounds its functions differently in a vector and alone")
def test_the_tail_has_the_bits_of_the_body(backend):
    x = backend.array(samples.uniform(np.float32, 131, (-8, 8)))
    one_by_one = [backend.numpy(actkit.gelu(x[i : i + 1])) for i in range(131)]
    assert_array_equal(np.concatenate(one_by_one), backend.numpy(actkit.gelu(x)))


def test_a_float64_literal_does_not_widen_the_result(run):
    x = np.float32([1, 2, 3])
    result = run(actkit.kernel(lambda x: x * np.sqrt(2 / np.pi)), x)
    assert_array_equal(result, x * np.float32(np.sqrt(2 / np.pi)), strict=True)


@pytest.mark.also_on("jax")
def test_integers_do_not_wrap_inside_a_kernel(run):
    result = run(actkit.kernel(lambda x: (x - 128) / 128), np.uint8([1, 255]))
    assert_array_equal(result, np.float32([-0.9921875, 0.9921875]), strict=True)


def test_a_long_float16_row_is_summed_in_a_wider_type(run):
    result = run(actkit.softmax, np.zeros(70_000, np.float16))
    assert_array_equal(result, np.full(70_000, 1 / 70_000, np.float16), strict=True)


@pytest.mark.parametrize("channels", [3, 4])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_a_choice_between_narrow_channels_in_a_float64_formula(dtype, channels):
    """LLVM 20, which llvmlite has up to 0.47, once ended the process on this."""

    def formula(z, /, x, gain):
        product = x.astype(np.float64) * gain
        return np.where(product > 3, (product * product).astype(dtype), z)

    z = np.arange(200 * channels, dtype=dtype).reshape(200, channels)
    x, gain = np.float16(z % 7), np.arange(1.0, channels + 1)
    assert np.array_equal(actkit.kernel(formula)(z, x, gain, dtype=dtype), formula(z, x, gain))
