"""The element-wise mathematics available inside a user's kernel, against mpmath and the standard's special cases."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from math import inf, nan, pi

import numpy as np
import pytest
from array_api_compat import array_namespace
from numpy.testing import assert_array_equal
from scipy import special

import actkit
from reference import samples
from reference.catalog import EXP_SEAMS, LOG_SEAMS, Bound
from reference.formulas import EXACT
from reference.ulp import exactly, mp, ulp_error
from tests.machines import LOWER_LEVELS, assert_no_faults, cpu_has_fma, machine_at, machine_of

BEYOND_THE_STANDARD = {"exp2": np.exp2, "cbrt": np.cbrt}
BEYOND_THE_STANDARD |= {name: getattr(special, name) for name in ("expit", "erf", "erfc", "ndtr")}
both_types = pytest.mark.parametrize("dtype", [np.dtype(np.float32), np.dtype(np.float64)], ids=str)


@dataclass(frozen=True, eq=False)
class Math:
    name: str
    true: Callable  # on finite, non-zero mpmath numbers
    special: list  # rows of operands and then the result; NaN gives NaN unless a row says otherwise
    ulp: float = 4
    landmarks: tuple = ()
    signed_zero: bool = True

    @property
    def arity(self):
        return len(self.special[0]) - 1


def odd(*rows):
    return [*rows, *(tuple(-float(value) for value in row) for row in rows)]


def even(*rows):
    return [*rows, *((-float(x), *rest) for x, *rest in rows)]


def odd_in_first(*rows):
    return [*rows, *((-float(a), b, -float(result)) for a, b, result in rows)]


def symmetric(*rows):
    return [*rows, *((b, a, result) for a, b, result in rows)]


def true_pow(x, y):
    size = EXACT.exp(y * mp.log(abs(x)))
    if x > 0:
        return size
    return (-size if int(y) % 2 else size) if mp.isint(y) else nan


def true_logaddexp(a, b):
    return max(a, b) + mp.log1p(EXACT.exp(-abs(a - b)))


def true_sinh(x):
    return (EXACT.expm1(x) - EXACT.expm1(-x)) / 2


ANGLES = (*(k * pi / 4 for k in (1, 2, 3, 4, -2, 6, 8, 200, 20002, 400000)), 2.0**15, 2.0**17, 2.0**20, 2.0**30, 1e22)
ANGLES += (2.0**40, *(k * pi / 2 for k in (10**6 + 1, 10**8, 10**11 + 3)), 21053343141.0, 1783366216531.0 / 2)
HALVES = (0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -2.5, 2.0**22 + 0.5, 2.0**23, -(2.0**23), 2.0**31, 2.0**51 + 0.5, 2.0**52)
HALVES += (-(2.0**52), 2.0**63)
UNIT_SEAMS = (-1.0, -0.5, 0.5, 0.5**0.5, 1.0)
HYPERBOLIC_SEAMS = (*EXP_SEAMS, 89.415985, -89.415985, 710.47586, -710.47586)
UNBOUNDED = odd((0, 0), (inf, inf))
LOGARITHM = [(0, -inf), (-0.0, -inf), (1, 0), (inf, inf), (-1, nan), (-inf, nan)]
EXPONENTIAL = [(0, 1), (-0.0, 1), (inf, inf), (-inf, 0)]

# fmt: off
UNARY = (
    Math("abs", abs, even((0, 0), (inf, inf)), 0),
    Math("negative", operator.neg, odd((0, -0.0), (inf, -inf)), 0),
    Math("positive", operator.pos, UNBOUNDED, 0),
    Math("real", operator.pos, UNBOUNDED, 0),
    Math("conj", operator.pos, UNBOUNDED, 0),
    Math("sign", mp.sign, odd((0, 0), (inf, 1)), 0, signed_zero=False),
    Math("ceil", mp.ceil, [*UNBOUNDED, (-0.5, -0.0)], 0, HALVES),
    Math("floor", mp.floor, [*UNBOUNDED, (0.5, 0)], 0, HALVES),
    Math("trunc", lambda x: mp.sign(x) * mp.floor(abs(x)), [*UNBOUNDED, *odd((0.5, 0))], 0, HALVES),
    Math("round", mp.nint, [*UNBOUNDED, *odd((0.5, 0), (1.5, 2), (2.5, 2))], 0, HALVES),
    Math("square", lambda x: x * x, even((0, 0), (inf, inf)), 0.5),
    Math("reciprocal", lambda x: 1 / x, odd((0, inf), (inf, 0)), 0.5),
    Math("sqrt", EXACT.sqrt, [*odd((0, 0)), (inf, inf), (-1, nan), (-inf, nan)], 0.5),
    Math("cbrt", lambda x: mp.sign(x) * mp.cbrt(abs(x)), UNBOUNDED, landmarks=(1.0, 2.0, 4.0, -8.0, 27.0)),
    Math("exp", EXACT.exp, EXPONENTIAL, landmarks=EXP_SEAMS),
    Math("exp2", lambda x: EXACT.exp(x * mp.ln2), EXPONENTIAL,
         landmarks=(0.5, -0.5, 128.0, -126.0, -149.0, 1024.0, -1022.0, -1074.0)),
    Math("expm1", EXACT.expm1, [*odd((0, 0)), (inf, inf), (-inf, -1)], landmarks=EXP_SEAMS),
    Math("log", EXACT.log, LOGARITHM, landmarks=LOG_SEAMS),
    Math("log2", lambda x: EXACT.log(x) / mp.ln2, LOGARITHM, landmarks=LOG_SEAMS),
    Math("log10", lambda x: EXACT.log(x) / mp.ln10, LOGARITHM, landmarks=(*LOG_SEAMS, 10.0, 1000.0)),
    Math("log1p", EXACT.log1p, [*odd((0, 0)), (-1, -inf), (inf, inf), (-2, nan), (-inf, nan)],
         landmarks=(-1.0, *(seam - 1 for seam in LOG_SEAMS))),
    Math("sin", mp.sin, odd((0, 0), (inf, nan)), landmarks=ANGLES),
    Math("cos", mp.cos, even((0, 1), (inf, nan)), landmarks=ANGLES),
    Math("tan", mp.tan, odd((0, 0), (inf, nan)), landmarks=ANGLES),
    Math("asin", lambda x: mp.asin(x) if abs(x) <= 1 else nan, odd((0, 0), (2, nan), (inf, nan)), landmarks=UNIT_SEAMS),
    Math("acos", lambda x: mp.acos(x) if abs(x) <= 1 else nan, [(1, 0), *even((0, pi / 2), (2, nan), (inf, nan))],
         landmarks=UNIT_SEAMS),
    Math("atan", mp.atan, odd((0, 0), (inf, pi / 2)), landmarks=(*UNIT_SEAMS, 2**0.5 - 1, 2**0.5 + 1)),
    Math("sinh", true_sinh, UNBOUNDED, landmarks=HYPERBOLIC_SEAMS),
    Math("cosh", lambda x: (EXACT.exp(x) + EXACT.exp(-x)) / 2, even((0, 1), (inf, inf)), landmarks=HYPERBOLIC_SEAMS),
    Math("tanh", EXACT.tanh, odd((0, 0), (inf, 1)), landmarks=(0.17328680, 0.55, 9.01, 19.06)),
    Math("asinh", mp.asinh, UNBOUNDED, landmarks=(1.0, 2.0**12, 2.0**26, 2.0**64)),
    Math("acosh", lambda x: mp.acosh(x) if x >= 1 else nan, [(1, 0), (inf, inf), (0, nan), (-1, nan), (-inf, nan)],
         landmarks=(1.0, 2.0, 2.0**12, 2.0**26, 2.0**64)),
    Math("atanh", lambda x: (EXACT.log1p(x) - EXACT.log1p(-x)) / 2, odd((0, 0), (1, inf), (2, nan), (inf, nan)),
         landmarks=UNIT_SEAMS),
    Math("expit", EXACT.expit, [(0, 0.5), (inf, 1), (-inf, 0)], landmarks=EXP_SEAMS),
    Math("erf", EXACT.erf, odd((0, 0), (inf, 1)), landmarks=(*UNIT_SEAMS, 3.92, 5.92), signed_zero=False),
    Math("erfc", EXACT.erfc, [(0, 1), (inf, 0), (-inf, 2)], 8, (*UNIT_SEAMS, 9.19, 10.05, 26.54, 27.2)),
    Math("ndtr", EXACT.ndtr, [(0, 0.5), (inf, 1), (-inf, 0)], 8, (*UNIT_SEAMS, -12.95, -14.1, -37.5, -38.4)),
)
BINARY = (
    Math("add", operator.add, symmetric((inf, -inf, nan), (inf, 1, inf), (0, -0.0, 0), (-0.0, -0.0, -0.0), (1, -1, 0)),
         0.5),
    Math("subtract", operator.sub, [(inf, inf, nan), (1, inf, -inf), (-0.0, 0, -0.0), (0, 0, 0), (1, 1, 0)], 0.5),
    Math("multiply", operator.mul, symmetric(*odd_in_first((inf, 0, nan), (inf, -2, -inf), (0, 2, 0))), 0.5),
    Math("divide", operator.truediv,
         odd_in_first((inf, inf, nan), (0, 0, nan), (0, -2, -0.0), (1, 0, inf), (1, -0.0, -inf), (1, inf, 0)), 0.5),
    Math("maximum", max, symmetric((inf, 1, inf), (-inf, 1, 1)), 0),
    Math("minimum", min, symmetric((inf, 1, 1), (-inf, 1, -inf)), 0),
    Math("copysign", lambda a, b: abs(a) * mp.sign(b),
         even((2, -0.0, -2), (2, 0, 2), (0, -1, -0.0), (inf, -inf, -inf), (2, nan, 2), (2, -nan, -2)), 0),
    # The standard allows two answers for an infinite dividend, and for an infinite divisor of the other sign.
    Math("floor_divide", lambda a, b: mp.floor(a / b),
         [*odd_in_first((inf, inf, nan), (0, 0, nan), (0, 2, 0), (0, -2, -0.0), (1, 0, inf), (1, -0.0, -inf)),
          (1, inf, 0), (-1, -inf, 0), (-7, 2, -4)]),
    Math("remainder", operator.mod,
         [*even((inf, inf, nan), (inf, 2, nan), (0, 0, nan), (1, 0, nan), (1, -0.0, nan), (0, 2, 0), (0, -2, -0.0)),
          *odd((1, inf, 1), (1, -inf, -inf), (-7, 2, 1))]),
    Math("hypot", mp.hypot, symmetric(*even((inf, nan, inf), (inf, 1, inf), (0, -3, 3), (0, -0.0, 0)))),
    Math("logaddexp", true_logaddexp,
         symmetric((inf, 1, inf), (inf, inf, inf), (inf, -inf, inf), (-inf, 2, 2), (-inf, -inf, -inf))),
    Math("atan2", mp.atan2, odd_in_first(
        (0, 1, 0), (0, 0, 0), (0, -0.0, pi), (0, -1, pi), (1, 0, pi / 2), (1, -0.0, pi / 2), (1, inf, 0), (1, -inf, pi),
        (inf, 1, pi / 2), (inf, -1, pi / 2), (inf, inf, pi / 4), (inf, -inf, 3 * pi / 4))),
    Math("pow", true_pow, [
        (nan, 0, 1), (nan, -0.0, 1), (1, nan, 1), (1, 1e30, 1), (-2, 0.5, nan), (-1, 1e30, 1),
        *even((2, inf, inf), (2, -inf, 0), (0.5, inf, 0), (0.5, -inf, inf), (1, inf, 1), (1, -inf, 1), (0, 0, 1)),
        *even((inf, 0, 1), (inf, 2, inf), (inf, 0.5, inf), (inf, -2, 0), (0, 2, 0), (0, 0.5, 0), (0, -2, inf)),
        *odd_in_first((inf, 3, inf), (inf, -3, 0), (0, 3, 0), (0, -3, inf))]),
)
# fmt: on
ALL = UNARY + BINARY
every_function = pytest.mark.parametrize("function", ALL, ids=lambda function: function.name)


def call(name, *operands):
    return (BEYOND_THE_STANDARD.get(name) or getattr(array_namespace(*operands), name))(*operands)


@cache
def kernel_of(*names, arity):
    def results(*operands):
        return tuple(call(name, *operands) for name in names)

    return actkit.kernel((lambda x: results(x)) if arity == 1 else (lambda a, b: results(a, b)))


def apply_alone(name, *operands):
    return kernel_of(name, arity=len(operands))(*operands)[0]


def apply_among_others(name, *operands):
    """The same result from a kernel that computes a score of functions, so that few kernels are compiled."""
    group = next(names for names in GROUPS if name in names)
    return kernel_of(*group, arity=len(operands))(*operands)[group.index(name)]


GROUPS = [[function.name for function in group] for group in (UNARY[:19], UNARY[19:], BINARY)]


def unary_inputs(function, dtype):
    parts = [samples.extremes(dtype), samples.whole_range(dtype, 250), samples.logarithmic(dtype, 400, high=24)]
    parts += [samples.uniform(dtype, 200, (-limit, limit), seed=limit) for limit in (1, 4, 40)]
    return np.concatenate([*parts, samples.around(dtype, (0, *function.landmarks), neighbours=3, farther=16)])[None]


def power_inputs(dtype):
    """Exponents that spread the results over the whole range, bases near 1, and negative bases."""
    bases = np.concatenate([np.abs(samples.whole_range(dtype, 300)), samples.around(dtype, [1], farther=300)])
    bases = np.concatenate([bases, samples.uniform(dtype, 300, (0.5, 2))])
    log_of_largest = np.log(np.finfo(dtype).max)
    exponents = samples.uniform(dtype, len(bases), (-1.2 * log_of_largest, log_of_largest), seed=1) / np.log(bases)
    whole = samples.uniform(dtype, 200, (-9, 9)), samples.uniform(dtype, 200, (-30, 30), seed=1).round()
    return np.concatenate([(bases, exponents), whole], axis=1)


def binary_inputs(function, dtype):
    spreads = samples.whole_range(dtype, 600), samples.logarithmic(dtype, 800), samples.uniform(dtype, 800, (-8, 8))
    parts = [samples.pairs(samples.extremes(dtype)), *(spread.reshape(2, -1) for spread in spreads)]
    parts.append(spreads[0][:200] * np.stack([np.ones(200, dtype), spreads[2][:200]]))  # alike in size, at any size
    parts.append(samples.pairs(np.array([0.1, -0.1, 0.3, 1, -1, 2.5, 6, -6], dtype)))  # quotients near a whole number
    return np.concatenate([*parts, power_inputs(dtype)] if function.name == "pow" else parts, axis=1)


@cache
@np.errstate(all="ignore")
def inputs_and_true_values(function, dtype):
    operands = (unary_inputs if function.arity == 1 else binary_inputs)(function, dtype)
    operands = np.ascontiguousarray(operands[:, (np.isfinite(operands) & (operands != 0)).all(axis=0)])
    return operands, exactly(function.true, *operands)


def range_faults(machine, apply, function, dtype):
    operands, true = inputs_and_true_values(function, dtype)
    result = machine.run(partial(apply, function.name), *operands)
    assert result.dtype == dtype
    return machine.faults(function.name, Bound(function.ulp), operands, result, true)


def special_case_faults(machine, apply, function, dtype):
    with_nan = [(nan, nan)] if function.arity == 1 else [(nan, 2, nan), (nan, nan, nan), (2, nan, nan)]
    rows = function.special + with_nan[: 2 if function.name == "copysign" else 3]
    *operands, expected = np.array(rows, dtype).T.copy()
    result = machine.run(partial(apply, function.name), *operands)

    # A case whose answer is a multiple of pi is held to the function's bound; the rest are exact.
    tolerance = np.where(expected * 2 == np.round(expected * 2), 0, function.ulp)
    wrong = (ulp_error(result, expected) > tolerance) | (np.isinf(result) != np.isinf(expected))
    if function.signed_zero:
        wrong |= (expected == 0) & (np.signbit(result) != np.signbit(expected))
    return [f"{dtype} {function.name}{rows[i][:-1]} = {result[i]}, not {expected[i]}" for i in np.flatnonzero(wrong)]


def applier(backend):
    return apply_among_others if backend.runs_on == "cupy" else apply_alone


@pytest.mark.filterwarnings("ignore::actkit.TraceWarning")
@every_function
def test_ordinary_values(function):
    operands = np.float32([[-2.6, -0.7, 0.3, 0.8, 1.7, 5.2], [1.1, 0.45, -1.3, 2.3, 0.6, 3]])[: function.arity]
    errors = ulp_error(apply_alone(function.name, *operands), exactly(function.true, *operands))
    assert errors.max() <= function.ulp + 1  # which a processor without FMA is allowed


@pytest.mark.filterwarnings("ignore::actkit.TraceWarning")
@pytest.mark.skip_on(
    "jax", reason="JAX flushes subnormal numbers", when=lambda function, **_: function.name == "remainder"
)
@pytest.mark.skip_on(
    "torch", reason="torch's sqrt is not always correctly rounded", when=lambda function, **_: function.name == "sqrt"
)
@pytest.mark.slow
@both_types
@every_function
def test_whole_range(backend, function, dtype):
    assert_no_faults(range_faults(machine_of(backend), applier(backend), function, dtype))


@pytest.mark.filterwarnings("ignore::actkit.TraceWarning")
@pytest.mark.also_on("jax")
@pytest.mark.parametrize(
    "dtype", [np.dtype(np.float32), pytest.param(np.dtype(float), marks=pytest.mark.slow)], ids=str
)
@every_function
def test_special_cases(backend, function, dtype):
    assert_no_faults(special_case_faults(machine_of(backend), applier(backend), function, dtype))


@pytest.mark.slow
@pytest.mark.parametrize("level", LOWER_LEVELS)
def test_lower_x86_levels(level):
    faults = []
    with machine_at(level) as machine:
        for dtype in map(np.dtype, (np.float32, np.float64)):
            for function in ALL:
                faults += range_faults(machine, apply_alone, function, dtype)
                faults += special_case_faults(machine, apply_alone, function, dtype)
            faults += exact_function_faults(machine, dtype)
    assert_no_faults(faults)


def exact_functions(a, b):
    """The functions whose answer leaves no room for rounding, so that NumPy's is the true one."""
    xp = array_namespace(a, b)
    tests = {name: getattr(xp, name)(a) for name in ("isfinite", "isinf", "isnan", "signbit")}
    comparisons = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
    tests |= {name: getattr(xp, name)(a, b) for name in comparisons}
    for family in ("logical", "bitwise"):
        tests |= {f"{family}_{op}": getattr(xp, f"{family}_{op}")(a > 0, b > 0) for op in ("and", "or", "xor")}
    tests |= {name: getattr(xp, name)(a > 0) for name in ("logical_not", "bitwise_invert")}
    return tests | {"nextafter": xp.nextafter(a, b), "clip": xp.clip(a, -0.5, 2.0), "where": xp.where(a < b, a, b)}


@cache
def exact_kernel():
    return actkit.kernel(lambda a, b: tuple(exact_functions(a, b).values()))


def apply_exact_functions(a, b):
    return exact_kernel()(a, b)


@np.errstate(all="ignore")
def exact_function_faults(machine, dtype):
    operands = np.concatenate(
        [samples.pairs(samples.extremes(dtype)), samples.logarithmic(dtype, 400).reshape(2, -1)], 1
    )
    covered = machine.covers(*operands)
    faults = []
    for (name, true), result in zip(exact_functions(*operands).items(), machine.run(apply_exact_functions, *operands)):
        assert result.dtype == true.dtype
        wrong = (result != true) & ~(np.isnan(result) & np.isnan(true)) & covered & machine.covers(true)
        faults += [f"{dtype} {name} of {operands[:, i]} is {result[i]}" for i in np.flatnonzero(wrong)[:1]]
    return faults


@pytest.mark.filterwarnings("ignore::actkit.TraceWarning")
@pytest.mark.skip_on("jax", reason="JAX flushes subnormal numbers")
@both_types
def test_comparisons_logic_and_selection(backend, dtype):
    assert_no_faults(exact_function_faults(machine_of(backend), dtype))


@pytest.mark.no_cupy
@both_types
def test_a_power_that_the_type_can_hold_is_exact(backend, dtype):
    """Users truncate such results, or compare them with ==."""
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    cases = [
        ((root * scale) ** degree, count / degree, (root * scale) ** count)
        for root in range(1, 200)
        for degree in (1, 2, 4)
        for count in range(1, 54)
        for scale in (1.0, 2.0**-2)
        if root ** max(count, degree) < limit
    ]
    cases += [(2.0, n, 2.0**n) for n in range(np.finfo(dtype).minexp, np.finfo(dtype).maxexp)]
    x, y, true = np.array(cases, dtype).T.copy()
    np.testing.assert_array_equal(machine_of(backend).run(actkit.kernel(lambda x, y: x**y), x, y), true)


@pytest.mark.no_cupy
@both_types
@pytest.mark.parametrize("exponent", [-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4, 7, 2.25])
def test_powers_with_a_constant_exponent(backend, exponent, dtype):
    machine = machine_of(backend)
    x = np.concatenate([samples.whole_range(dtype, 200), samples.uniform(dtype, 200, (-4, 4))])
    x = x[np.isfinite(x)]
    result = machine.run(actkit.kernel(lambda x: x**exponent), x)
    true = exactly(lambda x: true_pow(x, mp.mpf(exponent)), x)
    assert_no_faults(machine.faults(f"pow[{exponent}]", Bound(4), [x], result, true))


@both_types
def test_the_root_of_a_cube_is_exact(dtype):
    roots = np.arange(1, int(2 ** ((np.finfo(dtype).nmant + 1) / 3)), dtype=dtype)
    for scale in (1, -0.5, 2.0**-49, 2.0**30):
        assert_array_equal(apply_alone("cbrt", (roots * scale) ** 2 * (roots * scale)), roots * scale)


@both_types
def test_one_huge_angle_does_not_change_its_neighbours(dtype):
    x = samples.uniform(dtype, 100, (-10, 10))
    mixed = np.where(np.arange(100) == 37, 1e30, x).astype(dtype)
    for name in ("sin", "cos", "tan"):
        assert_array_equal(np.delete(apply_alone(name, mixed), 37), np.delete(apply_alone(name, x), 37))


@both_types
def test_logaddexp_where_the_result_crosses_zero(dtype):
    a = samples.uniform(dtype, 200, (-6, -0.01))
    b = (np.log(-np.expm1(a.astype(np.float64))) * (1 + samples.logarithmic(np.float64, 200, -12, -2))).astype(dtype)
    assert ulp_error(apply_alone("logaddexp", a, b), exactly(true_logaddexp, a, b)).max() <= 4


@both_types
def test_logaddexp_beside_a_run_of_nans(dtype):
    a, b = samples.uniform(dtype, 400, (-6, 6)).reshape(2, 200)
    expected = apply_alone("logaddexp", a, b)
    a[13:90] = b[80:171] = expected[13:171] = np.nan
    assert_array_equal(apply_alone("logaddexp", a, b), expected)


@both_types
@pytest.mark.parametrize("name", ["log", "log2", "log10"])
def test_a_floor_does_not_change_a_logarithm(name, dtype):
    info, x = np.finfo(dtype), samples.logarithmic(dtype, 200, -37, 37)
    x[::25] = np.nan, -np.nan, np.inf, -np.inf, 0, -1, info.max, info.smallest_subnormal
    floor = float(info.tiny)
    floored = actkit.kernel(lambda x: getattr(np, name)(np.maximum(x, floor)))
    assert_array_equal(floored(x), apply_alone(name, np.maximum(x, floor)))


@both_types
@pytest.mark.parametrize("name", ["power", "remainder", "floor_divide", "logaddexp", "divide"])
def test_a_rare_branch_serves_every_vector_when_one_operand_is_broadcast(name, dtype):
    kernel = actkit.kernel(lambda x, y: getattr(np, name)(x, y))
    column, row = np.array([[0], [-2], [0.5], [2], [3], [1e30]], dtype), np.linspace(-4, 4, 513, dtype=dtype)
    for operands in ((column, row), (row, column)):
        assert_array_equal(kernel(*operands), kernel(*(x.copy() for x in np.broadcast_arrays(*operands))))


@pytest.mark.skipif(not cpu_has_fma(), reason="without FMA, the neighbour of a tie has another last bit anyway")
def test_an_exponent_halfway_between_two_is_rounded_to_the_even_one():
    """The two choices differ in the last bit. Each side of an even exponent must continue the values nearer to it."""
    exp2, halves = actkit.kernel(lambda x: np.exp2(x)), np.array([-0.5, 0.5])
    for even in (0, 2, -1020):
        assert_array_equal(exp2(even + halves), exp2(np.nextafter(halves, 0)) * 2.0**even)


def test_float32_powers_of_numbers_near_one():
    """There the logarithm's relative error is greatest, and a large exponent magnifies it."""
    rng = np.random.default_rng(0)
    x = rng.uniform(0.95, 1.05, 200_000).astype(np.float32)
    y = (rng.uniform(-87, 88, x.size) / np.log(np.float64(x) + 1e-12)).astype(np.float32)
    assert ulp_error(actkit.kernel(lambda x, y: x**y)(x, y), np.float64(x) ** np.float64(y)).max() <= 4
