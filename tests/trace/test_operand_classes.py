"""Type tests and methods in a formula go by the class of the real argument."""

import builtins
import contextlib
import cProfile
import functools
import io
import logging
import operator
import pprint
import sys
import warnings
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Protocol, SupportsFloat, runtime_checkable

import numpy as np
import pytest
from array_api_compat import is_numpy_array, is_torch_array

import actkit
from actkit.trace.tracer import Tracer
from tests.arrays import assert_same

X, HOLED = (
    np.float32([1, 2, 4]),
    np.array([[1, np.nan, np.nan], [np.nan, 0, np.nan], [3, 0, np.nan], [8, np.nan, np.nan]]),
)


def answer(test, *args):
    """What a type test gives within a kernel, on its first call and on later ones."""
    kernel = actkit.kernel(lambda x, /, *others: x * 0 + bool(test(x, *others)))
    (found,) = {float(kernel(*args).max()) for _ in range(3)}
    return bool(found)


def test_isinstance_answers_as_for_the_argument(backend):
    x = backend.array(X)
    for kind in (np.ndarray, type(x), float, (list, tuple)):
        kernel = actkit.kernel(lambda x, kind: x * 2 if isinstance(x, kind) else x, static=["kind"])
        assert_same(backend.numpy(kernel(x, kind)), X * (1 + isinstance(x, kind)))


@functools.singledispatch
def is_array(x):
    return False


is_array.register(np.ndarray, lambda x: True)


def matches(x):
    match x:
        case np.ndarray():
            return True


def asserts(x):
    assert isinstance(x * 2, np.ndarray) and not isinstance(x, list)
    return True


class Holder:
    def __init__(self, x):
        self.x, self.mode = x, None

    @property
    def computed(self):
        return self.x

    def has_array(self):
        return type(self.x) is np.ndarray

    def has_array_after(self, x):
        self.mode = x
        return type(self.mode) is np.ndarray


is_a, SENTINEL = isinstance, object()
TESTS = {
    "computed": lambda x: isinstance(np.exp(x if x.ndim else -x), np.ndarray),
    "a total": lambda x: isinstance(x.sum(), np.ndarray),
    "a total is a scalar": lambda x: isinstance(x.sum(), np.float32) and np.isscalar(x.sum()),
    "isscalar": np.isscalar,
    "iterable": np.iterable,
    "abstract": lambda x: isinstance(x, Iterable),
    "the attribute": lambda x: x.__class__ is np.ndarray,
    "singledispatch": is_array,
    "match": matches,
    "assert": asserts,
    "an alias": lambda x: is_a(x, np.ndarray),
    "a default": lambda x, test=isinstance: test(x, np.ndarray),
    "passed on": lambda x: all(map(isinstance, [x], [np.ndarray])),
    "from its module": lambda x: builtins.isinstance(x, np.ndarray),
    "another library": is_torch_array,
    "an attribute of both": lambda x: hasattr(x, "shape"),
    "an attribute of neither": lambda x: hasattr(x, "iloc") or getattr(x, "values", None),
    "identities of other things": lambda x, unset=SENTINEL: x is not unset and x.dtype.type is np.float32,
    "the type of a dtype": lambda x: type(x.dtype) is np.dtypes.Float32DType and x.dtype.type(2),
    "the type of a tuple": lambda x: (lambda *parts: type(parts) is tuple)(x),
    "the type of a holder": lambda x: (lambda held: type(held) is Holder and type(held.mode) is not str)(Holder(x)),
    "the type of a shape": lambda x: type(x.shape) is tuple and type(x.ndim + 1) is int,
    "the class of classes": lambda x: isinstance(x, type),
    "types of other things": lambda x: set(map(type, (x.ndim, 2))) == {int},
}


@pytest.mark.filterwarnings("ignore::actkit.TraceWarning")
@pytest.mark.parametrize("name", TESTS)
def test_every_form_of_type_test(name):
    assert answer(TESTS[name], X) == bool(TESTS[name](X))


@pytest.mark.filterwarnings("ignore::actkit.TraceWarning")
def test_one_kernel_tells_classes_of_one_signature_apart(tmp_path):
    mapped = np.memmap(tmp_path / "data", np.float64, "w+", shape=3)
    kinds = [np.memmap, np.ndarray, list, tuple]
    kernel = actkit.kernel(lambda x, /, p: x * 0 + [isinstance(p, kind) for kind in kinds].index(True))
    for given in [np.zeros(3), mapped, [0.0] * 3, (0.0,) * 3] * 3:
        assert kernel(X, given)[0] == [isinstance(given, kind) for kind in kinds].index(True)


def test_a_number_has_no_length_and_refuses_an_abstract_test():
    assert not answer(lambda x, k: hasattr(k, "__len__") or np.iterable(k), X, 2.0)
    assert answer(lambda x, k: hasattr(k, "__len__"), X, [2.0])
    with pytest.raises(actkit.TraceError, match=r"np.ndim\(x\) > 0"):
        answer(lambda x, k: isinstance(k, Iterable), X, 2.0)


@runtime_checkable
class Shaped(Protocol):
    shape: tuple


def has_a_shape(x):
    try:
        return x.shape is not None
    except AttributeError:
        return False


ATTRIBUTE_TESTS = {
    "hasattr": lambda k: hasattr(k, "shape"),
    "a held value": lambda k: hasattr(Holder(k).x, "dtype"),
    "a computed name": lambda k: any(hasattr(k, name) for name in ("astype", "__array__")),
    "a special method": lambda k: hasattr(k, "__iter__"),
    "the stand-in's own": lambda k: hasattr(k, "axes") or hasattr(k, "scalar"),
    "a default": lambda k: getattr(k, "ndim", None) is None,
    "a handler": has_a_shape,
}


@pytest.mark.filterwarnings("ignore::actkit.TraceWarning")
@pytest.mark.parametrize("name", ATTRIBUTE_TESTS)
def test_a_test_of_an_attribute_answers_as_for_the_argument(name):
    test = ATTRIBUTE_TESTS[name]
    kernel = actkit.kernel(lambda x, /, k: x * 0 + test(k))
    for given in (2.0, X, [1.0, 2, 3], 2, np.float32(2), 2.0):
        assert kernel(X, given)[0] == test(given)
    assert "__getattribute__" not in vars(Tracer)  # it would slow every later trace


def test_a_list_has_the_methods_of_an_array_unless_that_is_tested():
    assert_same(actkit.kernel(lambda x, /, w, name: x * getattr(w, name)())(X, [1.0, 3], "mean"), X * 2)


@pytest.mark.filterwarnings("ignore::actkit.TraceWarning")
def test_a_protocol_answers_as_for_the_argument_or_is_refused():
    assert answer(lambda x: isinstance(x, Shaped), X)
    with pytest.raises(actkit.TraceError, match="Shaped") if sys.version_info >= (3, 12) else contextlib.nullcontext():
        assert not answer(lambda x, k: isinstance(k, Shaped), X, 2.0)


def test_a_formula_may_catch_what_the_argument_would_raise_too():
    assert not answer(lambda x, k: tries(len)(k) or tries(iter)(k), X, 2.0)
    assert not answer(matches_items, X)


def test_a_call_of_type_is_refused_unless_it_is_for_a_message():
    def checked(x, /, mode):
        if type(mode) is not str:
            raise TypeError(f"{type(x)} with {mode}")
        return x

    assert_same(actkit.kernel(checked)(X, "any"), X)
    with pytest.raises(actkit.TraceError, match=r"write isinstance\(x, "):
        actkit.kernel(lambda x: x * 2 if type(x) is np.ndarray else x)(X)


def asks_of_a_variable(x):
    y = x * 2
    return type(y) is np.ndarray


def catches_errors(x):
    try:
        return type(x) is np.ndarray
    except TypeError:
        return False


def tries(function):
    def test(x):
        try:
            function(x)
        except TypeError:
            return False
        return True

    return test


def matches_items(x):
    match x:
        case float():
            return False
        case (_, _, _):
            return True


def refuses(x):
    raise TypeError(type(x).__name__)


def reads_an_error(x):
    try:
        refuses(x)
    except TypeError as error:
        return str(error) == "ndarray"


def reads_its_own_error(x):
    try:
        raise TypeError(type(x).__name__)
    except TypeError as error:
        return str(error) == "ndarray"


def overflows(x):
    try:
        with np.errstate(over="raise"):
            return np.exp(x * 1000) is None
    except FloatingPointError:
        return True


ALIASES = SimpleNamespace(is_a=isinstance, has=hasattr, get=getattr)
UNANSWERED = {
    "a caught error": (reads_an_error, X),
    "an error in a try": (reads_its_own_error, X),
    "isinstance as an attribute": (lambda x: ALIASES.is_a(x, np.ndarray), X),
    "hasattr as an attribute": (lambda k: ALIASES.has(k, "shape"), 2.0),
    "getattr as an attribute": (lambda k: ALIASES.get(k, "ndim", None), 2.0),
    "the class by name": (lambda x: operator.attrgetter("__class__")(x) is np.ndarray, X),
    "dir": (lambda x: "T" in dir(x), X),
    "dir of a number": (lambda k: "shape" in dir(k), 2.0),
    "the identity of a number": (lambda k: k is np.nan, np.nan),
    "the identity of an array": (lambda x: x is X, X),
    "a floating-point error": (overflows, X),
    "a size in memory": (lambda x: sys.getsizeof(x) > 100, X),
    "a helper": (lambda x: type(x) is np.ndarray, X),
    "a variable": (asks_of_a_variable, X),
    "an expression": (lambda x: type(x * 2) is np.ndarray, X),
    "a name": (lambda x: type(x).__name__ == "ndarray", X),
    "a name in a key": (lambda x: f"{type(x).__name__}s" == "ndarrays", X),
    "a loop": (lambda *args: all(type(x) is np.ndarray for x in args), X),
    "an item": (lambda *args: type(args[0]) is np.ndarray, X),
    "an attribute": (lambda x: Holder(x).has_array(), X),
    "an assigned attribute": (lambda x: Holder(None).has_array_after(x), X),
    "a property": (lambda x: (lambda held: type(held.computed) is np.ndarray)(Holder(x)), X),
    "a dict": (lambda x: (lambda **named: type(named["x"]) is np.ndarray)(x=x), X),
    "a result": (lambda x: (lambda get: type(get()) is np.ndarray)(lambda: x), X),
    "beside a length": (lambda x: type(x / x.size) is np.ndarray, X),
    "a length": (lambda x: type(x.shape[0]) is int, X),
    "a map": (lambda *args: np.ndarray in map(type, args), X),
    "a key": (lambda *args: sorted(args, key=type), X),
    "a length in a try": (tries(len), X),
    "a conversion in a try": (tries(float), 2.0),
    "unpacking in a try": (tries(lambda x: [*x]), [1.0, 2, 3]),
    "an unknown function in a try": (tries(lambda x: np.median(x)), X),
    "a sequence pattern": (matches_items, (1.0, 2, 3)),
    "a handler": (catches_errors, X),
    "an open formula": (lambda x: np.random.default_rng().random() < 2 and type(x) is np.ndarray, X),
    "array-api-compat": (lambda x: is_numpy_array(x + 1), X),
    "an attribute of the argument": (lambda x: hasattr(x, "flags"), X),
    "a special one": (lambda x: hasattr(x, "__array_interface__"), X),
    "a default": (lambda x: getattr(x, "itemsize", 0), X),
}


@pytest.mark.parametrize("name", UNANSWERED)
def test_a_test_that_would_see_the_stand_in_is_refused(name):
    test, given = UNANSWERED[name]
    with pytest.raises(actkit.TraceError) as caught:
        actkit.kernel(lambda x, /, y: x * 2 if test(y) else x)(X, given)
    assert __file__ in str(caught.value) and sys.getprofile() is None


@pytest.mark.filterwarnings("ignore::actkit.TraceWarning")
@pytest.mark.parametrize("call", ["pd.api.types.is_scalar(a)", "is_whole(a)", "1 if types.is_float(a) else 0"])
def test_pandas_tests_of_a_number_are_refused(call):
    pd = pytest.importorskip("pandas")
    test = eval(f"lambda a: {call}", {"pd": pd, "types": pd.api.types, "is_whole": pd.api.types.is_integer})
    assert not answer(test, X)
    with pytest.raises(actkit.TraceError, match="would not recognise a stand-in"):
        answer(lambda x, a: test(a), X, 2)


@pytest.mark.filterwarnings("ignore::actkit.TraceWarning")
def test_pandas_cannot_take_a_nan_for_a_number():
    pd = pytest.importorskip("pandas")
    with pytest.raises(actkit.TraceError):
        actkit.kernel(lambda a: np.where(pd.isna(a), 0, a))(np.nan)


@pytest.mark.parametrize("name", ["a helper", "a variable", "array-api-compat"])
def test_type_tests_are_refused_under_a_profiler_too(name):
    test, calls, tracing = UNANSWERED[name][0], [], sys.gettrace()
    kernel = actkit.kernel(lambda x: x * 2 if test(x) else x)
    with cProfile.Profile(), pytest.raises(actkit.TraceError):
        kernel(X)
    sys.setprofile(profiler := lambda frame, *_: calls.append(frame.f_code))
    try:
        with pytest.raises(actkit.TraceError):
            kernel(X)
        assert sys.getprofile() is profiler and sys.gettrace() is tracing and test.__code__ in calls
    finally:
        sys.setprofile(None)


def test_a_table_needs_an_axis_within_a_kernel_too():
    table = pytest.importorskip("pandas").DataFrame({"age": [20.0, 40], "pay": [1e3, 3e3]})
    for given in (table, table.astype({"age": "int16"})):
        with pytest.raises(TypeError, match="pass axis=0"):
            actkit.kernel(lambda t: actkit.standardize(t + 1))(given)
        assert actkit.kernel(lambda t: actkit.standardize(t, axis=0))(given)["pay"].tolist() == [-1, 1]
    assert actkit.kernel(lambda t: actkit.standardize(t.mean(0)))(table).tolist() == [-1, 1]


@pytest.mark.slow
def test_torchs_pair_of_values_and_indices_is_refused():
    x = pytest.importorskip("torch").ones(2, 2)
    returned = lambda x: x.max(1), lambda x: (x, x.min(axis=0, keepdims=True)), lambda x, axis=1: x.max(axis)
    for formula in (lambda x: x.max(1)[0], lambda x: tuple(x.min(1)), *returned):
        with pytest.raises(actkit.TraceError, match="the values alone"):
            actkit.kernel(formula)(x)
    for formula in (lambda x: np.max(x, 1), lambda x: x.max(), lambda x: x.max((0, 1)), lambda x: x / x.max(0)):
        assert (actkit.kernel(formula)(x) == 1).all()
    for formula in (lambda x: x.max(1).values, lambda x: x * is_torch_array(x), lambda x: x * hasattr(x, "detach")):
        with pytest.raises(actkit.TraceError):
            actkit.kernel(formula)(x)


@pytest.mark.filterwarnings("ignore::actkit.TraceWarning")
def test_containers_and_images_answer_as_themselves():
    pd, xr, image = (pytest.importorskip(name) for name in ("pandas", "xarray", "PIL.Image"))
    mixed = pd.DataFrame({"a": X, "b": [1, 2, 3]})
    given = [pd.Series(X), mixed, xr.DataArray(X), np.ma.masked_equal(X, 2), image.new("L", (2, 2)), X]
    kinds = [*map(type, given)]
    kernel = actkit.kernel(lambda x: x * 0 + [isinstance(x, kind) for kind in kinds].index(True))
    for _ in range(3):
        assert [np.asarray(kernel(x)).flat[0] for x in given] == [*range(len(given))]
    assert answer(lambda x: isinstance(x + 1, pd.Series) and isinstance(np.where(x > 0, x, 0), np.ndarray), given[0])


@pytest.mark.slow
def test_tensors_answer_as_tensors_but_never_to_c_code():
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    for x in (torch.ones(3), torch.nn.Parameter(torch.ones(3))):
        with torch.no_grad():
            assert answer(lambda x: torch.is_tensor(x) and not isinstance(x * 2, torch.nn.Parameter), x)
        for function in (torch.as_tensor, torch.tensor, torch.exp, x.add, x.__mul__):
            with pytest.raises((TypeError, ValueError, RuntimeError)):
                actkit.kernel(lambda x, f: f(x if isinstance(x, torch.Tensor) else 0), static=["f"])(x, function)
    assert not answer(torch.is_tensor, X)
    doubled = actkit.kernel(lambda x: x * 2 if isinstance(x, jax.Array) else x)
    for run in (doubled, jax.jit(doubled)):
        assert run(jax.numpy.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64"])
def test_torch_gives_the_limits_of_a_tensors_dtype(name):
    torch = pytest.importorskip("torch")
    x, finfo = torch.zeros(2, dtype=getattr(torch, name)), torch.finfo

    def formula(x, n):
        return x + torch.finfo(x.dtype).eps * torch.iinfo(n.dtype).max * (finfo((x + 1).dtype).bits // 16)

    def through_variable(x):
        dtype = x.dtype
        return x + torch.finfo(dtype).eps

    n = torch.zeros(2, dtype=torch.int8)
    assert torch.equal(actkit.kernel(formula)(x, n), formula(x, n))
    with pytest.raises(actkit.TraceError, match=r"write torch.finfo\(x.dtype\) in one expression"):
        actkit.kernel(through_variable)(x)


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e5m2", "int16", "complex64"])
def test_a_tensors_dtype_equals_both_torchs_and_numpys(name):
    torch = pytest.importorskip("torch")
    own, other = getattr(torch, name), torch.float16

    def formula(x):
        xp, kept = x.__array_namespace__(), x.dtype
        assert x.dtype == own and own == x.dtype and x.dtype != other and x.dtype is own and x.dtype is not other
        assert kept in (other, own) and kept in {own} and kept == x.dtype and kept.is_complex == own.is_complex
        is_numpys = x.dtype.type is np.dtype(name).type  # pytest would take this apart within an assertion
        assert is_numpys
        assert kept == name and kept != np.float16 and np.dtype(name) == kept and str(kept) == str(own)
        assert np.issubdtype(kept, np.integer) == (kept.kind == "i") and np.result_type(kept) == name
        assert name != "float32" or (xp.isdtype(kept, "real floating") and np.finfo(kept).bits == 32)
        return (abs(x) + 0.5).astype(x.real.dtype).astype(np.float32)

    assert actkit.kernel(formula)(torch.ones(1).to(own)).tolist() == [1 if name == "int16" else 1.5]


def test_a_columns_dtype_equals_that_of_polars():
    pl = pytest.importorskip("polars")
    scaled = actkit.kernel(lambda x: x / 2 if x.dtype == pl.UInt8 and x.dtype == np.uint8 else x)
    with pytest.warns(actkit.TraceWarning, match="UInt8"):
        assert [scaled(pl.Series([4], dtype=each)).item() for each in (pl.UInt8, pl.Int8)] == [2, 4]


def test_a_gradient_takes_the_same_branch():
    assert_same(actkit.vjp(actkit.kernel(lambda x: x * 2 if isinstance(x, np.ndarray) else x))(1.0, X), X * 0 + 2)


METHODS = {
    **{
        name: lambda x, name=name: getattr(x, name)(axis=0)
        for name in ("sum", "prod", "mean", "min", "max", "any", "all")
    },
    "std": lambda x: x.std(axis=0, ddof=1),
    "var": lambda x: (x * 2).var(axis=0, ddof=0),
    "skipna=False": lambda x: x.mean(axis=0, skipna=False),
    "NumPy's false": lambda x: x.sum(axis=0, skipna=np.False_),
    "a total is a number": lambda x: (x.sum(axis=0).sum(axis=0) * np.array([1, np.nan])).max(),
    "np.mean": lambda x: np.mean(x, axis=0),
    "np.amax": lambda x: np.amax(x, axis=0),
    "a plain array": lambda x: np.where(x > 2, 0, x).mean(0),
    "crossed bounds": lambda x: x.clip(4, 2),
    "a NaN bound": lambda x: np.clip(x, np.nan, 2),
}


@pytest.mark.parametrize("name", METHODS)
def test_a_method_means_what_it_does_in_pandas(name):
    pd = pytest.importorskip("pandas")
    formula = METHODS[name]
    kernel, table = actkit.kernel(lambda x: formula(x)), pd.DataFrame(HOLED)
    for x in (HOLED, table, table.astype({0: "float32"}), table[0], table):
        if name not in ("skipna=False", "NumPy's false") or x is not HOLED:
            np.testing.assert_allclose(np.asarray(kernel(x), float), np.asarray(formula(x), float), rtol=1e-6)


def test_a_series_is_centred_past_its_nan():
    pd = pytest.importorskip("pandas")
    centred, x = actkit.kernel(lambda x: x - x.mean()), np.float32([1, np.nan, 3])
    for _ in range(3):
        assert_same(centred(pd.Series(x)).to_numpy(), np.float32([-1, np.nan, 1]))
        assert np.isnan(centred(x)).all()
    assert actkit.kernel(lambda x: (x.argmax(), np.argmin(x)))(pd.Series(x)) == (2, 0)
    position = actkit.kernel(lambda x: x.argmax(0))
    assert_same(position(pd.DataFrame(HOLED[:, :2])).to_numpy(), np.int64([3, 1]))
    assert_same(position(pd.DataFrame(HOLED), dtype="float64").to_numpy(), np.float64([3, 1, np.nan]))
    for given in (pd.DataFrame(HOLED), pd.DataFrame(HOLED).astype({0: "float32"}), pd.Series([np.nan])):
        with pytest.raises(ValueError, match="NaN alone"):
            position(given)
    assert np.isnan(actkit.kernel(lambda x: actkit.standardize(x))(pd.Series(x))).all()


def test_a_function_converts_an_argument_that_lacks_its_method():
    table = pytest.importorskip("pandas").DataFrame(HOLED)
    assert actkit.kernel(lambda x: np.argmax(x, axis=1))(table).tolist() == np.argmax(table, axis=1).tolist()
    x = pytest.importorskip("xarray").DataArray(HOLED)
    assert actkit.kernel(lambda x: np.real(x).mean())(x) == np.real(x).mean()


@pytest.mark.parametrize("formula", [lambda x: np.ma.filled(x, 0), lambda x: x + np.ma.is_masked(x)])
def test_a_function_that_would_miss_the_mask_is_refused(formula):
    assert_same(actkit.kernel(formula)(X), X)
    with pytest.raises(actkit.TraceError, match="cannot see the mask"):
        actkit.kernel(formula)(np.ma.masked_equal(X, 2))


def test_polars_has_its_own_clip_and_width():
    pl = pytest.importorskip("polars")
    column = pl.Series([1.0, np.nan, 3, 5])
    for formula in (lambda x: x.clip(np.nan, 4), lambda x: x.clip(4, 2), lambda x: np.clip(x, np.nan, 4)):
        np.testing.assert_equal(np.asarray(actkit.kernel(formula)(column)), np.asarray(formula(column)))
    with pytest.raises(actkit.TraceError, match="width"):
        actkit.kernel(lambda x: x / x.width)(pl.DataFrame(HOLED))


def test_xarray_skips_nan_and_polars_does_in_its_extremes():
    xr, pl = pytest.importorskip("xarray"), pytest.importorskip("polars")
    x = xr.DataArray(HOLED[:, :2], dims=("t", "y"))
    for given in (x, x.chunk(2)):
        for result, true in zip(actkit.kernel(lambda x: (x.mean(0), x.std()))(given), (x.mean("t"), x.std())):
            xr.testing.assert_allclose(result, true)
    column = pl.Series(HOLED[:, 0])
    for formula in (lambda x: x.max(), lambda x: x.min(), lambda x: x.mean()):
        np.testing.assert_equal(actkit.kernel(formula)(column), formula(column))


@pytest.mark.parametrize("compare", [operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge])
def test_polars_orders_nan_after_every_number(compare):
    pl = pytest.importorskip("polars")
    a, b = pl.Series([np.nan, np.nan, 1, 2, np.inf]), pl.Series([np.nan, 1, np.nan, 2, np.nan])
    kernel = actkit.kernel(lambda x, y: compare(x, y))
    for x, y in ((a, b), (a, 1), (1.5, a), (a, np.nan), (pl.Series([1, 2, 3, 4, 5]), b)):
        assert kernel(x, y).to_list() == compare(x, y).to_list()
    assert_same(kernel(a.to_numpy(), b.to_numpy()), compare(a.to_numpy(), b.to_numpy()))
    assert_same(actkit.kernel(lambda x: actkit.hardshrink(x))(a).to_numpy(), actkit.hardshrink(a.to_numpy()))


@pytest.mark.parametrize(
    ("advice", "wrong", "mended", "true"),
    [
        (r"write .mean\(axis=0\)", lambda t: t.mean(), lambda t: t.mean(axis=0), np.nanmean(HOLED[:, :2], 0)),
        (r"or .max\(axis=None\)", lambda t: (t * 2).max(), lambda t: (t * 2).max(axis=None), 16),
        ("pass ddof=0", lambda t: t.std(0), lambda t: t.std(0, ddof=0), np.nanstd(HOLED[:, :2], 0)),
        ("or ddof=1", lambda t: t.var(0), lambda t: t.var(0, ddof=1), np.nanvar(HOLED[:, :2], 0, ddof=1)),
    ],
)
def test_a_default_that_differs_is_refused(advice, wrong, mended, true):
    table, kernel = pytest.importorskip("pandas").DataFrame(HOLED[:, :2]), actkit.kernel(wrong)
    kernel(HOLED), kernel(HOLED)
    for given in (table, table.astype({0: "float32"})):
        with pytest.raises(actkit.TraceError, match=advice) as caught:
            kernel(given)
        assert __file__ in str(caught.value)
        np.testing.assert_allclose(actkit.kernel(mended)(given), true, rtol=1e-6)


def test_a_numpy_parameter_keeps_numpys_methods():
    table = pytest.importorskip("pandas").DataFrame(np.ones((2, 3)))
    np.testing.assert_allclose(actkit.kernel(lambda t, /, w: t * w.std())(table, X).iloc[0], X.std(), rtol=1e-6)


@pytest.mark.slow
def test_torchs_default_deviation_is_refused():
    torch = pytest.importorskip("torch")
    for x in (torch.tensor(X), torch.tensor(X, requires_grad=True)):
        with pytest.raises(actkit.TraceError, match="ddof=1"):
            actkit.kernel(lambda t: t / t.std())(x)
        assert torch.allclose(actkit.kernel(lambda t: t / t.std(correction=1))(x), x / x.std())


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_matrix_keeps_its_axes_and_refuses_its_product():
    m = np.matrix([[1.0, 2], [4, 8]])
    for formula in (lambda m: m - m.mean(1), lambda m: np.multiply(m, m) * 2, lambda m: m / np.nansum(m, axis=1)):
        assert_same(actkit.kernel(formula)(m), formula(m))
    assert_same(actkit.kernel(lambda m: actkit.silu(m))(m), actkit.silu(m))
    for formula in (lambda m: m * m, lambda m: m**2):
        with pytest.raises(actkit.TraceError, match=r"np.multiply"):
            actkit.kernel(formula)(m)


def array_of(library):
    module = pytest.importorskip(library)
    return (module.Series if library in ("pandas", "polars") else module.asarray)(X.copy())


def adds_to(make):
    def formula(x):
        y = h = make(x)
        h += 1
        return h * y

    return formula


converting = actkit.kernel(lambda x: np.where(x > 1, np.sqrt(x), 0))
ADDED_TO = {
    "an argument": lambda x: x,
    "a ufunc's result": lambda x: np.sqrt(x),
    "a converted array": lambda x: np.where(x > 1, x, 0),
    "an operator of NumPy's scalar": lambda x: np.float64(2) * x,
    "a built-in's result": lambda x: actkit.silu(x),
    "a kernel's result": lambda x: converting(x),
    "a total": lambda x: x.sum(),
}


@pytest.mark.parametrize("library", ["numpy", "jax.numpy", "dask.array", "polars", "pandas", "torch"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ADDED_TO)
def test_an_augmented_assignment_is_in_place_only_where_the_librarys_is(library, name):
    formula = adds_to(ADDED_TO[name])
    found = actkit.kernel(formula)(array_of(library))
    np.testing.assert_allclose(np.asarray(found), np.asarray(formula(array_of(library))), rtol=1e-6)


def test_an_augmented_assignment_on_jax_keeps_its_types_and_gradients():
    jax, x = pytest.importorskip("jax"), array_of("jax.numpy")

    def scaled(x, /, by, kind):
        y = x.astype(kind)
        y *= by
        return y

    for by, dtype in ((2, "int16"), (0.5, "int16"), (0.5, "float16"), (x / 3, "float16"), (x > 1, "int32")):
        assert_same(np.asarray(actkit.kernel(scaled)(x, by, dtype)), np.asarray(scaled(x, by, dtype)))
    kernel = actkit.kernel(adds_to(lambda x: x))
    assert jax.jit(kernel)(x).tolist() == [2, 6, 20]
    assert jax.grad(lambda x: kernel(x).sum())(x).tolist() == [3, 5, 9]


def test_dask_has_no_views():
    def formula(x):
        column = x[:, None]
        x[x > 1] = 0
        return column * 1

    assert_same(actkit.kernel(formula)(array_of("dask.array")).compute(), X[:, None])


def test_a_selection_has_its_own_rank():
    def formula(x, mask):
        y = x.copy()
        y[mask] = x[mask] * x[mask].ndim + np.ndim(-x[mask]) * 10 + x[mask][x[mask] > 2].ndim * 100
        return y

    x = np.arange(8.0).reshape(2, 2, 2)
    for mask in (x > 1, x[..., 0] > 1, x[:, 0, 0] > 1):
        assert_same(actkit.kernel(formula)(x, mask), formula(x, mask))


def lies_on(device, expected):
    return device == expected and type(device) is type(expected)


@pytest.mark.filterwarnings("ignore::actkit.TraceWarning")
@pytest.mark.parametrize("library", ["numpy", "jax.numpy", "torch", "array_api_strict"])
def test_a_device_is_that_of_the_argument(library):
    x, ones = array_of(library), pytest.importorskip(library).ones
    own = x.device
    kernel = actkit.kernel(lambda y: y * lies_on(device=(y + 1).device, expected=own) * ones(3, device=y.device))
    assert np.asarray(kernel(x)).tolist() == X.tolist()
    assert answer(lambda y, w: w.device == "cpu", X, X)


def test_each_device_has_a_trace_of_its_own():
    xp, torch = pytest.importorskip("array_api_strict"), pytest.importorskip("torch")
    kernel = actkit.kernel(lambda x: x * 2 if "device1" in str(x.device) else x)
    for name, factor in [("CPU_DEVICE", 1), ("device1", 2), ("device2", 1)] * 2:
        assert float(kernel(xp.ones(1, device=xp.Device(name)))[0]) == factor
    kernel = actkit.kernel(lambda x: x > 0 if x.device.type == "cpu" else x)
    for name, dtype in [("cpu", torch.bool), ("meta", torch.float32)] * 2:
        assert kernel(torch.ones(1, device=name)).dtype == dtype


LOG, MODULES = logging.getLogger(__name__), {"io": io, "pprint": pprint, "warnings": warnings}


class Notes:
    """Some of its methods have the names of a logger's, and keep what they are given."""

    log = LOG

    def info(self, text):
        self.last = text

    def debug(self, text):
        self.log.info(text)

    def write(self, text):
        self.last = text if text.strip() else self.last


NOTES = Notes()


def require(condition, message):
    if not condition:
        raise ValueError(message)


def show(text):
    if LOG.name:
        print(text)


def described(a):
    return f"{a} is", str(a) == "2"


def formula_of(body):
    """From its source, since pytest would rewrite an `assert`."""
    body = body.replace("; ", "\n    ")
    notes = "notes = Notes()" if "notes" in body else ""
    exec(f"def formula(x, a):\n    keys = []\n    {notes}\n    {body}", globals() | MODULES, found := {})
    return found["formula"]


READING = [
    "return str(a) == '2'",
    "return repr(x.shape) == '(3,)'",
    "return f'{a + 1:d}' == '3'",
    "return len(str(x.max())) == 3",
    "return pprint.pformat(a) == '2'",
    "key = f'level {a}'; print(key); return key == 'level 2'",
    "key = f'{a}'; print(key); return (lambda: key == '2')()",
    "text = key = f'{a}'; print(text); return key == '2'",
    "text, key = 'a', f'{a}'; print(text); return key == '2'",
    "text = notes.last = f'{a}'; print(text); return notes.last == '2'",
    "print(key := str(a)); return key == '2'",
    "text, is_two = described(a); print(text); return is_two",
    "for digit in str(a):\n        print(digit)\n        keys += [0]; return len(keys) == 1",
    "notes.info(f'{a}'); return notes.last == '2'",
    "_ = notes.info(f'{a}'); return notes.last == '2'",
    "print = keys.append; print(str(a)); return keys == ['2']",
    "get = lambda: keys; get().append(str(a)); return keys == ['2']",
    "def step(): keys.append(str(a)); step(); return keys == ['2']",
    "LOG.info('done') if str(a) == '3' else keys.append(0); return keys",
    "return sys.stdout.write(str(a)) == 1",
    "assert str(a) != 'nan'; return True",
    "print(a, file=(file := io.StringIO())); return file.getvalue() == '2\\n'",
    "print(*[a], file=notes); return notes.last == '2'",
    "print(a, **dict(file=notes)); return notes.last == '2'",
    "print(f'{a}' == '2' and keys.append(0)); return keys",
    "print(keys.append(0) if f'{a}' == '2' else 0); return keys",
    "print(a, file=notes); return notes.last == '2'",
    "with contextlib.redirect_stdout(io.StringIO()) as file: print(a); return '2' in file.getvalue()",
    "with warnings.catch_warnings(record=True, action='always') as seen: warnings.warn(f'{a}'); return seen",
    "try: raise ValueError(f'{a}')\n    except ValueError as error: return str(error) == '2'",
    "try: require(False, f'{a}')\n    except ValueError as error: return str(error) == '2'",
    "try: warnings.warn(f'{a}')\n    except Warning as error: return str(error) == '2'",
    "print(keys.append(str(a))); return keys == ['2']",
    "print(keys.extend(map(str, [a]))); return keys == ['2']",
    "print(notes.info(f'{a}')); return notes.last == '2'",
    "print(text := f'{a}'); return text + '!' == '2!'",
]


@pytest.mark.filterwarnings("ignore::actkit.TraceWarning")
@pytest.mark.parametrize("body", READING)
def test_the_text_of_a_traced_value_cannot_choose_a_branch(body):
    assert formula_of(body)(X, 2)
    with pytest.raises(actkit.TraceError, match=r"text of a traced value.*static"):
        answer(formula_of(body), X, 2)


def test_a_statement_cannot_keep_the_text_of_a_number():
    def by_key(x, a):
        keys = []
        keys.append(str(a))
        return x + 1 if keys[0] == "2.0" else x - 1

    with pytest.raises(actkit.TraceError, match="text of a traced value"):
        actkit.kernel(by_key)(np.ones(2), 2.0)
    assert actkit.kernel(by_key, static=["a"])(np.ones(2), 2.0).tolist() == [2, 2]


def test_the_text_of_a_complex_array_cannot_choose_a_branch():
    with pytest.raises(actkit.TraceError, match="text of a traced value"):
        actkit.kernel(lambda z: z.real * ("nan" in str(z)))(np.complex64([np.nan]))


SHOWING = [
    "print(x, x.shape, f'{a:.2f} {x.shape[0]!r:>{4}}', str(x), '{} {n}'.format(x, n=a), end='')",
    "line = f'{a}'; line += ' is %s' % x; print('the ' + line)",
    "print(type(x), f'{type(x).__name__} and {type(x)!r}', a)",
    "print(x) or print(a)",
    "warnings.warn(f'{a}')",
    "logging.warning(f'{a}')",
    "LOG.info('%s', a)",
    "write = LOG.info; write(f'{a}')",
    "NOTES.log.info(f'{a}')",
    "NOTES.debug(f'{a}')",
    "show(f'{x.shape}')",
    "require(x.ndim == 1, f'{x.shape} is wrong'); show(x)",
    "try: print(x)\n    finally: pass",
]


@pytest.mark.parametrize("body", SHOWING)
def test_a_traced_value_can_be_written_out(body, capsys, caplog, recwarn):
    with caplog.at_level(logging.INFO):
        assert_same(actkit.kernel(formula_of(f"{body}\n    return x * a"))(X, 2), X * 2)
    assert "<traced " in "".join([*capsys.readouterr(), caplog.text, *(str(each.message) for each in recwarn)])


@pytest.mark.filterwarnings("ignore::actkit.TraceWarning")
@pytest.mark.parametrize(
    "call",
    [
        "print(x)",
        "print(*x.shape)",
        "print('the shape is', x.shape, file=sys.stderr)",
        "print(f'{a:.2f} and {x.shape!r}', end='')",
        "print(\nx.ndim,\nf'{x.sum()}',\nfile=sys.stdout)",
    ],
)
@pytest.mark.parametrize("start", ["", "np.random.random(); "])
def test_any_formula_can_print(start, call, capsys):
    assert_same(actkit.kernel(formula_of(f"{start}{call}\n    return x * a"))(X, 2), X * 2)
    assert "<traced " in "".join(capsys.readouterr())


def test_a_formula_cannot_read_its_text_back_from_a_handler(monkeypatch):
    records, log = [], logging.getLogger("kept")
    monkeypatch.setattr(log, "handle", lambda record: records.append(record.getMessage()))
    with pytest.raises(actkit.TraceError, match="text of a traced value"):
        actkit.kernel(lambda x, a: log.error(f"{a}") or x * (records == ["2"]))(X, 2)


@pytest.mark.filterwarnings("ignore::actkit.TraceWarning")
@pytest.mark.parametrize("start", ["", "np.random.random(); "])
@pytest.mark.parametrize(
    "body",
    [
        "message = f'{a} is wrong'; raise ValueError(message)",
        "assert x.ndim == 2, f'{x.shape} is wrong'",
        "raise ValueError(described(a)[0] + ' wrong')",
        "if x.ndim: raise ValueError(f'{type(x)} is wrong')",
    ],
)
def test_a_traced_value_can_be_put_in_a_message(start, body):
    with pytest.raises((ValueError, AssertionError), match="is wrong"):
        actkit.kernel(formula_of(f"{start}{body}\n    return x"))(X, 2.0)


def test_finding_which_operand_goes_first_is_no_type_test():
    weights = pytest.importorskip("torch").ones(3)
    kernel = actkit.kernel(lambda x: sum([weights, np.where(X > 1, x, 0), np.maximum(X, x)]))
    with pytest.warns(actkit.TraceWarning):
        assert kernel(weights).tolist() == [2, 4, 6]


def test_torchs_empty_tuple_of_axes_is_refused():
    for formula in (lambda x, axes: x.sum(()), lambda x, axes: x.mean(axes)):
        assert_same(actkit.kernel(formula)(X, ()), X)
        with pytest.raises(actkit.TraceError, match="every axis in torch"):
            actkit.kernel(formula)(array_of("torch"), ())


def test_a_list_does_not_pass_for_a_float():
    assert answer(lambda x, a: isinstance(a, SupportsFloat), X, 2)
    with pytest.raises(actkit.TraceError, match="SupportsFloat"):
        answer(lambda x, a: isinstance(a, SupportsFloat), X, [1.0, 2, 3])


@pytest.mark.parametrize(
    "number", [lambda a: a * 2, lambda a: a > 1, lambda a: np.abs(a) + 1, lambda a: np.mean(a), lambda a: np.less(a, 1)]
)
@pytest.mark.parametrize("given", [2, 2.5, np.float32(2), np.int64(2)])
def test_a_computed_number_is_numpys_if_numpy_computed_it(number, given):
    for kind in (float, int, np.generic, type(number(given))):
        assert answer(lambda x, a, kind=kind: isinstance(number(a), kind), X, given) == isinstance(number(given), kind)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64", "float32"])
def test_a_total_of_integers_tests_as_an_integer(dtype):
    x = X.astype(dtype)
    for total in (lambda x: x.max(), lambda x: x.max() - x.min(), lambda x: x.sum() + 1, lambda x: x.mean()):
        for kind in (np.integer, np.floating):
            assert answer(lambda x, f=total, kind=kind: isinstance(f(x), kind), x) == isinstance(total(x), kind)
    assert answer(lambda x: isinstance(x.max(), x.dtype.type), x)


def masked(x, k):
    x = x.copy()
    x[x < 2] = 0
    return x


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64", "float16", "float32", "float64"])
@pytest.mark.parametrize(
    "part",
    [
        masked,
        lambda x, k: np.abs(np.clip(x, 0, 3)) * 2,
        lambda x, k: np.where(x.astype(np.float64) > 1, x, 0) - x.min(),
        lambda x, k: np.zeros_like(x),
        lambda x, k: (x > 1) * 2,
        lambda x, k: x.astype(np.int32) + 1,
        lambda x, k: x.astype(np.int8) * k,
        lambda x, k: x.astype(np.int8) * np.int16(300),
        lambda x, k: x.astype(np.int16).sum(keepdims=True),
        lambda x, k: x.astype(np.float32) / 255,
        lambda x, k: np.exp(x.astype(np.float64)),
    ],
)
def test_a_computed_array_has_the_plain_functions_dtype(part, dtype):
    x, k = X.astype(dtype), np.int32(300)
    expected = part(x, k).dtype
    assert answer(lambda x, k: part(x, k).dtype == np.result_type(part(x, k)) == expected, x, k)


@pytest.mark.parametrize("given", [np.uint8(2), np.int64(2), np.float32(2), np.float64(2), 2, 2.5])
def test_a_number_has_its_own_dtype_and_promotes_as_it_does_in_numpy(given):
    for x in (X, X.astype(np.uint8), given):
        expected = np.result_type(x, given)
        assert answer(lambda x, a, expected=expected: np.result_type(x, a) == expected, x, given)
    if isinstance(given, np.generic):
        assert answer(lambda x, a, own=given.dtype: a.dtype == (a * 2).dtype == own, X, given)


def test_a_handler_elsewhere_leaves_a_tensor_numpys_methods():
    def formula(x, /, mode):
        try:
            mode = mode.lower()
        except AttributeError:
            mode = ""
        return x.astype(np.int32)

    assert actkit.kernel(formula)(array_of("torch"), None).tolist() == [1, 2, 4]
