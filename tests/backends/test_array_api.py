"""What is particular to each library on the array API path. The `backend` fixture checks the values at large."""

import gc
import weakref
from collections import Counter
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import actkit
from tests.arrays import assert_same, assert_same_bits, noise
from tests.interop.common import run_python, softmax

torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
jnp = jax.numpy

pytestmark = pytest.mark.slow  # the libraries take seconds to load

X = noise((6, 200))
EDGES = np.float32([-np.inf, -3e38, -800, -80, -20, -1e-20, 0, 1e-20, 20, 50, 100, 3e38, np.inf, np.nan])


@pytest.fixture
def forced():
    with actkit.use_backend("array-api"):
        yield


def in_torch(kernel, *arrays, **keywords):
    with actkit.use_backend("array-api"):
        return kernel(*map(torch.from_numpy, arrays), **keywords).numpy()


def in_jax(kernel, *arrays, **keywords):
    return np.asarray(kernel(*map(jnp.asarray, arrays), **keywords))


each_library = pytest.mark.parametrize("run", [in_torch, in_jax])


def torch_calls(call):
    """The functions of torch that a repeated call makes, and not those which they make in turn."""
    call()
    with torch.profiler.profile() as profile:
        call()
    return Counter(event.name.removeprefix("aten::") for event in profile.events() if event.cpu_parent is None)


@pytest.mark.parametrize(
    ("kernel", "functions"),
    [
        (actkit.relu, "maximum"),
        (actkit.sigmoid, "sigmoid"),
        (actkit.erf, "erf"),
        (actkit.leaky_relu, "leaky_relu"),
        (partial(actkit.leaky_relu, negative_slope=0.2), "leaky_relu"),
        (actkit.elu, "elu"),
        (partial(actkit.elu, alpha=0.5), "elu"),
        (actkit.softplus, "softplus"),
        (actkit.silu, "maximum softplus_backward"),
        (actkit.softmax, "softmax"),
        (actkit.gelu, "maximum multiply erfc multiply multiply"),
    ],
)
def test_torch_calls_its_own_functions_and_makes_no_constants(forced, kernel, functions):
    x = torch.from_numpy(X)
    assert torch_calls(lambda: kernel(x)) == Counter(functions.split())
    assert_allclose(kernel(x), in_compiled(kernel, X), rtol=3e-5)


def in_compiled(kernel, *arrays):
    with actkit.use_backend("numpy"):
        return kernel(*arrays)


@each_library
@np.errstate(all="ignore")
def test_own_functions_keep_limits_tails_and_nan(run):
    x = EDGES.astype(float)
    gate = 1 / (1 + np.exp(-x))
    cases = [
        (actkit.sigmoid, gate),
        (actkit.silu, np.where(gate == 0, 0, x * gate)),
        (actkit.softplus, np.logaddexp(x, 0)),
        (partial(actkit.elu, alpha=0.5), np.where(x > 0, x, np.expm1(x) / 2)),
        (partial(actkit.leaky_relu, negative_slope=0.25), np.maximum(x, x / 4)),
        (partial(actkit.leaky_relu, negative_slope=0.0), np.maximum(x, 0)),  # after the trace for 0.25
    ]
    for kernel, true in cases:
        assert_allclose(run(kernel, EDGES), true, rtol=1e-6, atol=2.0**-118)
    rows = np.float32([[0, -np.inf], [-np.inf, -np.inf], [0, np.inf], [0, np.nan], [3e38, -3e38]])
    assert_array_equal(run(actkit.softmax, rows), [[1, 0], *[[np.nan] * 2] * 3, [1, 0]])
    assert abs(run(actkit.erf, np.linspace(-4, 4, 4001, dtype=np.float32))).max() == 1


@pytest.mark.parametrize(("dtype", "x", "up"), [(np.float32, -90, 1e30), (np.float64, -712, 1e300)])
@np.errstate(over="ignore")
def test_no_later_op_magnifies_a_false_zero_of_torchs_sigmoid(dtype, x, up):
    gate, ups, tail = np.full(40, x, dtype), np.full(40, up, dtype), np.exp(x + np.log(up))
    cases = [
        (actkit.swiglu, x * tail),
        (lambda x, up: actkit.silu(x) * up, x * tail),
        (actkit.kernel(lambda x, up: actkit.sigmoid(x) * up), tail),
        (actkit.kernel(lambda x, up: np.log(actkit.sigmoid(x + 0 * up))), x),
    ]
    for kernel, true in cases:
        assert_allclose(in_torch(kernel, gate, ups), true, rtol=3e-5)
        twos = np.full_like(EDGES, 2)
        assert_allclose(in_torch(kernel, EDGES, twos), in_compiled(kernel, EDGES, twos), rtol=3e-5)


@each_library
@np.errstate(all="ignore")
def test_remainders_and_quotients_have_numpys_bits_but_an_infinite_quotient_is_kept(run):
    sizes = np.float32([0, 0.1, 1, 2, 3, 5.5, 1e30, 3e38, np.inf])
    a, b = (each.ravel() for each in np.meshgrid(*[np.r_[sizes, -sizes]] * 2))
    for formula, true in [(lambda a, b: a % b, a % b), (lambda a, b: a // b, np.where(np.isinf(a), a / b, a // b))]:
        found = run(actkit.kernel(formula), a, b)
        assert_same_bits(*(np.where(np.isnan(y), np.nan, y) for y in (found, true)))


@each_library
def test_ops_that_only_resemble_a_function_are_not_taken_for_it(run):
    def other_axis(x, y):
        e = np.exp(x - x.max(0, keepdims=True))
        return e * (1 / e.sum(1, keepdims=True))

    formulas = [
        other_axis,
        lambda x, y: np.where(x > 0, x, x * y),
        lambda x, y: np.where(x > 0, x, y * 0.5),
        lambda x, y: np.where(x > 1, x, x * 0.5),
        lambda x, y: x * actkit.sigmoid(y),
        lambda x, y: np.where(x < y[None].max(1), 1.0, 0.0) + np.where(x > 0, 0.0, 1.0),
        lambda x, y: np.where(np.logical_and(False, x > 0), x, y[None].max(1)).sum(0),  # x still gives its shape
    ]
    y = noise(X.shape, seed=1)
    for formula in formulas:
        assert_allclose(run(actkit.kernel(formula), X, y), formula(X.astype(float), y.astype(float)), rtol=1e-5)


def test_torch_overwrites_neither_an_argument_nor_a_constant_nor_a_value_in_use(forced):
    def formula(x, row):
        e = np.exp(row)
        return (e + x) * e, actkit.silu(x) + x, e, 2.5

    kernel, x, row = actkit.kernel(formula), torch.tensor(X), torch.tensor(X[0])
    for _ in range(2):
        for result, true in zip(kernel(x, row), formula(X, X[0])):
            assert_allclose(result, true, rtol=1e-5, atol=1e-6)
            result.zero_()
        assert_array_equal(x, X), assert_array_equal(row, X[0])
    constant = actkit.kernel(lambda x: 2.5)
    assert constant(torch.tensor(1.0)).zero_() == 0 and constant(torch.tensor(1.0)) == 2.5


def test_constants_made_in_one_of_torchs_modes_serve_the_others(forced):
    kernel = actkit.kernel(lambda x: abs(x) * 0.8125)
    with torch.inference_mode():
        kernel(torch.ones(2))
    assert kernel(torch.ones(2, device="meta")).is_meta
    x = torch.tensor([-1.0, 0], requires_grad=True)
    kernel(x).sum().backward()
    assert x.grad.tolist() == [-0.8125, 0.8125] and kernel(x.detach()).tolist() == [0.8125, 0]


def test_a_constant_is_made_once_in_any_library(monkeypatch):
    strict = pytest.importorskip("array_api_strict")
    x = strict.asarray(X)
    expected = actkit.gelu(x)
    monkeypatch.setattr(strict, "asarray", None)
    assert strict.all(actkit.gelu(x) == expected)


@each_library
@pytest.mark.parametrize("kernel", [actkit.layer_norm, actkit.rms_norm, actkit.l2_normalize])
def test_a_hard_row_is_right_and_changes_no_bit_of_the_others(run, kernel):
    mixed = X.copy()
    mixed[0] *= 2.0**100
    ordinary, result = run(kernel, X, eps=0), run(kernel, mixed, eps=0)
    assert_same_bits(result[1:], ordinary[1:])
    assert_allclose(result[0], kernel(X[0].astype(float), eps=0), atol=1e-6)


def test_ordinary_rows_skip_the_passes_that_rescale(forced):
    x = torch.from_numpy(X)
    assert "amax" not in torch_calls(lambda: actkit.layer_norm(x))
    assert "amax" in torch_calls(lambda: actkit.layer_norm(x * 1e30))


def test_jax_differentiates_twice_beside_a_hard_row():
    def curvature(x):
        return jax.grad(lambda x: (jax.grad(lambda x: (actkit.rms_norm(x) * X[0]).sum())(x) * X[1]).sum())(x)

    mixed = X.copy()
    mixed[0] *= 2.0**100
    result = curvature(jnp.asarray(mixed))
    assert np.isfinite(result).all()
    assert_allclose(result[1:], curvature(jnp.asarray(X))[1:], atol=1e-6)


@pytest.mark.parametrize("scale", [1, 2.0**100])
@pytest.mark.parametrize("kernel", [actkit.layer_norm, actkit.rms_norm, actkit.l2_normalize])
def test_jax_differentiates_a_norm_that_vmap_has_batched(kernel, scale):
    x, cotangent = X.reshape(2, 3, -1).copy(), X[::-1].reshape(2, 3, -1)
    x[0, 0] *= scale
    result, backward = jax.vjp(jax.vmap(jax.vmap(kernel)), jnp.asarray(x))
    assert_allclose(result, kernel(np.float64(x)), atol=1e-5)
    assert_allclose(backward(jnp.asarray(cotangent))[0], actkit.vjp(kernel)(cotangent, np.float64(x)), atol=1e-5)


CHAINS = [
    lambda a, b, c: a * b + c,
    lambda a, b, c: c - -(a * b),
    lambda a, b, c: a + 1e8 - 1e8,
    lambda a, b, c: a * 1.1 * 3.3,
    lambda a, b, c: a / 3.3 + b / c,
    lambda a, b, c: a / b / c,
    lambda a, b, c: 3 / (a / b) + 1 / np.sqrt(abs(c)),
    lambda a, b, c: (a * 1e20 * 1e20).astype(np.float16) + a.astype(np.float16) * c.astype(np.float32),
    lambda a, b, c: np.sqrt((a * 1e20) * (a * 1e20)),
]


@pytest.mark.parametrize("formula", CHAINS)
@np.errstate(all="ignore")
def test_jit_keeps_numpys_bits(formula):
    arrays, kernel = (X, noise(X.shape, seed=1), X[0]), actkit.kernel(formula)
    for call in (kernel, jax.jit(kernel), jax.vmap(kernel, (0, 0, None))):
        assert_same(in_jax(call, *arrays), formula(*arrays))


def test_eager_jax_runs_one_function_that_serves_any_number(counts):
    kernel, x, traces = actkit.kernel(lambda x, /, a: actkit.gelu(x) * a + x.mean(axis=None)), jnp.asarray(X), []
    assert len(jax.make_jaxpr(lambda: kernel(x, 2.0))().eqns) == 1
    kernel(x, 1.0)

    def listener(event, duration, **_):
        traces.append(event)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        results, checks = [kernel(x, float(a)) for a in range(2, 6)], counts["checks"]
        assert not traces and checks <= 2
        kernel(jnp.asarray(X[:, :7]), 1.0)
        assert traces and counts["checks"] == checks
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert_allclose(results[-1], actkit.gelu(X) * 5 + X.mean(), atol=1e-5)


def test_a_repeated_call_on_jax_is_still_checked():
    whole = jnp.arange(3)
    for _ in range(2):
        assert actkit.exp(whole).dtype == "float32"
        with jax.enable_x64(True):
            assert actkit.exp(whole).dtype == "float64"
        half = jnp.ones(3, jnp.float16)
        assert actkit.add(half, jnp.asarray(1.0)).dtype == "float16"
        assert actkit.add(half, jnp.float32(1)).dtype == "float32"
        actkit.add(whole, whole), actkit.softplus(whole, 2.0), actkit.minmax(whole)
        with pytest.raises(ValueError, match="add: these shapes"):
            actkit.add(whole, whole[:2])
        with pytest.raises(ValueError, match="softplus: beta"):
            actkit.softplus(whole, 0.0)
        with pytest.raises(ValueError, match="minmax: an empty"):
            actkit.minmax(whole[:0])


def test_a_repeated_call_on_a_tensor_is_checked_once_and_drops_no_gradient(forced, counts):
    for n in range(20, 30):
        assert_allclose(actkit.softmax(torch.from_numpy(X[:, :n]), 1), softmax(X[:, :n]), rtol=1e-5)
    assert counts["checks"] <= 1
    assert actkit.softmax(torch.tensor(X, requires_grad=True), 1).requires_grad
    for _ in range(2):
        actkit.add(torch.ones(2, device="meta"), torch.ones(2, device="meta"))
        with pytest.raises(ValueError, match="two devices"):
            actkit.add(torch.ones(2, device="meta"), torch.ones(2))


def test_jax_keeps_no_dropped_kernel():
    kernel = actkit.kernel(lambda x: x * 0.4375)
    kernel(jnp.ones(2))
    (formula,) = [weakref.ref(each.traced.formula) for each in kernel._dispatcher.cache.traces.values()]
    del kernel
    while gc.collect():
        pass
    assert formula() is None


def test_jax_results_stay_on_their_devices(tmp_path):
    program = """
        import jax, numpy as np, actkit
        from jax.sharding import Mesh, NamedSharding, PartitionSpec

        first, second = jax.devices()
        values = np.random.default_rng(0).normal(size=(4, 200)).astype(np.float32)
        x, other = jax.device_put(values, second), jax.device_put(values, first)
        constant = actkit.kernel(lambda x: 2.0)
        for _ in range(2):
            assert constant(x).device == actkit.normalize(x, mean=values[0], std=2).device == second
            actkit.add(x, x)
            try:
                actkit.add(x, other)
            except ValueError as error:
                print("two devices" in str(error))

        mesh, rows = Mesh(np.array([first, second]), "rows"), PartitionSpec("rows")
        spread = jax.device_put(values, NamedSharding(mesh, rows))
        for call in (actkit.layer_norm, jax.shard_map(actkit.layer_norm, mesh=mesh, in_specs=rows, out_specs=rows)):
            y = call(spread)
            assert y.sharding.is_equivalent_to(spread.sharding, 2)
            np.testing.assert_allclose(y, actkit.layer_norm(values), atol=1e-5)
    """
    assert run_python(tmp_path, program, JAX_NUM_CPU_DEVICES=2, JAX_PLATFORMS="cpu").split() == ["True"] * 2


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
def test_torchs_wide_unsigned_types_compute_as_numpys(dtype):
    top = np.iinfo(dtype).max
    ends = np.array([0, 1, 2, 3, 7, top // 2, top // 2 + 1, top // 2 + 2, top - 1, top], dtype)
    a, b = (each.ravel() for each in np.meshgrid(ends, ends))
    for name in ("add", "subtract", "multiply", "minimum", "maximum"):
        assert_same(in_torch(getattr(actkit, name), a, b), getattr(np, name)(a, b))
    assert_same(in_torch(actkit.onnx.lookup("Div"), a[b > 0], b[b > 0]), a[b > 0] // b[b > 0])
    assert_same(in_torch(lambda x: actkit.minmax(x, 0)[1], a.reshape(5, 20)), a.reshape(5, 20).max(0))
    assert_same(in_torch(actkit.abs, ends, dtype="int16"), ends.clip(0, 2**15 - 1).astype(np.int16))
    assert actkit.add(*[torch.from_numpy(ends[:0])] * 2).dtype == getattr(torch, dtype)


def test_log_softmax_stays_accurate_near_0_when_jit_sees_a_product_before_it():
    x, factor = np.random.default_rng(0).normal(0, 8, (64, 3)).astype(np.float32), np.float32(1.37)
    result = jax.jit(lambda x, factor: actkit.log_softmax(x * factor))(x, factor)
    assert_allclose(result, actkit.log_softmax(np.float64(x * factor)), rtol=3e-5)
