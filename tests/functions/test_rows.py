"""Softmax, the norms, and reductions inside user kernels, against float64."""

from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest
from array_api_compat import array_namespace

import actkit
from tests import memory
from tests.arrays import FLOATS, assert_same, assert_same_bits, noise, sample

no_cupy = pytest.mark.no_cupy


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def log_softmax(x, axis=-1):
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def layer_norm(x, weight=1, bias=0, eps=1e-5):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, ddof=0, keepdims=True) + eps) * weight + bias


def rms_norm(x, weight=1, eps=1e-6):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps) * weight


def l2_normalize(x, axis=-1, eps=1e-12):
    return x / np.maximum(np.linalg.norm(x, axis=axis, keepdims=True), eps)


TRUE = {function.__name__: function for function in (softmax, log_softmax, layer_norm, rms_norm, l2_normalize)}
WITH_AXIS = ["softmax", "log_softmax", "l2_normalize"]
# The loops: along long rows, across very short ones, and across an axis that is not contiguous.
LOOPS = {
    "long": lambda x: x,
    "alone": lambda x: np.pad(x, [(0, 0), (0, 5)])[:, :-5],  # a layout of its own, for the fixture below
    "short": lambda x: x[:, :10].copy(),
    "strided": np.asfortranarray,
}
each_loop = pytest.mark.parametrize("loop", ["long", *(pytest.param(name, marks=no_cupy) for name in list(LOOPS)[1:])])


@pytest.fixture(autouse=True)
def rows_one_at_a_time(request, monkeypatch):
    """Gives the loop for very long rows the same hard cases as the others, at their small size."""
    if hasattr(request.node, "callspec") and request.node.callspec.params.get("loop") == "alone":
        request.getfixturevalue("own_launches")
        monkeypatch.setattr("actkit.backends.cpu.plan._LONGEST_INTERLEAVED", 0)


@contextmanager
def threads(count):
    before = actkit.get_num_threads()
    actkit.set_num_threads(count)
    try:
        yield
    finally:
        actkit.set_num_threads(before)


def assert_close(result, true, ulps=12, floor=1.0):
    """Within some ULP of the true value or of `floor`. Halves are computed in float32, so they get one ULP."""
    info = ml_dtypes.finfo(result.dtype)
    error = float(info.eps) * (ulps if result.itemsize > 2 else 1)
    assert result.shape == true.shape
    np.testing.assert_allclose(np.float64(result), true, error, max(error * floor, float(info.smallest_subnormal)))


def check(backend, name, x, **keywords):
    with np.errstate(all="ignore"):
        true = TRUE[name](np.float64(x), **keywords)
    result = backend.numpy(getattr(actkit, name)(backend.array(x), **keywords))
    assert result.dtype == x.dtype
    assert_close(result, true, floor=1e-30 if name == "softmax" else 1)
    return result


def check_kernel(backend, formula, *arrays):
    result = backend.numpy(actkit.kernel(formula)(*map(backend.array, arrays)))
    assert result.dtype == np.float32
    with np.errstate(all="ignore"):
        assert_close(result, formula(*map(np.float64, arrays)))


@pytest.mark.also_on("jax", "dask")
@each_loop
@pytest.mark.parametrize("name", TRUE)
def test_values(backend, name, loop):
    check(backend, name, LOOPS[loop](noise((67, 131))))


@no_cupy
@pytest.mark.slow
@pytest.mark.parametrize("name", TRUE)
@pytest.mark.parametrize(
    ("dtype", "loop"), [("float16", "short"), ("bfloat16", "long"), ("float64", "strided"), ("float64", "long")]
)
def test_other_float_types(backend, name, dtype, loop):
    check(backend, name, LOOPS[loop](noise((67, 131), dtype)))


@no_cupy
@pytest.mark.parametrize("name", ["softmax", "layer_norm"])
def test_every_row_length_and_count_around_the_vector_width(backend, name):
    for length in [*range(1, 36), 63, 64, 65, 255, 256, 257, 511, 513, 1025, 2049]:
        check(backend, name, noise((length * 7 % 69 + 1, length), seed=length))


@pytest.mark.also_on("dask")
@no_cupy
@pytest.mark.parametrize("axis", [0, 1, 2, -2])
@pytest.mark.parametrize("name", WITH_AXIS)
def test_any_axis(backend, name, axis):
    check(backend, name, noise((3, 37, 41)), axis=axis)


VIEWS = {
    "reversed": lambda x: x[::-1, :, ::-1],
    "stepped": lambda x: x[:, 1::2, ::3],
    "transposed": lambda x: x.transpose(2, 0, 1),
    "channels": lambda x: x[..., :3],
    "broadcast": lambda x: np.broadcast_to(x[:, :1], x.shape),
    "swapped": lambda x: x.astype(">f4"),
}


@pytest.mark.slow
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("axis", [1, 2])
def test_any_layout_in_and_out(view, axis):
    x = VIEWS[view](noise((5, 40, 70)))
    true = softmax(np.float64(x), axis)
    assert_close(actkit.softmax(x, axis), true, floor=0)
    room = np.zeros([length + 1 for length in x.shape], np.float32, order="F")
    assert_close(actkit.softmax(x, axis, out=room[1:, :0:-1, 1:]), true, floor=0)
    assert np.count_nonzero(room) == x.size


@pytest.mark.writes
@each_loop
@pytest.mark.parametrize("name", ["softmax", pytest.param("layer_norm", marks=no_cupy)])
def test_in_place(backend, name, loop):
    values = LOOPS[loop](noise((67, 131)))
    x = backend.array(values)
    assert getattr(actkit, name)(x, inplace=True) is x
    assert_close(backend.numpy(x), TRUE[name](np.float64(values)))


@each_loop
@pytest.mark.parametrize(
    "formula",
    [
        lambda x, w: actkit.silu(np.exp(x)) / np.exp(x).sum(-1, keepdims=True),  # silu takes exp(x) from x again
        lambda x, w: x / w / (x / w * (x - (x // w).max(-1, keepdims=True))).sum(-1, keepdims=True),  # // has x / w
    ],
)
def test_in_place_when_an_expansion_skips_or_shares_the_saved_value(formula, loop):
    x, w = (LOOPS[loop](np.abs(noise((67, 131))) + offset) for offset in np.float32([0.5, 1]))
    kernel = actkit.kernel(formula)
    expected = kernel(x, w)
    assert_same_bits(kernel(x, w, inplace=True), expected)


def test_an_out_that_overlaps_gives_the_result_of_a_copy():
    x = noise((40, 40))
    true = softmax(np.float64(x))
    assert_close(actkit.softmax(x, out=x.T), true)
    x = noise((40, 40))
    true = rms_norm(np.float64(x), np.float64(x[0]))
    assert_close(actkit.rms_norm(x, weight=x[0], inplace=True), true)


@no_cupy
def test_weight_bias_and_eps(backend):
    x, weight, bias = noise((9, 50)), noise(50, seed=1) / 8, noise(50, seed=2) / 8
    check(backend, "layer_norm", x, weight=weight, bias=bias.tolist(), eps=0.5)
    check(backend, "layer_norm", x, bias=2)
    check(backend, "rms_norm", x, weight=weight, eps=3)
    check(backend, "l2_normalize", x, eps=33)


@no_cupy
def test_integer_inputs_and_results(backend):
    x = np.arange(250, dtype=np.uint8).reshape(5, 50)
    assert_close(backend.numpy(actkit.rms_norm(backend.array(x))), rms_norm(np.float64(x)))
    stretched = actkit.kernel(lambda x: (x - x.min()) / (x.max() - x.min()) * 498)(backend.array(x), dtype="int16")
    assert_same(backend.numpy(stretched), np.int16(x) * 2)


@each_loop
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("mask", [-np.inf, -1e9])
def test_masked_rows(backend, name, loop, mask):
    x = LOOPS[loop](np.where(np.tri(67, 131, -1), noise((67, 131)), np.float32(mask)))
    result = check(backend, name, x)
    assert np.isnan(result[0]).all() == np.isinf(mask)  # the first row is wholly masked
    if name == "softmax":
        assert not result[1:][x[1:] == mask].any()


@each_loop
@pytest.mark.parametrize("name", TRUE)
def test_nan_and_infinity_spoil_only_their_own_row(backend, name, loop):
    x = LOOPS[loop](noise((67, 131)))
    clean = check(backend, name, x)
    x[3, 0] = x[5, -1] = x[66, 4] = np.nan
    x[7, 2], x[9, -1] = np.inf, np.inf
    result = check(backend, name, x)
    assert np.isnan(result[[3, 5, 66]]).all()
    assert_same_bits(result[::2][:-1], clean[::2][:-1])


@each_loop
@pytest.mark.parametrize("name", TRUE)
def test_rows_of_one_value(backend, name, loop):
    check(backend, name, LOOPS[loop](np.repeat(np.float32([[0], [1e-3], [-7.3], [123456.7]] * 5), 131, axis=1)))


@each_loop
@pytest.mark.parametrize("name", ["softmax", "layer_norm"])
def test_a_large_mean_with_a_small_spread(backend, name, loop):
    # The second leaves a row nine distinct values. It needs accurate sums, which other libraries need not have.
    for mean in [1e4, -3e6] if backend.compiled else [1e4]:
        check(backend, name, LOOPS[loop](np.float32(mean + noise((20, 1000)) / 8)))


@pytest.mark.parametrize("dtype", [FLOATS[0], pytest.param(FLOATS[1], marks=no_cupy)])
@pytest.mark.parametrize("name", ["softmax", *(pytest.param(name, marks=no_cupy) for name in list(TRUE)[1:])])
def test_half_precision_rows_of_70000(backend, name, dtype):
    check(backend, name, np.stack([np.ones(70000), 300 + noise(70000) / 2]).astype(dtype))


@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 3), (2, 0, 40)])
@pytest.mark.parametrize("name", TRUE)
def test_an_empty_axis(backend, name, shape):
    x = np.zeros(shape, np.float32)
    assert_same(backend.numpy(getattr(actkit, name)(backend.array(x))), x)


@no_cupy
def test_an_empty_parameter_has_a_sum_but_no_maximum(backend):
    x, empty = backend.array(sample((2, 3))), backend.array(sample(0))
    assert_same(backend.numpy(actkit.kernel(lambda x, /, p: x + p.sum())(x, empty)), sample((2, 3)))
    with pytest.raises(ValueError, match=r"empty|zero-size"):
        actkit.kernel(lambda x, /, p: x + p.max())(x, empty)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["softmax", "layer_norm"])
def test_a_single_row_of_ten_million(name):
    x = np.random.default_rng(0).random(10**7, np.float32) + 5
    result = getattr(actkit, name)(x)
    assert_close(result[::997], TRUE[name](np.float64(x))[::997], floor=name != "softmax")


@pytest.mark.writes
@pytest.mark.parametrize("name", WITH_AXIS)
@pytest.mark.parametrize(
    ("axis", "error"),
    [
        (2, ValueError),
        (-3, ValueError),
        ((0, 2), ValueError),
        ((0, -2), ValueError),
        (1.0, TypeError),
        ("1", TypeError),
    ],
)
def test_a_bad_axis(backend, name, axis, error):
    x = backend.array(sample((2, 3)))
    with pytest.raises(error, match=f"{name}: axis"):
        getattr(actkit, name)(x, axis=axis, inplace=True)
    assert_same(backend.numpy(x), sample((2, 3)))


@no_cupy
@pytest.mark.parametrize("name", TRUE)
def test_a_0d_array_is_a_row_of_one(backend, name):
    result = backend.numpy(getattr(actkit, name)(backend.array(np.float32(-3))))
    assert_close(result, TRUE[name](np.float64([-3]))[0])


@no_cupy
@pytest.mark.parametrize("axis", [0, -1, None])
@pytest.mark.parametrize("name", ["sum", "mean", "var", "std", "min", "max"])
def test_each_reduction_as_a_method_and_in_both_namespaces(backend, name, axis):
    x = noise((21, 45)) + 9
    keywords = {} if axis is None else {"axis": axis, "keepdims": True}
    ddof = {"ddof": 0} if name in ("var", "std") and backend.name == "torch" else {}  # whose own default is 1
    check_kernel(backend, lambda x: x / getattr(x, name)(**keywords, **ddof), x)
    check_kernel(backend, lambda x: x / getattr(np, name)(x, **keywords), x)
    check_kernel(backend, lambda x: x / getattr(array_namespace(x), name)(x, **keywords), x)


@no_cupy
@pytest.mark.parametrize("axis", [0, 1, None])
def test_nan_and_infinity_pass_through_reductions(backend, axis):
    kernel = actkit.kernel(
        lambda x: tuple(f(x, axis, keepdims=True) + np.zeros_like(x) for f in (np.sum, np.min, np.max))
    )
    for value in (np.nan, np.inf, -np.inf):
        for place in [(0, 0), (13, 20), (-1, -1)]:
            x = sample((40, 70))
            x[place] = value
            for result, true in zip(kernel(backend.array(x)), kernel.__wrapped__(x)):
                assert_same(backend.numpy(result), true)


def log_mel(m):
    level = np.log10(np.maximum(m, 1e-10))
    return (np.maximum(level, level.max() - 8) + 4) / 4


def test_the_log_mel_chain(backend):
    check_kernel(backend, log_mel, np.exp(noise((80, 301)) * 3)[:, :-1])


def test_masked_attention_scores(backend):
    scores, mask = noise((3, 33, 33)), np.where(np.tri(33), 0, -np.inf).astype(np.float32)
    result = actkit.kernel(lambda s, mask: actkit.softmax(s / 8 + mask))(backend.array(scores), backend.array(mask))
    assert_close(backend.numpy(result), softmax(np.float64(scores) / 8 + mask), floor=0)


# x is (4, 19, 35), w is (35,) and c is (19, 1).
FORMULAS = {
    "two axes": lambda x, w, c: x - x.mean(1, keepdims=True) - x.mean(2, keepdims=True) + x.mean(),
    "one axis after another": lambda x, w, c: x / x.max(0, keepdims=True).sum(-1, keepdims=True).max(),
    "one axis twice": lambda x, w, c: x - x.max(-1, keepdims=True).sum(-1, keepdims=True),
    "every axis named": lambda x, w, c: x / x.max(axis=(0, 2, 1)) + x.min(keepdims=True),
    "a parameter": lambda x, w, c: x * (w - w.mean()) / w.std(axis=0, ddof=0),
    "a parameter along another axis": lambda x, w, c: x / abs(c).sum(0, keepdims=True) - c.mean(-1, keepdims=True),
    "a weighted mean": lambda x, w, c: x - (x * abs(w)).sum(-1, keepdims=True) / abs(w).sum(),
    "an outer product": lambda x, w, c: x * softmax(w * c / 64, 0),
    "a count": lambda x, w, c: x / (x > 0).sum(-1, keepdims=True) + (x > c).mean(),
    "a condition on a row": lambda x, w, c: np.where(x.max(-1, keepdims=True) > 7.5, x, w),
    "degrees of freedom": lambda x, w, c: x / x.std(1, ddof=1, keepdims=True) + 9 / np.var(x, correction=2),
    "a fixed condition": lambda x, w, c: (
        x / np.where(True, abs(w), c).sum() + np.where(False, x, 1).mean(0, keepdims=True)
    ),
    "two rounds": lambda x, w, c: softmax(softmax(x) * w),
}


@pytest.mark.writes
@pytest.mark.parametrize(
    "formula", [pytest.param(name, marks=() if name == "a weighted mean" else no_cupy) for name in FORMULAS]
)
def test_reductions_combine(backend, formula):
    kernel = actkit.kernel(lambda x, /, w, c: FORMULAS[formula](x, w, c))
    arrays = noise((4, 19, 35)), noise(35, seed=1), noise((19, 1), seed=2)
    x, w, c = map(backend.array, arrays)
    true = FORMULAS[formula](*map(np.float64, arrays))
    assert_close(backend.numpy(kernel(x, w, c)), true)
    assert_close(backend.numpy(kernel(x, w, c, inplace=True)), true)


@no_cupy
def test_a_parameter_that_is_only_measured_need_not_broadcast(backend):
    kernel = actkit.kernel(lambda x, /, p: x / p.shape[1])
    for length in (5, 7):
        assert_same(backend.numpy(kernel(backend.array(sample(3)), sample((2, length)))), sample(3) / length)


@no_cupy
@pytest.mark.parametrize("shape", [(), (1,), (7,), (2, 7)])
def test_a_reduced_parameter_need_not_broadcast_with_the_operand(backend, shape):
    kernel = actkit.kernel(lambda x, /, p, q: x + p.sum() + q.max())
    result = kernel(backend.array(sample(shape)), sample(5), sample((4, 3)))
    assert_same(backend.numpy(result), sample(shape) + sample(5).sum() + sample((4, 3)).max())


@pytest.mark.parametrize(
    ("shape", "axis"), [((2, 10**6), 1), ((10**6, 2), 0), ((200_000, 16), 0), ((1000, 2000), None), ((10**6, 2), None)]
)
def test_sums_are_as_accurate_as_pairwise_ones_in_any_layout(shape, axis):
    total = actkit.kernel(static="axis")(lambda x, axis: np.zeros_like(x) + x.sum(axis, keepdims=True))
    for x in (np.full(shape, 0.1, np.float32), np.random.default_rng(0).random(shape, np.float32)):
        true = x.sum(axis, np.float64, keepdims=True)
        assert_close(total(x, axis)[: true.shape[0], : true.shape[1]], true, ulps=2)


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("name", ["softmax", "layer_norm"])
def test_bits_depend_on_neither_threads_nor_other_rows(name, loop):
    function, x = getattr(actkit, name), LOOPS[loop](noise((40_000, 10) if loop == "short" else (1500, 700)))
    with threads(1):
        alone = function(x)
    for count in (2, 5):
        with threads(count):
            assert_same_bits(function(x), alone)
    few = [] if loop == "strided" else [slice(0, 1), slice(701, 702), slice(3, 5)]  # there, another layout
    for rows in [*few, slice(5, 14), slice(1, 100), slice(None, 1000)]:
        assert_same_bits(function(x[rows]), alone[rows])
    x[::2] *= 1000
    assert_same_bits(function(x)[1::2], alone[1::2])


def test_a_whole_array_sum_does_not_depend_on_threads():
    standardize, x = actkit.kernel(lambda x: (x - x.mean()) / x.std()), noise((1500, 700))
    with threads(1):
        alone = standardize(x)
    with threads(3):
        assert_same_bits(standardize(x), alone)


@pytest.mark.parametrize(
    ("shape", "axis"), [((64, 30_000), 1), ((200_000, 10), 1), ((500, 4000), 0), ((20_000, 100), 0)]
)
def test_scratch_memory_is_about_a_row_for_each_thread(shape, axis):
    x = noise(shape)
    actkit.softmax(x, axis, inplace=True)
    with memory.tracing():
        with threads(2):
            actkit.softmax(x, axis, inplace=True)
        peak = memory.peak()
    assert peak < 2 * (shape[axis] * x.itemsize + (1 << 18))


def test_softmax_of_one_long_row_in_place_makes_no_full_size_temporary():
    x = actkit.softmax(np.zeros(8_000_000, np.float32), inplace=True)
    with memory.tracing():
        actkit.softmax(x, inplace=True)
        assert memory.peak() < x.nbytes / 16
    np.testing.assert_allclose(x[[0, -1]], 1 / x.size, rtol=1e-6)


def test_a_whole_array_reduction_of_a_large_array_makes_no_full_size_temporary():
    kernel, x = actkit.kernel(log_mel), np.full((800, 5000), 10, np.float32)
    kernel(x, inplace=True)
    with memory.tracing():
        kernel(x, inplace=True)
        assert memory.peak() < x.nbytes / 16


@pytest.mark.parametrize(
    ("loop", "kind"),
    [
        ("long", "the reduced axis, several rows at once, over"),
        ("alone", "the reduced axis, over"),
        ("short", "a batch axis"),
        ("strided", "a batch axis"),
    ],
)
def test_each_shape_gets_its_own_loop(loop, kind):
    assert f"loop: vectors along {kind}" in actkit.softmax.explain(LOOPS[loop](noise((67, 131))))
