"""One function has one set of bits in a call, whatever code reaches it, and whatever calls came before."""

import functools
import itertools
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special

import actkit
from actkit.fusion.lazy import choices
from actkit.fusion.lazy.deferred import pending
from actkit.fusion.numpy_ops import graphs, table
from actkit.support.lock import LOCK
from tests.fusion.common import agree, assert_alike, compiled, data

SIZE = 20_000


def stored(f, *args):
    return [f(*args)]


def telling(f, dtype="float64"):
    """A few values for which a pass and NumPy differ, so that a mixture of the two shows."""
    x = np.linspace(0.3, 13, SIZE, dtype=dtype)
    values = x[actkit.fuse(stored)(f, x)[0] != f(x)]
    assert len(values)
    return values[:: len(values) // 3 + 1]


HELPERS = """
import functools
def same(x): return x
def curve(x): return np.log1p(x)
def generated(x): yield np.log1p(x)
def with_locals(x): return locals() and np.log1p(x)
class Curve:
    def __init__(self, x=None): self.x, self.y = x, x and np.log1p(x)
    def update(self, x): return np.log1p(x)
    def __getitem__(self, x): return np.log1p(x)
    def __rmul__(self, x): return np.log1p(x)
    value = property(lambda self: np.log1p(self.x))
class Subclass(np.ndarray): pass
rebound, c, fused_curve = same, Curve(), actkit.fuse(lambda x: np.log1p(np.full(20_000, x)).max())
def rebind():
    global rebound
    rebound = curve
exec(compile("def installed(x): return np.log1p(x)", "site-packages/installed.py", "exec"))
"""
ROUTES = [
    *["c.update(top)", "c[top]", "top * c", "Curve(top).y", "Curve(top).value", "installed(top)", "with_locals(top)"],
    *["sum(np.log1p(each) for each in [top])", "next(generated(top))", "next(map(np.log1p, [top]))"],
    *["functools.lru_cache(curve)(top)", "np.vectorize(curve)(top)", "np.apply_along_axis(np.log1p, 0, [top])[0]"],
    *["np.log1p(top, order='C')", "np.log1p([top] * 100)[0]", "np.log1p(np.ma.array([top]))[0]", "fused_curve(top)"],
    *["np.log1p(x.view(Subclass))[0]", "np.log1p(x, where=x > 0, out=None)[0]", "np.log1p(x.astype('>f8'))[0]"],
    *["np.log1p.at(copy := x[:1].copy(), 0) or copy[0]", "np.errstate(all='raise')(curve)(x)[0]"],
    "next(map(fused_curve, [top]))",
]


@pytest.mark.parametrize("is_stored_first", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_any_route_has_the_calls_bits(route, is_stored_first, tmp_path):
    """The route is first taken either at once, or when its statement has long been running as it was written."""
    source = HELPERS + "def f(x, k):\n"
    source += "    y = [np.log1p(x)]\n" * is_stored_first
    source += f"    top = x.max()\n    top = ({route}) if k else top\n    return np.log1p(x) / top\n"
    function, values = compiled(source, tmp_path / "route.py"), telling(np.log1p)
    for idle_calls in (0, 8):
        fused = actkit.fuse(function)
        for _ in range(idle_calls):
            fused(np.ones(SIZE), 0)
        assert all((fused(np.full(SIZE, value), 1) == 1).all() for value in values)


@pytest.mark.parametrize("is_stored_first", [False, True])
def test_a_global_that_is_rebound(is_stored_first, tmp_path):
    source = HELPERS + "def f(x):\n" + "    y = [np.log1p(x)]\n" * is_stored_first
    source += "    top = x.max()\n    top = rebound(top)\n    return np.log1p(x) / top\n"
    fused = actkit.fuse(function := compiled(source, tmp_path / "rebound.py"))
    for _ in range(8):
        fused(np.ones(SIZE))
    function.__globals__["rebind"]()
    assert all((fused(np.full(SIZE, value)) == 1).all() for value in telling(np.log1p))


def test_a_function_that_runs_plainly_and_a_fused_one_that_it_calls_late():
    inner = actkit.fuse(lambda x: np.log1p(x))
    outer = actkit.fuse(lambda x, k: inner(x) / np.log1p(x.max()) if k else x)
    for _ in range(8):
        outer(np.ones(SIZE), 0)
    assert all((outer(np.full(SIZE, value), 1) == 1).all() for value in telling(np.log1p))


def without_hooks(f, *args):
    return next(f(*args) for _ in [0])


def large_then_any(f, *args):
    """The function's result from a pass, and from other code on all, some, or one at a time of the same operands."""
    large = [f(*args)]
    some = without_hooks(f, *[x[:999:3] if np.ndim(x) else x for x in args])
    singly = [without_hooks(f, *[x[at] if np.ndim(x) else x for x in args]) for at in range(150)]
    return large[0], without_hooks(f, *args), some, np.array(singly)


def assert_one_set_of_bits(f, *args, precision=None):
    large, *others = actkit.fuse(large_then_any, precision=precision)(f, *args)
    for found, expected in zip(others, (large, large[:999:3], large[:150])):
        np.testing.assert_array_equal(found, expected, strict=True)


def operands(dtype, seed=0):
    x = data("float64", SIZE, seed) ** 3 / 32
    x[5:12] = np.nan, np.inf, -np.inf, 0, 1, -1, 3
    return x.astype(dtype)


table.add_loaded_libraries()
UFUNCS = sorted(graphs.INEXACT, key=lambda each: choices.name_of(np, each, ""))


@pytest.mark.parametrize(
    "dtype", ["float32", *(pytest.param(each, marks=pytest.mark.slow) for each in ("float16", "float64"))]
)
@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda each: choices.name_of(np, each, "").replace("'s ", ".")[:-4])
def test_every_ufuncs_loop_has_the_bits_of_its_pass(ufunc, dtype):
    args = [operands(dtype, seed) for seed in range(ufunc.nin)]
    assert "unfused" not in actkit.fuse(stored).explain(ufunc, *args)
    assert_one_set_of_bits(ufunc, *args)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "uint16", "uint32"])
@pytest.mark.parametrize("ufunc", [np.log1p, np.expm1, np.exp, scipy.special.expit])
def test_an_integers_range_changes_no_bits(ufunc, dtype):
    assert_one_set_of_bits(ufunc, (np.arange(SIZE) % 80).astype(dtype))


@pytest.mark.parametrize("ufunc", [np.exp, np.tanh, np.log])
def test_so_it_is_at_the_fast_level(ufunc):
    assert_one_set_of_bits(ufunc, operands("float32"), precision="fast")


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("exponent", [2.2, 3, np.float16(3), np.float16(-1), np.arange(SIZE, dtype=np.int8) % 5 - 1])
def test_powers_of_arrays_and_of_scalars(exponent, dtype):
    assert_one_set_of_bits(pow_, abs(operands(dtype)), exponent)


def pow_(x, y):
    return x**y


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("f", [abs, np.abs, np.angle])
def test_functions_of_complex_numbers(f, dtype):
    assert_one_set_of_bits(f, (data("float64", SIZE) + 1j * data("float64", SIZE, 1)).astype(dtype))


@pytest.mark.parametrize("exact", ["x[:9] ** 2.0", "np.power(x[:9], 0.5)", "x[0] ** 2", "np.power(x[0], -1.0)"])
def test_an_exact_power_chooses_nothing(exact, tmp_path):
    function = compiled(f"def f(x):\n    return {exact}, x ** 2.2\n", tmp_path / "exact.py")
    assert "own last bits" not in actkit.fuse(function).explain(abs(data("float64", SIZE)))


@pytest.mark.parametrize(
    "use",
    [
        *["np.hypot.reduce(x[:999])", "np.hypot.accumulate(x[:999])", "np.hypot.reduceat(x[:999], [0, 500])"],
        *["np.hypot.accumulate(x.reshape(-1, 4)[:99])", "np.hypot.reduce(x.reshape(-1, 400), 0)", "x[0] ** [2.2]"],
        *["np.hypot.outer(x[:9], x[:300])", "np.hypot(x[1:999], 1, out=x[:998])", "np.hypot(x[:0], x[:0])"],
        *["np.hypot(x[:998], 1, out=x[1:999])", "x[0] ** None", "pow(x[0], 2.2, 3)", "x[0] ** 1j", "x[0] ** 10**400"],
        *["2.2 ** x[0]", "x[0] ** np.array(2.2)", "np.float32(2) ** x[0]", "x[0] ** np.longdouble(2.2)"],
    ],
)
def test_other_uses_of_a_loop_keep_their_meaning(use, tmp_path):
    source = f"def f(x):\n    kept = [np.hypot(x, 2), x ** 1.5]\n    return {use}\n"
    agree(compiled(source, tmp_path / "uses.py"), abs(data("float64", SIZE)), tolerance=64)


def reporting(x, y):
    large = [np.log(x), np.exp(x), x**1.5]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        np.log(y), np.exp(y), y[0] ** 1.5
    with np.errstate(all="raise"):
        try:
            np.log(y), np.exp(y)
        except FloatingPointError as error:
            large = str(error)
    return [str(each.message) for each in caught], type(large) is str and large


@pytest.mark.parametrize("value", [1.5, 0, -1, 1e3, 1e300, np.inf, np.nan])
def test_numpy_reports_its_errors_as_ever(value):
    agree(reporting, abs(data("float64", SIZE)), np.array([value, *[1.0] * 600]))


class Counted:
    uses = 0

    def __rpow__(self, _):
        self.uses += 1
        return np.float64(3)

    def __float__(self):
        self.uses += 100
        return 2.2


def scalar_powers(x):
    large, counted = [x**1.5], Counted()
    with warnings.catch_warnings(record=True) as caught, np.errstate(all="warn"):
        warnings.simplefilter("always")
        large = np.float64(2) ** counted, np.float64(1e-200) ** 2.2, np.float64(1e200) ** 2.2
    return large, counted.uses, [str(each.message) for each in caught]


def test_a_scalars_power_has_its_effects_once():
    _, uses, messages = agree(scalar_powers, abs(data("float64", SIZE)))
    assert (uses, len(messages)) == (1, 2) and scalar_powers(1)[1] == 1


def test_a_cache_that_the_first_call_fills_changes_no_bits():
    scale = functools.cache(lambda: np.log1p(np.float64(255)))
    fused, x = actkit.fuse(lambda x: (1 / scale()) * np.log1p(x)), abs(data("float64", SIZE))
    assert_alike(fused(x), fused(x))


def test_nor_does_one_that_is_filled_while_the_function_is_pending():
    def function(x, cache):
        y = np.log1p(x)
        cache[0] = cache[0] or np.log1p(255.0)
        return y / cache[0]

    fused, args = actkit.fuse(function), (abs(data("float64", SIZE)), {0: None})
    assert_alike(fused(*args), fused(*args))


def test_a_sum_keeps_its_bits_if_its_function_later_turns_out_to_be_numpys():
    fused = actkit.fuse(lambda x: (np.exp(x).sum(1), np.exp(x).astype(int), np.exp(x)))
    assert_alike(*[fused(data(shape=(100, 200))) for _ in range(2)])


def test_what_outlasts_a_call_has_numpys_bits_and_chooses_none(tmp_path, monkeypatch):
    values = telling(np.log1p)
    for name in ("before", "after"):
        (tmp_path / f"imported_{name}.py").write_text(f"import numpy\nY = numpy.log1p({values.tolist()})\n")
    monkeypatch.syspath_prepend(tmp_path)
    kernel = actkit.kernel(lambda x: x * np.log1p(np.array(traced))[0])
    traced = (float(values[0]),)

    def function(x):
        import imported_before

        y = [np.log1p(x)]
        import imported_after

        return y[0], imported_before.Y, imported_after.Y, kernel(np.ones(1))

    large, *kept, product = actkit.fuse(function)(np.resize(values, SIZE))
    assert (large[: len(values)] != np.log1p(values)).all() and product == np.log1p(values[0])
    assert_alike(kept, [np.log1p(values)] * 2)


def test_numpy_is_itself_after_a_call_and_in_other_threads():
    def function(x, pool):
        y = [np.log1p(x)]
        raise KeyError(y[0], pool.submit(np.log1p, x).result())

    x = np.resize(telling(np.log1p), SIZE)
    expected = np.log1p(x)
    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyError) as raised:
        pool.submit(actkit.fuse(stored), np.log1p, x).result()
        actkit.fuse(function)(x, pool)
    assert (raised.value.args[0] != expected).all()
    assert_alike([raised.value.args[1], np.log1p(x)], [expected] * 2)


def interrupted(function, args, at):
    """Whether Ctrl-C came. Python looks for a signal when a function starts, and when a C function has returned."""
    points = itertools.count()

    def profile(frame, event, arg):
        # Python 3.14 may itself lose a lock if it is interrupted just as `with` has taken it.
        is_point = event == "call" or (event == "c_return" and arg.__name__ != "__enter__")
        if is_point and next(points) == at:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        function(*args)
    except KeyboardInterrupt:  # whose traceback keeps its generators open until now, when the call is over
        pass
    finally:
        sys.setprofile(None)
    return next(points) > at


def imports_and_writes(x, out):
    kept = [np.log1p(x)]
    import math

    out += math.pi * len(kept)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # from a generator that is being closed
@pytest.mark.parametrize("function", [imports_and_writes, lambda x, out: np.log1p(x)[::2]], ids=["writing", "viewing"])
def test_ctrl_c_at_any_point_leaves_nothing_behind(function):
    x, out = np.resize(telling(np.log1p), SIZE), np.zeros(SIZE)
    fused, other = actkit.fuse(function), actkit.fuse(stored)
    numpys, actkits = np.log1p(x), other(np.log1p, x)[0]
    fused(x, out)
    for at in itertools.count():
        was_interrupted = interrupted(fused, (x, out), at)
        out[:] = 0
        assert (np.log1p(x) == numpys).all() and (other(np.log1p, x)[0] == actkits).all(), at
        assert (np.log1p(x) == numpys).all() and not out.any() and not any(pending.choices.by_slot), at
        assert pending.choices not in choices.in_calls and not LOCK._is_owned(), at
        if not was_interrupted:
            break
    assert at > 100


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_a_process_that_is_forked_in_a_call_is_outside_it(tmp_path):
    (script := tmp_path / "forking.py").write_text("""
import multiprocessing, os, numpy as np, actkit
x, fused = np.linspace(0.3, 13, 20_000, dtype="f"), actkit.fuse(lambda x: np.tanh(x))
def bits(): return np.tanh(x).tobytes(), fused(x).tobytes()
def same(x): return x
@actkit.fuse(precision="fast")
def forking(x, fork):
    kept = [np.tanh(x)]
    return fork(), same(x * 2)
expected = bits()
with forking(x, lambda: multiprocessing.get_context("fork").Pool(1))[0] as pool:
    assert pool.apply(bits) == expected
for errors in ("warn", "raise"):  # a child that does leave the call, with hooks and without
    with np.errstate(divide=errors):
        child, y = forking(x, os.fork)
    if not child:
        os._exit(not ((y == x * 2).all() and bits() == expected))
    assert os.waitpid(child, 0)[1] == 0
""")
    subprocess.run([sys.executable, script], check=True, timeout=60)


@pytest.mark.slow
def test_the_wrappers_change_nothing_outside_a_call_up_to_the_processs_end():
    script = """
import numpy as np, actkit
x = np.linspace(0.1, 9, 20_000)
def results(np=np, x=x): return np.log1p(x).tobytes(), np.exp(x.astype("f")).tobytes(), [*map(pow, x, x)]
before = results()
actkit.fuse(np.polynomial.polyutils.mapdomain)(x, [0, 1], [0, 2])
from actkit.fusion.lazy.choices import slots
class Last:
    def __del__(self, results=results, before=before, print=print): print(results() == before)
last = Last()
print(len(slots) > 50, results() == before)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "True True\nTrue\n"


@pytest.mark.slow
def test_scipy_may_first_be_imported_by_the_function(tmp_path):
    function = "def f(x):\n    from scipy.special import expit\n    return expit(x)\n"
    script = tmp_path / "first.py"
    script.write_text(f"import numpy, actkit\n{function}print(actkit.fuse(f).explain(numpy.ones({SIZE})))")
    assert "pass 1" in subprocess.run([sys.executable, script], capture_output=True, text=True).stdout
