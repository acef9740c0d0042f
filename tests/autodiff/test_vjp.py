"""What `vjp` takes and gives, its values at kinks and in unselected branches, and what it refuses."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose

import actkit
from actkit import kernel, vjp

X = np.float32([[-2, 0.5, 3], [1, -1, 4]])
W = np.float32([2, 3, 5])
INF = np.inf


def slope_at(backend, function, *points, wrt=0):
    return backend.numpy(vjp(function, wrt)(1, *(backend.array(np.float32(each)) for each in points))).tolist()


@pytest.mark.also_on("jax")
def test_a_tail_does_not_cancel(backend):
    assert slope_at(backend, actkit.elu, [-20]) == pytest.approx([2.0611536e-9], rel=1e-6, abs=0)
    assert slope_at(backend, actkit.tanh, [10, -10]) == pytest.approx([8.2446145e-9] * 2, rel=1e-6, abs=0)


@pytest.mark.no_cupy
@pytest.mark.parametrize("name", ["silu", "gelu", "quick_gelu", "mish", "softplus", "hardswish", "elu"])
def test_a_rectifier_has_its_limits_at_infinity(backend, name):
    assert slope_at(backend, getattr(actkit, name), [-INF, -3e38, 3e38, INF]) == [0, 0, 1, 1]


def _assigned(x):
    y = np.zeros_like(x)
    y[x > 0] = np.sqrt(x[x > 0])
    return y


UNSELECTED = {
    "where": lambda x: np.where(x > 0, np.sqrt(x), 0),
    "nested": lambda x: np.where(x > -5, np.where(x <= 0, 7, np.exp(np.log(x) / 2)), np.log(x)),
    "used by two branches": lambda x: np.where(x > 9, (root := np.sqrt(x)) * 2, 0) + np.where(x > 1, root, 0),
    "maximum": lambda x: np.maximum(np.sqrt(abs(x) + x) / 2**0.5, 1),
    "assigned": _assigned,
    "summed": lambda x: np.sqrt(x).sum(where=x > 0),
    "nansum": lambda x: np.nansum(np.sqrt(x - 1e-30)),
}


@pytest.mark.also_on("jax")
@pytest.mark.no_cupy
@pytest.mark.parametrize("name", UNSELECTED)
def test_a_branch_that_was_not_selected_contributes_exactly_zero(backend, name):
    assert slope_at(backend, kernel(UNSELECTED[name]), [-1, 0, 4]) == pytest.approx([0, 0, 0.25], rel=1e-6, abs=0)


@pytest.mark.also_on("dask")
@pytest.mark.no_cupy
def test_that_holds_through_a_broadcast_and_for_an_infinite_cotangent(backend):
    scaled = kernel(lambda x, w: np.where(x > 0, x * np.sqrt(w), 0))
    assert slope_at(backend, scaled, [[-1, 2], [-1, -3]], [-4, 4], wrt=1) == [0, 0.5]
    found = vjp(actkit.relu)(*map(backend.array, np.float32([[INF, np.nan], [-1, -1]])))
    assert backend.numpy(found).tolist() == [0, 0]


def test_a_constant_row(backend):
    scores = kernel(lambda x: (x - x.mean()) / (x.std(ddof=0) + 1e-3))
    assert_allclose(backend.numpy(vjp(scores)(*map(backend.array, np.float32([[1, 0], [2, 2]])))), [500, -500], 1e-6)


KINKS = [
    ("abs(x)", 0, 1),
    ("maximum(x, 2)", 2, 1),
    ("maximum(2, x)", 2, 0),
    ("minimum(x, 2)", 2, 0),
    ("minimum(2, x)", 2, 1),
    ("clamp_min(x, 2)", 2, 1),
    ("clamp_max(x, 2)", 2, 0),
    ("clip(x, 2, 5)", 2, 1),
    ("clip(x, 2, 5)", 5, 0),
    ("hardtanh(x)", -1, 1),
    ("hardtanh(x)", 1, 0),
    ("relu(x)", 0, 0),
    ("relu6(x)", 0, 0),
    ("relu6(x)", 6, 0),
    ("leaky_relu(x, 0.1)", 0, 0.1),
    ("prelu(x, 0.1)", 0, 0.1),
    ("elu(x, 3)", 0, 1),
    ("selu(x)", 0, 1.0507),
    ("threshold(x, 2, 7)", 2, 0),
    ("hardshrink(x, 2)", -2, 0),
    ("hardshrink(x, 2)", 2, 0),
    ("hardshrink(x, 0)", 0, 1),
    ("softshrink(x, 2)", -2, 0),
    ("softshrink(x, 2)", 2, 1),
    ("hardsigmoid(x)", -3, 1 / 6),
    ("hardsigmoid(x)", 3, 0),
    ("hardswish(x)", -3, -0.5),
    ("hardswish(x)", 3, 1),
    ("sign(x)", 0, 0),
    ("np.linalg.norm(x)", 0, 0),
    ("np.hypot(x, 0)", 0, 0),
    ("x.std()", 0, 0),
    ("standardize(x)", 0, 0),
]


def test_the_derivative_at_each_kink():
    for call, point, slope in KINKS:
        function = kernel(eval(f"lambda x: {call}", {"np": np, **vars(actkit)}))
        for dtype in (np.float32, np.float64):
            assert vjp(function)(1, dtype([point])) == pytest.approx([slope], rel=1e-4), (call, point)


@pytest.mark.no_cupy
def test_ties_and_zeros_in_a_reduction(backend):
    assert slope_at(backend, kernel(lambda x: x.max()), [3, 1, 3]) == [0.5, 0, 0.5]
    products = slope_at(backend, kernel(lambda x: x.prod(-1)), [[2, 3, 4], [0, 3, 4], [0, 0, 4]])
    assert products == [[12, 8, 6], [12, 0, 0], [0, 0, 0]]


def test_an_argument_by_position_or_name_however_it_is_passed():
    for wrt in (1, "negative_slope"):
        backward = vjp(actkit.leaky_relu, wrt)
        assert backward(X, X, W).tolist() == backward(X, X, negative_slope=W).tolist() == [4, 1, 0]
    assert vjp(kernel(lambda x, /, *rest, **named: x * rest[1] * named["k"]), (2, "k"))(1, W, 1.0, 2.0, k=3.0) == (
        30,
        20,
    )
    assert vjp(kernel(lambda x, /, k=2.0: x * k), "k")(1, W) == 10
    assert [each.tolist() for each in vjp(actkit.negative, (0, "x"))(W, W)] == [[-2, -3, -5]] * 2
    assert isinstance(vjp(actkit.exp, (0,))(1, W), tuple)


def test_a_gradient_has_its_arguments_type():
    half, wide = X.astype(np.float16), W.astype(np.float64)
    assert [each.dtype for each in vjp(actkit.prelu, (0, 1))(half, half, wide)] == [np.float16, np.float64]
    assert vjp(actkit.exp)(wide, W).dtype == np.float32
    assert [type(vjp(actkit.elu, 1)(1, X, alpha)) for alpha in (2.0, np.float32(2))] == [np.float64, np.float32]
    assert vjp(actkit.exp)(1, 0.0) == 1
    assert vjp(actkit.multiply)(1, W, np.int8([1, 2, 3])).tolist() == [1, 2, 3]


def test_a_16_bit_sum_is_rounded_once():
    x = np.ones((5000, 2), np.float16)
    assert vjp(actkit.add, 1)(x, x, x[0]).tolist() == [5000, 5000]  # a running float16 sum would stop at 2048


def test_the_call_keywords_are_the_gradients():
    backward, g = vjp(actkit.multiply), np.ones_like(W)
    assert backward(g, W, W, inplace=True) is g and g.tolist() == W.tolist()
    assert vjp(actkit.exp)(1, np.float16([1]), dtype="float64") == pytest.approx([np.e], rel=1e-15)
    assert backward(X, X, W, order="F").flags.f_contiguous


@pytest.mark.parametrize("overwrites", [False, True])
def test_a_weights_gradient_is_right_when_the_cotangent_is_overwritten(overwrites):
    g, x = np.random.default_rng(0).standard_normal((2, 40, 50))
    wanted, outs = (g * x).sum(0), (g if overwrites else np.empty_like(g), np.empty(50))
    wanted_x = g * 2
    vjp(actkit.multiply, (0, 1))(g, x, np.full(50, 2.0), out=outs)
    assert_allclose(outs[1], wanted)
    assert_allclose(outs[0], wanted_x)


def test_the_same_ranks_may_broadcast_in_another_way_on_each_call(backend):
    backward = vjp(actkit.multiply, 1)
    for shape in [(2, 3), (1, 3), (2, 1), (1, 1), (2, 3), (1, 3)]:
        found = backward(*map(backend.array, (X, X, np.ones(shape, np.float32))))
        axes = tuple(axis for axis in (0, 1) if shape[axis] == 1)
        assert backend.numpy(found).tolist() == (X * X).sum(axes, keepdims=True).tolist()


def test_new_lengths_are_not_checked_again(counts):
    for n in range(20, 40):
        x = np.ones((3, n), np.float32)
        assert vjp(actkit.subtract, 1)(x, x, x[0]).tolist() == [-3] * n
    assert counts["traces"] == 1 and counts["checks"] <= 3


@pytest.mark.no_cupy
def test_empty_arrays(backend):
    none = backend.array(np.zeros((0, 3), np.float32))
    found = vjp(actkit.multiply, (0, 1))(none, none, backend.array(W))
    assert [backend.numpy(each).tolist() for each in found] == [[], [0, 0, 0]]


def test_several_results_take_a_tuple_of_cotangents():
    backward = vjp(kernel(lambda x: (x * x, x > 0, x.sum(0))))
    assert backward((1, None, W), X).tolist() == (2 * X + W).tolist()
    assert backward((None, X, 1), X).tolist() == [[1] * 3] * 2
    assert backward((None, None, None), X).tolist() == [[0] * 3] * 2
    assert "kernel: vjp(<lambda>)" in backward.explain((1, None, W), X)


def test_steps_that_have_no_gradient():
    assert not vjp(kernel(lambda x: np.floor(x) + x.astype(np.int32) + (x > 0) + x.argmax()))(X, X).any()
    assert vjp(kernel(lambda x: x.astype(np.float16) * 3.0))(1, W / 7).tolist() == [3] * 3


def test_a_backward_kernel_is_a_kernel():
    backward = vjp(actkit.gelu)
    assert isinstance(backward, actkit.Kernel) and backward is vjp(actkit.gelu, 0)
    assert list(inspect.signature(backward).parameters) == ["cotangent", "x", "approximate"]
    assert backward.explain(X, X).count("loop:") == 1
    density = np.exp(-X * X / 2) / np.sqrt(2 * np.pi)
    assert_allclose(vjp(backward, 1)(1, 1, X), density * (2 - X * X), rtol=1e-5)


@pytest.mark.no_cupy
def test_in_another_kernel_its_arguments_may_depend_on_each_other(backend):
    nested = kernel(
        lambda x, w: (
            vjp(actkit.multiply)(1, x, x)
            + vjp(actkit.multiply)(1, x * 2, x)
            + vjp(actkit.multiply, 1)(x, x, w + x.max(0))
            + vjp(kernel(lambda row, m: row[:, None] * m))(1, x.sum(1), x)[:, None]
        )
    )
    wanted = 2 * X + (X * X).sum(0) + X.sum(1)[:, None]
    assert backend.numpy(nested(backend.array(X), backend.array(W))).tolist() == wanted.tolist()


def test_a_method_and_an_onnx_operator():
    class Scale:
        factor = 3

        @kernel
        def apply(self, x):
            return x * self.factor

    assert vjp(Scale().apply)(W, W).tolist() == [6, 9, 15]
    assert vjp(actkit.onnx.lookup("LeakyRelu"))(1, X[0], alpha=0.5).tolist() == [0.5, 1, 1]
    with pytest.raises(TypeError, match="bound to its object"):
        vjp(Scale.apply)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # or nothing is fused
def test_in_a_fused_function():
    step = actkit.fuse(lambda g, x, b: vjp(actkit.multiply)(g * 2, x, b) + vjp(actkit.multiply, 1)(g, x, b))
    g, x = np.random.default_rng(0).integers(-4, 5, (2, 300, 400)).astype(np.float32)
    assert np.array_equal(step(g, x, x[0]), 2 * g * x[0] + (g * x).sum(0))


def test_a_random_draw_is_warned_of():
    with pytest.warns(actkit.TraceWarning, match="random"):
        vjp(kernel(lambda x: x * np.random.uniform()))(1, W)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, "is not a kernel", lambda: vjp(np.exp)),
        (TypeError, "position or name", lambda: vjp(actkit.add, [0, 1])),
        (TypeError, "position or name", lambda: vjp(actkit.add, True)),
        (ValueError, "empty tuple", lambda: vjp(actkit.add, ())),
        (ValueError, "has no argument 2", lambda: vjp(actkit.add, 2)),
        (ValueError, "has no argument -1", lambda: vjp(actkit.add, -1)),
        (ValueError, "has no argument 'out'", lambda: vjp(actkit.add, "out")),
        (ValueError, "axis is static", lambda: vjp(actkit.softmax, 1)),
        (TypeError, "which the call lacks", lambda: vjp(actkit.elu, "alpha")(1, X)),
        (TypeError, "weight is None", lambda: vjp(actkit.rms_norm, "weight")(1, X, weight=None)),
        (TypeError, r"vjp\(relu\): x is int16", lambda: vjp(actkit.relu)(1, np.int16([1]))),
        (TypeError, "alpha is int64", lambda: vjp(actkit.elu, 1)(1, X, 2)),
        (TypeError, "x is int64", lambda: vjp(actkit.relu)(1, [1, 2])),
        (ValueError, "other than 0", lambda: vjp(actkit.celu)(1, X, 0)),
        (ValueError, "larger than its result", lambda: vjp(actkit.exp)(X, W)),
        (ValueError, "larger than its result", lambda: vjp(actkit.exp)(X, X[:1])),
        (ValueError, "do not broadcast", lambda: vjp(actkit.negative)(W[:2], W)),
        (ValueError, "do not broadcast", lambda: vjp(actkit.add)(W[:2], W[:1], W)),
        (ValueError, "do not broadcast", lambda: vjp(actkit.logsumexp)(W, X)),
        (TypeError, "has one result", lambda: vjp(actkit.exp)((W, W), W)),
        (TypeError, "cotangent is None", lambda: vjp(actkit.exp)(None, W)),
        (TypeError, "tuple of 2 cotangents", lambda: vjp(actkit.moments)(1, W)),
        (ValueError, "there are 3 cotangents", lambda: vjp(actkit.moments)((1, 1, 1), W)),
    ],
)
def test_what_is_refused(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_a_repeated_call_still_checks_the_cotangents_shape():
    backward = vjp(actkit.add)
    for _ in range(2):
        assert backward(W, W[:1], W).tolist() == [10]
    with pytest.raises(ValueError, match="do not broadcast"):
        backward(W[:2], W[:1], W)


@pytest.mark.slow
def test_dask_and_containers():
    da, pd = pytest.importorskip("dask.array"), pytest.importorskip("pandas")
    backward, lazy = vjp(actkit.layer_norm, (0, "weight")), da.from_array(X, chunks=(1, 2))
    for found, wanted in zip(backward(lazy * lazy, lazy, weight=W), backward(X * X, X, weight=W)):
        assert_allclose(found.compute(), wanted, rtol=1e-5, strict=True)
    frame = pd.DataFrame(X, columns=list("abc"))
    assert vjp(actkit.relu)(frame, frame).equals(frame.clip(lower=0))
    masked = np.ma.array(X, mask=X > 2)
    assert vjp(actkit.relu)(1, masked).tolist() == [[0, 1, None], [1, 0, None]]


def test_a_gradient_in_a_formula_keeps_its_axes_beside_a_dropped_one():
    backward = actkit.vjp(actkit.multiply, wrt=1)

    def formula(stack, w):
        return backward(1.0, stack.sum(1) + stack, w) * w

    stack, w = np.arange(27.0).reshape(3, 3, 3), np.arange(9.0).reshape(3, 3)
    assert np.array_equal(actkit.kernel(formula)(stack, w), formula(stack, w))
