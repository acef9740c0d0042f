"""The advice in error messages works. Each row is the advice, a call that gets it, the mended call, and its value."""

import math
import re
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special, stats

import actkit
from actkit import add, kernel, relu
from tests.functions.test_rows import threads

strict = pytest.importorskip("array_api_strict")

X = np.float32([[-1, 2, 3], [4, -5, 6]])
X.flags.writeable = False
POSITIVE, ONES, COUNTS = np.maximum(X, 0), np.ones_like(X), np.uint8([1, 200])
MASKED, FROZEN_MASK = np.ma.masked_less(X, 0), np.broadcast_to(False, X.shape)


def table(*rows):
    return pytest.mark.parametrize(("advice", "wrong", "mended", "true"), rows, ids=[row[0] for row in rows])


def follow(advice, wrong, mended, true):
    """`mended` is a list if the advice offers a choice."""
    with pytest.raises((TypeError, ValueError)) as caught:
        wrong()
    assert advice in str(caught.value).splitlines()[0]  # the other lines quote this file
    for call in mended if isinstance(mended, list) else [mended]:
        result = call()
        result = result.toarray() if sparse.issparse(result) else result
        result = result.filled(np.nan) if np.ma.isMaskedArray(result) else result
        assert np.shape(result) == np.shape(true)
        assert_allclose(np.asarray(result, float), true, rtol=1e-5, atol=1e-6)


def on(formula, *arguments, static=(), **keywords):
    """A call of the formula's kernel, by default on X."""
    return lambda: kernel(formula, static=static)(*(arguments or [X]), **keywords)


def with_item(x, index, value):
    x[index] = value
    return x


def checked(x):
    if np.any(x < 0):
        raise ValueError("negative")
    return np.sqrt(x)


def checked_before(x):
    if np.any(x < 0):
        raise ValueError("negative")
    return kernel(lambda x: np.sqrt(x))(x)


def leaked():
    kept = []
    kernel(lambda x: kept.append(x) or x)(X)
    return kept[0]


def stacked():
    out = np.empty((2, *X.shape), X.dtype)
    kernel(lambda x: (x, -x))(X, out=tuple(out))
    return out


class Quantity(np.ndarray):
    __array_ufunc__ = None


QUANTITY, POWER = X.view(Quantity), kernel(lambda x, n: math.prod([x] * n), static=["n"])


# fmt: off
@pytest.mark.filterwarnings("ignore::actkit.TraceWarning")
@table(
    ("check the data before the call", on(checked, POSITIVE), lambda: checked_before(POSITIVE), POSITIVE**0.5),
    ("use np.where(condition, a, b)", on(lambda x: x if x > 0 else 0), on(lambda x: np.where(x > 0, x, 0)), POSITIVE),
    ("np.maximum", on(lambda x: max(x, 0)), on(lambda x: np.maximum(x, 0)), POSITIVE),
    ("`&`, `|`, `~`", on(lambda x: 0 < x < 4), on(lambda x: (x > 0) & ~(x >= 4)), [[0, 1, 1], [0, 0, 0]]),
    ("write actkit.softmax(x, axis=...)", on(lambda x: special.softmax(x, 1)),
        on(lambda x: actkit.softmax(x, axis=1)), special.softmax(X, 1)),
    ("write actkit.softmax(x, axis=...)", on(lambda x: special.softmax(x)),
        on(lambda x: actkit.softmax(x, axis=None)), special.softmax(X)),
    ("write actkit.log_softmax(x, axis=...)", on(lambda x: special.log_softmax(x, 0)),
        on(lambda x: actkit.log_softmax(x, axis=0)), special.log_softmax(X, 0)),
    ("write actkit.logsumexp(x, axis=...)", on(lambda x: special.logsumexp(x)),
        on(lambda x: actkit.logsumexp(x, axis=None)), special.logsumexp(X)),
    ("write actkit.standardize(x, axis=...)", on(lambda x: stats.zscore(x)),
        on(lambda x: actkit.standardize(x, axis=0)), stats.zscore(X)),
    ("call it outside the kernel", on(lambda x: x * stats.rankdata(x, axis=1)),
        on(lambda x, r: x * r, X, stats.rankdata(X, axis=1)), X * [[1, 2, 3], [2, 1, 3]]),
    ("do it outside the kernel", on(lambda x: x - np.median(x)), on(lambda x, m: x - m, X, np.median(X)), X - 2.5),
    ("multiply the matrices outside", on(lambda x: abs(x @ X.T)), on(lambda y: abs(y), X @ X.T), abs(X @ X.T)),
    ("np.exp for math.exp", on(lambda x: math.exp(x)), on(lambda x: np.exp(x)), np.exp(X)),
    ("name the number in @actkit.kernel(static=[...])", on(lambda x, n: x if n else -x, X, 0),
        on(lambda x, n: x if n else -x, X, 0, static=["n"]), -X),
    ("pass the length as an argument that is named in static", on(lambda x: x / math.sqrt(x.shape[1])),
        [on(lambda x, n: x / math.sqrt(n), X, 3, static=["n"]), on(lambda x: x / np.sqrt(x.shape[1]))], X / 3**0.5),
    ("make it static here too", on(lambda x, n: POWER(x, n), X, 2),
        on(lambda x, n: POWER(x, n), X, 2, static=["n"]), X * X),
    ("or np.select", on(lambda x: {2: 1}.get(x, 0)), on(lambda x: np.select([x == 2], [1], 0)), X == 2),
    ("write x.shape[0]", on(lambda x: x / len(x)), on(lambda x: x / x.shape[0]), X / 2),
    ("slice it before the call", on(lambda x: sum(x)), on(lambda a, b: a + b, *X), X.sum(0)),
    ("slice or reshape before the call", on(lambda x: -x[:, ::-1]), on(lambda x: -x, X[:, ::-1]), -X[:, ::-1]),
    ("the order of axes before the call", on(lambda x: -x.T), on(lambda x: -x, X.T), -X.T),
    ("drop np.asarray(x)", on(lambda x: -np.asarray(x)), on(lambda x: -x), -X),
    ("write x.astype(dtype)", on(lambda x: np.float64(x)), on(lambda x: x.astype(np.float64)), X),
    ("use a float, integer or bool type", on(lambda x: x.astype(complex)), on(lambda x: x.astype(float)), X),
    ("use real numbers", on(lambda x: abs(x * 2j)), on(lambda x: abs(x * 2)), abs(X * 2)),
    ("write x = np.where(condition, new, x)", on(lambda x: np.putmask(x, x < 0, 0)),
        on(lambda x: np.where(x < 0, 0, x)), POSITIVE),
    ("write x = np.where(condition, value, x)", on(lambda x: with_item(x, (slice(None), 0), 0)),
        on(lambda x: np.where(np.arange(3) == 0, 0, x)), X * [0, 1, 1]),
    ("write np.where(condition, a, b)", on(lambda x: np.where(x > 0)), on(lambda x: np.where(x > 0, x, 0)), POSITIVE),
    ("write np.where(condition, new, old)", on(lambda x: np.negative(x, where=x < 0)),
        on(lambda x: np.where(x < 0, -x, x)), abs(X)),
    ("assign it back", on(lambda x: -x[x < 0]), on(lambda x: with_item(x, x < 0, -x[x < 0])), abs(X)),
    ("x.mean(where=mask)", on(lambda x: x[x < 0].mean()), on(lambda x: x.mean(where=x < 0)), -3),
    ("index every array with the same mask", on(lambda x: with_item(x, x < 0, x[x < 0] * x)),
        [on(lambda x: with_item(x, x < 0, x[x < 0] * x[x < 0])), on(lambda x: np.where(x < 0, x * x, x))],
        [[1, 2, 3], [4, 25, 6]]),
    ("return the parts as a tuple, and pass views", on(lambda x: np.stack([x, -x])), stacked, [X, -X]),
    ("np.ones_like(x)", on(lambda x: x + x.__array_namespace__().ones(3)), on(lambda x: x + np.ones_like(x)), X + 1),
    ("np.ones_like(x)", on(lambda x: x + np.ones(x.shape)), on(lambda x: x + np.ones_like(x)), X + 1),
    ("~(mask != 0)", on(lambda x: ~x), on(lambda x: ~(x != 0)), X == 0),
    ("x ^ 0xFF", on(lambda x: ~x, COUNTS), on(lambda x: x ^ 0xFF, COUNTS), ~COUNTS),
    ("(mask != 0) & (x > 0)", on(lambda x: x & (x > 0)), on(lambda x: (x != 0) & (x > 0)), X > 0),
    (".astype(np.int64)", on(lambda x: x & 1), on(lambda x: x.astype(np.int64) & 1), X % 2),
    ("floor-divide by a power of two", on(lambda x: x >> 1), on(lambda x: x // 2), X // 2),
    ("pass only its operands", on(lambda x: np.exp(x, signature="f->f")), on(lambda x: np.exp(x)), np.exp(X)),
    ("pass the arrays by position", on(lambda x: np.round(a=x / 4)), on(lambda x: np.round(x / 4)), np.round(X / 4)),
    ("assign its results", on(lambda x: np.modf(x, out=(+x, +x))[1]), on(lambda x: np.modf(x)[1]), X),
    ("return the value and call with out=", on(lambda x: np.negative(x, out=ONES.copy())),
        on(lambda x: -x, out=ONES.copy()), -X),
    ("return the value and call with out=", on(lambda x: relu(x, out=ONES.copy())),
        on(lambda x: relu(x), out=ONES.copy()), POSITIVE),
    ("return an array", on(lambda x: [x, -x]), on(lambda x: (x, -x)), [X, -X]),
    ("return it from the kernel", lambda: leaked() + 1, lambda: on(lambda x: x)() + 1, X + 1),
    ("pass it as an argument", on(lambda x: kernel(lambda y: x + y)(X)),
        on(lambda x: kernel(lambda y, x: x + y)(X, x)), X + X),
    ("pass it as an argument", on(lambda x: x * MASKED), on(lambda x, m: x * m, X, MASKED),
        np.where(X < 0, np.nan, X * X)),
    ("stack it and pass it", on(lambda x: x * [*MASKED]), on(lambda x, m: x * m, X, np.ma.stack([*MASKED])),
        np.where(X < 0, np.nan, X * X)),
    ("capture its plain values", on(lambda x: x * QUANTITY), on(lambda x: x * np.asarray(QUANTITY)), X * X),
    ("pass initial= too", on(lambda x: x.max(1, where=x < 0)), on(lambda x: x.max(1, where=x < 0, initial=-9)),
        [-1, -5]),
    ("(abs(x)**p).sum()**(1/p)", on(lambda x: np.linalg.norm(x, 3), X[0]),
        on(lambda x: (abs(x) ** 3).sum() ** (1 / 3), X[0]), np.linalg.norm(X[0], 3)),
    ("name one axis", on(lambda x: np.linalg.norm(x, 1)), on(lambda x: np.linalg.norm(x, 1, axis=0)), [5, 7, 9]),
    ("operations; split it", on(lambda x: sum([x] * 10_001)),
        lambda: on(lambda x: sum([x] * 73), on(lambda x: sum([x] * 137))())(), 10_001 * X),
    ("name each axis once", on(lambda x: x.sum((1, -1))), on(lambda x: x.sum((1,))), [4, 5]),
    ("pass an integer", on(lambda x: x.sum(1.0)), on(lambda x: x.sum(1)), [4, 5]),
    ("pass one with elements", on(lambda x: x.max(), X[:0]), on(lambda x: x.max()), 6),
    ("arrays; split it", on(lambda *xs: sum(xs), *[X] * 65), lambda: on(lambda *xs: sum(xs), *[X] * 64)() + X, 65 * X),
)
def test_in_a_formula(advice, wrong, mended, true):
    follow(advice, wrong, mended, true)


BOTH, TAKES_LIST = kernel(lambda x: (x, -x)), kernel(lambda x, by: x * by[0], static=["by"])


@table(
    ("write static=[...]", lambda: kernel(["n"]), lambda: kernel(static=["n"])(lambda x, n: x * n)(X, 2), X * 2),
    ("rename it", on(lambda x, order: x**order, X, 2), on(lambda x, n: x**n, X, 2), X * X),
    ("choose from ['x', 'n']", on(lambda x, n: x * n, static=["m"]), on(lambda x, n: x * n, X, 2, static=["n"]), X * 2),
    ("actkit.kernel(function)", lambda: actkit.Kernel(lambda x: -x), on(lambda x: -x), -X),
    ("from a lambda", on(partial(add, 1)), on(lambda x: add(1, x)), X + 1),
    ("name it in static", on(lambda x, f: f(x), X, abs), on(lambda x, f: f(x), X, abs, static="f"), abs(X)),
    ("has no signature", on(max, X, 0), on(lambda x: np.maximum(x, 0)), POSITIVE),
    ("one for each", on(lambda x: relu(x, out=(x, x))), on(lambda x: relu(x, out=x)), POSITIVE),
    ("pass a constant", lambda: TAKES_LIST(X, [2]), lambda: TAKES_LIST(X, (2,)), X * 2),
    ("pass its plain values", lambda: relu(QUANTITY), lambda: relu(np.asarray(QUANTITY)), POSITIVE),
    ("convert it to a float", lambda: relu(X.astype(object)), lambda: relu(X.astype(object).astype(float)), POSITIVE),
    ("stack the items first", lambda: relu([*MASKED]), lambda: relu(np.ma.stack([*MASKED])), MASKED.filled(np.nan)),
    ("a list or an array", lambda: relu({1}), lambda: relu([1]), [1]),
    ("pass a number or an array", lambda: relu("1"), lambda: relu(1), 1),
    ("give its rows one length", lambda: relu([[1], [2, 3]]), lambda: relu([[1, 0], [2, 3]]), [[1, 0], [2, 3]]),
    ("convert them to one library", lambda: add(X, strict.ones(3)), lambda: add(X, np.ones(3)), X + 1),
    ("capture a NumPy array", on(lambda x: x + strict.ones(3)), on(lambda x: x + np.ones(3)), X + 1),
    ("so that the last axes agree", lambda: add(X, COUNTS), lambda: add(X, COUNTS[:, None]), X + COUNTS[:, None]),
    ("widen the array or pass a float dtype", lambda: add(COUNTS, 300),
        [lambda: add(COUNTS.astype(np.int16), 300), lambda: add(COUNTS, 300, dtype="float32")], [301, 500]),
    ("pass a smaller number", lambda: add(X, 10**400), lambda: add(X, 10**30), ONES * 1e30),
    ("pass True or False", lambda: relu(+X, inplace="yes"), lambda: relu(+X, inplace=True), POSITIVE),
    ("pass a finite number other than 0", lambda: actkit.celu(X, alpha=0), lambda: actkit.celu(X, alpha=1),
        np.where(X > 0, X, np.expm1(X))),
    ("pass 0 or more", lambda: actkit.softshrink(X, -1), lambda: actkit.softshrink(X, 0), X),
    ("pass 'none' or 'tanh'", lambda: actkit.gelu(X, approximate="erf"), lambda: actkit.gelu(X, approximate="none"),
        X * special.ndtr(X)),
    ("such as 'Relu'", lambda: actkit.onnx.lookup(relu), lambda: actkit.onnx.lookup("Relu")(X), POSITIVE),
    ("pass an integer or None", lambda: actkit.onnx.lookup("Relu", opset="14"),
        [lambda: actkit.onnx.lookup("Relu", opset=14)(X), lambda: actkit.onnx.lookup("Relu", opset=None)(X)], POSITIVE),
    ("pass only one of the two", lambda: relu(+X, inplace=True, out=+X), lambda: relu(X, out=+X), POSITIVE),
    ("pass 'K', 'C' or 'F'", lambda: relu(X, order="A"), [partial(relu, X, order=each) for each in "KCF"], POSITIVE),
    ("pass 'fast', 'float16', 'bfloat16' or None", lambda: relu(X, precision="int8"),
        [partial(relu, X, precision=each) for each in ("fast", "float16", "bfloat16", None)], POSITIVE),
    ("or its name", lambda: relu(X, dtype=complex), [partial(relu, X, dtype=each) for each in (int, "int8")], POSITIVE),
    ("compare it with 0", on(lambda x: x + 1, dtype=bool), on(lambda x: x + 1 != 0, dtype=bool), X != -1),
    ("pass an array for each result", lambda: BOTH(X, out=()), lambda: BOTH(X, out=(+X, +X)), [X, -X]),
    ("a tuple of 2 arrays", lambda: BOTH(X, out=+X), lambda: BOTH(X, out=(+X, +X)), [X, -X]),
    ("one for each of the 2 results", lambda: BOTH(X, out=(+X,)), lambda: BOTH(X, out=(+X, +X)), [X, -X]),
    ("give each result its own", lambda: BOTH(X, out=(+X,) * 2), lambda: BOTH(X, out=(+X, +X)), [X, -X]),
    ("pass a plain numpy array", lambda: relu(X, out=X.tolist()), lambda: relu(X, out=+X), POSITIVE),
    ("pass a float array", lambda: relu(X, out=X.astype(complex)), lambda: relu(X, out=+X), POSITIVE),
    ("pass a writable copy", lambda: relu(X, inplace=True), lambda: relu(X.copy(), inplace=True), POSITIVE),
    ("pass a copy", lambda: relu(X, out=np.ndarray((2, 3), "f4", bytearray(12), strides=(0, 4))),
        lambda: relu(X, out=np.ndarray((2, 3), "f4", bytearray(12), strides=(0, 4)).copy()), POSITIVE),
    ("pass dtype='int8' to round and saturate", lambda: add(X, 124.9, out=X.astype("int8")),
        lambda: add(X, 124.9, out=X.astype("int8"), dtype="int8"), np.minimum(X + 125, 127)),
    ("the result's shape, (2,)", on(lambda x: x.sum(1), out=+X), on(lambda x: x.sum(1), out=np.empty(2)), [4, 5]),
    ("the result's shape, (2,)", on(lambda x: x.sum(1), +X, inplace=True), on(lambda x: x.sum(1), out=np.empty(2)),
        [4, 5]),
    ("pass x.filled(...)", on(lambda x, /, m: x * m, strict.asarray(X), MASKED),
        on(lambda x, /, m: x * m, strict.asarray(X), MASKED.filled(0)), X * POSITIVE),
    ("x.filled(np.nan)", on(lambda x: x.mean(1), MASKED), on(lambda x: np.nanmean(x, 1), MASKED.filled(np.nan)),
        [2.5, 5]),
    ("pass one that can", lambda: relu(MASKED, out=+X), lambda: relu(MASKED, out=np.ma.array(+X)),
        MASKED.filled(np.nan)),
    ("the mask of out is read-only; pass a writable copy", lambda: relu(X, out=np.ma.array(+X, mask=FROZEN_MASK)),
        lambda: relu(X, out=np.ma.array(+X, mask=FROZEN_MASK).copy()), POSITIVE),
    ("pass x.toarray()", lambda: add(sparse.csr_array(X), 1), lambda: add(sparse.csr_array(X).toarray(), 1), X + 1),
    ("pass x.toarray()", on(lambda x: x.sum(1), sparse.csr_array(X)),
        on(lambda x: x.sum(1), sparse.csr_array(X).toarray()), [4, 5]),
    ("take a new result", lambda: relu(sparse.lil_array(X), inplace=True), lambda: relu(sparse.lil_array(X)), POSITIVE),
    ("pass dtype='float32'", lambda: relu(sparse.csr_array(X), dtype="float16"),
        lambda: relu(sparse.csr_array(X), dtype="float32"), POSITIVE),
)
def test_in_a_call(advice, wrong, mended, true):
    follow(advice, wrong, mended, true)


def frame(dtype="float32", **labels):
    return pytest.importorskip("pandas").DataFrame(X, **labels).astype(dtype)


def with_gaps():
    return frame("Float32").mask(X < 0)


@table(
    ("align them first, or pass .to_numpy()", lambda: add(frame(), frame()[::-1]),
        [lambda: add(*frame().align(frame()[::-1])), lambda: add(frame(), frame().to_numpy())], X + X),
    ("pass .to_numpy() to drop them", lambda: add(frame()[0], X.T), lambda: add(frame()[0].to_numpy(), X.T),
        X[:, 0] + X.T),
    ("use select_dtypes", lambda: relu(frame().assign(name="a")),
        lambda: relu(frame().assign(name="a").select_dtypes("number")), POSITIVE),
    ("x.astype(float) from pandas", lambda: on(lambda x: x.mean(1), with_gaps())(),
        lambda: on(lambda x: np.nanmean(x, 1), with_gaps().astype(float))(), [2.5, 5]),
    ("give it a nullable dtype", lambda: relu(with_gaps(), out=frame()),
        lambda: relu(with_gaps(), out=frame("Float32")).fillna(0), POSITIVE),
    ("pass dtype='float32'", lambda: relu(with_gaps(), dtype="float16"),
        lambda: relu(with_gaps(), dtype="float32").fillna(0), POSITIVE),
    ("x.astype('float32')", lambda: relu(with_gaps(), dtype="float16"),
        lambda: relu(with_gaps().astype("float32"), dtype="float16"), MASKED.filled(np.nan)),
    ("out must be of pandas too", lambda: relu(frame(), out=+X), lambda: relu(frame(), out=frame()), POSITIVE),
    ("pass a copy", lambda: relu(frame(), out=type(frame())(X, copy=False)),
        lambda: relu(frame(), out=type(frame())(X, copy=False).copy()), POSITIVE),
    ("convert it to NumPy", lambda: on(lambda y, /, x: x + y, strict.ones(3), frame())(),
        lambda: on(lambda y, /, x: x + y, np.ones(3), frame())(), X + 1),
    ("convert them to one library", lambda: add(frame(), named()), lambda: add(frame(), named().to_pandas()), X + X),
)
def test_pandas(advice, wrong, mended, true):
    follow(advice, wrong, mended, true)


def xarray():
    return pytest.importorskip("xarray")


def named(values=X, dims=("row", "column"), **coords):
    return xarray().DataArray(values.copy(), coords or None, dims)


ROW_SUMS = kernel(lambda x, w: (x * w).sum(1))


@table(
    ("use xarray.align first", lambda: add(named(row=[0, 1]), named(X[1:], row=[1])),
        lambda: add(*xarray().align(named(row=[0, 1]), named(X[1:], row=[1]))), 2 * X[1:]),
    ("use xarray.align", lambda: add(named(row=[0, 1]), named(row=[1, 0])),
        lambda: add(*xarray().align(named(row=[0, 1]), named(row=[1, 0]))), X + X[::-1]),
    ("drop_vars", lambda: add(named(site=1), named(site=2)),
        lambda: add(named(site=1), named(site=2).drop_vars("site")), X + X),
    ("transpose", lambda: ROW_SUMS(named(), named().T), lambda: ROW_SUMS(named(), named().T.transpose()), [14, 77]),
    ("use xarray.broadcast", lambda: ROW_SUMS(named(), named(COUNTS, "row")),
        lambda: ROW_SUMS(*xarray().broadcast(named(), named(COUNTS, "row"))), [4, 1000]),
    ("pass one with ('row',)", lambda: ROW_SUMS(named(), 1, out=named(X[:, 0], "other")),
        lambda: ROW_SUMS(named(), 1, out=named(X[:, 0], "row")), [4, 5]),
    ("pass keepdims=True", lambda: on(lambda x: x - x.max(1), named(X[:, :2]))(),
        lambda: on(lambda x: x - x.max(1, keepdims=True), named(X[:, :2]))(), [[-3, 0], [0, -9]]),
    ("assign it", lambda: relu(named(site=1), out=named()),
        lambda: relu(named(site=1), out=named().assign_coords(site=1)), POSITIVE),
    ("name every array's dimensions", lambda: add(named(X[0], "column"), X),
        lambda: add(named(X[0], "column"), named()).T, X[0] + X),
    ("pass x.filled(...)", lambda: add(named(), MASKED), lambda: add(named(), MASKED.filled(0)), X + POSITIVE),
)
def test_xarray(advice, wrong, mended, true):
    follow(advice, wrong, mended, true)


def dask_array():
    return pytest.importorskip("dask.array")


def filtered():
    x = dask_array().from_array(X.ravel(), 2)
    return x[x > 0]


@table(
    ("call x.compute_chunk_sizes()", lambda: on(lambda x: x.mean(), filtered())(),
        lambda: on(lambda x: x.mean(), filtered().compute_chunk_sizes())(), 3.75),
    ("call x.compute_chunk_sizes()", lambda: on(lambda x, /, w: x * w, filtered(), np.arange(4))(),
        lambda: on(lambda x, /, w: x * w, filtered().compute_chunk_sizes(), np.arange(4))(), [0, 3, 8, 18]),
    ("dask.array.ma.filled(x, np.nan)", lambda: ROW_SUMS(dask_array().from_array(MASKED, 2), 1),
        lambda: on(lambda x: np.nanmean(x, 1), dask_array().ma.filled(dask_array().from_array(MASKED, 2), np.nan))(),
        [2.5, 5]),
    ("take a new result", lambda: relu(filtered(), inplace=True), lambda: relu(filtered()).compute(), [2, 3, 4, 6]),
)
def test_dask(advice, wrong, mended, true):
    follow(advice, wrong, mended, true)


def torch():
    return pytest.importorskip("torch")


def tensor(**keywords):
    return torch().tensor(X, **keywords)


def inference_tensor():
    return torch().inference_mode()(tensor)()


def jax_array():
    return pytest.importorskip("jax.numpy").asarray(X)


@pytest.mark.slow
@table(
    ("or detach", lambda: relu(tensor(requires_grad=True), inplace=True),
        lambda: relu(tensor(requires_grad=True).detach(), inplace=True), POSITIVE),
    ("write to it in inference mode, or pass a clone", lambda: relu(inference_tensor(), inplace=True),
        [lambda: torch().inference_mode()(relu)(inference_tensor(), inplace=True),
         lambda: relu(inference_tensor().clone(), inplace=True)], POSITIVE),
    ("move them to one", lambda: add(tensor(), tensor(device="meta")), lambda: add(tensor(), tensor()), X + X),
    ("pass a 32-bit type", lambda: relu(jax_array(), dtype="int64"), lambda: relu(jax_array(), dtype="int32"),
        POSITIVE),
)
def test_torch_and_jax(advice, wrong, mended, true):
    follow(advice, wrong, mended, true)
# fmt: on


@pytest.mark.filterwarnings("error::actkit.TraceWarning")
@pytest.mark.parametrize(
    ("advice", "wrong", "mended", "true"),
    [
        ("compute the value outside it", lambda t, r: t * np.random.uniform(), lambda t, r: t * r, X / 2),
    ],
)
def test_warnings(advice, wrong, mended, true):
    with pytest.warns(actkit.TraceWarning, match=re.escape(advice)):
        kernel(wrong)(frame(), 0.5)
    assert_allclose(kernel(mended)(frame(), 0.5), true, rtol=1e-6)


def test_the_backends_that_are_offered_can_be_forced():
    x = strict.asarray(X)
    with pytest.raises(ValueError, match=r"choose from \[.*'array-api'"), actkit.use_backend("generic"):
        pass
    with pytest.raises(TypeError, match="force 'array-api'"), actkit.use_backend("numpy"):
        relu(x)
    with actkit.use_backend("array-api"):
        assert_allclose(relu(x), POSITIVE)


@pytest.mark.parametrize(("advice", "wrong"), [("pass an integer", 1.0), ("pass 1 or more", 0)])
def test_the_thread_count_that_is_offered_can_be_set(advice, wrong):
    with pytest.raises((TypeError, ValueError), match=advice):
        actkit.set_num_threads(wrong)
    with threads(1):
        assert actkit.get_num_threads() == 1
