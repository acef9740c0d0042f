"""What a kernel keeps between calls: a new length or number must repeat none of the slow work."""

import gc
import itertools
import sys
import weakref

import numpy as np
import pytest

import actkit
from actkit.call import cache
from actkit.schedule import launches
from tests import memory
from tests.arrays import assert_same, noise, sample
from tests.interop.common import run_python

_salts = itertools.count(12345)


def salt():
    """Equal formulas share their launches. A new constant keeps one test's formula apart from all others."""
    return float(next(_salts))


def affine():
    offset = salt()
    return actkit.kernel(lambda x, /, a: x * a + offset)


def test_new_lengths_and_numbers_repeat_nothing(counts):
    kernel, x = affine(), sample(2100)
    for length in range(100, 2100):
        a = length / 8
        assert_same(kernel(x[:length], a), kernel.__wrapped__(x[:length], a))
    assert counts == {"checks": 1, "traces": 1, "plans": 1, "loops": 1}


def test_broadcasts_and_strides_of_one_class_share_a_plan(counts):
    kernel, x = affine(), sample((40, 200))
    for rows, columns in itertools.product(range(5, 40, 3), range(20, 120, 7)):
        arguments = x[:rows, :columns], x[-1, :columns]
        assert_same(kernel(*arguments), kernel.__wrapped__(*arguments))
    assert counts == {"checks": 1, "traces": 1, "plans": 1, "loops": 1}


def test_images_of_any_size_share_a_plan(counts):
    offset, image = salt(), sample(90 * 90 * 3, "uint8")
    kernel = actkit.kernel(lambda x, /, mean: (x - mean) + offset)
    for height, width in itertools.product(range(20, 60, 3), repeat=2):
        x = image[: height * width * 3].reshape(height, width, 3)
        assert_same(kernel(x, [1.0, 2.0, height]), x - np.float32([1, 2, height]) + np.float32(offset))
    assert counts == {"checks": 1, "traces": 1, "plans": 1, "loops": 1}


def test_decoding_compiles_at_most_three_loops(counts):
    scale, scores = 1 / salt(), noise(12 * 2000)
    kernel = actkit.kernel(lambda s, mask: actkit.softmax(s * scale + mask))
    for length in range(1, 2001):
        s, mask = scores[: 12 * length].reshape(12, 1, length), scores[-length:]
        e = np.exp(s.astype(float) * scale + mask)
        np.testing.assert_allclose(kernel(s, mask), e / e.sum(-1, keepdims=True), rtol=1e-5)
    assert counts["traces"] == 1 and counts["loops"] <= 3 and counts["plans"] <= counts["checks"] <= 8


def test_a_length_that_the_formula_reads_is_filled_in_on_each_call(counts):
    offset = salt()
    kernel = actkit.kernel(lambda x, /, a: x * (x.shape[-1] * a + x.size) + offset)
    for length in range(20, 200):
        assert (kernel(np.ones((2, length), np.float32), 3) == 5 * length + offset).all()
    assert counts == {"checks": 1, "traces": 1, "plans": 1, "loops": 1}


@pytest.mark.parametrize(
    "make",
    [
        lambda n: (float(n), n / 2),
        lambda n: (np.float32(n), n),
        lambda n: (np.empty((0, n), np.float32), 2.0),
        lambda n: ([0.5] * n, 2.0),
        lambda n: (np.ones(n, np.float32), [0.5] * n),
        lambda n: (np.ones(n, np.float32), np.full(n, 0.5)),
        lambda n: (np.ma.masked_less(np.arange(n, dtype=np.float32), 3), 2.0),
    ],
    ids=["floats", "scalar", "empty", "list", "list parameter", "array parameter", "masked"],
)
def test_unusual_arguments_are_checked_once(counts, make):
    kernel = affine()
    for n in range(20, 60):
        x, a = make(n)
        np.testing.assert_allclose(kernel(x, a), kernel.__wrapped__(np.asanyarray(x), np.asarray(a)))
    assert counts["checks"] == counts["traces"] == counts["plans"] == 1


@pytest.mark.parametrize("keywords", [{"inplace": True}, {"dtype": "float64"}, {"dtype": np.int32}, {"order": "F"}])
def test_call_keywords_are_checked_once(counts, keywords):
    kernel = affine()
    for n in range(20, 60):
        assert (kernel(np.ones((n, n), np.float32), a=n, **keywords) == kernel.__wrapped__(1, n)).all()
    assert counts["checks"] == 1


def test_another_spelling_needs_no_new_trace_or_plan(counts):
    kernel, x = affine(), sample(100)
    assert_same(kernel(x, 2.0), kernel(x, a=2.0))
    assert_same(kernel(x, 2), type(kernel).__call__(kernel, x, 2.0))
    assert counts["checks"] == 3 and counts["plans"] == counts["loops"] == 1


def test_a_loop_over_many_signatures_does_not_empty_the_cache(counts):
    kernel = actkit.kernel(lambda x, k: x + 1, static=["k"])
    for _, k in itertools.product(range(3), range(cache.MOST_TRACES)):
        kernel(np.ones(2), k)
    assert counts["checks"] == counts["traces"] == cache.MOST_TRACES


def test_each_table_is_bounded_and_gives_up_its_oldest_entry(counts, monkeypatch):
    monkeypatch.setattr(cache, "MOST_TRACES", 4)
    monkeypatch.setattr(cache, "MOST_ENTRIES", 6)
    kernel, x = actkit.kernel(lambda x, a, k: x * a, static=["k"]), np.ones(2)
    for k, number in itertools.product(range(10), (2, 2.0)):
        assert kernel(x, number, k).tolist() == [2, 2]
    kept = kernel._dispatcher.cache
    assert (len(kept.traces), len(kept.entries)) == (4, 6)
    kernel(x, 2, 9), kernel(x, 2, 0)
    assert counts["traces"] == 11 and counts["checks"] == 21


def test_the_classes_of_layout_are_bounded_too(monkeypatch):
    monkeypatch.setattr(launches, "MOST_LAUNCHES", 2)
    kernel, x = affine(), sample(400)
    for step in (1, 2, 3, -1, 7, 1):
        assert_same(kernel(x[::step], 2.0), kernel.__wrapped__(x[::step], 2.0))
    (entry,) = kernel._dispatcher.cache.entries.values()
    assert len(entry.launches) == 2


def test_a_dropped_kernel_frees_its_code_without_the_garbage_collector():
    kernel = affine()
    kernel(sample(10), 1.0), kernel(sample(10), 1.0)
    (variant,) = kernel._dispatcher.cache.traces.values()
    codes = [weakref.ref(code) for code in variant.traced.formula.program.cache.values()]
    gc.collect()
    gc.disable()
    try:
        del kernel, variant
        assert codes and not any(code() for code in codes)
    finally:
        gc.enable()


def _raises(*args, **keywords):
    with pytest.raises(ValueError):
        actkit.softplus(*args, **keywords)


_pair = actkit.kernel(lambda x: (x + 1, x - x.mean()))
CALLS = {
    "new": lambda x, y, number: actkit.add(x, number),
    "out": lambda x, y, number: actkit.clip(x, max=number, out=y),
    "overlap": lambda x, y, number: actkit.negative(y[:, :-1], out=y[:, 1:]),
    "list": lambda x, y, number: actkit.add([number, 1], number),
    "narrowed list": lambda x, y, number: actkit.normalize(x, mean=[number] * 30, std=[2] * 30, axis=0),
    "number": lambda x, y, number: actkit.exp(number),
    "stages": lambda x, y, number: _pair(x),
    "scratch": lambda x, y, number: actkit.softmax(x, axis=0),
    "refused": lambda x, y, number: _raises(x, number * 0),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_repeated_call_leaks_nothing(name):
    values = sample((30, 40)), sample((30, 40)), 1 / salt()
    watched = [*values, values[0].dtype, np.dtype(float)]

    def after_calls():
        for _ in range(300):
            CALLS[name](*values)
        gc.collect()
        return [*map(sys.getrefcount, watched)], memory.held()

    with memory.tracing():
        (references, held), (later_references, later_held) = after_calls(), after_calls()
    assert later_references == references and later_held - held < 300 * 16


def test_a_bad_value_is_refused_however_often_a_good_one_passed():
    x, beta = sample(8), np.ones(8, np.float32)
    for _ in range(3):
        actkit.softplus(x, 2.0), actkit.softplus(x, beta), actkit.add(x.astype(np.uint8), 1), actkit.exp(x, out=x * 0)
    beta[3] = 0
    for call, message in [
        (lambda: actkit.softplus(x, 0.0), "other than 0"),
        (lambda: actkit.softplus(x, beta), "other than 0"),
        (lambda: actkit.softplus(x, beta[:2] + 1), "do not broadcast"),
        (lambda: actkit.add(x.astype(np.uint8), 256), "cannot hold"),
        (lambda: [actkit.add(x, number) for number in (1, 1, 1, 10**400)], "too large"),
        (lambda: actkit.exp(x, out=np.zeros(9, np.float32)), "has shape"),
        (lambda: actkit.exp(x, out=np.broadcast_to(x, 8)), "read-only"),
        (lambda: actkit.exp(x, out=np.lib.stride_tricks.as_strided(x, (8,), (0,))), "overlap"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_call_that_nearly_matches_the_latest_one_has_its_own_result():
    def formula(x, /, a=1.0, b=0.0, k=1):
        return (x * a - b) * k

    kernel, x = actkit.kernel(formula, static=["k"]), np.float32([1, 2, 3])
    calls = [((x, 2.0), {}), ((x, 2), {}), ((x, True), {}), ((x[None], 2.0), {}), ((np.float64(x), 2.0), {})]
    calls += [((x, [2.0] * 3), {}), ((x, 2.0, 3.0), {}), ((x,), {"a": 2.0, "b": 3.0}), ((x,), {"b": 2.0, "a": 3.0})]
    calls += [((x,), {name: value}) for name in "bk" for value in (2, 3, 2.0, 3.0)]
    for pair in itertools.product(calls, repeat=2):
        for args, keywords in (pair[0], *pair):
            result = kernel(*args, **keywords)
            assert result.tolist() == formula(*args, **keywords).tolist() and result.dtype == args[0].dtype


@pytest.mark.parametrize("items", [[0.1, -1e300, 1e-300, -0.0, np.nan], [1, -(2**62), 2**53 + 2**29 + 1, 0, 7]])
@pytest.mark.parametrize("arrange", [list, tuple, lambda items: [items]])
def test_a_list_is_rounded_alike_and_quietly_by_every_call(items, arrange):
    x = np.ones((5, 5), np.float32)
    with np.errstate(all="ignore"):
        expected = x * np.array(items).astype(np.float32)
    with np.errstate(all="raise"):
        for _ in range(3):
            assert_same(actkit.multiply(x, arrange(items)), expected)
            assert_same(actkit.dequantize(x, items, axis=0), expected.T)


def test_a_patched_call_method_sees_the_calls_of_warm_kernels(tmp_path):
    """In a process of its own, since every kernel's calls stay slower afterwards."""
    source = """
        from unittest import mock
        import numpy as np, actkit

        class Doubler:
            @actkit.kernel
            def run(self, x):
                return x * 2

        def calls():
            return [np.asarray(each).item() for each in (actkit.relu(np.ones(1)), Doubler().run(np.ones(1)))]

        assert calls() == calls() == [1, 2]
        with mock.patch.object(actkit.Kernel, "__call__", return_value=7):
            assert calls() == [7, 7]
        assert calls() == [1, 2]
        original = actkit.Kernel.__call__
        actkit.Kernel.__call__ = lambda *args, **keywords: original(*args, **keywords) * 10
        assert calls() == [10, 20]
    """
    run_python(tmp_path, source)


def test_a_repeated_call_does_not_look_up_a_method():
    kernel, x = affine(), sample(8)
    expected = kernel(x, a=2.0)
    vars(kernel)["_call"] = None
    assert_same(kernel(x, a=2.0), expected)
