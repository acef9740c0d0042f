"""Seeded histories of calls. Whatever a kernel has kept from earlier calls, it must act as a fresh one does."""

import numpy as np
import pytest

import actkit
from actkit.backends.protocol import BuiltInBackend
from tests.arrays import assert_same_bits, sample

DEFAULT = [1.0, 2.0]  # changed between calls

FORMULAS = [
    lambda x, y, /, a: x * a + y,
    lambda x, y, /, a: np.where(x > a, y, x / (a + 0.5)),
    lambda x, y, /, a: (x - y * x.shape[-1], x + a),
    lambda x, y, /, a: x - (y * a + x).max(-1, keepdims=True),
    lambda x, y, /, a: (x + a - x.sum(0, keepdims=True)) * (x + y).min(),
    lambda x, y, /, a, scale=DEFAULT: x * a + y * np.sum(scale),
]
LENGTHS = [0, 1, 1, 2, 3, 4, 5, 16, 17, 40, 40, 70]
POOL = 40_000  # elements; every array of a call is a view of one pool, so some overlap


def random_view(rng, shape):
    """A function of the pool."""
    order = rng.permutation(len(shape)) if rng.random() < 0.3 else np.arange(len(shape))
    step, start = int(rng.choice([1, 1, 1, 1, -1, 2])), int(rng.choice([0, 0, 1, POOL // 3, POOL // 2]))
    size = int(np.prod(shape))
    return lambda pool: (
        pool[start : start + size * abs(step)][::step]
        .reshape([shape[axis] for axis in order])
        .transpose(order.argsort())
    )


def random_call(rng, results):
    """A function of a kernel and a pool. A few of the calls are wrong, and must be refused."""
    shape = [int(rng.choice(LENGTHS)) for _ in range(2)]
    other = [length if rng.random() < 0.7 else int(rng.choice([1, 1, 1, 1, 7])) for length in shape]
    x, y, parameter = random_view(rng, shape), random_view(rng, other), random_view(rng, shape[-1:])
    y, number = x if rng.random() < 0.15 else y, rng.integers(-8, 8) / 4
    a = rng.choice([lambda pool: float(number), lambda pool: int(number), parameter, lambda p: parameter(p).tolist()])
    outs = [random_view(rng, shape if rng.random() < 0.9 else other) for _ in range(results)]
    keywords = rng.choice(
        [
            lambda pool: {},
            lambda pool: {"inplace": True},
            lambda pool: {"out": outs[0](pool) if results == 1 else tuple(out(pool) for out in outs)},
        ]
    )

    def call(kernel, pool):
        first = x(pool)
        return kernel(first, first if y is x else y(pool), a(pool), **keywords(pool))

    return call


def outcome(call, kernel, backend, values):
    """The results or the error's message, and the pool after the call."""
    pool = backend.array(values)
    try:
        results = call(kernel, pool)
    except (TypeError, ValueError) as error:
        return str(error), [backend.numpy(pool)]
    results = results if isinstance(results, tuple) else [results]
    return [each.strides for each in results if each.size], [*map(backend.numpy, [pool, *results])]


def check_history(backend, monkeypatch, formula, seed, length):
    rng, kernel, values = np.random.default_rng(seed), actkit.kernel(formula), sample(POOL)
    calls = [random_call(rng, 2 if formula is FORMULAS[2] else 1) for _ in range(length)]
    for call in [*calls, *calls[::-3]]:
        DEFAULT[0] = float(rng.integers(4))
        summary, arrays = outcome(call, kernel, backend, values)
        with monkeypatch.context() as fresh:  # equal formulas share their launches, so those are hidden
            fresh.setattr(BuiltInBackend, "_key", lambda self, task: object())
            fresh_summary, fresh_arrays = outcome(call, actkit.kernel(formula), backend, values)
        assert summary == fresh_summary
        for array, expected in zip(arrays, fresh_arrays, strict=True):
            assert_same_bits(array, expected)


@pytest.mark.parametrize("backend", ["numpy"], indirect=True)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 12, 6))])
@pytest.mark.parametrize("number", range(len(FORMULAS)))
def test_any_history_gives_what_a_fresh_kernel_does(backend, monkeypatch, number, seed):
    check_history(backend, monkeypatch, FORMULAS[number], seed + number, 150 if seed else 30)


@pytest.mark.parametrize("backend", ["cupy"], indirect=True)
def test_a_history_on_the_gpu(backend, monkeypatch):
    check_history(backend, monkeypatch, FORMULAS[0], 0, 25)
