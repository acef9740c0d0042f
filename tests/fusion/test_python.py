"""Whatever Python a function is written in, and whatever it calls, it does what it did."""

import contextlib
import functools
import inspect
import logging
import pickle
import sys
import threading
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import actkit
from actkit.fusion.capture import statements
from actkit.fusion.lazy import deferred
from tests.fusion.common import SHAPE, agree, assert_alike, compiled, data, fuses
from tests.interop.common import run_python
from tests.memory import peak_beyond_result

STORED = None
WITHOUT_SOURCE = eval("lambda x: x")


@actkit.fuse
def affine(x, scale=2, *, shift=1):
    """Scale and shift."""
    return x * scale + shift


class Scaler:
    def __init__(self):
        self.__scale = np.float32([1, 2, 3])

    def __call__(self, x):
        return x * self.__scale + 1

    @actkit.fuse
    def method(self, x):
        return self(x) - 1

    @actkit.fuse
    @classmethod
    def of_class(cls, x):
        return cls()(x) * 2

    @staticmethod
    @actkit.fuse
    def static(x):
        return x * 2 + 1


class Shifted(Scaler):
    def __call__(self, x):
        return super().__call__(x + 1) / 2


def passing_on(function):
    @functools.wraps(function)
    def wrapper(*args, **keywords):
        return function(*args, **keywords)

    return wrapper


def test_it_keeps_the_name_and_signature_and_pickles():
    assert (affine.__name__, affine.__doc__, affine.__module__) == ("affine", "Scale and shift.", __name__)
    assert str(inspect.signature(affine)) == "(x, scale=2, *, shift=1)"
    assert pickle.loads(pickle.dumps(affine)) is affine
    for function in (actkit.fuse(Shifted()), actkit.fuse(np.exp), Scaler().method):
        assert_alike(pickle.loads(pickle.dumps(function))(data()), function(data()))


def test_it_takes_only_a_callable():
    with pytest.raises(TypeError, match="is not a function"):
        actkit.fuse("fast")


def test_methods_objects_closures_and_decorators():
    gain = 3
    for function in (
        Scaler(),
        Shifted(),
        Shifted().__call__,
        functools.partial(affine, shift=5),
        lambda x: x * gain - 1,
    ):
        fuses(function, data())
    fuses(passing_on(passing_on(lambda x, by: x * by + 1)), data(), by=2)
    for function in (Scaler().method, Scaler.of_class, Scaler().static):
        fuses(function, data())
    assert "pass 1:" in Scaler().method.explain(data("float64"))


def test_lambdas_on_one_line_are_told_apart():
    for function in (lambda x: x * 2 + 1, lambda x: x * 3 + 1, (lambda by: lambda x: x * by - 1)(4)):
        fuses(function, data())


def test_a_lambda_inside_another_is_told_apart():
    outer = lambda x, other=lambda x: x - 1: (x * 2 + 1, other, lambda x: x * 3 + 1)  # noqa: E731
    for function in (outer, *outer(1)[1:]):
        fuses(function, data())


def test_nothing_is_frozen():
    weights, rng = np.ones(3), np.random.default_rng(0)
    fused = actkit.fuse(lambda x: x * weights + rng.random())
    twin, x = np.random.default_rng(0), data()
    for _ in range(2):
        assert_alike(fused(x), x * weights + twin.random())
        weights += 1


def test_any_keyword_is_the_functions_own():
    fuses(lambda x, out, dtype, self: x * out + dtype - self, data(), out=2, dtype=3, self=4)


def test_generators_and_comprehensions():
    def pieces(x):
        for gain in range(3):
            yield x * gain + 1

    def refilling(buffer):
        for value in range(3):
            buffer[...] = value
            yield buffer

    def total(x):
        result = x * 0
        for batch in refilling(np.empty_like(x)):
            result = result + batch * 2
        return result

    assert_alike([*actkit.fuse(pieces)(data())], [*pieces(data())])
    agree(total, data())
    agree(lambda x: (sum(x * k for k in range(3)), [x + k for k in range(2)], {k: x - k for k in (1, 2)}), data())


def halves(x):
    return x * 0.5, x + 1


def test_a_returned_tuple_and_an_unpacked_array_stay_deferred():
    def from_tuple(x):
        a, b = halves(x)
        return a * b

    def from_array(x):
        r, g, b = (x * 2).T
        return r + g * b

    fuses(from_tuple, data())
    fuses(from_array, data())
    fuses(lambda x: np.stack(halves(x), -1), data())


@pytest.mark.parametrize(
    "use",
    [
        *["t = halves(x); return t, t is t, type(t)", "return halves(x)", "return halves(x), [halves(x)]"],
        *["return halves(x)[1], halves(x).count, len(halves(x))", "return x + halves(x[0, 0])[0], x * halves(x)"],
        *["return halves(x) + (1,), isinstance(halves(x), tuple)", "return np.array([halves(x), halves(x)])"],
        *[
            "return np.add(*halves(x)), [each for each in halves(x)]",
            "a, b, c = halves(x)",
            "a, *b = halves(x); return b",
        ],
        *["halves(x)[0] += 1", "x[...] = halves(x[:1])[0]; x[:2] = halves(x[0])", "return np.exp(x, out=halves(x))"],
        *["a, b = x * 2", "y = x.T * 2; a, b, c = y; a += 1; y[1] = 5; return a, b, y", "a, b = (x * 2)[x > 0]"],
    ],
)
def test_any_other_use_of_a_returned_tuple_gets_a_concrete_one(use, tmp_path):
    source = f"def halves(x):\n    return x * 0.5, x + 1\ndef f(x):\n    {use}\n"
    agree(compiled(source, tmp_path / "tuples.py"), data())


def test_no_stand_in_escapes():
    class Witness:
        def __add__(self, other):
            seen.append(other)

        __setitem__ = __setattr__ = lambda self, key, value: seen.append(value)
        __radd__ = __getitem__ = __call__ = __contains__ = __add__
        __array_ufunc__ = None

    def variadic(*args, **keywords):
        seen.extend([*args, *keywords.values()])

    def function(x, witness):
        global STORED
        STORED = y = x * 2
        captured = x * 3
        _ = witness + x * 2, x * 2 + witness, witness[x * 2], witness(x * 2), x * 2 in witness
        witness[0] = x * 2
        witness.name = x * 2
        variadic(x * 2, other=x * 2)
        seen.extend([x * 2, (z := x * 2), *(x * 2 for _ in "a"), {0: x * 2}[0], x * 2 if x.size else 0])
        with contextlib.nullcontext(x * 2) as inside:
            seen.append(inside)
        match x * 2:
            case np.ndarray() as matched:
                seen.append(matched)
        return [y, z, STORED], lambda: captured

    seen = []
    arrays, closure = actkit.fuse(function)(data(), Witness())
    assert [type(each) for each in (*seen, *arrays, closure())] == [np.ndarray] * 20


def test_a_deferred_array_answers_as_an_array():
    def function(x):
        y = x * 2
        facts = type(y) is np.ndarray, isinstance(y, np.ndarray), len(y), y.shape, y.ndim, np.size(y), y.nbytes
        facts += hasattr(y, "mask"), getattr(y, "ndim", None), str(y.dtype), np.iscomplexobj(y), y is np.asarray(y)
        return facts, y + 1

    fuses(function, data())
    agree(lambda x: (f"{x * 2}", (x * 2).strides, (x * 2).flags.owndata, (x * 2).tobytes(), (x * 2).base), data())


def test_code_that_reads_the_frame():
    def evaluate(text):
        return eval(text, None, dict(sys._getframe(1).f_locals))

    def function(x, tool):
        y = x * 2
        return y.shape, tool.evaluate("np.exp(-y) + y[0] * 2")

    agree(function, data(), type("Tool", (), {"evaluate": staticmethod(evaluate)}), tolerance=1)
    agree(lambda x: (x := x * 2, sorted(locals()), eval("x + 1")), data())


def test_other_code_that_writes_to_an_input():
    class Meddler:
        def __init__(self, x):
            self.x = x

        @property
        def value(self):
            self.x += 1
            return 1

        def __enter__(self):
            return self.value

        def __exit__(self, *_):
            self.x *= 2

        __bool__ = lambda self: bool(self.value)  # noqa: E731

    def function(x):
        meddler = Meddler(x)
        a = x * 2
        b = (x + 1) * meddler.value
        with meddler:
            c = x - 1
        d = x * 3
        e = x * 4 if meddler else 0
        f = x + 5
        x.sort()
        g = x + 6
        memoryview(x).cast("B")[:4] = bytes(4)
        h = x + 7
        np.random.default_rng(0).shuffle(x)
        return a, b, c, d, e, f, g, h

    agree(function, data())


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("kind", ["masked", "matrix", "complex", "swapped", "objects", "empty", "list"])
def test_other_values_are_not_touched(kind):
    x = data(shape=(200, 100))
    value = {
        "masked": lambda: np.ma.masked_less(x, 0),
        "matrix": lambda: x[:100].view(np.matrix),
        "complex": lambda: x * 1j,
        "swapped": lambda: x.astype(">f4"),
        "objects": lambda: x.astype(object),
        "empty": lambda: x[:0],
        "list": x.tolist,
    }[kind]()
    agree(lambda a, b: (np.abs(a) * 2, a * a, (b + 1) * a, a - b * 2), value, x[: len(value)])


def test_an_exception_has_the_plain_traceback_and_leaves_the_earlier_writes():
    def inner(x):
        return x * 2 + np.ones(5)

    def function(x):
        x += 1
        return inner(x - 1)

    def frames(function, x):
        with pytest.raises(ValueError, match="could not be broadcast") as caught:
            function(x)
        return [(each.name, each.lineno, each.line) for each in traceback.extract_tb(caught.tb)][-2:]

    x, y = data(), data()
    assert frames(actkit.fuse(function), x) == frames(function, y)
    assert_alike(x, y)


def test_a_caught_exception():
    def function(x):
        y = x * 2
        try:
            y = (y + 1).astype("no such type")
        except TypeError:
            y += 1
        finally:
            x -= y
        return y

    agree(function, data())


@pytest.mark.parametrize(
    "statement",
    [
        "x += 0.5",
        "x[...] = np.ones(5)",
        "x[x > 0] = np.ones(5)",
        "x + 300",
        "x[x > 0] = 300",
        "(x + 1).sum(axis=3)",
        "(x + 1).reshape(7)",
        "(x + 1)[1000]",
        "x ** -1",
        "np.broadcast_to(x + 1, x.shape)[...] = 1",
        "np.stack([x + 1, x[1:]])",
        "bool(x + 1)",
        "(x + 1) @ np.ones(4)",
        "np.add(x, 1, 2, 3)",
        "(x + 1).nothing",
        "x.shape(x + 1)",
        "np.clip(x, 3)",
        "x.clip(a_min=0, a_max=1)",
        "np.clip(x, None, None, min=3)",
        "np.sum(x=x + 1)",
        "np.round(x=x / 2)",
        "np.add(x, 1, x, out=None)",
        "np.add(x, 1, out=())",
        "np.add(x, 1, None, None)",
        "np.copyto([1, 2, 3], x.max((0, 1)))",
        "np.reshape(3.0, x)",
    ],
)
def test_numpys_own_errors(statement, tmp_path):
    function = compiled(f"def f(x):\n    {statement}\n", tmp_path / "wrong.py")
    assert agree(function, data("uint8"))[0].endswith("Error")


def test_errstate():
    def function(x, mode):
        y = x * 2
        with np.errstate(divide=mode):
            return y / 0 + 1

    assert agree(function, data(), "raise")[0] == "FloatingPointError"
    fuses(function, data(), "ignore")
    with np.errstate(invalid="raise"):
        assert agree(lambda x: np.sqrt(x) + 1, data())[0] == "FloatingPointError"


@pytest.mark.parametrize("message", ["", "divide by zero"])
def test_a_warning_that_is_an_error_is_raised_as_in_numpy(message):
    def guarded(x):
        try:
            return np.log(x * 2) + 1
        except RuntimeWarning:
            return "handled"

    def filtering(x):
        y = x * 2
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message, RuntimeWarning)
            return guarded(y)

    fused, zeros = actkit.fuse(guarded), np.zeros(20_000, np.float32)
    assert np.isneginf(fused(zeros)).all()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message)
        assert fused(zeros) == actkit.fuse(guarded)(zeros) == "handled"
        assert "makes a RuntimeWarning an error" in fused.explain(zeros)
    assert actkit.fuse(filtering)(zeros) == "handled"
    assert "pass 1:" in fused.explain(zeros)


def test_an_all_nan_slice_raises_where_warnings_are_errors():
    with warnings.catch_warnings(action="error"), np.errstate(all="ignore"), pytest.raises(RuntimeWarning):
        actkit.fuse(lambda x: np.nanmax(x * 2, 0))(np.full(SHAPE, np.nan))


@pytest.mark.parametrize("size", [10, 20_000])
def test_a_stacklevel_names_the_caller(size):
    def old(x):
        warnings.warn("old", DeprecationWarning, stacklevel=2)
        return x * 2 + 1

    for fused in (actkit.fuse(old), actkit.fuse(functools.partial(old))):
        for _ in range(12):  # through every stage of its trial
            with pytest.warns(DeprecationWarning) as caught:
                line = (fused(data(shape=size)), sys._getframe().f_lineno)[1]
            assert (caught[0].filename, caught[0].lineno) == (__file__, line)


def test_a_write_to_a_result_of_broadcast_arrays_gives_only_numpys_warning():
    def function(x):
        y, _ = np.broadcast_arrays(x, x[None])
        y += 1

    def warned(function):
        with warnings.catch_warnings(record=True, action="always") as caught:
            function(data())
        return [(each.category, each.lineno) for each in caught]

    assert warned(actkit.fuse(function)) == warned(function)


def test_warnings_and_logs_name_the_users_line(caplog):
    def inner(x):
        warnings.warn("old", DeprecationWarning, stacklevel=2)
        logging.getLogger().warning("here")
        return x + 1

    def function(x):
        return inner(x * 2)

    with pytest.warns(DeprecationWarning) as caught:
        actkit.fuse(function)(data())
    assert (caught[0].filename, caught[0].lineno) == (__file__, function.__code__.co_firstlineno + 1)
    assert (caplog.records[0].funcName, caplog.records[0].lineno) == ("inner", inner.__code__.co_firstlineno + 2)


def test_without_its_source_it_runs_plainly(tmp_path):
    function = eval("lambda x: x * 2 + 1")
    agree(function, data())
    assert "source" in actkit.fuse(function).explain(data())

    edited = compiled("def f(x):\n    return x * 2 + 1\n", path := tmp_path / "edited.py")
    path.write_text("def f(x):\n    return x * 3 + 1\n")
    assert_alike(actkit.fuse(edited)(data()), data() * 2 + 1)


def test_a_module_that_is_edited_and_reloaded(tmp_path):
    for gain in (2, 30):
        fuses(compiled(f"def f(x):\n    return x * {gain} + 1\n", tmp_path / "reloaded.py"), data())


def test_a_function_with_an_assert_in_a_test_file():
    def function(x, rank):
        assert x.ndim == rank, "of another rank"
        return x * 2 + 1

    fuses(function, data(), 3)
    assert agree(function, data(), 2)[0] == "AssertionError"


def test_a_helper_is_hooked_for_what_it_may_make(tmp_path):
    def embedded(ids):
        return np.tanh(table[ids] * 2 + 1)

    def loaded(path):
        return np.load(path) * 2 + 1

    table, ids = data(shape=(500, 384)), np.arange(2048) % 500
    np.save(path := str(tmp_path / "saved.npy"), data())
    for function, argument in [(embedded, ids), (lambda ids: embedded(ids), ids), (lambda path: loaded(path), path)]:
        agree(function, argument, tolerance=4)
        assert "pass 1:" in actkit.fuse(function).explain(argument)


def test_numpys_polynomials():
    polyval = np.polynomial.polynomial.polyval
    for function in (polyval, lambda x, c: polyval(x, c)):
        agree(function, data(), [1, 2, 3, 4])
        assert "pass 1:" in actkit.fuse(function).explain(data(), [1, 2, 3, 4])


def test_syntax_that_it_does_not_know_runs_plainly(monkeypatch):
    def function(x):
        return {1, 2}, x * 2 + 1

    monkeypatch.setattr(statements, "_KNOWN_SYNTAX", {*statements._KNOWN_SYNTAX} - {"Set"})
    agree(function, data())
    assert "syntax that actkit does not know (Set)" in actkit.fuse(function).explain(data())


@pytest.mark.skipif(sys.version_info < (3, 14), reason="template strings are new in Python 3.14")
def test_a_template_string_keeps_its_interpolations(tmp_path):
    agree(compiled("def f(x):\n    return t'{x.ndim} and {x * 2}'.values\n", tmp_path / "template.py"), data())


def test_an_attribute_is_the_wrapped_objects():
    class Gain:
        gain = 2

        def __call__(self, x):
            return x * self.gain + 1

    fused = actkit.fuse(Gain())
    fused.gain = 10
    assert fused.gain == fused.__wrapped__.gain == 10
    assert_alike(fused(data()), data() * 10 + 1)
    del fused.gain
    assert_alike(fused(data()), data() * 2 + 1)


def test_new_defaults_and_code_are_used():
    def function(x, gain=2):
        return x * gain + 1

    fused = actkit.fuse(function)
    fused(data())
    function.__defaults__ = (3,)
    assert_alike(fused(data()), data() * 3 + 1)
    function.__code__ = (lambda x, gain: x - gain).__code__
    assert_alike(fused(data()), data() - 3)


@pytest.mark.parametrize("use", ["w += 1; return r.sum()", "y = r * 2; w += 1; return y", "w[...] = r[::-1] * 2 + w"])
def test_two_mappings_of_one_file(use, tmp_path):
    function, found = compiled(f"def f(w, r):\n    {use}\n", tmp_path / "mappings.py"), []
    for at, each in enumerate((actkit.fuse(function), function)):
        np.save(path := tmp_path / f"{at}.npy", data(shape=20_000))
        writer, reader = (np.asarray(np.load(path, mmap_mode=mode)) for mode in ("r+", "r"))
        found.append((each(writer, reader), writer.copy()))
    assert_alike(*found)


@pytest.mark.parametrize(
    ("function", "name", "reason"),
    [
        (np.exp, "exp", "it is no Python function"),
        (lambda x: (yield x), "<lambda>", "it is a generator"),
        (functools.partial(lambda x: eval("x + 1")), "<lambda>", "it uses eval"),
        (lambda x: WITHOUT_SOURCE(x), "<lambda>", "its source is not at hand"),
        (lambda x: x * 1j, "<lambda>", "an operand is a complex (mul)"),
    ],
)
def test_explain_gives_the_true_reason(function, name, reason):
    assert actkit.fuse(function).explain(data()).startswith(f"fused: {name}\nunfused, because {reason}")


@pytest.mark.parametrize(
    ("index", "reason"),
    [
        (np.arange(400), "it {} by a sequence of indices"),
        (np.s_[:, [0, 2]], "it {} by a sequence of indices"),
        (np.s_[1, 2], "it {} single elements"),
        (np.s_[:, np.arange(50) < 9], "its mask is small, or covers neither"),
        (np.arange(20_000) < 900, "its mask is small, or covers neither"),
        (True, "its index is of a kind that is not fused"),
    ],
)
def test_explain_tells_the_kinds_of_index_apart(index, reason):
    def function(table):
        scaled = table * 2
        rows = scaled[index]
        scaled = table * 3
        scaled[index] = 0
        return rows, scaled

    account = actkit.fuse(function).explain(np.ones((50, 20_000)).T)
    reads, writes = (line for line in account.splitlines() if line.startswith("unfused"))
    assert reason.format("reads") in reads and reason.format("writes") in writes


def test_explain_lists_a_repeated_pass_once():
    def function(x):
        return [(x[at:] * 2).max() for at in range(30)]

    (heading,) = [line for line in actkit.fuse(function).explain(data()).splitlines() if line.startswith("pass")]
    assert heading.endswith(", run 30 times")


def test_small_arrays_are_not_deferred():
    assert affine.explain(np.ones(100)).splitlines()[1].startswith("no pass")


def test_another_backend_runs_it_plainly():
    with actkit.use_backend("array-api"):
        assert "does not compile" in actkit.fuse(affine).explain(data())
        assert_alike(affine(data()), data() * 2 + 1)


def test_explain_names_the_lines():
    def function(x):
        y = np.exp(x) * 2
        return np.sort(y) + x * 3

    lines = actkit.fuse(function).explain(data()).splitlines()
    assert [line.partition(":")[0] for line in lines if line[0] != " "] == [
        "fused",
        "pass 1",
        "unfused, because actkit does not know this function (sort)",
        "pass 2",
    ]
    assert lines[2].endswith(f"line {function.__code__.co_firstlineno + 1}: y = np.exp(x) * 2")


@pytest.mark.racing
def test_threads():
    def work(seed):
        x, start = data(seed=seed), barrier.wait()
        for step in range(20):
            assert_alike(fused(x, step + start), plain(x, step + start))

    def plain(x, by):
        y = x * by
        y[y < 0] = by
        return y - y.max()

    fused, barrier = actkit.fuse(plain), threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        [*pool.map(work, range(4))]


@pytest.mark.slow
def test_a_long_loop_is_bounded(counts):
    def function(x, steps):
        for step in range(steps):
            x = x * 3 + step % 5
        return x

    x = data("int32", 1 << 14)
    agree(function, x, 50_000)
    assert counts["loops"] <= 4
    assert peak_beyond_result(actkit.fuse(function), x, 5000) < 1 << 20
    assert not deferred.pending.arrays


@pytest.mark.slow
def test_ops_that_never_repeat_stop_being_compiled(counts):
    def function(x, choices):
        for choice in choices:
            x = x * 3 if choice else x + 1
        return x

    agree(function, data("int32", 1 << 14), data("bool", 20_000).tolist())
    assert counts["loops"] <= 50


def test_new_shapes_and_numbers_compile_nothing(counts):
    fused = actkit.fuse(lambda x, by: np.tanh(x * by) * x - by / 7)
    fused(data(shape=20_000), 1.5)
    before = counts["plans"]
    for step in range(1, 20):
        fused(data(shape=20_000 + step), step / 3)
    assert counts["plans"] == before > 0


def test_a_trace_error_points_to_fuse():
    with pytest.raises(actkit.TraceError, match=r"actkit\.fuse"):
        actkit.kernel(lambda x: np.asarray(x) + 1)(np.ones(SHAPE))


def test_a_comprehensions_variable_may_share_a_globals_name():
    fuses(lambda x: x * len([SHAPE for SHAPE in "ab"]) + SHAPE[0] + 1, data())
    fuses(lambda x: x * len([SHAPE for SHAPE in "ab"]) + SHAPE, data())


def test_a_loop_that_unpacks_an_array_sees_the_writes_to_it():
    def function(x):
        pixels, seen = [x[0, 0], x[0, 1]], []
        x += 1
        for red, _, _ in pixels:
            seen.append(red)
            x *= 2
        nested = [(0, pixels[0])]
        x -= 3
        return seen, [red for _, (red, _, _) in nested]

    agree(function, data())


def test_formatted_strings_and_assignment_expressions():
    def function(x, width):
        x += 1
        text = f"{x[0, 0]!r:>{width}} and {(x * 2).max():.{width // 10}f}", f"{x[0, 1]}", f"{width=}"
        return text, (y := x * 2) + y

    agree(function, data(), 50)


def test_truth_is_tested_once():
    def function(x):
        class Flag:
            def __bool__(self):
                tests.append(1)
                return False

        tests = []
        if Flag() and x.size:
            return None
        return tests, x * 2

    agree(function, data())


def test_a_file_is_read_after_the_writes_to_its_mapping(tmp_path):
    def function(x, path):
        x += 1
        return np.load(path)

    np.save(path := str(tmp_path / "mapped.npy"), data())
    assert_alike(actkit.fuse(function)(np.asarray(np.load(path, mmap_mode="r+")), path), data() + 1)


def test_a_pass_that_fails_leaves_nothing_for_the_next_call():
    def function(x, endless):
        y = x[:1, :1] * endless
        x += 1
        return y

    x = data(shape=(200, 200))
    with pytest.raises(MemoryError) as caught:  # its traceback keeps the deferred array alive
        actkit.fuse(function)(x, np.broadcast_to(np.float32(1), (2**29, 2**29)))
    x[...] = 0
    fuses(lambda x: x * 2 + 1, data())
    assert caught.tb and not x.any() and not deferred.pending.ready


def test_the_environment_can_turn_it_off(tmp_path):
    source = """
        import sys, numpy as np, actkit

        @actkit.fuse
        def chain(x):
            return np.exp(x * 2) + 1

        x = np.linspace(-4, 4, 1 << 18, dtype=np.float32)
        assert (chain(x) == chain.__wrapped__(x)).all() and "llvmlite" not in sys.modules
        print(chain.explain(x))
    """
    assert run_python(tmp_path, source, ACTKIT_FUSE="off").endswith("ACTKIT_FUSE is off")
