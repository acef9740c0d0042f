"""Reductions as results and over any axes, against NumPy running the same function in a wider type."""

import itertools
import warnings

import numpy as np
import pytest
from array_api_compat import array_namespace

import actkit
from actkit.backends.cpu import split_reductions as levels
from tests import memory
from tests.arrays import assert_same, assert_same_bits, compiled_only, noise, sample
from tests.functions.test_rows import threads
from tests.trace.test_random_formulas import in_random_layout, seeds

no_cupy = pytest.mark.no_cupy
nan, inf = np.nan, np.inf


@np.errstate(all="ignore")
def check(backend, formula, *arrays, placed=None, **keywords):
    """Floats must be close to float64's, and come in the first array's type. Other results must be equal."""
    results = actkit.kernel(formula)(*(placed or map(backend.array, arrays)), **keywords)
    with warnings.catch_warnings(action="ignore"):
        expected = formula(*(x.astype(float) if x.dtype.kind == "f" else x for x in arrays))
    pairs = zip(results, expected, strict=True) if isinstance(expected, tuple) else [(results, expected)]
    for result, true in pairs:
        result, true = backend.numpy(result), np.asarray(true)
        assert result.shape == true.shape
        if result.dtype.kind != "f":
            assert_same(result, true)
        else:
            assert result.dtype == arrays[0].dtype or arrays[0].dtype.kind != "f"
            np.testing.assert_allclose(result, true, rtol=2e-5, atol=2e-5)


@pytest.fixture
def short_pieces(monkeypatch, own_launches):
    """Gives the code for very long slices its cases at a small size."""
    for name, length in {"LONGEST_CONTIGUOUS": 64, "CONTIGUOUS_PIECE": 32, "LONGEST_STRIDED": 32}.items():
        monkeypatch.setattr(levels, f"_{name}", length)
    monkeypatch.setattr(levels, "_STRIDED_PIECE", 32)


NAMES = ["sum", "prod", "mean", "var", "std", "min", "max", "ptp", "any", "all", "count_nonzero", "argmin", "argmax"]
NAN_FORMS = [f"nan{name}" for name in NAMES[:7]]


def every_way(name, ndim):
    axes = [None, *range(ndim), *([] if name.startswith("arg") else [(), *itertools.combinations(range(ndim), 2)])]
    ways = itertools.product(axes, [False, True])
    return [lambda x, a=axis, k=keep: getattr(np, name)(x, axis=a, keepdims=k) for axis, keep in ways]


@no_cupy
@pytest.mark.parametrize("name", [*NAMES, *NAN_FORMS])
def test_each_reduction_over_any_axes(backend, name):
    x = np.float32(1 + sample((3, 18, 21)) / 64) * (noise((3, 18, 21)) > -7.8)
    x[0, :, 3] = x[2, 5, 7] = nan
    for formula in every_way(name, 3):
        check(backend, formula, x)


@pytest.mark.also_on("jax", "dask")
@pytest.mark.parametrize("name", ["prod", "max", "any", "argmin", "nanstd"])
def test_on_every_backend(backend, name):
    x = 1 + noise((5, 40)) / 64
    check(backend, lambda x: (getattr(np, name)(x, axis=0), getattr(np, name)(x)), x)


@no_cupy
@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("ptp", "count_nonzero")])
def test_as_a_method_and_in_the_standards_namespace(backend, name):
    x = 1 + noise((4, 6)) / 8
    ddof = {"ddof": 0} if name in ("var", "std") and backend.name == "torch" else {}  # whose own default is 1
    factor = 1.0 if name in ("min", "max") else None  # torch's own give a pair, which a formula may use but not return

    def formula(x):
        along = getattr(x, name)(1, **ddof)
        return (along * factor if factor else along), getattr(array_namespace(x), name)(x, axis=0, keepdims=True)

    check(backend, formula, x)


@no_cupy
@pytest.mark.parametrize("name", [*NAMES[:7], "any", "all", *NAN_FORMS])
def test_where_says_which_elements_count(backend, name):
    x, mask = 1 + sample((6, 20)) / 8, noise((6, 20), seed=1) > 0
    x[1, :4], mask[2] = nan, False
    more = {"initial": 1.5} if name.endswith(("min", "max", "sum", "prod")) else {}
    check(backend, lambda x, m: getattr(np, name)(x, axis=1, where=m, **more), x, mask)
    check(backend, lambda x, m: getattr(np, name)(x, where=m, **more), x, mask[0])


@no_cupy
@pytest.mark.parametrize("ord", [None, 1, 2, inf])
def test_norms_of_vectors(backend, ord):
    x = noise((6, 20))
    check(backend, lambda x: (np.linalg.norm(x, ord, axis=0), x / np.linalg.norm(x, ord, -1, True)), x)
    check(backend, lambda x: (np.linalg.norm(x, ord), np.linalg.vector_norm(x, ord=ord or 2)), x[0])
    check(backend, lambda x: np.linalg.norm(x), x)


LAYOUTS = {
    "long": ((3, 1100), 1),
    "interleaved": ((7, 100), 1),
    "short": ((100, 10), 1),
    "few": ((3, 5), 1),
    "strided": ((70, 90), 0),
    "channels": ((200, 3), 0),
    "whole": ((30, 70), None),
}


@pytest.mark.parametrize("in_pieces", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float32", "float64", "int16", "uint64"])
def test_arg_reductions_take_the_first_tie_and_the_first_nan(request, layout, dtype, in_pieces):
    if in_pieces:
        request.getfixturevalue("short_pieces")
    (shape, axis), rng = LAYOUTS[layout], np.random.default_rng(0)
    kernel = actkit.kernel(lambda x: (x.argmax(axis), x.argmin(axis)))
    cases = [
        rng.integers(-20, 20, shape).astype(dtype),
        np.zeros(shape, dtype),
        np.arange(np.prod(shape)).reshape(shape),
    ]
    if dtype.startswith("float"):
        cases += [np.where(rng.random(shape) < 0.05, value, cases[0]) for value in (nan, inf, -inf)]
        cases += [np.full(shape, value) for value in (nan, inf, -inf)]
    for x in (case.astype(dtype) for case in cases):
        for view in (x, np.asfortranarray(x), x[::-1, :-1]):
            assert_same(np.array(kernel(view)), np.array(kernel.__wrapped__(view)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_extreme_keeps_a_nan_wherever_it_lies(layout, dtype):
    shape, axis = LAYOUTS[layout]
    kernel, x = actkit.kernel(lambda x: (x.min(axis), x.max(axis))), noise(shape).astype(dtype)
    x.flat[::7], x.flat[3::11] = inf, -inf
    for at in np.unique(np.r_[: min(70, x.size), np.linspace(0, x.size - 1, 50).astype(int), -9:0]):
        with_nan = x.copy()
        with_nan.flat[at] = -nan if at % 2 else nan
        assert_same(np.array(kernel(with_nan)), np.array(kernel.__wrapped__(with_nan)))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_a_sum_of_narrow_integers_is_exact_past_32_bits(dtype):
    kernel, info = actkit.kernel(lambda x: (x.sum(0), x - x.mean(0))), np.iinfo(dtype)
    x = np.tile(np.array([info.min, info.max, info.max // 3], dtype), (140_003, 1))
    assert kernel(x)[0].tolist() == x.sum(0).tolist()


FORMULAS = {
    "pooling": lambda x, /, m, w: (x * m[..., None]).sum(1) / m.sum(1)[:, None],
    "pooling and a norm": lambda x, /, m, w: (
        (p := (x * m[:, :, None]).mean(1)) / np.linalg.norm(p, axis=1)[:, np.newaxis]
    ),
    "per image": lambda x, /, m, w: (x - x.mean((0, 1))) / x.std((0, 1), ddof=0),
    "data and scale": lambda x, /, m, w: (x / (scale := abs(x).max(-1, keepdims=True) / 127), scale),
    "columns": lambda x, /, m, w: (mean := np.nanmean(x, 0), std := np.nanstd(x, 0), (x - mean) / std),
    "each axis": lambda x, /, m, w: (x.sum(0), x.sum(1), x.sum(2), x.sum(), x * w),
    "dropped axes meet": lambda x, /, m, w: x.sum(-1) * m + m.sum(0) + x.max((0, 2)),
    "a row against a column": lambda x, /, m, w: x.sum(1) - x.sum((0, 1)) * w + x.sum((1, 2))[:, None],
    "an outer product": lambda x, /, m, w: w[:, None] * w - np.expand_dims(x.max((1, 2)), (1, 2)),
    "a new first axis": lambda x, /, m, w: x.sum(0)[None].sum(0)[None, ..., None],
    "one after another": lambda x, /, m, w: x.max(1).min(0).sum(),
    "a parameter alone": lambda x, /, m, w: (w.sum(), (x > 0).sum(-1)),
    "rows by a mask": lambda x, /, m, w: np.where((x.sum(-1) > 0)[..., None], x, 0),
    "lengths": lambda x, /, m, w: x.sum(1) / x.shape[1] * x.sum(0).size + x.sum(-1).shape[-1],
    "positions in arithmetic": lambda x, /, m, w: (x.argmax(-1) * 2 + m).astype(np.int64),
}


@pytest.mark.also_on("dask")
@pytest.mark.parametrize("name", [pytest.param(name, marks=[no_cupy] * (at > 3)) for at, name in enumerate(FORMULAS)])
def test_values_broadcast_after_axes_are_dropped(backend, name):
    mask = (noise((4, 19), seed=1) > -4).astype(np.int64)
    check(backend, FORMULAS[name], noise((4, 19, 35)), mask, noise(35, seed=2))


def assigning_to_rows(x):
    x[x.sum(-1) > 0] = 0
    x[x.max(1) < 7.9] += 1
    return x


@no_cupy
def test_a_reduced_mask_selects_rows(backend):
    check(backend, assigning_to_rows, noise((9, 9)))


STEPS = [
    *["np.sum(a, axis, keepdims=keep) / 4", "a.max(axis, keepdims=keep)", "np.mean(a, axis, keepdims=keep) + n"],
    *["np.tanh(np.var(a, axis, keepdims=keep))", "a - a.min(axis, keepdims=True)", "np.exp(-a * a)", "a * b / 4"],
    "a + b",
    *["a[..., None]", "a[None]", "a - b.mean()", "np.where(y > 0, a, n)", "a.argmax(one, keepdims=keep) * 0.5"],
]


def random_reducing_formula(rng, arrays):
    """Each step is tried on the arrays, and kept if NumPy can do it. Equal lengths make many shapes broadcast."""
    lines, scope, names = [], {"np": np, "x": arrays[0], "y": arrays[1]}, ["y", "x"]
    while len(names) < 7:
        a, b = names[-1] if rng.random() < 0.7 else rng.choice(names), rng.choice(names)
        axis = tuple(at for at in range(np.ndim(scope[a])) if rng.random() < 0.45)
        step, one = rng.choice(STEPS), axis[0] if axis else None
        if "argmax" in step and a not in "xy":  # rounding could break a tie another way
            continue
        line = f"a, b, n, axis, one, keep = {a}, {b}, 0.5, {axis}, {one}, {rng.random() < 0.4}; v{len(names)} = {step}"
        try:
            exec(line, scope)
        except ValueError:
            continue
        if np.size(scope[f"v{len(names)}"]) < 200_000:
            lines.append(line)
            names.append(f"v{len(names)}")
    returned = ", ".join(names[:-4:-1])
    print(source := "\n    ".join(["def formula(x, y):", *lines, f"return {returned}"]))  # shown when a test fails
    exec(source, scope)
    return scope["formula"]


@seeds(120)
def test_random_formulas_in_random_layouts(backend, seed, request):
    if seed % 2 and backend.name == "numpy":
        request.getfixturevalue("short_pieces")
    rng = np.random.default_rng([6, seed])
    lengths = rng.choice([1, 2, 3, 5, 17, 40, 100], 2)
    shape = [int(rng.choice(lengths)) for _ in range(rng.integers(1, 4))]
    arrays = [noise(each, seed=seed + at) / 4 for at, each in enumerate([shape, shape[rng.integers(len(shape)) :]])]
    formula = random_reducing_formula(rng, arrays)
    check(backend, formula, *arrays, placed=[in_random_layout(rng, backend, x) for x in arrays])


def test_a_whole_array_result_is_what_the_librarys_own_sum_gives(backend):
    x = backend.array(sample((3, 4)))
    for _ in range(2):
        total, kept, full = actkit.kernel(lambda x: (x.sum(), x.max(keepdims=True), x + x.sum()))(x)
        assert type(total) is type(array_namespace(x).sum(x)) and type(kept) is type(full) is type(x)
        assert (total.shape, kept.shape, full.shape) == ((), (1, 1), (3, 4))
    assert type(actkit.kernel(lambda x: x.argmax())([1.0, 2.0])) is np.int64


@pytest.mark.writes
def test_out_has_each_results_own_shape(backend):
    x, kernel = sample((5, 40)), actkit.kernel(lambda x: (x - x.max(1)[:, None], np.max(x, 1), x.sum(0), x.sum()))
    expected = kernel.__wrapped__(x)
    outs = tuple(backend.array(np.zeros_like(each)) for each in expected)
    assert all(a is b for a, b in zip(kernel(backend.array(x), out=outs), outs))
    for out, true in zip(outs, expected):
        assert_same(backend.numpy(out), true)
    with pytest.raises(ValueError, match=r"out has shape \(40,\).*\(5,\)"):
        kernel(backend.array(x), out=(outs[0], outs[2], outs[1], outs[3]))
    with pytest.raises(ValueError, match="inplace"):
        actkit.kernel(lambda x: x.sum(0))(backend.array(x), inplace=True)


@compiled_only
def test_results_of_any_shape_may_overwrite_inputs(backend):
    def formula(x, running, column):
        mean = x.mean(1, keepdims=True)
        return x - mean + running * column, running / 2 + mean, column + x.sum(0)

    values = sample((5, 32)), sample((5, 1), seed=1), sample(32, seed=2)
    kernel = actkit.kernel(lambda *arrays: tuple(each.max((), keepdims=True) for each in formula(*arrays)))
    arrays = tuple(map(backend.array, values))
    kernel(*arrays, out=arrays)
    for array, true in zip(arrays, formula(*values)):
        assert_same(backend.numpy(array), true)
    x = backend.array(values[0])
    actkit.kernel(lambda x: x.sum(0))(x, out=x[2])
    assert_same(backend.numpy(x[2]), values[0].sum(0))


@no_cupy
def test_an_extreme_that_skips_nan_skips_an_initial_nan_too(backend):
    x = np.float32([[1, np.nan, 3], [np.nan, np.nan, np.nan]])
    ends = actkit.kernel(lambda x, start: (np.nanmin(x, 1, initial=start), np.nanmax(x, 1, initial=start)))
    for start, true in [(np.nan, [[1, np.nan], [3, np.nan]]), (2.0, [[1, 2], [3, 2]])]:
        np.testing.assert_array_equal([backend.numpy(y) for y in ends(backend.array(x), start)], true)


@pytest.mark.also_on("dask")
@no_cupy
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0)])
def test_empty_arrays(backend, shape):
    x = np.zeros(shape, np.float32)
    for name in ("sum", "prod", "mean", "any", "all", "count_nonzero", "nansum"):
        check(backend, lambda x: (getattr(np, name)(x, axis=0), getattr(np, name)(x), x + 1), x)  # noqa: B023
    check(backend, lambda x: np.max(x, axis=1, initial=-5), x)
    for name in ("max", "argmin", "nanmin", "ptp"):
        with pytest.raises(ValueError, match="an empty array has no"):
            actkit.kernel(lambda x: getattr(np, name)(x))(backend.array(x))  # noqa: B023


def test_an_empty_maximum_is_refused_after_good_calls():
    kernel = actkit.kernel(lambda x: x.max(0))
    assert kernel(np.ones((2, 3))).tolist() == kernel(np.ones((1, 3))).tolist() == [1] * 3
    with pytest.raises(ValueError, match="no max"):
        kernel(np.ones((0, 3)))


@pytest.mark.also_on("jax", "dask")
@no_cupy
def test_integers_stay_exact(backend):
    x = np.int64([[2**60 + 1, 3, -1], [2**40, 2**40, 0], [2**40, 2**40, 1]])
    kernel = actkit.kernel(lambda x: (x.sum(1).astype(int), x.prod(1).astype(int), np.ptp(x, 1).astype(int), x.prod(1)))
    total, product, spread, real = map(backend.numpy, kernel(backend.array(x)))
    assert total.tolist() == [2**60 + 3, 2**41, 2**41 + 1] and spread.tolist() == [2**60 + 2, 2**40, 2**40 - 1]
    assert product.tolist() == [-3 * (2**60 + 1), 0, 2**63 - 1] and real[2] == 2.0**80


def test_a_tuple_that_is_passed_as_an_axis_becomes_static(counts):
    kernel, x = actkit.kernel(lambda x, axis: x.sum(axis) + actkit.logsumexp(x * 0, axis) * 0), sample((2, 3, 4))
    for axis in [(0, 1), (1, 2), None, (0,), 1, ()] * 2:
        assert_same(np.asarray(kernel(x, axis)), x.sum(axis))
    assert counts["traces"] == 6


def test_a_new_result_follows_order_and_the_inputs_layout():
    kernel, x = actkit.kernel(lambda x: x.sum(1)), sample((4, 5, 6))
    assert kernel(x).flags.c_contiguous and kernel(x, order="F").flags.f_contiguous
    assert kernel(np.asfortranarray(x)).flags.f_contiguous


def loops(formula, *arrays):
    return [line for line in actkit.kernel(formula).explain(*arrays).splitlines() if line.startswith("loop: ")]


def test_reductions_over_the_same_axes_share_one_loop_with_the_full_results():
    image, x = np.ones((64, 64, 3), np.uint8), noise((64, 300))
    assert len(loops(lambda x: (x / x.max(1)[:, None], x.max(1), x.min(1), x.argmax(1)), x)) == 1
    assert len(loops(lambda x: (x.mean(), x.std(), x - x.mean()), x)) == 1
    (only,) = loops(lambda x: (x - x.mean((0, 1))) / x.std((0, 1)), image)
    assert "3 channel(s)" in only and "gathered" not in only


LONG = [((3_000_001,), 0), ((2, 1_500_000), 1), ((300_000, 12), 0), ((1_200_000, 3), 0), ((1500, 2001), None)]


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "axis"), LONG)
def test_long_slices_are_shared_among_threads_in_bounded_memory_with_the_same_bits(shape, axis, monkeypatch):
    from actkit.backends.cpu.runtime import pool

    def formula(x):
        e = np.exp(x / 8)
        return e / e.sum(axis, keepdims=True), e.sum(axis), x.argmax(axis)

    x, kernel, helpers = noise(shape), actkit.kernel(formula), []
    with threads(1):
        alone = kernel(x)
    for result, true in zip(alone, formula(x.astype(float))):
        np.testing.assert_allclose(result, true, rtol=1e-6)
    grow, outs = pool._pool.grow, (x, *map(np.array, alone[1:]))
    monkeypatch.setattr(pool._pool, "grow", lambda wanted: helpers.append(wanted) or grow(wanted))
    kernel(copy := x.copy(), out=(copy, *outs[1:]))  # compiles what the next call needs
    with memory.tracing():
        with threads(3):
            kernel(x, out=outs)
        assert memory.peak() < x.nbytes / 20
    assert helpers.count(2) >= 2
    for out, result in zip(outs, alone):
        assert_same_bits(out, np.asarray(result))


@pytest.mark.parametrize("dtype", ["bool", "int8", "int16", "float16", "bfloat16"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((1, 40), 1), ((5, 40), 1), ((3, 1000), 1), ((40, 3), 0), ((1, 9), 1)], ids=str
)
def test_a_narrow_result_leaves_its_neighbours_alone(dtype, shape, axis):
    total, x = actkit.kernel(lambda x: x.sum(axis).astype(dtype)), np.zeros(shape, np.float32)
    for step in (1, -1, 2):
        memory, expected = np.ones(20, dtype), np.ones(20, dtype)
        place = np.s_[8::step]
        total(x, out=memory[place][: shape[1 - axis]])
        expected[place][: shape[1 - axis]] = 0
        assert memory.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: x.sum(dtype=np.int64),
        lambda x: x.sum(0, np.int32),
        lambda x: np.prod(x, 1, dtype=int),
        lambda x: np.multiply(x, 2.5, dtype=np.int64, casting="unsafe"),
    ],
)
def test_an_integer_dtype_truncates_each_operand(formula):
    x = np.float32([[1.5, 2.75], [3.5, -1.5]])
    assert_same(actkit.kernel(formula)(x), formula(x))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_float_dtype_gives_a_zero_of_integers_its_sign(dtype):
    x = np.int16([-1, 0, 3])
    for formula in (
        lambda x: x.prod(dtype=dtype),
        lambda x: np.nanprod(x, 0, dtype),
        lambda x: np.multiply(x, 0, dtype=dtype),
        lambda x: np.negative(x, dtype=dtype),
    ):
        assert actkit.kernel(formula)(x).tobytes() == formula(x).tobytes()


def test_a_sum_of_integers_is_exact_before_a_narrow_dtype():
    assert actkit.kernel(lambda x: x.sum(dtype=np.float32))(np.int64([2**60, 1, -(2**60)])) == 1
