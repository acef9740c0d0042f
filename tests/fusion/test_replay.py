"""A call that is one pass is replayed, and no change between calls makes its answer another than a recorded call's."""

import gc
import math
import os
import random
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace as Box

import numpy as np
import pytest

import actkit
from actkit.fusion import replay, running
from actkit.fusion.capture import sites
from tests.fusion.common import assert_alike, compiled, data, outcome

PROGRAMS = int(os.environ.get("ACTKIT_TEST_PROGRAMS", "40"))
GAIN, CURVE = 2.0, np.abs


@pytest.fixture
def entered(monkeypatch):
    """An item for each call that has not gone straight to a replay."""
    calls, enter = [], running.Call.__enter__
    monkeypatch.setattr(running.Call, "__enter__", lambda call: calls.append(None) or enter(call))
    return calls


@pytest.fixture(autouse=True)
def _never_quicker_plainly(monkeypatch):
    monkeypatch.setattr(sites, "perf_counter", lambda: 0.0)


def warmed(function, *args):
    fused = actkit.fuse(function)
    for _ in range(10):
        fused(*args)
    return fused


def softmax(x, axis=-1):
    """A docstring is no obstacle."""
    e = np.exp(x - x.max(axis, keepdims=True))
    e /= e.sum(axis=axis, keepdims=True)
    return e


class Scaler:
    def __init__(self):
        self.mean, self.scale = data(shape=()).item(), data(shape=(1, 1))

    def __call__(self, x):
        return (np.asarray(x, x.dtype) - self.mean) * self.scale


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 2 + 1) / 3,
        lambda x: 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
        lambda x: x - x.mean(-1, keepdims=True) / math.sqrt(GAIN),
        lambda x: np.exp(x).mean(-1),
        lambda x: x * np.asarray(0.5),
        lambda x: (np.clip(abs(x), 1, 5).astype(np.uint8), np.where(x > 0, x, -GAIN)),
        softmax,
        Scaler(),
    ],
)
def test_a_chain_is_replayed_on_new_shapes(function, entered):
    fused = warmed(function, data(shape=(600, 500)))
    entered.clear()
    for more in range(1, 5):
        x = data(shape=(600 + more, 500 - 3 * more))
        assert_alike(fused(x), function(x), tolerance=8, unit="float32")
    assert not entered and "pass 1" in fused.explain(x)


@pytest.mark.parametrize("shape", [(20, 20_000), (20_000, 20)])
def test_a_reduction_is_replayed_whichever_axis_is_long(shape, entered):
    x = data(shape=shape)
    fused = warmed(lambda x: x.max(-1), x)
    entered.clear()
    assert_alike(fused(x), x.max(-1))
    assert not entered


def test_new_numbers_are_replayed_and_those_that_do_not_fit_raise(entered):
    def function(x, gain, offset):
        unused = x - offset  # noqa: F841
        return x * (gain + 1)

    fused, x = warmed(function, data("int16"), 2, 3), data("int16")
    entered.clear()
    for gain in range(-3, 3):
        assert_alike(fused(x, gain, -gain), function(x, gain, -gain))
    assert not entered
    with pytest.raises(OverflowError, match="40000 out of bounds for int16"):
        fused(x, 1, 40_000)


def test_an_exponent_that_has_code_of_its_own_gets_it(entered):
    def function(x, gamma):
        return x**gamma + 1

    fused, x = warmed(function, abs(data()), 2.2), abs(data())
    entered.clear()
    assert_alike(fused(x, 0.7), function(x, 0.7), tolerance=4)
    assert not entered
    x[0] = -np.inf  # whose square root is NaN, while its other powers are not
    for gamma in (0.5, 2.0, -1.0):
        assert_alike(fused(x, gamma), function(x, gamma))


def test_a_reduction_of_many_short_rows_is_replayed(entered):
    fused, x = warmed(lambda x: (x * x).sum(-1), data(shape=(20_000, 3))), data(shape=(20_001, 3))
    entered.clear()
    assert_alike(fused(x), (x * x).sum(-1), tolerance=4)
    assert not entered


def test_a_call_that_cannot_be_replayed_runs_no_further_pass():
    def function(x):
        y = np.exp(x)
        return y[::2] + 1

    fused, before = actkit.fuse(function), running.pending.passes_run
    for _ in range(12):
        fused(data())
    assert running.pending.passes_run == before + 12


def test_another_closure_of_the_same_code_has_its_own_cells():
    def scaling(gain):
        return lambda self, x: x * gain + 1

    kind, x = type("Scaling", (), {"__call__": scaling(2)}), data()
    fused = warmed(kind(), x)
    kind.__call__ = scaling(3)
    assert_alike(fused(x), x * 3 + 1)


def test_new_code_and_new_defaults_count():
    def function(x, gain=2.0, *, offset=1):
        return x * gain + offset

    fused, x = warmed(function, data()), data()
    for name, value in [
        ("__defaults__", (-0.0,)),
        ("__kwdefaults__", {"offset": np.float64(3)}),
        ("__code__", (lambda x, gain, *, offset: x - gain * offset).__code__),
    ]:
        setattr(function, name, value)
        assert_alike(fused(x), function(x))


def table(*shape, seed=0):
    return data(shape=shape, seed=seed)


X, _Private__gain, __gain = table(200, 100), 3, 5


def twice(x):
    y = x * 2
    return y, y


class Private:
    def __call__(self, x):
        return x * __gain + 1


# A function, the arguments that it is warmed up with, and then others of the same kind.
LATER_CALLS = {
    "long_rows": (lambda x: x.sum(0), [table(2400, 500)], [table(2200, 512)]),
    "short_rows": (lambda x: x / x.sum(-1, keepdims=True), [table(8200, 20)], [table(5000, 33)]),
    "small_sum": (lambda x, y: (x + y).sum(0), [table(20_000, 1), table(60)], [table(20_000, 1), table(40)]),
    "small_attribute": (lambda y: np.tanh(y.x) + 1, [Box(x=X)], [Box(x=X[:9])]),
    "small_reduced": (lambda y: y.x.var(-1), [Box(x=table(600, 500))], [Box(x=table(600, 100))]),
    "small_operand": (lambda x, y: np.tanh(y) + x, [X, X[0]], [X, X[1]]),
    "other_order": (lambda x: x * 2 + 1, [X], [X.T]),
    "other_rank": (lambda x: x * 2 + 1, [X], [X[None]]),
    "other_length": (lambda x, y: x * 2 + y, [X, table(100)], [X, table(101)]),
    "unread_length": (lambda x, y: x.astype((x + y).dtype) * 2, [X, table(100)], [X, table(101)]),
    "own_lengths": (lambda x, y: (x > 0).sum(-1, keepdims=True) + y, [X, table(70)], [table(200, 90), table(80)]),
    "no_longer_one": (lambda x, y: x * 2 + y, [X, X], [X, X + 1]),
    "now_one": (lambda x, y: np.exp(x - y.max(-1, keepdims=True)), [X, X + 1], [X, X]),
    "numpys_bits": (lambda x: np.tanh(x) * np.tanh(np.float32(3)), [X], [X]),
    "keyword": (lambda x: x * np.round(1.26, decimals=1) + 1, [X], [X]),
    "one_result_twice": (twice, [X], [X]),
    "broadcast_fill": (lambda x: np.add(1, 2, x * 2), [X], [table(201, 101)]),
    "dropped_axis": (lambda x: x + (x > 0).sum(0), [X], [table(201, 101)]),
    "whole_reduction": (lambda x: x * 2 - np.max(x + 1), [X], [X + 1]),
    "shape": (lambda x: x * 2 + x.size, [X], [table(201, 101)]),
    "gathered": (lambda x, *others: x * 2 + GAIN, [X, 1], [X, 1]),
    "private": (Private(), [X], [X]),
    "orders": (lambda x, y: x * 2 + y, [table(400, 200), table(200, 400).T], [table(400, 200), table(200, 400).T]),
}


@pytest.mark.parametrize("name", LATER_CALLS)
def test_a_later_call_gives_what_a_first_call_would(name, monkeypatch):
    (function, first, later), made, call = LATER_CALLS[name], [], replay.Interpreter.call
    monkeypatch.setattr(replay.Interpreter, "call", lambda *args: made.append(call(*args)) or made[-1])
    fused = warmed(function, *first)
    assert len(made) <= 1  # a replay serves the call that it was made from
    found = outcome(fused, later, {})
    assert_alike(found, outcome(actkit.fuse(function), later, {}))
    assert_alike(found, outcome(function, later, {}), tolerance=64)


def test_a_rebound_global_builtin_attribute_or_cell_counts(monkeypatch):
    def function(x):
        return abs(np.negative(CURVE(x) * GAIN) + offset)

    offset, x = 1.0, data()
    fused = warmed(function, x)
    for namespace, name, value in [
        (globals(), "GAIN", np.float64(3)),
        (globals(), "CURVE", np.square),
        (vars(np), "negative", np.positive),
        (globals(), "abs", np.floor),
    ]:
        for offset in (1.0, -4.0, np.float32([1, 2, 3])):  # noqa: B007 - the function reads it
            with monkeypatch.context() as patch:
                patch.setitem(namespace, name, value)
                found, expected = fused(x), function(x)
            assert_alike(found, expected)
            assert_alike(fused(x), function(x))
    monkeypatch.delitem(globals(), "GAIN")
    with pytest.raises(NameError, match="GAIN"):
        fused(x)


def test_settings_count(entered):
    fused, x = warmed(lambda x: 1 / (x * 0), data()), data()
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        fused(x)
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
        fused(x)
    with actkit.use_backend("array-api"), pytest.warns(RuntimeWarning):
        fused(x)
    entered.clear()
    assert np.isinf(fused(x)).all() and not entered


def test_a_reductions_warning_is_raised_if_the_filter_says_so():
    x = np.full((20_000, 3), np.nan)
    fused = warmed(lambda x: np.nanmax(x * 2, -1), x)
    with np.errstate(all="ignore"), warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
        fused(x)


def test_each_precision_keeps_its_bits():
    x = data()
    inner = warmed(lambda x: np.tanh(x) + 1, x)
    fast = actkit.fuse(lambda x: np.tanh(x) + 1, precision="fast")
    first, outer = fast(x), actkit.fuse(lambda x: inner(x), precision="fast")
    assert not np.array_equal(first, inner(x))
    for _ in range(3):
        assert_alike([fast(x), outer(x)], [first, first])


class Counting:
    reads = 0

    @property
    def gain(self):
        self.reads += 1
        return self.reads

    value = gain


def writes_to_its_argument(x, state):
    x += 1
    return x * 2


def writes_to_a_small_array(x, state):
    np.add(state.small, 1, out=state.small)
    return x * 2 + state.small


def has_a_dead_write(x, state):
    y = np.add(state.small, x, state.large)  # noqa: F841
    return x * 2


def reads_a_small_array(x, state):
    return x * 2 + state.small.max()


def reads_a_table(x, state):
    return state.table.take(x.astype(np.uint8)) + 1


def reads_a_property(x, state):
    return np.int8(state.counting.gain) + x * 2


def returns_an_object(x, state):
    return x * 2, state.counting


def draws(x, state):
    return state.generator.random() + x * 2


def calls_on_numbers(x, state):
    return state.record(1) + x * 2


def reads_a_list(x, state):
    return x * 2 + state.weights


def extends_a_list(x, state):
    log = state.log
    log += (None,)
    return x * 2 + len(log)


def logs(x, state):
    state.log.append(None)
    return x * 2 + len(state.log)


@pytest.mark.parametrize(
    "function",
    [
        *(writes_to_its_argument, writes_to_a_small_array, has_a_dead_write, reads_a_small_array, returns_an_object),
        *(reads_a_table, reads_a_property, reads_a_list, draws, calls_on_numbers, extends_a_list, logs),
    ],
)
def test_effects_happen_once_in_every_call(function):
    def history(function):
        x, arrays = data(), {"small": np.float32([1, 2, 3]), "large": data(), "table": np.arange(256)}
        state = Box(**arrays, counting=Counting(), generator=np.random.default_rng(0), log=[])
        state.weights, state.record = [1.0, 2.0, 3.0], lambda n: state.log.append(n) or len(state.log)
        for _ in range(6):
            yield function(x, state), x, arrays, state.counting.reads
            state.weights[0] += 1
            for array in arrays.values():
                array += 1

    for found, expected in zip(history(actkit.fuse(function)), history(function), strict=True):
        assert_alike(found, expected)


def test_a_replay_keeps_no_array_alive():
    scaler, x = Scaler(), data()
    fused = warmed(scaler, x)
    references = [*map(weakref.ref, (x, scaler.scale, fused(x)))]
    gc.disable()
    try:
        x = scaler.scale = None
        assert [each() for each in references] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize("calls", [1, 12])
def test_a_fused_closure_frees_its_arrays_as_soon_as_it_dies(calls):
    def job(weights):
        step = actkit.fuse(lambda x: np.exp(x) * weights + 1)
        for _ in range(calls):
            step(weights)
        return weakref.ref(weights)

    job(data())
    gc.disable()
    try:
        reference = job(data())
        assert reference() is None
    finally:
        gc.enable()


def test_threads_share_a_replay():
    fused, arrays = actkit.fuse(softmax), [data(shape=(600 + at, 500), seed=at) for at in range(4)] * 4
    with ThreadPoolExecutor(4) as pool:
        found = [*pool.map(fused, arrays)]
    assert_alike(found, [actkit.fuse(softmax)(x) for x in arrays[:4]] * 4)


# {a} and {b} are arrays, {n} is a number, and {o} an operator.
EXPRESSIONS = [
    *["{a} {o} {n}", "{n} {o} {a}", "{a} {o} {b}", "({a} {o} {n}) {o} {b}", "{a} {o} weights", "{a} {o} box.array"] * 2,
    *["-{a}", "abs({a})", "curve({a})", "box.curve({a})", "{a} ** power", "np.maximum({a}, {n})", "np.asarray({a})"],
    *["np.where({a} > {n}, {b}, {n})", "np.clip({a}, {n}, 5)", "{a}.clip(max={n})", "{a}.astype(dtype)"],
    *["np.round({a}, power)", "np.nan_to_num({a}, True, {n})", "np.multiply({a}, {n}, dtype=dtype)", "np.exp({a})"],
    *["{a} - {b}.max(axis, keepdims=True)", "{a} / np.mean({a}, axis=axis, keepdims=True)", "({a} > {n}).sum(axis)"],
    *[
        "np.tanh({a}).var(axis, ddof=1)",
        "np.floor(np.exp({a}))",
        "np.log({a}) / np.log({n})",
        "{a} + np.ones_like({b})",
    ],
]
NUMBERS = ["2", "0.5", "k", "k", "gain", "cell", "box.gain", "(k * 2 - gain)", "np.float32(k)", "math.floor(k)"]
SOURCE = """
import math
def make(cell):
    def f(x, y, k):
{}
    return f
"""
NEW_NUMBERS = [1, 3, -2, 300, 2**60, 0.0, -0.0, 1.5, -2.5, math.nan, True, np.float32(2), np.float64(0.25), np.int8(3)]
CHANGES = {
    **dict.fromkeys(["k", "gain", "cell", "box.gain"], NEW_NUMBERS),
    **dict.fromkeys(["curve", "box.curve"], (np.abs, np.sqrt, np.exp, np.sign, np.sort, lambda x: x + 1)),
    "power": [2, 3, 1, 0.5, 2.0, 2.2, 0.7],
    "dtype": [np.float32, np.float64, "float16", np.dtype("int32"), float],
    "axis": [-1, 0, (0, 1), None, 2],
    "shape": [(150, 130), (131, 140), (900, 20), (560, 33), (20, 900), (1, 18_000), (120, 130), (3, 60, 100)],
    "large": [False, True],
    "x": ["float32", "float64", "uint8", ">f4"],
    "y": [
        *["other", "x", "x[::-1]", "other[0]", "other[..., :1]", "other[1:]", "np.asfortranarray(other)"],
        *["np.ma.array(other)", "2.5"],
    ],
    "weights": ["data('float32', x.shape[-1])", "data('int16', x.shape)", "x", "np.ones(7)", "np.array(2.0)"],
}


def program(rng):
    names, lines = ["x", "y"], []
    for name in "uvw"[: rng.randint(1, 3)]:
        line = rng.choice([f"{name} = {{e}}"] * 4 + [f"{name} = x * 1; {name} {{o}}= {{e}}"])
        line = line.replace("{e}", rng.choice(EXPRESSIONS)).replace("{a}", names[-1] if lines else "x")
        for slot, choices in {"{b}": names, "{n}": NUMBERS, "{o}": "+-*+-*/"}.items():
            while slot in line:
                line = line.replace(slot, rng.choice(choices), 1)
        lines.append(line)
        names.append(name)
    lines.append(f"return {names[-1]}" + rng.choice(["", "", "", f", {names[-1]} > 1"]))
    return SOURCE.format("\n".join(f"        {line}" for line in lines))


def arguments(function, state, rng):
    """It also sets all else that the function reads."""
    *others, columns = state["shape"]
    shape = (*others, columns * (16 if state["large"] else 1) + rng.randrange(3))
    x, other = data(state["x"], shape, rng.randrange(9)), data("float32", shape, 9)
    y, weights = (eval(state[name], {"x": x, "other": other, "np": np, "data": data}) for name in ("y", "weights"))
    box = Box(gain=state["box.gain"], curve=state["box.curve"], array=other)
    function.__globals__.update({name: state[name] for name in ("gain", "curve", "power", "dtype", "axis")})
    function.__globals__.update(box=box, weights=weights)
    for cell in function.__closure__ or ():
        cell.cell_contents = state["cell"]
    return x, y, state["k"]


def bits(value):
    """The sign and payload of a NaN may differ."""
    if isinstance(value, tuple):
        return [*map(bits, value)]
    return np.where(value != value, 0, value).tobytes() if type(value) is np.ndarray else None


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 6)) for n in range(PROGRAMS)])
def test_a_random_chain_gives_what_recording_gives(seed, tmp_path, monkeypatch):
    rng, first = random.Random(seed), {name: choices[0] for name, choices in CHANGES.items()}
    print(source := program(rng))
    function = compiled(source, tmp_path / "chain.py", "make")(1)
    fused, recorded = actkit.fuse(function), actkit.fuse(function)
    mentioned = [name for name in CHANGES if name in source.partition("k):")[2] or name in ("shape", "large")]
    for turn in range(14):
        state = first | {name: rng.choice(CHANGES[name]) for name in rng.sample(mentioned, min(turn // 2, 2))}
        args = arguments(function, state, rng)
        print(turn, {name: value for name, value in state.items() if value is not first[name]})
        found = outcome(fused, args, {})
        with monkeypatch.context() as patch:
            patch.setattr(running.Specialization, "replayed", lambda *_: None)
            expected = outcome(recorded, args, {})
        assert_alike(found, expected)
        assert bits(found[0]) == bits(expected[0])
        if not any(word in source for word in ("curve", "exp", "log", "tanh", "mean", "**")):
            assert_alike(found, outcome(function, args, {}))
