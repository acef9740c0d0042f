import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import actkit
from tests.interop.common import both, centred, softmax, summary

jax = pytest.importorskip("jax")
jnp = jax.numpy

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error")]  # JAX compiles each operation

VALUES = np.linspace(-3, 3, 12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def x():
    return jnp.asarray(VALUES)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_the_type_is_kept(x, dtype):
    y = actkit.leaky_relu(x.astype(dtype), 0.5)
    assert isinstance(y, jax.Array) and y.dtype == dtype and actkit.backend_for(x).name == "array-api"
    assert_array_equal(y, np.maximum(VALUES, VALUES / 2).astype(y.dtype))


def test_jit_vmap_and_grad(x):
    assert_allclose(jax.jit(actkit.softmax)(x), softmax(VALUES), rtol=1e-6)
    assert_allclose(jax.jit(actkit.softmax, static_argnames="axis")(x, axis=0), softmax(VALUES, 0), rtol=1e-6)
    assert_allclose(jax.jit(jax.vmap(centred))(x), VALUES - VALUES.mean(1, keepdims=True), atol=1e-6)
    assert_array_equal(jax.jit(both)(x)[1], VALUES > 0)
    derivative = jax.jit(jax.grad(lambda alpha: actkit.leaky_relu(x, alpha).sum()))(0.1)
    assert_allclose(derivative, VALUES[VALUES < 0].sum(), rtol=1e-6)
    assert jax.grad(jax.grad(actkit.softplus))(0.0) == 0.25


def test_without_64_bit_types(x):
    whole = jnp.arange(3)
    assert (actkit.exp(whole).dtype, actkit.relu(whole).dtype) == ("float32", "int32")
    assert actkit.add(whole, whole.astype("uint32")).dtype == "int32"
    assert_array_equal(actkit.clip(whole, np.int64([1, 1, 1])), [1, 1, 2])
    y = actkit.normalize(x, mean=np.arange(4.0), std=[2] * 4)
    assert_array_equal(y, (VALUES - np.arange(4, dtype=np.float32)) / 2)
    with pytest.raises(TypeError, match="32-bit"):
        actkit.exp(x, dtype="float64")


def test_with_64_bit_types():
    with jax.enable_x64(True):
        y = actkit.softplus(jnp.asarray([21]))
        assert y.dtype == "float64" and abs(float(y[0]) - 21.000000000758256) < 1e-14


def test_an_immutable_array_is_not_written(x):
    for call in (actkit.relu, jax.jit(actkit.relu, static_argnames="inplace")):
        with pytest.raises(TypeError, match="immutable"):
            call(x, inplace=True)


def test_the_gradient_of_a_captured_value_is_not_lost(x):
    assert jax.grad(lambda k: actkit.kernel(lambda a: abs(a) * k)(x).max())(2.0) == 3


def test_a_traced_python_number_widens_nothing():
    assert jax.jit(actkit.multiply)(jnp.ones(3, jnp.bfloat16), 0.1).dtype == jnp.bfloat16
    assert jax.jit(actkit.add)(jnp.ones(3, jnp.int8), 1).dtype == jnp.int8


def test_a_list_does_not_wrap_to_32_bits():
    assert actkit.clip(jnp.array([5]), 0, [2**32]).tolist() == [5]
    with pytest.raises(ValueError, match="cannot hold"):
        actkit.add(jnp.array([5]), [2**32])


def test_the_gradient_of_sigmoid_is_right_far_to_the_right():
    x = np.linspace(5, 40, 50, dtype=np.float32)
    e = np.exp(-x.astype(np.float64))
    assert_allclose(jax.vmap(jax.grad(actkit.sigmoid))(x), e / (1 + e) ** 2, rtol=1e-5)


def test_integers_are_exact_as_far_as_32_bits_go():
    v, t = jnp.ones(2), jnp.array([1750000001, 1750000060])
    for call in (lambda kernel: kernel, jax.jit):
        assert call(actkit.kernel(lambda v, t: v * (t - 1_750_000_000)))(v, t).tolist() == [1, 60]
        assert call(actkit.kernel(lambda t: (t + t) % 1000))(t).tolist() == [2, 120]
        assert call(actkit.kernel(lambda t: (t - t.min()).astype(int)))(t).tolist() == [0, 59]
        assert np.allclose(call(actkit.kernel(lambda t: t * t - t.sum() + 2**40))(t), 1.75e9**2, rtol=1e-6)


def test_a_64_bit_parameter_does_not_wrap_on_its_way_to_jax():
    large, x = np.int64([2**40, 1]), jnp.ones(2)
    for parameter in (large, large.tolist()):
        assert actkit.kernel(lambda x, /, n: x * n)(x, parameter).tolist() == [2**40, 1]
    assert actkit.kernel(lambda x: x * large)(x).tolist() == [2**40, 1]
    assert actkit.kernel(lambda x, /, n: x.astype(int) * n)(x, 2**40).tolist() == [2**40] * 2


def test_returned_reductions_under_jit_vmap_and_grad(x):
    batched = [each[1] for each in jax.vmap(summary)(jnp.stack([-x, x]))]
    for results in (summary(x), jax.jit(summary)(x), batched):
        assert [each.dtype.name for each in results] == ["float32", "int32", "float32", "float32"]
        for result, true in zip(results, summary.__wrapped__(VALUES)):
            assert isinstance(result, jax.Array) and result.shape == true.shape
            assert_allclose(result, true, atol=1e-6)
    assert_allclose(jax.grad(lambda x: actkit.logsumexp(x, 0).sum())(x), softmax(VALUES, 0), rtol=1e-5)


def test_a_length_may_be_symbolic_unless_the_kernel_computes_with_it(x):
    def exported(kernel, shape):
        return jax.export.export(jax.jit(kernel))(jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), x.dtype))

    assert_allclose(exported(actkit.softmax, "b, n").call(x), softmax(VALUES), rtol=1e-6)
    assert_allclose(exported(actkit.standardize, "b, 4").call(x), stats.zscore(VALUES, 1), atol=1e-6)
    with pytest.raises(TypeError, match="symbolic; export it with a fixed one"):
        exported(centred, "b, n")


def test_a_random_key_is_refused_by_every_call():
    kernel = actkit.kernel(lambda x: x + 1)
    for _ in range(2):
        with pytest.raises(TypeError, match="holds key"):
            kernel(jax.random.key(0))
