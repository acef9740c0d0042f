"""Steps on integers are exact. The truth here is Python's own integers."""

import math
import operator

import numpy as np
import pytest

import actkit
from tests.arrays import INTEGERS, assert_same, assert_same_bits
from tests.call.test_kernels import run

no_cupy = pytest.mark.no_cupy
LOWEST, HIGHEST = -(2**63), 2**64 - 1  # what fits in 64 bits, with a sign or without


class Exact:
    """NumPy's functions on object arrays of Python's numbers, where a step that leaves 64 bits gives NaN."""

    def __init__(self, values):
        self.values = np.asarray(values, object)

    @staticmethod
    def step(function):
        def one(*numbers):
            try:
                result = math.nan if any(number != number for number in numbers) else function(*numbers)
            except (ZeroDivisionError, ValueError, OverflowError, MemoryError):
                return math.nan
            return result if LOWEST <= result <= HIGHEST else math.nan

        @np.errstate(all="ignore")
        def each(*operands):
            values = [x.values if isinstance(x, Exact) else np.asarray(x, object) for x in operands]
            return Exact(np.frompyfunc(one, len(operands), 1)(*values))

        return each

    def astype(self, dtype):
        return Exact.step(lambda a: min(max(a, np.iinfo(dtype).min), np.iinfo(dtype).max))(self)

    def reduced(self, function):
        return Exact.step(lambda *numbers: function(numbers))(*self.values.T[..., None])


def _left_shift(a, b):
    return a << min(b, 200)


for _name in "add sub mul floordiv mod and or xor lshift rshift lt le gt ge eq ne neg abs".split():  # noqa: SIM905
    _step = Exact.step(_left_shift if _name == "lshift" else getattr(operator, f"__{_name}__"))
    setattr(Exact, f"__{_name}__", _step)
    setattr(Exact, f"__r{_name}__", lambda a, b, step=_step: step(b, a))

PYTHON = {
    "maximum": Exact.step(max),
    "minimum": Exact.step(min),
    "where": Exact.step(lambda c, a, b: a if c else b),
    "sign": Exact.step(lambda a: (a > 0) - (a < 0)),
    "total": lambda a: a.reduced(sum),
    "largest": lambda a: a.reduced(max),
    "least": lambda a: a.reduced(min),
}
TRACED = {name: getattr(np, name) for name in ("maximum", "minimum", "where", "sign")}
TRACED |= {
    name: operator.methodcaller(method, -1, keepdims=True)
    for name, method in {"total": "sum", "largest": "max", "least": "min"}.items()
}

# In each step a and b are earlier arrays, and n is a number.
STEPS = [
    *["a + b", "a - b", "b - a", "a * b", "a // b", "a % b", "a + n", "n - a", "a * n", "a // n", "a % n", "n // a"],
    *["-a", "abs(a)", "sign(a) + b", "maximum(a, b)", "minimum(a, n)", "where(a < b, a, n)", "where(a >= n, b, a)"],
    *["(a == b) + a", "(a != n) * a", "a * 1 & b", "a * 1 | b", "a * 1 ^ b", "a & n", "a ^ n"],
    *["a >> 3", "a << 7", "a >> b % 70", "a << b % 66", "a.astype('int32') + b", "(a - b).astype('uint64')"],
    *["a.astype('int8') * b"],
]
REDUCING = ["a - least(b)", "largest(a) - b", "total(a) - b", "a % (1 + abs(total(b)))"]
NUMBERS = [*map(str, [0, 1, -1, 2, 10, 255, -3600, 2**24 + 1, 2**31, 2**53 + 1, -(2**63), 2**63, 2**64 - 1])]
NUMBERS += ["p", "q", "p", "q"]
EDGES = [
    sign * (2**power + step) for sign in (1, -1) for power in (0, 7, 24, 31, 53, 62, 63, 64) for step in (-1, 0, 1)
]


def random_integers(rng, dtype, shape):
    if dtype == "bool":
        return rng.random(shape) < 0.5
    info = np.iinfo(dtype)
    edges = np.array([edge for edge in EDGES if info.min <= edge <= info.max], dtype)
    spread = rng.integers(info.min, info.max, shape, dtype) >> rng.integers(0, info.bits, shape, dtype)
    return np.where(rng.random(shape) < 0.4, rng.choice(edges, shape), spread)


def random_source(rng, steps):
    names, lines = ["z", "y", "x"], ["def formula(x, y, z, /, p, q):"]
    for index in range(rng.integers(1, 5)):
        lines.append(f"a, b, n = {names[-1]}, {rng.choice(names)}, {rng.choice(NUMBERS)}")
        names.append(f"v{index}")
        lines.append(f"{names[-1]} = {rng.choice(steps)}")
    print(source := "\n    ".join([*lines, f"return {names[-1]}"]))  # shown when a test fails
    return source


def defined(source, functions):
    exec(source, scope := dict(functions))
    return scope["formula"]


def seeds(count):
    marks = [[no_cupy] * (seed > 2) + [pytest.mark.slow] * (seed >= 15) for seed in range(count)]
    return pytest.mark.parametrize("seed", [pytest.param(seed, marks=marks[seed]) for seed in range(count)])


@pytest.mark.filterwarnings("ignore::actkit.TraceWarning")
@seeds(150)
def test_random_formulas_give_the_true_integer(backend, seed):
    rng = np.random.default_rng([5, seed])
    source = random_source(rng, STEPS + REDUCING * 3 * (seed % 3 == 2))
    dtypes = rng.choice([*INTEGERS, "bool", "int64", "uint64"], 3)
    arrays = [random_integers(rng, dtype, (60, 5) if seed % 2 else (20, 19)) for dtype in dtypes]
    p, q = (int(rng.choice(np.array([3, -7, 1000, 2**40 + 1, -(2**62), 2**63 + 5], object))) for _ in "pq")
    true = defined(source, PYTHON)(*(Exact(x.astype(object) + 0) for x in arrays), p, q).values
    formula, known = defined(source, TRACED), true == true

    # A float32 operand makes that the working type, which must not matter.
    def outputs(scale, x, y, z, /, p, q):
        result = formula(x, y, z, p, q)
        return result.astype("int64"), result.astype("uint64"), result * scale

    work = rng.choice(["float32", "float64"])
    signed, unsigned, real = run(backend, outputs, np.ones(1, work), *arrays, p=p, q=q)
    assert signed[known].tolist() == [min(value, 2**63 - 1) for value in true[known]]
    assert unsigned[known].tolist() == [max(value, 0) for value in true[known]]
    wanted = [np.array(value, "int64" if value < 0 else "uint64").astype(work) for value in true[known]]
    assert_same_bits(real[known], np.array(wanted, work))


@pytest.mark.also_on("jax")
@no_cupy
@pytest.mark.parametrize(
    "dtypes", [("int64",) * 2, ("uint64", "int64"), ("int64", "uint64"), ("int32", "uint32"), ("int16",) * 2]
)
def test_division_of_many_pairs(backend, dtypes):
    rng = np.random.default_rng(0)
    a, b = (random_integers(rng, dtype, 20_000) for dtype in dtypes)
    b[b == 0] = 1
    pairs = [divmod(*pair) for pair in zip(a.tolist(), b.tolist())]
    results = run(backend, lambda a, b: ((a // b % 1_000_003).astype(int), (a % b % 1_000_003).astype(int)), a, b)
    fits = [quotient >= LOWEST for quotient, _ in pairs]
    assert np.transpose(results)[fits].tolist() == [[q % 1_000_003, r % 1_000_003] for q, r in pairs if q >= LOWEST]


ONES = np.ones(3, np.float32)


def test_a_date_beside_a_float32_column(backend):
    day = np.int32([20250099, 20250100, 20250101])
    assert_same(run(backend, lambda v, day: np.where(day == 20250101, v, 0), ONES, day), np.float32([0, 0, 1]))


def test_a_difference_of_timestamps(backend):
    t, wanted = np.int64([1750000001, 1750000060, 1750000000]), np.float32([1, 60, 0])
    assert_same(run(backend, lambda v, t: v * (t - 1_750_000_000), ONES, t), wanted)
    assert_same(run(backend, lambda v, t: v * (t - t.min()), ONES, t), wanted)
    assert_same(run(backend, lambda v, /, t, start: v * (t - start), ONES, t=t.tolist(), start=t[-1]), wanted)
    assert_same(run(backend, actkit.subtract, t, t[-1:], dtype="float32"), wanted)


def test_an_id_passes_through_a_selection(backend):
    ids = np.int64([123456789, 5, 2**62 + 1])
    result = run(backend, lambda s, ids: np.where(s > 0.5, ids, -1).astype(np.int64), ONES * [1, 0, 1], ids)
    assert_same(result, np.int64([123456789, -1, 2**62 + 1]))


@no_cupy
@pytest.mark.parametrize(
    ("formula", "true"),
    [
        (lambda a: a % 10, 7),
        (lambda a: np.fmod(-a, 10), -7),
        (lambda a: divmod(a, 10)[1], 7),
        (lambda a: np.round(np.floor(a)) - 2**60, 1),
        (lambda a: np.nan_to_num(a) - 2**60, 1),
        (lambda a: np.clip(a, 0, 2**61) - np.fmax(a - 3, 0), 3),
        (lambda a: np.select([a < 0, a > 2**60], [0, a]) & 3, 1),
        (lambda a: np.full_like(a, 2**60 + 3) - a, 2),
        (lambda a: (a >> 31) ** 2 % 1000, 2**58 % 1000),
        (lambda a: actkit.add(a, 1, dtype="int64") - a, 1),
        (lambda a: actkit.threshold(a, 2**60, -1) - 2**60, 1),
        (lambda a: a * a.shape[0] - np.int64([2**60]), 1),
        (lambda a: np.logical_and(a - 2**60, 1) + 0, 1),
        (lambda a: a * 0x9E3779B97F4A7C15 & 0xFFFF, (2**60 + 1) * 0x9E3779B97F4A7C15 & 0xFFFF),
    ],
)
def test_each_way_to_write_an_integer_operation(backend, formula, true):
    assert_same(run(backend, formula, np.int64([2**60 + 1])), np.float64([true]))


@no_cupy
@pytest.mark.parametrize(
    "formula",
    [
        *[lambda a, b: a * a, lambda a, b: a * a // 3, lambda a, b: a + a + a - b, lambda a, b: -a - a],
        *[lambda a, b: a // b, lambda a, b: a % b, lambda a, b: (a // b) * 2 + 1, lambda a, b: b // b],
        *[lambda a, b: np.maximum(a * a, 5), lambda a, b: np.minimum(a % b, 5), lambda a, b: abs(a * -16)],
        *[lambda a, b: np.where(a * a > 2**63, 1, 2), lambda a, b: b + (a * 16).max(), lambda a, b: b + (a * a).sum()],
    ],
)
def test_past_64_bits_and_for_a_zero_divisor_the_value_is_a_float(backend, formula):
    a, b = np.int64([2**63 - 1, -(2**63), 2**62, 0, 8]), np.int64([0, 0, 0, 0, 2])
    with np.errstate(all="ignore"):
        expected = formula(a.astype(float), b.astype(float))
    np.testing.assert_allclose(run(backend, formula, a, b), expected, rtol=1e-15)


@no_cupy
def test_shifts_never_wrap(backend):
    a, n = np.int64([1, 1, -3, 0, 12, -1]), np.int64([63, 70, 100, 5000, -2, 5000])
    assert run(backend, lambda a, n: a << n, a, n).tolist() == [2**63, 2**70, -3 * 2**100, 0, 3, -math.inf]
    assert run(backend, lambda a, n: (a << 80) >> n, a, n).tolist() == [2**17, 2**10, -1, 0, 12 * 2**82, -1]


@no_cupy
def test_an_integer_has_no_negative_zero(backend):
    x = np.int16([0, 1])
    assert_same_bits(run(backend, lambda x: np.copysign(1, -x), x), np.float32([1, -1]))


def test_numbers_alone_are_exact_too():
    last_digit = actkit.kernel(lambda a, b=0: (a - b) % 10)
    for _ in range(2):
        for a, digit in [(13, 3), (2**60 + 1, 7), (2**64 - 1, 5), (np.int64(2**60 + 1), 7), (2**70 + 1, 4), (-13, 7)]:
            assert last_digit(a) == digit and type(last_digit(a)) is np.float64
        for b, digit in [(13, 2), (2**60 + 1, 8), (2.5, 2.5), (-(2**63), 3), (np.uint8(6), 9)]:
            assert last_digit(5, b) == digit


@pytest.mark.parametrize("pack", [int, lambda n: [n], lambda n: np.array([n, n]), np.int64])
def test_a_trace_for_small_integers_serves_no_large_one(counts, pack):
    kernel, x = actkit.kernel(lambda x, /, n: (x + n) % 10), np.uint8([1, 2])
    for n in (5, 2**23 - 1, -(2**23), 2**23, 2**31, 2**60 + 1, 5, 2**63 - 1, 7):
        assert_same(kernel(x, pack(n)), np.float32([(1 + n) % 10, (2 + n) % 10]))
    assert counts["traces"] == counts["checks"] == 2


def test_formulas_on_narrow_data_stay_in_32_bits():
    window = actkit.kernel(lambda ct, /, lo, hi: (np.clip(ct - 1024, lo, hi) - lo) / (hi - lo))
    centre = actkit.kernel(lambda x, /, mean, k: (x - mean) / 58 + x * k // 7)
    for text in [
        window.explain(np.int16([1]), -100, 300),
        centre.explain(np.uint8([[1, 2, 3]]), np.array([123, 117, 104]), 3),
    ]:
        graph = text[text.index("graph:") : text.index("return")]
        assert "int32 = subtract" in graph and all("input" in line for line in graph.splitlines() if "int64" in line)


@pytest.mark.filterwarnings("ignore::actkit.TraceWarning")
@no_cupy
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64", "uint64"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((3, 2000), 1), ((40, 100), 1), ((100, 40), 0), ((70, 3), 1), ((70, 90), None)]
)
def test_reductions_of_integers_beside_floats(backend, dtype, shape, axis):
    def formula(x, n):
        total, largest = (getattr(n, name)(axis, keepdims=True) for name in ("sum", "max"))
        return x - x.max(axis, keepdims=True) + total % 1000 + (largest - n) % 7

    x, n = np.ones(shape, np.float32), random_integers(np.random.default_rng(0), dtype, shape)
    n = n >> 14 if n.itemsize == 8 else n
    assert_same(run(backend, formula, x, n), formula(x.astype(int), n.astype(object) + 0).astype(np.float32))


def test_a_sum_past_64_bits_does_not_wrap(backend):
    x = np.full(100, 2**62, np.int64)
    assert_same(run(backend, lambda x: x * 0 + x.sum(), x), np.full(100, 100 * 2.0**62))


@pytest.mark.parametrize("backend", ["numpy", "cupy"], indirect=True)
@pytest.mark.parametrize(("dtype", "power"), [("int32", 30), ("int64", 60), ("uint64", 63)])
def test_an_integer_is_rounded_to_bfloat16_once(backend, dtype, power):
    tie, step = 2**power + 2 ** (power - 8), 2 ** (power - 7)
    x = np.array([tie - 1, tie, tie + 1, tie + step - 1, 5], dtype)
    wanted = [2**power, 2**power, 2**power + step, 2**power + step, 5]
    assert run(backend, lambda x: x, x, dtype="bfloat16").astype(float).tolist() == wanted
    if dtype != "uint64":
        assert (-run(backend, lambda x: x, -x, dtype="bfloat16").astype(float)).tolist() == wanted


def test_an_int_function_computes_in_a_wider_dtype(backend):
    a, b = np.uint8([200, 0]), np.uint8([100, 1])
    assert_same(run(backend, actkit.add, a, b, dtype="int16"), np.int16([300, 1]))
    assert_same(run(backend, actkit.subtract, a, b, dtype="uint16"), np.uint16([100, 65535]))
    assert_same(run(backend, actkit.clamp_min, a, min=1000, dtype="int32"), np.int32([1000, 1000]))
    assert_same(run(backend, actkit.abs, np.int8([-128, 1]), dtype="uint16"), np.uint16([128, 1]))
    assert_same(run(backend, actkit.add, a, b, dtype="uint8"), np.uint8([44, 1]))


@pytest.mark.parametrize("op", ["sum", "prod", "min", "max", "argmax"])
@pytest.mark.parametrize("divisor", [3, np.int64([3, -5, 2]), np.int64([[3], [-5]])], ids=["number", "row", "column"])
def test_a_reduction_of_quotients_whose_divisor_is_broadcast(backend, op, divisor):
    def formula(a, /, divisor):
        return getattr(a % divisor, op)(0).astype(np.int64)

    a = np.int64([[2**60 + 1, 7, -9], [-4, 2**53 + 1, 5]])
    assert_same(run(backend, formula, a, divisor=divisor), formula(a, divisor))
