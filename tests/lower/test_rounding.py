"""Division and the square root are correctly rounded, also where the CPU backend computes them by iteration.

An iteration can go wrong only for a result that lies very near half way between two floats, so those are built here.
"""

import numpy as np
import pytest

import actkit

TYPES = [np.float32, np.float64]


def same_bits(a, b):
    return np.array_equal(a, b, equal_nan=True) and np.array_equal(np.signbit(a[a == 0]), np.signbit(b[b == 0]))


def roots_near_a_midpoint(precision, reach=4096):
    """Whole numbers x of `precision` bits, times 2**shift, that differ from an odd square by less than `reach`."""
    for shift in (precision + 1, precision + 2):
        for residue in range(1 - reach, reach, 8):
            root = 1
            for bit in range(3, shift):  # lift a square root of the residue, one bit at a time
                root += ((root * root - residue) >> bit & 1) << (bit - 1)
            for candidate in range(0, 1 << (precision + 2), 1 << (shift - 1)):
                for odd in (candidate + root, candidate - root):
                    x = (odd * odd - residue) >> shift
                    if odd.bit_length() == precision + 1 and x.bit_length() == precision:
                        yield x * 2.0**shift


@pytest.mark.parametrize("dtype", TYPES)
def test_square_roots_near_a_midpoint(dtype):
    x = np.array(list(roots_near_a_midpoint(np.finfo(dtype).nmant + 1)), dtype)
    assert x.size > 500
    x = np.tile(x, 2)  # so that each is in a whole unrolled iteration at least once
    assert same_bits(actkit.sqrt(x), np.sqrt(x))


def test_every_float16_square_root():
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        assert same_bits(actkit.sqrt(x), np.sqrt(x.astype(np.float64)).astype(np.float16))


@pytest.mark.parametrize("dtype", TYPES)
def test_quotients_near_a_midpoint(dtype, count=600):
    precision = np.finfo(dtype).nmant + 1
    top = 1 << precision
    random = np.random.default_rng(0).integers(top // 2, top, count) | 1
    divisors = [*range(top - count + 1, top, 2), *map(int, random)]
    rows = []
    for b in divisors:  # a * 2**shift is within a few units of an odd multiple of b
        inverses = [pow(2, -shift, b) for shift in (precision, precision + 1)]
        rows.append([k * inverse % b + extra for inverse in inverses for k in range(-16, 16) for extra in (0, b)])
    a, b = np.array(rows, dtype) / dtype(top), np.array(divisors, dtype)[:, None] / dtype(top)
    assert same_bits(actkit.divide(a, b), a / b)


@pytest.mark.parametrize("dtype", TYPES)
def test_division_by_a_number_over_the_whole_range(dtype):
    info = np.finfo(dtype)
    powers = np.ldexp(dtype(1.2345678), np.linspace(info.minexp - info.nmant, info.maxexp - 1, 277).astype(int))
    values = np.concatenate([powers, -powers, np.array([0.0, -0.0, np.inf, -np.inf, np.nan, info.max], dtype)])
    a, b = np.repeat(values, 64), values[::5, None]  # one value to an iteration, so none hides behind another's branch
    with np.errstate(all="ignore"):
        assert same_bits(actkit.divide(a, b), a / b)


def test_chains_on_integers_with_extreme_parameters():
    def chain(x, /, scale, mean, std):
        return (x / scale - mean) / std

    x = np.arange(-128, 128, dtype=np.int8)
    extremes = np.float32([0, -0.0, 3, -7, 1e-7, 1e7, 1e-30, 1e30, 1e-42, np.inf, np.nan])
    scale, mean, std = (axis[..., None] for axis in np.ix_(extremes, extremes, extremes))
    with np.errstate(all="ignore"):
        assert same_bits(actkit.kernel(chain)(x, scale, mean, std), chain(x.astype(np.float32), scale, mean, std))


@pytest.mark.parametrize("divisor", [255, 3, 400, 0.75, 65535, 2**20 - 1, 2**20 - 3, 2**21 - 1, 0.1, -255, 1e-30])
def test_division_by_a_constant(divisor):
    """A constant of at most 20 digits takes a shorter way. The dividends bring the quotient close to a midpoint."""
    odd = abs(float(np.float32(divisor))).as_integer_ratio()[0]
    odd //= odd & -odd
    near = [k * pow(2, -shift, odd) % odd for shift in range(24, 48) for k in range(-4, 5)]
    hard = np.int32([a + odd * (start // odd) for a in near for start in (2**23, 2**24 - 1)])
    whole = np.concatenate([hard, np.arange(-(2**15), 2**15, dtype=np.int32)])
    divide = actkit.kernel(lambda x: x.astype(np.float32) * 0.5 / divisor)
    for x in (whole[len(hard) :].astype(np.int16), whole.astype(np.float32), -whole.astype(np.float32)):
        assert same_bits(divide(x), x.astype(np.float32) * np.float32(0.5) / np.float32(divisor))
    assert same_bits(divide(whole), np.float64(np.float32(whole)) * 0.5 / divisor)  # int32 is computed in float64


def test_division_of_a_tiny_value_made_from_integers():
    """The dividend is near 2**-95, where its product with the low part of the divisor's inverse would underflow."""

    def chain(x, /, scale, offset, gain):
        return (x * scale - offset) * scale * gain / 15_000_000

    x, scale = np.ones(256, np.uint8), np.float32(1.25 * 2.0**-24)
    offset = np.nextafter(scale, np.float32(0))
    gain = np.float32(np.random.default_rng(0).uniform(1, 2, (4000, 1)) * 2.0**-24)
    assert same_bits(actkit.kernel(chain)(x, scale, offset, gain), chain(np.float32(x), scale, offset, gain))


def test_a_function_of_a_quotient_keeps_its_bits_when_the_dividend_is_broadcast():
    kernel = actkit.kernel(lambda x, gain: (np.log1p(x / 255) * gain, np.expm1(x * -1.0 / 37) * gain))
    x, gain = np.arange(256, dtype=np.uint8)[:, None], np.ones((256, 12), np.float32)
    assert same_bits(np.array(kernel(x, gain)), np.array(kernel(x.repeat(12, 1), gain)))


@pytest.mark.parametrize("divisor", [3, 255, 257, 300])
def test_a_quotient_saturates_on_its_way_to_an_integer(divisor):
    x = np.arange(-(2**15), 2**15, dtype=np.int16)
    kernel, whole = actkit.kernel(lambda x: x / divisor + 128), np.round(np.float32(x) / np.float32(divisor) + 128)
    assert np.array_equal(kernel(x, dtype="uint8"), np.clip(whole, 0, 255))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@np.errstate(all="ignore")
def test_a_rounded_quotient_becomes_the_byte_that_numpy_gives_or_saturates(dtype):
    info, rng = np.iinfo(dtype), np.random.default_rng(0)
    ends = np.float32([0, 1e-45, 1e-38, 1e-20, 2.0**31, 2.0**32, 1e30, 3.4e38, np.inf, np.nan])
    scales = np.float32([*2 ** rng.uniform(-26, 26, 40), 1, 3, -3, *ends, *-ends])[:, None]
    ties = np.arange(-300, 300, dtype=np.float32) + 0.5
    x = np.hstack([ties * scales, np.tile([*ends, *-ends], (len(scales), 3))])
    x = np.hstack([x, np.nextafter(x, np.float32(np.inf)), np.nextafter(x, np.float32(-np.inf))])[:, 1:]
    for quotient in (lambda x, scale: x / scale, lambda x, scale: x / 255, lambda x, scale: x * scale):
        expected = np.nan_to_num(np.rint(quotient(x, scales))).clip(info.min, info.max).astype(dtype)
        kernel = actkit.kernel(lambda x, scale: np.rint(quotient(x, scale)).astype(dtype))  # noqa: B023
        assert np.array_equal(kernel(x, scales), expected)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(
    ("low", "high", "gain"), [(-160, 240, 255), (-100, 240, 255), (-160, 200, 255), (-900, 900, -255)]
)
@np.errstate(all="ignore")
def test_a_clip_before_rounding_to_a_byte_is_dropped_only_where_saturating_does_its_work(dtype, low, high, gain):
    def window(x):
        return (np.clip(x * 1.5 - 1024, low, high) + 160) / 400 * gain + info.min

    info, whole = np.iinfo(dtype), np.arange(-(2**15), 2**15, dtype=np.int16)
    ends = np.float32([0, 1e-45, 2.0**31, 2.0**33, 1e30, 3.4e38, np.inf, np.nan])
    for x in (whole, np.hstack([whole, *[ends, -ends] * 5])):
        expected = np.nan_to_num(np.rint(window(np.float32(x)))).clip(info.min, info.max)
        assert np.array_equal(actkit.kernel(window)(x, dtype=dtype), expected)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("size", [np.inf, 1.0, 0.0, -1.0])
def test_a_flag_and_a_test_of_size_give_numpy_s_answer(dtype, size):
    def formula(x, flag):
        return np.where(flag & (np.abs(x) == size), 7, x)

    x, kernel = np.array([0, -0.0, 1, -1, 2, np.inf, -np.inf, np.nan] * 9, dtype), actkit.kernel(formula)
    for flag in (np.array(True), np.array(False), np.arange(72) % 3 == 0):
        assert np.array_equal(kernel(x, flag), formula(x, flag), equal_nan=True)
