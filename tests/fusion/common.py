"""Run a function plainly and fused, on equal arguments, and compare all that a caller could see."""

import copy
import re
import warnings
from itertools import combinations

import numpy as np

import actkit

SHAPE = (160, 128, 3)  # even one channel is large enough to be deferred


def data(dtype="float32", shape=SHAPE, seed=0):
    """Integers span their type. Floats lie within ±8."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return rng.random(shape) < 0.5 if dtype.kind == "b" else rng.uniform(-8, 8, shape).astype(dtype)


def flattened(value):
    if isinstance(value, dict):
        value = [*value.values()]
    return [each for item in value for each in flattened(item)] if isinstance(value, list | tuple) else [value]


def assert_alike(found, expected, tolerance=0, unit=None):
    """`tolerance` counts epsilons, of the type `unit` or else the result's, times the largest finite result."""
    assert type(found) is type(expected), found
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        found, expected = [*found.values()], [*expected.values()]
    if isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair, tolerance, unit)
    elif isinstance(expected, np.ndarray | np.generic | float):
        found, expected = np.asarray(found), np.asarray(expected)
        assert (found.dtype, found.shape, _layout(found)) == (expected.dtype, expected.shape, _layout(expected))
        if tolerance and expected.dtype.kind in "fc":
            largest = float(abs(expected[np.isfinite(expected)]).max(initial=0))
            np.testing.assert_allclose(
                found, expected, 0, tolerance * float(np.finfo(unit or expected.dtype).eps) * largest
            )
        else:
            np.testing.assert_array_equal(found, expected)
    elif isinstance(expected, int | str | bytes | None):
        assert found == expected


def _layout(array):
    return [stride for stride, length in zip(array.strides, array.shape) if length > 1], array.flags.writeable


def outcome(function, args, keywords):
    """The result or the exception, the arguments afterwards, and which of those arrays are one or overlap."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        try:
            result = function(*args, **keywords)
        except Exception as error:
            result = type(error).__name__, str(error)
    arrays = [each for each in flattened([result, args, keywords]) if isinstance(each, np.ndarray)]
    return result, args, keywords, [(a is b, np.shares_memory(a, b)) for a, b in combinations(arrays, 2)]


def agree(function, *args, tolerance=0, unit=None, **keywords):
    """Gives the plain result. Views among the arguments are copied as arrays of their own."""
    expected = outcome(function, *copy.deepcopy((args, keywords)))
    assert_alike(outcome(actkit.fuse(function), *copy.deepcopy((args, keywords))), expected, tolerance, unit)
    return expected[0]


def fuses(function, *args, passes=1, tolerance=0, **keywords):
    """It agrees, takes this many passes, and leaves nothing large to NumPy."""
    agree(function, *args, tolerance=tolerance, **keywords)
    args, keywords = copy.deepcopy((args, keywords))
    account = actkit.fuse(function).explain(*args, **keywords)
    assert (len(re.findall(r"^pass \d", account, re.M)), "unfused" in account) == (passes, False), account


def compiled(source, path, name="f"):
    """The function of this name in a module with this text."""
    path.write_text(source)
    namespace = {"np": np, "actkit": actkit, "__name__": path.stem}
    exec(compile(source, str(path), "exec"), namespace)
    return namespace[name]
