"""A quick tour of every kind of generated code, for a first run on another processor or version of LLVM."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import actkit
from actkit.support import threads
from reference.catalog import FUNCTIONS
from tests.interop.common import centred, softmax
from tests.machines import Machine, assert_no_faults, cpu_has_fma

pytestmark = pytest.mark.slow  # the other tests cover the same ground on the host, in more depth

HERE = Machine(lambda kernel, *arrays, **keywords: kernel(*arrays, **keywords), fma=cpu_has_fma())
RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.name)
@np.errstate(all="ignore")
def test_the_bound_holds_in_float32(function):
    anything = RANDOM.integers(0, 1 << 32, 500, np.uint32).view(np.float32)
    x = np.hstack([RANDOM.uniform(*function.domain, 501), anything, function.landmarks, [0, np.inf, -np.inf]])
    x = x[~(abs(x) > function.reach)].astype(np.float32)
    operands = [x, RANDOM.uniform(0.5, 1, x.size).astype(np.float32)][: function.arity]
    y = function.kernel(*operands, **function.keywords).astype(np.float32)
    assert_no_faults(HERE.faults(function.name, function.bound, operands, y, function.reference(*operands)))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_the_other_float_types(dtype):
    x = RANDOM.uniform(-6, 6, 1001).astype(dtype)
    for function in (function for function in FUNCTIONS if function.name in ("exp", "tanh", "gelu", "softplus")):
        true = function.exact(x[:50]) if dtype is np.float64 else function.reference(x[:50])
        assert_no_faults(HERE.faults(function.name, function.bound, [x[:50]], function.kernel(x)[:50], true))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "uint64"])
def test_integers_in_and_out(dtype):
    x, limits = np.float32([np.nan, -np.inf, 0.5, 1.5, 100.4, np.inf]), np.iinfo(dtype)
    y = actkit.add(x, 0, dtype=dtype)
    assert y.tolist() == [0, limits.min, 0, 2, 100, limits.max]
    assert_array_equal(actkit.add(y, y), y + y)


def test_layouts():
    image = RANDOM.integers(0, 256, (19, 37, 3), np.uint8)
    mean, wide = np.float32([1, 2, 3]), image.astype(np.float32)
    assert_array_equal(actkit.normalize(image[..., ::-1], mean=mean, std=3), (wide[..., ::-1] - mean) / 3)
    planes = actkit.normalize(image.transpose(2, 0, 1), mean=mean, std=3, axis=0, order="C")
    assert_array_equal(planes, ((wide - mean) / 3).transpose(2, 0, 1))
    table = wide.reshape(57, 37)
    for view in (table.T, table[::-2, ::3], table.astype(">f4"), table[:, :1]):
        assert_array_equal(actkit.negative(view, order="C"), -view)


@pytest.mark.parametrize(("shape", "axis"), [((5, 1000), 1), ((100, 3), 1), ((30, 50), 0)])
def test_rows(shape, axis):
    x = RANDOM.normal(size=shape).astype(np.float32)
    assert_allclose(actkit.softmax(x, axis), softmax(x, axis), rtol=2e-6)
    assert_allclose(centred(x), x - x.mean(dtype=float), atol=1e-6)


def test_threads(monkeypatch):
    monkeypatch.setattr(threads, "_chosen", None)
    actkit.set_num_threads(3)
    x = RANDOM.normal(size=1000).astype(np.float32)
    many = np.tile(x, 1000)
    assert_array_equal(actkit.gelu(many, inplace=True), np.tile(actkit.gelu(x), 1000))
