"""The measure itself: every accuracy claim rests on it."""

import numpy as np
import pytest

from reference import samples
from reference.catalog import UNARY
from reference.ulp import mp, ulp_error

LARGEST = float(np.finfo(np.float32).max)


@pytest.mark.parametrize("true_type", [float, mp.mpf])
@pytest.mark.parametrize(
    ("result", "true", "options", "expected"),
    [
        (1 + 2**-23, 1, {}, 1),
        (1, 1 - 2**-26, {}, 0.25),  # the unit is that of the true value's binade
        (0, 2**-148, {}, 2),
        (2**-149, 0, {}, 1),
        (-0.0, 0, {}, 0),
        (0, 2**-127, {"floor": 2**-126}, 0),
        (0, 2**-126, {"floor": 2**-126}, 2**23),
        (0, 2**-24, {"absolute": True}, 0.5),
        (5, 4, {"relative": True}, 0.25),
        (0, 0, {"relative": True}, 0),
        (-(2**-149), 2**-149, {"floor": 2**-126}, np.inf),
        (np.nan, 1, {}, np.inf),
        (1, np.nan, {}, np.inf),
        (np.nan, np.nan, {}, 0),
        (np.inf, 1e39, {}, 0),
        (np.inf, LARGEST, {}, 1),
        (np.inf, -np.inf, {}, np.inf),
        (LARGEST, np.inf, {}, np.inf),
    ],
)
def test_error_of_a_float32_result(result, true, options, expected, true_type):
    assert ulp_error(np.float32([result]), np.array([true_type(true)]), **options) == expected


def test_float64_results_are_measured_to_a_fraction_of_an_ulp():
    true = np.array([1 + mp.ldexp(1, -54), mp.ldexp(1, -1076), mp.ldexp(1, 1024)])
    assert ulp_error(np.array([1.0, 0.0, np.inf]), true).tolist() == [0.25, 0.25, 0]


@pytest.mark.parametrize("function", UNARY, ids=lambda function: function.name)
def test_float64_reference_is_good_enough_to_judge_float32(function):
    parts = samples.extremes(np.float32), samples.logarithmic(np.float32, 60), samples.whole_range(np.float32, 30)
    x = np.concatenate([*parts, samples.uniform(np.float32, 30, function.domain)])
    error = ulp_error(function.reference(x), function.exact(x), floor=2.0**-170)
    assert error.max() < 2**29 / 1000  # a thousandth of a float32 ULP
