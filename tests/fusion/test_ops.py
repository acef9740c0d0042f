"""What must fuse does, and gives NumPy's types, layouts and values."""

import itertools
import operator
import pickle
import platform
import warnings

import numpy as np
import pytest
import scipy.special

import actkit
from actkit.backends.cpu.recorder import CpuRecorder
from actkit.fusion.numpy_ops import table
from actkit.ir import ops
from tests.fusion.common import SHAPE, agree, data, fuses

INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "float32", "float64"]
TYPES = ["bool", *INTEGERS, *FLOATS]
COMMON = ["uint8", "int32", "float32"]
each_type = pytest.mark.parametrize(
    "dtype", [pytest.param(t, marks=[pytest.mark.slow] * (t not in COMMON)) for t in TYPES]
)
UFUNCS = {each for each in vars(np).values() if isinstance(each, np.ufunc) and id(each) in table.HANDLERS}
EXACT = """add subtract multiply divide sqrt square reciprocal negative positive absolute fabs sign conjugate floor ceil
trunc rint remainder fmod maximum minimum fmax fmin copysign nextafter heaviside""".split()  # noqa: SIM905


def edge_pairs(dtype):
    """Each of a type's awkward values beside each other, often enough to be deferred."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        info = np.finfo(dtype)
        sizes = [0, 0.5, 1, 2, 2.5, 3, 7.3, 255.9, 300, 4e4, info.tiny, info.smallest_subnormal, info.max, np.inf]
        sizes += [size for size in (7e4, 2.0**31, 3e9, 5e9, 2.0**63, 1e19) if size < float(info.max)]
        values = np.array([*sizes, *(-size for size in sizes), np.nan], dtype)
    else:
        sizes = [0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 63, 64, 100, 127, 128, 2**15, 2**24 + 1, 2**31, 2**53 + 1]
        values = np.array([*sizes, *(-size for size in sizes), 2**63 - 1, -(2**63)]).astype(dtype)
    return [np.resize(each, 1 << 15) for each in np.meshgrid(values, values)]


@each_type
def test_each_ufunc_on_awkward_values(dtype):
    operands = edge_pairs(dtype)
    for ufunc in sorted(UFUNCS, key=repr):
        if np.dtype(dtype).kind != "f" and not any("->" in each and each[0] in "?bB" for each in ufunc.types):
            continue
        with np.errstate(all="ignore"):
            try:
                expected = ufunc(*operands[: ufunc.nin])
            except (TypeError, ValueError):
                continue
            found = actkit.fuse(lambda *args: ufunc(*args).astype(expected.dtype))(*operands[: ufunc.nin])  # noqa: B023
            if expected.dtype.kind != "f" or ufunc.__name__ in EXACT:
                np.testing.assert_array_equal(found, expected, ufunc.__name__, strict=True)
                continue
            true = ufunc(*(each.astype(np.longdouble) for each in operands[: ufunc.nin])).astype(expected.dtype)
        info = np.finfo(expected.dtype)
        is_near = np.isclose(found, true, 5 * info.eps, 4 * info.smallest_subnormal, equal_nan=True)
        assert np.all(is_near | (found == expected)), (ufunc, found[~is_near][:3], [x[~is_near][:3] for x in operands])


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_division_is_exact_beside_each_multiple(dtype):
    rng, bits = np.random.default_rng(0), np.iinfo(dtype).bits
    a, b = (data(dtype, 1 << 16, seed) >> rng.integers(0, bits, 1 << 16).astype(dtype) for seed in (0, 1))
    if bits == 8:
        a, b = (each.ravel().astype(dtype) for each in np.mgrid[:256, :256])
    with np.errstate(all="ignore"):
        a = np.stack([a, *(a // b * b + np.array(step).astype(dtype) for step in (-1, 0, 1))])
    fuses(lambda a, b: (a // b, a % b, np.fmod(a, b)), a, b)
    for divisor in b[:: 1 << 12]:
        agree(lambda a, b: (a // b, a % b), a, divisor)


@each_type
def test_each_conversion_has_numpys_bits(dtype):
    x = edge_pairs(dtype)[0]
    agree(lambda x: [(x + x).astype(target) for target in TYPES], x)
    # For these, NumPy's own result for a float out of range may depend on the array's strides.
    erratic = ("uint32", "uint64", *(() if platform.machine() == "x86_64" else ("int8", "uint8", "int16", "uint16")))
    usual = [name for name in TYPES if np.dtype(dtype).kind != "f" or name not in erratic]
    account = actkit.fuse(lambda x: [x.astype(target) for target in usual]).explain(x)
    assert "unfused" not in account


@pytest.mark.slow
@pytest.mark.parametrize("function", [operator.add, operator.truediv, operator.lt, operator.floordiv])
def test_mixed_types_and_numbers(function):
    for first, second in itertools.combinations(["bool", "uint8", "int16", "int64", "uint64", "float16", "float32"], 2):
        agree(lambda a, b: function(a, b), data(first), data(second, seed=1))
    for dtype, number in itertools.product(
        ["uint8", "float16"], [True, 3, -3, 300, 2**70, 0.1, np.int8(3), np.float64(0.1)]
    ):
        agree(lambda a, b: (function(a, b), function(b, a)), data(dtype), number)


def test_integers_wrap_and_float16_is_rounded_after_each_op():
    fuses(lambda x: (x + 200) // 2 - x * x, data("uint8"))
    fuses(lambda x: (x + 1000) - 1000 + x * x / 3, data("float16"))
    fuses(lambda x: (x << 3 | x >> 2) ^ ~x % 7 + x**3, data("int16"))


def test_in_place_and_out_and_where():
    def function(x, y, out):
        y = y * 2
        y += x
        np.multiply(y, x, out=y, where=x > 0)
        np.exp(y / 100, out, where=y < 3)
        out *= 2
        return np.subtract(out, 1, out=(out,), dtype=np.float64)

    fuses(function, data(), data(seed=1), data("float64"), tolerance=2**30)


def test_a_write_to_an_argument_is_one_pass_into_its_memory():
    def function(x, mean):
        x -= mean[None, :]
        x /= mean[None, :]
        np.clip(x, -1, 1, out=x)

    fuses(function, data(), np.float32([1, 2, 3]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.clip(x * 2, -1, 3) + x.clip(None, 2) + np.clip(x, x * 0.5, None),
        lambda x: np.where(x > 1, x, 0.5) + np.where(x, 1, 2),
        lambda x: np.select([x < -1, x > 1], [x * 2, -x], 7),
        lambda x: np.round(x * 3) + np.around(x, 2) + (x * 99).round(-1),
        lambda x: np.nan_to_num(np.sqrt(x) / (x > 2), nan=3, posinf=5),
        lambda x: np.copy(x.T).T + x.copy() + np.array(x, np.float64),
        lambda x: np.ones_like(x) + np.zeros_like(x, np.int8) + np.full_like(x, 2.5) * x,
        lambda x: np.ascontiguousarray(np.asanyarray(np.asarray(x * 2, "float64")).T),
        lambda x: np.asfortranarray(np.float64(x) + 1),
        lambda x: (x * 2)[10:, ::-1, 1] - (x + 1)[:-10, :, 0],
        lambda x: (x + 1).T[None] * np.moveaxis(x * 2, -1, 0).swapaxes(1, 2),
        lambda x: (x * 2).reshape(-1, 3) + np.expand_dims(x, 0).squeeze().reshape((-1, 3)),
        lambda x: np.stack([x[..., 0] + x[..., 1], x[..., 2] * 2], axis=-1),
        lambda x: np.stack([x[..., at] * at for at in range(3)]),
        lambda x: np.concatenate((x[..., 1:] * 2, x[..., :2] + 1), -1),
        lambda x: np.dstack([x[..., 0] / 2, x[..., 1] > 0]),
        lambda x: (x + 1) - [1, 2, 3],
    ],
)
def test_a_function_is_one_pass(function):
    fuses(function, data())


def test_parts_of_unequal_widths_take_a_pass_each():
    fuses(lambda x: np.concatenate((x[..., 1:] * 2, x[..., :1] + 1), -1), data(), passes=2)


def test_slices_are_assigned_in_one_pass():
    def corners(boxes):
        out = np.empty_like(boxes)
        half = boxes[:, 2] / 2
        out[:, 0], right = 0, boxes[:, 0] + half
        out[:, 0] = boxes[:, 0] - half
        out[:, 1] = boxes[:, 1] - boxes[:, 3] / 2
        out[:, 2] = right
        out[:, 3] = out[:, 1] + boxes[:, 3]
        out[:, 3] += 1
        return out

    agree(corners, data(shape=(25200, 4)))

    def swap(x):
        first = x[:, 0] + 0
        x[:, 0] = x[:, 1]
        x[:, 1] = first

    fuses(swap, data(shape=(25200, 4)))


def test_masks():
    def function(x):
        y = x * 2
        y[x < 0] = 0
        y[y > 9] += 1
        mask = x > 1
        y[mask] = np.sqrt(x[mask]) * y[mask]
        y[~mask] = x[~mask] / 3
        y[x[..., 0] > 7] = (1, 2, 3)
        return y

    fuses(function, data())
    agree(lambda x: (x * 2)[x > 1] + 1, data())
    agree(lambda x: ((x * 2)[x > 100] + 1, len(x[x > 1]), x[x > 1].max()), data())


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
@pytest.mark.parametrize("entries", ["bool", "uint8", "float16", "float32", "int64"])
def test_a_table(dtype, entries):
    table = data(entries, 2 ** (8 * np.dtype(dtype).itemsize) + 3)
    fuses(lambda x, table: table[x + 1] != table.take(x), data(dtype), table)


def test_a_short_table_checks_its_indices():
    assert agree(lambda x, table: table[x % 10] * 2, data("int8"), data(shape=10)).shape == SHAPE
    assert agree(lambda x, table: table[x % 10 - 10] * 2, data("int8"), data(shape=10)).shape == SHAPE
    assert agree(lambda x, table: table[x % 11] * 2, data("int8"), data(shape=10))[0] == "IndexError"


@pytest.mark.parametrize("dtype", ["int16", "float32", "float64"])
def test_a_small_matrix(dtype):
    x, matrix = data(dtype), data(dtype, (3, 4))
    fuses(lambda x, m: (x + 1) @ m, x, matrix, tolerance=2)
    fuses(lambda x, m: np.dot(x * 2, m[:, 0]) + 1, x, matrix, tolerance=2)
    fuses(lambda x, m: m.T @ (x.reshape(3, -1) + 1), x, matrix, tolerance=2)


def test_a_costly_operand_of_a_product_is_stored_first():
    fuses(lambda x, m: np.exp(x) ** 0.3 @ m, data(), data(shape=(3, 4)), passes=2, tolerance=4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x * np.arcsinh(w),
        lambda x, w: (abs(x * np.arcsinh(w))).sum(0),
        lambda x, w: actkit.layer_norm(x) * np.arcsinh(w),
    ],
    ids=["element-wise", "sum", "norm"],
)
def test_a_costly_value_is_stored_before_a_pass_broadcasts_it(function, monkeypatch):
    programs, run_loop = [], CpuRecorder.run_loop
    monkeypatch.setattr(CpuRecorder, "run_loop", lambda *args: (programs.append(args[1]), run_loop(*args)))
    fuses(function, data(shape=(9, 70_000)), data(shape=70_000), tolerance=4)
    assert [len(program.inputs) for program in programs if ops.asinh in program.ops] == [1]
    assert any(ops.fast_path in program.ops for program in programs) == ("layer_norm" in function.__code__.co_names)


def test_a_stored_value_has_numpys_bits_if_the_pass_rounds_it():
    x, y = data(shape=20_000), data(shape=(9, 1))
    agree(lambda x, y: (np.arcsinh(x) * y * 1e7).astype(np.int64), x, y)


def test_scipys_functions():
    special = scipy.special

    def function(x):
        p = special.expit(x / 2)
        return (
            special.logit(p)
            + special.log_expit(x)
            + special.erf(x)
            + special.xlogy(np.maximum(x, 0), p)
            + special.ndtr(x)
        )

    fuses(function, data(), tolerance=30)
    edges = np.resize([0.0, -0.0, -1, 1, 0.3, 5, np.inf, -np.inf, np.nan], 20_000)
    fuses(lambda x: special.entr(x * 2), edges, tolerance=4)


@each_type
@pytest.mark.parametrize("name", [*table.reductions.NAMES, "norm"])
def test_a_reduction(name, dtype):
    reduce, x = getattr(np.linalg if name == "norm" else np, name), data(dtype)
    if dtype in FLOATS:  # so that a product stays in range
        x = np.where(x > 7.9, np.nan, 1 + x / 1e4).astype(dtype) if "nan" in name else 1 + x / 1000
    for keywords in ({"axis": 0}, {"axis": -1, "keepdims": True}):
        is_loose = dtype == "float16" and name.removeprefix("nan") in ("sum", "mean", "var", "std", "prod", "norm")
        if not is_loose:  # there NumPy's own sums are far off; see the next test
            agree(lambda x: reduce(x * x, **keywords), x, tolerance=200)  # noqa: B023


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_sum_is_at_least_as_accurate_as_numpys(dtype):
    x = abs(data(dtype, (4000, 30)))
    for axis in (0, 1):
        true = (x * x / 8).sum(axis, np.float64)
        plain = lambda x: (x * x / 8).sum(axis)  # noqa: B023, E731
        assert abs(actkit.fuse(plain)(x) - true).mean() <= 1.1 * abs(plain(x) - true).mean()


@pytest.mark.parametrize("axis", [None, 0, -1])
def test_a_sum_of_negative_zeros(axis):
    for initial in (-0.0, 0.0):
        agree(lambda x, initial: np.signbit((x * 2).sum(axis, initial=initial)), -np.zeros(SHAPE, np.float32), initial)


def test_reductions_fuse():
    def guarded(x):
        if np.any(x < -9) or not np.isfinite(x).all():
            raise ValueError("out of range")
        return np.count_nonzero(x > 0), (x * 2).argmax(), np.mean(x + 9, where=x > 0)

    def softmax(x):
        e = np.exp(x - x.max(axis=-1, keepdims=True))
        return e / e.sum(axis=-1, keepdims=True)

    fuses(guarded, data(), passes=5, tolerance=8)
    fuses(softmax, data(shape=(600, 500)), tolerance=8)
    fuses(lambda x: (x - x.mean((0, 1))) / x.std((0, 1), ddof=1), data("uint8"), passes=3, tolerance=1000)


def test_kernels_join_and_keep_their_own_types():
    centred = actkit.kernel(lambda x, by=128: x - by)

    def function(x, weight):
        y = actkit.layer_norm(actkit.gelu(centred(x + 100) / 50), weight=weight)
        return actkit.relu(y, inplace=True) * 2

    fuses(function, data("uint8"), np.float32([1, 2, 3]), tolerance=4)
    agree(lambda x: actkit.minmax(x * 2, 0), data())
    agree(lambda x: actkit.moments(x * 2, 0, keepdims=True), data(), tolerance=4)
    agree(lambda x: actkit.normalize(x + 1, [1, 2, 3], [1, 2, 3]), data("uint8"))
    agree(lambda x: actkit.sigmoid(x * 2, out=x), data())
    assert agree(lambda x: actkit.layer_norm(x * 2, eps=-1), data())[0] == "ValueError"


@pytest.mark.parametrize("order", ["C", "F"])
def test_the_order_of_a_result_where_numpy_reuses_a_temporary(order):
    def function(x, y):
        named = x * 2
        return (x * 2) + y, y * (x + 1), named + y

    agree(function, np.asarray(data("float64"), order=order), np.asfortranarray(data("float64")[::-1])[::-1])
    agree(function, np.asarray(data("float64"), order=order), data("float64"))


def test_a_kernel_takes_strided_views_and_small_deferred_arrays():
    fuses(lambda x: actkit.relu(x[::-1, ::2]) + actkit.relu((x * 2)[:, 1::2]), data())
    fuses(lambda x: actkit.relu(x[::-1, :, 0], inplace=True), data())
    for seed in range(2):
        agree(lambda x: actkit.relu((x * 2).max(0)), data(seed=seed))
        agree(lambda x: actkit.relu((x.T * 2).max(-1)), data(seed=seed))
        agree(lambda x: actkit.normalize(x, x.min((0, 1)), x.max((0, 1))), data(seed=seed))


def test_a_selection_is_converted_by_its_own_rank_and_order():
    def function(x):
        rows, elements = x[x[..., 0] > 0], x.T[x.T > 0]
        return np.ascontiguousarray(elements) is elements, np.array(x[x > 0], ndmin=3), np.asfortranarray(rows)

    def masked(x):
        x[x > 0] = x[x > 0].astype(np.float16) * 2

    agree(function, data())
    fuses(masked, data())


def test_unusual_arguments():
    agree(lambda x: (np.atleast_1d(x * 2, 1), np.max(x * 2, initial=None), np.sum(a=x > 0)), data())
    fuses(lambda x: np.clip(x, a_min=0, a_max=1) + x.clip(2) + x.clip(max=1, out=None) + np.add(x, 1, None), data())


@pytest.mark.parametrize(
    "function",
    [
        *[lambda x: np.stack([x * 2] * 9), lambda x: np.add(x, 1, where=x > -9, out=None), lambda x: x * [[1], [2, 3]]],
        *[lambda x: np.full_like(x, x[0, 0]), lambda x: np.ones_like(x * 2, shape=3), lambda x: np.select([x > 0], [])],
        *[lambda x: np.clip(x * 2, 0, 1, dtype="d"), lambda x: np.stack(x * 2), lambda x: (x > 0) @ np.ones(3, bool)],
        *[lambda x: np.sum(x * 2, 0, "d"), lambda x: np.sum(x * 2, dtype="i4"), lambda x: np.sum(x * 2, dtype=bool)],
        *[lambda x: np.var(x * 2, -1, ddof=2), lambda x: np.sum(x * 2, ()), lambda x: np.sum(x * 2, where=False)],
        *[lambda x: np.linalg.norm(x * 2, 3, 0), lambda x: np.max(x * 2, where=np.ones((2, *SHAPE), bool), initial=0)],
        *[lambda x: (x * 2).reshape(np.array([-1, 3])), lambda x: np.add(x, 1, out=np.empty(()))],
    ],
)
def test_what_is_refused_is_left_to_numpy(function):
    agree(function, data())


def test_a_result_is_stored_only_where_numpy_would_store_it():
    for out in (data(), data("float64"), data("int32"), data(shape=(2, *SHAPE)), data(shape=SHAPE[1:]), [0]):
        agree(lambda x, out: np.clip(x * 2, 0, 1, out=out), data(), out)
        agree(lambda x, out: np.add(x * 2, 1, out=out, where=x > 0), data(), out)
        agree(lambda x, out: np.copyto(out, x * 2), data(), out)
    agree(lambda x: (np.clip((x * 2)[x > 0], 1, 2, out=x[x > 0]), np.nan_to_num(np.sqrt(x)[x < 1], copy=False)), data())


def test_types_that_are_easily_confused():
    def retyped(x):
        y = x * 2
        y.dtype = np.int32
        return np.result_type(y).name

    agree(lambda x: [(x.astype(code) + 1).dtype.char for code in "qlQL"], data("int8", 16_411))
    agree(lambda x: ((x > 0) ** 2, (x > 0) ** 3, (x > 0) ** 0.5), data())
    agree(lambda x: np.where(x > 0, x, 2**60 + 2**36 + 1), data())
    with warnings.catch_warnings(action="ignore"):  # newer versions of NumPy deprecate setting a dtype
        agree(retyped, data())


@pytest.mark.parametrize("function", [min, max, any, all])
@pytest.mark.parametrize("dtype", ["float16", "float64", "uint8", "bool"])
def test_pythons_own_reductions(function, dtype):
    def written_first(x):
        x[::2] = 1
        return function(x[::-1])

    x = data(dtype, 20_000)
    fuses(lambda x: function(x * x + x), x)
    for each in (lambda x: function(x), written_first, lambda x: function(x.reshape(2, -1)), lambda x: function(x, x)):
        agree(each, x)


@pytest.mark.parametrize("function", [min, max, any, all])
@pytest.mark.parametrize("first", [[np.nan, 1], [1, np.nan], [0.0, -0.0], [-0.0, 0.0]])
def test_pythons_own_reductions_keep_the_first_nan_or_zero(function, first):
    agree(lambda x: repr(function(x * 2)), np.resize(np.float32(first), 20_000))


def test_a_write_to_an_array_that_is_computed_as_its_operands_are_read():
    def function(x, y):
        largest, old = x.max(axis=2, keepdims=True), y[..., :1] * 2
        y += 1
        return np.add(largest[::-1], old, out=largest)

    agree(function, data(), data(seed=1))


@pytest.mark.slow
def test_a_masked_write_to_a_strided_array_may_end_a_long_chain():
    def function(x, y, mask):
        for _ in range(200):
            y = y + 1
            np.add(y, 1, out=x[::2], where=mask)

    agree(function, data("int32", 1 << 15), data("int32", 1 << 14), data("bool", 1 << 14))


def test_a_variant_of_a_type_keeps_it_on_every_call():
    fused, x = actkit.fuse(lambda x: x * 3 + 1), data("int64")
    for each in (x, x, x.astype(np.longlong), pickle.loads(pickle.dumps(x))):
        assert fused(each).dtype.char == each.dtype.char
    assert "unfused" not in fused.explain(each)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="NumPy chooses otherwise on other processors")
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_zeros_of_a_rectifier_have_numpys_signs(dtype):
    def function(x):
        return [*map(np.signbit, (np.maximum(x * 0, 0), np.minimum(0, x * 0), np.clip(x * 0, 0, 6)))]

    agree(function, data(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_power_of_a_half_is_a_root_only_if_it_is_in_numpy(dtype):
    x = np.array([-np.inf, 0, -0.0, 4, 9, -1] * 4000, dtype)
    for half in (0.5, x.dtype.type(0.5), np.array(0.5, dtype), [0.5], np.full_like(x, 0.5)):
        agree(lambda x, y: (1 / np.power(x, y), 1 / x**y), x, half, tolerance=2)


def assert_same_special_values(function, *args):
    """Where both give a zero or an infinity, it has one sign. A NaN is one in both."""
    expected, found = function(*args), actkit.fuse(lambda *args: function(*args))(*args)
    assert (np.isnan(found) == np.isnan(expected)).all() and (np.isinf(found) == np.isinf(expected)).all(), function
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all(), function


@pytest.mark.parametrize("dtype", ["float32", *(pytest.param(t, marks=pytest.mark.slow) for t in FLOATS[::2])])
def test_signs_of_zero_and_special_values(dtype):
    table.add_loaded_libraries()
    operands, of_scipy = edge_pairs(dtype), {x for x in vars(scipy.special).values() if id(x) in table.HANDLERS}
    for ufunc in (UFUNCS | of_scipy) - {np.fmin, np.fmax}:  # their choice between zeros is free
        if any(each.endswith("d->d") for each in ufunc.types):
            assert_same_special_values(ufunc, *operands[: ufunc.nin])
    for weights in ([-1, -1], [0, 1], [[-1, 0], [-1, 1]]):
        assert_same_special_values(operator.matmul, np.stack(operands, -1) / 2, np.array(weights, dtype))


@pytest.mark.parametrize("reduce", [np.nanmax, np.nanmin, np.max, np.nansum])
def test_an_initial_value_of_nan(reduce):
    agree(lambda x: reduce(np.sqrt(x), -1, initial=np.nan), data())
