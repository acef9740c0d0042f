"""Integer formulas keep their values when the CPU computes them in narrower lanes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import actkit

FORMULAS = {
    "sum": lambda x, y: x + y,
    "difference": lambda x, y: x - y,
    "product": lambda x, y: x * y,
    "just inside int16": lambda x, y: x * 128 + 127,
    "just outside int16": lambda x, y: x * 128 + 128,
    "mean of two": lambda x, y: (x + y + 1) >> 1,
    "long shift": lambda x, y: x >> 9,
    "bits": lambda x, y: ((x + 300) & 0x1F0) | (y ^ 5),
    "choice": lambda x, y: np.where(x > y, x - y, 200),
    "against a large constant": lambda x, y: (x + y < 70000) + (x == 256),
    "clipped": lambda x, y: np.clip(x * 3 - 100, 0, 255),
    "from the least": lambda x, y: x - np.minimum(x, y).min(-1, keepdims=True),
    "quotient of a difference": lambda x, y: (x - y) // 7,
    "remainder of a difference": lambda x, y: (x - y) % 7,
}


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("name", FORMULAS)
def test_every_pair_of_bytes(name, dtype):
    x, y = (each.astype(dtype) for each in np.indices((256, 256)))
    formula, kernel = FORMULAS[name], actkit.kernel(FORMULAS[name])
    true = formula(np.int64(x), np.int64(y)) if "constant" not in name else np.ones(x.shape)
    for result in (dtype, np.int16, np.int64):
        assert_array_equal(kernel(x, y, dtype=result), np.clip(true, np.iinfo(result).min, np.iinfo(result).max))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.int32])
@pytest.mark.parametrize("divisor", [1, 3, 8, 255, 1000, 2**31 - 1])
def test_division_by_a_constant(divisor, dtype):
    info = np.iinfo(dtype)
    x = np.linspace(info.min, info.max, 1 << 16).round().astype(dtype)
    assert_array_equal(actkit.kernel(lambda x: x // divisor)(x, dtype=dtype), np.int64(x) // divisor)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16])
@pytest.mark.parametrize("shape", [(70_001,), (9, 1500), (40, 100), (3000, 3), (700, 300)])
def test_the_first_extreme_is_found(shape, dtype):
    info, rng = np.iinfo(dtype), np.random.default_rng(0)
    rising = np.linspace(info.min, info.max, np.prod(shape)).reshape(shape)
    for x in (rng.integers(info.min, info.max + 1, shape), rising, np.full(shape, info.min), np.full(shape, info.max)):
        for axis in (0, -1):
            found = actkit.kernel(lambda x, axis: (x.argmax(axis), x.argmin(axis)))(x.astype(dtype), axis)
            assert_array_equal(found, (x.astype(dtype).argmax(axis), x.astype(dtype).argmin(axis)))
