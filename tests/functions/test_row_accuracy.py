"""Every row function keeps its bound in reference/rows.py on hard rows, in each loop and on each backend."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import actkit
from reference import rows
from reference.row_samples import finite_rows, special_rows
from reference.rows import BY_NAME, ROW_FUNCTIONS
from reference.ulp import mp
from tests.arrays import BFLOAT16, assert_same, assert_same_bits, noise
from tests.machines import ARRAY_API_RELATIVE_BOUND, FLUSH_FLOOR, HALF_BOUND, Machine, cpu_has_fma, machine_of

pytestmark = pytest.mark.skipif(not rows.IS_WIDE_ENOUGH, reason="longdouble is no wider than float64 here")
no_cupy, slow = pytest.mark.no_cupy, pytest.mark.slow

CPU = Machine(lambda kernel, *arrays, **keywords: kernel(*arrays, **keywords), fma=cpu_has_fma())
WITH_EPS = ["layer_norm", "standardize", "rms_norm", "l2_normalize"]
WITH_WHERE = ["softmax", "log_softmax", "logsumexp"]
WITH_SKIPNA = ["standardize", "mean", "variance", "min", "max"]

each_function = pytest.mark.parametrize("name", BY_NAME)
each_type = pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=[slow, no_cupy])])


def in_three_channels(x):
    """The rows, three at a time, with their elements interleaved as a pixel's are."""
    return np.ascontiguousarray(x.reshape(-1, 3, x.shape[-1]).swapaxes(1, 2)).swapaxes(1, 2)


# For each loop: a length, how many rows of each kind, their layout, and what `explain` says.
LOOPS = {
    "interleaved": (130, 24, np.asarray, "reduced axis, several rows at once"),
    "long": (1030, 6, np.asarray, "along the reduced axis"),
    "short": (16, 120, np.asarray, "a batch axis"),
    "triples": (3, 240, np.asarray, "a batch axis"),
    "strided": (50, 48, np.asfortranarray, "a batch axis"),
    "channels": (1279, 3, in_three_channels, "3 channel(s)"),
}
each_loop = pytest.mark.parametrize(
    "loop", [pytest.param(loop, marks=() if loop == "interleaved" else slow) for loop in LOOPS]
)


def hard_rows(dtype, count=24, length=130):
    """Rows of all kinds, shuffled, and the kind of each."""
    by_kind = finite_rows(dtype, count, length) | special_rows(dtype, 3, length)
    kinds = np.repeat([*by_kind], [*map(len, by_kind.values())])
    order = np.random.default_rng(0).permutation(len(kinds))
    return np.concatenate([*by_kind.values()])[order], kinds[order]


def run(machine, name, x, axis=-1, **keywords):
    return np.asarray(BY_NAME[name].pick(machine.run(BY_NAME[name].kernel, x, axis=axis, **keywords)))


def allowed(machine, function, dtype):
    if not function.ulp or dtype.itemsize == 2:
        return min(function.ulp, HALF_BOUND if machine.compiled else 1)
    if not machine.compiled:
        return ARRAY_API_RELATIVE_BOUND[dtype.itemsize] / np.finfo(dtype).eps
    return function.ulp + (not machine.fma)


def meets_subnormals(name, x, eps):
    """For each row, whether its eps or one of its elements is subnormal. `l2_normalize` also computes 1/eps."""
    eps, smallest = np.asarray(eps, x.dtype), np.finfo(x.dtype).smallest_normal
    inverses = [1 / np.maximum(eps, 1)] if name == "l2_normalize" else []
    sizes = np.abs(np.concatenate(np.broadcast_arrays(x, eps, *inverses), -1))
    return ((sizes > 0) & (sizes < smallest)).any(-1).ravel()


def judge(machine, name, result, x, kinds=None, **keywords):
    """Gives each row's greatest error."""
    function, floor = BY_NAME[name], FLUSH_FLOOR * (machine.gpu or not machine.compiled) * (x.itemsize < 8)
    assert result.dtype == x.dtype
    floor = FLUSH_FLOOR * 2.0 ** (-1022 + 126) if machine.flushes and x.itemsize == 8 else floor
    errors = function.errors(result, x, floor, **keywords).max(-1, initial=0).ravel()
    if machine.flushes:
        errors[meets_subnormals(name, x, keywords.get("eps", 0))] = 0
    broken = errors > allowed(machine, function, x.dtype)
    kinds = np.arange(len(errors)) if kinds is None else kinds
    assert not broken.any(), {str(kind): errors[kinds == kind].max() for kind in set(kinds[broken])}
    return errors


def check(machine, name, x, kinds=None, **keywords):
    result = run(machine, name, x, **keywords)
    assert result.shape == (x.shape[:-1] if BY_NAME[name].reduces else x.shape)
    return judge(machine, name, result, x, kinds, **keywords)


@pytest.mark.parametrize(
    ("loop", "dtype"),
    [pytest.param(loop, "float32", marks=() if loop == "interleaved" else slow) for loop in LOOPS]
    + [pytest.param(loop, "float64", marks=slow) for loop in ("long", "strided")],
)
@each_function
def test_hard_rows_in_each_loop(name, dtype, loop):
    length, count, laid_out, description = LOOPS[loop]
    x, kinds = hard_rows(dtype, count, length)
    explained = BY_NAME[name].kernel.explain(laid_out(x), axis=-1)
    assert description in explained and ("several rows" in explained) == (loop == "interleaved")
    errors = check(CPU, name, laid_out(x), kinds)
    assert errors[kinds == "normal"].max() <= rows.TYPICAL_ULP


@pytest.mark.parametrize("length", [16, 130, 1030])
def test_softmax_keeps_its_bound_where_the_errors_of_the_sum_and_the_exponential_meet(length):
    """Just past a power of two, a distance from the maximum has its greatest rounding error."""
    rng, count = np.random.default_rng(0), 200_000 // length
    x = np.log(2.0**-23 * rng.uniform(0.45, 0.5, (count, 1))) * np.ones(length)
    x[:, 0], x[:, -1] = 0, -rng.choice([1, 32, 64, 86], count) - rng.uniform(0, 2, count)
    check(CPU, "softmax", (x + rng.uniform(0, 30, (count, 1))).astype(np.float32))


@each_loop
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "variance"])
def test_a_rows_bits_do_not_depend_on_its_neighbours(name, loop):
    length, count, laid_out, _ = LOOPS[loop]
    x, kinds = hard_rows("float32", count, length)
    mixed = run(CPU, name, laid_out(x)).reshape(len(x), -1)
    for kind in sorted(set(kinds) - {*special_rows("float32", 1, 1)}):
        chosen = kinds == kind
        among_its_kind = run(CPU, name, laid_out(np.where(chosen[:, None], x, x[chosen][0])))
        assert_same_bits(among_its_kind.reshape(len(x), -1)[chosen], mixed[chosen])


@slow
@pytest.mark.parametrize("dtype", [np.dtype("float16"), BFLOAT16], ids=str)
@each_function
def test_hard_rows_in_16_bits(name, dtype):
    check(CPU, name, *hard_rows(dtype))


@slow
@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("logsumexp", ["normal"]),
        ("rms_norm", ["subnormal", "absorbed squares"]),
        ("mean", ["largest", "absorbed terms"]),
        ("variance", ["normal", "large mean", "one NaN"]),
    ],
)
def test_rows_of_over_a_million(name, kinds):
    x, of = hard_rows("float32", 1, 4099)
    x = np.tile([x[of == kind][0] for kind in kinds], 257)
    check(CPU, name, x, np.array(kinds))


@slow
@pytest.mark.parametrize("name", ["softmax", "layer_norm", "l2_normalize", "variance"])
def test_a_sum_in_two_stages_keeps_the_bound(name):
    function, by_kind = BY_NAME[name], finite_rows("float32", 6, 32769)
    x = np.asfortranarray(by_kind["absorbed exponentials" if name == "softmax" else "absorbed squares"])
    assert function.errors(run(CPU, name, x), x).max() <= function.ulp


@each_type
@pytest.mark.parametrize("backend", ["array-api", "cupy", "torch", "jax"], indirect=True)
@each_function
def test_hard_rows_on_other_backends(backend, name, dtype):
    machine, (x, kinds) = machine_of(backend), hard_rows(dtype, 12)
    covered = machine.covers(*x.T)
    check(machine, name, x[covered], kinds[covered])


@no_cupy
@each_type
@pytest.mark.parametrize("name", WITH_EPS)
def test_any_eps(backend, name, dtype):
    machine, (x, kinds), info = machine_of(backend), hard_rows(dtype), np.finfo(dtype)
    values = [0.0, *map(float, (info.smallest_subnormal, info.smallest_normal, 2**-70, 3, 2**20 + 1, 2**90, info.max))]
    for eps in values:
        check(machine, name, x, kinds, eps=eps)
    for shape in [(len(x), 1), x.shape[-1:]]:
        check(machine, name, x, kinds, eps=np.resize(np.array(values[::2], dtype), shape[:1])[..., None].reshape(shape))


@no_cupy
@pytest.mark.parametrize("name", WITH_EPS)
def test_a_nan_spoils_a_row_of_zeros_too(backend, name):
    assert np.isnan(run(machine_of(backend), name, np.float32([0, 1e-35, np.nan]), eps=1e-3)).all()


@no_cupy
@each_type
@pytest.mark.parametrize("name", WITH_WHERE)
def test_where(backend, name, dtype):
    machine, (x, kinds) = machine_of(backend), hard_rows(dtype)
    rng = np.random.default_rng(1)
    where = rng.random(x.shape) < rng.choice([0, 0.02, 0.5, 1], (len(x), 1))
    check(
        machine,
        name,
        np.where(where, x, np.resize(np.array([np.nan, np.inf, 1e30], dtype), x.shape)),
        kinds,
        where=where,
    )
    check(machine, name, x, kinds, where=np.arange(x.shape[1]) % 3 > 0)
    assert (run(machine, name, x, where=np.zeros(x.shape, bool)) == (0 if name == "softmax" else -np.inf)).all()


@no_cupy
@each_type
@pytest.mark.parametrize("name", WITH_SKIPNA)
def test_skipna(backend, name, dtype):
    x, kinds = hard_rows(dtype)
    rng = np.random.default_rng(1)
    x[rng.random(x.shape) < rng.choice([0, 0.1, 0.98], (len(x), 1))] = np.nan
    check(machine_of(backend), name, x, kinds, skipna=True)


@no_cupy
@slow
@pytest.mark.parametrize("axis", [None, (0, -1), ()], ids=str)
@pytest.mark.parametrize("name", ["softmax", "logsumexp", "layer_norm", "l2_normalize", "variance", "min"])
def test_several_axes(backend, name, axis):
    machine, shape = machine_of(backend), (5, 6, 37)
    axes = range(3) if axis is None else [each % 3 for each in axis]
    others = [each for each in range(3) if each not in axes]

    def as_rows(array):
        return array.transpose(*others, *axes).reshape(*(shape[each] for each in others), -1)

    for x in (noise(shape), noise(shape) * 4e37, noise(shape) * 1e-30, noise(shape) + 1e6):
        result = run(machine, name, x, axis)
        if BY_NAME[name].reduces:
            kept = run(machine, name, x, axis, keepdims=True)
            assert kept.shape == x.sum(axis, keepdims=True, where=False).shape
            assert_same(result, kept.squeeze(axis))
        judge(machine, name, result if BY_NAME[name].reduces else as_rows(result), as_rows(x))


@no_cupy
@each_function
def test_empty_rows_and_a_0d_array(backend, name):
    machine = machine_of(backend)
    check(machine, name, np.zeros((0, 5), np.float32))
    if BY_NAME[name].ulp:
        check(machine, name, np.zeros((2, 0), np.float32))
    else:
        with pytest.raises(ValueError, match="minmax: an empty array has no"):
            run(machine, name, np.zeros((2, 0), np.float32))
    for axis in (-1, None):
        result = run(machine, name, np.array(-3e30, np.float32), axis)
        assert result.shape == ()
        judge(machine, name, result, np.float32([-3e30]))


@no_cupy
@pytest.mark.parametrize(
    ("name", "x", "keywords", "true"),
    [
        ("rms_norm", [1e18] * 512, {}, [1] * 512),
        ("l2_normalize", [3e19, -4e19], {}, [0.6, -0.8]),
        ("l2_normalize", [3e-25, 4e-25], {"eps": 0}, [0.6, 0.8]),
        ("log_softmax", [0, -20], {}, [-2.0611537e-9, -20]),
        ("logsumexp", [1, np.inf, -np.inf], {}, np.inf),
        ("logsumexp", [-np.inf, -np.inf], {}, -np.inf),
        ("logsumexp", [], {}, -np.inf),
        ("softmax", [-np.inf, -np.inf], {}, [np.nan, np.nan]),
        ("standardize", [0.1] * 7, {}, [0] * 7),
        ("standardize", [1, np.nan, 3], {"skipna": True}, [-1, np.nan, 1]),
        ("mean", [3e38, 3e38, 3e38], {}, 3e38),
    ],
)
def test_known_values(backend, name, x, keywords, true):
    np.testing.assert_allclose(run(machine_of(backend), name, np.float32(x), **keywords), true, 3e-7)


@no_cupy
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "uint64"])
def test_minmax_keeps_integers(backend, dtype):
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    least, greatest = actkit.minmax(backend.array(np.array([[high, high - 1], [low + 1, low]], dtype)), axis=1)
    assert_same(backend.numpy(least), np.array([high - 1, low], dtype))
    assert_same(backend.numpy(greatest), np.array([high, low + 1], dtype))


class TestTheTable:
    @each_function
    def test_the_docstring_states_the_bound(self, name):
        assert BY_NAME[name].bound in " ".join(BY_NAME[name].kernel.__doc__.split())

    def test_the_accuracy_page_is_up_to_date(self):
        root = Path(__file__).parents[2]
        section = (root / "ci/sweep.md.in").read_text("utf-8").partition("## Row functions")[2].partition("\n## ")[0]
        section = section.replace("$rows", rows.bounds_table()).replace("$typical", str(rows.TYPICAL_ULP))
        assert rows.bounds_table() in section and section in (root / "docs/accuracy.md").read_text("utf-8")

    @pytest.mark.parametrize("kind", ["logits", "largest", "subnormal", "large mean", "one step from constant"])
    def test_the_true_values_agree_with_mpmath(self, kind):
        x = finite_rows("float64", 3, 20)[kind][0]
        with mp.workprec(300):
            values = np.array([*map(mp.mpf, x)])
            deviations, shifted = values - values.mean(), values - values.max()
            exact = {
                "standardize": deviations / mp.sqrt((deviations**2).mean()),
                "rms_norm": values / mp.sqrt((values**2).mean() + 1e-6),
                "log_softmax": shifted - mp.log(sum(map(mp.exp, shifted))),
            }
            for name, true in exact.items():
                found = [mp.mpf(top) / bottom for top, bottom in map(rows.WIDE.as_integer_ratio, BY_NAME[name].true(x))]
                assert max(abs(found - true)) <= max(abs(true)) * 2**-58, name

    @pytest.mark.parametrize("function", ROW_FUNCTIONS, ids=lambda function: function.name)
    def test_the_measure_notices_a_wrong_result(self, function):
        x = noise((4, 9)) / 8 + np.float32([[2]] * 4)
        right = function.true(x).astype(np.float32)
        assert function.errors(right, x).max() <= 0.5
        assert function.errors(right * (1 + 64 * ml_dtypes.finfo("float32").eps), x).max() > 32
        assert np.isinf(function.errors(right * np.nan, x)).all()
