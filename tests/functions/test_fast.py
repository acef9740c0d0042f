"""Built-ins under `precision="fast"` keep its bound, their limits and their ranges, and so do their gradients."""

import ml_dtypes
import numpy as np
import pytest

import actkit
from reference import samples
from reference.catalog import BY_NAME, FAST_ABSOLUTE, FAST_RELATIVE, UNARY
from tests.machines import LOWER_LEVELS, cpu_has_fma, cupy_only_if, machine_at, machine_of

APPROXIMATED = [function for function in UNARY if function.bound.ulp > 0.5]
ON_CUPY = {"exp", "expm1", "sigmoid", "tanh", "erf", "log", "elu", "softplus", "gelu"}
with_fma = pytest.mark.skipif(not cpu_has_fma(), reason="a CPU without FMA has no fast functions")


def inputs_of(function):
    near = np.float32([0, *function.landmarks])[:, None] * np.linspace(0.999, 1.001, 201, dtype=np.float32)
    dense, special = np.linspace(-20, 20, 40001, dtype=np.float32), np.float32([np.inf, -np.inf, np.nan, -0.0])
    return np.concatenate([samples.every_nth_float32(32771), near.ravel(), dense, special])


@np.errstate(all="ignore")
def check(machine, function):
    x = inputs_of(function)
    y, true = machine.run(function.kernel, x, precision="fast", **function.keywords), function.reference(x)
    shares = np.where(machine.covers(x), function.fast_share(x, y, true), 0)
    assert shares.max() <= 1, f"{function.name}({x[shares.argmax()]!r}) = {y[shares.argmax()]!r}"


def assert_close(result, true):
    np.testing.assert_allclose(result, true, rtol=FAST_RELATIVE, atol=FAST_ABSOLUTE)


@pytest.mark.parametrize("backend", ["numpy", "cupy"], indirect=True)
@pytest.mark.parametrize("function", [cupy_only_if(f.name in ON_CUPY, f, id=f.name) for f in APPROXIMATED])
def test_a_function_keeps_the_bound(backend, function):
    check(machine_of(backend), function)


@pytest.mark.slow
@pytest.mark.parametrize("level", [level for level in LOWER_LEVELS if level != "x86-64-v2"])
def test_a_lower_level_keeps_the_bound(level):
    with machine_at(level) as machine:
        for name in sorted(ON_CUPY):
            check(machine, BY_NAME[name])


@with_fma
@pytest.mark.parametrize("name", ["exp", "sigmoid", "tanh", "erf", "log", "log1p", "expm1", "elu", "gelu", "silu"])
def test_the_keyword_takes_another_form_and_leaves_the_default_alone(name):
    x, kernel = np.linspace(0.1, 3, 1000, dtype=np.float32) * (1 if "log" in name else -1), getattr(actkit, name)
    before, fast, after = kernel(x), kernel(x, precision="fast"), kernel(x)
    assert (fast != before).any() and (after == before).all()


@pytest.mark.parametrize("name", ["exp", "tanh", "gelu", "log1p"])
def test_float64_keeps_its_functions(name):
    x, kernel = np.linspace(-0.9, 9, 1000), getattr(actkit, name)
    assert (kernel(x, precision="fast") == kernel(x)).all()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", ["exp", "tanh", "gelu", "softplus"])
@np.errstate(all="ignore")
def test_a_16_bit_result_adds_only_its_rounding(name, dtype):
    x, info = np.arange(1 << 16, dtype=np.uint16).view(dtype), ml_dtypes.finfo(dtype)
    y, true = BY_NAME[name].kernel(x, precision="fast"), BY_NAME[name].reference(x)
    true = np.where(np.isinf(true.astype(dtype)), true * np.inf, true)
    assert y.dtype == dtype
    np.testing.assert_allclose(y.astype(np.float64), true, rtol=float(info.eps) / 2 + 2e-6, atol=1.01e-5)


@pytest.mark.parametrize("backend", ["array-api", "jax"], indirect=True)
@pytest.mark.parametrize("name", ["gelu", "silu", "erf", "softmax", "layer_norm"])
def test_a_backend_with_nothing_faster_gives_the_default(backend, name):
    x, kernel = backend.array(np.linspace(-9, 9, 1000, dtype=np.float32)), getattr(actkit, name)
    assert (backend.numpy(kernel(x, precision="fast")) == backend.numpy(kernel(x))).all()


@pytest.mark.parametrize("backend", ["numpy", "cupy"], indirect=True)
@pytest.mark.parametrize("length", [5, 300, 3000])
def test_softmax_is_also_close_in_relative_terms(backend, length):
    x = np.random.default_rng(length).uniform(-15, 15, (20, length)).astype(np.float32)
    x[:, 1] = -np.inf
    e = np.exp(x.astype(np.float64))
    y = backend.numpy(actkit.softmax(backend.array(x), precision="fast"))
    np.testing.assert_allclose(y, e / e.sum(-1, keepdims=True), rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", ["log_softmax", "logsumexp", "layer_norm", "rms_norm", "l2_normalize", "standardize"])
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1, 1e4), (1e-30, 0), (1e30, 0), (1e-41, 0)])
def test_a_row_function_keeps_the_bound_at_any_scale(name, scale, offset):
    x = (np.random.default_rng(0).normal(size=(20, 500)) * scale + offset).astype(np.float32)
    kernel = getattr(actkit, name)
    assert_close(kernel(x, precision="fast"), kernel(x.astype(np.float64)))


@pytest.mark.parametrize("name", ["exp", "sigmoid", "tanh", "erf", "elu", "silu", "softplus", "mish", "gelu"])
def test_a_gradient_keeps_the_bound(name):
    x = np.concatenate([np.linspace(-30, 30, 6001), [-1e30, -np.inf, np.inf, np.nan]]).astype(np.float32)
    backward = actkit.vjp(getattr(actkit, name))
    assert_close(backward(1.0, x, precision="fast"), backward(1.0, x.astype(np.float64)))


@pytest.mark.parametrize(("alpha", "kink"), [(1 / 6, 3), (0.2, 2.5)])
def test_hardsigmoids_gradient_takes_the_same_side_of_each_kink(alpha, kink):
    gradient = actkit.vjp(actkit.hardsigmoid)(1.0, np.float32([-kink, kink]), alpha=alpha, precision="fast")
    assert gradient.tolist() == [np.float32(alpha), 0]


@with_fma
def test_torchs_backward_pass_is_fast_if_its_forward_pass_was():
    torch = pytest.importorskip("torch")
    x = torch.linspace(-9, 9, 1000, requires_grad=True)
    fast, default = (torch.autograd.grad(actkit.gelu(x, precision=each).sum(), x)[0] for each in ("fast", None))
    assert (fast != default).any()
    assert_close(fast, actkit.vjp(actkit.gelu)(1.0, x.detach().double().numpy()))
