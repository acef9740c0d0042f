"""The CPU's branch on the size of an exponential's argument: it keeps the bits, and keeps subnormals from stalling."""

import platform

import numpy as np
import pytest

import actkit
from actkit.backends.cpu.runtime import float_register
from tests.machines import cpu_has_fma

pytestmark = pytest.mark.parametrize("dtype", [np.float32, np.float64])

BUILT_IN = {name: getattr(actkit, name) for name in ("exp", "sigmoid", "silu", "mish")}
OWN = {
    "product": lambda x, w: w * np.exp(x),
    "gate": lambda x, w: actkit.sigmoid(x) * w,
    "clamped": lambda x, w: np.exp(np.clip(x, -90, 30)) * w,
    "used twice": lambda x, w: np.exp(x) * w + np.exp(x),
    "its own factor": lambda x, w: np.exp(x) * (np.exp(x) + w),
    "other quotient": lambda x, w: np.exp(x) / (np.exp(x) + 3) * w,
    "also returned": lambda x, w: (np.exp(x) * w, np.exp(x)),
    "softplus": lambda x, w: np.log1p(np.exp(-abs(x))) * w,
    "expm1 of a negative": lambda x, w: np.expm1(-np.exp(x)) * w,
}
WHOLE_ITERATIONS = 768  # a multiple of every unrolled loop's width
DENORMAL_OPERAND, UNDERFLOW = 1 << 1, 1 << 4  # flags of x86's MXCSR
FLUSH_BITS = {"x86_64": 0x8040, "AMD64": 0x8040, "aarch64": 1 << 24, "arm64": 1 << 24}


def underflowing(dtype, count):
    info = np.finfo(dtype)
    return np.linspace(np.log(info.smallest_subnormal) - 2, np.log(info.smallest_normal) - 0.01, count, dtype=dtype)


def arguments(dtype):
    """Whole iterations of ordinary values, of underflowing ones, and of every kind mixed."""
    rng, edge = np.random.default_rng(0), np.log(np.finfo(dtype).smallest_normal)
    ordinary, tiny = rng.uniform(-16, 16, WHOLE_ITERATIONS), underflowing(dtype, WHOLE_ITERATIONS)
    at_edge = edge + np.spacing(edge) * np.arange(-64, 64)
    special = [0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 1e30, -1e30, 20, 40, 80, -80, 88.7, 700, 709.7]
    mixed = rng.permutation(np.concatenate([ordinary * 6, ordinary * 48, tiny, at_edge, special * 8]))
    return np.concatenate([ordinary, tiny, mixed]).astype(dtype)


def assert_same_as_one_at_a_time(kernel, *arrays):
    """A short call runs only the masked loop, which has no branch."""
    whole = np.array(kernel(*arrays))
    pieces = [kernel(*(array[at : at + 3] for array in arrays)) for at in range(0, len(arrays[0]), 3)]
    expected = np.concatenate(pieces, axis=-1)
    np.testing.assert_array_equal(whole, expected)
    np.testing.assert_array_equal(np.signbit(whole[whole == 0]), np.signbit(expected[whole == 0]))


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_keeps_its_bits(name, dtype):
    assert_same_as_one_at_a_time(BUILT_IN[name], arguments(dtype))


@pytest.mark.parametrize("name", OWN)
def test_a_kernel_keeps_its_bits(name, dtype):
    x, rng = arguments(dtype), np.random.default_rng(1)
    factors = rng.choice([0, -0.0, 1, -3.7, 1e-30, 5e6, -1e30, 3e38, np.inf, np.nan], x.size) * rng.random(x.size)
    assert_same_as_one_at_a_time(actkit.kernel(OWN[name]), x, factors.astype(dtype))


@pytest.mark.skipif(platform.machine() not in FLUSH_BITS, reason="it sets a mode register")
@pytest.mark.parametrize("name", BUILT_IN)
def test_the_callers_flush_mode_holds_at_every_position(name, dtype):
    x, register = arguments(dtype), float_register.control()
    mode = register.get()
    register.set(mode | FLUSH_BITS[platform.machine()])
    try:
        whole = BUILT_IN[name](x)
        pieces = [BUILT_IN[name](x[at : at + 3]) for at in range(0, len(x), 3)]
    finally:
        register.set(mode)
    np.testing.assert_array_equal(whole, np.concatenate(pieces))
    assert not whole[WHOLE_ITERATIONS : 2 * WHOLE_ITERATIONS].any()


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="it reads x86's status flags")
@pytest.mark.skipif(not cpu_has_fma(), reason="a subnormal product is made with FMA")
@pytest.mark.parametrize("name", BUILT_IN)
def test_no_arithmetic_meets_a_subnormal_number(name, dtype):
    x, memory = underflowing(dtype, WHOLE_ITERATIONS), np.empty(2 * WHOLE_ITERATIONS, dtype)
    out = memory[-memory.ctypes.data % 64 // memory.itemsize :][: x.size]
    register = float_register.control()

    def flags_after(x, out):
        BUILT_IN[name](x, out=out)
        register.set(register.default)
        BUILT_IN[name](x, out=out)
        return register.get() & (DENORMAL_OPERAND | UNDERFLOW)

    assert flags_after(x[-3:], out[-3:])  # the masked loop does meet them
    assert not flags_after(x, out)
    assert np.count_nonzero(out) > x.size // 2
