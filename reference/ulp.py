"""Errors in units in the last place, against a true value held in float64 or in mpmath."""

import ml_dtypes
import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.prec = 128

FAR_EXPONENT = 4000  # beyond every format, yet small enough for an int32


def exactly(formula, *operands):
    """`formula` of each element in mpmath, as an object array. Where it has no real value the result is NaN."""
    columns = (np.asarray(operand, np.float64).tolist() for operand in operands)
    values = (mp.convert(formula(*map(mp.mpf, row))) for row in zip(*columns))
    return np.array([value if isinstance(value, mp.mpf) else mp.nan for value in values], object)


def _split_exact(value):
    if not mp.isfinite(value):
        return float(value), 0.0, 0
    mantissa, exponent = mp.frexp(value)
    head = float(mantissa)
    return head, float(mantissa - head), max(-FAR_EXPONENT, min(exponent, FAR_EXPONENT))


def _split(true):
    """Head, tail and exponent, with true = (head + tail) * 2**exponent and the sum's size in [0.5, 1)."""
    true = np.asarray(true)
    if true.dtype != object:
        head, exponent = np.frexp(true.astype(np.float64))
        return head, 0.0, exponent
    head, tail, exponent = np.array([_split_exact(value) for value in true]).T
    return head, tail, exponent.astype(np.int32)


@np.errstate(all="ignore")
def ulp_error(result, true, *, floor=0.0, absolute=False, relative=False):
    """How far each result lies from `true`, in ULP of the true value in the result's type.

    A wrong sign, a stray NaN and a missing NaN are infinite errors. An absolute error under `floor` is not counted.
    With `absolute` the unit is the ULP of 1; with `relative` it is the true value itself.
    """
    info = ml_dtypes.finfo(np.float32 if result.dtype == bool else result.dtype)
    result = result.astype(np.float64)
    head, tail, exponent = _split(true)
    binade = np.where(head == 0, info.minexp, np.maximum(exponent - 1, info.minexp))
    unit = (np.zeros_like(binade) if absolute else binade) - info.nmant

    # Infinity counts as the step after the largest finite number, so that rounding up to it is a small error.
    steps = np.where(np.isinf(result), np.ldexp(np.sign(result), info.maxexp - unit), np.ldexp(result, -unit))
    true_steps = np.ldexp(head, exponent - unit)
    error = np.abs(steps - true_steps - np.ldexp(tail, exponent - unit))
    forgiven = (error == 0) | (error < np.ldexp(floor, -unit))
    error = np.where(forgiven, 0.0, error / np.abs(true_steps) if relative else error)

    overflows = np.isinf(head) | (exponent > info.maxexp)
    both_infinite = overflows & (result == np.copysign(np.inf, head))
    error = np.where(np.isnan(error) | (np.sign(result) * np.sign(head) < 0), np.inf, error)
    return np.where(both_infinite | (np.isnan(result) & np.isnan(head)), 0.0, error)
