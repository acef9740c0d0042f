"""A kernel uses globals, closure variables, attributes and captured arrays as they are at each call."""

import collections
import copy
import dataclasses
import enum
import functools
import gc
import inspect
import itertools
import logging
import math
import operator
import os
import pickle
import random
import sys
import threading
import time
import types
import warnings
import weakref
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from array_api_compat import array_namespace
from numpy.testing import assert_allclose

import actkit
from actkit.call import cache, native, prepare
from tests import memory
from tests.arrays import assert_same, sample

pytestmark = pytest.mark.filterwarnings("error::actkit.TraceWarning")
K = actkit.kernel
X = np.float32([[1, -2, 3], [4, 0.5, -6]])
GAIN, SETTINGS, config = 2.0, {"gain": 2.0}, types.ModuleType("config")
_salts = itertools.count(54321)


class Mode(enum.Enum):
    ADD = 1
    SUBTRACT = 2


class Pair(NamedTuple):
    low: float
    high: float


@dataclasses.dataclass(frozen=True)
class Bounds:
    low: float
    high: float = dataclasses.field(default_factory=lambda: GAIN + 9)


@dataclasses.dataclass
class Layer:
    weight: object
    bias: float

    def __call__(self, x):
        return x * self.weight + self.bias


class Base:
    shared = 1.0

    def shifted(self, x):
        return x + self.number


class State(Base):
    """One of everything that a formula can read."""

    def __init__(self):
        self.number, self.count, self.scalar, self.training, self.name = 2.0, 2, np.float32(2), True, "exp"
        self.array, self.matrix, self.integers = np.float32([1, 2, 3]), np.ones((2, 3), np.float32), np.int64([1, 2, 3])
        self.items, self.table, self.pair, self.mode = [1.0, 2.0, 3.0], {"exp": 2.0}, Pair(0.0, 2.0), Mode.ADD
        self.layers = [Layer(self.array.copy(), 1.0), Layer(2.0, 0.5)]
        self.inner, self.function, self.optional = types.SimpleNamespace(number=3.0), np.abs, None

    @property
    def doubled(self):
        return self.number * 2

    @classmethod
    def of_class(cls):
        return cls.shared

    def shifted(self, x):
        return super().shifted(x) * self.count

    @K
    def fused(self, x):
        return x * self.array - self.number


def helper(x, scale=2.0, *, shift=1.0):
    return x * scale + shift + GAIN


def by_attribute(x, holder):
    return x * holder.number


def recursive(x, layers):
    return recursive(layers[0](x), layers[1:]) if layers else x


def passing_on(function):
    @functools.wraps(function)
    def wrapper(*args, **keywords):
        return function(*args, **keywords)

    return wrapper


inner_kernel = K(lambda x, /, weight=1.0: x * weight + GAIN)


def closed_formulas(s):
    def in_a_loop(x):
        for layer in s.layers:
            x = layer(x)
        return x

    def through_aliases(x):
        array, (low, high) = s.array, s.pair
        if s.optional is not None:
            array = s.optional
        return np.clip(x * array, low, high)

    def catching(x):
        try:
            return x * s.extra
        except AttributeError:
            return x - s.number

    def catching_a_value(x):
        def fail():
            raise LookupError(s.number)

        try:
            fail()
        except LookupError as error:
            return x * error.args[0]

    def with_an_error(x):
        if s.count < 0:
            raise ValueError(f"{s!r} at {time.time()}")
        with np.errstate(all="ignore"):
            return x * s.count

    def importing(x):
        import math as m
        from math import sqrt

        return x * sqrt(abs(s.number)) * m.pi

    def generating(x):
        def terms():
            yield s.number
            yield from s.items

        return x * sum(terms())

    def in_the_standard(x):
        xp = array_namespace(x)
        return xp.maximum(x, s.number) * s.array

    def matching(x):
        match s.mode:
            case Mode.ADD:
                return x + s.number
        return x - s.number

    def matching_attributes(x):
        match s, s.pair:
            case State(number=number, inner=types.SimpleNamespace(number=other)), Pair(low, high):
                return x * number + other + low * high

    def scale(value):
        return value * s.array

    partial = functools.partial(by_attribute, holder=s.inner)
    return {
        **{each.__name__: each for each in (in_a_loop, through_aliases, with_an_error, catching, catching_a_value)},
        **{each.__name__: each for each in (importing, generating, in_the_standard, matching, matching_attributes)},
        "global": lambda x: x * GAIN + SETTINGS["gain"] + config.gain,
        "numbers": lambda x: (x - s.number) * s.count + s.scalar + s.inner.number,
        "derived numbers": lambda x: x * (s.number + 1) + s.number - math.sin(s.count) + (s.scalar < x),
        "a number and a branch": lambda x: x * s.number if s.number > 0 else x + s.number,
        "numbers that may be one object": lambda x: x * s.number + s.inner.number,
        "a power": lambda x: abs(x) ** s.number + abs(x) ** s.count,
        "training": lambda x: x * 2 if s.training and s.name != "sin" else -x,
        "arrays": lambda x: np.where(x > s.array, s.matrix, x) + s.integers,
        "derived arrays": lambda x: (x - s.array) / np.sqrt(abs(s.array) + 1) + s.matrix.sum(),
        "views": lambda x: x * s.matrix[0] + s.matrix.T[0, 1] + s.array[None, ::-1] + len(s.array),
        "one helper for an array and a number": lambda x: scale(x) - scale(2.0),
        "containers": lambda x: x * s.items + s.items[-1] + s.table.get(s.name, 7) + len(s.table) + s.pair.high,
        "a comprehension": lambda x: sum([x * item + s.number for item in s.items]) + max(s.table.values()),
        "a property and the class": lambda x: x * s.doubled + s.of_class() + type(s).shared + s.shared,
        "super": lambda x: s.shifted(x),
        "a function": lambda x: s.function(x) + helper(x) + by_attribute(x, s.inner),
        "getattr": lambda x: getattr(np, s.name)(x) * getattr(s, "extra", 1) + hasattr(s, "extra"),
        "identity": lambda x: x + (s.mode is Mode.ADD) + 2 * (s.optional is s.array),
        "recursion": lambda x: recursive(x, s.layers),
        "a decorator": passing_on(lambda x: by_attribute(x, s) * s.array),
        "a partial": lambda x: partial(x),
        "reduce": lambda x: functools.reduce(operator.add, map(lambda item: x * item, s.items)),
        "new records": lambda x: np.clip(x, Bounds(s.number).low, Pair(0, Bounds(0).high).high) + s.layers[0](x),
        "a new object": lambda x: Layer(s.array, GAIN)(x),
        "kernels": lambda x: inner_kernel(s.fused(x), s.array) + actkit.leaky_relu(x, s.number),
        "kernels of captured values": lambda x: x * actkit.negative(s.array) + inner_kernel(s.array),
        "fuse": lambda x: actkit.fuse(by_attribute)(x, s),
    }  # fmt: skip


class Catcher:
    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        self.error = error
        return True


def catching_formulas(s):
    def catching_in_a_with(x):
        with Catcher() as catcher:
            raise LookupError(s.number)
        return x * catcher.error.args[0]

    def raising_in_a_with(x):
        with Catcher() as catcher:
            if x.ndim:
                raise LookupError(s.number)
        return x * catcher.error.args[0]

    return {each.__name__: each for each in (catching_in_a_with, raising_in_a_with)}


def change_something(s, rng, patch):
    def number():
        return float(rng.integers(-8, 9) / 4)

    def array(*shape):
        return rng.integers(-4, 5, shape).astype(rng.choice(["float32", "float32", "float64"]))

    def one_of(*options):
        return options[rng.integers(len(options))]

    one_of(
        lambda: patch.setitem(globals(), "GAIN", number()),
        lambda: patch.setitem(SETTINGS, "gain", number()),
        lambda: patch.setattr(config, "gain", number()),
        lambda: patch.setattr(Base, "shared", number()),
        lambda: patch.setattr(helper, "__defaults__", (number(),)),
        lambda: patch.setitem(helper.__kwdefaults__, "shift", number()),
        lambda: patch.setitem(globals(), "by_attribute", lambda x, holder: x - holder.number),
        *[lambda: setattr(s, "number", one_of(number(), number(), 2, s.inner.number))] * 3,
        lambda: setattr(s.inner, "number", one_of(number(), s.number)),
        lambda: setattr(s, "count", int(rng.integers(4))),
        lambda: setattr(s, "scalar", np.float32(number())),
        lambda: setattr(s, "training", not s.training),
        lambda: setattr(s, "name", one_of("exp", "sin")),
        lambda: setattr(s, "mode", one_of(*Mode)),
        lambda: setattr(s, "shared", number()),
        lambda: setattr(s, "pair", Pair(-1.0, abs(number()))),
        lambda: setattr(s, "function", one_of(np.abs, np.negative, helper, s.layers[0], actkit.relu)),
        lambda: setattr(s, "optional", one_of(None, s.array, array(3))),
        lambda: vars(s).pop("extra", None) or setattr(s, "extra", number()),
        lambda: setattr(s, "array", one_of(array(3), array(6)[::2], array(1), s.matrix[1])),
        lambda: setattr(s, "matrix", array(2, 3)),
        *[lambda: np.copyto(s.array, array(*s.array.shape))] * 2,
        lambda: np.copyto(s.matrix, array(2, 3)),
        lambda: np.copyto(s.integers, rng.integers(-4, 5, 3) << one_of(0, 40)),
        lambda: s.items.__setitem__(rng.integers(3), number()),
        lambda: s.table.update({one_of("exp", "sin"): number()}),
        lambda: setattr(s.layers[-1], "bias", number()),
        lambda: s.layers.pop() if len(s.layers) > 2 else s.layers.append(Layer(array(3), number())),
        lambda: s.layers.reverse(),
    )()


def check_history(backend, patch, name, seed, length):
    patch.setattr(config, "gain", 1.0, raising=False)
    s, rng = State(), np.random.default_rng(seed)
    formula = (closed_formulas(s) | catching_formulas(s))[name]
    kernel = K(formula)
    for _ in range(length):
        for x in (X, X, np.float64(X))[: 2 + (seed % 2)]:
            assert_allclose(backend.numpy(kernel(backend.array(x))), formula(x), rtol=2e-6, atol=1e-5)
        for _ in range(rng.integers(1, 5)):
            change_something(s, rng, patch)


NAMES = list(closed_formulas(State()))


@pytest.mark.parametrize("backend", ["numpy"], indirect=True)
@pytest.mark.parametrize("name", ["numbers that may be one object", "views", "identity", "containers", "kernels"])
def test_a_history_of_changes(backend, monkeypatch, name):
    check_history(backend, monkeypatch, name, 2 * NAMES.index(name), 40)


@pytest.mark.also_on("jax", "dask")
@pytest.mark.parametrize("name", ["numbers", "arrays", "derived arrays"])
def test_a_history_on_every_backend(backend, monkeypatch, name):
    check_history(backend, monkeypatch, name, 0, 12)


@pytest.mark.parametrize("name", NAMES)
def test_a_history_without_compiled_code(monkeypatch, name):
    plain = types.SimpleNamespace(array=np.asarray, numpy=np.asarray)
    with actkit.use_backend("array-api"):
        check_history(plain, monkeypatch, name, 1, 60)


@pytest.mark.parametrize("name", catching_formulas(None))
def test_a_context_manager_that_may_catch_an_error_makes_a_formula_open(monkeypatch, name):
    plain = types.SimpleNamespace(array=np.asarray, numpy=np.asarray)
    with actkit.use_backend("array-api"), pytest.warns(actkit.TraceWarning, match="catch errors"):
        check_history(plain, monkeypatch, name, 1, 60)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # or `fuse` uses no hooks
def test_a_closed_formula_is_checked_once(counts, monkeypatch, name):
    monkeypatch.setattr(config, "gain", 1.0, raising=False)
    kernel = K(closed_formulas(State())[name])
    with actkit.use_backend("array-api"):
        kernel(X)
        before = counts.copy()
        kernel(X), kernel(X)
    assert counts == before


class Scaler:
    def __init__(self, mean):
        self.mean, self.salt = mean, float(next(_salts))
        self.run = K(self._run)

    def _run(self, x):
        return x - self.mean

    @K
    def transform(self, x):
        return x - self.mean


def test_a_method_follows_its_object():
    scaler = Scaler(4)
    for mean in (4, 1, 1.5, np.float32([1, 2]), [3, 4], np.float32(2), True, -0.0, math.nan):
        scaler.mean = mean
        for call in (scaler.transform, scaler.run, scaler.transform, scaler.run):
            assert_same(call(np.float32([4, 4])), np.float32([4, 4]) - np.float32(mean))


def test_a_method_is_called_with_no_bound_method(monkeypatch):
    scaler = Scaler(1.0)
    monkeypatch.setattr("actkit.call.kernel.BoundMethod", None)
    assert_same(scaler.transform(X), X - 1)


def test_the_sign_of_a_zero_is_a_change():
    zero = 0.0
    kernel = K(lambda x: np.copysign(x, zero))
    for zero in (0.0, -0.0, 0.0):
        assert kernel(X)[0, 0] == math.copysign(1, zero)


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, functools.partial(collections.defaultdict, float)])
@pytest.mark.parametrize("key", ["gain", Mode.ADD, np.float32, enum.IntEnum("Level", "LOW").LOW])
def test_mappings_and_their_keys_leave_a_formula_closed(kind, key):
    table = kind({key: 2.0})
    view = types.MappingProxyType(table)
    kernel = K(lambda x: x * table[key] + view.get(key) + sum(table.values()) + view.get("shift", 0))
    with actkit.use_backend("array-api"):
        for change in ({}, {key: 3.0}, {key: 4.0}, {"shift": 1.0}):
            table.update(change)
            assert_same(kernel(X), kernel.__wrapped__(X))


def test_looking_for_reads_adds_no_key_to_a_defaultdict():
    table = collections.defaultdict(float, gain=2.0)
    assert_same(K(lambda x: x * table["gain"] if x.ndim else x * table["other"])(X), X * 2)
    assert [*table] == ["gain"]


def test_logging_leaves_a_formula_closed():
    log, gain = logging.getLogger(__name__), 2.0

    @K
    def kernel(x):
        log.debug("tracing for %s", x.dtype)
        return x * gain

    for gain in (2.0, 3.0):
        assert_same(kernel(X), X * gain)


def test_attributes_that_no_instruction_names():
    class Plain:
        __match_args__ = ("gain",)

    def matching(x):
        match plain:
            case Plain(gain):
                return x * gain

    plain, level = Plain(), enum.Enum("Level", "LOW")
    formulas = matching, lambda x: x * float("{.gain}".format(plain)), lambda x: x * level(1).gain  # noqa: UP032
    for kernel in map(K, formulas):
        for plain.gain in (2.0, 3.0, 4.0):
            level.LOW.gain = plain.gain
            assert_same(kernel(X), X * plain.gain)


def test_an_attribute_that_a_function_gains():
    functions = [lambda x: x + 1]
    kernel = K(lambda x: sum(function(x) * getattr(function, "weight", 1) for function in functions))
    assert_same(kernel(X), X + 1)
    functions[0].weight = 3
    assert_same(kernel(X), (X + 1) * 3)


def test_namespaces_that_are_compared():
    settings, default = types.SimpleNamespace(gain=1.0), types.SimpleNamespace(gain=1.0)
    kernel = K(lambda x: x if settings == default else -x)
    for settings.gain, sign in ((1.0, 1), (2.0, -1), (1.0, 1)):
        assert_same(kernel(X), X * sign)


def test_an_inner_kernel_sees_the_class_of_a_captured_value():
    def formula(x, /, value):
        return x * isinstance(value, float) + 2 * isinstance(value, np.generic) + 4 * isinstance(value, list) + value

    inner, value = K(formula), None
    kernel = K(lambda x: inner(x, value))
    for value in (1.0, np.float32(2), np.float64(3), 4, np.int64(5), [1.0, 2.0, 3.0], np.float32([1, 2, 3]), 6.0):
        assert_same(kernel(X), np.float32(formula(X, value)))


def test_a_captured_value_is_as_wide_as_an_argument():
    v, t, start = np.float32([1]), np.float64([1.75e9 + 1]), None
    kernel = K(lambda v, /, t: v * (t - start))
    for start in (1.75e9, 1.75e9 - 1, 1.75e9 - 2, 1_749_999_997, np.float64([1.75e9 - 4]), np.float64([1.75e9 - 5])):
        assert_same(kernel(v, t), np.float32(t - start))


def test_a_captured_integer_may_change_its_sign_and_range():
    ids, least = np.uint64([2**63 + 1, 5]), None
    kernel = K(lambda x: np.maximum(x, least))
    for least in (7, 8, -1, 9, 2**63 + 3, -2):
        assert kernel(ids).tolist() == [max(each, least) for each in ids.tolist()]


def test_a_value_that_is_changed_back_during_a_trace_is_not_kept():
    scaler, trace = Scaler(1.0), prepare.trace

    def disturbed(*args):  # as by another thread
        with mock.patch.object(scaler, "mean", 5.0):
            return trace(*args)

    with mock.patch.object(prepare, "trace", disturbed):
        assert_same(scaler.transform(X), X - 5)
    assert_same(scaler.transform(X), X - 1)


def test_an_array_that_leaves_its_range_after_a_trace_is_not_taken_for_small():
    offsets, trace = np.int64([1, 2, 3]), prepare.trace
    kernel, x = K(lambda x: x + offsets), np.int16([1, 1, 1])

    def disturbed(*args):  # as by another thread
        traced = trace(*args)
        offsets[0] = 2**40
        return traced

    with mock.patch.object(prepare, "trace", disturbed):
        kernel(x)
    assert kernel(x).tolist() == [2**40, 3, 4]  # rounded to float32


def test_a_static_argument_that_has_changed():
    class Settings:
        gain, array = 2.0, np.float32([1, 2, 3])

    default, given = Settings(), Settings()
    kernel = K(lambda x, a, b=default: x * a.gain * b.gain + a.array + (a is b), static=["a", "b"])
    for default.gain, given.gain in itertools.product((2.0, 3.0), (4.0, 5.0)):
        given.array = given.array + 1
        for args, keywords in [((given,), {}), ((default,), {}), ((), {"b": given, "a": default})] * 2:
            assert_same(kernel(X, *args, **keywords), kernel.__wrapped__(X, *args, **keywords))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # or nothing is fused
def test_a_kernel_follows_its_own_defaults():
    def formula(x, /, gain=2.0, flip=False, *, shift=1.0):
        return (-x if flip else x) * gain + shift

    kernel = K(formula)
    calls = [kernel, K(kernel), K(functools.partial(formula)), K(lambda x: kernel(x)), actkit.fuse(lambda x: kernel(x))]
    backward, x = actkit.vjp(kernel), sample((10_000, 3))
    for formula.__defaults__ in ((2.0, False), (3.0, False), (3.0, True), (X[0], False), (X[1], False)):
        formula.__kwdefaults__ = {"shift": 1.0}
        for formula.__kwdefaults__["shift"] in (1.0, 5.0, X[0]):
            for call in calls * 2:
                assert_same(call(x), formula(x))
            assert_same(backward(1, X), formula(X * 0 + 1) - formula(X * 0))
    formula.__defaults__ = None
    with pytest.raises(TypeError, match="gain"):
        kernel(x)


def test_a_static_argument_whose_hash_changes(counts, monkeypatch):
    @dataclasses.dataclass(unsafe_hash=True)
    class Settings:
        gain: float

    monkeypatch.setattr(cache, "MOST_TRACES", 4)
    settings, salt = Settings(0.0), float(next(_salts))
    kernel = K(lambda x, settings: x * settings.gain + salt, static=["settings"])
    for settings.gain in map(float, range(3, 13)):
        assert_same(kernel(X, settings), X * settings.gain + salt)
    kept = kernel._dispatcher.cache
    assert len(kept.traces) == len(kept.entries) == 4 and counts["loops"] == 2


def test_an_error_that_depends_on_state_is_raised_each_time():
    scaler = Scaler(1.0)
    scaler.transform(X)
    del scaler.mean
    with pytest.raises(AttributeError, match="mean"):
        scaler.transform(X)
    scaler.mean = np.float32([1, 2, 3])
    scaler.transform(X)
    scaler.mean = np.float32([1, 2])
    with pytest.raises(ValueError, match="do not broadcast"):
        scaler.transform(X)


def test_a_built_in_function_can_be_shadowed(monkeypatch):
    kernel = K(lambda x: abs(x))
    assert_same(kernel(X), np.abs(X))
    monkeypatch.setitem(globals(), "abs", np.negative)
    assert_same(kernel(X), -X)


@pytest.mark.parametrize("kind", [float, int, np.float32, np.float64])
def test_a_number_that_keeps_changing_compiles_twice(counts, kind):
    gain, salt = None, float(next(_salts))
    kernel = K(lambda x: x * gain + salt)
    for gain in map(kind, range(3, 40)):
        assert_same(kernel(X), X * np.float32(gain) + np.float32(salt))
    assert counts["loops"] == 2
    assert counts["traces"] == 2 or kind is int


def test_derived_numbers_and_new_objects_compile_twice(counts):
    class Decay:
        salt = float(next(_salts))

        def __init__(self, step):
            self.step = step

        @K
        def apply(self, x):
            return x * 0.5**self.step + x**2 + self.salt

    for step in range(2, 12):
        assert_allclose(Decay(step).apply(X), X * 0.5**step + X**2 + Decay.salt, rtol=1e-6)
    assert counts["loops"] == 2
    assert "pow" not in Decay(20).apply.explain(X).partition("return")[0]  # a literal stays a constant


def test_an_integer_that_changes_stays_exact():
    offset = 0
    kernel, x = K(lambda x: (x + offset) % 7), np.int64([2**60, 5])
    for offset in (1, 2, 2**40 + 1, -3, 2**62 + 1):
        assert kernel(x).tolist() == [(value + offset) % 7 for value in x.tolist()]


def test_a_captured_array_is_read_in_place(counts):
    x = np.ones(1 << 20, np.float32)
    scaler, out = Scaler(x.copy()), x.copy()
    K(lambda x, y: x - y)(x, x, out=out)  # compiles
    with memory.tracing():
        for step in range(3):
            scaler.mean[:] = step
            assert scaler.transform(x, out=out)[-1] == 1 - step
        assert memory.peak() < x.nbytes / 2
    scaler.mean = x * 5
    assert scaler.transform(x)[0] == -4 and counts["traces"] == 3  # one with `out` and one without


def test_a_captured_array_may_be_the_out():
    total = np.float32([1, 2, 3, 4])
    kernel = K(lambda x: x + total[::-1])
    for _ in range(3):
        expected = 1 + total[::-1]
        assert_same(kernel(np.ones(4, np.float32), out=total), expected)


def test_a_gradient_follows_the_state_and_the_shape_of_an_array():
    scaler = Scaler(2.0)
    backward = actkit.vjp(K(lambda x: x * scaler.mean))
    for scaler.mean in (2.0, 3.0, 4.0, np.float32([5]), np.float32([1, 2, 3]), np.float32([7])):
        for _ in range(2):
            assert backward(1, np.float32([1])) == np.sum(scaler.mean)


GENERATORS = [np.random.default_rng(0)]


class Counter:
    calls = 0

    def next(self):
        self.calls += 1  # the cause
        return self.calls


class Dynamic:
    def __getattr__(self, name):
        return GENERATORS[0].random()


def open_formulas():
    """Each call of this gives formulas that repeat the same values."""
    GENERATORS[0] = np.random.default_rng(0)
    np.random.seed(0), random.seed(0)
    counter, ticks, queue, dynamic, buffer = Counter(), itertools.count(), [*range(99)], Dynamic(), np.zeros(3)
    holder, name, total = types.SimpleNamespace(draw=np.random.default_rng(1).random), "draw", 0

    noisy = K(lambda x: x + random.random())  # the cause

    def assigning(x):
        nonlocal total
        total += 1  # the cause
        return x + total

    def accumulating(x):
        alias = buffer
        alias += 1  # the cause
        return x + buffer

    return {
        "a generator in a list": lambda x: x + GENERATORS[0].random(),  # the cause
        "an array of draws": lambda x: x * GENERATORS[0].random(3),  # the cause
        "a random branch": lambda x: -x if random.random() < 0.5 else x * np.random.rand(),  # the cause
        "an escaped generator": lambda x: x + sum(each.random() for each in GENERATORS),  # the cause
        "a namespace": lambda x: x + array_namespace(buffer).random.rand(),  # the cause
        "by object": lambda x: x + object.__getattribute__(holder, "draw")(),  # the cause
        "a counter": lambda x: x * counter.next(),
        "an iterator": lambda x: x + next(ticks),  # the cause
        "a queue": lambda x: x + queue.pop(),  # the cause
        "__getattr__": lambda x: x + dynamic.anything,  # the cause
        "a computed name": lambda x: x + getattr(holder, name[:])(),  # the cause
        "an inner kernel": lambda x: noisy(x),
        "assigning": assigning,
        "accumulating": accumulating,
    }


@pytest.mark.parametrize("name", open_formulas())
def test_an_open_formula_runs_once_a_call_and_warns_once(counts, name):
    formula = open_formulas()[name]
    with warnings.catch_warnings(action="ignore"):
        expected = [formula(X) for _ in range(12)]
    kernel = K(open_formulas()[name])
    with pytest.warns(actkit.TraceWarning, match="every call.*pass it as an argument") as caught:
        assert_allclose([kernel(X) for _ in range(12)], expected, rtol=1e-6, atol=1e-6)
    (warning,) = caught
    with open(warning.filename) as file:
        assert file.readlines()[warning.lineno - 1].endswith("# the cause\n")
    assert counts["loops"] <= 3


def test_the_environment_is_read_at_each_call(monkeypatch):
    kernel = K(lambda x: x * float(os.environ["GAIN_OF_A_TEST"]))
    with pytest.warns(actkit.TraceWarning):
        for gain in (2, 3):
            monkeypatch.setenv("GAIN_OF_A_TEST", str(gain))
            assert_same(kernel(X), X * gain)


def test_a_change_that_the_code_does_not_show_is_noticed():
    buffer = np.zeros(3, np.float32)
    kernel = K(lambda x: x + np.add(buffer, 1, out=buffer))
    with pytest.warns(actkit.TraceWarning, match="changes a value"):
        for step in range(1, 5):
            assert_same(kernel(X), X + step)


def test_a_branch_that_is_not_taken_and_a_filled_cache_leave_a_formula_closed(counts):
    class Dropout:
        training = False

        @functools.cached_property
        def scale(self):
            return 2.0

        @K
        def forward(self, x):
            return x * (GENERATORS[0].random(3) < 0.5) if self.training else x * self.scale

    layer = Dropout()
    for _ in range(5):
        assert_same(layer.forward(X), X * 2)
    assert counts["checks"] == 2
    layer.training = True
    with pytest.warns(actkit.TraceWarning, match="random"):
        assert len({layer.forward(X).tobytes() for _ in range(20)}) > 1


def test_tracing_leaves_random_alone():
    with mock.patch("random.random"), mock.patch.dict(sys.modules, {"numpy.random": types.ModuleType("numpy.random")}):
        assert_same(K(lambda x: x + 1)(X), X + 1)
    kernel = K(lambda x: x + random.random())
    with warnings.catch_warnings(action="ignore"):
        with mock.patch("random.random", return_value=7.0):
            assert_same(kernel(X), X + 7)
        assert (kernel(X) <= X + 1).all()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_is_not_tied_to_the_original(duplicate):
    scaler = Scaler(1.0)
    scaler.bound, scaler.backward = scaler.transform, actkit.vjp(K(Layer(2.0, 0.0)))
    scaler.layer = scaler.backward._forward.__wrapped__
    scaler.run(X), scaler.bound(X), scaler.backward(1, X)
    other = duplicate(scaler)
    other.mean, other.layer.weight = 5.0, 3.0
    for each in (other, scaler):
        assert_same(each.run(X), X - each.mean)
        assert_same(each.bound(X), X - each.mean)
        assert (each.backward(1, X) == each.layer.weight).all()


class Slotted:
    __slots__ = ("mean",)

    @K
    def transform(self, x):
        return x - self.mean


class Cyclic:
    @K
    def transform(self, x):
        return self.step(x) + self.owner.mean * 2


@pytest.mark.parametrize("kind", [Slotted, Cyclic, functools.partial(Scaler, None)])
def test_a_dead_objects_data_is_freed(kind):
    x = np.ones(1 << 18, np.float32)

    def use():
        made = kind()
        made.mean = x.copy()
        if kind is Cyclic:
            made.owner, made.step = made, lambda x: x - made.mean
        made.transform(x), made.transform(x)
        return weakref.ref(made.mean)

    use()
    with memory.tracing():
        references = [use() for _ in range(8)]
        gc.collect()
        assert not any(each() is not None for each in references)
        assert memory.held() < x.nbytes


def test_guards_are_not_skipped_before_their_checks_are_compiled(counts):
    scaler = Scaler(1.0)
    scaler.transform(X)
    native.compile_guard_checks.cache_clear()
    native._fetch_all_at.value, scaler.mean = None, 2.0
    assert_same(scaler.transform(X), X - 2)
    before = counts.copy()
    assert_same(scaler.transform(X), X - 2)
    assert counts == before


def test_guards_leak_no_references():
    class Own(Scaler):
        """What other tests leave behind refers to `Scaler`, and may be freed at any time."""

    scaler, items = Own(np.float32([1, 2, 3])), [1.0, 2.0, 3.0]
    kernel = K(lambda x: scaler.transform(x) + items + scaler.mean.sum())

    def after_calls():
        for step in range(200):
            items[0] = float(step // 100)  # a failing guard must release what was fetched before it
            kernel(X)
        gc.collect()
        return [*map(sys.getrefcount, (scaler, scaler.mean, items, Own))]

    assert after_calls() == after_calls()


@pytest.mark.racing
def test_threads_see_their_own_objects():
    failures = []

    def work(first):
        scaler = Scaler(0.0)
        for step in range(60):
            scaler = Scaler(0.0) if step % 10 == 0 else scaler
            scaler.mean = float(first + step)
            failures.extend([step] * (not np.array_equal(scaler.transform(X), X - scaler.mean)))

    threads = [threading.Thread(target=work, args=(100 * at,)) for at in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        [*map(action, threads)]
    assert failures == []


def scaled(x, /, factor=2.0, shift=0.0):
    return x * factor + shift


def test_a_wrapper_is_called_by_its_own_signature():
    wraps = functools.wraps(scaled)
    fixed = K(wraps(lambda x: scaled(x, 3.0)))
    assert_same(fixed(X), X * 3)
    assert str(inspect.signature(fixed)) == "(x)"
    assert_same(K(wraps(lambda x, times: scaled(x, 3.0) * times))(X, times=2), X * 6)
    assert_same(K(wraps(lambda times, *args: scaled(*args) * times))(2, X), X * 4)
    assert_same(K(wraps(lambda *args, **named: scaled(*args, **{"factor": 5, **named})))(X), X * 5)
    assert_same(K(wraps(lambda *args, flip=False: -scaled(*args) if flip else scaled(*args)))(X, flip=True), X * -2)
    assert_same(K(functools.wraps(by_attribute)(lambda *args: by_attribute(*args, State())))(X), X * 2)


def test_a_wrapper_that_forwards_keeps_the_roles_of_the_arguments():
    kernel = K(passing_on(passing_on(scaled)), static=["shift"])
    assert_same(kernel(X, np.float64([1, 2, 3]), shift=1), X * np.float32([1, 2, 3]) + 1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # or nothing is fused
def test_under_fuse():
    scaler, x = Scaler(1.0), sample(30_000)
    kernel = K(lambda x: x - scaler.mean)

    @actkit.fuse
    def function(x):
        y = kernel(x * 2)
        if isinstance(scaler.mean, np.ndarray):
            scaler.mean += 1  # after the kernel has read it, though before its step has run
        return y + kernel(x)

    for scaler.mean in (1.0, 2.0, 3.0, 4, np.ones_like(x), x.copy(), np.float32([5])):
        for _ in range(2):
            before = copy.copy(scaler.mean)
            assert_same(function(x), (x * 2 - before) + (x - scaler.mean))
    assert "pass 1:" in actkit.fuse(lambda x: kernel(x * 2) + 1).explain(x)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # or nothing is fused
def test_a_pending_write_under_fuse_reaches_a_captured_array():
    scaler = Scaler(np.zeros(30_000, np.float32))
    kernel = K(lambda x: x + scaler.mean.max())

    @actkit.fuse
    def function(x):
        scaler.mean += x
        small = kernel(X)
        scaler.mean += x
        return small, scaler.transform(x), scaler.run(x)

    for step in (1, 3, 5):
        small, *large = function(np.ones(30_000, np.float32))
        assert_same(small, X + step)
        assert (np.array(large) == -step).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # or nothing is fused
def test_a_draw_under_fuse():
    rng, twin, x = np.random.default_rng(0), np.random.default_rng(0), sample(30_000)
    kernel = K(lambda x: x + rng.random())
    function = actkit.fuse(lambda x: kernel(x * 2))
    with pytest.warns(actkit.TraceWarning):
        for _ in range(3):
            assert_same(function(x), x * 2 + twin.random())


@pytest.mark.parametrize("is_numpy", [lambda xp: xp is np, lambda xp: not hasattr(xp, "erf")], ids=["is", "hasattr"])
def test_the_branch_that_a_test_of_the_namespace_takes_is_guarded(is_numpy):
    s = types.SimpleNamespace(gain=2.0)
    kernel = K(lambda x: x if is_numpy(array_namespace(x)) else x * s.gain)
    for s.gain in (2.0, 3.0, 4.0):
        assert_allclose(kernel(X), X * s.gain)


def test_an_array_beside_a_function_that_numpy_lacks_is_read_in_place(counts):
    weights = np.ones(3)
    kernel = K(lambda x: array_namespace(x).expit(x) * weights)
    for weights[0] in (2.0, 3.0, 4.0):
        assert_allclose(kernel(np.zeros(3)), weights / 2)
    assert counts["traces"] == 1


def test_a_test_of_membership_reads_only_its_key():
    settings = {"lock": threading.Lock(), "mode": "test"}

    @K
    def kernel(x):
        x = x + random.random() if settings["mode"] in ("train", "tune") else x
        return x if "gain" not in settings else x * settings["gain"]

    for change, gain in (({}, 1), ({"gain": 2.0}, 2), ({"mode": "serve", "gain": 3.0}, 3)):
        settings.update(change)
        assert_same(kernel(X), X * gain)
    del settings["gain"]
    assert_same(kernel(X), X)
    settings["mode"] = "tune"
    with pytest.warns(actkit.TraceWarning, match="random"):
        assert not np.array_equal(kernel(X), kernel(X))


def test_a_kernel_follows_the_code_of_its_formula():
    def formula(x, a=2):
        return x * a

    kernel, backward = K(formula), actkit.vjp(K(formula))
    for other in (lambda x, a: x * a, lambda x, a: x / a, lambda x, a: a - x):
        formula.__code__ = other.__code__
        for _ in range(3):
            assert_same(kernel(X), formula(X))
            assert_same(backward(1.0, X), X * 0 + (formula(1) - formula(0)))
    formula.__code__, formula.__defaults__ = (lambda x, a, b: x * a + b).__code__, (2, 5)
    assert_same(kernel(X), X * 2 + 5)
    formula.__code__ = (lambda x, b, a: x * a + b).__code__
    with pytest.raises(actkit.TraceError, match="parameters have changed"):
        kernel(X)
