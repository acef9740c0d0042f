"""The kernels whose threads work together: every kind of thread group, and tiles. Threads run in both orders."""

import itertools

import numpy as np
import pytest

import actkit
from actkit.backends.cuda import row_plan
from actkit.ir import ops, types
from actkit.ir.node import input_node
from actkit.ir.program import Program
from actkit.schedule import recorder
from actkit.schedule.layout import Layout
from tests.arrays import assert_same, assert_same_bits, noise, sample
from tests.backends import cuda

# name: (shape, a view of it, the axes, what `explain` says of the loop)
ROWS = {
    "one element": ((70, 1), ..., -1, "1 threads a row"),
    "staged": ((300, 10), ..., -1, "through shared memory"),
    "short, with gaps": ((300, 12), np.s_[:, :10], -1, "chunks of 1 elements"),
    "part of a warp": ((37, 200), ..., -1, "8 threads a row"),
    "a warp": ((5, 768), ..., -1, "32 threads a row"),
    "several warps": ((3, 4100), ..., -1, "256 threads a row"),
    "odd length": ((3, 1501), ..., -1, "chunks of 1 elements"),
    "reversed": ((4, 260), np.s_[::-1, ::-1], -1, "in registers"),
    "too long to hold": ((2, 20_001), ..., -1, "read in each pass"),
    "in pieces": ((2, 270_004), ..., -1, "in pieces"),
    "strided axis": ((3, 20, 45), ..., 1, "32 side by side"),
    "few columns": ((700, 3), ..., 0, "4 side by side"),
    "long columns": ((1100, 33), ..., 0, "read in each pass, 32 side by side"),
    "columns in pieces": ((90_000, 3), ..., 0, "in pieces, 4 side by side"),
    "many columns in pieces": ((1030, 257), ..., 0, "in pieces, 32 side by side"),
    "axes apart": ((6, 5, 7, 8), ..., (0, 2, 3), "in registers"),
    "all axes of a slice": ((40, 50), np.s_[:, 3:], None, "in registers"),
}
each_loop = pytest.mark.parametrize("case", ROWS)


def in_both_orders(call):
    """The call's results as NumPy arrays. On host memory they must not depend on the order in which threads run."""

    def fetched():
        results = call()
        return [each.get() for each in (results if isinstance(results, tuple) else [results])]

    with cuda.host.setting(order="forwards"):
        first = fetched()
    with cuda.host.setting(order="backwards"):
        for one, other in zip(first, fetched()):
            assert_same_bits(one, other)
    return first


@each_loop
def test_softmax(cupy, case):
    shape, view, axis, loop = ROWS[case]
    values = noise(shape)
    x, wide = cupy.asarray(values)[view], np.exp(values[view].astype(np.float64))
    assert loop in actkit.softmax.explain(x, axis=axis)
    (result,) = in_both_orders(lambda: actkit.softmax(x, axis=axis))
    np.testing.assert_allclose(result, wide / wide.sum(axis, keepdims=True), rtol=20 * 2.0**-24)
    with cuda.expect(launches=3 if "pieces" in case else 1):
        actkit.softmax(x, axis=axis)
    actkit.softmax(x, axis=axis, inplace=True)
    np.testing.assert_allclose(x.get(), result, rtol=2.0**-21)


@actkit.kernel(static=["axis"])
def summary(x, /, axis):
    low = x.min(axis, keepdims=True)
    return x - low, low, np.count_nonzero(x > low, axis), x.sum(axis), np.any(x > 7.9, axis)


@each_loop
def test_returned_reductions_share_the_launch(cupy, case):
    shape, view, axis, _ = ROWS[case]
    values = sample(shape)
    x = cupy.asarray(values)[view]
    for result, true in zip(in_both_orders(lambda: summary(x, axis)), summary.__wrapped__(values[view], axis)):
        assert_same(result, true)
    with cuda.expect(launches=3 if "pieces" in case else 1):
        summary(x, axis)


@pytest.mark.parametrize("case", [name for name, (*_, axis, _) in ROWS.items() if not isinstance(axis, tuple)])
def test_an_arg_reduction_takes_the_first_and_nan_wins(cupy, case):
    shape, view, axis, _ = ROWS[case]
    both, values = actkit.kernel(lambda x: (x.argmax(axis), x.argmin(axis))), sample(shape, "float16")
    x = cupy.asarray(values)
    for _ in range(2):
        for result, true in zip(in_both_orders(lambda: both(x[view])), both.__wrapped__(values[view])):
            assert_same(result, true)
        values.reshape(-1)[values.size // 2 :: 301] = np.nan
        x.set(values)


@each_loop
def test_a_row_that_needs_the_slow_passes_leaves_its_neighbours_alone(cupy, case):
    shape, view, axis, _ = ROWS[case]
    values = noise(shape)
    values[view].flat[values[view].size // 2] = 1e30  # its square overflows
    x, wide = cupy.asarray(values)[view], values[view].astype(np.float64)
    (result,) = in_both_orders(lambda: actkit.l2_normalize(x, axis=axis))
    np.testing.assert_allclose(result, wide / np.sqrt((wide * wide).sum(axis, keepdims=True)), 2.0**-21, 2.0**-118)


def test_many_wide_reductions_fit_in_shared_memory(cupy):
    five, values = (
        actkit.kernel(lambda x: (x.argmax(0), x.argmin(0), x.max(0), x.min(0), x.sum(0))),
        sample((1000, 40), "f8"),
    )
    for result, true in zip(in_both_orders(lambda: five(cupy.asarray(values))), five.__wrapped__(values)):
        assert_same(result, true)


def test_a_thread_group_agrees_on_the_sign_of_a_zero(cupy):
    signs, values = actkit.kernel(lambda x: np.copysign(x, x.max(-1, keepdims=True))), np.full((1, 64), -1.0)
    values[0, :4] = 0, 0, -0.0, -0.0
    assert not np.signbit(signs(cupy.asarray(values)).get()).any()


def test_rows_with_no_elements(cupy):
    totals = actkit.kernel(lambda x, /, start: (x.sum(-1) + start, x.prod(-1)))
    results = totals(cupy.empty((200, 0), np.float32), 2.0)
    assert_same(results[0].get(), np.full(200, 2, np.float32))
    assert_same(results[1].get(), np.ones(200, np.float32))


def test_new_lengths_of_one_kind_compile_nothing(cupy):
    with cuda.host.watch() as log:
        for shape in [(3, 768), (70, 1000), (2, 5, 516)]:
            np.testing.assert_allclose(actkit.softmax(cupy.asarray(noise(shape))).get().sum(-1), 1, rtol=1e-6)
    assert len({launch.kernel for launch in log.launches}) == 1 or cuda.prepare() == "gpu"


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(128, 192), (3, 67, 130), (2, 16, 80)], ids=str)
def test_transposes_go_through_tiles(cupy, shape, dtype):
    values, row = abs(sample(shape)).astype(dtype), abs(sample(shape[-2], seed=1)).astype(dtype)
    x, add = cupy.asarray(values).swapaxes(-1, -2), actkit.kernel(lambda x, /, y: np.maximum(x, y))
    assert "tiles of" in add.explain(x, row, order="C")
    (result,) = in_both_orders(lambda: add(x, row, order="C"))
    assert_same(result, np.maximum(values.swapaxes(-1, -2), row).astype(result.dtype))


@pytest.mark.parametrize("channels", [2, 3, 4])
@pytest.mark.parametrize("step", [1, -1], ids=["rgb", "bgr"])
def test_threads_take_whole_pixels_in_both_directions(cupy, channels, step):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 10, 12, channels), np.uint8)
    mean, std = (np.float32(values[:channels]).reshape(-1, 1, 1) for values in ([3, 50, 7, 99], [58, 3, 0.7, 9]))
    scale = actkit.kernel(lambda x, /, mean, std: (x - mean) / std)
    x, true = (each[..., ::step].transpose(0, 3, 1, 2) for each in (cupy.asarray(pixels), pixels))
    assert "whole pixels" in scale.explain(x, mean, std, order="C")
    planes = scale(x, mean, std, order="C")
    assert_same(planes.get(), (true - mean) / std)
    back = planes.transpose(0, 2, 3, 1)
    assert "whole pixels" in actkit.negative.explain(back, order="C")
    assert_same(actkit.negative(back, order="C").get(), -planes.get().transpose(0, 2, 3, 1))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        *((shape, 0) for shape in [(8192, 64), (8192, 256), (8192, 768), (1024, 256), (1 << 20, 2048)]),
        ((512, 512), None),
        ((32, 64, 56, 56), (0, 2, 3)),
        ((32, 128256), -1),
        ((8, 50257), -1),
    ],
    ids=str,
)
def test_a_middling_reduction_fills_the_device(cupy, watch, shape, axis):
    x = cupy.ndarray(shape, np.float32, cupy.empty(1).data)  # no kernel runs, so it needs no memory
    with watch(dry=True) as log:
        actkit.minmax(x, axis=axis)
    assert len(log.launches) == 2
    assert log.launches[0].blocks >= cuda.host.MULTIPROCESSORS


@pytest.mark.parametrize("size", [1 << 18, 3 << 17, 1 << 20, 5_000_000])
def test_only_rows_in_registers_leave_a_multiprocessor_idle(size):
    x = input_node(0, types.float32)
    for axis, count in itertools.product((-1, -2), [*range(1, 140), *range(140, 5000, 37)]):
        length = -(-size // count)
        shape, totals = ((count, length), (count, 1)) if axis == -1 else ((length, count), (1, count))
        layouts = {at: Layout(each, (4 * each[1], 4), 4, 0) for at, each in enumerate([shape, totals])}
        for multiprocessors in (40, 108, 132):  # a T4, an A100 and an H100
            grid = row_plan.plan(Program.of([ops.sum(x, attr=(axis,))]), layouts, multiprocessors)
            assert grid.size >= multiprocessors or grid.loop.groups.holds, (shape, axis)


def test_a_split_pass_that_is_usually_skipped_takes_one_wave(cupy, watch):
    x = cupy.ndarray((8192, 8192), np.float32, cupy.empty(1).data)
    with watch(dry=True) as log:
        actkit.moments(x)
    assert [launch.blocks for launch in log.launches] == [2 * cuda.host.MULTIPROCESSORS] * 4 + [1]


@actkit.kernel(static=["axis"])
def norm(x, weight, bias, axis):
    return actkit.layer_norm(x, weight=weight, bias=bias, axis=axis)


def standardized(values, axis):
    """In float64, with the inverse of each row's deviation."""
    centred = values - values.mean(axis, np.float64, keepdims=True)
    inverse = 1 / np.sqrt((centred * centred).mean(axis, keepdims=True) + 1e-5)
    return centred * inverse, inverse


@pytest.mark.parametrize("overwrites", [False, True])
@pytest.mark.parametrize(
    ("shape", "weights", "axis", "summed"),
    [((70, 200), (200,), -1, 0), ((1100, 260), (260,), -1, 0), ((5, 6, 8, 12), (6, 1, 1), (2, 3), (0, 2, 3))],
    ids=["layer", "layer, in pieces", "instance"],
)
def test_the_gradients_of_a_norm(cupy, shape, weights, axis, summed, overwrites):
    g, x, weight = noise(shape), noise(shape, seed=1), noise(weights, seed=2)
    x[1], x[2] = x[1] + 1000, x[2] * 1e30  # these rows need the slow passes
    y, inverse = standardized(x, axis)
    d = g * weight * inverse
    true = d - d.mean(axis, keepdims=True) - y * (y * d).mean(axis, keepdims=True), (g * y).sum(summed), g.sum(summed)

    def gradients():
        arrays = [*map(cupy.asarray, (g, x, weight, weight))]
        outs = (arrays[0], *map(cupy.empty_like, arrays[2:])) if overwrites else None
        return actkit.vjp(norm, (0, 1, 2))(*arrays, axis, out=outs)

    for result, wanted in zip(in_both_orders(gradients), true, strict=True):
        np.testing.assert_allclose(result.ravel(), wanted.ravel(), atol=1e-5 * abs(wanted).max())


@actkit.kernel
def pooled(x):
    return actkit.layer_norm(x).mean(0)


def test_a_mean_of_normalized_rows_reads_their_stored_statistics(cupy, monkeypatch):
    monkeypatch.setattr(recorder, "_FEWEST_ELEMENTS_FOR_LAUNCHES", 1)  # host memory is too slow for so many
    values, kernel = noise((70, 200)), actkit.kernel(pooled.__wrapped__)
    values[1], values[2] = values[1] + 1000, values[2] * 1e30
    x = cupy.asarray(values)
    assert kernel.explain(x).count("loop: ") > 2
    np.testing.assert_allclose(*in_both_orders(lambda: kernel(x)), standardized(values, -1)[0].mean(0), atol=1e-6)


def test_a_sweep_down_columns_computes_no_deviation_again(cupy, watch):
    x, weight = cupy.ndarray((16384, 4096), np.float32, cupy.empty(1).data), cupy.empty(4096, np.float32)
    for call in [lambda: actkit.vjp(norm, (0, 1, 2))(x, x, weight, weight, -1), lambda: pooled(x)]:
        with watch(dry=True) as log:
            call()
        *others, sweep = dict.fromkeys(launch.kernel for launch in log.launches)
        assert any("sqrt" in each.ptx for each in others) and "sqrt" not in sweep.ptx


def chain(x, count):
    for _ in range(count):
        x = x - (x * x).mean(-1, keepdims=True) ** 0.5 / 4 + np.tanh(x)
        x = x / abs(x).max(-1, keepdims=True)
    return x


@pytest.mark.parametrize(("dtype", "inplace"), [("float32", False), ("float32", True), ("float16", False)])
def test_the_code_of_a_chain_is_linear_in_its_length(cupy, dtype, inplace):
    x, kernel = cupy.empty((256, 20_000), dtype), actkit.kernel(chain, static=["count"])
    short, long = (kernel.explain(x, count, inplace=inplace).count("\n") for count in (32, 64))
    assert long < 2.3 * short


@pytest.mark.parametrize("inplace", [False, True])
def test_a_chain_that_takes_several_kernels(cupy, inplace):
    values, kernel = noise((5, 200), "float64"), actkit.kernel(chain, static=["count"])
    x = cupy.asarray(values)
    assert kernel.explain(x, 17, inplace=inplace).count("rows in registers") == 3
    np.testing.assert_allclose(kernel(x, 17, inplace=inplace).get(), chain(values, 17), 1e-9, 1e-12)
