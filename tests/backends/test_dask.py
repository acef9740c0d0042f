import threading

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import actkit
from tests.interop.common import both, centred, run_python, softmax, summary

da = pytest.importorskip("dask.array")

VALUES = np.random.default_rng(0).normal(size=(7, 10)).astype(np.float32)


@pytest.fixture
def x():
    return da.from_array(VALUES, ((3, 1, 3), (4, 6)))


def blocks_agree(y):
    """Each block has the shape and type that the array declares."""
    blocks = da.compute(*y.to_delayed().ravel())
    shapes = [(rows, columns) for rows in y.chunks[0] for columns in y.chunks[1]]
    return [(block.shape, block.dtype) for block in blocks] == [(shape, y.dtype) for shape in shapes]


def test_a_kernel_adds_one_layer_and_computes_nothing(x):
    def refuse(block):
        raise AssertionError("computed")

    source = x.map_blocks(refuse, meta=x._meta)
    y = actkit.normalize(actkit.gelu(source), mean=1.5, std=np.float32([2]))
    assert len(y.dask.layers) == len(source.dask.layers) + 2
    assert y.chunks == x.chunks and actkit.backend_for(x).name == "dask"


def test_blocks_give_the_bits_of_the_compiled_kernel(x):
    assert_array_equal(actkit.gelu(x).compute(), actkit.gelu(VALUES))
    for dtype in (np.float16, ml_dtypes.bfloat16, np.uint8):
        y = actkit.exp(x, dtype=dtype)
        assert blocks_agree(y) and y.compute().tobytes() == actkit.exp(VALUES, dtype=dtype).tobytes()


def test_names_depend_on_the_work_and_on_nothing_else(x):
    def adding(offsets):
        return actkit.kernel(lambda x: x + offsets)

    def names():
        scaled = [actkit.kernel(lambda x, k=k: x * k)(x) for k in (2, 3)]
        captured = [adding(np.full(10, offset))(x) for offset in (1.0, 2.0)]
        others = [actkit.elu(x), actkit.elu(x, 0.5), actkit.elu(x + 1), actkit.elu(x, dtype="float64"), centred(x)]
        return [y.name for y in (*scaled, *captured, *others, *both(x), actkit.subtract(x, 1), actkit.subtract(1, x))]

    assert names() == names() and len(set(names())) == len(names())


def test_unequal_chunks_and_broadcasting(x):
    others = [VALUES[::-1], VALUES[0], VALUES[:, :1], VALUES[0, 0, ...], np.stack([VALUES] * 2)]
    for other in others:
        for given in (other, da.from_array(other, 5)):
            assert_array_equal(actkit.subtract(x, given).compute(), VALUES - other)
            assert_array_equal(actkit.subtract(given, x).compute(), other - VALUES)
    assert blocks_agree(actkit.add(x, da.from_array(VALUES, 5)))
    assert_array_equal(actkit.add(x[:1], VALUES).compute(), VALUES[:1] + VALUES)
    assert_array_equal(actkit.add(x[0], VALUES).compute(), VALUES[0] + VALUES)


def test_parameters_of_either_library(x):
    mean = np.arange(7, dtype=np.float32)
    wanted = VALUES - mean[:, None]
    lazy = [actkit.normalize(array, mean=mean, std=1, axis=0) for array in (x, x.rechunk(-1))]
    mean[:] = 0  # too late to matter
    for y in lazy:
        assert_array_equal(y.compute(), wanted)
    for array in (x, VALUES):
        assert_array_equal(actkit.clip(array, max=x[0].max()).compute(), np.minimum(VALUES, VALUES[0].max()))
    ignoring = actkit.kernel(lambda a, b: a * 2)
    assert_array_equal(ignoring(VALUES[0], x).compute(), np.broadcast_to(VALUES[0] * 2, VALUES.shape))


def test_empty_zero_dimensional_and_unknown_shapes(x):
    assert actkit.relu(x[:0]).compute().shape == (0, 10)
    assert actkit.abs(x[0, 1]).compute() == abs(VALUES[0, 1])
    chosen = x.ravel()[x.ravel() > 0]
    assert_array_equal(actkit.negative(chosen).compute(), -VALUES[VALUES > 0])
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        centred(chosen)


def test_several_results(x):
    double, positive = both(x)
    assert blocks_agree(double) and blocks_agree(positive)
    assert_array_equal(double.compute(), VALUES * 2)
    assert_array_equal(positive.compute(), VALUES > 0)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_reduced_axis_is_gathered_into_one_block(x, axis):
    y = actkit.softmax(x, axis)
    assert y.numblocks[axis] == 1 and blocks_agree(y)
    assert_allclose(y.compute(), softmax(VALUES, axis), rtol=1e-6)
    whole = x.rechunk({axis: -1})
    assert len(actkit.softmax(whole, axis).dask.layers) == len(whole.dask.layers) + 1


def test_a_norm_with_weights(x):
    weight, wide = np.linspace(1, 2, 10), VALUES.astype(float)
    wanted = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5) * weight
    for given in (weight, da.from_array(weight, 3)):
        assert_allclose(actkit.layer_norm(x, weight=given).compute(), wanted, atol=1e-6)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, w: (x - x.mean()) / x.std() * w,
        lambda x, w: np.maximum(x, x.max() - 2) - x.min() + w.sum(),
        lambda x, w: x * w - x.max(axis=1, keepdims=True).mean(),
        lambda x, w: x * w / x.shape[-1],
    ],
)
def test_a_reduction_of_the_whole_array_needs_no_giant_block(x, formula):
    weight = np.linspace(1, 2, 10, dtype=np.float32)
    y = actkit.kernel(formula)(x, weight)
    assert y.chunks == x.chunks and blocks_agree(y)
    assert_allclose(y.compute(), formula(VALUES.astype(float), weight), atol=4e-6)


def test_one_long_row_needs_no_giant_block():
    x = da.from_array(VALUES.ravel(), 30)
    assert actkit.softmax(x).chunks == x.chunks
    for given in (x, x.rechunk(-1)):
        assert_allclose(actkit.softmax(given).compute(), softmax(VALUES.ravel()), rtol=1e-6)
    assert_allclose(centred(da.from_array(VALUES)).compute(), VALUES - VALUES.mean(dtype=float), atol=1e-6)


def test_masked_blocks_keep_their_masks(x):
    y = actkit.relu(da.ma.masked_greater(x, 1))
    assert isinstance(y._meta, np.ma.MaskedArray)
    assert_array_equal(y.compute().mask, VALUES > 1)
    assert_array_equal(actkit.add(x, np.ma.masked_greater(VALUES, 1)).compute().mask, VALUES > 1)
    with pytest.raises(ValueError, match="missing values"):
        centred(da.ma.masked_greater(x, 1))


def test_blocks_that_are_not_what_was_declared_raise(x):
    from scipy.sparse import csr_array

    for convert in (np.float64, csr_array):
        with pytest.raises(TypeError, match="relu: "):
            actkit.relu(x.map_blocks(convert, meta=x._meta)).compute()


def test_nothing_is_written_in_place(x):
    for keywords in ({"inplace": True}, {"out": da.zeros_like(x)}, {"out": np.zeros(x.shape)}):
        with pytest.raises(TypeError, match="relu: "):
            actkit.relu(x, **keywords)


@pytest.mark.also_on("dask")
@pytest.mark.parametrize("name", ["dask", "array-api"])
def test_a_forced_backend(x, name):
    with actkit.use_backend(name):
        assert_allclose(actkit.softmax(x).compute(scheduler="sync"), softmax(VALUES), rtol=1e-6)


def test_blocks_start_no_threads_of_their_own(monkeypatch):
    from actkit.backends.cpu.runtime import pool
    from actkit.support import threads

    monkeypatch.setattr(threads, "_chosen", None)
    actkit.set_num_threads(4)
    asked, grow = [], pool._pool.grow
    monkeypatch.setattr(pool._pool, "grow", lambda n: asked.append((threading.get_ident(), n)) or grow(n))
    actkit.tanh(da.ones(1 << 22, chunks=1 << 21)).compute()
    assert not any(n for _, n in asked)
    actkit.tanh(np.ones(1 << 21))
    assert asked[-1] == (threading.get_ident(), 3)


@pytest.mark.slow
def test_a_cluster_of_processes_runs_lambdas_and_kernels_of_the_main_script(tmp_path):
    """The job larger than the workers' memory is in docs/libraries.md, and runs with that page."""
    pytest.importorskip("distributed")
    program = """
        import logging, dask, dask.array as da, numpy as np, actkit
        from distributed import Client, LocalCluster

        @actkit.kernel
        def window(ct, /, lo, hi):
            return (np.clip(ct - 1024, lo, hi) - lo) / (hi - lo)

        if __name__ == "__main__":
            loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": "."}
            with (
                LocalCluster(n_workers=2, threads_per_worker=2, silence_logs=logging.ERROR, **loopback) as cluster,
                Client(cluster) as client,
            ):
                values = np.arange(60.0).reshape(6, 10)
                x, offset = da.from_array(values, (2, 3)), np.arange(10.0)
                fused = actkit.kernel(lambda x: (x + offset - x.mean(), x > 7))
                shifted, large = dask.compute(*fused(x))
                assert (shifted == values + offset - 29.5).all() and (large == (values > 7)).all()
                assert np.allclose(actkit.softmax(x, 0).sum(0).compute(), 1)
                assert (window(x + 1024, 0, 64).compute() == values / 64).all()
                assert client.submit(window, np.int16([1124]), -100, 300).result() == 0.5
    """
    run_python(tmp_path, program, limit=300)


@pytest.mark.parametrize(
    ("formula", "a", "b"),
    [
        (lambda a, b: a - (a * b).mean(0, keepdims=True), VALUES[:2, :1], VALUES[0, :3]),
        (lambda a, b: a - b.mean(), VALUES[0, :3], VALUES[1, :5]),
        (lambda a, b: a - b.mean(), VALUES[0, :3], VALUES[:2, :3]),
    ],
)
@pytest.mark.parametrize("chunks", [1, -1])
def test_a_reduced_array_need_not_have_the_result_s_shape(formula, a, b, chunks):
    for other in (b, da.from_array(b, chunks)):
        result = actkit.kernel(formula)(da.from_array(a, chunks), other)
        assert result.shape == formula(a, b).shape
        assert_allclose(result.compute(), formula(a, b), atol=1e-6)


def test_reductions_of_integers_are_exact():
    t = da.from_array(2**55 + np.arange(10), 3)
    assert actkit.kernel(lambda t: t - t.min() + t.sum() % 1000)(t).compute().tolist() == [
        n + (10 * 2**55 + 45) % 1000 for n in range(10)
    ]


KEPT = VALUES[:, 0] > -0.6


@pytest.fixture
def filtered(x):
    """Its rows are in several chunks of unknown lengths."""
    return x[da.from_array(KEPT, x.chunks[:1])]


def test_unknown_chunks_cannot_be_matched_with_a_known_length(filtered):
    rows = VALUES[KEPT]
    others = [rows, rows[:, :1], rows.tolist(), da.from_array(rows), da.from_array(rows, 2)]
    for other in others:
        for pair in ((filtered, other), (other, filtered)):
            with pytest.raises(ValueError, match=r"add: .*does not know.*compute_chunk_sizes"):
                actkit.add(*pair)
    filtered.compute_chunk_sizes()
    for other in others:
        assert_array_equal(actkit.add(filtered, other).compute(), rows + np.float32(other))


def test_unknown_chunks_serve_wherever_no_length_is_needed(filtered):
    rows, weight = VALUES[KEPT], VALUES[KEPT, :1]
    assert_array_equal(actkit.add(filtered, VALUES[0]).compute(), rows + VALUES[0])
    for axis in (0, 1):
        assert_allclose(actkit.softmax(filtered, axis).compute(), softmax(rows, axis), rtol=1e-6)
    weighted = actkit.kernel(lambda x, w: (x - x.max(axis=0, keepdims=True)) * w)
    assert_array_equal(weighted(filtered, weight).compute(), weighted(rows, weight))
    ignoring = actkit.kernel(lambda a, b: a * 2)
    for given, values in ((filtered[:, :1], weight), (VALUES[0], VALUES[0])):
        assert_array_equal(ignoring(given, filtered).compute(), ignoring(values, rows), strict=True)


def test_a_result_that_is_broadcast_keeps_its_mask(x):
    y = actkit.kernel(lambda a, b: a * 2)(da.ma.masked_greater(x[0], 0), x)
    assert blocks_agree(y)
    assert_array_equal(np.ma.getmaskarray(y.compute()), np.broadcast_to(VALUES[0] > 0, VALUES.shape))


def test_query_planning(tmp_path):
    """Dask reads the setting once, on import."""
    program = """
        import dask
        dask.config.set({"array.query-planning": True})
        import dask.array as da, numpy as np, actkit

        values = np.random.default_rng(0).normal(size=(6, 4))
        x, row = da.from_array(values, 2), values[0]
        centred = actkit.kernel(lambda x: x - x.mean())
        calls = [
            actkit.softmax,
            lambda x: actkit.softmax(x, 0),
            lambda x: actkit.softmax(x[0]),
            lambda x: actkit.layer_norm(x, weight=row),
            lambda x: actkit.add(actkit.relu(x), row),
            lambda x: actkit.add(x, x[:1]),
            lambda x: actkit.kernel(lambda x: (x + 1, x * 2))(x)[1],
            lambda x: actkit.kernel(lambda a, b: a * 2)(x[0], x),
            centred,
        ]
        for call in calls:
            np.testing.assert_allclose(call(x).compute(), call(values), atol=1e-14, strict=True)
        assert (actkit.add(x, da.from_array(values, 3)).compute() == 2 * values).all()
        assert centred(x).chunks == x.chunks
    """
    run_python(tmp_path, program)


def test_returned_reductions_keep_the_chunks_of_the_axes_that_are_left(x):
    results = summary(x)
    assert [each.chunks for each in results] == [x.chunks[1:], x.chunks[:1], (), x.chunks]
    for lazy, result, true in zip(results, da.compute(*results), summary.__wrapped__(VALUES)):
        assert lazy.dtype == true.dtype
        assert_allclose(result, true, atol=1e-6, strict=True)


@pytest.mark.parametrize("name", ["sum", "prod", "var", "nanmean", "max", "any", "count_nonzero", "argmin"])
@pytest.mark.parametrize("axis", [0, 1, None])
def test_a_returned_reduction_is_combined_in_a_tree_and_gathers_no_axis(name, axis):
    from dask.callbacks import Callback

    values, sizes = np.round(1 + np.random.default_rng(0).normal(size=(96, 96)) / 512, 3), []
    result = actkit.kernel(lambda x: getattr(np, name)(x, axis=axis))(da.from_array(values, 16))
    with Callback(posttask=lambda key, block, *_: sizes.append(np.size(block))):
        computed = result.compute(scheduler="sync", optimize_graph=False)
    assert_allclose(computed, getattr(np, name)(values, axis=axis), rtol=1e-11, strict=True)
    assert max(sizes) <= 16 * 16


def test_a_tree_takes_empty_blocks_and_the_first_nan_or_tie():
    values = np.float32([[1, 5, np.nan], [1, np.nan, np.nan], [0, np.nan, np.nan], [1, 7, 2]])
    kernel = actkit.kernel(lambda x: (x.argmax(0), x.argmax(), x.min(0), np.nanmax(x, 0)))
    results = da.compute(*kernel(da.from_array(values, ((1, 0, 2, 1), (2, 1)))))
    for result, true in zip(results, kernel.__wrapped__(values)):
        assert_array_equal(result, true, strict=True)


def test_a_returned_reduction_needs_a_length_only_for_a_mean_or_a_position(x):
    rows, true = x[x[:, 0] > 0], VALUES[VALUES[:, 0] > 0]
    for formula in (lambda x: x.sum(0), lambda x: x.max(1), lambda x: x.min()):
        assert_allclose(actkit.kernel(formula)(rows).compute(), formula(true), atol=1e-6)
    for formula in (lambda x: x.mean(0), lambda x: x.argmax(0)):
        with pytest.raises(ValueError, match="compute_chunk_sizes"):
            actkit.kernel(formula)(rows)


def test_masked_blocks_do_not_enter_a_tree(x):
    with pytest.raises(ValueError, match="missing values"):
        summary(da.ma.masked_less(x, 0))


@pytest.mark.parametrize("chunks", [2, -1])
@pytest.mark.parametrize("name", ["max", "min", "nanmax", "ptp"])
def test_an_extreme_of_a_selection_that_turns_out_empty_raises_when_computed(name, chunks):
    values, extreme = np.float32([[1, 2], [3, 4], [5, 7]]), getattr(np, name)
    x = da.from_array(values, chunks)
    for axis in (None, 0):
        kernel = actkit.kernel(lambda x, axis=axis: (extreme(x, axis), x - extreme(x, axis)), static=["axis"])
        nothing, centred = kernel(x[x[:, 0] > 9])
        with pytest.raises(ValueError, match="an empty array has no"):
            nothing.compute()
        assert centred.compute().shape == (0, 2)
        assert kernel(x[x[:, 0] > 4])[0].compute().tolist() == extreme(values[2:], axis).tolist()
    assert actkit.kernel(lambda x: x.max(initial=0))(x[x > 9]).compute() == 0
