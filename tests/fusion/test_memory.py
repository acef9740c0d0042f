"""A fused function takes no more memory than the plain one, and keeps nothing alive for longer."""

import gc
import types
import weakref

import numpy as np
import pytest

import actkit
from tests.fusion.common import agree, assert_alike, data
from tests.memory import peak_and_result, peak_beyond_result


def test_a_chain_needs_no_temporary():
    def chain(x):
        if np.any(x < -9):
            raise ValueError
        a = np.asarray(x, np.float64) * 2
        b = np.exp(a - 1)
        b[b > 3] = 0
        return np.frombuffer(np.clip(b + a, 0, 1))

    def in_place(x):
        x -= x.mean()
        x[x < 0] *= 0.5

    x = data(shape=1 << 21)
    assert peak_beyond_result(actkit.fuse(chain), x) < 1 << 19
    assert peak_beyond_result(actkit.fuse(in_place), x) < 1 << 19


def rolled(x):
    total = np.zeros_like(x)
    for shift in range(12):
        total += np.roll(x, shift)
    return total


def rolled_into_an_argument(x):
    for shift in range(6):
        x[:100_000] += np.roll(x, shift)[:100_000]


def maxima(x):
    total = 0
    for shift in range(6):
        total = total + np.roll(x, shift).reshape(100, -1).max(0)
    return total


def reused(x):
    return np.roll(x, 1) * 2 + 1


def replacing(x):
    x = np.roll(x, 1)
    return np.roll(x, 1)


def many_rounded(x):
    return (np.exp(x) + np.sin(x) + np.cos(x) + np.tanh(x) + np.arctan(x) + np.sinh(x)).astype(np.int8)


def written_and_dropped(x):
    for _ in range(3):
        y = np.sort(x)
        y += 1
        y = np.sort(x)
        y[...] = 0
    return y


def thinned(x):
    return (np.sort(x) + x)[::100].copy()


def stacked(x):
    return np.stack([np.sort(x) > 0 for _ in range(6)])


def headers(x):
    first = np.frombuffer(x.tobytes(), x.dtype, 20_000) > 0
    second = np.frombuffer(x.tobytes(), x.dtype, 20_000) > 1
    return first, second


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        *(rolled, rolled_into_an_argument, maxima, reused, lambda x: replacing(x * 2), many_rounded),
        *(written_and_dropped, thinned, stacked, headers),
    ],
)
def test_the_peak_is_the_plain_functions(function):
    x = data(shape=6_000_000)
    actkit.fuse(function)(x.copy())
    (most, result), (allowed, expected) = (
        peak_and_result(each, x.copy()) for each in (actkit.fuse(function), function)
    )
    assert_alike(result, expected)
    assert most <= allowed + 16e6


def test_an_array_that_other_code_has_read_can_be_freed():
    def function(x):
        y = x * 2
        np.median(y)
        reference = weakref.ref(y)
        del y
        return reference() is None

    assert agree(function, data())


def test_an_array_can_be_resized():
    def function(x):
        y, z = x * 2, np.sort(x)
        np.median(y)
        y.resize(10)
        z.resize(20_000)
        return y, z * 2

    assert agree(function, data())[0].shape == (10,)


def test_a_view_does_not_keep_what_its_array_was_made_from():
    def function(x):
        source = np.sort(x)
        reference, y = weakref.ref(source), source * 2
        view = y[1:]
        z = view + 1
        del source, z
        np.median(y)
        return reference() is None, view

    assert agree(function, data())[0]


def test_what_a_kernel_has_captured_can_be_freed():
    box = types.SimpleNamespace(table=data())
    kernel = actkit.kernel(lambda x: x * box.table)
    fused = actkit.fuse(lambda x: kernel(x * 2) + 1)
    for seed in range(3):
        assert_alike(fused(data()), data() * 2 * box.table + 1)
        reference, box.table = weakref.ref(box.table), data(seed=seed)
        assert reference() is None
    reference, kernel = weakref.ref(kernel), None
    gc.collect()
    assert reference() is None
