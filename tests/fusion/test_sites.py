"""Code leaves its hooks where they gain nothing. No speed is tested: the races here run on a clock of their own."""

import gc
from collections import Counter

import numpy as np
import pytest

import actkit
from actkit.fusion.capture import hooks, sites, source
from actkit.fusion.lazy.passes import Pass
from actkit.fusion.numpy_ops import templates
from tests.fusion.common import agree, assert_alike, compiled, data, fuses

STORED = 0


@pytest.fixture
def hooked(monkeypatch):
    """How many operators have gone through their hook."""
    counted, binary = Counter(), hooks.binary
    monkeypatch.setattr(hooks, "binary", lambda *args: counted.update(["ops"]) or binary(*args))
    return counted


def set_clock(monkeypatch, pass_seconds):
    """Time passes by a second for each reading, and by so much for each pass."""
    readings, launches, launch = iter(range(10**9)), [], Pass.launch
    monkeypatch.setattr(Pass, "launch", lambda *args: launches.append(launch(*args)))
    monkeypatch.setattr(sites, "perf_counter", lambda: next(readings) + len(launches) * pass_seconds)


def test_a_loop_over_small_slices_leaves_the_hooks(hooked):
    def function(x):
        x, out = x.astype(np.float64), np.empty(500)
        for at in range(500):
            frame = x[at : at + 40]
            out[at] = np.exp(frame * 2).max()
        return np.tanh(x) * 2, out

    x = data(shape=20_000)
    assert_alike(actkit.fuse(function)(x), function(x), tolerance=4)
    assert hooked["ops"] < 100


def test_a_comprehension_leaves_the_hooks_though_an_array_was_pending(hooked):
    def function(x):
        y = np.exp(x)
        sums = [y[at : at + 40].sum() * 2 for at in range(0, len(x), 100)]
        return y / max(sums)

    fused, x = actkit.fuse(function), data(shape=20_000)
    first = fused(x)
    for _ in range(8):
        hooked.clear()
        assert_alike(fused(x), first)
    assert hooked["ops"] < 10


@pytest.mark.parametrize(
    "statement",
    [
        "r = y / max([y[at : at + 40].sum() * 2 for at in steps])",
        "r = np.tanh(x) / max({y[at] * 2 for at in steps})",
        "y -= min({y[at] * 2: 0 for at in steps}) * len([[at + k for k in range(9)] for at in steps])",
        "return np.stack([y * k for k in range(1, x.ndim + 2)]) * len([at + 1 for at in steps])",
        "r = y * len([(last := at + 1) for at in steps]) * last",
        "r = y * (len([at + 1 for at in steps]) if x.ndim else [unknown for _ in steps])",
        "try: r = y * sum([1 // (at - 9900) for at in steps])\n    except ZeroDivisionError: r = y * 2",
    ],
)
def test_a_comprehension_is_a_site_apart_from_its_statement(statement, hooked, tmp_path):
    head = "def f(x):\n    steps, y, r = range(0, len(x), 100), x * 2, [np.arctan(x)]\n"
    function, x = compiled(f"{head}    {statement}\n    return r, y\n", tmp_path / "inline.py"), data(shape=20_000)
    first = (fused := actkit.fuse(function))(x)
    assert_alike(first, function(x), tolerance=4)
    for _ in range(8):
        hooked.clear()
        assert_alike(fused(x), first)
    assert hooked["ops"] < 10 or "try" in statement


def test_validation_leaves_the_hooks_and_spoils_nothing(hooked):
    def check(x):
        assert x.ndim + 1 > 0

    def function(x):
        check(x)
        return np.exp(x) * 2

    fused = actkit.fuse(function)
    for _ in range(6):
        hooked.clear()
        fused(data())
    assert hooked["ops"] == 1 and "pass 1: 2 ops" in fused.explain(data())


def test_a_function_on_small_arrays_leaves_the_hooks_only_for_those(hooked):
    fused = actkit.fuse(lambda x: np.exp(x) * 2 + 1)
    for _ in range(6):
        hooked.clear()
        fused(np.ones(100))
    assert not hooked and "pass 1:" in fused.explain(np.ones(20_000))


@pytest.mark.parametrize(("pass_seconds", "verdict"), [(100, "quicker without fusing"), (-0.5, "pass 1:")])
@pytest.mark.parametrize("size", [60_000, 1 << 22])
def test_the_quicker_form_stays(monkeypatch, pass_seconds, verdict, size):
    set_clock(monkeypatch, pass_seconds)
    fused, x = actkit.fuse(lambda x: x * 2 + 1), data("uint8", size)
    for _ in range(12):
        assert_alike(fused(x), x * 2 + 1)
    assert verdict in fused.explain(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum(0),
        lambda x: x.max(0),
        lambda x: (x / 4).prod(1),
        lambda x: np.nanmax(x),
        lambda x: x.T.mean(),
        lambda x: np.linalg.norm(x),
    ],
)
def test_a_float_reduction_that_cannot_be_raced_is_left_to_numpy_where_that_is_quick(function):
    x = data(shape=(2048, 1024))
    agree(function, x)
    assert "unfused" in actkit.fuse(function).explain(x)


@pytest.mark.parametrize("is_enabled", [True, False])
def test_compiling_leaves_the_garbage_collector_as_it_was(tmp_path, is_enabled):
    function = compiled("def f(x): return x * 2 + 1", tmp_path / "collected.py")
    gc.enable() if is_enabled else gc.disable()
    try:
        agree(function, data())
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()


def test_a_librarys_type_tests_are_not_compiled_again(tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    text = """
def is_list(x): return isinstance(x, list)
def is_finite(x): return np.isfinite(x * 2).all()
def f(x): return not is_list(x) and is_finite(x)
"""
    function = compiled(text, folder / "library.py")
    fuses(function, data())
    assert (id(function.__globals__["is_list"].__code__), False) not in source._clones


@pytest.mark.parametrize("before", [np.asarray, np.copy, np.tanh])
def test_a_slow_loop_runs_plainly_in_a_function_that_is_fused(monkeypatch, before):
    def function(y):
        y = before(y)
        for _ in range(100):
            y = (y[1:] + y[:-1]) / 2
        return np.exp(y) + 1

    set_clock(monkeypatch, 100)
    fused, x = actkit.fuse(function), data("float64", 20_000)
    first = fused(x)
    for _ in range(5):
        assert_alike(fused(x), first)
    account = fused.explain(x)
    assert "quicker without fusing" in account and account.count("\npass ") == 1 + (before is not np.asarray)


@pytest.mark.parametrize("size, dtype, is_fused", [(20_000, "f", False), (70_000, "f", True), (20_000, "d", True)])
def test_a_loop_leaves_numpys_quick_functions_to_it_on_small_arrays(size, dtype, is_fused):
    def function(x):
        for _ in range(10):
            x = np.sin(x)
        return x

    x = data(dtype, size)
    actkit.fuse(lambda x: np.sin(x))(x)  # the choice must not depend on whether the op is already known
    assert ("pass 1" in actkit.fuse(function).explain(x)) == is_fused


def test_the_plain_form_of_a_statement_sees_concrete_arrays_and_its_declarations():
    def function(x, *rest):
        y = np.exp(x)
        str(y)
        for _ in range(8):
            global STORED
            STORED += type(y) is np.ndarray
            if STORED < 0:
                print(later)  # noqa: F821
        later = [y, *rest]
        return later

    fused, before = actkit.fuse(lambda x: function(x, x * 2)), STORED
    for _ in range(6):
        assert [*map(type, fused(data()))] == [np.ndarray] * 2
    assert before + 48 == STORED


def test_new_shapes_need_no_new_template():
    def function(x, weights):
        y = np.stack([np.exp(x[1:, ::2] * 2), actkit.gelu(x[:-1, ::2] + 1)], -1) @ weights
        return np.where(y > 0, y, 0) - y.max(0)

    fused, weights = actkit.fuse(function), data(shape=(2, 3))
    fused(data(shape=(300, 301)), weights)
    known = len(templates._cache), len(actkit.gelu._dispatcher.cache.fused)
    for more in range(1, 9):
        x = data(shape=(300 + more, 301 + 2 * more))
        assert_alike(fused(x, weights), function(x, weights), tolerance=8)
    assert known == (len(templates._cache), len(actkit.gelu._dispatcher.cache.fused))


def test_gathered_arguments_may_be_replaced_and_shared():
    def callee(x, *args, **keywords):
        args, alias = list(args), keywords
        args.append(len(keywords))
        keywords.pop("gain")
        return np.exp(x), args, alias

    fused, x = actkit.fuse(lambda x: callee(x, 1, gain=2)), data()
    for _ in range(6):
        assert fused(x)[1:] == ([1, 1], {})


def test_a_fused_callee_keeps_its_bits(monkeypatch):
    set_clock(monkeypatch, 100)
    inner = actkit.fuse(lambda x: (x * x).sum(1))
    outer, x = actkit.fuse(lambda x: inner(x + 1)), data(shape=(300, 1000))
    first = outer(x)
    for _ in range(8):
        assert_alike(outer(x), first)


def returning_from_a_loop(x, k):
    for _ in range(2):
        if k > 0:
            return np.exp(x) * 2
    return x


def breaking(x, k):
    y = np.sort(np.tanh(x))
    for _ in range(3):
        z = x
        if k > 0:
            z = np.exp(x)
            break
    return z + y[0]


def raising(x, k):
    if k > 0:
        raise KeyError(np.exp(x))
    return x


def many_passes(y, k):
    for _ in range(9):
        y = np.flip(np.sort(y * 1.01))
    return (np.exp(y) if k == 0 else y) * 3


def summing_after_a_race(x, k):
    np.sort(np.tanh(x))
    y = many_passes(x, k)
    return y.sum()


def recursing(x, k):
    return [recursing(x, 0) for _ in range(5)] and np.exp(x) if k > 0 else x


def calling_a_recursion(x, k):
    np.sort(np.tanh(x))
    return recursing(x, k)


exponential = actkit.fuse(lambda x: np.exp(x) + 1)


def calling_a_fused_function(x, k):
    return exponential(x * 2) if k > 0 else x * 2 + 1


@pytest.mark.parametrize("pass_seconds", [100, -0.01])
@pytest.mark.parametrize(
    "function",
    [returning_from_a_loop, breaking, raising, summing_after_a_race, calling_a_recursion, calling_a_fused_function],
)
def test_equal_calls_give_equal_bits_whatever_comes_between(monkeypatch, function, pass_seconds):
    set_clock(monkeypatch, pass_seconds)
    x = data(shape=300_000 if function is summing_after_a_race else 20_000)
    exponential(x)
    for order in ([1, *[0] * 10, 1], [0, 0, *[1] * 10], [0, 0, 1, *[0] * 8, 1], [1, 0] * 6):
        fused, first = actkit.fuse(function), {}
        for k in order:
            try:
                result = fused(x, k)
            except KeyError as error:
                (result,) = error.args
            assert_alike(result, first.setdefault(k, result))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: np.clip(x * 1, 0, 1),
        lambda x, y: np.clip(x * 1, y, 1),
        lambda x, y: (x * 1).clip(-1, y[0]),
        lambda x, y: np.maximum(x * 1, np.zeros_like(y, np.int8).astype(y.dtype)),
        lambda x, y: np.fmin(x * 1, y),
        lambda x, y: (x * 1).max(0),
        lambda x, y: (x * 1).min(1),
        lambda x, y: np.nanmax(y * 1),
    ],
)
def test_a_zeros_sign_does_not_follow_the_clock(monkeypatch, function, dtype):
    set_clock(monkeypatch, 100)
    fused, (x, y) = actkit.fuse(function), (data(dtype, (803, 29), seed) * 0 for seed in (0, 1))
    first = fused(x, y)
    assert all(fused(x, y).tobytes() == first.tobytes() for _ in range(10))


def test_a_clock_that_stands_still(monkeypatch):
    monkeypatch.setattr(sites, "perf_counter", lambda: 0.0)
    fused, x = actkit.fuse(lambda x: x * 2 + 1), data()
    for _ in range(12):
        assert_alike(fused(x), x * 2 + 1)


def test_loops_too_deep_for_hooks_run_plainly(tmp_path):
    loops = "".join(f"{' ' * depth}x = x + 1\n{' ' * depth}for _ in range(1):\n" for depth in range(1, 12))
    function = compiled(f"def f(x):\n{loops}{' ' * 12}return x * 2\n", tmp_path / "deep.py")
    agree(function, data())
    assert "nested too deeply" in actkit.fuse(function).explain(data())
