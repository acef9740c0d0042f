"""One function has one set of bits in a call, and a last bit does not become a whole level."""

import pickle

import numpy as np
import pytest
import scipy.special

import actkit
from tests.fusion.common import agree, assert_alike, compiled, data
from tests.machines import cpu_has_fma
from tests.memory import peak_and_result

POWERS = [lambda x: x**2.2, lambda x: x**3]
FUNCTIONS = [np.log1p, np.log, np.exp, np.tanh, np.arctan, np.cbrt, scipy.special.erf, *POWERS]


def large_first(f, x):
    return f(x) / f(x.max())


def small_first(f, x):
    top = f(x.max())
    return f(x) / top


def stored_first(f, x):
    stored = [f(x)]
    return stored[0] / f(x.max())


def in_an_array(f, x):
    stored = [f(x)]
    return stored[0] / f(x[:1])


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
@pytest.mark.parametrize("ratio", [large_first, small_first, stored_first, in_an_array])
def test_a_function_over_itself_is_one(ratio, dtype):
    for f in FUNCTIONS:
        fused = actkit.fuse(ratio)
        for value in np.linspace(0.3, 13, 24):
            x = np.full(20_000, value, dtype)
            # With AVX-512, NumPy's own `**` of a scalar may differ from that of an array.
            expected = ratio(f, x) if ratio is small_first and f in POWERS else 1
            assert (fused(f, x) == expected).all(), (f, value)


def test_the_maximum_is_white():
    def scaled(x):
        return (np.log1p(x) / np.log1p(x.max()) * 255).astype(np.uint8)

    def by_its_own_maximum(x):
        y = np.log1p(x)
        return (y / y.max() * 255).astype(np.uint8)

    for function in (scaled, by_its_own_maximum):
        assert (actkit.fuse(function)(np.full(20_000, 13.0)) == 255).all()
    assert not actkit.fuse(lambda x: np.arccos(np.log(x) / np.log(x.max())))(np.full(20_000, 5.0)).any()


def into_integers(x):
    out = np.empty(x.shape, np.int64)
    out[...] = np.exp(x) * 1e15
    return out, np.multiply(np.sin(x), 1e17, out=out.copy(), casting="unsafe")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (np.exp(x) * 1e15).astype(np.int64),
        lambda x: np.floor(np.tanh(x) * 1e17),
        lambda x: np.round(np.arctan(x), 17),
        lambda x: np.sin(x) % 1e-17 + np.cos(x) // 1e-17,
        lambda x: np.exp(np.log(abs(x))) == abs(x),
        lambda x: (np.exp(x) * 1e15)[::-1, :, 0].astype(np.int64),
        lambda x: (abs(x) ** 1.7 * 1e16 + x**3 * 1e15).astype(np.int64),
        lambda x: ((x @ x[0, :3]) * 1e16).astype(np.int64),
        lambda x: ((x[0, :3] @ x.reshape(3, -1)) * 1e16).astype(np.int64),
        lambda x: (np.dot(x / 3, x[0, 0])[..., None] * 1e16).astype(np.int64),
        into_integers,
    ],
)
def test_what_is_rounded_is_numpys(function):
    agree(function, data("float64"))


def into_a_reversed_array(x):
    out = np.empty_like(x)
    np.arctan(x, out=out[::-1])
    return np.floor(out * 1e17)


def beside_its_own_reverse(x):
    y = np.log1p(x[::-1])
    return y[::-1][::-1] == y, np.floor(y[::-1] * 1e17)


@pytest.mark.parametrize("size", [20_000, 300_000])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.floor(x**2.2 * 1e17)[::-1] + 1,
        lambda x: np.floor(np.log1p(x)[::-1] * 1e17),
        lambda x: np.floor(np.log1p(x[::-1]) * 1e17),
        lambda x: np.floor(np.log1p((x * 2)[::-1]) * 1e17),
        lambda x: np.floor(np.log1p(x[::-1] * 2) * 1e17),
        lambda x: np.floor((np.exp(x) + np.log1p(x[::-1])) * 1e17),
        lambda x: np.floor(np.log1p(np.exp(x)[::-1]) * 1e17),
        lambda x: np.floor(x ** np.array([[0.5], [2], [-1]]) * 1e17)[:, ::-1] + 1,
        into_a_reversed_array,
        beside_its_own_reverse,
    ],
)
def test_what_is_rounded_is_numpys_in_either_direction(function, size):
    """With AVX-512, NumPy's last bits depend on the sign of a stride."""
    agree(function, abs(data("float64", size)))


def test_a_large_array_is_rounded_in_blocks():
    agree(lambda x, y: (np.exp(x) * y * 1e15).astype(np.int64), data("float64", (1, 300, 1000)), data(shape=1000))


@pytest.mark.parametrize(
    "between",
    [
        "for at in range(len(x) // 100): at += 1",
        "while len(x) < 0: pass",
        "[at + 1 for at in range(99)]",
        "; ".join(["x.ndim"] * 60),
    ],
    ids=["for", "while", "comprehension", "statements"],
)
@pytest.mark.parametrize("first", ["y = np.log1p(x) * 1e15", "y = x; y[:] = np.log1p(x) * 1e15", "y = x @ x[0] * 1e14"])
def test_other_code_before_a_rounding_changes_no_level(first, between, tmp_path):
    function = compiled(f"def f(x):\n    {first}\n    {between}\n    return y.astype(np.int64)\n", tmp_path / "late.py")
    fused, x = actkit.fuse(function), abs(data("float64", (10_000, 3)))
    for _ in range(4):
        assert_alike(fused(x.copy()), function(x.copy()))


def under_a_mask(x, threshold):
    y = x.copy()
    y[x > threshold] = x[x > threshold] ** 2.4
    return y


@pytest.mark.parametrize("threshold", [0, 7.9, 9])
def test_a_costly_function_is_computed_for_all_elements_only_under_a_dense_mask(threshold):
    x = data("float64")
    agree(under_a_mask, x, threshold, tolerance=2)
    agree(lambda x: (under_a_mask(x, threshold) * 1e16).astype(np.int64), x)
    assert ("selects few" in actkit.fuse(under_a_mask).explain(x, threshold)) == (threshold > 0)
    fused = actkit.fuse(under_a_mask)
    first = {each: fused(x, each) for each in (float(threshold), 0.5, 7.95)}
    for each in [*first] * 4:
        assert_alike(fused(x, each), first[each])


def test_whole_levels():
    white, weights = np.full((200, 100, 3), 255.0), np.array([0.299, 0.587, 0.114])
    agree(lambda rgb: np.dot(rgb, weights).astype(np.uint8), white)
    agree(lambda rgb: np.dot(rgb, weights).astype(np.uint8), white.astype(np.uint8))
    agree(lambda x: np.degrees(np.arccos(x)).astype(int), np.full(20_000, 0.5))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_bytes_are_looked_up_among_numpys_values(dtype):
    def gamma(x):
        return (abs(x / 255) ** 0.45 * 255).astype(np.uint8)

    x = data(dtype, 1 << 20)
    agree(gamma, x)
    agree(lambda x: (np.log1p(abs(x * 1.0)) * 1e15).astype(np.int64), x[:20_000])
    assert peak_and_result(actkit.fuse(gamma), x)[0] < 1.2 * x.nbytes


def test_equal_calls_give_equal_bits():
    def function(x, is_curved):
        y = x * 2 + 1
        np.median(y[:2])
        return np.exp(y) * np.tanh(x[0, 0, 0]) + (y * y).sum(0) if is_curved else y

    x = data()
    for start in range(6):  # the other branch may have been taken any number of times before
        fused = actkit.fuse(function)
        for _ in range(start):
            fused(x, 0)
        first = fused(x, 1)
        for _ in range(12):
            fused(x, 0)
            assert_alike(fused(x, 1), first)


@pytest.mark.parametrize("is_stored_first", [False, True])
@pytest.mark.parametrize(
    "small",
    [
        *["np.exp(True)", "np.power(2, 3)", "np.power(2, -1)", "np.exp(2**70)", "np.exp([1, 2.5])", "np.exp('a')"],
        *["np.exp(np.array(0.5))", "np.exp(np.float16(2))", "np.exp(1j)", "np.exp(2, dtype='f')", "np.exp(x[:0])"],
        *["np.float64(2) ** 0.3", "2.0 ** 0.3", "np.int8(2) ** 3", "np.exp(x[0, 0], out=x[0, 1])", "2 ** x[0, 0]"],
        *["np.exp(x[0, 0, 0], out=np.empty(()))", "np.exp(x[0], out=x[1], where=x[2] > 0)", "x[0].__ipow__(3)"],
        *["np.exp(x[0].T)", "np.exp(np.ma.array(x[0, 0])).filled()", "np.exp()", "np.exp(None)", "x[0, 0] ** [1, 2]"],
    ],
)
def test_small_operands_of_any_kind(small, is_stored_first, tmp_path):
    source = f"def f(x, first):\n    kept = [np.exp(x), abs(x) ** 0.3] if first else []\n    return kept, {small}\n"
    agree(compiled(source, tmp_path / "small.py"), data("float64"), is_stored_first, tolerance=4)


def test_a_write_that_is_rounded_later_is_numpys():
    agree(lambda x: (np.exp(x, out=x) * 1e15).astype(np.int64), data("float64"))


def squashed(x):
    return np.tanh(x / 3 + 1) * 2


@actkit.fuse(precision="fast")
def fast_squashed(x):
    return squashed(x)


@pytest.mark.skipif(not cpu_has_fma(), reason="a CPU without FMA has no fast functions")
def test_the_fast_level_holds_for_its_own_call_and_no_other():
    x, by_call = np.linspace(-9, 9, 50_000, dtype=np.float32), actkit.fuse(squashed, precision="fast")
    fast, default = (actkit.tanh(x / 3 + 1, precision=each) * 2 for each in ("fast", None))
    assert (fast != default).any()
    for fused in (fast_squashed, by_call, pickle.loads(pickle.dumps(by_call))):
        assert all((fused(x) == fast).all() for _ in range(12))
    assert (actkit.fuse(squashed)(x) == default).all()

    @actkit.fuse
    def outer(x):
        before = squashed(x)
        return before, fast_squashed(x), squashed(x)

    np.testing.assert_array_equal(outer(x), [default, fast, default])


def test_the_fast_level_fuses_a_function_that_is_rounded():
    def levels(x):
        return (np.exp(x) * 9).astype(np.uint8)

    x, fast = np.linspace(0, 3, 50_000, dtype=np.float32), actkit.fuse(levels, precision="fast")
    assert "own last bits" in actkit.fuse(levels).explain(x) and "own last bits" not in fast.explain(x)
    assert abs(fast(x).astype(int) - levels(x)).max() <= 1


def test_a_function_over_itself_is_one_at_the_fast_level():
    for value in np.linspace(0.3, 13, 24):
        assert (actkit.fuse(large_first, precision="fast")(np.exp, np.full(20_000, value, np.float32)) == 1).all()


def test_fuse_takes_no_other_precision():
    with pytest.raises(ValueError, match="pass 'fast' or None"):
        actkit.fuse(precision="float16")


@pytest.mark.parametrize("precision", [None, "fast"])
@pytest.mark.parametrize("f", [np.expm1, np.log1p, np.exp, actkit.kernel(lambda x: np.expm1(x))])
@pytest.mark.parametrize("before", [lambda x: -abs(x), lambda x: np.exp(-abs(x))])
def test_bits_do_not_depend_on_what_is_known_of_an_operand(f, before, precision):
    def function(x):
        joined, stored = f(before(x)), before(x)
        np.sort(joined), np.sort(stored)
        return joined, f(stored)

    assert_alike(*actkit.fuse(function, precision=precision)(data() / 8))


def curve(value):
    return np.log1p(value)


def curve_if(value, k):
    if k < 1:
        return value
    return curve(value)


@pytest.mark.parametrize("is_stored_first", [False, True])
@pytest.mark.parametrize(
    "statement",
    [
        "top = np.log1p(top) if k else top",
        "top = k and curve(top) or top",
        "top = curve_if(top, k)",
        "top = choice(top)",
        "top = [np.sqrt, np.log1p][k](top)",
        "chosen = [np.sqrt, curve][k]\n    top = chosen(top)",
        "holder = type('Own', (), dict(f=[np.sqrt, np.log1p][k]))\n    top = holder.f(top)",
        "top = gradient(top) if k else top",
        "top = self.clip(top) if k else top",
        "top = {at: np.log1p(top) for at in range(k)}.get(0, top)",
        "for _ in range(k): top = np.log1p(top)",
        "for at in range(2):\n        at += 1\n        if at * k == 2: top = curve(top)",
    ],
)
def test_a_branch_that_is_first_taken_late_has_the_same_bits(statement, is_stored_first, tmp_path):
    large = "y = [np.log1p(x)]\n    " * is_stored_first
    source = f"from {__name__} import curve, curve_if\ngradient, self = curve, type('Own', (), dict(clip=curve))\n"
    source += f"def f(x, k, choice):\n    {large}top = x.max()\n    {statement}\n"
    fused = actkit.fuse(compiled(source + "    return np.log1p(x) / top\n", tmp_path / "late.py"))
    for _ in range(8):
        fused(np.ones(20_000), 0, np.abs)
    for value in np.linspace(0.3, 13, 24):
        assert (fused(np.full(20_000, value), 1, np.log1p if "choice" in statement else np.abs) == 1).all()
