"""A long formula is right, and the work of compiling it is linear in its length. That work is counted, not timed."""

import cProfile
import gc
import pstats
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import actkit
from actkit.backends.cpu.codegen import outlining
from actkit.backends.cpu.runtime import compiler, elf
from actkit.support import code_cache
from tests.arrays import assert_same_bits, noise

STEPS = {
    "arithmetic": lambda y, x, at: y * 0.5 + x,
    "sin": lambda y, x, at: np.sin(y) + x / (at + 1),
    "remainder": lambda y, x, at: (y + x) % (1_000_003 + at),
    "relu": lambda y, x, at: actkit.relu(y) * 0.75 + x,
    "rows": lambda y, x, at: (y - y.mean(1, keepdims=True)) * 0.5 + x,
    "columns": lambda y, x, at: (y - y.mean(0, keepdims=True)) * 0.5 + x,
    "both axes": lambda y, x, at: np.tanh(y - y.mean(at % 2, keepdims=True)) * 0.5 + x,
    "independent sums": lambda y, x, at: y + (x > at / 50).mean(1, keepdims=True),
    "layer_norm": lambda y, x, at: actkit.layer_norm(y) + x,
    "softmax": lambda y, x, at: actkit.softmax(y) + x,
}


def chain(name, count):
    def formula(x):
        y = x
        for at in range(count):
            y = STEPS[name](y, x, at)
        return y

    return formula


@pytest.fixture(autouse=True)
def modules(monkeypatch):
    """The number of lines in each module that is compiled. Each is verified, which the compiler itself does not do."""
    lengths, parse = [], compiler.llvm.parse_assembly

    def checked(text, context):
        (module := parse(text, context)).verify()
        lengths.append(text.count("\n"))
        return module

    actkit.vjp(actkit.rms_norm)(*[noise((8, 100))] * 2)  # the code that all kernels share is not counted
    gc.collect()  # an earlier test's graphs would bring their compiled code
    monkeypatch.setattr(compiler.llvm, "parse_assembly", checked)
    monkeypatch.setattr(code_cache, "load", lambda key: None)
    monkeypatch.setattr(code_cache, "store", lambda key, entry: None)
    return lengths


@pytest.fixture
def short_parts(monkeypatch):
    """Even a short function is cut, and so is nearly every loop and branch in it."""
    monkeypatch.setattr(outlining, "_MOST_LINES_UNCUT", 0)
    monkeypatch.setattr(outlining, "_LINES_IN_A_PART", 40)


@pytest.mark.parametrize(
    ("name", "count", "how"),
    [
        ("remainder", 70, "call"),  # a shorter one is not cut, so its lines would not compare
        ("rows", 25, "call"),
        ("columns", 25, "call"),
        ("independent sums", 150, "call"),
        ("layer_norm", 4, "call"),
        ("both axes", 40, "large, in place"),
        ("relu", 100, "gradient"),
        ("softmax", 8, "gradient"),
    ],
)
def test_the_work_is_linear_and_no_module_is_long(modules, name, count, how):
    def work(count):
        x = noise((600, 500) if "large" in how else (40, 100), "int64" if name == "remainder" else "float32")
        kernel, profile = actkit.kernel(chain(name, count)), cProfile.Profile()
        modules.clear()
        if how == "gradient":
            profile.runcall(actkit.vjp(kernel), x, x)
        else:
            profile.runcall(kernel, x, inplace="in place" in how)
        assert 0 < max(modules) < 6100
        return pstats.Stats(profile).total_calls, sum(modules)

    (calls, lines), (more_calls, more_lines) = work(count), work(4 * count)
    assert more_calls < 5.5 * calls and more_lines < 5.5 * lines  # cutting adds some, and squares would give 16


@pytest.mark.parametrize(("name", "dtype", "count"), [("arithmetic", "f4", 3500), ("remainder", "i8", 80)])
def test_an_element_wise_chain_has_numpys_bits(modules, name, dtype, count):
    x, formula = (noise(1003) * 1e8).astype(dtype), chain(name, count)
    assert_same_bits(actkit.kernel(formula)(x, dtype=dtype), formula(x))
    assert len(modules) > 5


def test_costly_operations_have_the_bits_of_separate_calls(short_parts):
    x = y = noise(1003, "float64") ** 9
    sin = actkit.kernel(lambda x: np.sin(x))
    for at in range(100):
        y = sin(y) + x / (at + 1)
    assert_same_bits(actkit.kernel(chain("sin", 100))(x), y)


LAYOUTS = {
    "short rows": lambda: noise((70, 5)),
    "interleaved rows": lambda: noise((9, 77)),
    "long rows": lambda: noise((3, 2001)),
    "strided rows": lambda: noise((50, 70)).T,
    "channels": lambda: noise((200, 3)).T,
    "gathered": lambda: noise((9, 700))[:, ::7],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_many_passes_share_their_slots_in_every_loop(short_parts, layout):
    """Values of three sizes are saved, for one pass or for all. The huge row leaves the norm's fast path."""

    def formula(x):
        is_positive, wide, y = x > 0, np.tanh(x).astype("float64"), actkit.layer_norm(x)
        first = y = y + is_positive.mean(1, keepdims=True).astype(y.dtype) - wide.mean(1, keepdims=True).astype(y.dtype)
        for _ in range(3):
            y = actkit.softmax(y) + y - y.mean(1, keepdims=True)
        return np.where(is_positive, y, first) + wide.astype(y.dtype)

    x = LAYOUTS[layout]()
    x[1] *= 1e25
    expected = formula(x.astype(float))
    np.testing.assert_allclose(actkit.kernel(formula)(x, inplace=True), expected, atol=1e-5)


@pytest.mark.parametrize(("name", "shape"), [("rows", (9, 77)), ("layer_norm", (9, 77)), ("both axes", (600, 500))])
def test_a_chain_of_reductions_is_right_in_place(name, shape):
    x, formula = noise(shape), chain(name, 40 if name == "both axes" else 12)
    expected = formula(x.astype(float))
    np.testing.assert_allclose(actkit.kernel(formula)(x, inplace=True), expected, atol=1e-5)


def test_the_gradient_of_a_chain_of_reductions():
    x, g, step, formula = noise((9, 77), "f8"), noise((9, 77), "f8", 1), noise((9, 77), "f8", 2), chain("softmax", 15)
    slopes = ((formula(x + 1e-7 * step) - formula(x - 1e-7 * step)) * g).sum(1) / 2e-7
    np.testing.assert_allclose((actkit.vjp(actkit.kernel(formula))(g, x) * step).sum(1), slopes, rtol=1e-5)


def test_a_gradient_keeps_every_condition_of_a_long_chain():
    """Element n is cut off at step n, where the derivative of the root is NaN. The last ones pass every step."""

    def formula(x):
        y = x
        for at in range(100):
            y = np.where(x == at + 1, 0, y + 0 * np.sqrt(abs(x - (at + 1))))
        return y

    x = np.arange(1.0, 111)
    assert actkit.vjp(actkit.kernel(formula))(np.ones(110), x).tolist() == [0] * 100 + [1] * 10


def test_llvm_can_link_the_parts(short_parts, monkeypatch):
    monkeypatch.setattr(elf, "load", lambda *_: None)
    x, formula = noise(100), chain("arithmetic", 77)
    assert_same_bits(actkit.kernel(formula)(x), formula(x))


def test_the_values_that_a_gradient_keeps_need_no_large_stack():
    """Each of the 1,500 steps keeps three vectors, one for each channel."""

    def formula(x, scale):
        y = x
        for _ in range(1500):
            y = y * x
        return y * scale

    x, scale = np.ones((100, 3), "float32"), np.float32([1, 2, 3])
    backward = actkit.vjp(actkit.kernel(lambda x: formula(x, scale)))
    backward(x, x)
    size = threading.stack_size(131072)
    try:
        with ThreadPoolExecutor(1) as thread:
            assert (thread.submit(backward, x, x).result() == 1501 * scale).all()
    finally:
        threading.stack_size(size)
